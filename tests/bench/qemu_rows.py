#!/usr/bin/env python3
"""Stock QEMU and the 512 MiB Python guest: the pause of a capture, sharing, and a cold start."""

import contextlib
import os
import shlex
import time

import rows
from guest_images import REQUESTS
from harness import LAYERFS, MIB, PAGE
from qemu_guest import KERNEL_ARGUMENTS, Guest, Image
from rows import emit, evict, layerfs

COMPOSED = (LAYERFS, "run", "--")
NEW_REQUEST = 987_654
SIBLINGS = [f"sibling-{number}" for number in range(4)]


def serve(guest, first=0, count=REQUESTS):
    for request in range(first, first + count):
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


def measure_cold_start(images, scratch, name, kind, scale):
    """From before QEMU starts. The request is none of those that the first restore had."""
    image, store = Image(kind), scratch / name
    memory, state = images / f"{name}.mem", images / f"{name}.state"

    def cached():
        return answered_since(time.perf_counter(), lambda: Guest.restore(image, memory, state))

    def plain():
        evict(memory, state)
        return cached()

    @contextlib.contextmanager
    def mounted(sets=None, prefix=()):
        with rows.mounted(rows.cold(store, sets), scratch / "mnt") as mount:
            yield lambda: Guest.restore(image, mount / "tags/vm/memory", mount / "tags/vm/state", prefix=prefix)

    def ours(*arguments):
        with mounted(*arguments) as restore:
            return answered_since(time.perf_counter(), restore)

    layerfs(store, "import", memory, "vm", "--add", f"state={state}")
    with mounted() as restore, restore() as guest:
        serve(guest, count=REQUESTS * scale)
    sets = rows.learnt(store)
    times = rows.rounds({"plain": plain, "cached": cached, "second restore": lambda: ours(sets),
                         "first restore": ours, "second restore, under `run`": lambda: ours(sets, COMPOSED)})
    prefix = f"{'ten times the data: ' * (scale > 1)}QEMU's first answer"
    for row in list(times)[2:]:
        emit(f"{prefix}, {row}", "ms", times[row], "plain file", times["plain"],
             None if row == "first restore" else 0.8)
    emit(f"{prefix}, second restore", "ms", times["second restore"], "plain file in the page cache",
         times["cached"])


def measure(images, scratch):
    measure_cold_start(images, scratch, "base", "python", 1)
    measure_cold_start(images, scratch, "large", "large", 10)
    bench = Bench(images, scratch)
    with rows.mounted(bench.store, bench.mountpoint):
        bench.measure_pause()
        bench.measure_chain()
        bench.measure_sharing()
        bench.measure_dedup()


if __name__ == "__main__":
    rows.main(measure)
