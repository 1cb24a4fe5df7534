"""Who gets into a mount, and what they find there."""

import mmap
import os
import shutil
import signal
import subprocess
import stat
import tempfile
import unittest
from pathlib import Path

import harness
from harness import LAYERFS, PAGE, mount_status, noise, patched, prose, wait_for
from mapping import LIBC, drop_cache, map_lines, private_map
from stand_in import StandIn

OWNER, STRANGER = 65534, 61002  # fusermount3 needs the owner to have a name
CLONE_NEWNS = 0x20000
DATA = prose(9 * PAGE)


def as_user(uid):
    return {"user": uid, "group": uid, "extra_groups": []}


class Only(harness.Case):
    def setUp(self):
        super().setUp()
        self.base = self.import_bytes(DATA, "base")
        self.mine = self.import_bytes(DATA + b"mine", "mine", "--parent", "base")
        self.theirs = self.import_bytes(DATA + b"theirs", "theirs", "--parent", "base")
        self.layerfs("tag", "mine", "secret-name")

    def test_nothing_else_can_be_listed_or_opened(self):
        mnt = self.mount("--only", "mine")
        layers = {link.resolve().name for link in (mnt / "tags/mine/LAYERS/memory").iterdir()}
        other_layer, = set(os.listdir(self.store / "layers")) - layers

        self.assertEqual(os.listdir(mnt / "tags"), ["mine"])
        self.assertEqual(os.listdir(mnt / "snapshots"), [self.mine])
        self.assertCountEqual(os.listdir(mnt / "layers"), layers)
        self.assertEqual((mnt / "tags/mine/memory").read_bytes(), DATA + b"mine")
        for name in ("tags/theirs", "tags/base", "tags/secret-name", f"snapshots/{self.theirs}",
                     f"snapshots/{self.base}", f"layers/{other_layer}"):
            self.assertRaises(FileNotFoundError, os.lstat, mnt / name)
        self.assertEqual((os.statvfs(mnt).f_blocks, os.statvfs(mnt).f_files), (0, 0))

    def test_a_moved_tag_reveals_nothing_and_gc_takes_nothing(self):
        mnt = self.mount("--only", "mine", "-o", f"only={self.base[:12]}")
        self.layerfs("tag", "theirs", "mine")
        self.layerfs("rm", "secret-name", "base")
        self.layerfs("gc")

        self.assertEqual(os.listdir(mnt / "tags"), ["mine"])
        self.assertCountEqual(os.listdir(mnt / "snapshots"), [self.mine, self.base])
        for _ in range(2):
            self.assertEqual((mnt / "tags/mine/memory").read_bytes(), DATA + b"mine")
            self.layerfs("gc")


def pages_of(data):
    return {data[at:at + PAGE].ljust(PAGE, b"\0") for at in range(0, len(data), PAGE)}


class TenantCase(harness.Case):
    """'wiped' hides pages of its base and of its first delta, and moves one of the base's."""

    BASE = prose(200 * PAGE + 9, 1)
    WARM = patched(BASE, {60 * PAGE: noise(10 * PAGE, 2)})
    WIPED = patched(WARM, {3 * PAGE: bytes(2 * PAGE), 62 * PAGE: noise(3 * PAGE, 3),
                           130 * PAGE: BASE[4 * PAGE:5 * PAGE], 200 * PAGE: b"x" * 9})

    def setUp(self):
        super().setUp()
        self.import_bytes(self.BASE, "base")
        self.import_bytes(self.WARM, "warm", "--parent", "base")
        self.wiped = self.import_bytes(self.WIPED, "wiped", "--parent", "warm", "--dedup", "--image")

    def assert_gives_just(self, mnt, *shown):
        """By any path, and through the cache or past it."""
        expected = set().union(*map(pages_of, shown)) | {bytes(PAGE)}
        paths = [*mnt.glob("layers/*/flat"), *mnt.glob("layers/*/pages"), *mnt.glob("images/*"),
                 *mnt.glob("snapshots/*/LAYERS/memory/*/flat"), *mnt.glob("snapshots/*/memory")]
        found = set()
        for path in paths:
            for mode in ("rb", "r+b"):
                with open(path, mode, buffering=0) as file:
                    found |= pages_of(file.readall())
        self.assertEqual((len(found - expected), len(expected - found)), (0, 0))

    def composed(self, mnt, tag, expected):
        """A process that maps the files of the layers, and the address at which it does."""
        vm = StandIn(self, [LAYERFS, "run", "--"])
        address = vm.map_file(str(mnt / "tags" / tag / "memory"))
        self.addCleanup(harness.stop, vm.process)
        self.assertIn(f"{mnt}/layers/", Path(f"/proc/{vm.pid}/maps").read_text())
        self.assert_same_bytes(vm.read(address, len(expected)), expected)
        return vm, address

    def replace_worker(self, mnt, number=signal.SIGKILL):
        before = mount_status(mnt)
        os.kill(before["supervisor_pid" if number == signal.SIGHUP else "worker_pid"], number)
        wait_for(lambda: mount_status(mnt)["worker_pid"] != before["worker_pid"], "a new worker")


