"""Clones: their commands, their files in a mount, and who may use them."""

import errno
import os
import signal
import subprocess

import harness
from disk_case import (DISK, KEEP_SIZE, MEMORY, PUNCH_HOLE, ZERO_RANGE, DiskCase, fallocate,
                       replace_worker, write_at)
from harness import ID_PREFIX, MIB, PAGE, noise, patched, wait_for
from interception import KILL, PASS, intercepted
from stand_in import StandIn

WRITTEN = patched(DISK, {5000: b"new"})
LONG = os.environ.get("LAYERFS_LONG")


class Mounted(DiskCase):
    def setUp(self):
        super().setUp()
        self.base = self.make_base()
        self.mnt = self.mount()
        self.disk = self.clone(self.mnt)


class Files(Mounted):
    def test_a_write_reaches_its_own_disk_alone(self):
        other, below = self.clone(self.mnt, "two"), self.mnt / "tags/base/disks/root"
        below.read_bytes()
        write_at(self.disk, 5000, b"new")
        self.assert_same_bytes(self.disk.read_bytes(), WRITTEN)
        self.assert_same_bytes(other.read_bytes(), DISK)
        self.assert_same_bytes(below.read_bytes(), DISK)
        self.assertCountEqual(os.listdir(self.mnt / "clones"), ["one", "two"])
        self.assertCountEqual(os.listdir(self.mnt / "clones/one"), ["memory", "disks"])

        memory = self.mnt / "clones/one/memory"
        self.assertTrue(memory.samefile(self.mnt / "tags/base/memory"))
        self.assert_refused(errno.EROFS, write_at, memory, 0, b"x")
        self.assert_refused(errno.EROFS, write_at, below, 0, b"x")
        self.assertEqual(memory.read_bytes(), MEMORY)

    def test_its_memory_is_composed_and_captured_like_the_snapshots(self):
        self.import_bytes(patched(MEMORY, {0: b"x"}), "child", "--parent", "base")
        self.layerfs("clone", "child", "two")
        vmm = StandIn(self, [harness.LAYERFS, "run", "--"])
        address = vmm.map_file(str(self.mnt / "clones/two/memory"))
        with open(f"/proc/{vmm.pid}/maps") as maps:
            self.assertIn("/pages\n", maps.read())
        vmm.write(address + PAGE, b"y")
        self.layerfs("capture", "--pid", vmm.pid, "next")
        self.assertEqual(self.exported("next"), patched(MEMORY, {0: b"x", PAGE: b"y"}))

    def test_a_disk_keeps_its_length(self):
        self.assert_refused(errno.EPERM, open, self.disk, "wb")
        self.assert_refused(errno.EPERM, os.truncate, self.disk, PAGE)
        self.assert_refused(errno.EFBIG, write_at, self.disk, len(DISK) - 1, b"xy")
        os.truncate(self.disk, len(DISK))
        self.assert_same_bytes(self.disk.read_bytes(), DISK)

    def test_zeros_free_space_and_are_holes(self):
        for mode in (PUNCH_HOLE | KEEP_SIZE, ZERO_RANGE):
            write_at(self.disk, 0, noise(3 * MIB))
            self.assertGreater(self.clones()["one"]["stored_bytes"], 3 * MIB)
            with open(self.disk, "r+b") as file:
                fallocate(file.fileno(), mode, 0, 3 * MIB)
                self.assertEqual(os.lseek(file.fileno(), 0, os.SEEK_DATA), 3 * MIB)
            self.assertLess(self.clones()["one"]["stored_bytes"], 16 * PAGE)
            self.assert_same_bytes(self.disk.read_bytes(), bytes(3 * MIB) + DISK[3 * MIB:])

    def test_damage_below_is_an_error_and_a_whole_page_mends_it(self):
        for layer in (self.store / "layers").iterdir():
            harness.flip_byte(layer, 128)
        self.layerfs("umount", self.mnt)
        self.layerfs("mount", self.mnt)
        self.assert_refused(errno.EIO, self.disk.read_bytes)
        self.assert_refused(errno.EIO, write_at, self.disk, 8 * PAGE - 1, b"x")
        write_at(self.disk, 0, DISK[:MIB])
        self.assert_same_bytes(self.disk.read_bytes(), DISK)

    def test_unsynced_writes_outlast_upgrades_unmounts_and_gc(self):
        with open(self.disk, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"ne", 5000)
            replace_worker(self.mnt, signal.SIGHUP)
            os.pwrite(file.fileno(), b"w", 5002)
            replace_worker(self.mnt)
        self.layerfs("umount", self.mnt)
        self.layerfs("rm", "base")
        self.assertEqual(self.json("gc")["snapshots"], 0)
        self.layerfs("mount", self.mnt)
        self.assert_same_bytes(self.disk.read_bytes(), WRITTEN)

    def test_one_mount_at_a_time_has_it_open(self):
        there = self.mount(at="second") / "clones/one/disks/root"
        with open(self.disk, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"ne", 5000)
            self.assert_refused(errno.EBUSY, open, there, "r+b")
        write_at(there, 5002, b"w")
        self.assert_same_bytes(self.disk.read_bytes(), WRITTEN)

        read_only = self.mount("-o", "ro", at="third") / "clones/one/disks/root"
        self.assert_same_bytes(read_only.read_bytes(), WRITTEN)
        self.assert_refused(errno.EROFS, write_at, read_only, 0, b"x")


