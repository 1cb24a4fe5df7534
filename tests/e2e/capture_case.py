"""What the tests of capture --pid share."""

import os
import signal

import harness
from harness import MIB, PAGE, noise, patched, prose
from stand_in import StandIn

SIZE = 4 * MIB


class Restored(harness.Case):
    """The parent has a base, a hole, and a delta with data and with zeros."""

    prefix = ()
    mount_options = ()

    def setUp(self):
        super().setUp()
        base = patched(prose(SIZE), {600 * PAGE: bytes(100 * PAGE)})
        self.data = patched(base, {10 * PAGE: noise(4 * PAGE), 20 * PAGE: bytes(4 * PAGE)})
        self.import_bytes(base, "base")
        self.parent = self.import_bytes(self.data, "parent", "--parent", "base")
        self.mnt = self.mount("-o", "nolearn", *self.mount_options)  # so that only captures write
        self.memory = self.mnt / "tags/parent/memory"
        self.vmm = StandIn(self, self.prefix)

    def map(self, length=SIZE, offset=0):
        return self.vmm.map_file(self.memory, length, offset, at=self.vmm.reserve(length))

    def capture(self, *arguments):
        return self.snapshot("capture", "--pid", self.vmm.pid, "child", *arguments)

    def refused(self, message, *arguments, status=1):
        before = harness.tree_state(self.store)
        done = self.layerfs("capture", "--pid", self.vmm.pid, "child", *arguments, status=status,
                            message=message)
        self.assertEqual(harness.tree_state(self.store), before)
        return done.stderr

    def assert_captures(self, expected, *arguments, message=r"\A\Z"):
        done = self.layerfs("capture", "--pid", self.vmm.pid, "child", *arguments, message=message)
        self.assert_same_bytes(self.exported("child"), expected)
        imported = self.import_bytes(expected, "imported", "--parent", self.parent)
        self.assertEqual(done.stdout, f"{harness.ID_PREFIX}{imported}\n")

    def stop_vmm(self):
        os.kill(self.vmm.pid, signal.SIGSTOP)
        os.waitpid(self.vmm.pid, os.WUNTRACED)
