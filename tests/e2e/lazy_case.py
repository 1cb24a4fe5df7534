"""A mount of a lazily pulled snapshot, and readers that the tests can watch while they wait."""

import re
import sys

import harness
from harness import PAGE, TIME_LIMIT
from remote_case import BASE, RemoteCase

TOUCH = """
import mmap, os, sys
ram = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, mmap.MAP_PRIVATE)
ram.seek(int(sys.argv[2]))
sys.stdout.buffer.write(ram.read(4096))
"""


class WatchedMount(RemoteCase):
    data = BASE

    def setUp(self):
        super().setUp()
        self.id = self.make(self.data)
        self.mnt, self.log = self.dir / "mnt", self.dir / "log"

    def serve(self, *options):
        """Mounts the store, with its log in self.log."""
        harness.need_device("/dev/fuse")
        self.mnt.mkdir()
        with self.log.open("wb") as log:
            daemon = self.spawn(harness.LAYERFS, "mount", "-f", *options, self.mnt, stderr=log)
        self.addCleanup(self.end_mount, daemon)
        harness.wait_for((self.mnt / "status").exists, "the mount")

    def end_mount(self, daemon):
        harness.force_unmount(self.mnt)
        daemon.wait(TIME_LIMIT)
        self.assertNotRegex(self.log.read_text(), harness.SANITIZER_REPORT)

    def status(self, key):
        return harness.mount_status(self.mnt).get(key)

    def touch(self, offset, tag="base"):
        """Starts a process that faults a page in, as a VMM does."""
        return self.spawn(sys.executable, "-IS", "-c", TOUCH, self.mnt / "tags" / tag / "memory", offset)

    def assert_waits(self, reader, cause):
        def is_explained():
            self.assertIsNone(reader.poll(), "the reader has ended")
            return re.search(cause, self.status("outage") or "")

        harness.wait_for(is_explained, f"status to say '{cause}'")

    def assert_gets(self, reader, offset, data=None):
        page = reader.communicate(timeout=TIME_LIMIT)[0]
        self.assertEqual(reader.returncode, 0)
        self.assert_same_bytes(page, (data or self.data)[offset:offset + PAGE])

    def assert_reads(self, offset, tag="base", data=None):
        self.assert_gets(self.touch(offset, tag), offset, data)
