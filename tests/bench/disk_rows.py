#!/usr/bin/env python3
"""A clone's disk, beside a raw file and a qcow2 overlay that qemu-storage-daemon exports by FUSE.

Warm is a disk that other VMs have read before. Cold is a new mount, with the files behind it out of
the page cache.
"""

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import subprocess

import rows
from harness import BUILD, GIB, LAYERFS, MIB, prose, wait_for
from qemu_guest import Guest, Image
from qemu_rows import pause_of
from rows import emit, evict, layerfs, milliseconds, run

DISK_BYTES = 256 * MIB
# In this order: the first two read what the snapshot has, and the last two what was written.
JOBS = [("4 KiB random reads", "randread", "4k", 16 * MIB),
        ("1 MiB sequential reads", "read", "1m", DISK_BYTES),
        ("4 KiB random writes", "randwrite", "4k", 16 * MIB),
        ("1 MiB sequential writes", "write", "1m", DISK_BYTES),
        ("4 KiB random reads of written blocks", "randread", "4k", 16 * MIB),
        ("1 MiB sequential reads of written blocks", "read", "1m", DISK_BYTES)]
names = (f"clone-{number}" for number in itertools.count())


def fio(path, mode, block, amount, is_direct):
    """Microseconds for each block."""
    job = json.loads(run("fio", "--name=job", f"--filename={path}", f"--rw={mode}", f"--bs={block}",
                         f"--size={DISK_BYTES}", f"--io_size={amount}", f"--direct={int(is_direct)}",
                         "--invalidate=0", "--fallocate=none", "--output-format=json"))["jobs"][0]
    assert job["error"] == 0
    return 1e6 / job["write" if "write" in mode else "read"]["iops"]


@contextlib.contextmanager
def clone(store, mnt):
    name = next(names)
    layerfs(store, "clone", "base", name)
    yield mnt / "clones" / name / "disks/root"
    layerfs(store, "rm", "--clone", name)


@contextlib.contextmanager
def qcow2(image, scratch):
    overlay, export = scratch / "overlay.qcow2", scratch / "export"
    run("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", image, overlay)
    export.touch()
    daemon = subprocess.Popen([
        "qemu-storage-daemon", "--blockdev",
        f"driver=qcow2,node-name=disk,file.driver=file,file.filename={overlay}", "--export",
        f"type=fuse,id=export,node-name=disk,mountpoint={export},writable=on"])
    try:
        wait_for(lambda: export.stat().st_size, "the export")
        yield export
    finally:
        daemon.terminate()
        daemon.wait()


@contextlib.contextmanager
def raw(image, scratch):
    yield shutil.copyfile(image, scratch / "copy.raw")
    (scratch / "copy.raw").unlink()


def report(prefix, jobs, times):
    for number, (row, *_) in enumerate(jobs):
        ours, overlay, plain = ([sample[number] for sample in samples] for samples in times.values())
        emit(f"{prefix} disk: {row}", "us", ours, "qcow2 overlay", overlay, 1.0)
        emit(f"{prefix} disk: {row}", "us", ours, "raw file", plain)


def run_jobs(context, jobs, is_direct=True):
    """O_DIRECT passes by the cache of a FUSE file, and leaves that of the file behind it."""
    with context as path:
        return [fio(path, *job[1:], is_direct) for job in jobs]


def measure_warm(store, image, scratch):
    with rows.mounted(store, scratch / "mnt") as mnt:
        run_jobs(clone(store, mnt), [JOBS[1]] * 2)
        image.read_bytes()
        report("warm", JOBS, rows.rounds({
            "ours": lambda: run_jobs(clone(store, mnt), JOBS),
            "qcow2": lambda: run_jobs(qcow2(image, scratch), JOBS),
            "raw": lambda: run_jobs(raw(image, scratch), JOBS, False)}))


