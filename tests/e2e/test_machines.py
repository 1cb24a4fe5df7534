"""capture and restore of a whole QEMU machine, disks included.

LAYERFS_LONG=1 forks more often, and adds Debian's generic kernel, which has VMGenID, and a large lazy disk.
$QEMU names another QEMU to test.
"""

import hashlib
import json
import os
import re
import signal
import time
from pathlib import Path

import harness
from harness import BUILD, LAYERFS, MIB, PAGE, SOURCE
from qemu_guest import KERNEL_ARGUMENTS, QEMU, Guest, Image
from qemu_machine import Machine, linux

FORKS, STEPS = (4, 3) if os.environ.get("LAYERFS_LONG") else (2, 2)
# Each file is named after its checksum, and the oldest go.
WRITER = ("(while [ ! -e /stop ]; do head -c 20000 /dev/urandom >new;"
          " mv new w-$(md5sum <new | cut -c-32); ls -t w-* | tail -n +20 | xargs rm -f; sync;"
          " usleep 200000; done; touch /stopped) >/dev/null 2>&1 &")
AGENT = ("(until read -r line && echo $line >/request; do usleep 50000; done; echo '{\"return\": {}}')"
         " <>$(echo /dev/vport*p1) >&0 2>&0 &")
FINISH = "touch /stop; until [ -e /stopped ]; do usleep 20000; done; mount -o remount,ro /mnt"


class MachineCase(harness.Case):
    def setUp(self):
        harness.need_program(QEMU)
        super().setUp()
        self.mnt = self.mount()
        self.machines = []
        self.addCleanup(lambda: [harness.stop(machine.process) for machine in self.machines])

    def start(self, arguments, prefix=()):
        self.machines.append(Machine(self, arguments, prefix))
        return self.machines[-1]

    def restore(self, tag, arguments, *options):
        return self.start(arguments, [LAYERFS, "restore", tag, *options, "--"])

    def capture(self, machine, tag, *options):
        return self.snapshot("capture", "--qmp", machine.qmp_socket, tag, *options)

    def ext4(self, name):
        self.command("/sbin/mkfs.ext4", "-q", self.sparse_file(name, 32 * MIB))
        return self.dir / name


