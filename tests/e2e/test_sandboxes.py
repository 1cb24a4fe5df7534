"""examples/sandboxes.py, with real guests."""

import json
import os
import subprocess

import harness
from harness import LAYERFS, SOURCE
from qemu_guest import KERNEL_ARGUMENTS, PATIENCE, QEMU, Guest, Image


class Sandboxes(harness.Case):
    def setUp(self):
        harness.need_program(QEMU)
        super().setUp()
        self.image = Image()
        with Guest.boot(self.image, self.dir / "ram") as guest:
            self.layerfs("capture", "--qmp", guest.qmp_socket, "template")
        self.mount()
        self.service = self.spawn(
            SOURCE / "examples/sandboxes.py", QEMU, "-nodefaults", "-display", "none",
            "-accel", "tcg,tb-size=64", "-m", "128M", "-machine", "microvm", "-kernel", self.image.kernel,
            "-initrd", self.image.initramfs, "-append", KERNEL_ARGUMENTS,
            stdin=subprocess.PIPE, stderr=None, env={"PATH": f"{LAYERFS.parent}:{os.environ['PATH']}"})
        self.addCleanup(self.service.wait, PATIENCE)
        self.addCleanup(self.service.stdin.close)

    def call(self, op, fails=None, **request):
        self.service.stdin.write(json.dumps({"op": op, **request}).encode() + b"\n")
        self.service.stdin.flush()
        answer = json.loads(self.service.stdout.readline())
        self.assertEqual(answer.get("error", {}).get("code"), fails, answer)
        return answer

    def assert_goes_on(self, name, *history):
        self.assertEqual(self.call("ask", name=name, line=str(history[-1]))["answer"],
                         self.image.answers(history)[-1])

    def test_a_day_of_two_tenants(self):
        self.call("create", name="a1", tenant="a", snapshot="template")
        self.call("create", "conflict", name="a1", tenant="b", snapshot="template")
        self.call("create", "not_found", name="b1", tenant="b", snapshot="absent")
        self.call("create", name="b1", tenant="b", snapshot="template")
        self.assert_goes_on("a1", 1)
        first = self.call("checkpoint", name="a1")["id"]
        second = self.call("fork", name="a1", child="a2")["id"]
        self.assertEqual(self.json("show", second)["parent"], first)
        self.call("park", name="a1")
        self.assert_goes_on("a1", 1, 2)
        self.assert_goes_on("a2", 1, 3)

        self.layerfs("tag", "template", "sandbox.a2", "--label=service=sandboxes")
        self.call("checkpoint", "conflict", name="a2")
        self.assertEqual(self.call("expire", idle="1d")["expired"], [])
        bill = self.call("bill", tenant="a")["bytes"]
        self.assertGreater(bill, 0)
        self.assertEqual(self.call("bill", tenant="b")["bytes"], 0)

        self.call("expire", "usage", idle="")
        expired = self.call("expire", idle="0s")
        self.assertEqual(expired["expired"], ["a1", "a2", "b1"])
        self.call("ask", "not_found", name="a1", line="1")
        freed = [expired["freed_bytes"]]
        harness.wait_for(lambda: freed.append(self.json("gc")["bytes"]) or sum(freed) >= 0.99 * bill,
                         "the mount to let go")
        self.assertEqual([row["tags"] for row in self.json("ls")["snapshots"]], [["template"]])


if __name__ == "__main__":
    harness.main()
