"""layerfs share and layerfs park, on processes that know nothing of layerfs."""

import contextlib
import mmap
import os
import platform
import random
import signal
import stat
import struct
import sys
import time
from pathlib import Path

import harness
from capture_case import SIZE, Restored
from harness import GIB, MIB, PAGE, noise, patched, prose
from interception import PASS, intercepted
from jailed import JailedVmm, Killer, cached_bytes, mappings, new_cgroup, private_bytes, scattered, status_of
from microvm import Firecracker
from qemu_guest import Guest, Image
from stand_in import PROT_NONE, READ_WRITE, StandIn

KILLS = int(os.environ.get("LAYERFS_REMAP_KILLS", "12"))
SYS_RECVFROM, SYS_IO_SETUP, SYS_MBIND = 45, 206, 237
MPOL_BIND, MPOL_INTERLEAVE, MPOL_F_STATIC_NODES = 2, 3, 1 << 15


def need_x86():
    if platform.machine() != "x86_64":
        harness.skip_optional("remapping is for x86-64")


def make_vhost(case):
    """Such devices are known by their names, so /dev/null can stand in for one."""
    path = case.dir / "vhost-net"
    os.mknod(path, stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)
    try:
        os.close(os.open(path, os.O_RDONLY))
    except PermissionError:
        harness.skip_optional("the scratch folder allows no devices")
    return path


class Remapped(Restored):
    def setUp(self):
        need_x86()
        super().setUp()

    def share(self, **options):
        return self.layerfs("share", "--pid", self.vmm.pid, **options)

    def park(self, tag="parked", **options):
        return self.snapshot("park", "--pid", self.vmm.pid, tag, **options)

    def mapping_at(self, address):
        return mappings(self.vmm.pid, address, address + 1)[0]

    def write(self, ram, changes):
        for offset, piece in changes.items():
            self.vmm.write(ram + offset, piece)
        self.data = patched(self.data, changes)

    def assert_intact(self, ram):
        self.assert_same_bytes(self.vmm.read(ram, SIZE), self.data)


