"""QEMU as users start it: a plain -m, drives, and the same arguments for a boot and a restore."""

import json
import socket
import subprocess
import tempfile
from pathlib import Path

import harness
from qemu_guest import KERNEL_ARGUMENTS, PATIENCE, QEMU


def linux(image):
    return ["-kernel", image.kernel, "-initrd", image.initramfs, "-append", KERNEL_ARGUMENTS]


class Machine:
    """Its serial port is its standard input and output."""

    def __init__(self, case, arguments, prefix=()):
        folder = Path(tempfile.mkdtemp(dir=case.dir))
        self.qmp_socket, self.log = folder / "qmp", folder / "log"
        with self.log.open("w") as log:
            self.process = case.spawn(
                *prefix, QEMU, "-no-reboot", "-display", "none", "-accel", "tcg,tb-size=64",
                *["-serial", "stdio"] * ("-daemonize" not in arguments),
                "-qmp", f"unix:{self.qmp_socket},server=on,wait=off", *arguments,
                stdin=subprocess.PIPE, stderr=log)
        self.pid = self.process.pid

    def qmp(self, command, **arguments):
        with socket.socket(socket.AF_UNIX) as client, client.makefile("r") as replies:
            client.settimeout(PATIENCE)
            client.connect(str(self.qmp_socket))
            for request in {"execute": "qmp_capabilities"}, {"execute": command, "arguments": arguments}:
                client.sendall(json.dumps(request).encode())
                while not (reply := json.loads(replies.readline())).keys() & {"return", "error"}:
                    pass
            return reply["return"]

    def status(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.qmp("query-status")["status"]
        except (OSError, json.JSONDecodeError):
            return None

    def once(self, *statuses):
        harness.wait_for(lambda: self.status() in statuses, statuses[0])
        return self

    def read_line(self):
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        return line.decode(errors="replace").strip()

    def booted(self):
        while not self.read_line().endswith("ready"):
            pass
        return self

    def ask(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()
        return self.read_line()

    def end(self):
        self.process.terminate()
        assert self.process.wait() == 0
