"""A real Linux guest under QEMU, whose answers can be checked. examples/guest builds it.

    image = Image("small")
    with Guest.boot(image, "ram") as guest:
        guest.request(1)
        guest.save_state("state")
    with Guest.restore(image, "ram", "state", guest.transcript) as clone:
        clone.request(2)
        clone.check()

$QEMU names another QEMU than the one on the PATH.
"""

import functools
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LAYERFS_BUILD", SOURCE / "build"))
QEMU = os.environ.get("QEMU", "qemu-system-x86_64")
PATIENCE = 600  # seconds, for a large guest on a busy host
KERNEL_ARGUMENTS = (SOURCE / "examples/guest/cmdline").read_text().strip()


class QmpError(Exception):
    pass


@functools.cache
def qemu_version():
    text = subprocess.check_output([QEMU, "--version"], text=True)
    return tuple(map(int, re.search(r"version (\d+)\.(\d+)", text).groups()))


@functools.cache
def _answers(workload, lines):
    return subprocess.check_output([workload], input=lines, text=True).splitlines()[1:]


class Image:
    """A kernel and an initramfs ("small", "python" or "large"), and the machine that runs them."""

    def __init__(self, kind="small", machine="microvm", mebibytes=None):
        self.machine = machine
        self.size = (mebibytes or {"small": 128, "python": 512, "large": 5120}[kind]) << 20
        folder = BUILD / "guest"
        subprocess.run([SOURCE / "examples/guest/build.sh", folder, kind], check=True)
        self.kernel = folder / "vmlinuz"
        self.initramfs = folder / f"{kind}.cpio"
        self.workload = folder / f"{kind}.workload"

    def answers(self, requests):
        """What a guest must answer to these requests, from the same program on the host."""
        lines = "".join(f"{request}\n" for request in requests)
        return _answers(self.workload, lines)


