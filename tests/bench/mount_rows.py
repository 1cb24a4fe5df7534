#!/usr/bin/env python3
"""Touching a mapped image, cold and warm, beside a plain file, squashfs and squashfuse.

Cold means a new mount, with the files behind it out of the page cache.
"""

import contextlib
import functools
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import rows
from harness import KIB, mount_status, tool
from mapping import cached_pages, private_map
from rows import emit, evict, layerfs, run

VM = """
import mmap, sys
with open(sys.argv[1]) as file:
    ram = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
for number, page in enumerate(map(int, open(sys.argv[2]))):
    if ram[page * 4096 + 8] >= 0 and number % 4 == 0:
        ram[page * 4096 + 8] ^= 1
print(flush=True)
sys.stdin.read()
"""


class Contenders:
    """Each method is a context in which the image is at the path that it yields, cold."""

    def __init__(self, image, scratch):
        self.image, self.scratch = image, scratch
        self.store, self.recorded_store = scratch / "store", scratch / "recorded"
        self.squashfs, self.mountpoint = scratch / "image.squashfs", scratch / "mnt"
        self.sums, self.sets, self.born = {}, None, None
        layerfs(self.store, "import", image, "base")

    def record(self, pages):
        shutil.copytree(self.store, self.recorded_store)
        with rows.mounted(self.recorded_store, self.mountpoint, "--record"):
            self.touch(self.mountpoint / "tags/base/memory", pages)

    def learn(self, pages):
        self.cold("ours", pages)
        self.sets = rows.learnt(self.store)

    def capture(self, pages):
        """Of a process that has touched these pages and changed a quarter, as the guest does."""
        with self.ours() as path:
            vm = subprocess.Popen([sys.executable, "-c", VM, path, pages], stdin=subprocess.PIPE,
                                  stdout=subprocess.PIPE)
            vm.stdout.readline()
            layerfs(self.store, "capture", "--pid", vm.pid, "child")
            vm.communicate()
        self.born = rows.learnt(self.store)
        layerfs(self.store, "export", "child/memory", self.scratch / "child.mem")

    @contextlib.contextmanager
    def plain(self, image=None):
        evict(image or self.image)
        yield image or self.image

    def plain_child(self):
        return self.plain(self.scratch / "child.mem")

    @contextlib.contextmanager
    def ours(self, *options, store=None, sets=None, tag="base"):
        with rows.mounted(rows.cold(store or self.store, sets), self.mountpoint, *options):
            yield self.mountpoint / "tags" / tag / "memory"

    def nolearn(self):
        return self.ours("-o", "nolearn")

    def learnt(self):
        return self.ours(sets=self.sets)

    def child(self):
        return self.ours(sets=self.born, tag="child")

    def recorded(self):
        return self.ours(store=self.recorded_store)

    @contextlib.contextmanager
    def squashed(self, mount):
        if not self.squashfs.exists():
            peers.make_squashfs(self.image, self.squashfs)
        evict(self.squashfs)
        with mount(self.squashfs, self.mountpoint):
            yield self.mountpoint / self.image.name

    def squashfuse(self):
        return self.squashed(peers.squashfuse)

    def kernel(self):
        return self.squashed(peers.kernel_squashfs)

    def touch(self, path, pages=None):
        """Returns the milliseconds, having checked that all contenders give the same words."""
        took, words = run(tool("touch_pages"), path, *([pages] if pages else [])).split()
        assert self.sums.setdefault(pages, words) == words, f"{path} has other bytes"
        return float(took)

    def cold(self, name, pages=None):
        with getattr(self, name)() as path:
            return self.touch(path, pages)

    def race(self, names, pages=None, count=rows.ROUNDS):
        return rows.rounds({name: lambda name=name: self.cold(name, pages) for name in names}, count)


def peak_mebibytes(mountpoint):
    status = mount_status(mountpoint)
    texts = (Path(f"/proc/{status[key]}/status").read_text() for key in ("worker_pid", "supervisor_pid"))
    return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) / KIB


def cached_after(contenders, pages):
    with contenders.learnt() as path:
        contenders.touch(path, pages)
        with private_map(path) as mapping:
            return len(cached_pages(mapping))


def measure_restores(contenders, first, second, size="", count=rows.ROUNDS):
    """`first` and `second` are the pages of two restores that had different requests."""
    def row(name, ours, peer_name, peer, limit=None):
        emit(size + name, "ms", ours, peer_name, peer, limit)

    contenders.record(first)
    contenders.learn(first)
    contenders.capture(first)
    same = contenders.race(["learnt", "recorded", "ours", "nolearn", "plain", "kernel"], first, count)
    other = contenders.race(["learnt", "recorded", "plain", "child", "plain_child"], second, count)
    row("second restore, same requests", same["learnt"], "plain file", same["plain"], 0.4)
    row("second restore, other requests", other["learnt"], "plain file", other["plain"], 0.6)
    row("first restore of a capture", other["child"], "plain file", other["plain_child"], 0.8)
    row("first restore of an import", same["ours"], "plain file", same["plain"], 1.0)
    row("first restore of an import", same["ours"], "kernel squashfs", same["kernel"], 0.7)
    row("first restore of an import", same["ours"], "with `nolearn`", same["nolearn"], 1.05)
    row("after `--record`, same requests", same["recorded"], "plain file", same["plain"], 0.4)
    row("after `--record`, other requests", other["recorded"], "plain file", other["plain"], 0.6)
    emit(f"{size}cached by a second restore, other requests", "pages", [cached_after(contenders, second)],
         "pages touched", [len(second.read_text().split())], 1.3)
    return same, other


def measure_cold(images, contenders):
    measure_restores(contenders, images / "working-set-1.txt", images / "working-set-2.txt")
    times = contenders.race(["ours", "plain", "kernel", "squashfuse"])
    emit("cold touch of every page", "ms", times["ours"], "kernel squashfs", times["kernel"], 1.0)
    emit("cold touch of every page", "ms", times["ours"], "squashfuse", times["squashfuse"], 1.1)
    emit("cold touch of every page", "ms", times["ours"], "plain file", times["plain"])


def measure_warm(images, contenders):
    """ext4 can cache a file in huge pages, and FUSE cannot, so a file in small ones runs too."""
    with contenders.ours() as ours, contenders.plain() as plain, \
            tempfile.NamedTemporaryFile(dir="/dev/shm") as in_tmpfs:
        paths = {"ours": ours, "plain file": plain,
                 "plain file on tmpfs": shutil.copyfile(plain, in_tmpfs.name)}
        for pages, row in ((images / "working-set-1.txt", "warm working set"),
                           (None, "warm touch of every page")):
            def typical(path, pages=pages):
                return statistics.median(contenders.touch(path, pages) for _ in range(5))

            times = rows.rounds({name: functools.partial(typical, path) for name, path in paths.items()})
            for peer in list(paths)[1:]:
                emit(row, "ms", times["ours"], peer, times[peer], 1.1)
        emit("memory of the daemon", "MiB", [peak_mebibytes(contenders.mountpoint)], "allowed",
             [32], 1.0)


def measure(images, scratch):
    contenders = Contenders(images / "base.mem", scratch)
    measure_cold(images, contenders)
    measure_warm(images, contenders)


if __name__ == "__main__":
    rows.main(measure)
