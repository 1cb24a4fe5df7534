"""Writers, gc, compress and readers at random beside one mount.

LAYERFS_STRESS_SECONDS=600 makes it the long run.
"""

import collections
import concurrent.futures
import contextlib
import functools
import os
import random
import threading
import time

import crowd
import harness
import mapping
import readers
import stores
from harness import MIB, PAGE
from stand_in import StandIn

SECONDS = float(os.environ.get("LAYERFS_STRESS_SECONDS", 2))
PAGES = 300  # more than one batch, so that commands use their threads
COMPRESSIONS = ["none", "zstd", "zstd:3"]


@functools.cache
def page(number):
    """A snapshot's content is a tuple of these numbers."""
    return harness.prose(PAGE, number) if number else bytes(PAGE)


def flat(content):
    return b"".join(map(page, content))


class Actor:
    """Does each of its actions once, then any of them until the time is up."""

    def __init__(self, case, name):
        self.case, self.name, self.rng = case, name, random.Random(name)
        self.done = collections.Counter()

    def run(self, actions):
        try:
            for action in actions:
                action()
            while not self.case.stopping.is_set():
                action = self.rng.choice(actions)
                action()
                self.done[action.__name__] += 1
        finally:
            self.case.stopping.set()

    def any_snapshot(self):
        """One of the latest, whether or not it is still there."""
        return self.rng.choice(self.case.history[-12:])

    def unless_gone(self, *arguments):
        done = self.case.layerfs(*arguments, status=None)
        if done.returncode != 0:
            self.case.assertRegex(done.stderr, r"no snapshot \S+ in store", arguments)
        return done.returncode == 0 and done.stdout.strip().removeprefix(harness.ID_PREFIX)


class Writer(Actor):
    """Only it moves its tags, so it knows what each must hold at all times."""

    def __init__(self, case, name):
        super().__init__(case, name)
        self.vmm, self.tags = StandIn(case), {}
        content = tuple(self.rng.choice([0, number]) for number in range(PAGES))
        self.note(tag := self.any_tag(), case.import_bytes(flat(content), tag), content)

    def note(self, tag, snapshot, content):
        self.case.assertEqual(self.case.contents.setdefault(snapshot, content), content)
        self.case.history.append(snapshot)
        self.tags[tag] = snapshot

    def any_tag(self):
        return f"{self.name}-{self.rng.randrange(4)}"

    def own(self):
        tag, snapshot = self.rng.choice(sorted(self.tags.items()))
        return tag, self.case.contents[snapshot]

    def changed(self, content):
        content = list(content)
        for at in self.rng.sample(range(PAGES), self.rng.choice([0, 1, 8, 40])):
            content[at] = self.rng.choice([0, self.rng.randrange(2 * PAGES)])
        return tuple(content)

    def import_delta(self):
        parent, tag = self.any_snapshot(), self.any_tag()
        content = self.changed(self.case.contents[parent])
        if snapshot := self.unless_gone(
                "import", self.case.file(self.name, flat(content)), tag, "--parent", parent,
                "--compress", self.rng.choice(COMPRESSIONS), *self.rng.choice([[], ["--dedup"]])):
            self.note(tag, snapshot, content)

    def capture(self):
        (parent, before), tag = self.own(), self.any_tag()
        ram = self.vmm.map_file(self.case.mountpoint / "tags" / parent / "memory")
        content = self.changed(before)
        for at, (old, new) in enumerate(zip(before, content)):
            if old != new:
                self.vmm.write(ram + at * PAGE, page(new))
        # Now only the mapping may keep the parent.
        self.case.layerfs("rm", parent)
        del self.tags[parent]
        self.note(tag, self.case.snapshot("capture", "--pid", self.vmm.pid, tag), content)
        self.vmm.libc("munmap", ram, PAGES * PAGE)

    def revive(self):
        snapshot, tag = self.any_snapshot(), self.any_tag()
        if self.unless_gone("tag", snapshot, tag) is not False:
            self.tags[tag] = snapshot

    def flatten(self):
        (source, content), tag = self.own(), self.any_tag()
        self.note(tag, self.case.snapshot("flatten", source, tag), content)

    def check(self):
        tag, content = self.own()
        self.case.assert_same_bytes(self.case.exported(tag), flat(content))

    def __call__(self):
        self.run([self.import_delta, self.import_delta, self.capture, self.capture, self.revive,
                  self.flatten, self.check])


