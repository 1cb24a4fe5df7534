"""Every release reads the stores in tests/golden/, and gives the same bytes the same IDs."""

import os
import shutil
import sys

import harness
import readers
import reference_reader as reference
from harness import PAGE
from mapping import cached_pages, private_map

GOLDEN = harness.SOURCE / "tests/golden"
sys.path.append(str(GOLDEN))
import make


class Format1(harness.Case):
    folder = GOLDEN / "format-1"

    def setUp(self):
        super().setUp()
        shutil.copytree(self.folder / "store", self.store)

    def assert_holds(self, root, files):
        for name, flat in files.items():
            if flat is None:
                self.assertEqual(os.listdir(root / name), [])
                continue
            self.assertEqual((root / name).stat().st_size, flat.length)
            self.assertEqual(readers.data_pages(root / name), set(flat.pages))
            with readers.by_read(root / name) as read:
                for number, page in flat.pages.items():
                    self.assert_same_bytes(read(number * PAGE, PAGE).ljust(PAGE, b"\0"), page)

    def test_export_and_verify(self):
        self.layerfs("verify")
        for tag, (_, files) in make.SNAPSHOTS.items():
            self.layerfs("export", tag, tag)
            self.assert_holds(self.dir / tag, files)

    def test_mount(self):
        mountpoint = self.mount()
        for tag, (_, files) in make.SNAPSHOTS.items():
            self.assert_holds(mountpoint / "tags" / tag, files)
        base = make.BASE.read(0, make.BASE.length)
        self.assert_same_bytes((mountpoint / "images" / reference.terrapin_id(base)).read_bytes(), base)

    def test_signature(self):
        tags = self.mount("--trust", self.folder / "trusted.pem") / "tags"
        self.assert_holds(tags / "child", {"memory": make.CHILD})
        self.assertRaises(OSError, (tags / "grown/memory").read_bytes)

    def test_working_set(self):
        memory, = self.json("show", "base")["files"]
        self.assertEqual(memory["working_set"]["pages"], len(make.TOUCHED_PAGES))

    def test_working_set_is_prefetched(self):
        mountpoint = self.mount()
        with private_map(mountpoint / "tags/base/memory") as mapping:
            harness.wait_for(lambda: harness.mount_status(mountpoint)["prefetches_running"] == 0, "the prefetch")
            self.assertEqual(cached_pages(mapping), set(make.TOUCHED_PAGES))
            self.assert_same_bytes(mapping[:], make.BASE.read(0, make.BASE.length))

    def test_lazily_pulled_layers(self):
        remote = shutil.copytree(self.store, self.dir / "remote")
        (self.store / "partial").mkdir(exist_ok=True)
        for layer in (self.store / "layers").iterdir():
            (self.store / "partial" / layer.name).write_text(
                '{"sources": [{"remote": "%s"}]}' % remote)
            layer.unlink()
        self.test_export_and_verify()

    def test_fetched_parts_need_no_remote(self):
        shutil.rmtree(self.store)
        shutil.copytree(self.folder / "lazy", self.store)
        self.layerfs("export", "child", "child")
        self.assert_holds(self.dir / "child", {"memory": make.CHILD})

    def test_later_kinds_of_records_are_passed_over_and_go_with_their_owners(self):
        later = [path.with_suffix(".later") for area in ("images", "signatures", "working-sets")
                 for path in (self.store / area).iterdir()]
        self.assertEqual(len({path.parent for path in later}), 3)
        for path in later:
            path.write_bytes(path.with_suffix("").read_bytes()[::-1])
        self.layerfs("gc")
        self.test_export_and_verify()
        self.test_working_set()
        with self.mounted("--trust", self.folder / "trusted.pem") as mountpoint:
            self.assertEqual(len(os.listdir(mountpoint / "images")), 1)
            self.assert_holds(mountpoint / "tags/child", {"memory": make.CHILD})
        self.assertTrue(all(path.exists() for path in later))
        self.layerfs("rm", *make.SNAPSHOTS)
        self.layerfs("gc")
        self.assertEqual(list(self.store.glob("*/*")), [])

    def test_the_format_page_describes_it(self):
        kinds, codecs = set(), set()
        for tag, (_, files) in make.SNAPSHOTS.items():
            entries = reference.read_manifest(self.store, reference.resolve_tag(self.store, tag))
            for name, flat in files.items():
                file = entries[name.encode()]
                self.assertTrue((file and reference.read_pages(file)) == (flat and flat.pages))
                for layer in file.layers if file else []:
                    kinds.update(extent.kind for extent in layer.extents)
                    codecs.add(layer.codec)
        self.assertEqual((len(kinds), len(codecs)), (3, 2))

    def test_importing_the_same_bytes_gives_the_same_ids(self):
        make.import_all(self.dir / "again", self.dir)
        self.assertEqual(harness.tree_state(self.dir / "again/tags"),
                         harness.tree_state(self.store / "tags"))


if __name__ == "__main__":
    harness.main()