class LinuxWithExt4(MachineCase):
    def check_disk(self, path, history):
        self.command("/sbin/e2fsck", "-fn", path)
        files = self.dir / f"files-{len(list(self.dir.glob('files-*')))}"
        files.mkdir()
        self.command("/sbin/debugfs", "-R", f"rdump / {files}", path)
        self.assertEqual((files / "history").read_text().split(), history)
        written = list(files.glob("w-*"))
        self.assertTrue(written)
        for file in written:
            self.assertEqual(file.name, "w-" + hashlib.md5(file.read_bytes()).hexdigest())

    def finish(self, machine, mnt, clone, history):
        self.assertEqual(machine.ask("cat history /history").split(), history * 2)
        self.assertEqual(machine.ask(FINISH), "")
        machine.end()
        self.check_disk(mnt / "clones" / clone / "disks/virtio0", history)

    def test_fork_checkpoint_roll_back_and_move(self):
        self.command("qemu-img", "create", "-f", "qcow2", "-b", self.ext4("root.raw").name, "-F", "raw",
                     "root.qcow2")
        arguments = ["-m", "128", "-M", "q35", "-drive", "file=root.qcow2,if=virtio",
                     "-chardev", "socket,id=agent,path=agent,server=on,wait=off", "-device", "virtio-serial",
                     "-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0",
                     "-device", "virtio-balloon", *linux(Image("disk", mebibytes=128))]
        first = self.start(arguments, [LAYERFS, "run", "--"]).booted()
        first.ask(f"echo boot | tee history >/history; {WRITER}")
        self.capture(first, "base")
        first.end()
        originals = [(self.dir / name).read_bytes() for name in ("root.raw", "root.qcow2")]

        forks = [self.restore("base", arguments, "--clone", f"fork-{n}") for n in range(FORKS)]
        histories = [["boot"] for _ in forks]
        generations = {fork.once("running").qmp("query-vm-generation-id")["guid"] for fork in forks}
        self.assertEqual(len(generations), FORKS)
        for step in range(STEPS):
            for n, fork in enumerate(forks):
                histories[n].append(f"{n}.{step}")
                fork.ask(f"echo {n}.{step} | tee -a history >>/history")
                self.capture(fork, f"fork-{n}-{step}")
        for n, fork in enumerate(forks):
            self.finish(fork, self.mnt, f"fork-{n}", histories[n])
            self.assertNotIn("layerfs", fork.log.read_text())

        self.layerfs("restore", "fork-0-0", "--clone", "fork-0", "--", QEMU, *arguments, status=1,
                     message="needs a new clone")
        back = self.restore("fork-0-0", arguments, "--clone", "back").once("running")
        self.check_balloon(back)
        self.check_clock(back, arguments)
        self.finish(back, self.mnt, "back", histories[0][:2])

        last = f"fork-1-{STEPS - 1}"
        self.layerfs("push", last, self.dir / "remote")
        self.layerfs("--store", "other", "pull", "--lazy", self.dir / "remote", last)
        other = self.mount("--store", "other", at="other-mnt")
        moved = self.restore(last, arguments, "--store", "other", "--clone", "moved")
        self.capture(moved.once("running"), "moved", "--store", "other")
        self.finish(moved, other, "moved", histories[1])
        self.assertEqual([(self.dir / name).read_bytes() for name in ("root.raw", "root.qcow2")], originals)

    def check_clock(self, machine, arguments):
        machine.ask(AGENT)
        harness.wait_for(lambda: any(port["label"] == "agent" and port["frontend-open"]
                                     for port in machine.qmp("query-chardev")), "the agent")
        self.capture(machine, "agent")
        started = time.time_ns()
        told = self.restore("agent", arguments).once("running")
        harness.wait_for(lambda: told.ask("cat /request 2>/dev/null"), "the agent's request")
        request = json.loads(told.ask("cat /request")[1:])
        self.assertEqual(request["execute"], "guest-set-time")
        self.assertTrue(started < request["arguments"]["time"] < time.time_ns())
        told.end()

    def check_balloon(self, machine):
        def private_bytes():
            return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{machine.pid}/status").read_text())[1]) << 10

        machine.ask("dd if=/dev/zero of=/dev/big bs=1M count=24; rm /dev/big")
        before = private_bytes()
        machine.qmp("balloon", value=80 * MIB)
        harness.wait_for(lambda: private_bytes() < before - 8 * MIB, "the balloon to free RAM")
        machine.qmp("balloon", value=128 * MIB)
        self.assertNotRegex(machine.log.read_text(), "(?i)discard")

    def test_clones_draw_different_random_values(self):
        harness.need_variable("LAYERFS_LONG")
        guest = BUILD / "generic-guest"
        self.command(SOURCE / "examples/guest/build.sh", guest, "disk", timeout=600,
                     env={"KERNEL": "linux-image-amd64"})
        arguments = ["-m", "256", "-drive", f"file={self.ext4('root.raw')},format=raw,if=virtio",
                     "-cpu", "qemu64", "-kernel", guest / "vmlinuz", "-initrd", guest / "disk.cpio",
                     "-append", KERNEL_ARGUMENTS]
        first = self.start(arguments, [LAYERFS, "run", "--"]).booted()
        first.ask("head -c 1 /dev/random >/dev/null")
        self.capture(first, "base")
        first.end()
        clones = [self.restore("base", arguments).once("running") for _ in range(4)]
        for clone in clones:
            harness.wait_for(lambda: clone.ask("dmesg | grep -c 'virtual machine fork'") == "1", "a reseed")
        self.assertEqual(len({clone.ask("head -c 16 /dev/urandom | md5sum") for clone in clones}), 4)


