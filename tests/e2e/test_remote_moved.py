"""A lazy host follows a layer into another encoding, and says so when no remote has it any more."""

import hashlib
import json
import shutil

import front
import harness
import servers
from front import refuse
from harness import KIB, MIB, PAGE
from lazy_case import WatchedMount
from test_remote_s3 import StandIn

ENCODINGS = "none", "zstd:9", "zstd:1", "none"


class Following(WatchedMount):
    data = harness.prose(3 * MIB)

    def push_again(self, remote, encoding, tag="base"):
        self.layerfs("compress", tag, encoding, "--store", self.origin)
        self.push(tag, remote, "--force")

    def assert_follows(self, remote, clean_up=lambda: None):
        self.serve()
        self.assert_reads(0)
        for number, encoding in enumerate(ENCODINGS, 1):
            self.push_again(remote, encoding)
            clean_up()
            self.assert_reads(number * 512 * KIB)
        self.layerfs("verify")
        self.assert_same_bytes(self.exported("base"), self.data)
        self.assertEqual(self.status("failures"), 0)


class Stores(Following):
    def test_in_a_directory(self):
        self.push("base", "./shared:v1")
        self.layerfs("pull", "--lazy", "./shared:v1", "base")
        self.assert_follows("./shared:v1", lambda: self.layerfs("gc", "--store", "shared"))

    def test_on_a_web_server(self):
        self.push("base", "./shared:v1")
        self.layerfs("pull", "--lazy", f"{self.front(self.dir / 'shared').url}:v1", "base")
        self.assert_follows("./shared:v1")

    def test_in_a_bucket(self):
        bucket = self.start(StandIn(self.dir / "s3"))
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=bucket.url)
        self.push("base", remote := f"s3://{servers.S3_BUCKET}/vms:v1")
        self.layerfs("pull", "--lazy", remote, "base")
        self.assert_follows(remote)


class Registries(Following):
    def setUp(self):
        super().setUp()
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.repository = f"oci://{self.relay.host}/web"
        self.remote = f"{self.repository}:v1"
        self.push("base", self.remote)
        self.layerfs("pull", "--lazy", self.remote, "base")
        self.blob = self.blob_now()

    def blob_now(self):
        return self.server.blob_path(hashlib.sha256(self.layer_file().read_bytes()).hexdigest())

    def collect_garbage(self):
        self.command(self.server.argv[0], "garbage-collect", "--delete-untagged",
                     self.server.folder / "config.yml")
        self.assertFalse(self.blob.exists())
        self.blob = self.blob_now()

    def keep_only_digests(self):
        """As in the records of the first release."""
        path = self.store / "partial" / self.layer_file().name
        sources = [{key: value for key, value in source.items() if key != "snapshot"}
                   for source in json.loads(path.read_text())["sources"]]
        path.unlink()
        path.write_text(json.dumps({"sources": sources}))

    def list_no_tags(self):
        self.relay.fault = lambda request, answer: (front.Reply(404) if "tags/list" in request.path
                                                    else answer())

    def keep_only_a_child(self):
        child = harness.patched(self.data, {0: bytes(PAGE)})
        self.import_bytes(child, "child", "--parent", "base")
        self.layerfs("rm", "base")
        self.layerfs("gc")
        self.assertFalse((self.store / "snapshots" / self.id).exists())
        return child

    def test_through_its_gc_again_and_again(self):
        self.assert_follows(self.remote, self.collect_garbage)

    def test_from_a_record_that_names_only_a_digest(self):
        self.keep_only_digests()
        self.list_no_tags()
        self.push_again(self.remote, "none")
        self.collect_garbage()
        self.assert_same_bytes(self.exported("base"), self.data)

    def test_for_a_child_whose_parent_is_gone_from_the_host(self):
        child = self.keep_only_a_child()
        self.list_no_tags()
        self.push_again(self.remote, "none")
        self.collect_garbage()
        self.assert_same_bytes(self.exported("child"), child)

    def test_into_a_snapshot_that_the_host_has_never_seen(self):
        self.make(harness.patched(self.data, {0: bytes(PAGE)}), "sibling", "--parent", "base")
        self.push_again(f"{self.repository}:v2", "none", "sibling")
        self.blob.unlink()
        self.layerfs("pull", self.remote, "base")
        self.layerfs("verify")
        self.assert_same_bytes(self.exported("base"), self.data)

    def test_while_a_read_waits_for_a_blob_that_is_damaged_or_fails(self):
        def fail_it():
            digest = self.blob_now().parent.name
            self.relay.fault = lambda request, answer: (front.Reply(500) if digest in request.path
                                                        else answer())

        self.serve()
        for offset, harm, cause, encoding in (
                (MIB, lambda: self.blob.write_bytes(self.damaged_blob()), "wrong bytes", "none"),
                (2 * MIB, fail_it, "500", "zstd:9")):
            harm()
            reader = self.touch(offset)
            self.assert_waits(reader, cause)
            self.push_again(self.remote, encoding)
            self.assert_gets(reader, offset)

    def test_right_after_a_look_that_met_silence(self):
        def stall_the_first_look(request, answer):
            return silence(request, answer) if "/manifests/" in request.path else answer()

        silence = front.for_the_first(1, front.stall_until(self.relay.released))
        self.serve()
        self.push_again(self.remote, "none")
        self.blob.unlink()
        self.relay.take_requests()
        self.relay.fault = stall_the_first_look
        self.assert_reads(MIB)
        # Each retry asks for the old blob, and they come ever more slowly.
        self.assertLess(sum(self.blob.parent.name in r.path for r in self.relay.requests), 10)

    def damaged_blob(self):
        right = self.blob.read_bytes()
        return right[:PAGE] + bytes(MIB) + right[PAGE + MIB:]


