"""ls, show, verify, rm and gc on remotes."""

import concurrent.futures
import itertools
import json
import os
import re
import shutil
import threading
import time
import urllib.parse

import front
import harness
import servers
from front import Reply
from harness import ID_PREFIX, KIB, LAYERFS, MIB, PAGE
from listing_bucket import ListingStandIn
from registry_client import Repository
from remote_case import BASE, CHILD, HEADER, RemoteCase, working_set

GOLDEN = harness.SOURCE / "tests/golden/remotes-1"
LONG = os.environ.get("LAYERFS_LONG")
OTHER = harness.noise(256 * KIB, 3)


class Upkeep:
    """For a RemoteCase that sets self.remote."""

    def listed(self, *arguments):
        """{ID: its tags}"""
        snapshots = self.json("ls", self.remote, *arguments)["snapshots"]
        return {each["id"][len(ID_PREFIX):]: each["tags"] for each in snapshots}

    def collect(self, *arguments):
        return self.json("gc", self.remote, "--grace", "0", *arguments)

    def free_space(self):
        return self.collect()

    def send(self, data, tag, *arguments):
        made = self.make(data, tag, *arguments)
        self.push(tag, f"{self.remote}:{tag}")
        return made

    def test_ls_show_and_verify_say_what_they_say_of_a_store(self):
        self.send(BASE, "base", "--label", "tenant=a", "--image")
        self.make(CHILD, "child", "--parent", "base", "--label", "tenant=b")
        self.layerfs("--store", self.origin, "sign", "child", "--key", self.make_key("key")[0])
        self.push("child", self.remote)
        self.env["TMPDIR"] = str(self.dir / "scratch")
        os.mkdir(self.env["TMPDIR"])
        self.assertEqual(self.json("ls", self.remote)["snapshots"],
                         self.json("--store", self.origin, "ls")["snapshots"])
        for command, tag in itertools.product(["show", "verify"], ["base", "child"]):
            self.assertEqual(self.json(command, f"{self.remote}:{tag}"),
                             self.json("--store", self.origin, command, tag))
        self.assertEqual(list(self.listed("--label", "tenant=b").values()), [["child"]])
        self.assertEqual(self.listed("--older-than", "1h"), {})
        self.layerfs("show", f"{self.remote}:typo", status=1, message="no tag 'typo'")
        self.assertEqual(os.listdir(self.env["TMPDIR"]), [])
        self.assertFalse(self.store.exists())

    def test_rm_takes_one_tag_and_the_last_retires_the_snapshot(self):
        base, child = self.send(BASE, "base"), self.make(CHILD, "child", "--parent", "base")
        self.layerfs("--store", self.origin, "sign", "child", "--key", self.make_key("key")[0])
        for tag in "one", "two":
            self.push("child", f"{self.remote}:{tag}")
        self.layerfs("rm", f"{self.remote}:one", f"{self.remote}:typo", status=1, message="'typo'")
        self.layerfs("rm", f"{self.remote}@{child}", status=1, message="a tag still names")
        self.layerfs("rm", f"{self.remote}:one@{base}", status=1, message="does not name")
        self.assertEqual(self.json("rm", f"{self.remote}:one"), {"removed": ["one"], "retired": []})
        self.free_space()
        self.assertEqual(self.listed(), {base: ["base"], child: ["two"]})
        self.assert_pulls(f"{self.remote}:two", CHILD)
        self.assertEqual(self.json("rm", f"{self.remote}:two")["retired"], [ID_PREFIX + child])
        self.assertEqual(self.listed(), {base: ["base"]})
        self.assertEqual(self.free_space()["layers"], 1)
        self.assert_pulls(f"{self.remote}:base")

    def test_what_a_moved_tag_named_stays_until_it_is_removed_by_id(self):
        old = self.send(BASE, "vm")
        self.layerfs("pull", "--lazy", f"{self.remote}:vm", "lazy")
        new = self.send(OTHER, "vm")
        self.assertEqual(self.free_space()["layers"], 0)
        self.assertEqual(self.listed(), {old: [], new: ["vm"]})
        self.assert_same_bytes(self.exported("lazy"), BASE)
        self.layerfs("rm", f"{self.remote}@{old}")
        self.assertEqual(self.free_space()["layers"], 1)
        self.layerfs("rm", f"{self.remote}@{old}", status=1, message="no snapshot")
        self.assertEqual(self.listed(), {new: ["vm"]})

    def test_rm_by_label_takes_a_tenants_tags_and_past_snapshots(self):
        self.send(OTHER[:PAGE], "a", "--label", "tenant=a")
        self.send(OTHER, "a", "--label", "tenant=a")
        shared = self.send(OTHER, "b", "--label", "tenant=b")
        self.layerfs("pull", f"{self.remote}:a", "pulled")
        self.assertEqual(self.json("show", "pulled")["labels"], {"tenant": "a"})
        self.assertEqual(self.json("rm", self.remote, "--older-than", "1h")["removed"], [])
        self.assertEqual(self.json("rm", self.remote, "--label", "tenant=a")["removed"], ["a"])
        self.assertEqual(self.listed(), {shared: ["b"]})

    def test_what_is_encrypted_is_shown_with_its_key_and_cleaned_without(self):
        self.send(OTHER, "base")
        (self.origin / "working-sets" / self.layer_file().name).write_bytes(working_set([5, 9]))
        data, ids = {}, {}
        for tenant in "ab":
            self.layerfs("keygen", tenant)
            data[tenant] = harness.patched(OTHER, {0: tenant.encode() * PAGE})
            ids[tenant] = self.make(data[tenant], tenant, "--parent", "base", "--label", f"of={tenant}")
            self.push(tenant, self.remote, "--secret", tenant, "--public", "base")
        self.layerfs("rm", f"{self.remote}:base")
        keyless = self.json("ls", self.remote)["snapshots"]
        self.assertEqual([(it["encrypted"], it["damaged"]) for it in keyless], [(True, False)] * 2)
        self.assertEqual(self.listed("--secret", "a", "--label", "of=a"), {ids["a"]: ["a"]})
        self.assertEqual(len(self.listed("--secret", "a")), 2)
        for command in "show", "verify":
            self.layerfs(command, f"{self.remote}@{ids['a']}", "--secret", "a")
            for key in [], ["--secret", "b"]:
                failure = self.json(command, f"{self.remote}:a", *key, status=1)
                self.assertEqual(failure["error"]["code"], "wrong_key")
        self.layerfs("rm", f"{self.remote}:a")
        self.free_space()
        self.assertEqual(list(self.listed().values()), [["b"]])
        self.assertEqual(self.json("verify", f"{self.remote}:b", "--secret", "b")["layers"], 2)
        memory, = self.json("show", f"{self.remote}:b", "--secret", "b")["files"]
        self.assertIsNotNone(memory["working_set"])
        self.layerfs("rm", self.remote, "--label", "of=b", "--secret", "b")
        self.assertGreater(self.free_space()["layers"], 0)
        self.assertEqual(self.listed(), {})

    def test_a_pull_by_id_tells_a_wrong_key_from_a_missing_snapshot(self):
        def code(snapshot, *options):
            return self.json("pull", f"{self.remote}@{snapshot}", "vm", *options, status=1)["error"]["code"]
        self.layerfs("keygen", "other")
        self.layerfs("keygen", "secret")
        key = "--secret", "secret"
        pushed, absent, plain = self.make(b"vm", "vm"), self.make(b"absent", "absent"), self.make(b"plain", "plain")
        self.push("vm", f"{self.remote}:v1", *key)
        self.assertEqual([code(pushed, "--secret", "other"), code(pushed), code(absent, *key)],
                         ["wrong_key", "wrong_key", "not_found"])
        self.push("plain", f"{self.remote}:plain")
        self.assertEqual([code(pushed, "--secret", "other"), code(plain, *key), code(absent)],
                         ["wrong_key", "wrong_key", "not_found"])

    def test_pushes_stay_whole_beside_gc_and_rm(self):
        harness.need_variable("LAYERFS_LONG")
        self.send(OTHER, "base")
        self.layerfs("rm", f"{self.remote}:base")
        over = threading.Event()

        def keep_collecting():
            while not over.is_set():
                self.layerfs("gc", self.remote, "--grace", "0", status=None)

        def push_and_remove(tag):
            for turn in range(20):
                source = self.file(tag, harness.patched(OTHER, {0: f"{tag}{turn % 2}".encode()}))
                self.layerfs("--store", self.origin, "import", source, tag, "--parent", "base")
                self.push(tag, self.remote)
                self.layerfs("verify", f"{self.remote}:{tag}")
                self.layerfs("rm", f"{self.remote}:{tag}")
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            collectors = [pool.submit(keep_collecting) for _ in range(2)]
            try:
                list(pool.map(push_and_remove, "ab"))
            finally:
                over.set()
        self.assertEqual([collector.result() for collector in collectors], [None, None])


