"""`layerfs id`, with each hasher, against git and against the published vectors."""

import json
import os
from pathlib import Path

import harness
from harness import GIB, ID_PREFIX, MIB

BLOCK = 2 * MIB
PLAIN = {"LAYERFS_HASHER": "openssl", "LAYERFS_THREADS": "1"}
VECTORS = Path(os.environ.get("LAYERFS_TERRAPIN_VECTORS")
               or harness.SOURCE.parent / "shared" / "terrapin-vectors.json")


class Terrapin(harness.Case):
    def setUp(self):
        super().setUp()
        self.command(harness.need_program("git"), "init", "-q", "--object-format=sha256")

    def gitoid(self, data):
        printed = self.command("git", "hash-object", "--stdin", "--no-filters", input=data).stdout
        return bytes.fromhex(printed)

    def tree(self, data):
        if len(data) <= BLOCK:
            return self.gitoid(data)
        return self.tree(b"".join(self.gitoid(data[at:at + BLOCK])
                                  for at in range(0, len(data), BLOCK)))

    def id_by_git(self, tree, length):
        manifest = f"terrapin: sha256\nblock_size: {BLOCK}\nlength: {length}\ntree: {tree.hex()}\n"
        return self.gitoid(manifest.encode()).hex()

    def assert_id(self, source, expected, **options):
        for env in {}, PLAIN:
            printed = self.layerfs("id", source, env=env, **options).stdout
            self.assertEqual(printed, f"{ID_PREFIX}{expected}  {source}\n", env)

    def test_files_and_pipes_have_the_id_that_git_gives(self):
        mixed = harness.noise(9 * BLOCK) + bytes(2 * BLOCK + 7) + harness.noise(15 * BLOCK, 1)
        for data in (b"", b"x", bytes(BLOCK), mixed[:BLOCK - 1], mixed[:BLOCK + 1], mixed):
            with self.subTest(length=len(data)):
                expected = self.id_by_git(self.tree(data), len(data))
                self.assert_id(self.file("data", data), expected)
                self.assert_id("-", expected, input=data)

    def test_a_sparse_file_with_three_levels_has_the_id_that_git_gives(self):
        length = 130 * GIB + 3
        leaves = self.gitoid(bytes(BLOCK)) * (length // BLOCK) + self.gitoid(b"end")
        self.assert_id(self.sparse_file("sparse", length, {length - 3: b"end"}),
                       self.id_by_git(self.tree(leaves), length))

    def test_lanes_are_used_unless_the_environment_forces_the_plain_hasher(self):
        flags = Path("/proc/cpuinfo").read_text().split()
        lanes = "avx512" if "avx512bw" in flags else "sha-ni" if "sha_ni" in flags else None
        if os.environ.get("LAYERFS_HASHER") == "openssl":
            harness.skip_optional("LAYERFS_HASHER turns the lanes off")
        if not lanes:
            harness.skip_optional("this CPU has neither AVX-512 nor SHA-NI")
        if "IPSEC_MB_LIBRARY:FILEPATH=/" not in (harness.BUILD / "CMakeCache.txt").read_text():
            self.skipTest("libipsec-mb is not installed")
        self.assertEqual(self.json("--version")["hasher"], f"ipsec-mb-{lanes}")
        self.assertEqual(self.json("--version", env=PLAIN)["hasher"], "openssl")

    def test_the_published_vectors_pass(self):
        # They belong to another project. The tests above cover the same ground without them.
        if not VECTORS.exists():
            harness.skip_optional("LAYERFS_TERRAPIN_VECTORS names no file")
        vectors = json.loads(VECTORS.read_text())
        for vector in vectors["input_vectors"]:
            self.assert_id("-", vector["id"], input=vector["input"].encode())
        for vector in vectors["zero_vectors"]:
            self.assert_id(self.sparse_file(vector["name"], vector["length"]), vector["id"])


if __name__ == "__main__":
    harness.main()
