"""What a push does to other hosts: moved tags, immutable tags, and pushes at once."""

import itertools
import json
import os
import re
import tempfile
import threading
from pathlib import Path

import front
import harness
import servers
from bad_answers import html, redirect_to
from front import Reply
from harness import KIB
from listing_bucket import ListingStandIn
from registry_client import Repository
from remote_case import BASE, CHILD, RemoteCase
from test_remote_s3 import StandIn

SMALL = BASE[:64 * KIB]
LONG = bool(os.environ.get("LAYERFS_LONG"))
# The writes at which one push is overtaken by another. Only a long run takes those of one signature.
NAMING = "/(manifests|signatures|tags)/" + (".*" if LONG else "[^.]*$")


class Directory(RemoteCase):
    def test_a_pushed_snapshot_stays_until_the_tag_of_its_id_is_removed(self):
        shared, first = self.dir / "shared", self.make()
        self.make(harness.noise(64 * KIB, 7), "next")
        self.push("base", f"{shared}:v1")
        self.layerfs("pull", "--lazy", f"{shared}:v1", "base")
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.push("next", f"{shared}:v1")
        self.layerfs("--store", shared, "gc")
        self.assert_same_bytes(self.exported("child"), CHILD)

        self.assertIn(f"terrapin-sha256-{first}", self.layerfs("--store", shared, "ls").stdout)
        self.layerfs("--store", shared, "rm", f"terrapin-sha256-{first}")
        self.layerfs("--store", shared, "gc")
        self.assertEqual(len(list(shared.glob("layers/*"))), 1)

    def test_a_snapshot_without_a_tag_outlasts_gc(self):
        pinned = self.make()
        self.push("base", f"shared@{pinned}")
        self.layerfs("--store", "shared", "gc")
        self.assert_pulls(f"shared@{pinned}")


class RegistryCase(RemoteCase):
    def open_registry(self):
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.repository = Repository(self.server.host, "vm")
        self.remote = f"oci://{self.relay.host}/vm"

    def immutable(self, status=400, code="TAG_INVALID", also_if_equal=True):
        """A fault that lets each tag be written once."""
        written, lock = {}, threading.Lock()

        def fault(request, answer):
            if request.method != "PUT" or "/manifests/" not in request.path:
                return answer()
            with lock:
                if request.path in written and (also_if_equal or written[request.path] != request.body):
                    return Reply(status, {}, json.dumps({"errors": [{"code": code}]}).encode())
                written[request.path] = request.body
                return answer()
        return fault


