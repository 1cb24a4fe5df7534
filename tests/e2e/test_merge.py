"""Old deltas are merged as a chain grows."""

import os
import random
import shutil
import tempfile
from pathlib import Path

import harness
import reference_reader as reference
from harness import GIB, MIB, PAGE, noise, patched, prose


class Merge(harness.Case):
    def setUp(self):
        super().setUp()
        # In RAM, for thousands of commits.
        self.store = Path(tempfile.mkdtemp(prefix="layerfs-test-", dir="/dev/shm")) / "store"
        self.addCleanup(shutil.rmtree, self.store.parent)
        self.env["LAYERFS_STORE"] = str(self.store)

    def layers(self, snapshot):
        return reference.read_manifest(self.store, snapshot)[b"memory"].layers

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.store.rglob("*") if path.is_file())

    def grow(self, data, changes, *arguments):
        data = patched(data, changes)
        return data, self.import_bytes(data, "chain", "--parent", "chain", *arguments)

    def test_the_2000th_checkpoint_of_a_page_stores_at_most_twice_what_the_20th_does(self):
        self.snapshot("import", self.sparse_file("memory", GIB, {0: noise(MIB)}), "chain")

        def mean_of_next(count):
            before = self.stored_bytes()
            self.command(harness.tool("fill_store"), "chain", "chain", count)
            return (self.stored_bytes() - before) / count

        mean_of_next(4)
        early = mean_of_next(32)
        mean_of_next(2000 - 256 - 36)
        # That span has merges of both sizes.
        late = mean_of_next(512)
        print(f"{early:.0f} and {late:.0f} bytes")
        self.assertLessEqual(late, 2 * early)

    def test_every_snapshot_of_a_chain_with_zeros_and_copies_reads_back(self):
        rng, base = random.Random(1), prose(MIB)
        data, moments = base, {}
        self.import_bytes(base, "chain")
        for _ in range(60):
            page, count, source = rng.randrange(250), rng.choice((1, 1, 2, 5)), rng.randrange(250) * PAGE
            new = rng.choice((rng.randbytes(count * PAGE), bytes(count * PAGE),
                              base[source:source + count * PAGE]))
            data, last = self.grow(data, {page * PAGE: new}, "--dedup")
            moments[last] = data
            self.assertLessEqual(len(self.layers(last)), 25)
        for snapshot, expected in moments.items():
            self.assert_same_bytes(self.exported(snapshot), expected)
        self.layerfs("gc")
        self.layerfs("verify")

    def test_deltas_that_are_mostly_overwritten_do_not_pile_up(self):
        data = bytes(4 * MIB)
        self.import_bytes(data, "chain")
        for n in range(36):
            data, _ = self.grow(data, {0: noise(MIB, n), MIB + 16 * n * PAGE: noise(16 * PAGE, 99 + n)})
        self.layerfs("gc")
        self.assertLess(self.stored_bytes(), 8 * MIB)
        self.assert_same_bytes(self.exported("chain"), data)

    def test_deltas_of_zeros_are_merged_too(self):
        data = prose(MIB)
        self.import_bytes(data, "chain")
        for n in range(18):
            data, last = self.grow(data, {2 * n * PAGE: bytes(PAGE)})
        self.assertEqual(len(self.layers(last)), 4)
        self.assert_same_bytes(self.exported(last), data)

    def due(self):
        """The tag 'due' is a base and 16 deltas."""
        data = prose(MIB)
        self.import_bytes(data, "chain")
        for n in range(16):
            data, last = self.grow(data, {n * PAGE: noise(PAGE, n)})
        self.layerfs("tag", last, "due")
        self.assertEqual(len(self.layers(last)), 17)
        return data, last

    def test_siblings_share_the_merged_layer_and_an_unchanged_file_keeps_its_id(self):
        data, due = self.due()
        self.assertEqual(self.import_bytes(data, "same", "--parent", "due"), due)
        one, other = (self.layers(self.import_bytes(patched(data, {MIB - 1: change}), "child", "--parent",
                                                    "due", "--compress", how))
                      for change, how in ((b"1", "none"), (b"2", "zstd:5")))
        self.assertEqual(len(one), 3)
        self.assertEqual([layer.path for layer in one[:2]], [layer.path for layer in other[:2]])

    def test_a_damaged_delta_is_not_merged(self):
        data, due = self.due()
        path = self.layers(due)[3].path
        harness.flip_byte(path, Path(path).read_bytes().index(noise(PAGE, 2)[:64]))
        child = self.import_bytes(patched(data, {MIB - 1: b"1"}), "child", "--parent", "due",
                                  message="old deltas of 'memory' stay unmerged")
        self.assertEqual(len(self.layers(child)), 18)
        self.assertEqual(os.listdir(self.store / "tmp"), [])


if __name__ == "__main__":
    harness.main()
