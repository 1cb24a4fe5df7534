"""What holds bytes that an encrypted remote hides never goes in the clear by a forgotten flag."""

import fcntl
import os
import struct
from pathlib import Path

import front
import harness
from harness import MIB, PAGE
from interception import KILL, KILLED, PASS, intercepted
from qemu_guest import QEMU
from qemu_machine import Machine
from reference_reader import xxh3
from remote_case import BASE, CHILD, RemoteCase
from stand_in import StandIn as Process

TOKEN = b"sk-live-4f9c2e71-known-secret"
GUEST = harness.patched(BASE, {9 * PAGE: TOKEN * 300})
KEY = ("--secret", "secret")


class Marks(RemoteCase):
    def setUp(self):
        super().setUp()
        self.layerfs("keygen", "secret")

    def assert_confidential(self, *tags):
        for tag in tags:
            self.layerfs("push", tag, "./clear", status=1, message=f"'{tag}' is confidential")
        self.assertFalse((self.dir / "clear").exists())

    def assert_open(self, *tags):
        for tag in tags:
            self.layerfs("push", tag, "./open")

    def remove(self, *tags):
        self.layerfs("rm", *tags)
        self.layerfs("gc")

    def rewrite(self, parent, tag, *arguments):
        """A child that has no layer in common with its parent."""
        self.import_bytes(tag.encode().ljust(PAGE, b"!") * 2, tag, "--parent", parent, *arguments)


