"""Readers outlive the daemon."""

import ctypes
import fcntl
import os
import shutil
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from failover_case import DATA, Daemon
from harness import MIB, PAGE, TIME_LIMIT, wait_for
from mapping import LIBC, cached_pages, freeze, is_running, private_map, thread_files


class Failover(Daemon):
    def test_the_cache_the_counters_and_the_leases_stay(self):
        self.mount()
        with private_map(self.path) as mapping:
            self.assert_same_bytes(mapping[:MIB], DATA[:MIB])
            cached, reads = cached_pages(mapping), self.status("reads")
            for page in cached:  # a host may reclaim what is read ahead and not mapped
                self.assertEqual(mapping[page * PAGE], DATA[page * PAGE])
            self.layerfs("rm", "vm")
            worker, supervisor = self.status("worker_pid"), self.status("supervisor_pid")
            freeze(supervisor)
            os.kill(worker, signal.SIGKILL)
            wait_for(lambda: not is_running(worker), "the worker's end")
            self.layerfs("gc")
            os.kill(supervisor, signal.SIGCONT)

            self.assertGreaterEqual(self.status("reads"), reads)
            self.assertLessEqual(cached, cached_pages(mapping))
            self.layerfs("gc")
            self.assert_same_bytes(mapping[:], DATA)
        wait_for(lambda: self.layerfs("gc") and not os.listdir(self.store / "layers"), "gc")

    def test_a_listing_goes_on_where_it_was(self):
        tags = {f"{number:0200}" for number in range(600)}
        for tag in tags:
            shutil.copy(self.store / "tags/vm", self.store / "tags" / tag)
        self.mount()
        with os.scandir(self.mnt / "tags") as entries:
            seen = [next(entries).name for _ in range(20)]
            for name in seen:
                (self.store / "tags" / name).unlink()
            self.kill_worker()
            seen += [entry.name for entry in entries]
        self.assertCountEqual(seen, tags | {"vm"})

    def stall_an_open(self):
        """Takes the lock of every ID, as gc takes one. Returns the opener and the locked file."""
        locks = open(self.store / "format", "r+b")
        self.addCleanup(locks.close)
        fcntl.fcntl(locks, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 1 << 62, 0))
        return self.spawn("cat", self.path, env={"LC_ALL": "C"}), locks

    def signal_stalled_threads(self, opener, number):
        """Signals each thread that takes the opener's request. Returns how many it took."""
        def stalled(worker):
            for thread, call in thread_files(worker, "syscall").items():
                if call.split()[2:3] == [hex(fcntl.F_OFD_SETLKW)]:
                    return thread
            return opener.poll() is not None and -1

        for deaths in range(100):
            worker = self.status("worker_pid")
            thread = wait_for(lambda worker=worker: stalled(worker), "the request")
            if thread < 0:
                self.assertIn(b"Input/output error", opener.stderr.read())
                return deaths
            self.assertEqual(LIBC.tgkill(worker, thread, ctypes.c_int(number)), 0)
            wait_for(lambda worker=worker: not is_running(worker), "the worker's end")
        return self.fail("the request is repeated for ever")

    def test_a_request_that_keeps_crashing_the_worker_fails_alone(self):
        self.mount()
        opener, locks = self.stall_an_open()
        self.assertEqual(self.signal_stalled_threads(opener, signal.SIGABRT), 3)
        locks.close()
        self.assert_same_bytes(self.path.read_bytes(), DATA)
        self.assert_nothing_is_leased()

    def test_so_does_one_that_keeps_getting_it_killed(self):
        self.mount()
        opener, _ = self.stall_an_open()
        self.assertEqual(self.signal_stalled_threads(opener, signal.SIGKILL), 33)

    def test_as_the_first_process_of_a_container_the_supervisor_reaps_orphans(self):
        harness.need_device("/dev/fuse")
        self.mnt.mkdir()
        daemon = self.spawn("sh", "-c", f"sleep 600 & echo $!; exec {harness.LAYERFS} mount -f mnt")
        orphan = int(daemon.stdout.readline())
        try:
            wait_for((self.mnt / "status").exists, "the mount")
        finally:
            os.kill(orphan, signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{orphan}"), "the end of the zombie")

    def test_a_log_that_nobody_reads_holds_nothing_up(self):
        harness.need_device("/dev/fuse")
        unread, log = os.pipe()
        for fd in unread, log:
            self.addCleanup(os.close, fd)
        os.write(log, bytes(fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)))
        self.mnt.mkdir()
        self.spawn(harness.LAYERFS, "mount", "-f", self.mnt, stderr=log)
        wait_for(lambda: harness.is_mounted(self.mnt), "the mount")
        worker = self.status("worker_pid")
        os.kill(worker, signal.SIGKILL)
        wait_for(lambda: not is_running(worker), "the worker's end")
        self.assert_same_bytes(self.command("cat", self.path, binary=True).stdout, DATA)


