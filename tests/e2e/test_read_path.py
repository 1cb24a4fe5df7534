"""What reading through the mount costs, by its counters."""

import os
import re
import sys
from pathlib import Path

import harness
from harness import MIB, PAGE, mount_status, noise, patched, prose
from mapping import cached_pages, private_map
from reference_reader import Layer
from test_prefetch import TOUCH


def bytes_read_by(pid):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


class ReadPath(harness.LooksAtTheCache):
    def test_a_scan_decompresses_each_frame_once_however_far_apart_equal_pages_lie(self):
        text = prose(20 * MIB)
        repeats = b"".join(text[page * PAGE:][:PAGE] * 3 for page in range(0, 2000, 99))
        data = text[:MIB] + bytes(3 * PAGE) + text[MIB:] + repeats
        self.import_bytes(data, "base")
        layer, = (self.store / "layers").iterdir()
        mnt = self.mount()
        self.command(harness.tool("touch_pages"), mnt / "tags/base/memory")
        status = mount_status(mnt)
        self.assertEqual(status["frames_decoded"], Layer(self.store, layer.name).frame_count)
        self.assertEqual(status["pages_verified"], len(text + repeats) // PAGE)

    def touch(self, path, pages):
        listed = self.file("pages", "\n".join(map(str, pages)).encode())
        self.command(harness.tool("touch_pages"), path, listed)

    def record(self, pages):
        with self.mounted("--record") as mnt:
            self.touch(mnt / "tags/base/memory", pages)
        record, = (self.store / "working-sets").iterdir()
        return record

    def test_umount_says_that_a_working_set_could_not_be_saved(self):
        self.import_bytes(prose(MIB), "base")
        with self.mounted("--record") as mnt:
            (self.store / "tmp").rmdir()
            (self.store / "tmp").touch()
            self.touch(mnt / "tags/base/memory", [1])
            self.layerfs("umount", mnt, status=1, message="working set could not be saved")
            self.assertFalse(harness.is_mounted(mnt))

    def test_a_prefetch_does_not_read_a_damaged_block_of_hashes_again_for_each_page(self):
        self.snapshot("import", "-", "base", input=noise(PAGE) * 70000)
        self.record(range(66000, 68000))  # whose hashes are in the index's second block
        layer, = (self.store / "layers").iterdir()
        harness.flip_byte(layer, Layer(self.store, layer.name).regions["index"].stop - 1)
        mnt = self.mount()
        worker, path = mount_status(mnt)["worker_pid"], mnt / "tags/base/memory"
        for flags in os.O_RDONLY, os.O_RDWR:
            with self.subTest(flags), private_map(path, flags) as mapping:
                self.assertEqual(mapping[:PAGE], noise(PAGE))
                self.assertLess(bytes_read_by(worker), 16 * MIB)
        self.assertEqual(mount_status(mnt)["failures"], 0)

    def test_a_composed_mapping_leaves_no_copy_of_the_set_in_the_cache(self):
        data, pages = prose(4 * MIB), range(100, 900)
        self.import_bytes(data, "base")
        self.import_bytes(patched(data, {0: b"not in the set"}), "child", "--parent", "base")
        record = self.record(pages)
        with private_map(record) as stored:
            with open(record, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if cached_pages(stored):
                self.skipTest("this file system keeps its files in memory")
            mnt = self.mount()
            self.layerfs("run", "--", sys.executable, "-IS", "-c", TOUCH, mnt / "tags/child/memory",
                         *pages, binary=True)
            harness.wait_for(lambda: not mount_status(mnt)["prefetches_running"], "the prefetch")
            self.assertEqual(mount_status(mnt)["prefetches"], 1)
            self.assertLess(len(cached_pages(stored)) * PAGE, len(stored) // 4)

    def test_flatten_keeps_the_working_set(self):
        data = prose(MIB)
        self.import_bytes(data, "bottom")
        data = patched(data, {0: b"recorded"})
        self.import_bytes(data, "base", "--parent", "bottom")
        self.record([1, 200])
        self.import_bytes(patched(data, {PAGE: b"later"}), "child", "--parent", "base")
        for onto in (), ("--onto", "bottom"):
            with self.subTest(onto):
                self.layerfs("flatten", "child", "flat", *onto)
                self.assertIn("working set: 2 pages", self.layerfs("show", "flat").stdout)

    def test_warming_is_not_recorded_and_hides_no_touch(self):
        self.import_bytes(prose(MIB), "base")
        with self.mounted("--record") as mnt, private_map(mnt / "tags/base/memory"):
            self.layerfs("warm", "base")
            self.touch(mnt / "tags/base/memory", [1, 200])
        self.assertIn("working set: 2 pages", self.layerfs("show", "base").stdout)


if __name__ == "__main__":
    harness.main()
