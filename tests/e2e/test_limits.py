"""Each limit, and a newer format, is refused quickly and by name, and nothing changes.

LAYERFS_LONG=1 adds the tests that first fill a snapshot to its limits.
"""

import os
import resource
import unittest

import harness
import reference_reader as reference
import stores
from harness import GIB, MIB, PAGE

TIB = 1024 * GIB


def frugally():
    """A refusal that reads or allocates for its input first runs into these."""
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    if not harness.SANITIZED:
        resource.setrlimit(resource.RLIMIT_DATA, (48 * MIB, 48 * MIB))


class Refusals(stores.StoreCase):
    def refused(self, message, *arguments, status=1):
        before = harness.tree_state(self.store)
        self.layerfs(*arguments, status=status, message=message, preexec_fn=frugally)
        self.assertEqual(harness.tree_state(self.store), before)

    def add_manifest(self, text, tag):
        snapshot = reference.terrapin_id(text.encode())
        (self.store / "snapshots" / snapshot).write_text(text)
        (self.store / "tags" / tag).write_text(f"{harness.ID_PREFIX}{snapshot}\n")
        return snapshot


class Limits(Refusals):
    def test_file_of_16_tib(self):
        try:
            too_long = self.sparse_file("long", 16 * TIB + 1)
        except OSError:
            raise unittest.SkipTest(f"{self.dir} cannot hold a file of 16 TiB") from None
        self.refused("limit of 16.0 TiB", "import", too_long, "long")

        last = {16 * TIB - PAGE: harness.noise(PAGE)}
        self.snapshot("import", self.sparse_file("long", 16 * TIB, last), "long", "--parent", "base")
        self.layerfs("export", "long/memory", "out")
        with open(self.dir / "out", "rb") as out:
            self.assertEqual(os.pread(out.fileno(), 2 * PAGE, 16 * TIB - PAGE), harness.noise(PAGE))

    def test_file_size_limit_of_the_process(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (PAGE, PAGE))

        self.layerfs("import", self.file("large", harness.noise(9 * PAGE)), "large",
                     preexec_fn=limit, status=1, message="cannot write to store .*File too large")
        self.assertEqual(os.listdir(self.store / "tmp"), [])
        harness.need_device("/dev/fuse")
        (self.dir / "mnt").mkdir()
        self.layerfs("mount", "mnt", preexec_fn=limit, status=1, message="raise 'ulimit -f'")

    def test_names(self):
        source = self.file("source", b"x")
        for longest, message in [("n" * 255, "255 bytes"),
                                 ("/".join(["n" * 204] * 5), "1024 bytes")]:
            self.snapshot("import", source, "named", "--as", longest)
            self.refused(f"limit of {message}", "import", source, "named", "--as", longest + "n",
                         status=None)
        self.layerfs("tag", "base", "t" * 255)
        self.refused("limit of 255 bytes", "tag", "base", "t" * 256, status=2)

    def test_depth_of_a_directory(self):
        self.file("tree/" + "d/" * 31 + "file", b"x")
        self.snapshot("import", "tree", "deep")
        self.file("tree/" + "d/" * 32 + "file", b"x")
        self.refused("limit of 32 levels", "import", "tree", "deep")

    def test_manifest_of_64_mib(self):
        os.truncate(self.store / "snapshots" / self.child, TIB)
        self.layerfs("show", "child", status=3, message="limit of 64.0 MiB", preexec_fn=frugally)

    def test_tag_and_layer_that_have_grown_huge(self):
        layer = reference.read_manifest(self.store, self.base)[b"memory"].layers[0]
        os.truncate(layer.path, TIB)
        os.truncate(self.store / "tags/child", TIB)
        report = self.layerfs("verify", status=3, preexec_fn=frugally).stdout
        self.assertIn("its file is too long", report)
        self.assertIn("tag 'child': it is damaged", report)

    def test_stack_of_65536_layers(self):
        self.add_manifest("layerfs-snapshot 1\nfile 1 memory\n" + f"layer {'0' * 64}\n" * 65537, "deep")
        self.refused("more layers than the limit of 65536", "export", "deep/memory", "-", status=3)

    def test_delta_over_65536_layers_merges_them(self):
        harness.need_variable("LAYERFS_LONG")
        self.command(harness.tool("fill_store"), "stack",
                     self.file("pages", harness.noise(MIB) * 256), 65536)
        more = self.snapshot("import", "--diff", self.sparse_file("diff", 256 * MIB, {0: b"x"}),
                             "more", "--parent", "stack")
        self.assertEqual(len(reference.read_manifest(self.store, more)[b"memory"].layers), 2)

    def test_snapshot_of_65536_entries(self):
        harness.need_variable("LAYERFS_LONG")
        tree = self.file("tree/0", b"").parent
        for number in range(1, 65536):
            os.mknod(f"{tree}/{number}")
        self.snapshot("import", tree, "wide")
        self.file("tree/one more", b"")
        self.refused("at most 65536 files and directories", "import", tree, "wide")

    def test_mount_of_256_snapshots_and_256_threads(self):
        only, threads = ["--only", "base"] * 256, ["-o", "threads=256"]
        with self.mounted(*only, *threads) as mnt:
            self.assert_same_bytes((mnt / "tags/base/memory").read_bytes(), stores.BASE)
            tasks = f"/proc/{harness.mount_status(mnt)['worker_pid']}/task"
            harness.wait_for(lambda: len(os.listdir(tasks)) > 256, "the threads")
        self.refused("at most 256 snapshots", "mount", *only, "--only", "child", mnt, status=2)
        self.refused("from 1 to 256", "mount", "-o", "threads=257", mnt, status=2)


class NewerFormat(Refusals):
    def test_store(self):
        (self.store / "format").write_text("layerfs-store 2\nand more\n")
        (self.dir / "mnt").mkdir()
        for arguments in (["ls"], ["verify"], ["gc"], ["rm", "base"], ["mount", "mnt"],
                          ["import", self.file("source", b"x"), "new"]):
            self.refused("has format 2, newer than format 1.*upgrade", *arguments)

    def test_manifest_is_not_taken_for_garbage(self):
        self.add_manifest("layerfs-snapshot 2\n", "child")
        self.refused("has format 2.*upgrade", "export", "child/memory", "-")
        self.refused("nothing was deleted.*has format 2", "gc")

    def test_directory_of_another_program(self):
        (self.store / "format").unlink()
        self.refused("is not a layerfs store", "gc")


if __name__ == "__main__":
    harness.main()
