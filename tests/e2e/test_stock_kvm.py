"""A bad page under a stock VMM on KVM, which most kernels retry for ever and never report.

Where KVM does report it, tests/nested/run.sh has a kernel for the tests that are skipped.
"""

import errno
import os
import platform
import resource
import select
import signal
import subprocess

import harness
import reference_reader as reference
from harness import PAGE

PAGES, BAD = 256, 100
NOBODY = 65534
EFAULT = b"Bad address\n"
ASAN_OPTIONS = "verify_asan_link_order=0:handle_sigbus=0"
DATA = harness.noise(PAGES * PAGE)


def without_core():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class StockVm(harness.Case):
    def setUp(self):
        if platform.machine() != "x86_64":
            harness.skip_optional("the guest is for x86-64")
        harness.need_device("/dev/kvm")
        harness.need_device("/dev/fuse")
        super().setUp()
        snapshot = self.import_bytes(DATA, "base")
        layer, = reference.read_manifest(self.store, snapshot)[b"memory"].layers
        harness.flip_byte(layer.path, layer.bytes.index(DATA[BAD * PAGE:][:PAGE]) + 1)
        self.mnt, self.log = self.dir / "mnt", self.dir / "log"
        self.mnt.mkdir()
        self.memory = self.mnt / "tags/base/memory"

    def serve(self, *prefix, options=()):
        with open(self.log, "wb") as log:
            daemon = self.spawn(*prefix, harness.LAYERFS, "mount", "-f", *options, self.mnt,
                                stderr=log)
        self.addCleanup(harness.force_unmount, self.mnt)
        harness.wait_for(lambda: os.path.exists(f"/proc/{daemon.pid}/root{self.memory}"), "the mount")
        return daemon

    def start(self, *arguments, prefix=()):
        vm = self.spawn(*prefix, harness.tool("stock_vm"), self.memory, *arguments, bufsize=0,
                        stdin=subprocess.PIPE, preexec_fn=without_core,
                        env={"ASAN_OPTIONS": ASAN_OPTIONS})
        self.assert_reads(vm, 0)
        return vm

    def ask(self, vm, page):
        vm.stdin.write(b"%d\n" % page)

    def assert_reads(self, vm, page):
        self.ask(vm, page)
        self.assertEqual(vm.stdout.readline(), b"%d\n" % DATA[page * PAGE])

    def ask_for_bad_page(self, vm):
        self.ask(vm, BAD)
        harness.wait_for(lambda: select.select([vm.stdout], [], [], 0)[0]
                         or f"pid {vm.pid}" in self.log.read_text(), "an answer, or the log")
        if f"pid {vm.pid}" not in self.log.read_text():
            self.assertEqual(vm.stdout.readline(), EFAULT)
            harness.skip_optional("this kernel's KVM reports a bad page by itself")

    def assert_ends(self, vm, number=signal.SIGBUS):
        self.assertEqual((vm.wait(harness.TIME_LIMIT), vm.stdout.read()), (-number, b""))

    def test_only_the_vm_that_needs_the_page_ends_and_the_log_says_why(self):
        self.serve()
        sibling, vm = self.start(), self.start()
        self.ask_for_bad_page(vm)
        for page in {*range(PAGES)} - {BAD}:
            self.assert_reads(sibling, page)
        self.assert_ends(vm)
        self.assertRegex(self.log.read_text(), rf"SIGBUS to pid {vm.pid}\b.*layer .*{BAD * PAGE}")
        self.assertLess(self.log.read_text().count("\n"), 20)
        self.assert_reads(sibling, BAD + 1)

    def test_many_clones_end_and_a_plain_reader_among_them_gets_errors(self):
        self.serve()
        self.ask_for_bad_page(self.start())
        vms = [self.start(prefix=[harness.LAYERFS, "run", "--"] * (n % 2)) for n in range(8)]
        with open(self.memory, "rb", buffering=0) as file:
            def all_have_ended():
                with self.assertRaises(OSError) as raised:
                    os.pread(file.fileno(), 1, BAD * PAGE)
                self.assertEqual(raised.exception.errno, errno.EIO)
                return all(vm.poll() is not None for vm in vms)

            for vm in vms:
                self.ask(vm, BAD)
                all_have_ended()
            harness.wait_for(all_have_ended, "the VMs to end")
        for vm in vms:
            self.assert_ends(vm)

    def test_it_ends_whatever_it_does_about_sigbus(self):
        self.serve()
        for mode, number in (("reset", signal.SIGBUS), ("blocked", signal.SIGBUS),
                             ("ignored", signal.SIGKILL)):
            with self.subTest(mode):
                self.ask_for_bad_page(vm := self.start(mode))
                self.assert_ends(vm, number)

    def test_a_vmm_that_is_told_of_the_failure_may_go_on_trying(self):
        self.serve()
        vm = self.start("no-irqchip")
        for _ in range(100):
            self.ask(vm, BAD)
            self.assertEqual(vm.stdout.readline(), EFAULT)
        self.assert_reads(vm, 1)

    def test_in_a_pid_namespace(self):
        """The kernel's thread has no ID there. Nor has this test, which can so take its turns."""
        harness.need_root()
        daemon = self.serve("unshare", "--pid", "--kill-child", "--mount-proc")
        inside = [f"--mount=/proc/{daemon.pid}/ns/mnt", f"--pid=/proc/{daemon.pid}/ns/pid_for_children"]
        vm = self.start(prefix=["nsenter", *inside])
        with open(f"/proc/{daemon.pid}/root{self.memory}", "rb", buffering=0) as file:
            for _ in range(100):
                self.ask(vm, BAD)
                self.assertTrue(select.select([vm.stdout], [], [], harness.TIME_LIMIT)[0])
                if vm.stdout.readline() != EFAULT:
                    break
                self.assertRaises(OSError, os.pread, file.fileno(), 1, BAD * PAGE)
        self.assert_ends(vm)
        self.assertRegex(self.log.read_text(), f"sent SIGBUS .*layer .*{BAD * PAGE}")

    def test_in_a_user_namespace(self):
        """The kernel's thread gets no request through. Endless tries of the VMM look the same."""
        harness.need_root()
        for path in [self.dir, *self.dir.rglob("*")]:
            os.chown(path, NOBODY, NOBODY)
        self.command("install", harness.LAYERFS, harness.tool("stock_vm"), ".")
        devices = "mount -t tmpfs none /dev; " + "".join(
            f"mknod -m 666 {path} c {os.major(number)} {os.minor(number)}; "
            for path in ("/dev/fuse", "/dev/kvm", "/dev/null") for number in [os.stat(path).st_rdev])
        script = f"""
            ./layerfs mount -f mnt 2>log & until test -e {self.memory}; do sleep 0.01; done
            yes {BAD} | head -n 1000 | ./stock_vm {self.memory} >out; kill -l $?; umount mnt; wait"""
        done = self.command(
            "unshare", "--mount", "sh", "-c", devices + 'exec "$@"', "sh",
            "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups",
            "unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script,
            preexec_fn=without_core, env={"ASAN_OPTIONS": ASAN_OPTIONS})
        self.assertEqual(done.stdout, "BUS\n", done.stderr)

    def test_a_vm_that_the_daemon_may_not_signal_is_named_and_resumes_after_a_repair(self):
        harness.need_root()
        self.serve("setpriv", "--bounding-set=-kill", options=["-o", "allow_other"])
        vm = self.start(prefix=["setpriv", "--ruid=65534", "--euid=65534", "--inh-caps=+dac_override",
                                "--ambient-caps=+dac_override"])
        self.ask_for_bad_page(vm)
        self.assertIn(f"cannot send SIGBUS to pid {vm.pid}", self.log.read_text())
        self.import_bytes(DATA, "base")
        self.assertEqual(vm.stdout.readline(), b"%d\n" % DATA[BAD * PAGE])
        self.assertEqual(self.log.read_text().count(f"pid {vm.pid}"), 1)


if __name__ == "__main__":
    harness.main()