class BehindAFront:
    """For an Upkeep that sets self.proxy."""

    def test_a_push_beside_the_rm_of_its_snapshot_keeps_the_tag_of_its_id(self):
        made = self.send(OTHER, "old")
        self.send(OTHER[:PAGE], "moving")

        def push_first(request, answer):
            if request.method == "DELETE":
                self.proxy.fault = front.behave
                self.push("old", f"{self.remote}:moving")
            return answer()
        self.proxy.fault = push_first
        self.assertEqual(self.json("rm", f"{self.remote}:old"), {"removed": ["old"], "retired": []})
        self.push("moving", self.remote)
        self.free_space()
        self.assert_pulls(f"{self.remote}@{made}", OTHER)

    def test_an_rm_between_the_two_tags_of_a_push(self):
        made = self.send(OTHER, "old")

        def remove_first(request, answer):
            if request.method == "PUT" and request.path.endswith("/moving"):
                self.proxy.fault = front.behave
                self.layerfs("rm", f"{self.remote}:old")
            return answer()
        self.proxy.fault = remove_first
        self.push("old", f"{self.remote}:moving")
        self.assertEqual(self.listed(), {made: ["moving"]})
        self.send(OTHER[:PAGE], "moving")
        self.free_space()
        self.assert_pulls(f"{self.remote}@{made}", OTHER)