class OverwrittenPages(TenantCase):
    def test_no_path_gives_a_page_that_no_snapshot_shows(self):
        with self.mounted("--record") as mnt:
            for tag in ("base", "warm"):
                (mnt / "tags" / tag / "memory").read_bytes()
        with self.mounted("--only", "wiped") as mnt:
            self.layerfs("warm", "--composed", "wiped")
            self.assertGreater(mount_status(mnt)["pages_prefetched"], 0)
            self.assert_gives_just(mnt, self.WIPED)
        with self.mounted("--only", "wiped", "--only", "warm") as mnt:
            self.assert_gives_just(mnt, self.WIPED, self.WARM)
        with self.mounted() as mnt:
            self.assert_gives_just(mnt, self.WIPED, self.WARM, self.BASE)

    def test_composed_siblings_share_their_base_and_outlast_the_worker(self):
        sibling = patched(self.BASE, {3 * PAGE: noise(PAGE, 4), 100 * PAGE: noise(PAGE, 5)})
        self.import_bytes(sibling, "sibling", "--parent", "base")
        mnt = self.mount("--only", "wiped", "--only", "sibling")
        vms = [(*self.composed(mnt, "wiped", self.WIPED), self.WIPED)]
        before = mount_status(mnt)["bytes_read"]
        vms.append((*self.composed(mnt, "sibling", sibling), sibling))
        self.assertLess(mount_status(mnt)["bytes_read"] - before, len(sibling) / 4)

        self.replace_worker(mnt)
        for vm, address, data in vms:
            vm.libc("madvise", address, len(data), mmap.MADV_DONTNEED)
        for path in mnt.glob("layers/*/[fp]*"):
            drop_cache(path)
        for vm, address, data in vms:
            self.assert_same_bytes(vm.read(address, len(data)), data)
        self.assert_gives_just(mnt, self.WIPED, sibling)

    def test_a_repaired_snapshot_gets_no_zeros_that_were_cached_meanwhile(self):
        before = set(self.store.glob("layers/*"))
        sibling = patched(self.BASE, {100 * PAGE: noise(PAGE, 5)})
        self.import_bytes(sibling, "sibling", "--parent", "base")
        delta, = set(self.store.glob("layers/*")) - before
        delta.rename(self.dir / "delta")
        mnt = self.mount("--only", "wiped", "--only", "sibling")
        with private_map(mnt / map_lines(mnt, "wiped")[0][2]) as base:
            self.assertEqual(base[3 * PAGE:4 * PAGE], bytes(PAGE))
            first, address = self.composed(mnt, "wiped", self.WIPED)
            (self.dir / "delta").rename(delta)
            self.composed(mnt, "sibling", sibling)
            self.assert_same_bytes(first.read(address, len(self.WIPED)), self.WIPED)


