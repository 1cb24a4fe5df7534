"""tests/jailed/jailed_vmm.c, seen from outside."""

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path

import harness
from harness import PAGE, noise, patched

STATUS_FIELDS = ("SigBlk", "SigIgn", "SigCgt", "Seccomp", "Seccomp_filters", "NoNewPrivs", "Uid",
                 "TracerPid")


def scattered(data, runs, seed):
    """`data` with that many single pages changed, evenly spread."""
    step = len(data) // PAGE // runs
    return patched(data, {n * step * PAGE: noise(PAGE, seed * runs + n) for n in range(runs)})


def mappings(pid, start=0, end=1 << 64):
    """The mappings in that range, each a dictionary of what smaps says."""
    found = []
    for block in re.split(r"(?m)^(?=[0-9a-f]+-[0-9a-f]+ )", Path(f"/proc/{pid}/smaps").read_text())[1:]:
        head, *lines = block.splitlines()
        span, rights, _, _, _, *path = head.split(None, 5)
        low, high = (int(number, 16) for number in span.split("-"))
        if low < end and high > start:
            fields = {key: value.split() for key, value in (line.split(":") for line in lines)}
            found.append({"start": low, "end": high, "rights": rights, "path": "".join(path),
                          "flags": set(fields["VmFlags"]),
                          "private": int(fields["Anonymous"][0]) * 1024,
                          "resident": int(fields["Rss"][0]) * 1024})
    return found


def status_of(task):
    return dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())


def kill_session(leader, number):
    """For a child that was started in a session of its own."""
    for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, number)


def private_bytes(pid, start, length):
    return sum(mapping["private"] for mapping in mappings(pid, start, start + length))


def cached_bytes(mnt, patterns=("snapshots/*/memory", "layers/*/*")):
    """What the page cache holds of a mount's memories and layers."""
    files = {path.stat().st_ino: path for pattern in patterns
             for path in mnt.glob(pattern) if path.stat().st_size}
    total = 0
    for path in files.values():
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
            states = ctypes.create_string_buffer(-(-len(view) // PAGE))
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
            assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), states) == 0
            total += states.raw.count(1) * PAGE
    return total


class JailedVmm:
    def __init__(self, memory, jail, *mode):
        self.process = subprocess.Popen([harness.tool("jailed_vmm"), memory, jail, *mode], bufsize=0,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid, self.size = self.process.pid, os.stat(memory).st_size
        self.address = int(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        harness.stop(self.process)

    def ask(self, letter):
        self.process.stdin.write(letter.encode())
        answer = self.process.stdout.readline()
        assert answer, f"the VMM has ended with {self.process.wait()}"
        return int(answer)

    def read(self):
        with open(f"/proc/{self.pid}/mem", "rb") as memory:
            memory.seek(self.address)
            return memory.read(self.size)

    def halt_and_expect(self, data):
        """Halts its writes, and returns `data` with them."""
        self.ask("h")
        self.process.stdin.write(b"d")
        words, expected = b"", bytearray(data)
        while len(words) < self.size // PAGE * 8:
            words += self.process.stdout.read(self.size // PAGE * 8 - len(words))
        for byte in range(8):
            expected[byte::PAGE] = words[byte::8]
        return bytes(expected)

    def outside_state(self):
        """All that a remap must leave as it was. An anchor is the one mapping that it may add."""
        proc = Path(f"/proc/{self.pid}")
        threads = {task.name: [line for line in (task / "status").read_text().splitlines()
                               if line.startswith(STATUS_FIELDS)] + [(task / "children").read_text()]
                   for task in (proc / "task").iterdir()}
        others, code = [], b""
        for line in (proc / "maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            if line.endswith("[vdso]"):
                with open(proc / "mem", "rb") as memory:
                    code = os.pread(memory.fileno(), end - start, start)
            if not self.address <= start < self.address + self.size and int(line.split()[2], 16) < 1 << 60:
                others.append(line)
        return threads, sorted(os.listdir(proc / "fd")), others, hash(code)
