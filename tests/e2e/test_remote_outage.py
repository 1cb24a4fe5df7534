"""Only the hash decides that bytes are good, and no answer of a remote decides that a VM dies."""

import hashlib
import os
import platform
import re
import signal
import subprocess

import front
import harness
import mapping
from bad_answers import WRONG_FOR_A_WHILE, for_blobs, lie, with_maintenance_pages
from front import for_layers, for_the_first, refuse
from harness import KIB, MIB, PAGE, TIME_LIMIT
from lazy_case import WatchedMount
from remote_case import BASE, HEADER


class FromARegistry(WatchedMount):
    def setUp(self):
        super().setUp()
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.remote = f"oci://{self.relay.host}/web:v1"
        self.push("base", self.remote)
        self.layerfs("pull", "--lazy", self.remote, "base")

    def go(self, fault):
        self.relay.fault = with_maintenance_pages(fault)

    def test_a_fault_outlasts_every_bad_answer_and_status_says_which(self):
        self.serve()
        self.assert_reads(0)
        for number, (name, (fault, cause)) in enumerate(WRONG_FOR_A_WHILE.items(), 1):
            with self.subTest(name):
                self.go(fault)
                reader = self.touch(offset := number * 192 * KIB)
                self.assert_waits(reader, f"layer {self.layer_file().name}: .*/web: .*({cause})")
                self.go(front.behave)
                self.assert_gets(reader, offset)
                self.assertIsNone(self.status("outage"))
        self.assertEqual(self.status("failures"), 0)

    def test_a_lost_volume_is_in_the_log_and_in_the_status_command(self):
        self.serve()
        (self.server.folder / "data").rename(self.dir / "volume")
        reader = self.touch(MIB)
        self.assert_waits(reader, "404")
        self.assertRegex(self.layerfs("status", self.mnt).stdout, r"outage: +layer .*/web: .* 404")
        self.assertIn("404", self.json("status", self.mnt)["mounts"][0]["outage"])
        (self.dir / "volume").rename(self.server.folder / "data")
        self.assert_gets(reader, MIB)
        self.assertIsNone(self.json("status", self.mnt)["mounts"][0]["outage"])
        self.assertRegex(self.log.read_text(), r"(?s)answered 404.*; will retry.*answers again")

    def test_a_lookup_that_needs_the_index_waits_too(self):
        for name in "BLOB_UNKNOWN", "an empty 200", "wrong bytes after a right header":
            with self.subTest(name), self.mounted():
                fault, cause = WRONG_FOR_A_WHILE[name]
                for copy in self.store.glob("partial/*.[0-3]"):
                    copy.unlink()
                self.go(fault)
                reader = self.touch(MIB)
                self.assert_waits(reader, cause)
                self.go(front.behave)
                self.assert_gets(reader, MIB)

    def test_a_pull_outlasts_them(self):
        for name in "BLOB_UNKNOWN", "an empty 200", "a redirect to a page with ranges", "wrong bytes":
            fault = WRONG_FOR_A_WHILE[name][0]
            for where, mode in (for_blobs, []), (for_layers, []), (for_layers, ["--lazy"]):
                with self.subTest(name, where=where.__name__, mode=mode):
                    self.go(where(for_the_first(4, fault)))
                    self.assert_pulls(self.remote, BASE, *mode)

    def test_a_pull_outlasts_them_before_the_layers_too_and_loses_no_record(self):
        private, public = self.make_key("key")
        self.layerfs("sign", "base", "--key", private, "--store", self.origin)
        self.push("base", self.remote)
        record = hashlib.sha256((self.origin / "signatures" / self.id).read_bytes()).hexdigest()
        for path, name in (("/manifests/", "a page of HTML"), ("/manifests/", "an empty 200"),
                           (record, "404"), (record, "501"), (record, "wrong bytes")):
            with self.subTest(name, path=path):
                fault = for_the_first(2, WRONG_FOR_A_WHILE[name][0])
                self.go(lambda request, answer: fault(request, answer) if path in request.path else
                        refuse(404)(request, answer) if "." in request.path else answer())
                self.layerfs("pull", "--lazy", self.remote, "x", "--trust", public,
                             "--store", f"{path[1:5]} {name}")