def measure_cold(store, image, scratch, jobs):
    def ours():
        evict(store)
        with rows.mounted(store, scratch / "mnt", "-o", "nolearn,noprefetch") as mnt:
            return run_jobs(clone(store, mnt), jobs)

    def peer(context, is_direct):
        evict(image)
        return run_jobs(context, jobs, is_direct)

    report("cold", jobs, rows.rounds({"ours": ours,
                                      "qcow2": lambda: peer(qcow2(image, scratch), True),
                                      "raw": lambda: peer(contextlib.nullcontext(image), False)}))


@contextlib.contextmanager
def library_call(store, tag):
    """Yields a function that makes a clone, as a control plane does."""
    library = ctypes.CDLL(str(next(BUILD.rglob("liblayerfs.so"))))
    opened, snapshot = ctypes.c_void_p(), ctypes.c_void_p()

    def create():
        assert library.layerfs_snapshot_open(opened, tag.encode(), ctypes.byref(snapshot), None) == 0
        assert library.layerfs_clone_create(snapshot, next(names).encode(), None, None) == 0
        library.layerfs_snapshot_close(snapshot)

    assert library.layerfs_store_open(bytes(store), ctypes.byref(opened), None) == 0
    yield create
    library.layerfs_store_close(opened)


def measure_making(store, scratch):
    for size in (GIB, 1024 * GIB):
        with open(scratch / "sparse.raw", "wb") as file:
            file.write(prose(MIB))
            file.truncate(size)
        layerfs(store, "import", scratch / "memory", "sized", "--add", f"disks/root={file.name}")
        with library_call(store, "sized") as create:
            times = rows.rounds({
                "library": lambda: milliseconds(create),
                "command": lambda: milliseconds(layerfs, store, "clone", "sized", next(names))}, 21)
        for way, samples in times.items():
            emit(f"making a clone of {size // GIB} GiB, {way}", "ms", samples, "allowed", [10], 1.0)


def measure_checkpoint(scratch):
    """A running Linux guest. The writes, which do not compress, come from QEMU's monitor."""
    store, disk, noise, image = scratch / "machine", scratch / "large.raw", scratch / "noise", Image(machine="q35")
    arguments = ["-drive", f"file={disk},format=raw,if=virtio"]
    with open(disk, "wb") as file:
        for piece in range(256):
            os.pwrite(file.fileno(), prose(MIB, piece), piece * 40 * MIB)
        file.truncate(10 * GIB)
    with Guest.boot(image, scratch / "ram", arguments=arguments) as guest:
        layerfs(store, "capture", "--qmp", guest.qmp_socket, "vm")
    pauses, sizes = [], []
    with rows.mounted(store, scratch / "mnt", "-o", "nolearn"), Guest(
            image, "memory-backend-ram", arguments, [LAYERFS, "--store", store, "restore", "vm", "--"]) as guest:
        wait_for(lambda: guest.status() == "running", "the guest")
        for step in range(9):
            noise.write_bytes(os.urandom(MIB))
            guest.qmp("human-monitor-command", command_line=f'qemu-io virtio0 "write -s {noise} {step}G 1M"')
            before = rows.stored_bytes(store / "layers")
            pauses.append(pause_of(guest, lambda: layerfs(store, "capture", "--qmp", guest.qmp_socket, "vm")))
            sizes.append((rows.stored_bytes(store / "layers") - before) / MIB)
    row = "checkpoint of a 10 GiB disk with 1 MiB written"
    emit(f"{row}: pause", "ms", pauses, "allowed", [50], 1.0)
    emit(f"{row}: stored", "MiB", sizes, "allowed", [1.5], 1.0)


def measure(_images, scratch):
    store, image = scratch / "store", scratch / "disk.raw"
    with open(image, "wb") as file:
        for piece in range(DISK_BYTES // MIB):
            file.write(prose(MIB, piece))
    (scratch / "memory").touch()
    layerfs(store, "import", scratch / "memory", "base", "--add", f"disks/root={image}")
    measure_making(store, scratch)
    measure_checkpoint(scratch)
    for job in JOBS[:2]:
        measure_cold(store, image, scratch, [job])
    measure_warm(store, image, scratch)


if __name__ == "__main__":
    rows.main(measure)