class Guest:
    """One QEMU process. `qmp_socket` is a monitor of its own for other programs."""

    def __init__(self, image, backend, arguments=(), prefix=(), transcript=()):
        self.image = image
        self.transcript = list(transcript)  # (request, answer), since the boot
        self._folder = tempfile.TemporaryDirectory(prefix="qemu-")
        self.qmp_socket = f"{self._folder.name}/qmp"
        self._log = Path(self._folder.name, "log")
        serial, their_serial = socket.socketpair()
        monitor, their_monitor = socket.socketpair()
        command = [
            *prefix, QEMU, "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
            "-accel", "tcg,tb-size=64", "-m", f"{image.size >> 20}M",
            "-machine", f"{image.machine},memory-backend=ram,suppress-vmdesc=on",
            "-global", "migration.send-configuration=off",
            "-object", f"{backend},id=ram,size={image.size}",
            "-kernel", image.kernel, "-initrd", image.initramfs, "-append", KERNEL_ARGUMENTS,
            "-chardev", f"socket,id=serial,fd={their_serial.fileno()}", "-serial", "chardev:serial",
            "-chardev", f"socket,id=qmp,fd={their_monitor.fileno()}", "-mon", "qmp,mode=control",
            "-qmp", f"unix:{self.qmp_socket},server=on,wait=off", *arguments,
        ]
        with serial, monitor, their_serial, their_monitor, self._log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                pass_fds=[their_serial.fileno(), their_monitor.fileno()])
            serial.settimeout(PATIENCE)
            monitor.settimeout(PATIENCE)
            self._serial = serial.makefile("rwb")
            self._monitor = monitor.makefile("rwb")
        self.pid = self.process.pid
        self.events = []
        self._or_close(self._greet)

    @classmethod
    def boot(cls, image, memory, **options):
        """Boots on the file `memory`, shared, and returns once the workload is warm."""
        guest = cls(image, f"memory-backend-file,mem-path={memory},share=on", **options)
        guest._or_close(guest._await_ready)
        return guest

    @classmethod
    def restore(cls, image, memory, state, transcript=(), arguments=(), prefix=(), run=True,
                capabilities=()):
        """Resumes a clone on a private mapping of `memory`. `prefix` may be `layerfs run --`."""
        backend = f"memory-backend-file,mem-path={memory},share=off"
        if qemu_version() >= (8, 2):
            backend += ",readonly=on,rom=off"
        guest = cls(image, backend, ["-S", "-incoming", "defer", *arguments], prefix, transcript)
        guest._or_close(lambda: guest._load_state(state, run, capabilities))
        return guest

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        for stream in self._serial, self._monitor:
            try:
                stream.close()
            except BrokenPipeError:
                pass
        self._folder.cleanup()

    def request(self, request):
        """Sends a number or "sum", and returns the guest's answer."""
        self._serial.write(f"{request}\n".encode())
        self._serial.flush()
        answer = self._read_line(self._serial)
        self.transcript.append((request, answer))
        return answer

    def check(self):
        """Raises unless every answer since the boot was right."""
        expected = self.image.answers(request for request, _ in self.transcript)
        for (request, answer), right in zip(self.transcript, expected, strict=True):
            if answer != right:
                raise AssertionError(f"the guest answered {request} with {answer!r}, not {right!r}")

    def qmp(self, command, **arguments):
        """Returns the command's result. `_` in an argument's name stands for `-`."""
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        self._monitor.write(json.dumps({"execute": command, "arguments": arguments}).encode())
        self._monitor.flush()
        while True:
            message = self._read_message()
            if "error" in message:
                raise QmpError(f"{command}: {message['error']['desc']}")
            if "return" in message:
                return message["return"]

    def status(self):
        return self.qmp("query-status")["status"]

    def await_event(self, name):
        """Takes the oldest such event off `events`."""
        while not (found := [event for event in self.events if event["event"] == name]):
            self._read_message()
        self.events.remove(found[0])
        return found[0]

    def reboot(self):
        self.qmp("set-action", reboot="reset")
        self.qmp("system_reset")
        self._await_ready()
        self.transcript.clear()

    def save_state(self, path):
        """Stops the guest and saves its devices. A booted guest's file is then its memory."""
        self.qmp("stop")
        self.qmp("xen-save-devices-state", filename=str(path), live=False)

    def migrate(self, command, **arguments):
        """Runs `migrate` or `migrate-incoming` to its end."""
        self.qmp("migrate-set-capabilities", capabilities=[{"capability": "events", "state": True}])
        self.qmp(command, **arguments)
        while (status := self.await_event("MIGRATION")["data"]["status"]) != "completed":
            if status == "failed":
                raise QmpError(f"{command} failed: {self._log.read_text()}")
        while self.status() in ("inmigrate", "finish-migrate"):
            time.sleep(0.001)

    def memory_address(self):
        """Where the guest's RAM begins in QEMU."""
        return int(self.qmp("human-monitor-command", command_line="gpa2hva 0").split()[-1], 16)

    def dump_memory(self, path):
        """Writes the stopped guest's RAM to a flat file, through a plain read of the process."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as ram, open(path, "wb") as out:
            ram.seek(self.memory_address())
            for _ in range(self.image.size >> 20):
                if (piece := ram.read(1 << 20)) == bytes(1 << 20):
                    out.seek(len(piece), os.SEEK_CUR)
                else:
                    out.write(piece)
            out.truncate()

    def memory_usage(self, field):
        """A field of smaps, such as "Pss", over the guest's RAM, in bytes."""
        start, total, inside = self.memory_address(), 0, False
        for line in Path(f"/proc/{self.pid}/smaps").read_text().splitlines():
            if mapping := re.match(r"([0-9a-f]+)-", line):
                inside = start <= int(mapping[1], 16) < start + self.image.size
            elif inside and line.startswith(f"{field}:"):
                total += int(line.split()[1]) << 10
        return total

    def _or_close(self, step):
        try:
            step()
        except BaseException:
            self.close()
            raise

    def _greet(self):
        self._read_message()
        self.qmp("qmp_capabilities")

    def _await_ready(self):
        with self._log.open("a", buffering=1) as log:
            while not (line := self._read_line(self._serial)).endswith("ready"):
                print(line, file=log)

    def _load_state(self, state, run, capabilities):
        self.qmp("migrate-set-capabilities", capabilities=capabilities)
        self.migrate("migrate-incoming", uri=f"exec:cat {shlex.quote(str(state))}")
        if run:
            self.qmp("cont")

    def _read_message(self):
        message = json.loads(self._read_line(self._monitor))
        if "event" in message:
            self.events.append(message)
        return message

    def _read_line(self, stream):
        try:
            line = stream.readline()
        except ConnectionResetError:
            line = b""
        if not line:
            raise EOFError(f"QEMU ended with {self.process.wait()}: {self._log.read_text()}")
        return line.decode(errors="replace").strip()