class ItSticks(Marks):
    def test_what_was_pulled_and_all_that_descends_from_it(self):
        self.make(GUEST, "vm")
        self.push("vm", "./remote", *KEY)
        self.layerfs("pull", "./remote", "vm", *KEY)
        self.import_bytes(CHILD, "child", "--parent", "vm")
        self.import_bytes(harness.noise(len(BASE), 5), "overwritten", "--parent", "child")
        self.import_bytes(BASE[:MIB], "unrelated")
        self.layerfs("flatten", "child", "flat")
        self.layerfs("compress", "flat", "none")
        self.layerfs("tag", "child", "renamed")
        self.assert_confidential("vm", "child")
        self.layerfs("rm", "vm", "child")
        self.layerfs("gc")
        self.import_bytes(BASE, "late", "--parent", "flat")
        self.assert_confidential("overwritten", "flat", "renamed", "late")
        self.layerfs("push", "late", "./clear", "--public", "flat", *KEY, status=1,
                     message="'flat' is confidential")
        self.layerfs("push", "unrelated", "./open")
        self.layerfs("push", "flat", "./open", "--declassify")
        self.assert_confidential("flat")
        self.assert_pulls("./open:flat", CHILD)

    def test_what_is_pulled_from_a_store_where_it_is_confidential(self):
        self.make(BASE[:PAGE], "open")
        for number, place in enumerate([self.origin, self.front(self.origin).url]):
            self.make(TOKEN * (number + 1), "vm")
            self.push("vm", "./remote", *KEY)
            self.layerfs("pull", f"{place}:vm", "vm")
            self.assert_confidential("vm")
            self.layerfs("pull", f"{place}:open", "open")
            self.layerfs("push", "open", "./open")

    def test_a_server_that_denies_the_mark_for_a_while(self):
        self.make(BASE[:PAGE], "open")
        self.make(TOKEN, "vm")
        self.push("vm", "./remote", *KEY)
        server = self.front()

        def for_the_mark(fault):
            return lambda request, answer: (fault if ".confidential" in request.path else front.behave)(request, answer)

        def until_the_third_try(status):
            def fault(request, answer):
                asked = sum(".confidential" in each.path for each in server.requests)
                return front.Reply(status) if 0 < asked < 3 and "/layers/" not in request.path else answer()
            return fault
        for status in 401, 403, 404:
            for server.fault in for_the_mark(front.for_the_first(1, front.refuse(status))), until_the_third_try(status):
                server.take_requests()
                self.layerfs("pull", f"{server.url}:vm", "vm")
                self.assert_confidential("vm")
                self.remove("vm")
        server.fault = for_the_mark(front.refuse(403))
        self.layerfs("pull", f"{server.url}:vm", "vm", "--timeout", "1", status=1,
                     message="cannot tell whether the snapshot is confidential")
        self.assert_nothing_pulled()
        server.fault = lambda request, answer: front.Reply(403) if answer().status == 404 else answer()
        self.layerfs("pull", f"{server.url}:open", "open")
        self.assert_open("open")

    def test_captures_parks_and_clones_whatever_they_are_built_on(self):
        self.import_bytes(BASE, "base")
        self.import_bytes(GUEST, "vm", "--parent", "base", "--add", f"disks/root={self.file('disk', BASE)}")
        self.layerfs("push", "vm", "./remote", *KEY)
        mnt = self.mount()
        restored, fresh = Process(self), Process(self)
        restored.write(restored.map_file(mnt / "tags/vm/memory"), b"vm")
        fresh.write(fresh_ram := fresh.map_file(mnt / "tags/base/memory"), b"base")
        self.layerfs("capture", "--pid", restored.pid, "child", "--parent", "base")
        self.layerfs("park", "--pid", restored.pid, "parked")
        self.layerfs("capture", "--pid", fresh.pid, "first")
        self.layerfs("push", "first", "./open")
        self.layerfs("push", "first", "./remote", *KEY)
        second = self.snapshot("capture", "--pid", fresh.pid, "second", "--parent", "base", "--add", "note=disk")
        self.layerfs("clone", "vm", "writer")
        self.layerfs("rm", "vm", "first")
        self.layerfs("gc")
        self.layerfs("capture", "--clone", "writer", "disks")
        self.assert_confidential("child", "parked", "second", "disks")
        self.layerfs("rm", "second")
        past = self.store / "signatures" / "vm.of-an-earlier-boot"
        past.touch()
        self.layerfs("gc")
        self.assertFalse(past.exists() or (self.store / "snapshots" / second).exists())
        fresh.write(fresh_ram, b"after gc")
        self.layerfs("capture", "--pid", fresh.pid, "third")
        self.assert_confidential("third")
        self.layerfs("verify")

    def test_what_was_pushed_and_its_earlier_descendants_but_not_its_base(self):
        self.import_bytes(BASE, "base")
        self.import_bytes(GUEST, "vm", "--parent", "base")
        self.import_bytes(harness.patched(GUEST, {MIB: b"x"}), "child", "--parent", "vm")
        self.layerfs("flatten", "child", "flat")
        self.import_bytes(harness.noise(len(BASE), 5), "overwritten", "--parent", "flat")
        self.import_bytes(CHILD, "sibling", "--parent", "base")
        self.layerfs("push", "vm", "./remote", *KEY)
        self.assert_confidential("vm")
        self.layerfs("rm", "vm")
        self.layerfs("gc")
        self.assert_confidential("child", "flat", "overwritten")
        for tag in "base", "sibling":
            self.layerfs("push", tag, "./open")

    def test_those_between_it_and_a_public_base(self):
        self.import_bytes(BASE, "root")
        self.import_bytes(CHILD, "base", "--parent", "root")
        self.import_bytes(GUEST, "uncle", "--parent", "base")
        for parent, tag in ("base", "first"), ("first", "gone"), ("gone", "vm"), ("first", "cousin"):
            self.rewrite(parent, tag)
        self.rewrite("base", "lost")
        self.rewrite("lost", "orphan")
        self.rewrite("lost", "other")
        self.remove("gone", "lost")
        self.layerfs("push", "vm", "./remote", *KEY)
        self.assert_open("first")
        self.layerfs("push", "vm", "./remote", *KEY, "--public", "base")
        self.assert_confidential("first", "cousin")
        self.assert_open("orphan")
        self.layerfs("push", "other", "./remote", *KEY, "--public", "base")
        self.assert_confidential("orphan")
        self.assert_open("root", "base", "uncle")

    def test_layers_tell_where_there_is_no_provenance(self):
        self.import_bytes(BASE, "base")
        self.import_bytes(GUEST, "between", "--parent", "base")
        self.import_bytes(harness.patched(GUEST, {MIB: b"vm"}), "vm", "--parent", "between")
        self.import_bytes(CHILD, "uncle", "--parent", "base")
        for record in self.store.glob("provenance/*"):
            record.unlink()
        self.layerfs("push", "vm", "./remote", *KEY, "--public", "base")
        self.assert_confidential("between")
        self.assert_open("base", "uncle")

    def test_a_long_line_of_which_little_is_left(self):
        self.import_bytes(BASE[:2 * PAGE], "line")
        for count, tag in (40, "at-39"), (1, "at-40"), (260, "line"):
            self.command(harness.tool("fill_store"), "chain", "line", str(count))
            self.layerfs("tag", "line", tag)
        self.assertLess(max(path.stat().st_size for path in self.store.glob("provenance/*")), 2048)
        self.layerfs("gc")
        self.assertLess(len(list(self.store.glob("provenance/*"))), 12)
        self.layerfs("push", "at-40", "./remote", *KEY)
        self.assert_confidential("line")
        self.assert_open("at-39")
        self.remove("line", "at-39", "at-40")
        self.assertEqual(list(self.store.glob("*/*")), [])

    def test_whichever_of_parent_and_child_is_pulled_first(self):
        self.make(GUEST, "vm")
        self.rewrite("vm", "child", "--store", self.origin)
        self.push("child", "./leak")
        self.push("vm", "./remote", *KEY)
        pulls = [("./leak", "child"), ("./remote", "vm", *KEY)]
        for order in pulls, reversed(pulls):
            for arguments in order:
                self.layerfs("pull", *arguments)
            self.assert_confidential("child")
            self.remove("vm", "child")

    def test_a_child_that_is_made_while_the_mark_is_set(self):
        self.import_bytes(GUEST, "vm")
        with open(self.store / "format", "r+b") as locks:
            def wait_for_locks(count):
                inode = f":{os.fstat(locks.fileno()).st_ino} "
                harness.wait_for(lambda: sum("->" in line and inode in line
                                             for line in Path("/proc/locks").read_text().splitlines())
                                 == count or pushes and pushes[0].poll() is not None, "a wait for a lock")

            # The tag's lock stops the import after it has looked at its parent's mark.
            fcntl.fcntl(locks, fcntl.F_OFD_SETLK, struct.pack(
                "hhqqi4x", fcntl.F_WRLCK, 0, 2**63 - 1 - 2**56 + (xxh3(b"child") >> 8), 1, 0))
            pushes = []
            child = self.spawn(harness.LAYERFS, "import", self.file("child", CHILD), "child", "--parent", "vm")
            wait_for_locks(1)
            pushes.append(self.spawn(harness.LAYERFS, "push", "vm", "./remote", *KEY))
            wait_for_locks(2)
        self.assertEqual((child.wait(), pushes[0].wait()), (0, 0))
        self.assert_confidential("child")


