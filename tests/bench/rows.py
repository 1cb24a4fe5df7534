"""What the *_rows.py programs share. Each takes the folder of guest images and prints its rows."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
import harness
import mapping

ROUNDS = int(os.environ.get("LAYERFS_BENCH_ROUNDS", "7"))


def emit(row, unit, ours, peer_name, peer, limit=None):
    """One row: samples of layerfs and of its peer, and the most that their ratio should be."""
    print(json.dumps({"row": row, "unit": unit, "ours": ours, "peer_name": peer_name,
                      "peer": peer, "limit": limit}), flush=True)


def rounds(contenders, count=ROUNDS):
    """Runs each of {name: measure} in turn, so that all meet the same noise: {name: samples}."""
    samples = {name: [] for name in contenders}
    for _ in range(count):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def run(*argv, **options):
    """Returns what the program printed."""
    options.setdefault("stdout", subprocess.PIPE)
    done = subprocess.run([str(word) for word in argv], check=True, timeout=600, **options)
    return (done.stdout or b"").decode(errors="replace")


def layerfs(store, *arguments):
    return run(harness.LAYERFS, "--store", store, "--quiet", *arguments)


def milliseconds(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return (time.perf_counter() - start) * 1000


def is_evicted(file):
    """Readahead that is still under way may bring pages back."""
    fd = os.open(file, os.O_RDONLY)
    os.fdatasync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)
    if not file.stat().st_size:
        return True
    with mapping.private_map(file) as mapped:
        return not mapping.cached_pages(mapped)


def evict(*paths):
    """Takes these files, and those below these folders, out of the page cache."""
    for path in paths:
        for file in filter(Path.is_file, [path, *path.rglob("*")] if path.is_dir() else [path]):
            harness.wait_for(lambda file=file: is_evicted(file), f"{file} to leave the page cache")


def learnt(store):
    return {record.name: record.read_bytes() for record in store.glob("learnt/*")}


def cold(store, sets=None):
    """Leaves a store out of the page cache, and with only these learnt sets, from learnt()."""
    for record in store.glob("learnt/*"):
        record.unlink()
    for name, data in (sets or {}).items():
        (store / "learnt" / name).write_bytes(data)
    evict(store)
    return store


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def mounted(store, mountpoint, *arguments):
    mountpoint.mkdir(exist_ok=True)
    try:
        layerfs(store, "mount", *arguments, mountpoint)
        yield mountpoint
        layerfs(store, "umount", mountpoint)
    finally:
        harness.force_unmount(mountpoint)


def main(measure):
    """Calls measure(images, scratch). The scratch folder is on the images' file system."""
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} IMAGES")
    images = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="layerfs-bench-", dir=images.parent) as scratch:
        measure(images, Path(scratch))