class ImmutableTags(RegistryCase):
    def setUp(self):
        super().setUp()
        self.open_registry()
        self.base = self.make(SMALL)

    def test_what_is_there_can_be_pushed_again_but_no_tag_moves(self):
        self.make(SMALL[::-1], "other")
        for status, code in (400, "TAG_INVALID"), (403, "DENIED"), (412, "PRECONDITION"):
            self.relay.fault, remote = self.immutable(status, code), f"{self.remote}{status}"
            for tag in "v1", "v1", "v2":
                self.assertNotIn("immutable", self.push("base", f"{remote}:{tag}").stderr)
            self.push("other", f"{remote}:v1", status=1,
                      message=f"'v1' names .*{self.base} and seems immutable.* {status}")
            for tag in "v1", "v2":
                self.assertEqual(self.snapshot("pull", f"{remote}:{tag}", "pulled"), self.base)

    def test_another_compression_goes_under_a_new_tag(self):
        data = harness.prose(256 * KIB)
        self.make(data)
        self.relay.fault = self.immutable(also_if_equal=False)
        self.push("base", f"{self.remote}:v1")
        self.make(data, "base", "--compress", "none")
        self.push("base", f"{self.remote}:v1", "--force", message="immutable.*needs a new tag")
        self.push("base", f"{self.remote}:v2", "--force")
        self.assertNotEqual(self.repository.blobs("v1"), self.repository.blobs("v2"))
        self.assert_pulls(f"{self.remote}:v2", data)

    def test_another_refusal_is_not_taken_for_an_immutable_tag(self):
        self.push("base", f"{self.remote}:v1")
        self.relay.fault = lambda request, answer: (
            Reply(403) if request.method == "PUT" and request.path.endswith("/v2") else answer())
        failed = self.push("base", f"{self.remote}:v2", status=1, message="tag 'v2': ")
        self.assertNotIn("immutable", failed.stderr)
        self.relay.fault = self.immutable(code="MANIFEST_BLOB_UNKNOWN")
        self.push("base", f"{self.remote}:v1")
        self.push("base", f"{self.remote}:v1", status=1, message="MANIFEST_BLOB_UNKNOWN")

    def test_a_new_signature_gets_there(self):
        self.relay.fault = self.immutable()
        self.push("base", f"{self.remote}:v1")
        for count, name in enumerate(["first", "second"], 1):
            private, public = self.make_key(name)
            self.layerfs("sign", "base", "--key", private, "--store", self.origin)
            self.push("base", f"{self.remote}:v1")
            self.assert_pulls(f"{self.remote}:v1", SMALL, "--trust", public)
            self.assert_pulls(f"{self.remote}@{self.base}", SMALL, "--lazy")
            self.assertEqual((self.store / "signatures" / self.base).read_text().count("\n"), count)

        self.relay.fault = lambda request, answer: Reply(403) if "/tags/" in request.path else answer()
        self.assert_pulls(f"{self.remote}:v1", SMALL, "--trust", public)
        self.layerfs("pull", f"{self.remote}:v1", "x", "--trust", self.make_key("unused")[1],
                     status=3, message="sign")

    def test_tags_are_not_listed_for_an_unsigned_snapshot(self):
        self.push("base", f"{self.remote}:v1")
        self.assert_pulls(f"{self.remote}:v1", SMALL)
        self.assertEqual([r.path for r in self.relay.requests if "/tags/" in r.path], [])


class SuccessThatStoresNothing(RegistryCase):
    """A proxy answers in the server's place."""

    def assert_outlasted(self, relay, remote):
        def once_each(request, answer):
            name = request.method, re.sub("uploads/.+", "", request.path)
            if request.method == "GET" or name in seen:
                return answer()
            seen.add(name)
            return fault(request, answer)

        for number, fault in enumerate([html, front.refuse(200), redirect_to("/sorry")]):
            data, seen, relay.fault = harness.noise(64 * KIB, 5 + number), set(), once_each
            self.make(data)
            self.push("base", remote)
            self.assert_pulls(remote, data)
        self.make(SMALL)
        relay.fault = lambda request, answer: (
            html(request, answer) if request.method == "PUT" and request.path.endswith("/v1") else answer())
        self.push("base", remote, "--timeout", "1", status=1, message="answered 200, but")

    def test_in_a_registry(self):
        self.open_registry()
        self.assert_outlasted(self.relay, f"{self.remote}:v1")

    def test_in_a_bucket(self):
        bucket = self.start(StandIn(self.dir / "s3"))
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=bucket.url)
        self.assert_outlasted(bucket, f"s3://{servers.S3_BUCKET}:v1")


