"""Random chains of snapshots read back exactly like a flat array, by every way of reading.

LAYERFS_SEED and LAYERFS_STEPS choose other and longer chains.
"""

import collections
import errno
import os
import random

import harness
import readers
import reference_reader as reference
import stores
from flat_model import Flat
from harness import GIB, MIB, PAGE

SEED = int(os.environ.get("LAYERFS_SEED", 1))
STEPS = int(os.environ.get("LAYERFS_STEPS", 24))
COMPRESSIONS = ["none", "zstd", "zstd:1", "zstd:9"]
SMALL = 16 * MIB  # up to this length a file is piped, and read whole
# Where a batch ends, and where a count of bytes or of pages outgrows 31, 32 or 24 bits.
EDGES = [0, MIB, 2 * MIB, 2 * GIB, 4 * GIB, 64 * GIB]

Generation = collections.namedtuple("Generation", "id flat")


class Changes:
    """What a guest and its VMM do to memory between two snapshots."""

    def __init__(self, rng, flat):
        self.rng, self.flat = rng, flat

    def used_offset(self):
        return self.rng.choice(sorted(self.flat.pages) or [0]) * PAGE

    def place(self):
        rng, length = self.rng, self.flat.length
        near = rng.choice([rng.choice([edge for edge in EDGES if edge <= length]), length,
                           self.used_offset(), rng.randint(0, length)])
        offset = max(0, near + rng.randint(-6 * PAGE, 2 * PAGE))
        size = rng.randint(1, rng.choice([16, 2 * PAGE, 12 * PAGE, 80 * PAGE]))
        if rng.random() < 0.5:
            return offset, size
        return offset - offset % PAGE, size + -size % PAGE

    def write(self):
        offset, size = self.place()
        fill = self.rng.choice([harness.noise, harness.prose])
        self.flat.write(offset, fill(size, self.rng.random()))

    def repeat_a_page(self):
        offset, size = self.place()
        self.flat.write(offset, bytes([self.rng.randint(1, 3)]) * size)

    def zero(self):
        offset, size = self.place()
        self.flat.write(offset, bytes(size))

    def rewrite_the_same(self):
        offset, size = self.place()
        self.flat.write(offset, self.flat.read(offset, size))

    def move_pages(self):
        offset, size = self.place()
        self.flat.write(offset - offset % PAGE, self.flat.read(self.used_offset(), size))

    def grow(self):
        self.flat.resize(self.flat.length + self.place()[1])

    def shrink(self):
        self.flat.resize(max(0, self.flat.length - self.place()[1]))

    def apply_some(self):
        weights = {self.write: 12, self.repeat_a_page: 2, self.zero: 6, self.rewrite_the_same: 2,
                   self.move_pages: 6, self.grow: 2, self.shrink: 1}
        for change in self.rng.choices(list(weights), weights.values(), k=self.rng.randint(0, 7)):
            change()