class FileUpkeep:
    """For an Upkeep that has the remote's files in self.root."""

    def test_gc_spares_the_young_and_all_that_is_not_its_own(self):
        self.send(BASE, "old")
        self.layerfs("rm", f"{self.remote}:old")
        foreign = ["notes", "layers/README", "tags/.keep", "other/layers/" + "0" * 64]
        for name in foreign:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text("someone else's")
        for file in self.root.rglob("*"):
            os.utime(file, (0, time.time() - 2 * 3600))
        young = self.send(OTHER, "young")
        self.layerfs("rm", f"{self.remote}:young")
        before = harness.tree_state(self.root)
        self.assertEqual(self.json("gc", self.remote)["bytes"], 0)
        planned = self.json("gc", self.remote, "--grace", "1h", "--dry-run")
        self.assertEqual(harness.tree_state(self.root), before)
        self.assertEqual(self.json("gc", self.remote, "--grace", "1h"), {**planned, "dry_run": False})
        self.assertEqual((planned["snapshots"], planned["layers"]), (1, 1))
        self.assertGreater(planned["bytes"], len(BASE))
        self.assert_pulls(f"{self.remote}@{young}", OTHER)
        self.collect()
        left = {name for name, digest in harness.tree_state(self.root).items() if digest}
        self.assertEqual(left - {"format", "tmp/gc"}, set(foreign))

    def test_gc_deletes_nothing_when_it_cannot_read_what_a_tag_needs(self):
        kept = self.send(OTHER, "kept")
        self.send(OTHER[:PAGE], "gone")
        self.layerfs("rm", f"{self.remote}:gone")
        for file, damage in ((self.root / "snapshots" / kept, lambda it: harness.flip_byte(it, 30)),
                             (self.root / "snapshots" / kept, os.unlink),
                             (self.root / "tags/kept", lambda it: harness.flip_byte(it, 3))):
            sound = file.read_bytes()
            damage(file)
            before = harness.tree_state(self.root)
            self.layerfs("gc", self.remote, "--grace", "0", status=3, message="nothing was deleted")
            self.assertEqual(harness.tree_state(self.root), before)
            self.assertIn("damaged", self.layerfs("ls", self.remote).stdout)
            file.write_bytes(sound)
        self.assertEqual(self.collect()["layers"], 1)

    def test_verify_reads_the_remote_and_not_the_store(self):
        self.send(BASE, "base")
        self.layerfs("pull", self.remote, "base")
        layer = self.layer_file(self.root)
        for damage in lambda: harness.flip_byte(layer, HEADER + 2 * MIB), layer.unlink:
            damage()
            found, = self.json("verify", f"{self.remote}:base", status=3)["damage"]
            self.assertEqual((found["name"], found["hurts"][0]["tags"]), (layer.name, ["base"]))

    def test_what_the_first_release_pushed(self):
        shutil.copytree(GOLDEN / self.golden, self.root)
        (old, tags), = self.listed().items()
        self.assertEqual(tags, ["v1"])
        self.assertEqual(len(self.json("show", f"{self.remote}:v1")["signed_by"]), 1)
        self.assertEqual(self.json("verify", f"{self.remote}:v1")["layers"], 2)
        # As when that release moved the tag: nothing names the snapshot, and hosts still read it.
        (self.root / "tags/v1").unlink()
        self.assertEqual(self.collect()["bytes"], 0)
        self.assertEqual(self.listed(), {old: []})
        self.layerfs("rm", f"{self.remote}@{old}")
        self.assertEqual(self.collect()["layers"], 2)
        self.assertLessEqual({file.name for file in self.root.glob("*/*")}, {"gc"})


