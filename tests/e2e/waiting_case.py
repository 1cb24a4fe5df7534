"""For tests of remotes that mostly wait: they run side by side, and read through a mount."""

import unittest
from concurrent.futures import ThreadPoolExecutor

import harness
from harness import PAGE
from remote_case import BASE, RemoteCase


class SideBySide(unittest.TestSuite):
    def run(self, result, debug=False):
        tests = [test for case in self for test in case]
        with ThreadPoolExecutor(len(tests)) as pool:
            list(pool.map(lambda test: test(result), tests))
        return result


def load_tests(loader, tests, pattern):
    """unittest calls this for a module that has the name."""
    return SideBySide(case for case in tests if case.countTestCases())


class WaitingCase(RemoteCase):
    def mount_lazily(self, remote):
        """The first page has been read when it returns."""
        self.layerfs("pull", "--lazy", remote, "base")
        self.mnt, self.log = self.dir / "mnt", self.dir / "mount.log"
        self.mnt.mkdir()
        harness.need_device("/dev/fuse")
        with open(self.log, "wb") as log:
            daemon = self.spawn(harness.LAYERFS, "mount", "-f", "-o", "readahead=0", self.mnt,
                                stderr=log)
        self.addCleanup(self._unmount, daemon)
        harness.wait_for(lambda: harness.is_mounted(self.mnt), "the mount")
        self.assert_reads(0)

    def _unmount(self, daemon):
        if self.layerfs("umount", self.mnt, status=None).returncode:
            harness.force_unmount(self.mnt)
        daemon.wait(harness.TIME_LIMIT)
        self.assertNotRegex(self.log.read_text(), harness.SANITIZER_REPORT)

    def start_read(self, page):
        reader = self.spawn("dd", f"if={self.mnt}/tags/base/memory", "iflag=direct", "bs=4096",
                            f"skip={page}", "count=1", "status=none")
        reader.expected = BASE[page * PAGE:][:PAGE]
        return reader

    def finish_read(self, reader):
        self.assert_same_bytes(reader.communicate(timeout=harness.TIME_LIMIT)[0], reader.expected)

    def assert_reads(self, *pages):
        """All at once."""
        for reader in [self.start_read(page) for page in pages]:
            self.finish_read(reader)

    def wait_for_log(self, text):
        harness.wait_for(lambda: text in self.log.read_text(), f"'{text}' in the log")
