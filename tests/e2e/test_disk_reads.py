"""What a clone has not written is read once for all clones, learnt, and fetched if it is lazy."""

import ctypes
import os
import random
import re
from pathlib import Path

import front
import harness
from disk_case import DiskCase, libc, write_at
from harness import MIB, PAGE, mount_status, patched, prose, wait_for
from remote_case import RemoteCase

DATA = prose(16 * MIB)
USUAL = random.Random(1).sample(range(len(DATA) // PAGE), 320)
PROCESS_MADVISE, MADV_PAGEOUT = 440, 21


class Reads(DiskCase, RemoteCase):
    def read_usual(self, mnt, name):
        """Returns how many of the reads had to go to the store."""
        with open(self.clone(mnt, name), "rb") as file:
            wait_for(lambda: mount_status(mnt)["prefetches_running"] == 0, "the prefetch")
            before = mount_status(mnt)["reads_waited"]
            for page in USUAL:
                self.assertEqual(os.pread(file.fileno(), PAGE, page * PAGE),
                                 DATA[page * PAGE:(page + 1) * PAGE])
            return mount_status(mnt)["reads_waited"] - before

    def reclaim(self, pid):
        """Does to the worker's kept pages what a shortage of memory would."""
        smaps = Path(f"/proc/{pid}/smaps").read_text()
        pidfd = os.pidfd_open(pid)
        self.addCleanup(os.close, pidfd)
        for start, end, free in re.findall(r"(?ms)^(\w+)-(\w+) .*?^LazyFree: +(\d+)", smaps):
            span = (ctypes.c_size_t * 2)(int(start, 16), int(end, 16) - int(start, 16))
            if int(free) and libc.syscall(PROCESS_MADVISE, pidfd, span, ctypes.c_size_t(1),
                                          MADV_PAGEOUT, 0) < 0:
                harness.skip_optional("cannot page out another process")

    def test_siblings_share_pages_that_the_kernel_may_take_back(self):
        self.make_base(DATA)
        mnt = self.mount("-o", "nolearn")
        self.assertGreater(self.read_usual(mnt, "one"), 200)
        self.assertLess(self.read_usual(mnt, "two"), 20)
        self.reclaim(mount_status(mnt)["worker_pid"])
        self.assertGreater(self.read_usual(mnt, "three"), 200)

    def test_the_next_clone_finds_its_pages_ready_also_on_a_lazy_host(self):
        self.make_base(DATA)
        with self.mounted() as mnt:
            self.assertGreater(self.read_usual(mnt, "one"), 200)
        disk = next(file for file in self.json("show", "base")["files"] if "root" in file["name"])
        self.assertEqual(disk["working_set"]["pages"], len(USUAL))
        with self.mounted() as mnt:
            self.assertLess(self.read_usual(mnt, "two"), 20)

        self.layerfs("push", "base", self.origin)
        server = self.front()
        self.env["LAYERFS_STORE"] = str(self.dir / "lazy")
        self.layerfs("pull", "--lazy", server.url, "base")
        server.take_requests()
        with self.mounted() as mnt:
            self.assertLess(self.read_usual(mnt, "one"), 20)
        self.assertLess(len(server.take_requests()), 20)

    def test_a_lazy_disk_is_written_through_an_outage_and_captured(self):
        self.make_base(DATA, "base", "--store", self.origin)
        server = self.front()
        self.layerfs("pull", "--lazy", server.url, "base")
        mnt = self.mount()
        disk = self.clone(mnt)
        with open(disk, "r+b", buffering=0) as file:
            server.fault = front.refuse(503)
            reader = self.spawn("dd", f"if={disk}", "bs=4096", "skip=2000", "count=1")
            wait_for(lambda: mount_status(mnt)["reads_in_outage"], "the read to wait")
            os.pwrite(file.fileno(), bytes(PAGE), 0)
            os.fsync(file.fileno())
            server.fault = front.behave
        self.assertEqual(reader.communicate(timeout=harness.TIME_LIMIT)[0],
                         DATA[2000 * PAGE:2001 * PAGE])
        write_at(disk, 12 * MIB + 1, b"new")
        self.layerfs("capture", "--clone", "one", "next")
        self.assert_same_bytes(disk.read_bytes(),
                               patched(DATA, {0: bytes(PAGE), 12 * MIB + 1: b"new"}))


if __name__ == "__main__":
    harness.main()
