"""A snapshot with a disk, and what the tests of its clones share."""

import ctypes
import os
import signal

import harness
from harness import MIB, PAGE, mount_status, patched, prose, wait_for

# With a hole, and a last page in part.
DISK = patched(prose(MIB, 1), {2 * MIB: prose(MIB + 512, 2)})
MEMORY = prose(16 * PAGE, 3)
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16

libc = ctypes.CDLL(None, use_errno=True)


def fallocate(fd, mode, offset, length):
    if libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write_at(path, offset, data):
    with open(path, "r+b", buffering=0) as file:
        assert os.pwrite(file.fileno(), data, offset) == len(data)


def replace_worker(mnt, number=signal.SIGKILL):
    worker = mount_status(mnt)["worker_pid"]
    os.kill(worker, number)
    wait_for(lambda: mount_status(mnt)["worker_pid"] != worker, "a new worker")


class DiskCase(harness.Case):
    def make_base(self, disk=DISK, tag="base", *arguments):
        return self.import_bytes(MEMORY, tag, "--add", f"disks/root={self.file('root.raw', disk)}",
                                 *arguments)

    def clone(self, mnt, name="one", snapshot="base", *arguments):
        """Makes one, and returns the path of its disk."""
        self.layerfs("clone", snapshot, name, *arguments)
        return mnt / "clones" / name / "disks/root"

    def clones(self):
        return {clone["name"]: clone for clone in self.json("ls", "--clones")["clones"]}

    def disk_of(self, snapshot, **options):
        return self.exported(snapshot, "disks/root", **options)

    def assert_refused(self, number, call, *arguments):
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(caught.exception.errno, number)

    def mount_file_system(self, at, *arguments):
        harness.need_root()
        at.mkdir()
        if self.command("mount", *arguments, at, status=None).returncode:
            harness.skip_optional(f"cannot mount {arguments}")
        self.addCleanup(self.command, "umount", "-l", at)
