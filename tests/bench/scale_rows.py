"""Deep stacks, huge files and crowded stores. The stores are in RAM, so that no disk sets the pace."""

import contextlib
import itertools
import os
import resource
import statistics
import tempfile
from pathlib import Path

import rows
from mount_rows import peak_mebibytes as daemon_mebibytes
from store_rows import peak_mebibytes as command_mebibytes

import crowd
import harness
from harness import GIB, KIB, MIB, PAGE
from jailed import JailedVmm

DEPTH, SNAPSHOTS, MAPPERS = 4096, 10000, 500


def fill(store, *arguments):
    rows.run(harness.tool("fill_store"), *arguments, env={**os.environ, "LAYERFS_STORE": store})


def cpu_milliseconds(store, *arguments):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    rows.layerfs(store, *arguments)
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) * 1000


def touch_once_open(store, mountpoint, tag):
    """Each time on a new mount, so that nothing but the resolved stack is at hand."""
    with rows.mounted(store, mountpoint), open(mountpoint / "tags" / tag / "memory", "rb") as held:
        return float(rows.run(harness.tool("touch_pages"), held.name).split()[0])


def measure_depth(scratch):
    store, image = scratch / "deep", scratch / "deep.mem"
    image.write_bytes(harness.prose(DEPTH * PAGE))
    fill(store, "stack", image, DEPTH)
    rows.layerfs(store, "import", image, "flat")
    times = rows.rounds({tag: lambda tag=tag: touch_once_open(store, scratch / "mnt", tag)
                         for tag in ("stack", "flat")})
    rows.emit("cold touch of 4,096 deltas, once open", "ms", times["stack"], "one layer",
              times["flat"], 1.2)


@contextlib.contextmanager
def checkpoints(scratch):
    """Yields a function that has a process write one new page before each of so many captures."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    store, pages = folder / "store", (n * 7919 % (256 * MIB // PAGE) for n in itertools.count())
    with open(folder / "image", "wb") as file:
        file.truncate(256 * MIB)
    rows.layerfs(store, "import", folder / "image", "base")

    def stored():
        return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())

    def mean_costs(count):
        before, total = stored(), 0
        for page in itertools.islice(pages, count):
            os.pwrite(ram.fileno(), harness.noise(PAGE, page), vmm.address + page * PAGE)
            total += rows.milliseconds(rows.layerfs, store, "capture", "--pid", vmm.pid, "chain")
        return total / count, (stored() - before) / count / KIB

    with rows.mounted(store, folder / "mnt") as mountpoint, \
            JailedVmm(mountpoint / "tags/base/memory", "-") as vmm, \
            open(f"/proc/{vmm.pid}/mem", "wb", buffering=0) as ram:
        yield mean_costs


def measure_chain(scratch):
    """The means of captures 5 to 36 and 1,745 to 2,256, by turns. Both spans have all their merges."""
    early, late = [], []
    with checkpoints(scratch) as old:
        old(2000 - 256)
        for _ in range(8):
            with checkpoints(scratch) as young:
                young(4)
                early.append(young(32))
            late.append(old(64))
    for n, (what, unit) in enumerate((("time", "ms"), ("stored", "KiB"))):
        ours, theirs = ([statistics.mean(costs[n] for costs in spans)] for spans in (late, early))
        rows.emit(f"the 2,000th one-page checkpoint: {what}", unit, ours, "the 20th", theirs, 2)


def measure_tebibyte(scratch):
    image = scratch / "huge.mem"
    with open(image, "wb") as file:
        os.pwrite(file.fileno(), harness.noise(PAGE), 1024 * GIB - PAGE)
    peaks = []

    def import_mount_and_read():
        store = tempfile.mkdtemp(dir=scratch)
        peak = command_mebibytes(harness.LAYERFS, "--store", store, "import", image, "huge")
        with rows.mounted(store, scratch / "mnt") as mountpoint:
            with open(mountpoint / "tags/huge/memory", "rb") as file:
                assert os.pread(file.fileno(), PAGE, 1024 * GIB - PAGE) == harness.noise(PAGE)
            peaks.append(max(peak, daemon_mebibytes(mountpoint)))

    times = [rows.milliseconds(import_mount_and_read) for _ in range(rows.ROUNDS)]
    rows.emit("sparse 1 TiB: import, mount, read a page", "ms", times, "allowed", [1000], 1)
    rows.emit("sparse 1 TiB: own memory", "MiB", peaks, "allowed", [64], 1)


class Crowd:
    base = harness.patched(bytes(MIB), {MIB - 8 * PAGE: harness.noise(8 * PAGE)})

    def __init__(self, scratch, divisor):
        self.store, self.mountpoint = scratch / f"crowd-{divisor}", scratch / "mnt"
        self.mappers = MAPPERS // divisor
        (scratch / "base.mem").write_bytes(self.base)
        rows.layerfs(self.store, "import", scratch / "base.mem", "base")
        fill(self.store, "siblings", "base", SNAPSHOTS // divisor)

    def costs(self):
        with rows.mounted(self.store, self.mountpoint) as mountpoint:
            os.listdir(mountpoint / "tags")
            with crowd.mappers(mountpoint, self.mappers, self.base):
                costs = {(f"`{command}`", "ms of CPU"): cpu_milliseconds(self.store, *command.split())
                         for command in ("ls", "ls --tree", "du", "gc", "verify")}
            worker = harness.mount_status(mountpoint)["worker_pid"]
            return {**costs, ("the mount", "ms of CPU"): crowd.cpu_seconds(worker) * 1000,
                    ("its memory", "MiB"): daemon_mebibytes(mountpoint)}


def measure_crowd(scratch):
    costs = rows.rounds({divisor: Crowd(scratch, divisor).costs for divisor in (1, 10)})
    for key in costs[1][0]:
        whole, tenth = ([sample[key] for sample in costs[divisor]] for divisor in (1, 10))
        rows.emit(f"10,000 snapshots, 500 mappers: {key[0]}", key[1], whole, "a tenth of both",
                  tenth, 12)


def measure(images, scratch):
    crowd.limit_descriptors()
    with tempfile.TemporaryDirectory(prefix="layerfs-bench-", dir="/dev/shm") as in_ram:
        for part in measure_depth, measure_chain, measure_tebibyte, measure_crowd:
            part(Path(in_ram))


if __name__ == "__main__":
    rows.main(measure)