class LinuxOnNuma(MachineCase):
    def video_ram(self, machine):
        machine.qmp("pmemsave", val=0xFD000000, size=MIB, filename="vram")
        return (self.dir / "vram").read_bytes()

    def test_two_nodes_and_a_display_through_two_generations(self):
        image = Image()
        arguments = ["-m", "160", *linux(image), "-object", "memory-backend-ram,id=spare,size=96M",
                     "-object", '{"qom-type": "memory-backend-memfd", "id": "b", "size": 67108864}',
                     "-object", "memory-backend-ram,id=a,size=96M,prealloc=on",
                     "-numa", "node,memdev=a,cpus=0", "-numa", "node,memdev=b"]
        machine, answers = self.start(arguments).booted(), []
        for tag in "base", "child":
            answers.append(machine.ask(7))
            machine.qmp("stop")
            shown = self.video_ram(machine)
            self.assertIn(b"S", shown)
            self.capture(machine, tag)
            machine.end()
            machine = self.restore(tag, arguments, "--paused").once("paused")
            self.assert_same_bytes(self.video_ram(machine), shown)
            machine.qmp("cont")
        self.assertEqual([*answers, machine.ask("sum")], image.answers([7, 7, "sum"]))
        self.assertEqual(machine.log.read_text().count("cannot be told that it is a clone"), 1)


class ReportedPages(MachineCase):
    def test_discarded_ram_reads_as_zeros(self):
        self.import_bytes(b"x" * 4 * PAGE, "base")
        program = f"""
import ctypes, mmap
libc = ctypes.CDLL(None)
room = mmap.mmap(-1, {4 * PAGE})
at = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(room)))
libc.mmap(at, {4 * PAGE}, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10, -1, ctypes.c_long(0))
room.madvise(mmap.MADV_DONTNEED, {PAGE}, {2 * PAGE})
print(room[::{PAGE}].hex())"""
        shown = self.layerfs("run", "--", "/usr/bin/python3", "-c", program,
                             env={"LAYERFS_RAM": f"{4 * PAGE},{self.mnt}/tags/base/memory"})
        self.assertEqual(shown.stdout, "78000078\n")


