"""Stock QEMU resumes a real Linux guest from the mount, and capture --qmp snapshots it.

LAYERFS_LONG=1 adds a guest with 200,000 scattered runs. $QEMU names another QEMU to test.
"""

import contextlib
import os
import signal
import socket
import tempfile
from pathlib import Path

import harness
from harness import LAYERFS, MIB, PAGE
from jailed import Killer
from mapping import map_lines
from qemu_guest import QEMU, Guest, Image

COMPOSED = (LAYERFS, "run", "--")
GENERATIONS = 3 if harness.SANITIZED else 10
IGNORE_SHARED = [{"capability": "x-ignore-shared", "state": True}]


def is_heap_page(page):
    """The workload fills its pages with random 16-bit numbers, each in a word of its own."""
    words = memoryview(page).cast("Q")
    return max(words) < 1 << 16 and len({word >> 8 for word in words}) > 200


class QemuCase(harness.Case):
    def setUp(self):
        harness.need_program(QEMU)
        super().setUp()
        self.image = Image()
        self.transcripts = {}
        self.mnt = self.mount()
        self.guests = contextlib.ExitStack()
        self.addCleanup(self.guests.close)

    def restore(self, tag, **options):
        snapshot = (self.mnt / "tags" / tag).resolve()
        return self.guests.enter_context(Guest.restore(
            self.image, snapshot / "memory", snapshot / "state", self.transcripts[tag], **options))

    def capture(self, guest, tag, **options):
        self.transcripts[tag] = list(guest.transcript)
        return self.snapshot("capture", "--qmp", guest.qmp_socket, tag, **options)

    def import_guest(self, guest, tag, *arguments):
        """Without capture: from a plain dump of the guest."""
        self.transcripts[tag] = list(guest.transcript)
        guest.save_state(self.dir / "state")
        guest.dump_memory(self.dir / "dump")
        return self.snapshot("import", "dump", tag, "--add", "state=state", *arguments)

    def assert_goes_on(self, guest, request):
        guest.request(request)
        guest.request("sum")
        guest.check()


class Generations(QemuCase):
    def run_generations(self, machine):
        self.image = Image(machine=machine)
        with Guest.boot(self.image, self.dir / "ram") as guest:
            guest.request(0)
            self.capture(guest, "0")
            self.assert_goes_on(guest, 0)
        for generation in range(1, GENERATIONS + 1):
            with self.restore(str(generation - 1), prefix=COMPOSED * (generation % 2)) as guest:
                self.assert_goes_on(guest, generation)
                self.capture(guest, str(generation))
                self.assert_goes_on(guest, 1000)
        self.assertEqual(len(os.listdir(self.mnt / f"tags/{GENERATIONS}/LAYERS/memory")),
                         GENERATIONS + 1)
        guest = self.restore(str(GENERATIONS))
        self.assert_goes_on(guest, 2000)
        # q35 needs the firmware for this, which each generation has handed on.
        guest.reboot()
        self.assert_goes_on(guest, 3000)

    def test_microvm(self):
        self.run_generations("microvm")

    def test_q35(self):
        self.run_generations("q35")

    def test_scattered_runs(self):
        harness.need_variable("LAYERFS_LONG")
        self.image = Image(mebibytes=2048)
        with Guest.boot(self.image, self.dir / "ram") as guest:
            guest.save_state(self.dir / "state")
        self.command("cp", "--sparse=always", "ram", "striped")
        with open(self.dir / "striped", "r+b") as striped:
            for page in range(0, 400_000, 2):
                os.pwrite(striped.fileno(), b"stripe %d" % page, page * PAGE)
        self.snapshot("import", "striped", "striped")
        self.snapshot("import", "ram", "scattered", "--parent", "striped", "--add", "state=state")
        self.assertGreater(len(map_lines(self.mnt, "scattered")), 200_000)
        self.transcripts["scattered"] = []
        guest = self.restore("scattered", prefix=COMPOSED, run=False)
        guest.dump_memory(self.dir / "dump")
        self.assertEqual(*self.layerfs("id", "ram", "dump").stdout.split()[::2])
        guest.qmp("cont")
        self.assert_goes_on(guest, 1)
        self.capture(guest, "child")
        self.assert_goes_on(self.restore("child"), 2)