class Captures(TenantCase):
    def capture(self, vm, address, data, page, tag):
        """Writes one page, and returns the new snapshot and its bytes."""
        written = noise(PAGE, 1000 + page)
        vm.write(address + page * PAGE, written)
        return self.snapshot("capture", "--pid", vm.pid, tag), patched(data, {page * PAGE: written})

    def test_a_chain_is_shown_in_its_own_mount_alone_and_by_every_worker(self):
        mnt, other = self.mount("--only", "wiped"), self.mount("--only", "wiped", at="other")
        shown, data, tag = {self.wiped: self.WIPED}, self.WIPED, "wiped"
        for page, ending in ((1, None), (2, signal.SIGKILL), (7, signal.SIGHUP)):
            vm, address = self.composed(mnt, tag, data)
            tag = f"step-{page}"
            snapshot, data = self.capture(vm, address, data, page, tag)
            shown[snapshot] = data
            if ending:
                self.replace_worker(mnt, ending)
            self.assert_same_bytes((mnt / "tags" / tag / "memory").read_bytes(), data)
            for name in (f"tags/{tag}", f"snapshots/{snapshot}"):
                self.assertRaises(FileNotFoundError, os.lstat, other / name)
        self.assertCountEqual(os.listdir(mnt / "tags"), ["wiped", "step-1", "step-2", "step-7"])
        self.assertCountEqual(os.listdir(mnt / "snapshots"), shown)
        self.assert_gives_just(mnt, *shown.values())
        self.assertEqual(os.listdir(other / "tags"), ["wiped"])
        self.assert_gives_just(other, self.WIPED)

    def test_only_its_own_captures_move_a_tag_and_gc_takes_the_untagged(self):
        with self.mounted("--only", "wiped") as mnt:
            vm, address = self.composed(mnt, "wiped", self.WIPED)
            first, data = self.capture(vm, address, self.WIPED, 1, "wiped")
            second, data = self.capture(vm, address, data, 2, "wiped")
            imported = self.import_bytes(data + b"more", "imported", "--parent", "wiped")
            self.layerfs("tag", "wiped", "alias")
            for _ in ("as captured", "once somebody else has moved the tag"):
                self.assertEqual((mnt / "tags/wiped").resolve().name, second)
                self.layerfs("tag", "imported", "wiped")
            self.assertEqual(os.listdir(mnt / "tags"), ["wiped"])
            self.assertRaises(FileNotFoundError, os.lstat, mnt / "snapshots" / imported)
            self.assertCountEqual(os.listdir(mnt / "snapshots"), [self.wiped, first, second])
            self.layerfs("gc")
            self.assertCountEqual(os.listdir(mnt / "snapshots"), [self.wiped, second])
            self.assertEqual(len(os.listdir(self.store / "signatures")), 1)
            self.layerfs("verify")
            harness.stop(vm.process)
        self.assertEqual(os.listdir(self.mount("--only", self.wiped) / "snapshots"), [self.wiped])

    def test_what_only_a_collected_capture_showed_is_hidden_again(self):
        mnt = self.mount("--only", "wiped")
        vm, address = self.composed(mnt, "wiped", self.WIPED)
        first, secret = self.capture(vm, address, self.capture(vm, address, self.WIPED, 1, "vm")[1],
                                     2, "vm")
        harness.stop(vm.process)
        vm, address = self.composed(mnt, "vm", secret)
        vm.write(address + PAGE, bytes(PAGE))
        clean = self.capture(vm, address, patched(secret, {PAGE: bytes(PAGE)}), 5, "vm")[1]
        harness.stop(vm.process)
        vm, address = self.composed(mnt, "vm", clean)

        wait_for(lambda: self.layerfs("gc") and first not in os.listdir(mnt / "snapshots"), "gc")
        self.assert_gives_just(mnt, self.WIPED, clean)
        later = self.capture(vm, address, clean, 6, "vm")[1]
        self.composed(mnt, "vm", later)

    def test_a_capture_that_equals_a_hidden_snapshot_gets_no_cached_zeros(self):
        self.import_bytes(self.BASE[:2 * PAGE], "small")
        self.import_bytes(patched(self.BASE[:2 * PAGE], {0: noise(PAGE)}), "half", "--parent", "small")
        self.import_bytes(noise(2 * PAGE, 9), "unrelated")
        mnt = self.mount("--only", "half", "--only", "unrelated")
        self.composed(mnt, "half", noise(PAGE) + self.BASE[PAGE:2 * PAGE])
        self.assert_gives_just(mnt, noise(PAGE), self.BASE[PAGE:2 * PAGE], noise(2 * PAGE, 9))
        vm, address = self.composed(mnt, "unrelated", noise(2 * PAGE, 9))
        vm.write(address, self.BASE[:2 * PAGE])
        self.snapshot("capture", "--pid", vm.pid, "again")
        self.composed(mnt, "again", self.BASE[:2 * PAGE])