class SlowToLoad(Daemon):
    """Files that take each new worker far longer than its status does."""

    def open_uncached(self, tag):
        self.uncached = os.open(self.mount() / "tags" / tag / "memory", os.O_RDWR)
        self.addCleanup(os.close, self.uncached)

    def read_page(self):
        self.assertEqual(os.pread(self.uncached, PAGE, 0), DATA[:PAGE])

    def test_a_reader_outlasts_kills_without_a_break(self):
        self.command(harness.tool("fill_store"), "stack", self.original, len(DATA) // PAGE)
        self.open_uncached("stack")
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(self.read_page)
            for _ in range(100):
                worker = self.status("worker_pid")
                os.kill(worker, signal.SIGKILL)
                while self.status("worker_pid") == worker:
                    pass
                if reading.done():
                    reading.result()
                    reading = pool.submit(self.read_page)
            reading.result()

    def test_the_next_worker_loads_one_once_for_all_readers(self):
        def read_hole():
            """Data would need blocks of the tables too, which threads that race each load."""
            self.assertEqual(os.pread(self.uncached, PAGE, PAGE), bytes(PAGE))

        def bytes_read_for(readers):
            worker = self.status("worker_pid")
            freeze(worker)
            with ThreadPoolExecutor(readers) as pool:
                reads = [pool.submit(read_hole) for _ in range(readers)]
                os.kill(worker, signal.SIGKILL)
            for read in reads:
                read.result()
            return int(Path(f"/proc/{self.status('worker_pid')}/io").read_text().split()[1])

        importer = self.spawn(harness.LAYERFS, "import", "-", "extents", stdin=subprocess.PIPE)
        importer.stdin.writelines([(DATA[:PAGE] + bytes(PAGE)) * 100] * 800)
        self.assertEqual(importer.communicate(timeout=TIME_LIMIT)[1], b"")
        self.open_uncached("extents")
        self.assertLess(bytes_read_for(32), 1.01 * bytes_read_for(1))


class Upgrade(Daemon):
    def setUp(self):
        super().setUp()
        harness.need_device("/dev/fuse")
        self.program = self.dir / "layerfs"
        self.install(harness.LAYERFS.read_bytes())
        self.mnt.mkdir()
        self.daemon = self.spawn("./layerfs", "mount", "-f", "mnt")
        wait_for(lambda: harness.is_mounted(self.mnt), "the mount")

    def install(self, program):
        self.file("new", program).chmod(0o755)
        os.rename(self.dir / "new", self.program)

    def upgrade(self, pid):
        upgrades, worker = self.status("upgrades"), self.status("worker_pid")
        self.install(harness.LAYERFS.read_bytes())
        os.kill(pid, signal.SIGHUP)
        wait_for(lambda: self.status("worker_pid") != worker, "a new worker")
        self.assertEqual(self.status("upgrades"), upgrades + 1)
        for process in ("worker_pid", "supervisor_pid"):
            self.assertTrue(self.program.samefile(f"/proc/{self.status(process)}/exe"))

    def assert_reload_is_refused(self, cause):
        worker, log = self.status("worker_pid"), b""
        self.daemon.send_signal(signal.SIGHUP)
        while b"keeping the running program" not in log:
            log += self.daemon.stderr.readline() or self.fail(log)
            self.assertNotIn(b"now running", log)
        self.assertIn(cause, log)
        self.assertEqual(self.status("worker_pid"), worker)

    def test_sighup_moves_to_the_installed_program(self):
        reader = self.start_reader()
        self.upgrade(self.daemon.pid)
        self.upgrade(self.status("worker_pid"))
        self.assertEqual(self.status("supervisor_pid"), self.daemon.pid)
        self.kill_worker()
        self.finish_reader(reader)
        self.assert_nothing_is_leased()
        self.layerfs("umount", self.mnt)
        self.assertEqual(self.daemon.wait(TIME_LIMIT), 0)

    def test_a_program_that_cannot_take_over_changes_nothing(self):
        other_version = self.file("state", struct.pack("QQ", 99, 0))
        for program, cause in (
            (b"\x7fELF, cut short", b"cannot start it"),
            (b"#!/bin/sh\nexit 0\n", b"it is damaged"),
            (f"#!/bin/sh\nexec {harness.LAYERFS} $1 0 $3 $4 <{other_version}\n".encode(),
             b"in another form"),
        ):
            self.install(program)
            self.assert_reload_is_refused(cause)
        self.program.unlink()
        self.kill_worker()
        self.assert_same_bytes(self.path.read_bytes(), DATA)

    def test_a_reload_never_moves_to_another_store(self):
        self.store.rename(self.dir / "moved")
        self.assert_reload_is_refused(b"no longer at")
        self.assertFalse(self.store.exists())
        self.import_bytes(b"other", "other")
        self.assert_reload_is_refused(b"no longer at")
        self.assert_same_bytes(self.path.read_bytes(), DATA)

    def test_the_worker_serves_on_without_its_supervisor_and_can_replace_it(self):
        reader, worker = self.start_reader(), self.status("worker_pid")
        self.daemon.kill()
        self.daemon.wait()
        self.assertEqual((self.status("worker_pid"), self.status("supervisor_pid")), (worker, 0))
        self.assert_same_bytes(self.path.read_bytes(), DATA)

        self.upgrade(worker)
        self.assertEqual(self.status("supervisor_pid"), worker)
        self.kill_worker()
        self.finish_reader(reader)
        self.layerfs("umount", self.mnt)
        wait_for(lambda: not is_running(worker), "the daemon's end")


if __name__ == "__main__":
    harness.main()
