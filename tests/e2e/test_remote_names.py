"""What people paste: a registry's digest, an index around the artifact, and an OCI layout."""

import platform

import harness
from front import Reply
from harness import KIB
from registry_client import Repository
from remote_case import BASE, RemoteCase

DATA, OTHER = BASE[:128 * KIB], BASE[-64 * KIB:]
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def built_for(descriptor, architecture):
    return {**descriptor, "platform": {"os": "linux", "architecture": architecture}}


class Pasted(RemoteCase):
    def setUp(self):
        super().setUp()
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.repository = Repository(self.server.host, "vm")
        self.remote = f"oci://{self.relay.host}/vm"
        self.base, self.other = self.make(DATA), self.make(OTHER, "other")
        self.push("base", f"{self.remote}:v1")
        self.push("other", f"{self.remote}:v2")
        self.first, self.second = self.repository.describe("v1"), self.repository.describe("v2")

    def assert_pulls_both_ways(self, remote, data=DATA):
        for options in [], ["--lazy"]:
            self.assert_pulls(remote, data, *options)

    def assert_all_name(self, snapshot, *remotes):
        for remote in remotes:
            self.assertEqual(self.snapshot("pull", remote, "named"), snapshot)

    def copy(self, tag, destination, *options):
        self.command(harness.need_program("skopeo"), "--insecure-policy", "copy", *options,
                     "--src-tls-verify=false", f"docker://{self.server.host}/vm:{tag}", destination)

    def test_a_digest_decides_whatever_tag_stands_beside_it(self):
        digest = self.first["digest"]
        self.assert_pulls_both_ways(f"{self.remote}@{digest}")
        self.assert_all_name(self.base, f"{self.remote}:v2@{digest}", f"{self.remote}:gone@{digest.upper()}")
        self.layerfs("pull", f"{self.remote}@sha256:{'0' * 64}", "x", status=1, message="no manifest")
        self.layerfs("pull", f"{self.remote}@{digest[:-1]}", "x", status=2, message="64 digits")
        self.layerfs("pull", f"{self.origin}:base@{digest}", "x", status=1, message="give the ID")
        self.push("base", f"{self.remote}@{digest}", status=1, message="not a registry's digest")

    def test_neither_the_registry_nor_a_mirror_can_answer_a_digest_with_another_snapshot(self):
        def substitute(request, answer):
            request.path = request.path.replace(self.first["digest"], self.second["digest"])
            return answer()

        self.repository.put_index([self.first], "index")
        self.relay.fault = substitute
        for suffix in f"@{self.first['digest']}", ":index":
            self.layerfs("pull", self.remote + suffix, "x", "--timeout", "1", status=3,
                         message="does not match its digest")
        self.relay.fault = lambda request, answer: Reply(503)
        self.layerfs("pull", f"{self.remote}:other@{self.first['digest']}", "x", "--mirror", self.origin,
                     "--timeout", "1", status=1)
        self.assert_nothing_pulled()

    def test_an_index_with_other_entries_around_an_index(self):
        image = self.repository.put_image()
        inner = self.repository.put_index([built_for(image, "unknown"), self.first, self.first])
        outer = self.repository.put_index([built_for(image, ARCHITECTURE), inner], "all")
        self.assert_pulls_both_ways(f"{self.remote}:all")
        self.assert_all_name(self.base, f"{self.remote}@{outer['digest']}", f"{self.remote}:all@{self.base}")

        self.relay.fault = lambda request, answer: (Reply(404) if image["digest"] in request.path
                                                    else answer())
        self.assert_pulls(f"{self.remote}:all", DATA)
        self.relay.fault = lambda request, answer: answer()
        self.repository.put_index([image], "images")
        self.layerfs("pull", f"{self.remote}:images", "x", status=1, message="holds no layerfs snapshot")
        for _ in range(8):
            outer = self.repository.put_index([outer], "deep")
        self.layerfs("pull", f"{self.remote}:deep", "x", status=1, message="nested too deeply")

    def test_of_several_snapshots_the_pin_or_the_architecture_chooses(self):
        self.repository.put_index([self.first, self.second], "both")
        self.layerfs("pull", f"{self.remote}:both", "x", status=1,
                     message=f"several snapshots.*{self.first['digest']}.*{self.second['digest']}")
        self.assert_all_name(self.other, f"{self.remote}:both@{self.other}")
        self.repository.put_index([built_for(self.first, "s390x"), built_for(self.second, ARCHITECTURE)],
                                  "each")
        self.assert_all_name(self.other, f"{self.remote}:each")
        self.assert_all_name(self.base, f"{self.remote}:each@{self.base}")

    def test_a_layout_by_tag_id_and_digest(self):
        self.repository.put_index([self.first], "index")
        self.copy("v1", "oci:layout:v1")
        self.copy("v2", "oci:layout:registry.example/vm:v2")
        self.copy("index", "oci:layout:index", "--all")
        self.server.stop()
        before = harness.tree_state(self.dir / "layout")
        self.assert_pulls_both_ways("layout:v1")
        self.assert_all_name(self.base, "oci:layout:v1", f"oci:{self.dir}/layout:index",
                             f"layout@{self.base}", f"layout@{self.first['digest']}")
        self.assert_all_name(self.other, "layout:v2")
        self.layerfs("pull", "layout:v3", "x", status=1, message="no tag 'v3'")
        self.layerfs("pull", "layout", "x", status=1, message="several snapshots")
        self.layerfs("pull", f"layout@{'0' * 64}", "x", status=1, message="matches the pin")
        self.push("base", "layout:v3", status=1, message="OCI layout is read-only")
        self.assertEqual(harness.tree_state(self.dir / "layout"), before)

    def test_a_layout_without_a_tag_serves_a_mount_and_its_signatures(self):
        private, public = self.make_key("key")
        self.layerfs("sign", "base", "--key", private, "--store", self.origin)
        self.push("base", f"{self.remote}:v1")
        self.copy("v1", "oci:layout")
        self.assert_pulls_both_ways("oci:layout")
        self.layerfs("pull", "layout:v1", "x", status=1, message="no tag 'v1'")
        self.layerfs("pull", "--lazy", "layout", "vm", "--trust", public, "--store", "lazy")
        with self.mounted("--store", self.dir / "lazy", "--trust", public, cwd="/") as mount:
            self.assert_same_bytes((mount / "tags/vm/memory").read_bytes(), DATA)

    def test_a_damaged_layout_gives_no_snapshot(self):
        self.copy("v1", "oci:layout:v1")
        harness.flip_byte(max(self.dir.glob("layout/blobs/*/*"), key=lambda p: p.stat().st_size), 9000)
        self.layerfs("pull", "layout:v1", "x", "--timeout", "1", status=3)
        self.assert_nothing_pulled()


if __name__ == "__main__":
    harness.main()
