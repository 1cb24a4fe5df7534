"""capture and restore --firecracker, on the real one where it is installed, and on a stand-in."""

import contextlib
import fcntl
import os
import random
import re
import signal
import time
from pathlib import Path

import harness
from harness import GIB, MIB, PAGE
from microvm import Firecracker

SIZE, HEAP, HIGH = 32 * MIB, 16 * MIB, 4 * GIB


class StandIn(harness.Case):
    real = jailed = False

    def start(self):
        return Firecracker(self, self.real, self.jailed)

    def booted(self, size=SIZE, **options):
        vm = self.start()
        vm.boot(size, **options)
        vm.fill(HEAP, 64, 3)
        return vm

    def serve(self):
        return self.mount(*["-o", "allow_other"] * self.jailed)

    def capture(self, vm, tag, *arguments):
        self.snapshot("capture", "--firecracker", vm.socket, tag, *arguments)
        return vm.moment()

    def restored(self, tag, moment):
        vm = self.start()
        self.layerfs("restore", tag, "--firecracker", vm.socket)
        vm.check(moment)
        return vm

    def written_bytes(self, vm):
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{vm.pid}/io").read_text())[1])

    def test_boot_import_restore_capture_and_restore_that(self):
        vm = self.booted()
        self.snapshot("import", *vm.snapshot("Full"), "base")
        harness.stop(vm.process)
        mnt = self.serve()
        vm = self.restored("base", vm.moment())
        moments, written = {}, self.written_bytes(vm)
        for step in 1, 2:
            vm.fill(HEAP + step * MIB, 32, 5 + step)
            moments[f"step-{step}"] = self.capture(vm, f"step-{step}")
            vm.check()
        self.assertLess(self.written_bytes(vm) - written, MIB)
        self.assertEqual(list(vm.root.rglob(".layerfs*")), [])
        self.assertEqual(len(os.listdir(mnt / "tags/step-2/LAYERS/memory")), 3)
        harness.stop(vm.process)
        for tag, moment in moments.items():
            vm = self.restored(tag, moment)
            if os.geteuid() == 0:
                self.assertRegex(Path(f"/proc/{vm.pid}/maps").read_text(), r"/layers/\w+/pages")
            harness.stop(vm.process)

    def test_a_balloon_over_the_end_of_ram_past_the_gap(self):
        last = HIGH + 8 * MIB - 4 * PAGE
        vm = self.booted(3 * GIB + 8 * MIB)
        vm.fill(3 * GIB - 4 * PAGE, 4, 5)
        vm.fill(HIGH, 4, 7)
        vm.fill(last, 4, 9)
        moment = self.capture(vm, "base")
        self.serve()
        harness.stop(vm.process)
        vm = self.restored("base", moment)
        vm.inflate(last, 4)
        vm.fill(HIGH, 4, 11)
        moment = self.capture(vm, "ballooned")
        self.assertRegex(Path(f"/proc/{vm.pid}/maps").read_text(), r"rw-p c0000000 ")
        harness.stop(vm.process)
        harness.stop(self.restored("ballooned", moment).process)

    def test_a_paused_guest_stays_paused(self):
        vm = self.booted()
        vm.set_state("Paused")
        moment = self.capture(vm, "base")
        self.assertEqual(vm.state(), "Paused")
        mnt, clone = self.serve(), self.start()
        self.layerfs("restore", "base", "--firecracker", clone.socket, "--paused", "--mount", mnt)
        self.assertEqual(clone.state(), "Paused")
        clone.set_state("Resumed")
        clone.check(moment)
        harness.stop(clone.process)

    def awaits_its_turn(self, capture, vm):
        with contextlib.suppress(FileNotFoundError):
            return Path(f"/proc/{vm.pid}/fd") in map(Path.readlink, Path(f"/proc/{capture.pid}/fd").iterdir())

    def test_writes_to_pages_that_were_found_unchanged_before_the_pause(self):
        harness.need_root()
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 7):
            harness.skip_optional("needs Linux 6.7")
        vm = self.booted()
        moment = self.capture(vm, "base")
        self.serve()
        harness.stop(vm.process)
        vm = self.restored("base", moment)
        for n in range(11):
            vm.fill(HEAP + (n + 1) * MIB, MIB // PAGE, 5 + n)
        self.capture(vm, "first")

        turn = os.open(f"/proc/{vm.pid}/fd", os.O_RDONLY)
        self.addCleanup(os.close, turn)
        fcntl.flock(turn, fcntl.LOCK_EX)
        capture = self.spawn(harness.LAYERFS, "capture", "--firecracker", vm.socket, "second")
        harness.wait_for(lambda: self.is_watched(vm) and self.awaits_its_turn(capture, vm), "the watch")
        vm.fill(HEAP + MIB, MIB // PAGE, 77)
        del vm.written[HEAP + 2 * MIB]
        vm.inflate(HEAP + 2 * MIB, 4)
        fcntl.flock(turn, fcntl.LOCK_UN)
        self.assertEqual(capture.wait(harness.TIME_LIMIT), 0)
        moment = vm.moment()
        self.assertFalse(self.is_watched(vm))
        vm.check()
        harness.stop(vm.process)
        harness.stop(self.restored("second", moment).process)

    def is_watched(self, vm):
        return " uw" in Path(f"/proc/{vm.pid}/smaps").read_text()


class JailedStandIn(StandIn):
    jailed = True

    def test_a_mount_that_is_closed_to_the_jailed_user_is_named(self):
        self.capture(self.booted(), "base")
        self.mount()
        self.layerfs("restore", "base", "--firecracker", self.start().socket, status=1,
                     message="mount with -o allow_other")

    def test_the_jail_gets_one_snapshot_and_the_host_no_mount(self):
        moment = self.capture(self.booted(), "base")
        mnt = self.serve()
        vm = self.restored("base", moment)
        self.assertEqual([point for point in harness.fuse_mounts() if self.dir in point.parents], [mnt])
        self.assertEqual(os.listdir(f"/proc/{vm.pid}/root/snapshots"), [(mnt / "tags/base").resolve().name])
        harness.stop(vm.process)


class Failures(harness.Case):
    real = jailed = False
    start, booted, capture = StandIn.start, StandIn.booted, StandIn.capture

    def test_what_cannot_be_done_is_refused_and_firecracker_lives(self):
        vm, fresh = self.booted(), self.start()
        moment = self.capture(vm, "base")
        self.import_bytes(b"x", "no-state")
        self.import_bytes(b"x", "qemu", "--add", f"state={self.file('state', b'QEVM....')}")
        self.layerfs("restore", "base", "--firecracker", fresh.socket, status=1, message="is not mounted")
        self.mount()
        for message, *arguments in (
                ("boot or restore a guest first", "capture", "x", "--firecracker", fresh.socket),
                ("cannot connect to Firecracker", "capture", "x", "--firecracker", "nothing"),
                ("cannot build on qemu", "capture", "x", "--firecracker", vm.socket, "--parent", "qemu"),
                ("has a guest already", "restore", "base", "--firecracker", vm.socket),
                ("state", "restore", "no-state", "--firecracker", fresh.socket),
                ("a snapshot of QEMU", "restore", "qemu", "--firecracker", fresh.socket),
                ("no mount that shows", "restore", "base", "--firecracker", fresh.socket, "--mount", ".")):
            self.layerfs(*arguments, status=1, message=message)
        other = self.mount(at="other")
        self.layerfs("restore", "base", "--firecracker", fresh.socket, status=1, message="choose with --mount")
        self.layerfs("restore", "base", "--firecracker", fresh.socket, "--mount", other)
        vm.check()
        fresh.check(moment)
        harness.stop(fresh.process)

    def test_the_guest_runs_on_whenever_capture_is_killed(self):
        vm, rng, killed_in_pause = self.booted(), random.Random(1), 0
        while killed_in_pause < 5:
            capture = self.spawn(harness.LAYERFS, "capture", "--firecracker", vm.socket, "base")
            while capture.poll() is None and vm.state() == "Running":
                pass
            time.sleep(rng.random() * rng.random() / 500)
            capture.send_signal(signal.SIGSTOP)
            killed_in_pause += vm.state() == "Paused"
            harness.stop(capture)
            harness.wait_for(lambda: vm.state() == "Running", "the guest to be resumed")
            vm.check()
        self.capture(vm, "base")
        self.assertEqual(list(vm.root.rglob(".layerfs*")), [])

    def test_captures_at_once_take_turns(self):
        vm = self.booted()
        for capture in [self.spawn(harness.LAYERFS, "capture", "--firecracker", vm.socket, f"c{n}")
                        for n in range(6)]:
            self.assertRegex(capture.communicate()[1], rb"\A[^\n]*was paused for [^\n]*\n\Z")
        vm.check()


class Real(StandIn):
    real = True

    def test_a_capture_takes_nothing_from_firecrackers_own_diffs(self):
        vm = self.booted(tracking=True)
        self.snapshot("import", *vm.snapshot("Full"), "base")
        (vm.root / "vm.mem").unlink()
        vm.fill(HEAP + MIB, 8, 5)
        moment = self.capture(vm, "captured")
        self.snapshot("import", *vm.snapshot("Diff"), "diff", "--diff", "--parent", "base")
        harness.stop(vm.process)
        self.serve()
        for tag in "captured", "diff":
            harness.stop(self.restored(tag, moment).process)

    def test_a_booted_guests_balloon_takes_pages_of_its_last_capture(self):
        vm = self.booted()
        self.capture(vm, "first")
        vm.inflate(HEAP, 64)
        moment = self.capture(vm, "second")
        self.serve()
        harness.stop(self.restored("second", moment).process)

    def test_a_guest_that_was_loaded_through_the_api_and_tracks_dirty_pages(self):
        moment = self.capture(self.booted(), "base")
        folder = (self.serve() / "tags/base").resolve()
        vm = Firecracker(self, True, self.jailed, lend=folder)
        vm.call("PUT", "/snapshot/load", {
            "snapshot_path": "lent/state", "track_dirty_pages": True, "resume_vm": True,
            "mem_backend": {"backend_type": "File", "backend_path": "lent/memory"}})
        vm.check(moment)
        vm.fill(HEAP + MIB, 8, 5)
        moment = self.capture(vm, "child")
        harness.stop(vm.process)
        harness.stop(self.restored("child", moment).process)

    def test_the_clock_makes_up_for_the_time_in_the_store(self):
        def behind(tag):
            clock = re.search(rb"(?s)(.{8})\x0e\0{7}(.{7}[\x16-\x2b]).{8}\0{16}", self.exported(tag, "state"))
            if not clock:
                harness.skip_optional("KVM does not save the time of day on this host")
            return (int.from_bytes(clock[2], "little") - int.from_bytes(clock[1], "little")) / 1e9

        moment = self.capture(self.booted(), "base")
        self.serve()
        time.sleep(0.5)
        self.capture(self.restored("base", moment), "later")
        self.assertAlmostEqual(behind("later"), behind("base"), delta=0.25)

    def disk_of(self, vm, drive):
        link, = (link for link in Path(f"/proc/{vm.pid}/fd").iterdir()
                 if link.readlink().match(f"clones/*/disks/{drive}"))
        return link

    def test_each_generation_gets_a_clone_of_its_drives(self):
        vm, drives = self.start(), {"root": "a.img", "data": "a-long-name-for-a-disk.img"}
        disks = {drive: harness.noise(MIB, len(path)) for drive, path in drives.items()}
        for drive, path in drives.items():
            (vm.root / path).write_bytes(disks[drive])
            (vm.root / path).chmod(0o666)
        vm.boot(SIZE, drives=drives.items())
        self.serve()
        for generation in range(3):
            moment = self.capture(vm, "vm")
            harness.stop(vm.process)
            vm = self.restored("vm", moment)
            for drive in drives:
                self.assert_same_bytes(self.exported("vm", f"disks/{drive}"), disks[drive])
                with open(self.disk_of(vm, drive), "r+b", 0) as disk:
                    os.pwrite(disk.fileno(), b"written", generation * PAGE)
                disks[drive] = harness.patched(disks[drive], {generation * PAGE: b"written"})
            self.assertEqual([path for path in vm.root.iterdir() if path.is_file() and not path.stat().st_size], [])
        harness.stop(vm.process)
        harness.wait_for(lambda: not os.listdir(self.dir / "store/clones"), "the clones to end")

    def test_ram_in_two_parts_of_one_size(self):
        vm = self.booted(6 * GIB)
        vm.fill(HIGH + HEAP, 4, 7)
        moment = self.capture(vm, "base")
        self.serve()
        harness.stop(self.restored("base", moment).process)


class JailedReal(Real, JailedStandIn):
    real = jailed = True


class RealFailures(Failures):
    real = True

    def test_an_imported_disk_is_cloned_and_a_missing_one_is_copied(self):
        vm, data = self.start(), harness.noise(MIB)
        paths = {drive: self.file(f"{drive}.img", data) for drive in ("root", "data")}
        vm.boot(SIZE, drives=[(drive, str(path)) for drive, path in paths.items()])
        self.snapshot("import", *vm.snapshot("Full"), "vm", "--add", f"disks/root={paths['root']}")
        self.mount()
        vm = self.start()
        self.layerfs("restore", "vm", "--firecracker", vm.socket, message=r"\A.*no disk 'data'.*\n\Z")
        Real.disk_of(self, vm, "root")
        copy, = (link for link in Path(f"/proc/{vm.pid}/fd").iterdir()
                 if link.readlink().match(".layerfs* (deleted)"))
        self.assertFalse(any(link.readlink() in paths.values() for link in copy.parent.iterdir()))
        with open(copy, "r+b") as file:
            file.write(b"new")
        self.capture(vm, "whole")
        self.assert_same_bytes(self.exported("whole", "disks/data"), b"new" + data[3:])
        self.assert_same_bytes(paths["data"].read_bytes(), data)
        harness.stop(vm.process)


if __name__ == "__main__":
    harness.main()
