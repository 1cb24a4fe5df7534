"""Firecracker, real or firecracker_stand_in.py, and the guest of tests/pvh on its serial port."""

import http.client
import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import harness
from harness import MIB, PAGE, TIME_LIMIT

FILL, SUM, POKE, PEEK, TALLY = range(5)
NOBODY = 65534
GUEST = harness.tool("pvh_guest")
# Firecracker's first virtio device, and a place for its queue.
BALLOON, QUEUE = 0xC0001000, 8 * MIB


def real_program(name):
    """As its makers ship it, from $LAYERFS_VMMS or the PATH."""
    path = shutil.which(name, path=os.environ.get("LAYERFS_VMMS"))
    if not path or not GUEST.exists():
        harness.skip_optional(f"{name} for x86-64 is neither on the PATH nor in $LAYERFS_VMMS")
    harness.need_device("/dev/kvm")
    return path


def expected_sum(pages, seed):
    n = pages * PAGE // 8
    return seed * (n * (n + 1) * (2 * n + 1) // 3 - n * (n + 1) // 2) % 2**64


class Guest:
    """Knows what it has been made to write, as {address: (pages, seed)}."""

    def __init__(self, to_serial, from_serial):
        self.to_serial, self.from_serial = to_serial, from_serial
        self.written, self.asked, self.unread = {}, 0, b""

    def ask(self, command, address=0, count=0, seed=0):
        os.write(self.to_serial, f"{command:x} {address:x} {count:x} {seed:x}\n".encode())
        self.asked += 1
        while True:
            line, found, rest = self.unread.partition(b"\n")
            if found:
                self.unread = rest
                if line.startswith(b"="):
                    return int(line[1:], 16)
                continue
            assert select.select([self.from_serial], [], [], TIME_LIMIT)[0], "the guest is silent"
            more = os.read(self.from_serial, 4096)
            assert more, "the VMM has ended"
            self.unread += more

    def fill(self, address, pages, seed):
        self.written[address] = pages, seed
        self.ask(FILL, address, pages, seed)

    def read_scattered(self, address, pages=64):
        """Of the 16 MiB there, in no order that the mount would read ahead of."""
        for n in range(pages):
            self.ask(PEEK, address + n * 1597 % 4096 * PAGE)

    def moment(self):
        return dict(self.written), self.asked

    def check(self, moment=None):
        """Has the guest show that it is as at that moment, in its registers and its memory."""
        written, self.asked = moment or self.moment()
        self.written = dict(written)
        assert self.asked == self.ask(TALLY), "the registers are of another moment"
        for address, (pages, seed) in written.items():
            assert self.ask(SUM, address, pages) == expected_sum(pages, seed), hex(address)


class Api(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIME_LIMIT)
        self.sock.connect(self.path)

    def call(self, method, path, body=None):
        try:
            self.request(method, path, body and json.dumps(body))
            reply = self.getresponse()
            text = reply.read()
        finally:
            self.close()
        assert reply.status < 300, text
        return text and json.loads(text)


def await_api(path, probe):
    api = Api("localhost")
    api.path = str(path)

    def answers():
        try:
            return api.call("GET", probe)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
    harness.wait_for(answers, "the VMM's API")
    return api


class Firecracker(Guest):
    """self.root is its working folder, and in a jail its root."""

    def __init__(self, case, real, jailed=False, lend=None):
        name = f"vm-{len(list(case.dir.glob('vm-*')))}"
        self.root = case.dir / name
        if jailed:
            harness.need_root()
            self.root = self.root / "firecracker" / name / "root"
        self.root.mkdir(parents=True)
        if lend:
            harness.need_root()
            (self.root / "lent").mkdir()
            case.command("mount", "--bind", lend, self.root / "lent")
        self.socket = self.root / ("run/firecracker.socket" if jailed else "api.sock")
        if not real:
            argv = [sys.executable, "-B", Path(__file__).with_name("firecracker_stand_in.py"),
                    *(["/run/firecracker.socket", NOBODY] if jailed else ["api.sock"])]
        elif jailed:
            argv = [real_program("jailer"), "--id", name, "--uid", NOBODY, "--gid", NOBODY,
                    "--exec-file", real_program("firecracker"), "--chroot-base-dir", case.dir / name]
        else:
            argv = [real_program("firecracker"), "--api-sock", "api.sock"]
        self.real = real
        self.process = case.spawn(*argv, cwd=self.root, stdin=subprocess.PIPE, stderr=None)
        self.pid = self.process.pid
        super().__init__(self.process.stdin.fileno(), self.process.stdout.fileno())
        self.call = await_api(self.socket, "/").call
        if real:
            self.call("PUT", "/logger", {"level": "Off"})  # it shares the serial port's stream
        self.has_queue = False

    def boot(self, size, tracking=False, drives=()):
        if self.real:
            shutil.copy(GUEST, self.root / "guest")
        self.call("PUT", "/machine-config", {"vcpu_count": 1, "mem_size_mib": size // MIB,
                                             "track_dirty_pages": tracking})
        self.call("PUT", "/boot-source", {"kernel_image_path": "guest"})
        self.call("PUT", "/balloon", {"amount_mib": 0, "deflate_on_oom": False})
        for drive, path in drives:
            self.call("PUT", f"/drives/{drive}",
                      {"drive_id": drive, "path_on_host": path, "is_root_device": False})
        self.call("PUT", "/actions", {"action_type": "InstanceStart"})
        self.check()

    def state(self):
        return self.call("GET", "/")["state"]

    def set_state(self, state):
        self.call("PATCH", "/vm", {"state": state})

    def snapshot(self, kind):
        """Firecracker's own. Returns the arguments that import it, but for the tag."""
        self.set_state("Paused")
        self.call("PUT", "/snapshot/create", {"snapshot_type": kind, "snapshot_path": "vm.state",
                                              "mem_file_path": "vm.mem"})
        self.set_state("Resumed")
        return "--add", f"state={self.root / 'vm.state'}", self.root / "vm.mem"

    def inflate(self, address, pages):
        """Gives those pages to the balloon, as its driver would. Once for each guest."""
        available, used, numbers = QUEUE + PAGE, QUEUE + 2 * PAGE, QUEUE + 3 * PAGE
        writes = [(BALLOON + register, value) for register, value in (
            (0x70, 1), (0x70, 3), (0x24, 1), (0x20, 1), (0x70, 11),  # virtio 1.0
            (0x30, 1), (0x38, 16), (0x80, QUEUE + 4 * PAGE), (0x90, QUEUE + 5 * PAGE),
            (0xA0, QUEUE + 6 * PAGE), (0x44, 1),
            (0x30, 0), (0x38, 16), (0x80, QUEUE), (0x90, available), (0xA0, used), (0x44, 1),
            (0x70, 15))]
        writes += [(numbers + 4 * n, address // PAGE + n) for n in range(pages)]
        writes += [(QUEUE, numbers), (QUEUE + 8, 4 * pages), (available, 1 << 16), (BALLOON + 0x50, 0)]
        for where, value in writes:
            self.ask(POKE, where, value)
        harness.wait_for(lambda: self.ask(PEEK, used) >> 16, "the balloon")
        self.written[address] = pages, 0
