#!/usr/bin/env python3
"""Usage: guest_images.py DIR

Makes the benchmarks' inputs from a 512 MiB Linux guest with a warmed Python heap, unless DIR has
them already:

base.mem, base.state  its memory and its devices, once it is warm
clone.mem             the memory of a clone of that after 50 requests
large.mem, .state     the same as base, with ten times the RAM and the heap
second-boot.mem       the memory of another boot of the same guest
working-set-N.txt     the pages that restore N touched for 50 requests, in order of first touch
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
from qemu_guest import BUILD, Guest, Image

REQUESTS = 50


def boot(image, memory, state):
    memory.unlink(missing_ok=True)
    with Guest.boot(image, memory) as guest:
        guest.save_state(state)


def run_clone(image, folder, number, prefix=()):
    """Returns a clone that has answered requests of its own and is stopped."""
    clone = Guest.restore(image, folder / "base.mem", folder / "base.state", prefix=prefix)
    for request in range(REQUESTS):
        clone.request(number * 1000 + request)
    clone.qmp("stop")
    return clone


def log_working_set(image, folder, number):
    logged = ["env", f"LD_PRELOAD={BUILD}/tests/libtouch_log.so",
              f"TOUCH_LOG_MEMORY={folder}/base.mem", f"TOUCH_LOG={folder}/working-set-{number}.txt"]
    with run_clone(image, folder, number, logged) as clone:
        clone.check()


def make_images(folder):
    if (folder / "second-boot.state").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    image = Image("python")
    boot(image, folder / "base.mem", folder / "base.state")
    for number in 1, 2:
        log_working_set(image, folder, number)
    with run_clone(image, folder, 1) as clone:
        clone.dump_memory(folder / "clone.mem")
    boot(Image("large"), folder / "large.mem", folder / "large.state")
    boot(image, folder / "second-boot.mem", folder / "second-boot.state")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    make_images(Path(sys.argv[1]).resolve())