class Share(Remapped):
    def test_a_flat_mapping_becomes_composed_and_twice_is_harmless(self):
        ram = self.map()
        self.write(ram, {30 * PAGE: b"written", 11 * PAGE: b"in the delta", 21 * PAGE: b"on zeros"})
        self.share(message=r"\A\Z")
        self.assertRegex(self.mapping_at(ram)["path"], "/layers/.*/flat$")
        self.assertRegex(self.mapping_at(ram + 10 * PAGE)["path"], "/layers/.*/pages$")
        self.assertEqual(self.mapping_at(ram + 20 * PAGE)["path"], "")
        before = mappings(self.vmm.pid, ram, ram + SIZE)
        self.share()
        self.assertEqual(mappings(self.vmm.pid, ram, ram + SIZE), before)
        self.assert_intact(ram)
        self.write(ram, {40 * PAGE: b"afterwards"})
        self.assert_captures(self.data)

    def test_balloons_protections_and_advice_stay(self):
        ram = self.map()
        self.vmm.libc("madvise", ram, SIZE, mmap.MADV_DONTFORK)
        self.vmm.libc("madvise", ram, 15 * PAGE, mmap.MADV_DONTDUMP)
        self.vmm.libc("mprotect", ram + 12 * PAGE, 10 * PAGE, PROT_NONE)
        self.vmm.libc("mlock", ram + 200 * PAGE, PAGE)
        self.vmm.map_anonymous(8 * PAGE, at=ram + 100 * PAGE)
        self.data = patched(self.data, {100 * PAGE: bytes(8 * PAGE)})
        self.write(ram, {101 * PAGE: b"deflated"})

        def by_page():
            return [(it["rights"], it["flags"] & {"dc", "dd", "lo"})
                    for it in mappings(self.vmm.pid, ram, ram + SIZE)
                    for _ in range(it["start"], it["end"], PAGE)]
        before = by_page()
        self.share()
        self.assertEqual(by_page(), before)
        self.assertIn("/layers/", self.mapping_at(ram + 12 * PAGE)["path"])
        self.assertEqual(self.mapping_at(ram + 100 * PAGE)["path"], "")
        self.vmm.libc("mprotect", ram, SIZE, READ_WRITE)
        self.assert_intact(ram)
        self.assert_captures(self.data)

    def test_numa_policies_stay(self):
        policies = Path(f"/proc/{self.vmm.pid}/numa_maps")
        if not policies.exists():
            harness.skip_optional("the kernel knows no NUMA")
        ram, node = self.map(), struct.pack("Q", 1)
        self.vmm.libc("syscall", SYS_MBIND, ram, 12 * PAGE, MPOL_BIND | MPOL_F_STATIC_NODES, node, 64, 0)
        self.vmm.libc("syscall", SYS_MBIND, ram + 22 * PAGE, 600 * PAGE, MPOL_INTERLEAVE, node, 64, 0)

        def by_page():
            found = {int(line.split()[0], 16): line.split()[1] for line in policies.read_text().splitlines()}
            return [found[it["start"]] for it in mappings(self.vmm.pid, ram, ram + SIZE)
                    for _ in range(it["start"], it["end"], PAGE)]
        before = by_page()
        self.assertEqual(len(set(before)), 3)
        for remap in self.share, self.park:
            remap()
            self.assertIn("/layers/", self.mapping_at(ram)["path"])
            self.assertEqual(by_page(), before)
        self.assert_intact(ram)

    def test_pages_that_a_device_may_hold_stay_and_are_not_parked(self):
        ram = self.map()
        self.write(ram, {0: self.data[:PAGE]})
        self.vmm.libc("syscall", SYS_IO_SETUP, 1, self.vmm.map_anonymous(PAGE))
        self.share()
        self.assertEqual(private_bytes(self.vmm.pid, ram, SIZE), PAGE)
        self.layerfs("park", "--pid", self.vmm.pid, "parked", status=1, message="Linux AIO")
        self.vmm = StandIn(self)
        ram, disabled = self.map(), Path("/proc/sys/kernel/io_uring_disabled")
        if disabled.exists() and int(disabled.read_text()):
            harness.skip_optional("io_uring is disabled")
        self.vmm.ring_new()
        self.vmm.ring_pin(ram, PAGE)
        self.share()
        self.assertEqual(private_bytes(self.vmm.pid, ram, SIZE), PAGE)
        self.layerfs("park", "--pid", self.vmm.pid, "parked", status=1, message="has pinned")
        self.assertNotIn("parked", os.listdir(self.mnt / "tags"))

    def test_a_wait_on_a_socket_with_a_timeout_goes_on(self):
        self.map()
        call = Path(f"/proc/{self.vmm.start_receiving()}/syscall")

        def await_receiving():
            harness.wait_for(lambda: call.read_text().startswith(f"{SYS_RECVFROM} "), "the call")
        await_receiving()
        self.share()
        await_receiving()

    def test_private_pages_that_equal_the_snapshot_are_given_back(self):
        ram = self.map()
        for turn in range(2):
            self.write(ram, {0: self.data, 50 * PAGE: b"only this differs"})
            self.assertEqual(private_bytes(self.vmm.pid, ram, SIZE), SIZE)
            self.share()
            self.assertEqual(private_bytes(self.vmm.pid, ram, SIZE), PAGE)
        self.assert_intact(ram)

    def test_regions_at_packed_offsets(self):
        high, low = self.map(SIZE // 4, 3 * SIZE // 4), self.map(3 * SIZE // 4)
        self.share()
        self.assertIn("/layers/", self.mapping_at(high)["path"])
        self.assert_same_bytes(self.vmm.read(low, 3 * SIZE // 4) + self.vmm.read(high, SIZE // 4),
                               self.data)
        self.assert_captures(self.data)

    def test_in_a_jail_that_has_the_file_by_another_name(self):
        harness.need_root()
        bound = self.file("jail/ram", b"")
        self.command("mount", "--bind", self.memory, bound)
        self.vmm.enter_jail(bound.parent)
        self.memory = "/ram"
        ram = self.map()
        self.write(ram, {0: b"jailed"})
        self.share()
        self.assertIn("/layers/", self.mapping_at(ram + PAGE)["path"])
        self.assert_captures(self.data)
        self.park()
        self.assertEqual(private_bytes(self.vmm.pid, ram, SIZE), 0)
        self.assert_intact(ram)

    def test_a_stopped_process_stays_stopped(self):
        ram = self.map()
        self.stop_vmm()
        self.share()
        status = Path(f"/proc/{self.vmm.pid}/status")
        harness.wait_for(lambda: "State:\tT" in status.read_text(), "the process to stay stopped")
        os.kill(self.vmm.pid, signal.SIGCONT)
        self.assertIn("/layers/", self.mapping_at(ram)["path"])
        self.assert_intact(ram)

    def test_a_process_near_its_limit_of_mappings_keeps_a_quarter_of_them(self):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if limit > 100000:
            harness.skip_optional("vm.max_map_count is too high to approach")
        ram = self.map()
        self.write(ram, {page * PAGE: b"x" for page in range(30, 500, 2)})
        self.vmm.make_mappings(limit * 3 // 4 - 100 - len(mappings(self.vmm.pid)))
        self.share()
        maps = Path(f"/proc/{self.vmm.pid}/maps").read_text()
        self.assertLessEqual(maps.count("\n"), limit * 3 // 4)
        self.assertRegex(maps, f"-{ram + SIZE:x} .*/layers/")
        self.assert_intact(ram)

    def test_what_cannot_be_shared_is_named(self):
        self.share(status=1, message="maps no snapshot's file")
        self.layerfs("share", "--pid", 2**22 + 1, status=1, message="there is no process")
        self.layerfs("share", status=2, message="--pid")


class Park(Remapped):
    def test_the_ram_goes_and_the_bytes_stay(self):
        ram = self.map()
        self.vmm.map_anonymous(8 * PAGE, at=ram + 800 * PAGE)
        self.data = patched(self.data, {800 * PAGE: bytes(8 * PAGE)})
        for turn in range(3):
            self.write(ram, {(5 + turn) * PAGE: noise(MIB, turn), 801 * PAGE: b"deflated %d" % turn})
            self.park()
            self.assertEqual(sum(it["resident"] for it in mappings(self.vmm.pid, ram, ram + SIZE)), 0)
            self.assertLessEqual(cached_bytes(self.mnt, ["layers/*/pages"]), MIB // 10)
            self.assert_same_bytes(self.exported("parked"), self.data)
            self.assert_intact(ram)
        self.write(ram, {900 * PAGE: b"afterwards"})
        self.layerfs("capture", "--pid", self.vmm.pid, "child")
        self.assert_same_bytes(self.exported("child"), self.data)

    def test_a_dropped_page_comes_back_as_parked_also_after_gc(self):
        ram = self.map()
        self.write(ram, {7 * PAGE: b"parked"})
        self.park()
        for tag in ("parked", "parent", "base"):
            self.layerfs("rm", tag)
        self.layerfs("gc")
        self.vmm.write(ram + 7 * PAGE, b"dropped")
        self.vmm.libc("madvise", ram, SIZE, mmap.MADV_DONTNEED)
        self.assert_intact(ram)


class ParkUnderRun(Park):
    prefix = (harness.LAYERFS, "run", "--")


class Jailed(harness.Case):
    """A static process without a root, a user of its own or the calls that a remap takes."""

    def setUp(self):
        need_x86()
        harness.need_root()
        super().setUp()
        self.base = patched(prose(8 * MIB), {4 * MIB: bytes(2 * MIB)})
        self.data = scattered(self.base, 250, 0)
        self.import_bytes(self.base, "base")
        self.import_bytes(self.data, "delta", "--parent", "base")
        self.mnt = self.mount()
        self.jail = self.dir / "jail"
        self.jail.mkdir()

    def start(self, *mode, tag="delta", jail=None):
        return JailedVmm(self.mnt / "tags" / tag / "memory", jail or self.jail, *mode)

    def remap(self, command, vmm):
        return [harness.LAYERFS, command, "--pid", vmm.pid, *["parked"] * (command == "park")]

    def test_the_jail_the_filter_and_the_signals_stay_as_they_were(self):
        for command in ("share", "park"):
            with self.subTest(command), self.start("write") as vmm:
                before, sent = vmm.outside_state(), 0
                remap = self.spawn(*self.remap(command, vmm))
                while remap.poll() is None:
                    os.kill(vmm.pid, signal.SIGRTMIN)
                    sent += 1
                    time.sleep(0.0002)
                self.assertEqual((remap.returncode, remap.stderr.read()), (0, b""))
                self.assertEqual((vmm.ask("s"), vmm.ask("i")), (sent, 0))
                self.assertEqual(vmm.outside_state(), before)
                expected = vmm.halt_and_expect(self.data)
                self.assert_same_bytes(vmm.read(), expected)
                self.assertTrue(any("/layers/" in it["path"] for it in mappings(vmm.pid)))
                vmm.process.stdin.write(b"f")
                self.assertEqual(vmm.process.wait(harness.TIME_LIMIT), -signal.SIGSYS)

    def test_eight_siblings_take_the_ram_of_eight_clones(self):
        for n in range(8):
            self.import_bytes(scattered(self.base, 8, n), f"sibling{n}", "--parent", "base")
        with contextlib.ExitStack() as stack:
            vmms = [stack.enter_context(self.start(tag=f"sibling{n}")) for n in range(8)]
            vmms[0].ask("t")
            clones = cached_bytes(self.mnt)
            for vmm in vmms:
                vmm.ask("t")
            self.assertGreater(cached_bytes(self.mnt), 7 * clones)
            for vmm in vmms:
                self.command(*self.remap("share", vmm))
            reads = harness.mount_status(self.mnt)["reads"]
            for vmm in vmms:
                vmm.ask("t")
            self.assertEqual(harness.mount_status(self.mnt)["reads"], reads, "pages went cold")
            private = sum(private_bytes(vmm.pid, vmm.address, vmm.size) for vmm in vmms)
            self.assertLessEqual(cached_bytes(self.mnt) + private, 1.1 * clones)

    def test_a_missing_right_is_named_and_nothing_changes(self):
        with self.start("write") as vmm:
            before = vmm.outside_state(), len(mappings(vmm.pid)), harness.tree_state(self.store)
            for command in ("share", "park"):
                for right in ("sys_admin", "sys_ptrace"):
                    self.command("setpriv", f"--bounding-set=-{right}", *self.remap(command, vmm),
                                 status=1, message=f"CAP_{right.upper()}")
            self.assertEqual((vmm.outside_state(), len(mappings(vmm.pid)), harness.tree_state(self.store)),
                             before)

    def test_killed_at_random_moments(self):
        """Half of the kills wait for the first change of a mapping, and so hit the remap itself."""
        chance, cut_short = random.Random(int(os.environ.get("LAYERFS_SEED", "1"))), 0
        killer = Killer(self)
        for turn in range(KILLS):
            with self.start("write") as vmm:
                before, maps = vmm.outside_state(), Path(f"/proc/{vmm.pid}/maps")
                flat = maps.read_text()
                remap = killer.spawn(*self.remap(("share", "park")[turn % 2], vmm)[1:])
                while turn % 4 >= 2 and remap.poll() is None and maps.read_text() == flat:
                    time.sleep(0.0002)
                time.sleep(chance.uniform(0, 0.01 if turn % 4 >= 2 else 0.04))
                killer.kill(remap, (signal.SIGTERM, signal.SIGINT, *[signal.SIGKILL] * 7)[turn % 9])
                remap.communicate(timeout=harness.TIME_LIMIT)
                cut_short += remap.returncode != 0
                self.assertEqual(vmm.ask("s"), 0)
                harness.wait_for(lambda: vmm.outside_state() == before, "the process to be as it was")
                expected = vmm.halt_and_expect(self.data)
                self.assert_same_bytes(vmm.read(), expected)
                if turn % 8 >= 6:
                    self.layerfs("capture", "--pid", vmm.pid, "child")
                    self.assert_same_bytes(self.exported("child"), expected)
        self.assertGreater(cut_short, 0)

    def test_a_frozen_cgroup_is_named(self):
        cgroup = new_cgroup(self) or harness.skip_optional("cannot make a cgroup")
        with self.start("write") as vmm:
            (cgroup / "cgroup.procs").write_text(str(vmm.pid))
            (cgroup / "cgroup.freeze").write_text("1")
            harness.wait_for(lambda: "frozen 1" in (cgroup / "cgroup.events").read_text(), "the freeze")
            self.command(*self.remap("share", vmm), status=1, message="frozen cgroup")
            (cgroup / "cgroup.freeze").write_text("0")
            self.command(*self.remap("share", vmm))
            self.assertEqual(vmm.ask("s"), 0)

    def test_zombies_do_not_pile_up_under_an_init_that_reaps_none(self):
        vmm = f"{harness.tool('jailed_vmm')} {self.mnt}/tags/delta/memory jail"
        script = f"""
            mkfifo up; sleep 1000 | {vmm} >up & read address <up
            share() {{ {harness.LAYERFS} share --pid $! || exit; }}
            share; sleep 5; share; share
            cat /proc/1/task/1/children"""
        init = "import subprocess, sys; sys.exit(subprocess.call(['sh', '-c', sys.argv[1]]))"
        done = self.command("unshare", "--pid", "--kill-child", "--mount-proc", sys.executable, "-c", init, script)
        self.assertEqual(len(done.stdout.split()), 2, "the shell, and the first guard")

    def test_the_guard_is_killed_while_its_helper_is_there(self):
        """Until that helper is dead, no thread may run: its last mmap() could lose a write."""
        for command, spared in ("share", 1), ("park", 2):
            with self.subTest(command), self.start("write", jail="-") as vmm:
                tasks, held = list(Path(f"/proc/{vmm.pid}/task").iterdir()), []

                def decide(calls):
                    if calls[-1].kind == "write" and any((it / "children").read_text() for it in tasks):
                        held.append(all(int(status_of(it)["SigPnd"], 16) >> (signal.SIGSTOP - 1) & 1
                                        for it in tasks))
                        if len(held) > spared:
                            os.kill(int(status_of(tasks[0])["TracerPid"]), signal.SIGKILL)
                    return PASS
                done = intercepted(self, self.remap(command, vmm)[1:], decide, f"/proc/{vmm.pid}/mem")
                self.assertRegex(done.stderr, "changes the mappings was killed")
                self.assertEqual(held, [True] * (spared + 1))
                expected = vmm.halt_and_expect(self.data)
                self.assert_same_bytes(vmm.read(), expected)
                self.layerfs("capture", "--pid", vmm.pid, "child")
                self.assert_same_bytes(self.exported("child"), expected)


class UnderKvm(harness.Case):
    def setUp(self):
        need_x86()
        harness.need_device("/dev/kvm")
        super().setUp()
        self.import_bytes(prose(16 * MIB), "base")
        self.import_bytes(scattered(prose(16 * MIB), 10, 0), "delta", "--parent", "base")

    @contextlib.contextmanager
    def running(self, tag, *prefix):
        with self.mounted() as mnt:
            vm = self.spawn(*prefix, harness.tool("stock_vm"), mnt / "tags" / tag / "memory", stdin=-1,
                            bufsize=0, env={"ASAN_OPTIONS": "verify_asan_link_order=0"})
            self.private_after(vm, [0])
            yield vm
            harness.stop(vm)

    def private_after(self, vm, pages):
        for page in pages:
            vm.stdin.write(b"%d\n" % page)
            self.assertRegex(vm.stdout.readline(), rb"^\d+$")
        return sum(it["private"] for it in mappings(vm.pid) if "/mnt/" in it["path"])

    def test_share_gives_back_what_cold_reads_made_private_and_keeps_further_ones_shared(self):
        for tag in ("base", "delta"):
            with self.subTest(tag), self.running(tag) as vm:
                self.private_after(vm, range(0, 2048, 19))
                self.layerfs("share", "--pid", vm.pid)
                self.assertEqual(self.private_after(vm, range(2048, 4096, 19)), 0)

    def test_under_run_cold_reads_stay_shared(self):
        with self.running("delta", harness.LAYERFS, "run", "--") as vm:
            self.assertEqual(self.private_after(vm, range(0, 4096, 19)), 0)


class Qemu(harness.Case):
    def setUp(self):
        need_x86()
        harness.need_program("qemu-system-x86_64")
        super().setUp()
        self.image, self.mnt = Image(), self.mount()

    def assert_parks(self, guest, tag):
        before = guest.memory_usage("Anonymous")
        self.snapshot("park", "--qmp", guest.qmp_socket, tag)
        self.assertEqual(guest.status(), "paused")
        self.assertGreater(before, 50 * PAGE)
        self.assertLessEqual(guest.memory_usage("Rss"), before // 10)
        guest.qmp("cont")
        guest.request(7)
        guest.request("sum")
        guest.check()

    def assert_pauses_for_vhost(self, guest):
        guest.qmp("chardev-add", id="vhost", backend={"type": "file", "data": {"out": str(make_vhost(self))}})
        guest.qmp("stop")
        address = guest.memory_address()
        with open(f"/proc/{guest.pid}/mem", "r+b", buffering=0) as ram:
            os.pwrite(ram.fileno(), os.pread(ram.fileno(), MIB, address), address)
        guest.qmp("cont")
        guest.events.clear()
        self.layerfs("share", "--pid", guest.pid, status=1, message="vhost may be writing")
        self.layerfs("share", "--qmp", guest.qmp_socket)
        self.assertEqual(guest.status(), "running")
        self.assertEqual([it["event"] for it in guest.events], ["STOP", "RESUME"])

    def test_a_booted_guest_is_parked_and_so_is_its_shared_clone(self):
        with Guest(self.image, "memory-backend-ram", ["-sandbox", "on"] * (os.geteuid() == 0)) as guest:
            guest._await_ready()
            moment = list(guest.transcript)
            self.assert_parks(guest, "base")
        base = self.mnt / "tags/base"
        with Guest.restore(self.image, base / "memory", base / "state", moment) as guest:
            guest.request(1)
            self.layerfs("share", "--qmp", guest.qmp_socket)
            self.assertEqual(guest.status(), "running")
            self.assertNotIn("STOP", [it["event"] for it in guest.events])
            if os.geteuid() == 0:
                self.assert_pauses_for_vhost(guest)
            for request in range(2, 6):
                guest.request(request)
            self.assert_parks(guest, "parked")

    def test_shared_memory_is_refused_and_the_guest_runs_on(self):
        with Guest(self.image, f"memory-backend-file,mem-path={self.dir / 'ram'},share=on") as guest:
            self.layerfs("park", "--qmp", guest.qmp_socket, "parked", status=1, message="is shared")
            self.assertEqual((guest.status(), os.listdir(self.mnt / "tags")), ("running", []))


class RealFirecracker(harness.Case):
    jailed = False

    def private(self, vm):
        return sum(it["private"] for it in mappings(vm.pid) if "/memory" in it["path"] or "/layers/" in it["path"])

    def assert_parks(self, vm, tag):
        status = Path(f"/proc/{vm.pid}/status")
        before = int(status.read_text().split("RssAnon:")[1].split()[0]) * 1024
        self.snapshot("park", "--firecracker", vm.socket, tag)
        self.assertEqual((vm.state(), self.private(vm)), ("Paused", 0))
        self.assertGreater(before - int(status.read_text().split("RssAnon:")[1].split()[0]) * 1024, 7 * MIB)
        moment = vm.moment()
        vm.set_state("Resumed")
        vm.check()
        return moment

    def test_park_restore_share_and_park_again_past_the_gap(self):
        self.mount(*["-o", "allow_other"] * self.jailed)
        vm = Firecracker(self, True, self.jailed)
        vm.boot(3 * GIB + 8 * MIB)
        for turn in range(3):
            vm.fill(16 * MIB + turn * 8 * MIB, 2048, 3 + turn)
            vm.fill(4 * GIB + turn * MIB, 4, 7 + turn)
            moment = self.assert_parks(vm, "parked")
            harness.stop(vm.process)
            vm = Firecracker(self, True, self.jailed)
            self.layerfs("restore", "parked", "--firecracker", vm.socket)
            self.assertTrue(any("/layers/" in it["path"] for it in mappings(vm.pid)))
            vm.check(moment)
            if turn == 2:
                vm.inflate(4 * GIB, 4)
            self.layerfs("share", "--firecracker", vm.socket)
            vm.check()
            self.assertLess(self.private(vm), 64 * PAGE)
        vm.fill(64 * MIB, 2048, 11)
        self.assert_parks(vm, "ballooned")
        harness.stop(vm.process)

    def load(self, tag):
        vm = Firecracker(self, True, self.jailed, lend=self.dir / "mnt/tags" / tag)
        vm.call("PUT", "/snapshot/load", {
            "snapshot_path": "lent/state", "resume_vm": True,
            "mem_backend": {"backend_type": "File", "backend_path": "lent/memory"}})
        return vm

    def test_cold_reads_stay_shared(self):
        self.mount("-o", "nolearn", *["-o", "allow_other"] * self.jailed)
        vm = Firecracker(self, True, self.jailed)
        vm.boot(64 * MIB)
        vm.fill(16 * MIB, 48 * MIB // PAGE, 3)
        self.snapshot("import", *vm.snapshot("Full"), "base")
        harness.stop(vm.process)
        vm = self.load("base")
        vm.read_scattered(16 * MIB, 300)
        self.assertLess(self.private(vm), 120 * PAGE, "the kernel reads ahead for 100 misses")
        self.layerfs("share", "--firecracker", vm.socket)
        vm.read_scattered(32 * MIB)
        self.assertLess(self.private(vm), 8 * PAGE)
        harness.stop(vm.process)
        vm = Firecracker(self, True, self.jailed)
        self.layerfs("restore", "base", "--firecracker", vm.socket)
        vm.read_scattered(48 * MIB)
        self.assertLess(self.private(vm), 8 * PAGE)
        harness.stop(vm.process)

    def test_a_running_guest_on_a_flat_mapping_is_shared(self):
        self.mount(*["-o", "allow_other"] * self.jailed)
        vm = Firecracker(self, True, self.jailed)
        vm.boot(32 * MIB)
        for tag in ("base", "delta"):
            vm.fill(*((16 * MIB, 2048) if tag == "base" else (24 * MIB, 8)), 3)
            self.snapshot("capture", "--firecracker", vm.socket, tag)
        moment, vm = vm.moment(), self.load("delta")
        vm.check(moment)
        self.layerfs("share", "--firecracker", vm.socket)
        self.assertTrue(any("/pages" in it["path"] for it in mappings(vm.pid)))
        vm.check()
        harness.stop(vm.process)


class JailedFirecracker(RealFirecracker):
    jailed = True


if __name__ == "__main__":
    harness.main()
