"""A layer that is too large for one blob of a registry."""

import json
import shutil
import signal

import front
import harness
from front import Reply
from harness import KIB, MIB, PAGE
from registry_client import Repository
from remote_case import HEADER, RemoteCase, working_set

# No multiple of a page, so that seams lie within frames.
PART = 250_001
BASE = harness.noise(1100 * KIB)
CHILD = harness.patched(BASE, {7 * PAGE: b"child"})


def is_upload(request):
    return request.method in ("PATCH", "PUT") and len(request.body) > 50 * KIB


class Parts(RemoteCase):
    def setUp(self):
        super().setUp()
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.repository = Repository(self.server.host, "vm")
        self.remote = f"oci://{self.relay.host}/vm"
        self.env["LAYERFS_PART_SIZE"] = str(PART)
        self.make(BASE)

    def assert_pulls(self, remote, data=BASE, *arguments):
        return super().assert_pulls(remote, data, *arguments)

    def parts(self, tag="v1"):
        parts = [blob for blob in self.repository.blobs(tag) if "layer-part.v1" in blob["mediaType"]]
        self.assertGreater(len(parts), 3)
        return parts

    def bytes_uploaded(self):
        return sum(len(r.body) for r in self.relay.take_requests() if is_upload(r))

    def test_only_a_large_layer_is_cut_and_it_pulls_whole(self):
        self.make(CHILD, "child", "--parent", "base")
        self.push("child", f"{self.remote}:v1")
        pieces = [self.repository.get(f"blobs/{part['digest']}") for part in self.parts()]
        self.assertEqual([len(piece) for piece in pieces[:-1]], [PART] * 4)
        self.assert_same_bytes(b"".join(pieces), self.layer_file().read_bytes())
        types = [blob["mediaType"] for blob in self.repository.blobs("v1")]
        self.assertEqual(types.count("application/vnd.layerfs.layer.v1"), 1)
        for options in [], ["--lazy"]:
            self.assert_pulls(f"{self.remote}:v1", CHILD, *options)
        self.relay.fault = front.ignore_ranges
        self.assert_pulls(f"{self.remote}:v1", CHILD, "--lazy")

    def test_a_mount_fetches_ranges_across_the_seams(self):
        pages = [(seam * PART - HEADER) // PAGE for seam in (1, 2, 3, 4)]
        (self.origin / "working-sets" / self.layer_file().name).write_bytes(working_set(pages[2:]))
        self.push("base", f"{self.remote}:v1")
        self.layerfs("pull", "--lazy", f"{self.remote}:v1", "base")
        self.relay.take_requests()
        with self.mounted() as mount, open(mount / "tags/base/memory", "rb", buffering=0) as memory:
            for page in pages:
                memory.seek(page * PAGE)
                self.assert_same_bytes(memory.read(PAGE), BASE[page * PAGE:][:PAGE])
        requests = self.relay.take_requests()
        self.assertLess(sum(request.sent for request in requests), len(BASE) * 3 // 4)
        self.assertLessEqual({part["digest"] for part in self.parts()},
                             {request.path.rpartition("/")[2] for request in requests})

    def test_a_killed_push_goes_on_within_its_part(self):
        moved, uploads = {}, []

        def stop_in_the_third(request, answer):
            uploads.extend([request] * is_upload(request))
            if not is_upload(request) or len(uploads) < 3:
                return answer()
            request.body = request.body[:PART // 2]
            del request.headers["Content-Range"]
            moved[request.path] = answer().headers["Location"]
            self.relay.released.wait()
            return Reply(503)

        def follow(request, answer):
            request.path = moved.get(request.path, request.path)
            return answer()

        self.relay.fault = stop_in_the_third
        push = self.spawn(harness.LAYERFS, "--store", self.origin, "push", "base", f"{self.remote}:v1")
        harness.wait_for(lambda: moved, "half of the third part")
        push.send_signal(signal.SIGKILL)
        push.wait(harness.TIME_LIMIT)
        self.relay.fault = follow
        self.relay.take_requests()
        self.push("base", f"{self.remote}:v1")
        self.assertEqual(self.bytes_uploaded(), self.layer_file().stat().st_size - 2 * PART - PART // 2)
        self.assert_pulls(f"{self.remote}:v1")

    def test_parts_that_are_there_are_found_or_mounted(self):
        self.push("base", f"{self.remote}:v1")
        self.layerfs("pull", "--lazy", f"{self.remote}:v1", "base")
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.relay.take_requests()
        del self.env["LAYERFS_PART_SIZE"]
        self.push("base", f"{self.remote}:v2", message="sent 0 of 1")
        self.push("base", f"{self.remote}-second:v1", message="sent 0 of 1")
        self.layerfs("push", "child", f"{self.remote}:v3", message="sent 1 of 2")
        self.layerfs("push", "child", f"{self.remote}-third:v1", message="sent 0 of 2")
        self.assertLess(sum(len(r.body) + r.sent for r in self.relay.take_requests()), 256 * KIB)
        self.assertEqual(self.parts("v3"), self.parts("v1"))
        self.assert_pulls(f"{self.remote}-second:v1")
        self.assert_pulls(f"{self.remote}-third:v1", CHILD, "--lazy")

    def test_a_lost_part_is_noticed_and_sent_again(self):
        self.push("base", f"{self.remote}:v1")
        self.layerfs("pull", "--lazy", f"{self.remote}:v1", "base")
        shutil.rmtree(self.server.blob_path(self.parts()[2]["digest"][-64:]).parent)
        self.layerfs("verify", status=3, message="part 3")
        self.relay.take_requests()
        self.push("base", f"{self.remote}:v1")
        self.assertEqual(self.bytes_uploaded(), PART)
        self.assert_same_bytes(self.exported("base"), BASE)

    def test_a_wrong_list_of_parts_is_not_believed(self):
        def swap_two(request, answer):
            reply = answer()
            if reply.body[:9] == b'{"parts":':
                parts = json.loads(reply.body)["parts"]
                reply.body = json.dumps({"parts": [parts[0], parts[2], parts[1], *parts[3:]]}).encode()
            return reply

        self.push("base", f"{self.remote}:v1")
        self.relay.fault = swap_two
        self.layerfs("pull", f"{self.remote}:v1", "x", "--timeout", "1", status=3,
                     message="list of parts does not match")

    def test_parts_outlast_the_registrys_gc_and_copies(self):
        self.push("base", f"{self.remote}:v1")
        self.command(self.server.argv[0], "garbage-collect", "-m", self.server.folder / "config.yml")
        self.command(harness.need_program("skopeo"), "--insecure-policy", "copy",
                     "--src-tls-verify=false", f"docker://{self.server.host}/vm:v1", "oci:layout:v1")
        for options in [], ["--lazy"]:
            self.assert_pulls("layout:v1", BASE, *options)

    def test_a_registrys_lower_limit_is_found_out(self):
        del self.env["LAYERFS_PART_SIZE"]
        for name, refusal in (("", Reply(413)),
                              ("-b", Reply(400, {}, b'{"errors":[{"code":"SIZE_INVALID"}]}'))):
            self.relay.fault = lambda request, answer: refusal if len(request.body) > 600_000 else answer()
            self.push("base", f"{self.remote}{name}:v1", "--force")
            self.assert_pulls(f"{self.remote}{name}:v1")
        self.assertEqual(max(blob["size"] for blob in self.repository.blobs("v1")), MIB // 2)
        self.relay.fault = lambda request, answer: Reply(413) if is_upload(request) else answer()
        self.push("base", f"{self.remote}:v1", "--force", status=1, message="part 1: .*413")

    def test_a_bad_part_size_is_refused(self):
        for size in "many", "0", "100":
            self.push("base", self.remote, env={"LAYERFS_PART_SIZE": size}, status=1,
                      message="LAYERFS_PART_SIZE must be")


if __name__ == "__main__":
    harness.main()