class Users(harness.Case):
    @classmethod
    def setUpClass(cls):
        """Lets users open /dev/fuse, as most hosts do, in a mount namespace of this test's own."""
        harness.need_root()
        harness.need_device("/dev/fuse")
        harness.need_program("fusermount3")
        if LIBC.unshare(CLONE_NEWNS) != 0:
            raise unittest.SkipTest("cannot make a mount namespace")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for point in harness.fuse_mounts():  # or this copy would keep their daemons running
            subprocess.run(["umount", "-c", "-l", point], check=False)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
            os.mknod(f"{folder}/fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
            os.chmod(f"{folder}/fuse", 0o666)
            subprocess.run(["mount", "--bind", f"{folder}/fuse", "/dev/fuse"], check=True)
            if not os.path.exists("/etc/mtab"):  # fusermount3 needs it, and only a boot makes it
                upper, work = tempfile.mkdtemp(dir=folder), tempfile.mkdtemp(dir=folder)
                os.chmod(upper, 0o755)
                subprocess.run(["mount", "-t", "overlay", "-o",
                                f"lowerdir=/etc,upperdir={upper},workdir={work}", "none", "/etc"],
                               check=True)
                os.symlink("/proc/self/mounts", "/etc/mtab")
            subprocess.run(["umount", folder], check=True)

    def setUp(self):
        super().setUp()
        self.dir.chmod(0o755)
        self.path = self.dir / "mnt/tags/vm/memory"

    def assert_denied(self, uid, *argv):
        done = self.command(*argv, status=None, env={"LC_ALL": "C"}, **as_user(uid))
        self.assertRegex(done.stderr, "Permission denied")
        self.assertEqual(done.stdout, "")

    def test_an_ordinary_user_imports_mounts_and_runs_and_another_gets_nothing(self):
        for part in ("bin", "lib"):
            shutil.copytree(harness.BUILD / part, self.dir / part, symlinks=True)
        program, mnt = self.dir / "bin/layerfs", self.dir / "mnt"
        self.file("memory", DATA)
        mnt.mkdir()
        for path in (self.dir, mnt):
            os.chown(path, OWNER, OWNER)

        def owner(*arguments, **options):
            return self.command(program, *arguments, **as_user(OWNER), **options)

        owner("import", "memory", "vm")
        owner("mount", mnt)
        self.assertEqual(owner("run", "--", "cat", self.path, binary=True).stdout, DATA)
        self.assert_denied(STRANGER, "cat", self.path)
        self.assert_denied(STRANGER, "ls", mnt)
        self.assert_denied(STRANGER, "ls", self.store)
        self.assert_denied(STRANGER, program, "export", "vm/memory", "-")

        holder = self.spawn("sh", "-c", f"exec 3<{self.path}; echo; exec sleep 600",
                            **as_user(OWNER))
        holder.stdout.readline()
        owner("umount", mnt, status=1, message=rf"\(pid {holder.pid}\)")
        harness.stop(holder)
        owner("umount", mnt)
        wait_for(lambda: not harness.is_mounted(mnt), "the unmount")

    def test_the_owner_can_clear_what_a_killed_writer_of_root_left(self):
        shutil.copy(harness.LAYERFS, self.dir)
        self.import_bytes(DATA, "vm")
        self.command("chown", "-R", OWNER, self.store)
        writer = self.spawn(harness.LAYERFS, "import", "-", "half", stdin=subprocess.PIPE)
        writer.stdin.write(harness.noise(8 * harness.MIB))
        wait_for(lambda: list(self.store.glob("tmp/*/*")), "the writer's file")
        harness.stop(writer)
        self.command(self.dir / "layerfs", "gc", **as_user(OWNER))
        self.assertEqual(list(self.store.glob("tmp/*")), [])

    def test_allow_other_lets_a_tenant_into_the_mount_but_not_the_store(self):
        self.import_bytes(DATA, "vm")
        with self.mounted():
            self.assert_denied(STRANGER, "cat", self.path)
        with self.mounted("-o", "allow_other", "--only", "vm"):
            as_qemu_opens_it = f"cat <>{self.path}"
            self.assertEqual(self.command("sh", "-c", as_qemu_opens_it, binary=True,
                                          **as_user(STRANGER)).stdout, DATA)
            self.assert_denied(STRANGER, "ls", self.store)


if __name__ == "__main__":
    harness.main()
