"""capture --pid gives what an import of the same bytes gives, however they are mapped.

LAYERFS_SWAP=1 adds a test that gives the machine a swap file for a moment, as the nested lane can.
"""

import mmap
import re
from pathlib import Path

import harness
from capture_case import SIZE, Restored
from harness import LAYERFS, MIB, PAGE, noise, patched, prose
from stand_in import MADV_PAGEOUT, PROT_NONE, StandIn


class Flat(Restored):
    def assert_captures_there(self, expected, *regions):
        """For a file whose ends do not show in the process."""
        self.refused("cannot tell where .* a balloon may cover")
        self.assert_captures(expected, *(f"--region={a}:{o}:{n}" for a, o, n in regions))

    def test_writes_zeros_and_rewrites(self):
        ram = self.map()
        changes = {5: b"base", 11 * PAGE: b"delta", 21 * PAGE: b"zero run", 650 * PAGE: b"hole",
                   30 * PAGE: bytes(2 * PAGE), 40 * PAGE: self.data[40 * PAGE:42 * PAGE],
                   SIZE - 1: b"!"}
        for offset, piece in changes.items():
            self.vmm.write(ram + offset, piece)
        self.assert_captures(patched(self.data, changes))

    def test_pages_that_were_only_read_add_no_layer(self):
        self.vmm.read(self.map(), SIZE)
        self.assertEqual(self.capture(), self.parent)

    def test_untouched_pages_are_not_read(self):
        self.vmm.write(self.map(), b"one page")
        self.capture()
        smaps = Path(f"/proc/{self.vmm.pid}/smaps").read_text()
        resident = re.findall(rf"{re.escape(str(self.mnt))}/.*?\nRss: +(\d+) kB", smaps, re.DOTALL)
        self.assertEqual(sum(map(int, resident)), 4)

    def test_swapped_pages(self):
        harness.need_variable("LAYERFS_SWAP")
        swap = self.file("swap", bytes(8 * MIB))
        swap.chmod(0o600)
        self.command("mkswap", swap)
        self.command("swapon", swap)
        self.addCleanup(self.command, "swapoff", swap)
        ram, changes = self.map(), {0: noise(300 * PAGE, 1), 620 * PAGE: noise(50 * PAGE, 2)}
        for offset, piece in changes.items():
            self.vmm.write(ram + offset, piece)
        self.vmm.libc("madvise", ram, SIZE, MADV_PAGEOUT)
        status = Path(f"/proc/{self.vmm.pid}/status").read_text()
        self.assertGreater(int(re.search(r"VmSwap:\s*(\d+) kB", status)[1]), 1000)
        self.assert_captures(patched(self.data, changes))

    def test_split_protected_and_dropped_mappings(self):
        ram = self.map()
        for page in 100, 200, 300:
            self.vmm.write(ram + page * PAGE, b"written")
        self.vmm.libc("mprotect", ram + 99 * PAGE, 3 * PAGE, PROT_NONE)
        self.vmm.libc("madvise", ram + 199 * PAGE, 3 * PAGE, mmap.MADV_DONTDUMP)
        self.vmm.libc("madvise", ram + 300 * PAGE, PAGE, mmap.MADV_DONTNEED)
        self.assert_captures(patched(self.data, {n * PAGE: b"written" for n in (100, 200)}))

    def test_balloons_in_the_middle_and_at_both_ends(self):
        ram = self.map()
        for page, count in (0, 3), (8, 20), (590, 20), (SIZE // PAGE - 400, 400):
            self.vmm.map_anonymous(count * PAGE, at=ram + page * PAGE)
        for offset in PAGE, 12 * PAGE, SIZE - 100:
            self.vmm.write(ram + offset, b"deflated")
        self.assert_captures_there(self.vmm.read(ram, SIZE), (ram, 0, SIZE))

    def test_two_regions_with_balloons_where_they_meet(self):
        low, high = self.map(3 * MIB), self.map(MIB, 3 * MIB)
        self.vmm.map_anonymous(5 * PAGE, at=low + 3 * MIB - 5 * PAGE)
        self.vmm.map_anonymous(7 * PAGE, at=high)
        for address in low, low + 3 * MIB - 4, high, high + 100 * PAGE:
            self.vmm.write(address, b"here")
        self.assert_captures_there(self.vmm.read(low, 3 * MIB) + self.vmm.read(high, MIB),
                                   (low, 0, 3 * MIB), (high, 3 * MIB, MIB))

    def test_part_of_a_file_keeps_the_rest_and_not_its_neighbours(self):
        space = self.vmm.reserve(SIZE)
        self.vmm.fill(self.vmm.map_anonymous(2 * MIB + PAGE, at=space), 0xEE, 2 * MIB + PAGE)
        ram = self.vmm.map_file(self.memory, MIB, MIB, at=space + MIB)
        self.vmm.write(ram, b"offset")
        self.refused("cannot tell where .* has 3.0 MiB")
        self.assert_captures(patched(self.data, {MIB: b"offset"}), f"--region={ram}:{MIB}:{MIB}",
                             message="leave out 3.0 MiB")

    def test_a_region_that_is_all_balloon_is_not_left_out(self):
        low, high = self.map(3 * MIB), self.map(MIB, 3 * MIB)
        self.vmm.write(self.vmm.map_anonymous(MIB, at=high), b"deflated")
        self.refused("cannot tell where .* has 1.0 MiB")
        self.assert_captures(self.data[:3 * MIB] + self.vmm.read(high, MIB),
                             f"--region={low}:0:{3 * MIB}", f"--region={high}:{3 * MIB}:{MIB}")

    def test_the_parent_is_found_after_its_tag_has_moved_and_gc(self):
        self.vmm.write(self.map(), b"kept")
        self.import_bytes(noise(SIZE), "parent")
        self.layerfs("rm", "base")
        self.layerfs("gc")
        self.assert_captures(patched(self.data, {0: b"kept"}))

    def test_a_second_capture_builds_on_the_first(self):
        ram = self.map()
        self.vmm.write(ram, b"first")
        self.vmm.write(ram + PAGE, b"undone")
        self.parent = self.capture()
        self.vmm.write(ram + PAGE, self.data[PAGE:2 * PAGE])
        self.assert_captures(patched(self.data, {0: b"first"}))

    def test_of_two_snapshots_with_one_inode_the_mapped_one_is_the_parent(self):
        states = [self.file(f"state-{n}", prose(8 * PAGE, n)) for n in range(2)]
        for n, state in enumerate(states):
            self.import_bytes(self.data, f"twin-{n}", "--parent", "parent", "--add", f"state={state}")
        self.assertEqual(*((self.mnt / f"tags/twin-{n}/memory").stat().st_ino for n in range(2)))
        self.memory = self.mnt / "tags/twin-1/memory"
        self.vmm.write(self.map(), b"twin")
        state = self.file("new-state", patched(states[1].read_bytes(), {0: b"new"}))
        self.assertEqual(self.capture("--add", f"state={state}"), self.import_bytes(
            patched(self.data, {0: b"twin"}), "same", "--parent", "twin-1", "--add", f"state={state}"))
        self.capture()
        self.assertFalse((self.mnt / "tags/child/state").exists(), "stale state came along")

    def test_bytes_past_the_end_of_a_last_partial_page_are_dropped(self):
        self.data = self.data[:SIZE - 100]
        self.parent = self.import_bytes(self.data, "parent")
        self.vmm.write(self.map(SIZE + 3 * PAGE) + SIZE - 102, b"in and out")
        self.assert_captures(patched(self.data, {SIZE - 102: b"in"}))

    def test_several_snapshots_are_listed_with_the_option_that_chooses(self):
        self.vmm.map_file(self.mnt / "tags/base/memory")
        self.vmm.write(self.map(), b"chosen")
        message = self.refused("maps several snapshots")
        region = re.search(rf"--region (\S+) for \S+/{self.parent}/memory", message)[1]
        self.assert_captures(patched(self.data, {0: b"chosen"}), "--region", region)

    def test_other_files_of_the_snapshot_may_be_mapped_too(self):
        self.parent = self.import_bytes(self.data, "parent", "--parent", "parent", "--add",
                                        f"initrd={self.file('initrd', noise(PAGE))}")
        self.vmm.map_file(self.mnt / "tags/parent/initrd")
        self.vmm.write(self.map(), b"memory")
        self.assert_captures(patched(self.data, {0: b"memory"}))

    def test_two_clones_in_one_process_are_not_mixed(self):
        self.vmm.write(self.map(), b"other")
        ram = self.map()
        self.vmm.write(ram + PAGE, b"chosen")
        self.refused("maps the same pages more than once")
        self.assert_captures(patched(self.data, {PAGE: b"chosen"}), "--region", f"{ram}:0:{SIZE}")


class Composed(Flat):
    prefix = (LAYERFS, "run", "--")

    def map(self, length=SIZE, offset=0):
        ram = super().map(length, offset)
        self.assertIn(f"{self.mnt}/layers/", Path(f"/proc/{self.vmm.pid}/maps").read_text())
        return ram

    def assert_captures_there(self, expected, *regions):
        self.assert_captures(expected)


class Doubts(Restored):
    def test_a_balloon_that_has_merged_with_a_neighbour_is_not_guessed_at(self):
        for length in 8 * PAGE, SIZE // 2:
            ram = self.vmm.map_file(self.memory, at=self.vmm.reserve(SIZE + MIB))
            self.vmm.map_anonymous(MIB + length, at=ram + SIZE - length)
            self.vmm.write(ram + SIZE - 8, b"guest's and the neighbour's")
            region = re.search(r"--region (\S+) if that is one piece", self.refused("balloon"))[1]
            self.assert_captures(self.vmm.read(ram, SIZE), "--region", region)
            self.vmm.libc("munmap", ram, SIZE + MIB)

    def test_a_neighbour_that_would_just_fill_the_file_is_not_taken(self):
        ram = self.vmm.map_anonymous(SIZE, at=self.vmm.reserve(SIZE))
        self.vmm.fill(ram, 0xEE, SIZE)
        self.vmm.map_file(self.memory, MIB, at=ram)
        region = re.search(r"or --region (\S+) for .* no balloon", self.refused("balloon"))[1]
        self.assert_captures(self.data, "--region", region, message="leave out 3.0 MiB")

    def test_a_process_without_a_snapshot(self):
        self.vmm.map_file(self.file(f"snapshots/{self.parent}/memory", self.data))
        self.refused("from no layerfs mount")
        self.vmm = StandIn(self)
        self.refused("maps no snapshot's file privately; give the VMM's own process")
        harness.stop(self.vmm.process)
        self.refused(f"no process {self.vmm.pid}")

    def test_an_image_names_no_parent(self):
        self.import_bytes(self.data, "image", "--image")
        self.vmm.map_file(next((self.mnt / "images").iterdir()))
        self.refused("names no snapshot .* below tags/")

    def test_a_layer_names_no_parent(self):
        self.vmm.map_file(self.mnt / f"snapshots/{self.parent}/LAYERS/memory/0000/flat")
        self.refused("maps no snapshot's file .* below a mount's tags/")

    def test_the_mount_names_the_store(self):
        self.vmm.write(self.map(), b"stored")
        other = self.dir / "other"
        self.refused("there is no store", "--store", other)
        self.import_bytes(noise(PAGE), "other", "--store", other)
        self.refused(f"lacks the parent.* use {self.store}", "--store", other)
        self.layerfs("capture", "--pid", self.vmm.pid, "child", env={"LAYERFS_STORE": "unused"},
                     message=f"capturing into {self.store}")
        self.assert_same_bytes(self.exported("child"), patched(self.data, {0: b"stored"}))
        self.assertFalse((self.dir / "unused").exists())

    def test_bad_requests(self):
        ram = self.map()
        self.refused("cannot read missing", "--add", "state=missing")
        self.refused("makes 'memory' itself", "--add", f"memory={__file__}")
        self.refused("not overlap", "--region", f"{ram}:0:8192", "--region", f"{ram}:4096:4096")
        self.refused("in that region", "--region", "4096:0:4096")
        self.refused("either --pid PID or --qmp", "--qmp", "socket", status=2)
        for region in "4096:0", "4096:0:0", "1:0:4096", "-4096:0:4096", "4096:0:4096:":
            self.refused("--region takes ADDRESS:OFFSET:LENGTH", f"--region={region}", status=2)
        for pid in "0", "12 13", "qemu", "4294967297":
            self.layerfs("capture", f"--pid={pid}", "child", status=2, message="one process")

    def test_more_changes_than_are_held_in_ram(self):
        size = 520 * MIB
        self.snapshot("import", self.sparse_file("large", size), "large")
        ram = self.vmm.map_anonymous(size - 2 * PAGE, at=self.vmm.map_file(
            self.mnt / "tags/large/memory") + PAGE) - PAGE
        self.vmm.libc("madvise", ram + PAGE, size - 2 * PAGE, mmap.MADV_HUGEPAGE)
        self.vmm.fill(ram, 0, size)
        self.vmm.write(ram + size - 3 * PAGE, b"last")
        self.stop_vmm()
        same = self.sparse_file("same", size, {size - 3 * PAGE: b"last"})
        self.assertEqual(self.capture(), self.snapshot("import", same, "same", "--parent", "large"))


if __name__ == "__main__":
    harness.main()