class FromAServer(WatchedMount):
    def setUp(self):
        super().setUp()
        self.server = self.front()
        self.remote = f"{self.server.url}:base"
        self.layerfs("pull", "--lazy", self.remote, "base")

    def test_a_remote_that_lies_for_ever_gives_no_byte_and_its_readers_can_be_killed(self):
        self.serve()
        self.server.fault = for_layers(lie)
        memory = self.mnt / "tags/base/memory"
        readers = [self.touch(MIB), self.spawn("cat", memory),
                   self.spawn("dd", f"if={memory}", "iflag=direct", "bs=64k", "skip=32")]
        commands = [self.spawn(harness.LAYERFS, *line, "--timeout", "1") for line in (
            ["export", "base/memory", "-"], ["pull", self.remote, "x", "--store", "whole"],
            ["pull", "--lazy", self.remote, "x", "--store", "lazy"])]
        for command in commands:
            printed, said = command.communicate(timeout=TIME_LIMIT)
            self.assertEqual((command.returncode, printed), (3, b""))
            self.assertIn(b"gave up after 1 s", said)
        harness.wait_for(lambda: self.status("reads_in_outage") >= len(readers), "all to wait")
        for reader in readers:
            self.assert_waits(reader, "wrong bytes")
            reader.kill()
        for reader in readers:
            self.assertEqual(reader.communicate(timeout=TIME_LIMIT)[0], b"")
            self.assertEqual(reader.returncode, -signal.SIGKILL)
        harness.wait_for(lambda: not self.status("reads_in_outage"), "the daemon to let them go")
        self.assertEqual(self.status("failures"), 0)
        self.assertIn(f"{self.server.url}: wrong bytes", self.log.read_text())

    def test_only_a_timeout_makes_an_error_of_a_missing_layer(self):
        self.layer_file().unlink()
        export = self.spawn(harness.LAYERFS, "export", "base", "out", "--timeout", "1")
        self.serve("-o", "fetch_timeout=1")
        self.assertEqual(self.touch(MIB).wait(TIME_LIMIT), -signal.SIGBUS)
        self.assertRegex(self.log.read_text(), "gave up after 1 s: it is missing.* 404")
        self.assertRegex(export.communicate(timeout=TIME_LIMIT)[1], b"gave up after 1 s.* 404")
        self.assertEqual(export.returncode, 1)

    def test_a_page_that_is_here_does_not_wait_for_its_neighbours(self):
        self.serve("-o", "readahead=128K")
        with open(self.mnt / "tags/base/memory", "r+b", buffering=0) as uncached:
            os.pread(uncached.fileno(), PAGE, MIB)
        for fault in refuse(503), refuse(404), for_layers(lie):
            self.server.fault = fault
            mapping.drop_cache(self.mnt / "tags/base/memory")
            self.assert_reads(MIB)

    def test_a_killed_kvm_guest_leaves_no_read_behind(self):
        if platform.machine() != "x86_64":
            harness.skip_optional("the guest is for x86-64")
        harness.need_device("/dev/kvm")
        self.serve()
        vm = self.spawn(harness.tool("stock_vm"), self.mnt / "tags/base/memory", bufsize=0,
                        stdin=subprocess.PIPE)
        for page in 300, 600:
            self.server.fault = refuse(404)
            vm.stdin.write(b"%d\n" % page)
            self.assert_waits(vm, "404")
            if page == 300:
                self.server.fault = front.behave
                self.assertEqual(vm.stdout.readline(), b"%d\n" % BASE[page * PAGE])
        vm.kill()
        self.assertEqual(vm.wait(TIME_LIMIT), -signal.SIGKILL)
        harness.wait_for(lambda: self.layerfs("umount", self.mnt, status=None).returncode == 0,
                         "the mount to be free")

    def test_any_source_that_recovers_ends_the_wait(self):
        mirror = self.front()
        self.layerfs("pull", "--lazy", self.remote, "base", "--mirror", mirror.url)
        self.serve()
        faults = [refuse(503), refuse(404), for_layers(lie)]
        cases = [(bad, mended) for bad in faults for mended in (mirror, self.server)]
        for number, (bad, mended) in enumerate(cases, 1):
            mirror.fault = self.server.fault = bad
            mended.fault = refuse(502)
            reader = self.touch(offset := number * 256 * KIB)
            self.assert_waits(reader, "answered|wrong bytes")
            mended.fault = front.behave
            self.assert_gets(reader, offset)

    def test_an_import_of_the_same_bytes_ends_the_wait(self):
        next(self.store.glob("partial/*.0")).unlink()
        self.server.fault = refuse(404)
        self.serve()
        reader = self.touch(MIB)
        self.assert_waits(reader, "404")
        self.import_bytes(BASE, "again")
        self.assert_gets(reader, MIB)

    def test_local_damage_waits_only_if_there_is_a_source(self):
        self.serve("-o", "fill")
        self.assert_reads(0)
        harness.wait_for(lambda: self.status("layers_filled"), "the whole layer")
        for offset in MIB, 2 * MIB:
            harness.flip_byte(self.layer_file(self.store), HEADER + offset)
        self.server.fault = refuse(404)
        reader = self.touch(MIB)
        self.assert_waits(reader, "404")
        self.server.fault = front.behave
        self.assert_gets(reader, MIB)

        self.layerfs("pull", self.remote, "base")
        harness.flip_byte(self.layer_file(self.store), HEADER + 2 * MIB)
        self.assertEqual(self.touch(2 * MIB).wait(TIME_LIMIT), -signal.SIGBUS)

    def test_filling_goes_on_past_a_missing_layer_and_comes_back_to_it(self):
        missing = self.layer_file().name
        self.make(other := harness.noise(MIB, 7), "other")
        self.layerfs("pull", "--lazy", self.server.url, "other")
        self.server.fault = lambda request, answer: (front.Reply(404) if missing in request.path
                                                     else answer())
        self.serve("-o", "fill")
        (self.mnt / "tags/base/memory").stat()
        harness.wait_for(lambda: re.search("404", self.log.read_text()), "the outage")
        self.assert_reads(0, "other", other)
        harness.wait_for(lambda: self.status("layers_filled"), "the other layer")
        self.server.fault = front.behave
        harness.wait_for((self.store / "layers" / missing).exists, "the missing layer")


class FromADirectory(WatchedMount):
    def test_a_fault_outlasts_whatever_becomes_of_it(self):
        def leave_an_empty_mount_point():
            self.origin.rename(aside)
            self.origin.mkdir()

        def leave_a_stump():
            layer.rename(aside)
            layer.write_bytes(aside.read_bytes()[:999])

        layer, aside = self.layer_file(), self.dir / "aside"
        self.layerfs("pull", "--lazy", self.origin, "base")
        self.serve()
        for number, (harm, home, cause) in enumerate([
                (lambda: self.origin.rename(aside), self.origin, "cannot open the directory"),
                (leave_an_empty_mount_point, self.origin, "No such file"),
                (lambda: layer.rename(aside), layer, "No such file"),
                (leave_a_stump, layer, "has 999 bytes|not as long")]):
            with self.subTest(number):
                harm()
                reader = self.touch(offset := number * 512 * KIB)
                self.assert_waits(reader, cause)
                aside.rename(home)
                self.assert_gets(reader, offset)


if __name__ == "__main__":
    harness.main()
