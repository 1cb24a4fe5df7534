"""A capture finds its parent and its store, whatever has become of the mount."""

import os
import signal
import struct

import harness
from capture_case import Restored
from harness import LAYERFS, MIB, PAGE, noise, patched
from stand_in import StandIn


class OutOfView(Restored):
    def setUp(self):
        super().setUp()
        self.changed = patched(self.data, {PAGE: b"alive"})

    def restore(self):
        self.vmm.write(self.map() + PAGE, b"alive")

    def test_after_sigterm_to_the_daemon(self):
        self.restore()
        os.kill(harness.mount_status(self.mnt)["supervisor_pid"], signal.SIGTERM)
        harness.wait_for(lambda: not harness.is_mounted(self.mnt), "the mount to go")
        self.assert_captures(self.changed)

    def test_a_composed_mapping_is_not_read_whole(self):
        self.vmm = StandIn(self, (LAYERFS, "run", "--"))
        self.restore()
        self.layerfs("umount", "--lazy", self.mnt)
        self.assert_captures(self.changed)
        with open(f"/proc/{self.vmm.pid}/smaps") as smaps:
            self.assertRegex(smaps.read(), r"/pages\n(.*\n){3}Rss: +0 kB")

    def test_the_store_that_served_it_is_chosen_among_those_that_have_the_parent(self):
        self.restore()
        self.layerfs("umount", "--lazy", self.mnt)
        other = self.dir / "other"
        self.layerfs("push", "parent", other)
        self.mount("--store", other, at="mnt")
        elsewhere = {"LAYERFS_STORE": str(other)}
        self.layerfs("capture", "--pid", self.vmm.pid, "child", env=elsewhere, status=1,
                     message="name its store with --store")
        self.mount(at="again")
        self.layerfs("capture", "--pid", self.vmm.pid, "child", env=elsewhere)
        self.assert_same_bytes((self.dir / "again/tags/child/memory").read_bytes(), self.changed)
        self.assertFalse((other / "tags/child").exists())

    def test_a_file_that_was_bound_elsewhere_and_has_no_name_left(self):
        harness.need_root()
        bound = self.file("bound", b"")
        self.command("mount", "--bind", self.memory, bound)
        self.memory = bound
        self.restore()
        self.command("umount", "--lazy", bound)
        self.layerfs("umount", "--lazy", self.mnt)
        self.assert_captures(self.changed)

    def test_after_the_daemon_was_killed_the_store_must_be_named(self):
        self.restore()
        status = harness.mount_status(self.mnt)
        for key in "supervisor_pid", "worker_pid":
            os.kill(status[key], signal.SIGKILL)
        harness.force_unmount(self.mnt)
        self.assert_captures(self.changed, "--store", self.store)


class OddPaths(harness.Case):
    def test_any_byte_may_be_in_the_path_of_a_store(self):
        data = noise(MIB)
        for number, name in enumerate([b"a\tb", b"a\nb", b"caf\xe9", b"a\\x09b", b"a\\011 b,#"]):
            with self.subTest(name):
                folder = self.dir / f"case-{number}"
                store = folder / os.fsdecode(name)
                self.import_bytes(data, "base", "--store", store)
                mnt = self.mount("--store", store, at=f"mnt-{number}")
                vmm = StandIn(self)
                vmm.write(vmm.map_file(mnt / "tags/base/memory"), b"odd")
                self.snapshot("capture", "--pid", vmm.pid, "child")
                self.assert_same_bytes((mnt / "tags/child/memory").read_bytes(),
                                       patched(data, {0: b"odd"}))
                self.assertEqual(self.json("warm", mnt / "tags/base"), {"bytes": MIB})
                self.assertEqual(self.json("warm", "base", "--store", store), {"bytes": MIB})
                self.assertEqual(list(folder.iterdir()), [store])
                self.assertFalse(self.store.exists())


class LazyParent(harness.Case):
    """Its index is too large to come with the pull."""

    PAGES = 140_000

    def test_standard_input_is_read_once_with_the_mount_and_without(self):
        far, state = self.dir / "far", noise(3 * PAGE)
        importer = self.spawn(LAYERFS, "--store", far, "import", "-", "base", "--add",
                              f"state={self.file('state', state)}", stdin=-1)
        for page in range(self.PAGES):
            importer.stdin.write(struct.pack("Q4088x", page + 1))
        importer.stdin.close()
        self.assertEqual(importer.wait(harness.TIME_LIMIT), 0)
        self.layerfs("pull", "--lazy", f"{far}:base", "base")
        mnt, vmm = self.mount(), StandIn(self)
        ram = vmm.map_file(mnt / "tags/base/memory")

        # Neither page has been read, so nothing has fetched its hash.
        for page, added, options in ((70_000, patched(state, {0: b"new"}), []),
                                     (70_001, state[:PAGE + 1], ["--resize"]),
                                     (135_000, state + b"more", [])):
            with self.subTest(page):
                if page > 100_000:
                    self.layerfs("umount", "--lazy", mnt)
                vmm.write(vmm.map_anonymous(PAGE, at=ram + page * PAGE), b"deflated")
                self.snapshot("capture", "--pid", vmm.pid, "child", "--add", "state=-", *options,
                              input=added)
                self.assert_same_bytes(self.exported("child", "state"), added)
                changed = self.json("diff", "base", "child", status=None)["files"][0]["ranges"]
                self.assertEqual(changed[-1]["offset"] + changed[-1]["length"], (page + 1) * PAGE)


if __name__ == "__main__":
    harness.main()