class Pushers:
    """For a RemoteCase: stores that hold one snapshot, and push it at once."""

    def make_pushers(self, count):
        self.stores = [self.dir / f"host{number}" for number in range(count)]
        self.keys = []
        for store in self.stores:
            self.id = self.import_bytes(SMALL, "base", "--store", store)
            private, public = self.make_key(store.name)
            self.layerfs("sign", "base", "--key", private, "--store", store)
            self.keys.append(public)

    def start_push(self, store, remote):
        return self.spawn(harness.LAYERFS, "--store", store, "push", "base", remote)

    def finish(self, push):
        said = push.communicate(timeout=harness.TIME_LIMIT)[1].decode()
        self.assertEqual(push.returncode, 0, said)
        self.assertNotRegex(said, harness.SANITIZER_REPORT)

    def push_all(self, remote):
        for push in [self.start_push(store, remote) for store in self.stores]:
            self.finish(push)

    def overtake(self, relay, step, slow, remote, fault=front.behave):
        """Holds a write of the slow store's push while the first store does all of its own.

        False if the slow push has fewer than step + 1 writes that name something.
        """
        writes, held, go_on = itertools.count(), threading.Event(), threading.Event()

        def hold(request, answer):
            names = request.method == "PUT" and re.search(NAMING, request.path)
            if names and next(writes) == step:
                held.set()
                go_on.wait(harness.TIME_LIMIT)
            return fault(request, answer)

        relay.fault = hold
        push = self.start_push(slow, remote)
        harness.wait_for(lambda: held.is_set() or push.poll() is not None, "the write")
        was_held = held.is_set()
        if was_held:
            self.finish(self.start_push(self.stores[0], remote))
        go_on.set()
        self.finish(push)
        return was_held

    def assert_has_signatures(self, remote, count):
        store = Path(tempfile.mkdtemp(dir=self.dir)) / "store"
        self.layerfs("pull", remote, "pulled", "--store", store)
        self.assertEqual((store / "signatures" / self.id).read_text().count("\n"), count)


class AtOnceToARegistry(Pushers, RegistryCase):
    def setUp(self):
        super().setUp()
        self.open_registry()
        self.make_pushers(2)

    def each_overtaking(self, slow, make_fault=lambda: front.behave):
        """Yields the name of one repository for each write at which the slow push was overtaken."""
        for step in itertools.count() if LONG else range(2):
            if not self.overtake(self.relay, step, slow, f"{self.remote}{step}:v1", make_fault()):
                return self.assertGreaterEqual(step, 2)
            yield f"vm{step}"

    def assert_copy_has_signatures(self, name, count):
        self.command(harness.need_program("skopeo"), "--insecure-policy", "copy",
                     "--src-tls-verify=false", "--dest-tls-verify=false",
                     f"docker://{self.server.host}/{name}:v1", f"docker://{self.server.host}/copy-{name}")
        self.assert_has_signatures(f"oci://{self.server.host}/copy-{name}:latest", count)

    def test_the_tag_ends_with_both_signatures(self):
        for name in self.each_overtaking(self.stores[1]):
            self.assert_copy_has_signatures(name, 2)

    def test_a_push_without_a_signature_drops_none(self):
        self.make(SMALL)
        for name in self.each_overtaking(self.origin):
            self.assert_copy_has_signatures(name, 1)

    def test_under_immutable_tags(self):
        for name in self.each_overtaking(self.stores[1], self.immutable):
            self.assert_has_signatures(f"oci://{self.server.host}/{name}:v1", 2)


class BucketPushers(Pushers):
    """For a RemoteCase that has set self.bucket, a Front, and self.remote."""

    def test_the_record_ends_with_both_signatures(self):
        self.make_pushers(2)
        for step in range(2):
            remote = f"{self.remote}/{step}:v1"
            self.assertTrue(self.overtake(self.bucket, step, self.stores[1], remote))
            self.assert_has_signatures(remote, 2)

    def test_a_trusted_signature_is_found_where_nothing_may_be_listed(self):
        def refuse_listing(request, answer):
            return Reply(403) if "list-type" in request.path else answer()

        self.make_pushers(2)
        for step in range(2):
            remote = f"{self.remote}/{step}:v1"
            self.assertTrue(self.overtake(self.bucket, step, self.stores[1], remote, refuse_listing))
            for key in self.keys:
                self.assert_pulls(remote, SMALL, "--trust", key)


class AtOnceToABucket(BucketPushers, RemoteCase):
    def setUp(self):
        super().setUp()
        self.bucket = self.start(ListingStandIn(self.dir / "s3"))
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=self.bucket.url)
        self.remote = f"s3://{servers.S3_BUCKET}/a b+c"


class AtOnceToADirectory(Pushers, RemoteCase):
    def test_the_record_ends_with_every_signature(self):
        self.make_pushers(6)
        for attempt in range(30 if LONG else 2):
            self.push_all(f"shared{attempt}:v1")
            self.assert_has_signatures(f"shared{attempt}:v1", 6)


if __name__ == "__main__":
    harness.main()