class Chains(stores.MemoryCase):
    """Through the library, export and the reference reader."""

    def setUp(self):
        super().setUp()
        self.rng = random.Random(f"{SEED} {self.id()}")

    def any_compression(self):
        return "--compress", self.rng.choice(COMPRESSIONS)

    def store_every_way(self, flat, parent=None, dedup=False):
        """Imports flat as a file, a pipe and a diff, as far as each applies."""
        source = flat.save(self.dir / "full")
        ways = [([source], {})]
        if 0 < flat.length <= SMALL:
            ways.append((["-"], {"input": source.read_bytes()}))
        if parent:
            diff = flat.save_diff(self.dir / "diff")
            if len(readers.data_pages(diff)) < flat.page_count:
                ways.append(([diff, "--diff"], {}))
        self.rng.shuffle(ways)
        common = ["--raw"] + (["--parent", parent.id] if parent else []) + ["--dedup"] * dedup
        common += ["--resize"] * bool(parent and flat.length != parent.flat.length)
        ids = {self.snapshot("import", *arguments, "new", *common, *self.any_compression(), **options)
               for arguments, options in ways}
        self.assertEqual(len(ids), 1, "the same bytes over the same parent got several IDs")
        snapshot = ids.pop()
        self.assert_canonical(snapshot, flat, parent)
        return self.checked(snapshot, flat)

    def assert_canonical(self, snapshot, flat, parent):
        """The new layer has just the pages that differ, and no layer is listed in vain."""
        file = reference.read_manifest(self.store, snapshot)[b"memory"]
        self.assertTrue((file.length, reference.read_pages(file)) == (flat.length, flat.pages))
        self.assertEqual([layer.id for layer in file.layers], reference.giving_layers(file))
        inherits = parent and flat.length >= parent.flat.length
        if differences := flat.differences(parent.flat if inherits else Flat()):
            self.assertEqual(set(file.layers[-1].pages), differences)
        elif inherits and flat.length == parent.flat.length:
            self.assertEqual(snapshot, parent.id)

    def windows(self, flat):
        """Ranges that cover all data, the holes around it, and the edges."""
        if flat.length <= SMALL:
            starts = [self.rng.randint(0, flat.length) for _ in range(8)]
            ranges = [(start, self.rng.randint(0, 3 * PAGE)) for start in starts] + [(0, SMALL)]
        else:
            pages = sorted(flat.pages.keys() | flat.written)
            middles = [page * PAGE for page in pages] + EDGES + [flat.length]
            ranges = [(max(0, middle - self.rng.randint(0, PAGE)), 2 * PAGE) for middle in middles]
        return [(start, min(size, flat.length - start))
                for start, size in ranges if start <= flat.length]

    def assert_reads(self, read, flat):
        for offset, size in self.windows(flat):
            self.assertTrue(read(offset, size) == flat.read(offset, size),
                            f"{size} bytes at {offset} are wrong")

    def assert_file(self, path, flat, reader):
        self.assertEqual(path.stat().st_size, flat.length)
        self.assertEqual(readers.data_pages(path), set(flat.pages))
        with reader(path) as read:
            self.assert_reads(read, flat)

    def checked(self, snapshot, flat):
        with readers.by_library(self, snapshot) as read:
            self.assert_reads(read, flat)
            with self.assertRaises(OSError) as raised:
                read(flat.length, 1)
            self.assertEqual(raised.exception.errno, errno.ERANGE)
        self.layerfs("export", f"{snapshot}/memory", "exported")
        self.assert_file(self.dir / "exported", flat, readers.by_read)
        return Generation(snapshot, flat)

    def flattened(self, generation, base):
        """It must be what an import of the same bytes gives."""
        flat = generation.flat
        onto, parent = (["--onto", base.id], ["--parent", base.id]) if base else ([], [])
        result = self.checked(self.snapshot("flatten", generation.id, "flat", *onto), flat)
        imported = self.snapshot("import", flat.save(self.dir / "full"), "flat", "--raw", *parent)
        self.assertEqual(result.id, imported)
        return result

    def next_generation(self, history):
        parent = self.rng.choice([history[-1]] * 3 + [self.rng.choice(history)])
        roll = self.rng.random()
        if roll < 0.1:
            return self.flattened(parent, self.rng.choice([None, self.rng.choice(history)]))
        if roll < 0.2:
            self.layerfs("compress", parent.id, self.rng.choice(COMPRESSIONS))
            return self.checked(*parent)
        flat = parent.flat.child()
        Changes(self.rng, flat).apply_some()
        return self.store_every_way(flat, parent, dedup=roll < 0.5)

    def run_chain(self, length, steps):
        flat = Flat(length)
        for edge in EDGES:
            flat.write(max(0, edge - 3 * PAGE), harness.prose(6 * PAGE, edge))
        history = [self.store_every_way(flat)]
        for _ in range(steps):
            history.append(self.next_generation(history))
        self.layerfs("verify")
        self.checked(*self.rng.choice(history))

    def test_small_file(self):
        self.run_chain(2 * MIB + 5 * PAGE + 100, STEPS)

    def test_file_past_64_gib(self):
        self.run_chain(65 * GIB, STEPS // 2)

    def changed(self, parent, length=None, writes=None, dedup=False):
        flat = parent.flat.child()
        flat.resize(flat.length if length is None else length)
        for offset, data in (writes or {}).items():
            flat.write(offset, data)
        return self.store_every_way(flat, parent, dedup)

    def base(self, length):
        flat = Flat(length)
        flat.write(0, harness.prose(length))
        return self.store_every_way(flat)

    def test_zeros_hide_data_in_a_diff_with_a_clean_tail(self):
        base = self.base(20 * PAGE)
        zeroed = self.changed(base, writes={PAGE: bytes(3 * PAGE)})
        self.changed(zeroed, writes={2 * PAGE: b"x"})
        self.assertEqual(self.changed(base, writes={0: base.flat.page(0)}).id, base.id)

    def test_cut_bytes_never_show_again(self):
        base = self.base(8 * PAGE + 100)
        for length in (8 * PAGE + 99, 3 * PAGE, 0):
            self.changed(self.changed(base, length), 12 * PAGE)

    def test_base_that_is_only_copied_from_stays(self):
        base = self.base(4 * PAGE)
        swapped = {0: base.flat.read(2 * PAGE, 2 * PAGE), 2 * PAGE: base.flat.read(0, 2 * PAGE)}
        moved = self.changed(base, writes=swapped, dedup=True)
        last = self.changed(moved, writes={0: harness.noise(3 * PAGE)}, dedup=True)
        self.layerfs("gc")
        self.checked(*last)


class MountedChains(Chains):
    """Through read and mmap on a mount, which is there before the snapshots are."""

    def setUp(self):
        super().setUp()
        self.mountpoint = self.mount()

    def checked(self, snapshot, flat):
        path = self.mountpoint / "snapshots" / snapshot / "memory"
        ways = [readers.by_read, readers.by_mmap] if flat.length else [readers.by_read]
        self.rng.shuffle(ways)  # the first of them finds the cache cold
        for reader in ways:
            self.assert_file(path, flat, reader)
        self.assertEqual(path.stat().st_blocks * 512, len(flat.pages) * PAGE)
        return Generation(snapshot, flat)


if __name__ == "__main__":
    harness.main()
