"""tests/jailed/jailed_vmm.c, seen from outside."""

import contextlib
import ctypes
import mmap
import os
import re
import signal
import subprocess
import tempfile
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


def new_cgroup(case):
    """One below ours in the unified hierarchy, or None."""
    own = re.search(r"(?m)^0::(.*)", Path("/proc/self/cgroup").read_text())
    for root in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified") if own else ():
        if os.access(f"{root}{own[1]}/cgroup.threads", os.W_OK):
            cgroup = Path(tempfile.mkdtemp(prefix="layerfs-test-", dir=root + own[1]))
            case.addCleanup(remove_cgroup, cgroup)
            return cgroup
    return None


def remove_cgroup(cgroup):
    (cgroup / "cgroup.kill").write_text("1")
    harness.wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "an empty cgroup")
    cgroup.rmdir()


class Killer:
    """Starts layerfs, and kills all that shares its session, its cgroup or its name, or descends from it."""

    def __init__(self, case):
        self.case, self.cgroup = case, new_cgroup(case)
        self.name = Path(tempfile.mkdtemp(dir=case.dir)) / "layerfs"
        self.name.symlink_to(harness.LAYERFS)

    def spawn(self, *arguments):
        return self.case.spawn(self.name, *arguments, start_new_session=True,
                               preexec_fn=lambda: self.cgroup and (self.cgroup / "cgroup.procs").write_text("0"))

    def family_of(self, leader):
        family, parents = set(), {}
        for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
            with contextlib.suppress(OSError):
                name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
                state, parent, _, session = rest.split()[:4]
                parents[pid] = int(parent)
                if int(session) == leader or (
                        name.endswith((b"layerfs", b"-guard")) and state != b"Z"
                        and Path(f"/proc/{pid}/cmdline").read_bytes().startswith(bytes(self.name))):
                    family.add(pid)
        while more := {pid for pid, parent in parents.items() if parent in family} - family:
            family |= more
        return family

    def kill(self, process, number):
        for pid in sorted(self.family_of(process.pid), reverse=True):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if self.cgroup and number == signal.SIGKILL:
                (self.cgroup / "cgroup.kill").write_text("1")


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
