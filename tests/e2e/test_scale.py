"""Deep, wide and huge stores work within 1,024 descriptors. tests/bench/scale_rows.py times them."""

import os

import crowd
import harness
import readers
import stores
from harness import GIB, MIB, PAGE

SNAPSHOTS = int(os.environ.get("LAYERFS_SNAPSHOTS", 1200))
MAPPERS = 500


class Scale(stores.MemoryCase):
    def test_stack_of_4096_deltas(self):
        # Layers of four pages are too large to be kept in memory, so each wants a descriptor.
        data = harness.noise(4096 * 4 * PAGE)
        self.command(harness.tool("fill_store"), "stack", self.file("flat", data), 4096)
        self.layerfs("gc")
        self.layerfs("verify")

        mountpoint = self.mount()
        self.assertEqual(len(os.listdir(mountpoint / "tags/stack/LAYERS/memory")), 4096)
        with readers.by_mmap(mountpoint / "tags/stack/memory") as read:
            self.assert_same_bytes(read(0, len(data)), data)
        data = harness.patched(data, {5 * PAGE: b"one more"})
        self.import_bytes(data, "top", "--parent", "stack")
        self.assertLess(len(os.listdir(mountpoint / "tags/top/LAYERS/memory")), 17)
        self.assertEqual(self.snapshot("flatten", "top", "flat"), self.import_bytes(data, "flat"))

    def test_sparse_tebibyte(self):
        size, page = 1024 * GIB, harness.noise(PAGE)
        source = self.sparse_file("huge", size, {0: page, 512 * GIB: page, size - PAGE: page})
        self.snapshot("import", source, "huge")
        self.layerfs("verify")
        mountpoint = self.mount()
        path = mountpoint / "tags/huge/memory"
        self.assertEqual(readers.data_pages(path), readers.data_pages(source))
        with readers.by_mmap(path) as read:
            self.assertEqual(read(size - 2 * PAGE, 2 * PAGE), bytes(PAGE) + page)
        with self.subTest("memory"):
            harness.need_plain_build()
            worker = harness.mount_status(mountpoint)["worker_pid"]
            self.assertLess(crowd.memory_bytes(worker, "VmHWM"), 64 * MIB)

    def test_many_snapshots_and_mappers(self):
        base = harness.patched(bytes(MIB), {MIB - 8 * PAGE: harness.noise(8 * PAGE)})
        self.import_bytes(base, "base")
        self.command(harness.tool("fill_store"), "siblings", "base", SNAPSHOTS)
        self.assertEqual(len(self.json("ls")["snapshots"]), SNAPSHOTS + 1)
        mountpoint = self.mount()
        self.assertEqual(len(os.listdir(mountpoint / "tags")), SNAPSHOTS + 1)

        with crowd.mappers(mountpoint, MAPPERS, base):
            self.layerfs("rm", *self.tags())
            self.layerfs("gc")
            self.assertEqual(len(os.listdir(self.store / "snapshots")), MAPPERS)
        harness.wait_for(lambda: self.layerfs("gc") and not os.listdir(self.store / "layers"),
                         "gc to take what is no longer mapped")


if __name__ == "__main__":
    crowd.limit_descriptors()
    harness.main()