class Gone(WatchedMount):
    def setUp(self):
        super().setUp()
        self.layer = self.layer_file()
        self.server = self.front()
        self.layerfs("pull", "--lazy", self.server.url, "base")
        self.import_bytes(harness.patched(self.data, {0: bytes(PAGE)}), "child", "--parent", "base")
        self.import_bytes(b"its own", "own")

    def unavailable(self):
        """The tags that ls marks, the same as text and as JSON."""
        tags = sorted(snapshot["tags"][0] for snapshot in self.json("ls")["snapshots"]
                      if snapshot["unavailable"])
        rows = self.layerfs("ls").stdout.splitlines()
        self.assertEqual([row.split()[0] for row in rows if row.endswith("unavailable")], tags)
        return tags

    def assert_named(self, status, cause, *options):
        damage, = self.json("verify", *options, status=status, message="cannot be fetched")["damage"]
        self.assertEqual(damage["name"], self.layer.name)
        self.assertRegex(damage["message"], cause)
        self.assertEqual(sorted(hurt["tags"] for hurt in damage["hurts"]), [["base"], ["child"]])

    def test_a_layer_that_no_source_has_is_named_with_what_it_hurts(self):
        self.layerfs("verify")
        self.assertEqual(self.unavailable(), [])
        self.layer.write_bytes(self.layer.read_bytes()[:MIB])
        self.assert_named(3, "gone.* not as long")
        self.layer.unlink()
        self.assert_named(3, f"gone.*{self.server.url}.* 404", "child")
        self.assertEqual(self.unavailable(), ["base", "child"])
        self.layerfs("ls", "--tree", message=f"{self.layer.name}.* 404")
        self.layerfs("verify", "own")

    def test_one_source_is_enough(self):
        shutil.copytree(self.origin, self.dir / "mirror")
        self.layerfs("pull", "--lazy", "./mirror", "base")
        shutil.rmtree(self.dir / "mirror")
        self.layerfs("verify")
        self.assertEqual(self.unavailable(), [])
        self.layer.unlink()
        self.assert_named(3, "mirror: cannot open the directory.*; .* 404")

    def test_what_is_all_here_needs_no_source(self):
        self.exported("base")
        self.server.take_requests()
        self.server.fault = refuse(404)
        self.layerfs("verify")
        self.assertEqual((self.unavailable(), self.server.requests), ([], []))

    def test_a_remote_that_is_down_is_not_called_gone(self):
        self.server.fault = front.for_the_first(2, refuse(503))
        self.layerfs("verify")
        self.server.stop()
        self.assert_named(1, "unreachable.*refused", "--timeout", "1")
        self.assertEqual(self.unavailable(), ["base", "child"])

    def test_ls_does_not_wait_for_a_silent_remote(self):
        self.server.fault = front.stall_until(self.server.released)
        self.assertRegex(self.layerfs("ls", message="no answer").stdout, "base .*unavailable")


if __name__ == "__main__":
    harness.main()