class WithoutRecord(MachineCase):
    """The state of an earlier release, or one that the user made, tells nothing of its machine."""

    def test_a_saved_state_and_a_migration(self):
        image = Image()
        with Guest.boot(image, self.dir / "ram") as guest:
            guest.save_state(self.dir / "saved")
            guest.qmp("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])
            guest.migrate("migrate", uri=f"exec:cat >{self.dir}/part && mv {self.dir}/part {self.dir}/migrated")
            harness.wait_for((self.dir / "migrated").exists, "the migration stream")
        arguments = ["-nodefaults", "-M", "microvm,memory-backend=ram,suppress-vmdesc=on", *linux(image),
                     "-m", "128", "-object", "memory-backend-file,id=ram,size=128M,mem-path=ram,share=on"]
        for state in "saved", "migrated":
            self.snapshot("import", "ram", "base", "--add", f"state={state}")
            machine = self.restore("base", arguments).once("running")
            self.assertEqual([machine.ask(1), machine.ask("sum")], image.answers([1, "sum"]))


class Arguments(MachineCase):
    """Machines that never boot. Their disks are written through the monitor."""

    def setUp(self):
        super().setUp()
        self.data = harness.noise(MIB)
        for name in "a.raw", "b,b.raw":
            self.file(name, self.data)
        self.command("qemu-img", "create", "-f", "qcow2", "-b", "a.raw", "-F", "raw", "a.qcow2")

    def captured(self, arguments, tag="base", *options):
        machine = self.start(["-m", "16", "-S", *arguments]).once("prelaunch")
        self.capture(machine, tag, *options)
        machine.end()

    def refused(self, arguments, message):
        machine = self.restore("base", ["-m", "16", *arguments], "--clone", "refused", "--json")
        self.assertEqual(machine.process.wait(), 1)
        self.assertEqual(json.load(machine.process.stdout)["error"].keys(), {"code", "message"})
        self.assertRegex(machine.log.read_text(), message)
        harness.wait_for(lambda: "refused" not in os.listdir(self.mnt / "clones"), "the clone to go")

    def write(self, machine, disk, page=1):
        drives = [(drive["inserted"]["node-name"], drive) for drive in machine.qmp("query-block")
                  if "inserted" in drive]
        node, = (node for node, drive in drives if disk == (drive["device"] or node))
        drive = dict(drives)[node]  # the last, which is a device's
        machine.qmp("cont")  # until which QEMU 10 keeps its disks inactive
        target = drive["device"] or f"-d {drive['qdev']}"
        machine.qmp("human-monitor-command", **{"command-line": f'qemu-io {target} "write -P 7 {page * PAGE} 4k"'})

    def test_each_spelling_of_a_drive(self):
        virtio = "-device", "virtio-blk,drive=d"
        file = {"driver": "file", "filename": "a.qcow2"}
        written = harness.patched(self.data, {PAGE: b"\7" * PAGE})
        for disks, arguments in (
            (["ide0-hd0", "ide1-hd1"], ["a.qcow2", "-hdd", "b,b.raw"]),
            (["ide1-hd0", "ide2-hd0"], ["-M", "q35", "-drive", "file=a.raw,format=raw,media=cdrom",
                                        "-drive", "file=a.qcow2", "--drive", "file=b,,b.raw,format=raw"]),
            (["virtio1"], ["-drive", "file=a.raw,format=raw,if=virtio,readonly=on",
                           "-drive", "file=a.qcow2,if=virtio,cache=none,cache-size=4M"]),
            (["d"], ["-snapshot", "-drive", "file=a.qcow2,if=none,id=d", *virtio]),
            (["d"], ["-drive", "file=a.qcow2,if=none,id=d,node-name=n", "-device", "virtio-blk,drive=n"]),
            (["d"], ["-M", "microvm", "-drive", "file.filename=a.raw,driver=raw,id=d",
                     "-device", "virtio-blk-device,drive=d"]),
            (["d"], ["-blockdev", "file,node-name=f,filename=a.qcow2", "-blockdev",
                     "qcow2,node-name=d,file=f", *virtio]),
            (["d"], ["-blockdev", json.dumps({"driver": "qcow2", "node-name": "d", "file": file,
                                              "read-only": False, "cache": {"direct": True}}), *virtio]),
        ):
            with self.subTest(arguments):
                self.captured(arguments)
                before = [(self.dir / name).read_bytes() for name in ("a.raw", "a.qcow2", "b,b.raw")]
                machine = self.restore("base", ["-m", "8", *arguments], "--paused").once("paused")
                for disk in disks:
                    self.write(machine, disk)
                self.capture(machine, "child")
                machine.end()
                self.assertEqual(sorted(os.listdir(self.mnt / "tags/child/disks")), disks)
                for disk in disks:
                    self.assert_same_bytes(self.exported("base", f"disks/{disk}"), self.data)
                    self.assert_same_bytes(self.exported("child", f"disks/{disk}"), written)
                self.assertEqual([(self.dir / name).read_bytes() for name in ("a.raw", "a.qcow2", "b,b.raw")], before)
        harness.wait_for(lambda: not os.listdir(self.dir / "store/clones"), "the clones to end")

    def test_a_lazy_disk_is_captured_over_a_parent_that_lacks_it(self):
        harness.need_variable("LAYERFS_LONG")
        with open(self.dir / "large.raw", "wb") as disk:
            # So many that their hashes do not come with the pull.
            disk.writelines(page.to_bytes(PAGE, "little") for page in range(1, 140_000))
        arguments = ["-m", "16", "-drive", "file=large.raw,format=raw"]
        self.captured(arguments)
        self.layerfs("push", "base", self.dir / "remote")
        self.env["LAYERFS_STORE"] = str(self.dir / "lazy")
        self.layerfs("pull", "--lazy", self.dir / "remote", "base")
        mnt = self.mount("-o", "nolearn,noprefetch", at="lazy-mnt")
        machine = self.restore("base", arguments, "--paused").once("paused")
        self.write(machine, "ide0-hd0", 70_000)
        self.capture(machine, "memory", "--no-disks")
        self.capture(machine, "whole")
        self.assertEqual(sorted(file["name"] for file in self.json("show", "memory")["files"]), ["memory", "state"])
        with open(mnt / "tags/whole/disks/ide0-hd0", "rb") as disk:
            self.assertEqual(os.pread(disk.fileno(), 2 * PAGE, 69_999 * PAGE),
                             (70_000).to_bytes(PAGE, "little") + b"\7" * PAGE)

    def test_a_copy_of_the_store_does_not_pass_its_clone_off_as_the_guests(self):
        self.import_bytes(b"x", "disk", "--add", "disks/root=a.raw")
        self.layerfs("clone", "disk", "one")
        self.command("cp", "-a", self.store, "copy")
        machine = self.start(["-m", "16", "-S", "-hda", self.mnt / "clones/one/disks/root"]).once("prelaunch")
        self.write(machine, "ide0-hd0", 200)
        self.env["LAYERFS_STORE"] = str(self.dir / "copy")
        self.capture(machine, "vm")
        self.assertEqual(self.exported("vm", "disks/ide0-hd0")[200 * PAGE], 7)

    def test_a_qemu_that_becomes_another_user_keeps_its_disk(self):
        harness.need_root()
        is_new = "user=" in self.command(QEMU, "-help").stdout.partition("-run-with")[2]
        arguments = ["-m", "16", "-hda", "a.qcow2",
                     *(["-run-with", "user=nobody"] if is_new else ["-runas", "nobody"])]
        self.captured(arguments)
        machine = self.restore("base", arguments, "--paused").once("paused")
        self.write(machine, "ide0-hd0")
        self.capture(machine, "child")
        self.assertEqual(self.exported("child", "disks/ide0-hd0")[PAGE], 7)

    def test_what_does_not_fit_is_named(self):
        disk, device = ["-drive", "file=a.qcow2,if=virtio"], ["-device", "virtio-rng"]
        self.captured([*disk, *device, "-cpu", "qemu64,+popcnt"])
        cpu = ["-cpu", "qemu64,+popcnt"]
        for arguments, message in (
            ([*disk, *cpu], "has a device virtio-rng"),
            ([*device, *cpu], "has the disk 'virtio0'"),
            ([*disk, *device, "-cpu", "max"], "CPU is qemu64, and this one is max"),
            ([*disk, *device], r"lacks features .*CPUID 1.0.ECX, bits 0x800000\)"),
            ([*disk, *device, *cpu, "-smp", "2"], "number of CPUs is 1"),
            ([*disk, *device, *cpu, "-nic", "none"], "(?s)Unknown savevm section"),
            ([*disk, *device, *cpu, "-incoming", "defer"], "-incoming does not go"),
            ([*disk, *device, *cpu, "-blockdev", "file,node-name=x,filename=b,,b.raw",
              "-device", "virtio-blk,drive=x"], "drive 'x' is not on a disk of the snapshot"),
            ([*disk, "-no-such-option"], r"\A[^\n]*invalid option\n\Z"),
        ):
            with self.subTest(arguments):
                self.refused(arguments, message)

    def test_a_qemu_that_lacks_the_library_does_not_run_on_zeros(self):
        self.captured([])
        machine = self.start(["-m", "16"], [LAYERFS, "restore", "base", "--", "env", "-u", "LD_PRELOAD"])
        self.assertEqual(machine.process.wait(), 1)
        self.assertIn("did not get the snapshot's memory", machine.log.read_text())

    def test_run_adds_a_generation_id_only_to_a_boot_that_can_have_one(self):
        qemu = self.dir / "qemu-system-x86_64"
        qemu.symlink_to("/bin/echo")
        for before, arguments, added in (
                ([qemu], "-m 1G", True), (["env", qemu], "-M q35 -accel kvm", True),
                ([qemu], "-M microvm", False), ([qemu], "-M pc-i440fx-2.4", False),
                ([qemu], "-incoming defer", False), ([qemu], "-device vmgenid,guid=auto", False),
                (["echo"], "--platform kvm run", False), (["echo"], str(qemu), False)):
            self.assertEqual(self.layerfs("run", "--", *before, *arguments.split()).stdout,
                             arguments + " -device driver=vmgenid" * added + "\n")

    def test_the_machine_and_its_ram_are_the_snapshots(self):
        self.captured(["-M", "pc-q35-7.1", "-device", "vmgenid"])
        for memory in (["-m", "size=8M", "-mem-path", self.dir, "-mem-prealloc"],
                       ["-machine", "memory-backend=r", "-object", json.dumps(
                           {"qom-type": "memory-backend-ram", "id": "r", "size": MIB, "policy": "bind",
                            "host-nodes": [0]})],
                       ["-machine", "memory-backend=r",
                        "-object", "memory-backend-file,id=r,size=1M,mem-path=a.raw,share=on"]):
            machine = self.restore("base", ["-M", "q35", *memory]).once("running")
            self.assertEqual(machine.qmp("qom-get", path="/machine", property="type"), "pc-q35-7.1-machine")
            self.assertEqual(machine.qmp("query-memory-size-summary")["base-memory"], 16 * MIB)
            self.assertNotIn("layerfs", machine.log.read_text())
        self.assert_same_bytes((self.dir / "a.raw").read_bytes(), self.data)

    def test_a_disk_that_cannot_be_captured_and_the_way_out(self):
        self.command("qemu-img", "create", "-f", "qed", "c.qed", "1M")
        arguments = ["-m", "16", "-S", "-drive", "file=c.qed,if=virtio"]
        machine = self.start(arguments).once("prelaunch")
        for command in "capture", "park":
            self.layerfs(command, "--qmp", machine.qmp_socket, "base", status=1,
                         message="disk 'virtio0' .--no-disks.* neither raw nor qcow2")
        self.assertEqual(os.listdir(self.mnt / "tags"), [])
        self.capture(machine, "base", "--no-disks")
        machine.end()
        before = (self.dir / "c.qed").read_bytes()
        machine = self.restore("base", arguments).once("paused")
        self.write(machine, "virtio0")
        machine.end()
        self.assertIn("has no disk 'virtio0'", machine.log.read_text())
        self.assert_same_bytes((self.dir / "c.qed").read_bytes(), before)

    def test_park_takes_the_disks_and_a_clone_in_use_is_refused(self):
        harness.need_root()
        arguments = ["-m", "16", "-hda", "a.qcow2"]
        self.captured(arguments)
        machine = self.restore("base", arguments, "--clone", "vm", "--paused").once("paused")
        self.layerfs("restore", "base", "--clone", "vm", "--", QEMU, *arguments, status=1, message="in use")
        self.write(machine, "ide0-hd0")
        self.snapshot("park", "--qmp", machine.qmp_socket, "parked")
        machine.end()
        self.assertEqual(self.exported("parked", "disks/ide0-hd0")[PAGE], 7)
        self.restore("parked", arguments, "--clone", "vm").once("running")

    def test_a_daemon_is_running_when_the_command_ends(self):
        def daemon(*prefix, status=0, more=()):
            machine = self.start(["-m", "16", "-hda", "vms/link", "-daemonize", "-pidfile", "pid", *more],
                                 prefix)
            self.assertEqual(machine.process.wait(), status, machine.log.read_text())
            return machine

        def end():
            if (self.dir / "pid").exists():
                os.kill(int((self.dir / "pid").read_text()), signal.SIGTERM)
                harness.wait_for(lambda: not (self.dir / "pid").exists(), "QEMU to end")

        # A daemon has left the directory that these names start from.
        (self.dir / "vms").mkdir()
        self.command("qemu-img", "create", "-f", "qcow2", "-b", "../a.raw", "-F", "raw", "vms/top")
        (self.dir / "vms/link").symlink_to("top")
        self.addCleanup(end)
        self.capture(daemon(), "base")
        self.assert_same_bytes(self.exported("base", "disks/ide0-hd0"), self.data)
        end()
        restore = LAYERFS, "restore", "base", "--"
        self.assertEqual(daemon(*restore).qmp("query-status")["status"], "running")
        end()
        self.assertIn("number of CPUs", daemon(*restore, status=1, more=["-smp", "2"]).log.read_text())


if __name__ == "__main__":
    harness.main()
