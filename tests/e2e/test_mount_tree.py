"""What the mount shows, and that it follows the store."""

import errno
import mmap
import os
import sys

import harness
from harness import GIB, MIB, PAGE, mount_status, noise, patched, prose, wait_for
from mapping import cached_pages, drop_cache, map_lines, page_is_readable, private_map


def layers_of(mnt, tag, name="memory"):
    return [link.resolve() for link in sorted((mnt / "tags" / tag / "LAYERS" / name).iterdir())]


def data_ranges(path):
    ranges, end = [], 0
    with open(path, "rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                assert error.errno == errno.ENXIO
                return ranges
            end = file.seek(start, os.SEEK_HOLE)
            ranges.append((start, end))


class Tree(harness.Case):
    def import_family(self):
        """A base with a small hole and a large one, and a delta with each kind of extent."""
        base = prose(8 * PAGE) + bytes(2 * PAGE) + prose(6 * PAGE, 1) + bytes(3 * MIB) + b"end"
        child = patched(base, {
            PAGE: noise(2 * PAGE), 4 * PAGE: bytes(PAGE), 12 * PAGE: base[:PAGE],
            20 * PAGE: noise(PAGE, 1),
        })
        self.import_bytes(base, "base")
        self.import_bytes(child, "child", "--parent", "base", "--dedup")
        return base, child

    def test_a_snapshot_shows_its_files_manifest_and_layers(self):
        files = {"memory": prose(5 * PAGE + 7), "blobs/sha256/a b": b"x", "empty": b""}
        for name, data in files.items():
            self.file(f"vm/{name}", data)
        (self.dir / "vm/blobs/none").mkdir()
        digits = self.snapshot("import", "vm", "vm")
        mnt = self.mount()
        top = mnt / "snapshots" / digits

        self.assertCountEqual(os.listdir(mnt),
                              ["status", "tags", "snapshots", "layers", "images", "clones"])
        self.assertEqual(os.readlink(mnt / "tags/vm"), f"../snapshots/{digits}")
        self.assertCountEqual(os.listdir(top),
                              ["MANIFEST", "LAYERS", "MAPS", "memory", "blobs", "empty"])
        for mirror in (top, top / "LAYERS", top / "MAPS"):
            self.assertCountEqual(os.listdir(mirror / "blobs"), ["none", "sha256"])
        self.assertEqual((top / "MANIFEST").read_bytes(),
                         (self.store / "snapshots" / digits).read_bytes())
        for name, data in files.items():
            self.assertFalse((top / name).is_symlink())
            self.assertEqual((top / name).stat().st_size, len(data))
            self.assert_same_bytes((top / name).read_bytes(), data)
            flats = [(layer / "flat").read_bytes() for layer in layers_of(mnt, "vm", name)]
            self.assertEqual(flats, [data] if data else [])
        for entry in os.scandir(top):
            self.assertEqual(entry.inode(), entry.stat().st_ino)
        for name in ("LAYERS/memory/0", "LAYERS/memory/0001", "blobs/MANIFEST", "x" * 255,
                     f"../{digits.upper()}", f"../{digits[:12]}"):
            self.assertFalse(os.path.lexists(top / name), name)

    def test_a_layer_shows_its_extents_and_pages(self):
        base, child = self.import_family()
        mnt = self.mount()
        bottom, delta = layers_of(mnt, "child")

        self.assertEqual((delta / "extents").read_text().splitlines(), [
            f"{PAGE} {2 * PAGE} data", f"{4 * PAGE} {PAGE} zero", f"{12 * PAGE} {PAGE} copy 0",
            f"{20 * PAGE} {PAGE} data",
        ])
        self.assert_same_bytes((delta / "pages").read_bytes(), noise(2 * PAGE) + noise(PAGE, 1))
        self.assert_same_bytes((delta / "flat").read_bytes(), patched(
            bytes(len(child)), {PAGE: noise(2 * PAGE), 20 * PAGE: noise(PAGE, 1)}))
        self.assert_same_bytes((bottom / "flat").read_bytes(), base)

        info = dict(line.split() for line in (delta / "info").read_text().splitlines())
        self.assertEqual([info[key] for key in ("length", "data_pages", "zero_pages", "copy_pages")],
                         [str(len(child)), "3", "1", "1"])
        self.assertEqual(int(info["stored_bytes"]),
                         (self.store / "layers" / delta.name).stat().st_size)

    def test_a_map_names_the_source_of_every_byte(self):
        _, child = self.import_family()
        mnt = self.mount()
        bottom, delta = layers_of(mnt, "child")
        flat, pages = f"layers/{bottom.name}/flat", f"layers/{delta.name}/pages"
        last = len(child) - 3

        self.assertEqual(map_lines(mnt, "child"), [
            (0, PAGE, flat, 0), (PAGE, 2 * PAGE, pages, 0), (3 * PAGE, PAGE, flat, 3 * PAGE),
            (4 * PAGE, PAGE, "zero", 0), (5 * PAGE, 7 * PAGE, flat, 5 * PAGE),
            (12 * PAGE, PAGE, flat, 0), (13 * PAGE, 7 * PAGE, flat, 13 * PAGE),
            (20 * PAGE, PAGE, pages, 2 * PAGE), (21 * PAGE, last - 21 * PAGE, "zero", 0),
            (last, 3, flat, last),
        ])

    def test_a_long_map_reads_the_same_from_any_offset(self):
        base = prose(1200 * PAGE)
        child = patched(base, {page * PAGE: b"!" * 9 for page in range(0, 1200, 2)})
        self.import_bytes(base, "base")
        self.import_bytes(child, "child", "--parent", "base")
        mnt = self.mount()
        sources = {source: (mnt / source).read_bytes()
                   for source in {line[2] for line in map_lines(mnt, "child")}}
        self.assert_same_bytes(b"".join(sources[source][at:at + length] for _, length, source, at
                                        in map_lines(mnt, "child")), child)

        path = mnt / "tags/child/MAPS/memory"
        text = path.read_bytes()
        self.assertEqual(len(text), path.stat().st_size)
        with open(path, "r+b", buffering=0) as uncached:
            for offset in [*range(8150, 8300), *range(0, len(text) + 999, 997)]:
                self.assertEqual(os.pread(uncached.fileno(), 300, offset), text[offset:offset + 300])

    def test_equal_stacks_are_one_inode(self):
        base, _ = self.import_family()
        self.import_bytes(base, "twin", "--add", f"state={self.file('state', b'cpu')}")
        mnt = self.mount()
        names = [mnt / "tags/base/memory", mnt / "tags/twin/memory",
                 layers_of(mnt, "child")[0] / "flat"]

        self.assertEqual(len({name.stat().st_ino for name in names}), 1)
        self.assertNotEqual(names[0].stat().st_ino, (mnt / "tags/child/memory").stat().st_ino)
        names[0].read_bytes()
        reads = mount_status(mnt)["reads"]
        for name in names:
            self.assert_same_bytes(name.read_bytes(), base)
        self.assertEqual(mount_status(mnt)["reads"], reads)

    def test_holes_and_blocks_are_true(self):
        size, far = 70 * GIB + 5, 65 * GIB
        self.snapshot("import", self.sparse_file("a", size, {PAGE: prose(3 * PAGE), far: b"x",
                                                             size - 1: b"y"}), "base")
        self.snapshot("import", self.sparse_file("b", size, {2 * PAGE: bytes(PAGE)}), "child",
                      "--parent", "base", "--diff")
        path = self.mount() / "tags/child/memory"

        self.assertEqual(data_ranges(path), [(PAGE, 2 * PAGE), (3 * PAGE, 4 * PAGE),
                                             (far, far + PAGE), (size - 5, size)])
        self.assertEqual(path.stat().st_blocks * 512, 4 * PAGE)
        with open(path, "rb", buffering=0) as file:
            self.assertEqual(file.seek(PAGE + 9, os.SEEK_DATA), PAGE + 9)
            self.assertEqual(file.seek(9, os.SEEK_HOLE), 9)
            self.assertRaises(OSError, file.seek, size, os.SEEK_HOLE)
            self.assertEqual(os.pread(file.fileno(), 3, far - 1), b"\0x\0")
            self.assertEqual(os.pread(file.fileno(), 9, size - 2), b"\0y")

    def test_the_mount_follows_the_store_and_an_open_file_does_not(self):
        mnt = self.mount()
        tag = mnt / "tags/vm"
        self.assertFalse(os.path.lexists(tag))
        old = self.import_bytes(prose(MIB), "vm")
        old_layer, = layers_of(mnt, "vm")
        with open(tag / "memory", "rb") as held:
            new = self.import_bytes(b"new", "vm")
            self.assertEqual((tag / "memory").read_bytes(), b"new")
            self.assertCountEqual(os.listdir(mnt / "snapshots"), [old, new])
            self.layerfs("gc")
            self.assert_same_bytes(held.read(), prose(MIB))

        wait_for(lambda: self.layerfs("gc") and not (mnt / "snapshots" / old).exists(), "gc")
        self.assertFalse(old_layer.exists())
        self.layerfs("rm", "vm")
        self.assertFalse(os.path.lexists(tag))
        self.assertEqual(os.listdir(mnt / "tags"), [])

    def test_info_follows_a_recompression(self):
        self.import_bytes(prose(MIB), "vm")
        mnt = self.mount()
        info = layers_of(mnt, "vm")[0] / "info"
        with open(mnt / "tags/vm/memory", "rb"):
            self.assertIn("compression zstd", info.read_text())
            self.layerfs("compress", "vm", "none")
            self.assertIn("compression none", info.read_text())

    def test_an_open_leases_the_snapshot_that_it_named(self):
        ids = [self.import_bytes(prose(PAGE), tag, "--add", f"state={self.file('s', tag.encode())}")
               for tag in ("a", "b")]
        mnt = self.mount()
        (mnt / "tags/a/memory").stat()
        named = os.open(mnt / "tags/b/memory", os.O_PATH)
        self.addCleanup(os.close, named)
        self.command("stat", mnt / "tags/a/memory")  # another thread comes in between
        with open(f"/proc/self/fd/{named}", "rb"):
            self.layerfs("rm", "a", "b")
            self.layerfs("gc")
            self.assertEqual(os.listdir(mnt / "snapshots"), [ids[1]])
            self.command("cat", f"/proc/{os.getpid()}/fd/{named}")

    def test_many_names_are_each_listed_once(self):
        digits = self.import_bytes(b"x", "t0")
        for number in range(1, 700):
            (self.store / "tags" / f"t{number}").write_bytes((self.store / "tags/t0").read_bytes())
        (self.store / "tags/.stray").touch()
        mnt = self.mount()
        self.assertCountEqual(os.listdir(mnt / "tags"), [f"t{number}" for number in range(700)])
        self.assertEqual((mnt / "tags/t699").resolve().name, digits)


class Damage(harness.Case):
    def test_a_bad_page_fails_alone_and_is_logged(self):
        data = noise(64 * PAGE)
        self.import_bytes(data, "vm", "--compress", "none")
        layer, = (self.store / "layers").iterdir()
        harness.need_device("/dev/fuse")
        (mnt := self.dir / "mnt").mkdir()
        daemon = self.spawn(harness.LAYERFS, "mount", "-f", mnt)
        wait_for(lambda: harness.is_mounted(mnt), "the mount")

        with private_map(mnt / "tags/vm/memory") as mapping:
            harness.flip_byte(layer, layer.read_bytes().index(data[21 * PAGE:22 * PAGE]))
            self.assertEqual([page for page in range(64) if not page_is_readable(mapping, page)],
                             [21])
            self.assertEqual(mapping[22 * PAGE:], data[22 * PAGE:])
            for _ in range(300):
                page_is_readable(mapping, 21)
        self.assertGreater(mount_status(mnt)["failures"], 300)
        self.layerfs("umount", mnt)
        log = daemon.communicate(timeout=harness.TIME_LIMIT)[1].decode()
        self.assertEqual(daemon.returncode, 0)
        self.assertIn(f"layer {layer.name}: page at offset {21 * PAGE}", log)
        self.assertLess(log.count("\n"), 150)

    def test_a_damaged_stack_keeps_its_size_and_opens_after_a_repair(self):
        data = prose(9 * PAGE) + bytes(9 * PAGE)
        self.import_bytes(data, "vm")
        layer, = (self.store / "layers").iterdir()
        layer.chmod(0o600)
        os.truncate(layer, 200)
        path = self.mount() / "tags/vm/memory"

        self.assertEqual(path.stat().st_size, len(data))
        with self.assertRaises(OSError) as raised:
            path.open("rb")
        self.assertEqual(raised.exception.errno, errno.EIO)
        self.import_bytes(data, "vm")
        self.assert_same_bytes(path.read_bytes(), data)
        self.assertEqual(path.stat().st_blocks * 512, 9 * PAGE)


class Sharing(harness.Case):
    MAPPER = """
import mmap, sys
file = open(sys.argv[1], "rb")
mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
print(sum(mapping[::4096]), flush=True)
sys.stdin.read()
"""

    def pss_of(self, pid, path):
        with open(f"/proc/{pid}/smaps", encoding="utf-8") as smaps:
            after = smaps.read().split(str(path.resolve()))[1]
        return int(after.split("\nPss:")[1].split()[0]) * 1024

    def test_eight_mappers_hold_one_copy_and_a_reopen_reads_nothing(self):
        data = prose(16 * MIB)
        self.import_bytes(data, "vm")
        mnt = self.mount()
        path = mnt / "tags/vm/memory"
        mappers = [self.spawn(sys.executable, "-IS", "-c", self.MAPPER, path, stdin=-1)
                   for _ in range(8)]
        for mapper in mappers:
            self.assertEqual(int(mapper.stdout.readline()), sum(data[::PAGE]))

        self.assertAlmostEqual(sum(self.pss_of(mapper.pid, path) for mapper in mappers), len(data),
                               delta=len(data) // 100)
        status = mount_status(mnt)
        self.assertEqual(status["pages_verified"], len(data) // PAGE)
        for mapper in mappers:
            mapper.communicate()
        open(path, "r+b").close()
        self.assert_same_bytes(path.read_bytes(), data)
        self.assertEqual(mount_status(mnt)["reads"], status["reads"])
        drop_cache(path)
        path.read_bytes()
        self.assertGreater(mount_status(mnt)["reads"], status["reads"])

    def test_the_stored_bytes_do_not_stay_cached_beside_the_pages(self):
        self.import_bytes(prose(32 * MIB), "vm")
        layer, = (self.store / "layers").iterdir()
        mnt = self.mount()
        with private_map(layer) as stored:
            if len(cached_pages(stored)) * PAGE > len(stored) // 2:
                self.skipTest("the store is on a file system in memory")
            (mnt / "tags/vm/memory").read_bytes()
            self.assertLess(len(cached_pages(stored)) * PAGE, len(stored) // 2)

    def test_a_burst_of_faults_has_the_stored_bytes_read_ahead_for_a_moment(self):
        self.import_bytes(noise(16 * MIB), "vm")
        layer, = (self.store / "layers").iterdir()
        path = self.mount() / "tags/vm/memory"
        with private_map(layer) as stored, private_map(path) as mapping:
            if len(cached_pages(stored)) * PAGE > len(stored) // 2:
                self.skipTest("the store is on a file system in memory")
            untouched = 15 * MIB // PAGE

            def burst():
                mapping.madvise(mmap.MADV_DONTNEED)
                drop_cache(path)
                for page in range(untouched - 200, 0, -50):
                    self.assertTrue(page_is_readable(mapping, page))
                self.assertTrue(page_is_readable(mapping, untouched - 200 + 25))
                return untouched in cached_pages(stored)
            wait_for(burst, "a chunk to be read ahead")
            wait_for(lambda: untouched not in cached_pages(stored), "it to be dropped")


if __name__ == "__main__":
    harness.main()