class Commands(Mounted):
    def test_names_are_checked(self):
        self.layerfs("clone", "base", "one", status=1, message="clone 'one' exists")
        self.layerfs("clone", "base", "../x", status=2, message="may hold only")
        self.layerfs("clone", "none", "two", status=1, message="none")
        self.layerfs("rm", "--clone", "two", status=1, message="no clone 'two'")
        self.layerfs("capture", "--clone", "two", "t", status=1, message="no clone 'two'")
        self.layerfs("capture", "--clone", "one", "--pid", "1", "t", status=2, message="--pid")
        self.assertEqual(len(os.listdir(self.store / "clones")), 2)
        self.assertRegex(self.layerfs("ls", "--clones").stdout, rf"{self.base} .* idle +one\n")

    def test_rm_is_refused_while_it_is_open_and_then_leaves_nothing(self):
        with open(self.disk, "r+b", buffering=0) as file:
            file.write(b"x")
            replace_worker(self.mnt)
            self.assertTrue(self.clones()["one"]["in_use"])
            self.layerfs("rm", "--clone", "one", status=1, message="in use")
            self.layerfs("capture", "--clone", "one", "t", status=1, message="in use")
        self.layerfs("rm", "--clone", "one")
        self.assertFalse(self.disk.exists())
        self.assertEqual(os.listdir(self.store / "clones"), [])
        self.assert_same_bytes(self.clone(self.mnt).read_bytes(), DISK)

    def test_a_capture_is_the_delta_that_an_import_makes(self):
        write_at(self.disk, 5000, b"new")
        write_at(self.disk, 2 * MIB, DISK[2 * MIB:])
        captured = self.snapshot("capture", "--clone", "one", "next")
        self.file("tree/disks/root", WRITTEN)
        self.assertEqual(captured, self.snapshot("import", "tree", "same", "--parent", "base"))
        self.assertEqual((self.clones()["one"]["snapshot"], self.clones()["one"]["stored_bytes"]),
                         (ID_PREFIX + captured, 0))
        self.layerfs("rm", "base", "next", "same")
        self.layerfs("gc")
        self.assert_same_bytes(self.disk.read_bytes(), WRITTEN)

    def test_a_capture_under_another_name_leaves_the_disk_its_own(self):
        with open(self.disk, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"new", 5000)
            self.command(harness.tool("capture_disk"), self.disk.stat().st_ino, "next",
                         "disks/virtio0")
            self.assertEqual(self.clones()["one"]["stored_bytes"], 0)
            self.assert_same_bytes(file.read(), WRITTEN)
        self.assert_same_bytes(self.exported("next", "disks/virtio0"), WRITTEN)
        self.assert_same_bytes(self.disk.read_bytes(), WRITTEN)

    def test_a_capture_that_dies_or_fails_at_any_call_loses_nothing(self):
        def attempt(step, verdict):
            change = noise(600, f"{step} {verdict}")
            write_at(self.disk, step * 3000, change)
            expected[step * 3000:step * 3000 + len(change)] = change
            done = intercepted(self, ["capture", "--clone", "one", "next"],
                               lambda calls: verdict if len(calls) == step else PASS)
            self.layerfs("gc")
            self.assert_same_bytes(self.disk.read_bytes(), expected)
            return len(done.calls)

        expected = bytearray(DISK)
        calls = attempt(0, PASS)
        self.assertGreater(calls, 15)
        # The last calls move the clone. Each failure leaves more for the next capture to take.
        for step in range(1, calls + 1):
            if LONG or step % 8 == 1 or step > calls - 7:
                attempt(step, KILL)
                attempt(step, errno.ENOSPC)
        self.layerfs("capture", "--clone", "one", "next")
        self.assert_same_bytes(self.disk_of("next"), expected)
        self.assertEqual(self.clones()["one"]["stored_bytes"], 0)

    def test_damage_is_named_and_stops_gc(self):
        write_at(self.disk, 5000, b"new")
        self.layerfs("umount", self.mnt)
        self.layerfs("verify")
        self.layerfs("mount", self.mnt)
        os.truncate(next(self.store.glob("clones/*/*.pages")), PAGE)
        self.assertIn("clone 'one' is damaged", self.layerfs("verify", status=3).stdout)
        self.assert_refused(errno.EIO, self.disk.read_bytes)
        self.layerfs("capture", "--clone", "one", "next", status=3, message="damaged")

        harness.flip_byte(next(self.store.glob("clones/*/head")), 9)
        self.layerfs("gc", status=3, message="nothing was deleted.*clone 'one'")
        self.layerfs("rm", "--clone", "one")
        self.layerfs("verify")