class InADirectory(Upkeep, FileUpkeep, RemoteCase):
    golden = "directory"

    def setUp(self):
        super().setUp()
        self.remote, self.root = "./shared", self.dir / "shared"

    def test_slips_are_refused_and_make_nothing(self):
        for command in "ls", "gc":
            self.layerfs(command, "./typo", status=1, message="typo")
            self.layerfs(command, "./", status=1, message="no layerfs store")
            self.layerfs(command, "shared", status=2, message=r"written \./DIR")
        self.assertEqual(os.listdir(self.dir), [])
        self.send(OTHER, "vm")
        for words in (["gc", "./shared:vm"], ["ls", "./shared:vm"], ["rm", "./shared"],
                      ["show", "./shared"], ["gc", "./shared", "--grace", "soon"],
                      ["gc", "--grace", "1h"], ["rm", "./shared:vm", "vm"],
                      ["rm", "./shared:vm", "./other:vm"]):
            self.layerfs(*words, status=2)
        self.assertEqual(list(self.listed().values()), [["vm"]])

    def test_a_web_server_shows_and_verifies(self):
        made = self.send(BASE, "base")
        server = self.front(self.root)
        self.assertEqual(self.json("show", f"{server.url}:base")["id"], ID_PREFIX + made)
        server.take_requests()
        self.layerfs("verify", f"{server.url}@{made}")
        self.assertLess(server.take_bytes_sent(), 1.1 * len(BASE))
        self.layerfs("ls", server.url, status=1, message="lists nothing")
        self.layerfs("rm", f"{server.url}:base", status=1, message="read-only")
        self.layerfs("gc", server.url, status=1, message="read-only")