class Janitor(Actor):
    def gc(self):
        self.case.layerfs("gc")

    def compress(self):
        self.unless_gone("compress", self.any_snapshot(), self.rng.choice(COMPRESSIONS))

    def verify(self):
        self.case.layerfs("verify")

    def __call__(self):
        self.run([self.gc, self.gc, self.gc, self.compress, self.compress, self.verify])


class Reader(Actor):
    """Keeps a few snapshots mapped long after their tags have gone."""

    def map_another(self):
        snapshot = self.any_snapshot()
        path = self.case.mountpoint / "snapshots" / snapshot / "memory"
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            mapping.drop_cache(path)
            read = stack.enter_context(self.rng.choice([readers.by_mmap, readers.by_read])(path))
            self.held.append((stack.pop_all(), read, self.case.contents[snapshot]))
        if len(self.held) > 16:
            self.held.pop(self.rng.randrange(16))[0].close()
        self.case.stopping.wait(0.005)  # leaves time for the writers

    def read(self):
        for _, read, content in self.rng.sample(self.held, min(2, len(self.held))):
            at = self.rng.randrange(PAGES)
            self.case.assert_same_bytes(read(at * PAGE, PAGE), page(content[at]))

    def __call__(self):
        self.held = []
        try:
            self.run([self.map_another, self.read])
        finally:
            for stack, _, _ in self.held:
                stack.close()


class Stress(stores.MemoryCase):
    def run_all(self, actors, seconds):
        self.stopping = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(len(actors)) as pool:
            running = [pool.submit(actor) for actor in actors]
            self.stopping.wait(seconds)
            self.stopping.set()
        for future in running:
            future.result()

    def settled_usage(self, worker, writers):
        """Once nothing is open, gc leaves just what the tags name."""
        tagged = {snapshot for writer in writers for snapshot in writer.tags.values()}
        harness.wait_for(
            lambda: self.layerfs("gc") and set(os.listdir(self.store / "snapshots")) == tagged,
            "gc to leave just the tagged snapshots")
        return crowd.descriptors(worker), crowd.memory_bytes(worker, "RssAnon")

    def test_nothing_is_lost_wrong_or_leaked(self):
        harness.need_device("/dev/fuse")
        self.contents, self.history, self.mountpoint = {}, [], self.dir / "mnt"
        self.mountpoint.mkdir()
        writers = [Writer(self, name) for name in ("a", "b")]
        actors = writers + [Janitor(self, "c"), Reader(self, "d"), Reader(self, "e")]
        with open(self.dir / "log", "wb") as log:
            daemon = self.spawn(harness.LAYERFS, "mount", "-f", self.mountpoint, stderr=log)
        harness.wait_for(lambda: harness.is_mounted(self.mountpoint), "the mount")
        worker = harness.mount_status(self.mountpoint)["worker_pid"]

        start, usage = time.monotonic(), []
        for _ in range(3):
            self.run_all(actors, SECONDS / 3)
            usage.append(self.settled_usage(worker, writers))
        print(f"in {time.monotonic() - start:.0f} s:",
              dict(sum((actor.done for actor in actors), collections.Counter())),
              "descriptors and memory after each third:", usage)

        self.assertEqual(harness.mount_status(self.mountpoint)["worker_pid"], worker)
        for tag, snapshot in {**writers[0].tags, **writers[1].tags}.items():
            self.assert_same_bytes(self.exported(tag), flat(self.contents[snapshot]))
        self.layerfs("umount", self.mountpoint)
        self.assertEqual(daemon.wait(harness.TIME_LIMIT), 0)
        self.assertNotRegex((self.dir / "log").read_text(), harness.SANITIZER_REPORT)
        self.assertLessEqual(usage[-1][0], usage[0][0] + 32)
        with self.subTest("memory"):
            harness.need_plain_build()
            self.assertLessEqual(usage[-1][1], usage[0][1] + 8 * MIB)


if __name__ == "__main__":
    crowd.limit_descriptors()
    harness.main()
