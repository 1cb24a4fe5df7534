"""The real Cloud Hypervisor, where it is installed, under its own seccomp filters."""

import os
import pty
import re
import shutil
import tty
from pathlib import Path

import harness
from harness import MIB, PAGE
from jailed import mappings
from microvm import GUEST, Guest, await_api, real_program


class CloudHypervisor(harness.Case):
    def start(self, *arguments, prefix=()):
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        self.addCleanup(os.close, ours)
        guest, path = Guest(ours, ours), self.dir / f"api-{len(list(self.dir.glob('api-*')))}"
        guest.process = self.spawn(*prefix, real_program("cloud-hypervisor"), "--api-socket", path,
                                   *arguments, stdin=theirs, stdout=theirs, stderr=None)
        os.close(theirs)
        guest.call = await_api(path, "/api/v1/vmm.ping").call
        harness.wait_for(lambda: self.is_running(guest), "the guest")
        filters = {re.search(r"Seccomp:\t(\d)", status.read_text())[1]
                   for status in Path(f"/proc/{guest.process.pid}/task").glob("*/status")}
        self.assertIn("2", filters)
        return guest

    def is_running(self, guest):
        try:
            return guest.call("GET", "/api/v1/vm.info")["state"] == "Running"
        except AssertionError:
            return False

    def store_and_end(self, guest, *arguments):
        folder = self.dir / "snapshot"
        folder.mkdir()
        guest.call("PUT", "/api/v1/vm.pause")
        guest.call("PUT", "/api/v1/vm.snapshot", {"destination_url": f"file://{folder}"})
        harness.stop(guest.process)
        self.snapshot("import", folder, *arguments)
        shutil.rmtree(folder)
        return guest.moment()

    def restore_twice(self, option=""):
        """Flat and under run, each from the snapshot of the one before. Returns what each mapped."""
        guest = self.start("--kernel", GUEST, "--memory", "size=64M", "--serial", "tty", "--console", "off")
        guest.fill(16 * MIB, 64, 3)
        moment, mnt, mapped = self.store_and_end(guest, "vm"), self.mount(), []
        for n, prefix in enumerate(((), (harness.LAYERFS, "run", "--"))):
            source = (mnt / "tags/vm").resolve()
            guest = self.start("--restore", f"source_url=file://{source},resume=true{option}", prefix=prefix)
            guest.check(moment)
            mapped.append(set(re.findall(rf"rw-p .* {mnt}/(\w+)", Path(f"/proc/{guest.process.pid}/maps").read_text())))
            if option:
                self.layerfs("share", "--pid", guest.process.pid)
                guest.check()
            guest.fill((17 + n) * MIB, 16, 5 + n)
            moment = self.store_and_end(guest, "vm", "--parent", "vm")
        return mapped

    def need_copy_on_write(self):
        if "copyonwrite" not in self.command(real_program("cloud-hypervisor"), "--help").stdout:
            harness.skip_optional("this Cloud Hypervisor has no copy-on-write restore")

    def test_restores_by_copying(self):
        harness.need_plain_build()
        self.assertEqual(self.restore_twice(), [set(), set()])

    def test_restores_copy_on_write_and_is_composed_under_run(self):
        harness.need_plain_build()
        self.need_copy_on_write()
        self.assertEqual(self.restore_twice(",memory_restore_mode=copyonwrite"), [{"snapshots"}, {"layers"}])

    def test_cold_reads_stay_shared(self):
        harness.need_plain_build()
        self.need_copy_on_write()
        guest = self.start("--kernel", GUEST, "--memory", "size=64M", "--serial", "tty", "--console", "off")
        guest.fill(16 * MIB, 48 * MIB // PAGE, 3)
        self.store_and_end(guest, "vm")
        source = (self.mount("-o", "nolearn") / "tags/vm").resolve()
        for n, way in enumerate(("share", "run")):
            guest = self.start("--restore", f"source_url=file://{source},resume=true,memory_restore_mode=copyonwrite",
                               prefix=(harness.LAYERFS, "run", "--") * (way == "run"))
            if way == "share":
                self.layerfs("share", "--pid", guest.process.pid)
            guest.read_scattered(16 * MIB * (n + 1))
            self.assertLess(sum(it["private"] for it in mappings(guest.process.pid) if "/mnt/" in it["path"]),
                            8 * PAGE, way)
            harness.stop(guest.process)


if __name__ == "__main__":
    harness.main()