class FromTemplate(QemuCase):
    """Each test starts with "base": one boot's files, imported."""

    @classmethod
    def setUpClass(cls):
        harness.need_program(QEMU)
        folder = tempfile.TemporaryDirectory(prefix="layerfs-test-")
        cls.addClassCleanup(folder.cleanup)
        cls.memory, cls.state = Path(folder.name, "ram"), Path(folder.name, "state")
        with Guest.boot(Image(), cls.memory) as guest:
            guest.save_state(cls.state)
            cls.migrated = Path(folder.name, "migrated")
            guest.qmp("migrate-set-capabilities", capabilities=IGNORE_SHARED)
            guest.migrate("migrate", uri=f"exec:cat >{cls.migrated}")
        # QEMU does not wait for cat. Both streams end alike.
        tail = cls.state.read_bytes()[-6:]
        harness.wait_for(lambda: cls.migrated.read_bytes().endswith(tail), "the migration stream")

    def setUp(self):
        super().setUp()
        self.snapshot("import", self.memory, "base", "--add", f"state={self.state}")
        self.transcripts["base"] = []

    def test_a_base_and_its_imported_child_both_resume(self):
        guest = self.restore("base")
        self.assert_goes_on(guest, 1)
        self.import_guest(guest, "child", "--parent", "base")
        self.assertEqual(len(os.listdir(self.mnt / "tags/child/LAYERS/memory")), 2)
        self.assert_goes_on(self.restore("child"), 2)
        self.assert_goes_on(self.restore("base"), 3)

    def test_a_template_from_a_migration_resumes_and_is_captured(self):
        self.snapshot("import", self.memory, "base", "--add", f"state={self.migrated}")
        guest = self.restore("base", capabilities=IGNORE_SHARED)
        self.assert_goes_on(guest, 1)
        self.capture(guest, "child")
        self.assert_goes_on(self.restore("child"), 2)

    def test_the_checksums_notice_one_wrong_byte(self):
        memory = self.memory.read_bytes()
        offset = next(offset for offset in range(len(memory) // 4, len(memory), PAGE)
                      if is_heap_page(memory[offset:offset + PAGE]))
        self.import_bytes(harness.patched(memory, {offset + 2: b"\1"}), "base", "--add",
                          f"state={self.state}")
        with self.assertRaisesRegex(AssertionError, "the guest answered"):
            self.assert_goes_on(self.restore("base"), 1)

    def test_eight_clones_hold_one_copy_and_a_reopen_finds_it_cached(self):
        clones = [self.restore("base") for _ in range(8)]
        for clone in clones:
            self.assert_goes_on(clone, 1)
        shared = sum(clone.memory_usage("Pss") - clone.memory_usage("Anonymous") for clone in clones)
        each = max(clone.memory_usage("Rss") - clone.memory_usage("Anonymous") for clone in clones)
        self.assertGreater(each, 8 * MIB)
        self.assertLess(shared, 1.25 * each)

        for clone in clones:
            clone.qmp("stop")
        memory = self.mnt / "tags/base/memory"
        memory.read_bytes()
        reads = harness.mount_status(self.mnt)["reads"]
        self.assert_same_bytes(memory.read_bytes(), self.memory.read_bytes())
        # A host may reclaim a few pages at any moment. All of them would take 512 reads or more.
        self.assertLess(harness.mount_status(self.mnt)["reads"] - reads, 100)

    def pss_of(self, tags, prefix):
        with contextlib.ExitStack() as stack:
            guests = [stack.enter_context(self.restore(tag, prefix=prefix)) for tag in tags]
            for guest in guests:
                self.assert_goes_on(guest, 1)
            return sum(guest.memory_usage("Pss") for guest in guests)

    def test_composed_siblings_share_as_clones_do(self):
        siblings = [f"sibling-{n}" for n in range(4)]
        for n, tag in enumerate(siblings):
            with self.restore("base") as guest:
                guest.request(n)
                self.capture(guest, tag)
        clones = self.pss_of(siblings[:1] * 4, ())
        self.assertLess(self.pss_of(siblings, COMPOSED), 1.1 * clones)
        self.assertGreater(self.pss_of(siblings, ()), 1.5 * clones)

    def test_a_paused_guest_stays_so_and_gives_the_id_of_an_import(self):
        for prefix in (), COMPOSED:
            guest = self.restore("base", prefix=prefix)
            guest.request(1)
            guest.qmp("stop")
            captured = self.capture(guest, "captured")
            self.assertEqual(guest.status(), "paused")
            guest.dump_memory(self.dir / "dump")
            self.assertEqual(captured, self.snapshot("import", "dump", "imported", "--parent", "base",
                                                     "--add", "state=mnt/tags/captured/state"))

    def test_a_first_snapshot_of_any_ram_gives_the_id_of_an_import(self):
        self.command("cp", "--sparse=always", self.memory, "ram")
        file = f"memory-backend-file,mem-path={self.dir}/ram"
        for backend in (f"{file},share=on", f"{file},share=off", "memory-backend-ram",
                        "memory-backend-memfd"):
            with self.subTest(backend), Guest(self.image, backend, ["-S"]) as guest:
                with open(f"/proc/{guest.pid}/mem", "r+b", buffering=0) as ram:
                    os.pwrite(ram.fileno(), backend.encode(), guest.memory_address() + 70 * MIB - 9)
                captured = self.capture(guest, "captured")
                guest.dump_memory(self.dir / "dump")
                self.assertEqual(captured, self.snapshot("import", "dump", "imported", "--add",
                                                         "state=mnt/tags/captured/state"))

    def test_a_failure_leaves_the_guest_running_and_no_tag(self):
        guest = self.restore("base")
        self.layerfs("capture", "--qmp", guest.qmp_socket, "child", "--add", f"folder={self.dir}",
                     status=1)
        self.layerfs("capture", "--qmp", guest.qmp_socket, "child", "--add", f"state={self.state}",
                     status=1, message="makes 'state' itself")
        self.assertEqual(guest.status(), "running")
        self.assertEqual(os.listdir(self.mnt / "tags"), ["base"])
        self.assertEqual(guest.qmp("query-fdsets"), [])

    def start_and_freeze_capture(self, guest, killer):
        """Returns a capture that was caught while it had the guest stopped."""
        for _ in range(50):
            guest.status()
            guest.events.clear()
            capture = killer.spawn("capture", "--qmp", guest.qmp_socket, "child")
            guest.await_event("STOP")
            os.kill(capture.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, capture.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if guest.status() == "paused" and guest.status() == "paused":
                return capture
            os.kill(capture.pid, signal.SIGCONT)
            self.assertEqual(capture.wait(), 0)
            self.layerfs("rm", "child")
        self.fail("never caught the capture in its pause")

    def busy_guest(self):
        """One with so many private pages that its pause is long enough to be caught."""
        guest = self.restore("base", run=False)
        with open(f"/proc/{guest.pid}/mem", "r+b", buffering=0) as ram:
            address = guest.memory_address()
            os.pwrite(ram.fileno(), os.pread(ram.fileno(), self.image.size, address), address)
        guest.qmp("cont")
        return guest

    def test_a_signal_during_the_pause_leaves_the_guest_running(self):
        guest, killer = self.busy_guest(), Killer(self)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGKILL:
            capture = self.start_and_freeze_capture(guest, killer)
            killer.kill(capture, number)
            os.kill(capture.pid, signal.SIGCONT)
            capture.communicate()
            self.assertNotEqual(capture.returncode, 0)
            self.assertEqual(guest.status(), "running")
            self.assertEqual(os.listdir(self.mnt / "tags"), ["base"])
        self.assert_goes_on(guest, 1)

    def test_a_guest_that_is_resumed_meanwhile_is_not_stored(self):
        guest = self.busy_guest()
        # Frozen in the instant between its last look and its own cont, a capture rightly succeeds.
        for _ in range(3):
            capture = self.start_and_freeze_capture(guest, Killer(self))
            guest.qmp("cont")
            os.kill(capture.pid, signal.SIGCONT)
            if capture.wait() != 0:
                break
            self.layerfs("rm", "child")
        self.assertIn(b"another client resumed the guest", capture.stderr.read())
        self.assertEqual(os.listdir(self.mnt / "tags"), ["base"])


class Machines(QemuCase):
    """What can be told of a machine without booting it."""

    def machine(self, *arguments):
        self.image.machine = "q35"
        return self.guests.enter_context(Guest(self.image, "memory-backend-ram", ["-S", *arguments]))

    def refused(self, path, message):
        self.layerfs("capture", "--qmp", path, "tag", status=1, message=message)
        self.assertEqual(os.listdir(self.mnt / "tags"), [])

    def test_a_backend_that_the_guest_does_not_have_is_ignored(self):
        self.capture(self.machine("-object", "memory-backend-ram,id=unused,size=2M"), "tag")
        self.assertEqual((self.mnt / "tags/tag/memory").stat().st_size, self.image.size)

    def test_what_cannot_be_saved_is_refused(self):
        more = "-object", "memory-backend-memfd,id=more,size=2M"
        for arguments, message in (
            (["-vga", "std", "-device", "secondary-vga"], "RAM block '.*vga.vram'.* one plain display"),
            ([*more, "-device", "ivshmem-plain,memdev=more"], "RAM block '.*more'.* NUMA nodes"),
            ([*more, "-m", "slots=1,maxmem=1G", "-device", "pc-dimm,memdev=more"], "block 'more'"),
            (["-drive", "driver=null-co,if=none,id=disk", "-device", "nvme,drive=disk,serial=1"],
             "cannot save this guest: non-migratable device.*nvme"),
            (["-drive", f"file=fat:rw:{self.file('shared/file', b'').parent},format=raw,if=virtio"],
             "cannot save this guest: .*vvfat"),
            (["-machine", "isapc"], "RAM block 'pc.rom'.* q35"),
            (["-incoming", "defer"], "status is 'inmigrate'"),
        ):
            with self.subTest(arguments):
                self.refused(self.machine(*arguments).qmp_socket, message)

    def test_a_pretty_monitor_at_a_long_path(self):
        self.machine("-qmp-pretty", f"unix:{self.dir}/pretty,server=on,wait=off")
        path = self.dir / ("long" * 40)
        (self.dir / "pretty").rename(path)
        self.snapshot("capture", "--qmp", path, "tag")

    def test_the_wrong_socket(self):
        guest = self.machine("-monitor", f"unix:{self.dir}/human,server=on,wait=off")
        self.refused("human", "does not speak QMP")
        self.refused("missing", "cannot connect .* missing: No such file")
        self.spawn("socat", "UNIX-LISTEN:proxy,fork", f"UNIX-CONNECT:{guest.qmp_socket}")
        harness.wait_for((self.dir / "proxy").exists, "the proxy")
        self.refused("proxy", "QEMU's own, not a proxy's")

    def test_a_monitor_in_use(self):
        guest = self.machine()
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(guest.qmp_socket)
            client.recv(1)
            self.refused(guest.qmp_socket, "one client at a time")


if __name__ == "__main__":
    harness.main()