class Restores(Mounted):
    def restore(self, *arguments):
        holder = self.spawn(harness.tool("capture_disk"), "--restore", *arguments,
                            stdin=subprocess.PIPE)
        return holder, holder.stdout.readline().decode().strip()

    def test_only_an_idle_clone_with_just_those_disks_is_taken(self):
        def refused(snapshot, message):
            self.command(harness.tool("capture_disk"), "--restore", snapshot, "one", status=1,
                         message=message)

        holder, _ = self.restore("base", "one")
        refused("base", "in use")
        harness.stop(holder)
        write_at(self.disk, 0, b"x")
        refused("base", "was written")
        self.layerfs("capture", "--clone", "one", "next")
        refused("base", "another snapshot")
        self.assertEqual(self.restore("next", "one")[1], "one")

    def test_a_temporary_clone_ends_with_its_last_user(self):
        holder, name = self.restore("base")
        with open(self.mnt / "clones" / name / "disks/root", "r+b", buffering=0) as file:
            harness.stop(holder)
            os.pwrite(file.fileno(), b"new", 5000)
            self.layerfs("gc")
            self.assert_same_bytes(file.read(), WRITTEN)
        wait_for(lambda: not (self.store / "clones" / name).exists(), "the clone to go")

        holder, name = self.restore("base")
        self.assertEqual(self.json("gc")["leftovers"], 0)
        harness.stop(holder)
        self.assertEqual(self.json("gc")["leftovers"], 1)
        self.assertFalse((self.store / "clones" / name).exists())


class Access(DiskCase):
    def test_a_tenant_sees_only_the_clones_that_it_was_given(self):
        self.make_base()
        ours, theirs = (self.mount("--only", "base", at=name) for name in ("ours", "theirs"))
        self.layerfs("clone", "base", "nobodys")
        disk = self.clone(ours, "one", "base", "--mount", ours)
        write_at(disk, 5000, b"new")
        self.layerfs("capture", "--clone", "one", "next")
        self.assert_same_bytes((ours / "tags/next/disks/root").read_bytes(), WRITTEN)
        self.assertEqual(os.listdir(ours / "clones"), ["one"])
        self.assertEqual(os.listdir(theirs / "clones"), [])
        for name in os.listdir(self.store / "clones"):
            self.assertFalse((theirs / "clones" / name).exists())

        self.layerfs("umount", ours)
        self.layerfs("mount", "--only", "base", ours)
        self.assertFalse(disk.exists())
        self.layerfs("clone", "--mount", ours, "one")
        self.assert_same_bytes(disk.read_bytes(), WRITTEN)
        self.layerfs("clone", "--mount", self.dir, "one", status=1, message="not a mount")

    def test_only_its_owner_reads_a_clone(self):
        harness.need_root()
        self.make_base()
        self.command("chmod", "-R", "a+rX", self.dir)
        disk = self.clone(self.mount("-o", "allow_other"))
        write_at(disk, 5000, b"new")
        other = {"user": 65534, "group": 65534, "extra_groups": []}
        self.command("cat", disk, status=1, message="Permission denied", **other)
        self.command("chown", "65534", disk, status=1, message="not permitted", **other)
        self.command("cat", next(self.store.glob("clones/*/*.pages")), status=1, **other)
        os.chown(disk, 65534, 65534)
        self.assert_same_bytes(self.command("cat", disk, binary=True, **other).stdout, WRITTEN)


class FullStore(DiskCase):
    def test_it_refuses_new_pages_and_keeps_the_old(self):
        self.mount_file_system(self.store, "-t", "tmpfs", "-o", "size=3m", "full")
        self.make_base()
        mnt = self.mount()
        disk, expected = self.clone(mnt), bytearray(DISK)
        with open(disk, "r+b", buffering=0) as file:
            with self.assertRaises(OSError) as caught:
                for offset in range(100, len(DISK), PAGE):
                    data = noise(PAGE - 100, offset)
                    os.pwrite(file.fileno(), data, offset)
                    expected[offset:offset + len(data)] = data
            self.assertEqual(caught.exception.errno, errno.ENOSPC)
            os.fsync(file.fileno())
        self.layerfs("capture", "--clone", "one", "next", status=1, message="No space")
        self.layerfs("umount", mnt)
        self.layerfs("mount", mnt)
        self.assert_same_bytes(disk.read_bytes(), expected)

        with open(disk, "r+b", buffering=0) as file:
            fallocate(file.fileno(), PUNCH_HOLE | KEEP_SIZE, 0, MIB)
            os.pwrite(file.fileno(), b"x", 3 * MIB)
        self.assert_same_bytes(disk.read_bytes(), patched(expected, {0: bytes(MIB), 3 * MIB: b"x"}))


if __name__ == "__main__":
    harness.main()
