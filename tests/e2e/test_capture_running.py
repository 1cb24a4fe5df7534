"""capture --pid stops a process's threads for the copy, and knows what else may write."""

import mmap
import os
import re
import select
import signal
import stat
import struct
import threading
from pathlib import Path

import harness
from capture_case import SIZE, Restored
from harness import LAYERFS, MIB, PAGE, noise, patched
from stand_in import IORING_OP_POLL_ADD, IORING_OP_READ

KSM = Path("/sys/kernel/mm/ksm")


class Running(Restored):
    def states(self):
        """{state: tracer} of the VMM's threads, as /proc spells them."""
        texts = [it.read_text() for it in Path(f"/proc/{self.vmm.pid}/task").glob("*/status")]
        return {re.search(r"State:\t(.)", it)[1]: int(re.search(r"TracerPid:\t(\d+)", it)[1])
                for it in texts}

    def start_long_capture(self):
        """Returns it while it has the VMM stopped, itself stopped."""
        size = 64 * MIB
        self.snapshot("import", self.sparse_file("large", size), "child")
        self.vmm.fill(self.vmm.map_file(self.mnt / "tags/child/memory"), 1, size)

        def caught():
            self.layerfs("tag", self.parent, "child")
            capture = self.spawn(LAYERFS, "capture", "--pid", self.vmm.pid, "child")
            while capture.poll() is None and "t" not in self.states():
                pass
            capture.send_signal(signal.SIGSTOP)
            if capture.poll() is None:
                os.waitid(os.P_PID, capture.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            return capture if "t" in self.states() else harness.stop(capture)
        return harness.wait_for(caught, "a capture in the middle of its copy")


class Threads(Running):
    def test_a_writing_process_is_captured_at_one_moment(self):
        ram = self.map()
        offsets = range(0, SIZE, 2 * PAGE)
        self.vmm.keep_counting([ram + it for it in offsets])
        for _ in range(5):
            self.capture()
            memory = self.exported("child")
            counts = [struct.unpack_from("Q", memory, it)[0] for it in offsets]
            self.assertEqual(counts, sorted(counts, reverse=True))
            self.assertLessEqual(counts[0] - counts[-1], 1)
        self.vmm.halt_threads()

    def test_a_stopped_process_stays_stopped(self):
        self.vmm.write(self.map(), b"stopped")
        self.stop_vmm()
        self.assert_captures(patched(self.data, {0: b"stopped"}))
        harness.wait_for(lambda: self.states() == {"T": 0}, "the stop to go on")

    def test_the_process_goes_on_with_its_signals_when_the_capture_is_killed(self):
        received = self.vmm.count_signals(signal.SIGRTMIN)
        capture = self.start_long_capture()
        for _ in range(3):
            os.kill(self.vmm.pid, signal.SIGRTMIN)
        harness.stop(capture)
        self.assertEqual(self.vmm.libc("read", received, self.vmm.map_anonymous(PAGE), PAGE), 3)
        self.assertEqual(set(self.states().values()), {0})
        self.assertEqual((self.mnt / "tags/child").readlink().name, self.parent)

    def test_a_process_that_another_traces_is_refused_by_that_ones_name(self):
        first = self.start_long_capture()
        self.layerfs("capture", "--pid", self.vmm.pid, "second", status=1,
                     message="being traced by layerfs")
        first.send_signal(signal.SIGCONT)
        self.assertEqual(first.wait(harness.TIME_LIMIT), 0)

    def test_a_process_whose_main_thread_has_ended(self):
        ram = self.map()
        self.vmm.end_main_thread()
        self.vmm.write(ram, b"orphan")
        harness.wait_for(lambda: "Z" in self.states(), "the main thread to end")
        self.assert_captures(patched(self.data, {0: b"orphan"}))
        mapped, = self.json("status", self.mnt)["mounts"][0]["snapshots"]
        self.assertEqual([(it["pid"], it["private_bytes"]) for it in mapped["processes"]],
                         [(self.vmm.pid, PAGE)])
        self.layerfs("umount", self.mnt, status=1, message=rf"mapped by .*\(pid {self.vmm.pid}\)")
        self.vmm.libc("munmap", ram, SIZE)
        self.vmm.open(self.memory)
        self.layerfs("umount", self.mnt, status=1, message=rf"held open by .*\(pid {self.vmm.pid}\)")


class OtherWriters(Running):
    def setUp(self):
        super().setUp()
        self.ram = self.map()

    def open_device(self, name):
        """Such devices are known by their names, so /dev/null can stand in for one."""
        harness.need_root()
        path = self.dir / name
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            harness.skip_optional("the scratch folder allows no devices")
        return self.vmm.open(path)

    def test_io_uring_counts_while_it_has_a_request_that_may_write(self):
        if Path("/proc/sys/kernel/io_uring_disabled").exists() and int(
                Path("/proc/sys/kernel/io_uring_disabled").read_text()):
            harness.skip_optional("io_uring is disabled")
        for name in "data", "silent":
            os.mkfifo(self.dir / name)
        self.vmm.ring_new()
        self.vmm.ring_submit(IORING_OP_POLL_ADD, self.dir / "silent", flags=select.POLLIN)
        self.assertEqual(self.capture(), self.parent)
        self.vmm.ring_submit(IORING_OP_READ, self.dir / "data", self.ram, 4)
        self.refused("io_uring may be writing .* 'kill -STOP'")
        self.stop_vmm()
        self.assertEqual(self.capture(), self.parent)
        os.kill(self.vmm.pid, signal.SIGCONT)
        (self.dir / "data").write_bytes(b"late")
        harness.wait_for(lambda: self.vmm.read(self.ram, 4) == b"late", "the read")
        self.assert_captures(patched(self.data, {0: b"late"}))

    def test_vhost_and_vfio_count_until_the_process_is_stopped(self):
        self.vmm.open(self.file("vhost-user.log", b""))
        self.capture()
        device = self.open_device("vfio/12")
        self.refused("VFIO may be writing")
        self.vmm.libc("close", device)
        self.open_device("vhost-net")
        self.refused("vhost may be writing")
        self.stop_vmm()
        self.assert_captures(self.data)

    def test_with_kvm_they_count_until_the_guest_is_paused(self):
        if not os.access("/dev/kvm", os.W_OK):
            harness.skip_optional("needs /dev/kvm")
        call = Path(f"/proc/{self.vmm.run_vcpu()}/syscall")
        self.assert_captures(self.data)
        self.open_device("vhost-vsock")
        harness.wait_for(lambda: " 0xae80 " in call.read_text(), "the vCPU to run again")
        self.refused("vhost may be writing .* through its VMM, and try again")
        self.vmm.halt_threads()
        self.assert_captures(self.data)

    def test_a_writer_outside_the_process_fails_the_capture(self):
        self.vmm.write(self.ram, noise(SIZE))
        done = threading.Event()

        def write():
            with open(f"/proc/{self.vmm.pid}/mem", "wb", buffering=0) as memory:
                for turn in iter(lambda: None if done.is_set() else os.urandom(8), None):
                    os.pwrite(memory.fileno(), turn, self.ram)
        writer = threading.Thread(target=write)
        writer.start()
        self.addCleanup(writer.join)
        self.addCleanup(done.set)
        harness.wait_for(lambda: "changes while its threads are stopped" in self.layerfs(
            "capture", "--pid", self.vmm.pid, "child", status=None).stderr, "a refusal")

    def test_pages_that_ksm_has_merged_stay_merged(self):
        if not os.access(KSM / "run", os.W_OK):
            harness.skip_optional("needs KSM, and root")
        for name, value in ("pages_to_scan", "10000"), ("run", "1"):
            self.addCleanup((KSM / name).write_text, (KSM / name).read_text())
            (KSM / name).write_text(value)
        self.vmm.write(self.ram, noise(PAGE) * 64)
        self.vmm.libc("madvise", self.ram, SIZE, mmap.MADV_MERGEABLE)

        def shared_kib():
            maps = Path(f"/proc/{self.vmm.pid}/smaps").read_text()
            return int(re.search(rf"{self.ram:x}-.*?Shared_Dirty: +(\d+)", maps, re.DOTALL)[1])
        harness.wait_for(lambda: shared_kib() == 64 * 4, "KSM")
        (KSM / "run").write_text("0")
        self.assert_captures(patched(self.data, {0: noise(PAGE) * 64}))
        self.assertEqual(shared_kib(), 64 * 4)


if __name__ == "__main__":
    harness.main()