class EveryWay:
    """Each test derives from "vm" between two calls of mark(), of which one sets the mark."""

    def setUp(self):
        super().setUp()
        self.import_bytes(BASE, "base")
        self.import_bytes(GUEST, "vm", "--parent", "base", "--image",
                          "--add", f"disks/root={self.file('disk', TOKEN.ljust(MIB))}")
        self.mnt = self.mount("-o", "nolearn")

    def mark(self, moment, tag="vm"):
        if moment == self.moment:
            self.layerfs("push", tag, "./remote", *KEY)

    def process_on(self, tag):
        process = Process(self)
        ram = process.map_file(self.mnt / "tags" / tag / "memory")
        process.write(ram, b"%d" % process.pid)
        return process, ram

    def check(self, *tags):
        self.mark("after")
        self.assert_confidential(*tags)
        self.assert_open("base")

    def test_captures_and_parks_on_another_parent(self):
        self.mark("before")
        process, ram = self.process_on("vm")
        self.layerfs("capture", "--pid", process.pid, "capture", "--parent", "base")
        process.write(ram, b"more")
        self.layerfs("park", "--pid", process.pid, "park")
        process.write(ram, b"again")
        self.layerfs("capture", "--pid", process.pid, "woken", "--parent", "base")
        self.layerfs("capture", "--pid", self.process_on("base")[0].pid, "unrelated")
        self.rewrite("capture", "grandchild")
        self.remove("capture")
        self.check("park", "woken", "grandchild")
        self.assert_open("unrelated")

    def test_later_captures_of_one_vm(self):
        process, ram = self.process_on("base")
        for tag in "earlier", "marked", "second", "removed", "third":
            process.write(ram, tag.encode())
            self.layerfs("capture", "--pid", process.pid, tag, "--parent", "base")
            if tag == "marked":
                self.mark("before", tag)
            if tag == "removed":
                self.remove(tag)
        self.mark("after", "marked")
        self.assert_confidential("second", "third")
        self.assert_open("base", "earlier")

    def test_the_capture_after_one_that_was_killed_once_it_had_its_tag(self):
        process, ram = self.process_on("base")
        self.layerfs("capture", "--pid", process.pid, "earlier", "--parent", "base")
        process.write(ram, TOKEN)
        outcome = intercepted(self, ["capture", "--pid", process.pid, "killed", "--parent", "base"],
                              lambda calls: KILL if (self.store / "tags/killed").exists() else PASS)
        self.assertEqual(outcome.status, KILLED)
        self.mark("before", "killed")
        process.write(ram + PAGE, b"more")
        self.layerfs("capture", "--pid", process.pid, "later", "--parent", "base")
        self.mark("after", "killed")
        self.assert_confidential("later")

    def test_clones_disks(self):
        self.mark("before")
        self.layerfs("clone", "vm", "writer")
        disk = self.mnt / "clones/writer/disks/root"
        self.layerfs("capture", "--clone", "writer", "disks")
        self.layerfs("import", disk, "imported")
        process, _ = self.process_on("base")
        process.open(disk)
        self.layerfs("capture", "--pid", process.pid, "reader")
        self.check("disks", "imported", "reader")

    def test_a_booted_qemu_whose_drive_lies_on_the_mount(self):
        harness.need_program(QEMU)
        self.mark("before")
        self.command("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", self.mnt / "tags/vm/disks/root", "overlay")
        for tag, *options in ("whole",), ("memory", "--no-disks"):
            machine = Machine(self, ["-S", "-m", "16", "-drive", "file=overlay,if=virtio"],
                              prefix=[harness.LAYERFS, "run", "--"]).once("prelaunch")
            self.layerfs("capture", "--qmp", machine.qmp_socket, tag, *options)
            machine.end()
        self.check("whole", "memory")

    def test_a_clone_of_the_base_that_such_a_vm_has_written(self):
        harness.need_program(QEMU)
        self.mark("before")
        self.layerfs("import", self.file("zeros", bytes(MIB)), "blank", "--as", "disks/data")
        self.layerfs("clone", "blank", "scratch")
        with (disk := self.mnt / "clones/scratch/disks/data").open("r+b") as written:
            written.write(TOKEN)
        machine = Machine(self, ["-S", "-m", "16", "-drive", f"file={disk},format=raw,if=virtio", "-drive",
                                 f"file={self.mnt}/tags/vm/disks/root,format=raw,if=virtio,readonly=on"],
                          prefix=[harness.LAYERFS, "run", "--"]).once("prelaunch")
        self.layerfs("capture", "--qmp", machine.qmp_socket, "whole")
        machine.end()
        self.layerfs("capture", "--clone", "scratch", "disks")
        self.check("disks")
        self.assert_open("blank")

    def test_imports_of_what_the_mount_shows(self):
        self.mark("before")
        vm = self.mnt / "tags/vm"
        self.layerfs("clone", "vm", "writer")
        image = self.layerfs("id", vm / "memory").stdout.split()[0].removeprefix(harness.ID_PREFIX)
        files = {"file": vm / "memory", "folder": vm / "disks", "pages": vm / "LAYERS/memory/0001/pages",
                 "image": self.mnt / "images" / image, "cloned": self.mnt / "clones/writer/memory"}
        for tag, path in files.items():
            self.layerfs("import", path, tag, "--raw", *["--as", tag] * path.is_file())
        self.import_bytes(BASE[:PAGE], "added", "--add", f"more={vm}/memory")
        self.layerfs("capture", "--pid", self.process_on("base")[0].pid, "captured", "--add", f"more={vm}/memory")
        self.command("sh", "-c", '"$0" import - redirected --as input <"$1"', harness.LAYERFS, vm / "memory")
        self.layerfs("import", vm / "LAYERS/memory/0000/pages", "public", "--as", "public")
        self.check(*files, "added", "captured", "redirected")
        self.assert_open("public")

    def test_rewrites_merges_and_copies(self):
        self.mark("before")
        self.layerfs("flatten", "vm", "flat")
        self.import_bytes(CHILD, "other")
        self.layerfs("flatten", "vm", "moved", "--onto", "other")
        self.layerfs("flatten", "other", "onto", "--onto", "flat")
        self.import_bytes(GUEST[PAGE:] + GUEST[:PAGE], "copies", "--parent", "flat", "--dedup")
        self.layerfs("tag", "vm", "merged")
        data = GUEST
        for n in range(40):
            data = harness.patched(data, {MIB + n * PAGE: b"step"})
            self.import_bytes(data, "merged", "--parent", "merged")
        self.assertLess(len(list(self.mnt.glob("tags/merged/LAYERS/memory/*"))), 40)
        self.remove("flat")
        self.check("moved", "onto", "copies", "merged")
        self.assert_open("other")


class MarkedBefore(EveryWay, Marks):
    moment = "before"

    def test_an_import_into_another_store(self):
        self.mark("before")
        for tag in "vm", "base":
            self.layerfs("import", self.mnt / "tags" / tag / "memory", tag, "--store", self.origin)
        self.push("vm", "./clear", status=1, message="confidential")
        self.push("base", "./open")


class MarkedAfter(EveryWay, Marks):
    moment = "after"


if __name__ == "__main__":
    harness.main()