class BucketUpkeep(Upkeep, BehindAFront):
    """For a RemoteCase whose open_bucket() returns a Front."""

    def setUp(self):
        super().setUp()
        self.bucket = self.proxy = self.open_bucket()
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=self.bucket.url)
        self.remote = f"s3://{servers.S3_BUCKET}/{self.dir.name}/a b+c"

    def hold(self, wanted):
        """Holds the requests that are `wanted`. Returns the events of arrival and of release."""
        arrived, released = threading.Event(), threading.Event()

        def fault(request, answer):
            if wanted(request):
                arrived.set()
                released.wait()
            return answer()
        self.bucket.fault = fault
        self.addCleanup(released.set)
        return arrived, released

    def retire_a_parent_and_hold(self, wanted):
        self.send(OTHER, "old")
        self.layerfs("rm", f"{self.remote}:old")
        self.make(self.data, "new", "--parent", "old")
        return self.hold(wanted)

    data = harness.patched(OTHER, {0: b"new"})

    def test_a_push_that_has_skipped_a_layer_which_gc_then_takes(self):
        arrived, released = self.retire_a_parent_and_hold(
            lambda request: request.method == "PUT" and "c/snapshots/" in request.path)
        push = self.spawn(LAYERFS, "--store", self.origin, "push", "new", self.remote)
        harness.wait_for(arrived.is_set, "the manifest")
        self.assertEqual(self.collect()["layers"], 2)
        released.set()
        self.assertEqual(push.wait(), 0)
        self.assert_pulls(f"{self.remote}:new", self.data)

    def test_a_push_that_skips_a_layer_which_gc_is_about_to_take(self):
        arrived, released = self.retire_a_parent_and_hold(
            lambda request: request.method == "DELETE" and "/layers/" in request.path)
        gc = self.spawn(LAYERFS, "gc", self.remote, "--grace", "0")
        harness.wait_for(arrived.is_set, "the deletion")
        push = self.spawn(LAYERFS, "--store", self.origin, "push", "new", self.remote)
        self.assertIn(b"waiting for a gc", push.stderr.readline())
        self.layerfs("show", f"{self.remote}:new", status=1, message="no tag")
        released.set()
        self.assertEqual((gc.wait(), push.wait()), (0, 0))
        self.assert_pulls(f"{self.remote}:new", self.data)

    def test_a_push_between_the_plan_of_gc_and_its_lock(self):
        arrived, released = self.retire_a_parent_and_hold(
            lambda request: request.method == "PUT" and request.path.endswith("/tmp/gc"))
        gc = self.spawn(LAYERFS, "gc", self.remote, "--grace", "0")
        harness.wait_for(arrived.is_set, "the lock")
        self.push("new", self.remote, message="sent 1 of 2")
        released.set()
        self.assertEqual(gc.wait(), 0)
        self.assert_pulls(f"{self.remote}:new", self.data)


