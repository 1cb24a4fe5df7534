#!/usr/bin/env python3
"""Stock QEMU and the 512 MiB Python guest: the pause of a capture, sharing, and a cold start."""

import contextlib
import functools
import os
import shlex
import shutil
import time

import rows
from guest_images import REQUESTS
from harness import LAYERFS, MIB, PAGE
from qemu_guest import KERNEL_ARGUMENTS, Guest, Image
from rows import emit, evict, layerfs

COMPOSED = (LAYERFS, "run", "--")
NEW_REQUEST = 987_654
SIBLINGS = [f"sibling-{number}" for number in range(4)]


def serve(guest, first=0):
    for request in range(first, first + REQUESTS):
        guest.request(request)


def answered_since(start, restore, request=NEW_REQUEST):
    """The milliseconds until a guest from restore() has answered, and rightly so."""
    with restore() as guest:
        guest.request(request)
        took = (time.perf_counter() - start) * 1000
        guest.check()
    return took


def pause_of(guest, action):
    """The milliseconds from STOP to RESUME, by QEMU's clock."""
    guest.status()
    guest.events.clear()
    action()
    stop, resume = (guest.await_event(name)["timestamp"] for name in ("STOP", "RESUME"))
    return ((resume["seconds"] - stop["seconds"]) * 1e3 +
            (resume["microseconds"] - stop["microseconds"]) / 1e3)


class Bench:
    def __init__(self, images, scratch):
        self.images, self.scratch, self.image = images, scratch, Image("python")
        self.store, self.mountpoint = scratch / "store", scratch / "mnt"
        layerfs(self.store, "import", images / "base.mem", "base", "--add",
                f"state={images}/base.state")

    def restore(self, tag="base", **options):
        folder = self.mountpoint / "tags" / tag
        return Guest.restore(self.image, folder / "memory", folder / "state", **options)

    def restore_plain(self):
        return Guest.restore(self.image, self.images / "base.mem", self.images / "base.state")

    def capture(self, guest, tag):
        layerfs(self.store, "capture", "--qmp", guest.qmp_socket, tag)

    def capture_pause(self, prefix=()):
        with self.restore(prefix=prefix) as guest:
            serve(guest)
            return pause_of(guest, lambda: self.capture(guest, "paused"))

    def migrate_pause(self):
        """At its best: stopped, unthrottled, from a plain file that is cached, and not synced."""
        stream = self.scratch / "stream"

        def migrate():
            guest.qmp("stop")
            guest.migrate("migrate", uri=f"exec:cat >{shlex.quote(str(stream))}")
            guest.qmp("cont")

        with self.restore_plain() as guest:
            serve(guest)
            guest.qmp("migrate-set-parameters", max_bandwidth=1 << 40)
            took = pause_of(guest, migrate)
        stream.unlink()
        return took

    def measure_pause(self):
        self.migrate_pause()
        times = rows.rounds({"flat": self.capture_pause, "migrate": self.migrate_pause,
                             "composed": lambda: self.capture_pause(COMPOSED)})
        for row, name in ("QEMU's pause for a capture", "flat"), ("the same under run", "composed"):
            emit(row, "ms", times[name], "unthrottled migrate", times["migrate"], 0.1)

    def five_pauses(self, image):
        """The writes come from outside, to RAM that the guest's kernel leaves alone."""
        folder = self.mountpoint / "tags/idle"
        with Guest.restore(image, folder / "memory", folder / "state") as guest, \
                open(f"/proc/{guest.pid}/mem", "r+b", 0) as memory:
            answer = guest.qmp("human-monitor-command", command_line=f"gpa2hva {128 * MIB:#x}")
            memory.seek(int(answer.split()[-1], 16))
            pauses = []
            for _ in range(5):
                memory.write(os.urandom(16 * MIB))
                pauses.append(pause_of(guest, lambda: self.capture(guest, "chained")))
            return pauses

    def measure_chain(self):
        image, reserve = Image(mebibytes=512), ["-append", KERNEL_ARGUMENTS + " memmap=80M$128M"]
        with Guest.boot(image, self.scratch / "idle.mem", arguments=reserve) as guest:
            self.capture(guest, "idle")
        pauses = [self.five_pauses(image) for _ in range(rows.ROUNDS)]
        emit("QEMU's pause for the fifth capture of 16 MiB", "ms", [five[4] for five in pauses],
             "the first", [five[0] for five in pauses], 1.5)

    def pss(self, tags, prefix=()):
        with contextlib.ExitStack() as stack:
            guests = [stack.enter_context(self.restore(tag, prefix=prefix)) for tag in tags]
            for number, guest in enumerate(guests):
                serve(guest, 1000 * number)
            return sum(guest.memory_usage("Pss") for guest in guests) / MIB

    def measure_sharing(self):
        for number, tag in enumerate(SIBLINGS):
            with self.restore() as guest:
                serve(guest, 10_000 * number)
                self.capture(guest, tag)
        sizes = rows.rounds({"clones": lambda: self.pss(SIBLINGS[:1] * 4),
                             "composed": lambda: self.pss(SIBLINGS, COMPOSED),
                             "flat": lambda: self.pss(SIBLINGS)}, min(rows.ROUNDS, 3))
        emit("RAM of 4 QEMU siblings under run", "MiB", sizes["composed"], "4 clones of one",
             sizes["clones"], 1.1)
        emit("RAM of 4 QEMU siblings on flat files", "MiB", sizes["flat"], "4 clones of one",
             sizes["clones"])

    def pages_of_second_boot(self, *options):
        layerfs(self.store, "import", self.images / "second-boot.mem", "second", "--parent", "base",
                *options)
        top = max((self.mountpoint / "tags/second/LAYERS/memory").iterdir())
        return (top / "pages").stat().st_size // PAGE

    def measure_dedup(self):
        emit("a second boot, with --dedup", "pages", [self.pages_of_second_boot("--dedup")],
             "without", [self.pages_of_second_boot()], 0.8)

    def first_answer(self, restore):
        """From before QEMU starts. The request is not one that was recorded."""
        return answered_since(time.perf_counter(), restore)

    def cold_plain(self):
        evict(self.images / "base.mem", self.images / "base.state")
        return self.first_answer(self.restore_plain)

    def cold(self, store, prefix=()):
        evict(store)
        with rows.mounted(store, self.mountpoint):
            return self.first_answer(functools.partial(self.restore, prefix=prefix))

    def measure_cold_start(self):
        recorded = self.scratch / "recorded"
        shutil.copytree(self.store, recorded)
        with rows.mounted(recorded, self.mountpoint, "--record"), self.restore() as guest:
            serve(guest)
        times = rows.rounds({"plain": self.cold_plain, "flat": lambda: self.cold(recorded),
                             "composed": lambda: self.cold(recorded, COMPOSED),
                             "unrecorded": lambda: self.cold(self.store)})
        for row, name, limit in (("QEMU, cold, to the first answer, recorded", "flat", 1.0),
                                 ("the same under run", "composed", 1.0),
                                 ("the same, nothing recorded", "unrecorded", None)):
            emit(row, "ms", times[name], "plain file", times["plain"], limit)


def measure(images, scratch):
    bench = Bench(images, scratch)
    bench.measure_cold_start()
    with rows.mounted(bench.store, bench.mountpoint):
        bench.measure_pause()
        bench.measure_chain()
        bench.measure_sharing()
        bench.measure_dedup()


if __name__ == "__main__":
    rows.main(measure)
