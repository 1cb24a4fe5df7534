"""Whatever a process does to its memory, capture --pid stores a state that it had, or nothing.

LAYERFS_SEED and LAYERFS_CASES choose the cases.
"""

import collections
import mmap
import os
import random
import struct
import sys

import harness
from harness import LAYERFS, PAGE, noise, patched, prose
from stand_in import StandIn

PAGES = 96
SIZE = PAGES * PAGE
ARENA = 5 * SIZE
SEED = int(os.environ.get("LAYERFS_SEED", "1"))
CASES = int(os.environ.get("LAYERFS_CASES", "100"))

Region = collections.namedtuple("Region", "address offset length")


class Guest:
    """One random layout of the file in a process, and what is then done to it."""

    def __init__(self, vmm, memory, rng):
        self.vmm, self.rng = vmm, rng
        self.arena = vmm.reserve(ARENA)
        cuts = [0, *sorted(rng.sample(range(1, PAGES), rng.choice([0, 0, 1, 2]))), PAGES]
        parts = list(zip(cuts, cuts[1:]))
        rng.shuffle(parts)
        self.regions, at = [], self.arena
        for first, end in parts:
            at = self.neighbour(at)
            length = (end - first) * PAGE
            self.regions.append(Region(vmm.map_file(memory, length, first * PAGE, at=at),
                                       first * PAGE, length))
            at += length
        self.neighbour(at)
        self.regions.sort(key=lambda region: region.offset)
        self.ballooned = set()
        for _ in range(rng.randrange(12)):
            rng.choice([self.write, self.write, self.write, self.balloon, self.drop])()
        self.start_threads()

    def neighbour(self, at):
        length = self.rng.choice([0, self.rng.randrange(1, PAGES)]) * PAGE
        if length and self.rng.random() < 0.7:
            self.vmm.fill(self.vmm.map_anonymous(length, at=at), 0xEE, length)
        return at + length

    def address(self, offset):
        region = next(it for it in self.regions if offset < it.offset + it.length)
        return region.address + offset - region.offset

    def some_pages(self):
        region = self.rng.choice(self.regions)
        pages = region.length // PAGE
        count = self.rng.choice([pages, *[self.rng.randint(1, min(pages, 3)),
                                          self.rng.randint(1, pages)] * 8])
        first = self.rng.choice([0, pages - count, *[self.rng.randint(0, pages - count)] * 6])
        return region.address + first * PAGE, count * PAGE

    def write(self):
        address, length = self.some_pages()
        skip = self.rng.randrange(PAGE)
        self.vmm.write(address + skip, self.rng.choice([bytes, self.rng.randbytes])(length - skip))

    def balloon(self):
        address, length = self.some_pages()
        self.vmm.map_anonymous(length, at=address)
        self.ballooned.update(range(address, address + length, PAGE))

    def drop(self):
        self.vmm.libc("madvise", *self.some_pages(), mmap.MADV_DONTNEED)

    def start_threads(self):
        pages = self.rng.sample(range(PAGES), 25)
        self.counters = [[page * PAGE for page in pages[n * 12:n * 12 + 12]]
                         for n in range(self.rng.choice([0, 1, 1, 2]))]
        self.flickers = pages[24] * PAGE if self.rng.random() < 0.2 else None
        for offsets in self.counters:
            self.vmm.keep_counting([self.address(it) for it in offsets],
                                   self.rng.choice([0, 0, 0.001]))
        if self.flickers is not None:
            self.vmm.keep_ballooning(self.address(self.flickers))
            self.ballooned.add(self.address(self.flickers))
        if self.rng.random() < 0.1:
            self.vmm.keep_starting_threads()

    def leaves_doubt(self, is_flat):
        spans = [range(it.address, it.address + it.length, PAGE) for it in self.regions]
        return any(self.ballooned & {it[0], it[-1]} if is_flat else self.ballooned.issuperset(it)
                   for it in spans)

    def end(self):
        """Returns the last state, which also shows that every thread still ran."""
        self.vmm.halt_threads()
        state = b"".join(self.vmm.read(it.address, it.length) for it in self.regions)
        self.vmm.libc("munmap", self.arena - PAGE, ARENA + 2 * PAGE)
        return state


class Random(harness.Case):
    def assert_was_a_state(self, got, guest, last):
        moving = {}
        for offsets in guest.counters:
            counts = [struct.unpack_from("Q", got, it)[0] for it in offsets]
            self.assertEqual(counts, sorted(counts, reverse=True))
            self.assertLessEqual(counts[0] - counts[-1], 1, counts)
            self.assertLessEqual(counts[0], struct.unpack_from("Q", last, offsets[0])[0])
            moving.update({it: got[it:it + 8] for it in offsets})
        if guest.flickers is not None:
            self.assertIn(got[guest.flickers], (0, 1))
            moving[guest.flickers] = got[guest.flickers:guest.flickers + 1]
        self.assert_same_bytes(got, patched(last, moving))

    def test_each_capture_is_a_state_that_the_process_had(self):
        base = patched(prose(SIZE), {50 * PAGE: bytes(10 * PAGE)})
        self.import_bytes(base, "base")
        data = patched(base, {10 * PAGE: noise(4 * PAGE), 20 * PAGE: bytes(4 * PAGE)})
        last_id = self.import_bytes(data, "parent", "--parent", "base")
        self.layerfs("tag", "parent", "child")
        mnt = self.mount()
        flat, composed = StandIn(self), StandIn(self, (LAYERFS, "run", "--"))
        outcomes = collections.Counter()
        for case in range(CASES):
            with self.subTest(seed=SEED, case=case):
                rng = random.Random(f"{SEED} {case}")
                vmm = rng.choice([flat, composed])
                guest = Guest(vmm, mnt / "tags/parent/memory", rng)
                regions = [f"--region={it.address}:{it.offset}:{it.length}"
                           for it in guest.regions] if rng.random() < 0.2 else []
                done = self.layerfs("capture", "--pid", vmm.pid, "child", *regions, status=None)
                last = guest.end()
                tagged = (mnt / "tags/child").readlink().name
                outcomes["stored" if done.returncode == 0 else "refused"] += 1
                if done.returncode == 0:
                    last_id = tagged
                    self.assertEqual((done.stdout, done.stderr), (f"{harness.ID_PREFIX}{tagged}\n", ""))
                    self.assert_was_a_state((mnt / "tags/child/memory").read_bytes(), guest, last)
                else:
                    self.assertEqual(tagged, last_id)
                    self.assertTrue(guest.leaves_doubt(vmm is flat), done.stderr)
                    self.assertRegex(done.stderr, "balloon may cover|maps no snapshot's file")
        print(dict(outcomes), file=sys.stderr)


if __name__ == "__main__":
    harness.main()