class InABucket(BucketUpkeep, FileUpkeep, RemoteCase):
    golden = "bucket/snapshots"

    def open_bucket(self):
        self.root = self.dir / "s3" / servers.S3_BUCKET / self.dir.name / urllib.parse.quote("a b+c")
        return self.start(ListingStandIn(self.dir / "s3"))

    def test_a_listing_that_is_not_whole_deletes_nothing(self):
        for number in range(3):
            self.send(OTHER[:(number + 1) * PAGE], f"v{number}")
        self.layerfs("rm", f"{self.remote}:v0")
        before = harness.tree_state(self.root)
        for spoil in (lambda text: text[:-5], lambda text: b"<html>back soon</html>",
                      lambda text: text.replace(b"NextContinuationToken", b"Other")):
            self.bucket.fault = lambda request, answer, spoil=spoil: (
                Reply(200, {}, spoil(answer().body)) if request.path.endswith("tags%2F") else answer())
            self.layerfs("gc", self.remote, "--grace", "0", status=1, message="nothing was deleted")
        self.assertEqual(harness.tree_state(self.root), before)

    def test_a_tag_that_comes_behind_the_listing_of_rm(self):
        made = self.send(OTHER, "old")
        self.push("old", f"{self.remote}:moving")

        def miss_it(request, answer):
            reply = answer()
            if b"/moving<" in reply.body:
                self.bucket.fault = front.behave
                reply.body = re.sub(rb"<Contents><Key>[^<]*/moving<.*?</Contents>", b"", reply.body)
                reply.body = re.sub(rb"<LastModified>\d+", b"<LastModified>2100", reply.body)
            return reply
        self.bucket.fault = miss_it
        self.assertEqual(self.json("rm", f"{self.remote}:old"), {"removed": ["old"], "retired": []})
        self.assertTrue((self.root / "tags" / f"terrapin-sha256-{made}").exists())

    def test_a_gc_that_was_killed_holds_up_one_push_for_a_while(self):
        harness.need_variable("LAYERFS_LONG")
        arrived, released = self.retire_a_parent_and_hold(lambda it: it.method == "DELETE")
        gc = self.spawn(LAYERFS, "gc", self.remote, "--grace", "0")
        harness.wait_for(arrived.is_set, "the deletion")
        gc.kill()
        released.set()
        self.push("new", self.remote, message="waiting for a gc", timeout=120)
        self.assertNotIn("waiting", self.push("new", self.remote).stderr)
        self.assert_pulls(f"{self.remote}:new", self.data)


class InARegistry(Upkeep, BehindAFront, RemoteCase):
    def setUp(self):
        super().setUp()
        self.server = self.registry(deletes=True)
        self.proxy = self.front(self.server.port)
        self.remote = f"oci://{self.proxy.host}/vm"
        self.repository = Repository(self.server.host, "vm")

    def layer_blobs(self):
        blobs = (self.server.folder / "data").glob("docker/registry/v2/blobs/*/*/*/data")
        return sum(blob.read_bytes()[:8] == self.layer_file().read_bytes()[:8] for blob in blobs)

    def free_space(self):
        before = self.layer_blobs()
        self.collect()
        self.command("docker-registry", "garbage-collect", "--delete-untagged",
                     self.server.folder / "config.yml")
        return {"layers": before - self.layer_blobs()}

    def test_an_image_beside_the_snapshots_is_left_alone(self):
        image = self.repository.get(f"manifests/{self.repository.put_image()['digest']}")
        self.repository.put_manifest(image, "app")
        self.make(OTHER)
        self.layerfs("--store", self.origin, "sign", "base", "--key", self.make_key("key")[0])
        self.push("base", self.remote)
        self.assertEqual(list(self.listed().values()), [["base"]])
        self.layerfs("rm", f"{self.remote}:app", status=1, message="no layerfs snapshot")
        self.layerfs("rm", f"{self.remote}:base")
        self.assertEqual(self.collect()["leftovers"], 0)
        self.assertEqual(self.repository.tags(), ["app"])

    def test_gc_takes_the_signatures_of_a_push_that_failed(self):
        self.send(OTHER[:PAGE], "kept")
        before = self.repository.tags()
        made = self.make(OTHER)
        self.layerfs("--store", self.origin, "sign", "base", "--key", self.make_key("key")[0])
        self.proxy.fault = lambda request, answer: (
            Reply(403) if request.method == "PUT" and request.path.endswith(made) and
            "/manifests/" in request.path else answer())
        self.push("base", self.remote, status=1)
        self.assertEqual(self.json("gc", self.remote)["leftovers"], 0)
        self.assertEqual(self.collect()["leftovers"], 2)
        self.assertEqual(self.repository.tags(), before)

    def test_a_registry_that_does_not_delete_keeps_the_tag_as_it_was(self):
        self.make(OTHER)
        self.remote = f"oci://{self.registry('frozen').host}/vm"
        self.push("base", self.remote)
        self.layerfs("rm", f"{self.remote}:base", status=1, message="storage.delete.enabled")
        self.assert_pulls(f"{self.remote}:base", OTHER)

    def test_a_registry_that_deletes_tags_is_asked_for_nothing_else(self):
        made = self.send(OTHER, "vm")
        self.proxy.take_requests()
        deleted = set()

        def delete_tags(request, answer):
            if request.method == "DELETE":
                deleted.add(request.path)
                return Reply(202)
            return Reply(404) if request.path in deleted else answer()
        self.proxy.fault = delete_tags
        self.layerfs("rm", f"{self.remote}:vm")
        self.assertEqual([it.path.split("/")[-1] for it in self.proxy.requests if it.method != "GET"],
                         ["vm", f"terrapin-sha256-{made}"])

    def test_an_interrupted_rm_can_be_repeated(self):
        made = self.send(OTHER, "vm")
        self.push("vm", f"{self.remote}:other")
        self.proxy.take_requests()
        self.proxy.fault = lambda request, answer: (
            Reply(503) if request.method == "DELETE" and
            any(it.method == "PUT" for it in self.proxy.requests) else answer())
        self.layerfs("rm", f"{self.remote}:vm", "--timeout", "1", status=1)
        self.proxy.fault = front.behave
        self.assertEqual(self.listed(), {made: ["other"]})
        self.layerfs("rm", f"{self.remote}:vm")
        self.assertNotIn("vm", self.repository.tags())

    def test_every_page_of_tags_is_read(self):
        made = self.send(OTHER, "a")
        self.push("a", f"{self.remote}:z")

        def page(request, answer, last_status=200):
            if "/tags/list" not in request.path:
                return answer()
            after = request.path.partition("last=")[2]
            tag, *more = [it for it in self.repository.tags() if it > after]
            link = {"Link": f'</v2/vm/tags/list?n=1&last={tag}>; rel="next"'} if more else {}
            return Reply(200 if more else last_status, link, json.dumps({"tags": [tag]}).encode())
        self.proxy.fault = lambda request, answer: page(request, answer, 403)
        self.layerfs("rm", f"{self.remote}:a", status=1, message="cannot list")
        self.proxy.fault = page
        self.assertEqual(self.listed(), {made: ["a", "z"]})
        self.assertEqual(self.json("rm", f"{self.remote}:a")["retired"], [])

    def test_a_layer_in_parts_and_an_oci_layout(self):
        self.env["LAYERFS_PART_SIZE"] = "1M"
        self.send(BASE, "base")
        own = self.json("--store", self.origin, "ls")["snapshots"]
        self.command(harness.need_program("skopeo"), "--insecure-policy", "copy",
                     "--src-tls-verify=false", f"docker://{self.server.host}/vm:base", "oci:layout:base")
        for place in self.remote, "./layout":
            self.assertEqual(self.json("ls", place)["snapshots"], own)
            self.assertEqual(self.json("verify", f"{place}:base")["pages"], len(BASE) // PAGE)
        self.layerfs("rm", "./layout:base", status=1, message="read-only")

    def test_what_the_first_release_pushed(self):
        for blob in GOLDEN.glob("registry/blobs/*"):
            self.repository.put_blob(blob.read_bytes())
        for tag in GOLDEN.glob("registry/tags/*"):
            self.repository.put_manifest(tag.read_bytes(), tag.name)
        self.assertEqual(list(self.listed().values()), [["v1"]])
        self.assertEqual(self.json("verify", f"{self.remote}:v1")["layers"], 2)
        self.layerfs("rm", f"{self.remote}:v1")
        self.assertFalse(json.loads(self.repository.get("tags/list"))["tags"])
        self.assertEqual(self.listed(), {})


if __name__ == "__main__":
    harness.main()
