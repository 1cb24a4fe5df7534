"""import takes input as people bring it, and refuses what would give a guest wrong memory."""

import bz2
import gzip
import io
import lzma
import os
import struct
import tarfile
import zipfile

import harness
from harness import MIB, PAGE, noise, patched, prose, tree_state
from interception import PASS, intercepted

PIECES = {0: prose(5 * PAGE, 1), MIB + 100: noise(3 * PAGE, 2)}
SIZE = 2 * MIB + 3 * PAGE
IMAGE = patched(bytes(SIZE), PIECES)
ELF_CORE = b"\x7fELF\x02\x01\x01" + bytes(9) + struct.pack("<HHI", 4, 62, 1) + bytes(PAGE)
QEMU_STREAM = b"QEVM\0\0\0\x03\x07\0\0\0\x07microvm" + noise(PAGE)


class ImportCase(harness.Case):
    def setUp(self):
        super().setUp()
        self.clean = self.file("clean.mem", IMAGE)
        self.base = self.snapshot("import", self.clean, "base")

    def zstd(self, data, *options):
        return self.command(harness.need_program("zstd"), "-c", *options, input=data,
                            binary=True).stdout

    def assert_refused(self, *arguments, status=1, **options):
        before = tree_state(self.store)
        self.assertEqual(self.layerfs("import", *arguments, status=status, **options).stdout, "")
        self.assertEqual(tree_state(self.store), before)


class SameResult(ImportCase):
    def assert_same(self, source, *arguments, **options):
        self.assertEqual(self.snapshot("import", source, "again", *arguments, **options),
                         self.base)

    def test_sparse_file(self):
        self.assert_same(self.sparse_file("sparse.mem", SIZE, PIECES))

    def test_pipe(self):
        self.assert_same("-", input=IMAGE)
        self.assert_same("/dev/stdin", input=IMAGE)

    def test_redirected_file(self):
        with open(self.clean, "rb") as file:
            self.assert_same("-", stdin=file)

    def test_named_pipe(self):
        os.mkfifo(self.dir / "fifo")
        self.spawn("sh", "-c", "cat clean.mem >fifo")
        self.assert_same("fifo")

    def test_symlink(self):
        (self.dir / "link").symlink_to("clean.mem")
        self.assert_same("link")

    def test_odd_names(self):
        for name in ("my guest (1).mem", " blanks ", "mémoire", "not.zst"):
            self.assert_same(self.file(name, IMAGE).name)
        self.assert_same("clean.mem/")
        self.assertEqual(self.layerfs("id", "clean.mem/").stdout.split()[0],
                         self.layerfs("id", "clean.mem").stdout.split()[0])
        self.file("-dash", IMAGE)
        self.assertEqual(self.snapshot("import", "--", "-dash", "again"), self.base)

    def test_block_device(self):
        harness.need_root()
        losetup = harness.need_program("losetup")
        attached = self.command(losetup, "--find", "--show", "--read-only", self.clean, status=None)
        if attached.returncode != 0:
            self.skipTest(f"no loop device: {attached.stderr}")
        device = attached.stdout.strip()
        self.addCleanup(self.command, losetup, "--detach", device)
        self.assert_same(device)
        self.assertEqual(self.layerfs("id", device).stdout.split()[0],
                         self.layerfs("id", self.clean).stdout.split()[0])

    def test_any_compression(self):
        for how in ("none", "zstd", "zstd:7"):
            self.assert_same(self.clean, "--compress", how)

    def test_zstd_image(self):
        packed = self.zstd(IMAGE)
        skippable = struct.pack("<II", 0x184D2A50, 4) + b"pzst"
        for form in (packed, self.zstd(IMAGE[:5000]) + self.zstd(IMAGE[5000:]),
                     skippable + packed, self.zstd(IMAGE, "--long=28")):
            self.assert_same(self.file("packed", form))
            self.assert_same("-", input=form)

    def test_any_length(self):
        self.import_bytes(b"", "empty")
        self.assertEqual(self.exported("empty"), b"")
        for length in (1, 3, PAGE - 1, PAGE + 1, MIB, MIB + 1):
            data = prose(length, length)
            self.assertEqual(self.import_bytes(data, "file"),
                             self.snapshot("import", "-", "pipe", input=data))
            self.assert_same_bytes(self.exported("file"), data)

    def test_directory_with_a_trailing_slash_or_behind_a_symlink(self):
        self.file("tree/memory", IMAGE)
        (self.dir / "link").symlink_to("tree")
        for source in ("tree", "tree/", "./tree//", "tree/.", "link", "link/"):
            self.assert_same(source)

    def test_store_with_a_trailing_slash_and_spaces(self):
        self.assert_same(self.clean, "--store", "new store/deep/")
        self.assert_same_bytes(self.exported("again", env={"LAYERFS_STORE": "new store/deep"}),
                               IMAGE)

    def test_parent_as_it_gets_pasted(self):
        child = self.file("child.mem", patched(IMAGE, {PAGE: b"changed"}))
        expected = self.snapshot("import", child, "child", "--parent", "base")
        full = harness.ID_PREFIX + self.base
        for name in (self.base, full, self.base.upper(), full.upper(), self.base[:8], full[:24],
                     f" {full}\n", f"\t{self.base}\r\n", " base ", "base/"):
            self.assertEqual(self.snapshot("import", child, "c", "--parent", name), expected, name)

    def test_diff_equals_the_full_image(self):
        changes = {0: bytes(PAGE), 8 * PAGE: noise(PAGE, 3), PAGE: IMAGE[PAGE:2 * PAGE]}
        diff = self.sparse_file("diff.mem", SIZE, changes)
        self.assertEqual(self.snapshot("import", diff, "a", "--parent", "base", "--diff"),
                         self.import_bytes(patched(IMAGE, changes), "b", "--parent", "base"))

    def test_preallocated_space_in_a_diff_inherits_even_once_it_is_cached(self):
        changes = {2 * PAGE: bytes(PAGE), MIB: noise(PAGE, 3)}
        expected = self.import_bytes(patched(IMAGE, changes), "b", "--parent", "base")
        diff = self.file("diff.mem", b"")
        with open(diff, "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, SIZE)
            for offset, piece in changes.items():
                os.pwrite(file.fileno(), piece, offset)
        for _ in ("as written", "after a read"):
            self.assertEqual(self.snapshot("import", diff, "a", "--parent", "base", "--diff"),
                             expected)
            diff.read_bytes()

    def test_added_files_are_kept_byte_for_byte(self):
        packed = self.zstd(b"device state")
        self.snapshot("import", self.clean, "vm", "--as", "ram", "--add", "qemu/state=state",
                      f"--add=packed={self.file('a=b.zst', packed)}",
                      cwd=self.file("here/state", QEMU_STREAM).parent)
        for name, data in (("ram", IMAGE), ("qemu/state", QEMU_STREAM), ("packed", packed)):
            self.assert_same_bytes(self.exported("vm", name), data)


class Refused(ImportCase):
    def test_other_formats_unless_raw(self):
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as writer:
            writer.writestr("memory", IMAGE[:PAGE])
        for cause, data in (("gzip", gzip.compress(IMAGE)), ("xz", lzma.compress(IMAGE[:PAGE])),
                            ("bzip2", bz2.compress(IMAGE)), ("zip", archive.getvalue()),
                            ("lzma", lzma.compress(IMAGE[:PAGE], lzma.FORMAT_ALONE, preset=1)),
                            ("compress", b"\x1f\x9d\x90" + noise(99)),
                            ("lz4", b"\x04\x22\x4d\x18\x64\x40\xa7" + noise(99)),
                            ("migration stream", QEMU_STREAM), ("ELF core", ELF_CORE)):
            with self.subTest(cause):
                self.assert_refused(self.file("odd", data), "t", message=f"odd.*{cause}.*--raw")
                self.assert_refused("-", "t", input=data, message=f"{cause}.*--raw")
                self.import_bytes(data, "raw", "--raw")
                self.assert_same_bytes(self.exported("raw"), data)

    def test_disk_images_and_archives_as_memory(self):
        cases = [("cpio", b"070701" + b"0" * 600)]
        for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            with tarfile.open(self.dir / "odd", "w", format=form) as archive:
                archive.add(self.file("state", b"registers"), "state")
            cases.append(("tar", (self.dir / "odd").read_bytes()))
        cases.append(("tar", self.command("tar", "--format=v7", "-c", "state", binary=True).stdout))
        cases += [("qcow2", b"QFI\xfb\0\0\0\x03" + bytes(PAGE)), ("VMDK", b"KDMV" + bytes(PAGE)),
                  ("VHDX", b"vhdxfile" + bytes(PAGE)), ("VHD", b"conectix" + bytes(PAGE)),
                  ("VDI", b"<<< VM Disk Image >>>".ljust(64, b"\0") + b"\x7f\x10\xda\xbe")]
        for cause, data in cases:
            with self.subTest(cause):
                self.assert_refused(self.file("odd", data), "t", message=f"odd is.*{cause}.*--raw")
                self.assert_refused("-", "t", input=self.zstd(data), message=f"{cause}.*--raw")
                self.snapshot("import", "odd", "kept", "--raw", "--add", "disks/root=odd")
                self.assert_same_bytes(self.exported("kept", "disks/root"), data)

    def test_zstd_patch_is_called_a_patch(self):
        for changes in ({PAGE: b"changed"}, {0: noise(MIB, 7)}):
            later = self.file("later", patched(IMAGE, changes))
            patch = self.zstd(b"", "--patch-from", self.clean, later)
            self.assert_refused(self.file("odd", patch), "t", message="odd is a zstd patch.*OLD")
            self.assert_refused("-", "t", input=patch, message="is a zstd patch")
        self.assert_refused(self.file("odd", patched(self.zstd(IMAGE), {12: bytes(99)})), "t",
                            message="it is damaged")

    def through_a_pipe(self, data):
        """Each way to name one, as (name, options of the command)."""
        yield "-", {"input": data}
        yield "/dev/stdin", {"input": data}
        self.file("piped", data)
        os.mkfifo(self.dir / "fifo")
        self.spawn("sh", "-c", "cat piped >fifo")
        yield "fifo", {}
        os.unlink(self.dir / "fifo")
        fd = self.spawn("cat", "piped").stdout.fileno()
        yield f"/dev/fd/{fd}", {"pass_fds": [fd]}

    def test_empty_pipe(self):
        for name, options in self.through_a_pipe(b""):
            self.assert_refused(name, "base", message="is empty", **options)
        for name, options in self.through_a_pipe(b""):
            self.assert_refused(self.clean, "base", f"--add=state={name}", message="is empty",
                                **options)
        self.assert_refused("-", "base", input=self.zstd(b""), message="is empty")
        self.assert_refused("-", "base", message="standard input is empty")
        self.snapshot("import", "-", "emptied", "--parent", "base", "--resize", input=b"")
        self.assertEqual(self.exported("emptied"), b"")

    def test_pipe_shorter_than_its_parent_unless_resized(self):
        self.snapshot("import", self.clean, "base", "--add", f"state={self.clean}")
        over, short = ("base", "--parent", "base"), IMAGE[:-1]
        for name, options in self.through_a_pipe(short):
            self.assert_refused(name, *over, message="shorter.*--resize", **options)
        self.assert_refused("-", *over, input=self.zstd(short), message="shorter")
        self.assert_refused(self.clean, *over, "--add=state=-", input=short, message="shorter")

        expected = self.import_bytes(short, "t", "--parent", "base")
        self.assertEqual(self.import_bytes(self.zstd(short), "t", "--parent", "base"), expected)
        self.assertEqual(self.snapshot("import", "-", *over, "--resize", input=short), expected)

    def test_diff_of_another_length_unless_resized(self):
        for length, word in ((SIZE + PAGE, "longer"), (3 * PAGE + 5, "shorter")):
            line = (self.sparse_file("diff", length, {PAGE: bytes(PAGE)}), "t", "--diff",
                    "--parent", "base")
            self.assert_refused(*line, message=f"{word}.*--resize")
            whole = patched(IMAGE.ljust(length, b"\0")[:length], {PAGE: bytes(PAGE)})
            self.assertEqual(self.snapshot("import", *line, "--resize"),
                             self.import_bytes(whole, "whole", "--parent", "base"))

    def test_diff_on_a_file_system_that_makes_holes_of_zeros(self):
        self.import_bytes(patched(bytes(SIZE), {0: b"x"}), "diff")
        line = (self.mount() / "tags/diff/memory", "t", "--diff", "--parent", "base")
        self.assert_refused(*line, message="written zeros into holes.*--raw")
        self.snapshot("import", *line, "--raw")

    def test_raw_keeps_zstd_as_it_is(self):
        packed = self.zstd(IMAGE)
        self.import_bytes(packed, "raw", "--raw")
        self.assert_same_bytes(self.exported("raw"), packed)

    def test_other_format_inside_zstd(self):
        self.assert_refused("-", "t", input=self.zstd(QEMU_STREAM), message="migration stream")

    def test_broken_zstd(self):
        packed = self.zstd(IMAGE)
        for broken in (packed[:-1], packed[:20], patched(packed, {len(packed) - 2: b"xx"}),
                       packed + b"trailing rubbish"):
            self.assert_refused(self.file("broken.zst", broken), "t", message="broken.zst.*zstd")

    def test_diffs_that_cannot_be_trusted(self):
        diff = ("t", "--diff", "--parent", "base")
        good = self.sparse_file("good", SIZE, {0: b"x"})
        self.assert_refused(good, "t", "--diff", status=2, message="--parent")
        self.assert_refused("-", *diff, input=IMAGE, message="pipe")
        self.assert_refused(self.sparse_file("short", SIZE - PAGE, {0: b"x"}), *diff,
                            message="short.*shorter")
        self.assert_refused(self.file("dense", noise(SIZE)), *diff, message="dense.*no hole")
        self.assert_refused(good, *diff, "--as", "other", message="other")
        self.assert_refused(self.file("tree/memory", b"x").parent, *diff, message="directory")

    def test_source_that_changes_while_it_is_read(self):
        source = self.file("live.mem", prose(32 * MIB))
        writer = self.spawn("python3", "-c", "import os\n"
                            "fd = os.open('live.mem', os.O_WRONLY)\n"
                            "print(flush=True)\n"
                            "while True: os.pwrite(fd, os.urandom(8), 0)")
        writer.stdout.readline()
        self.assert_refused(source, "t", "--compress", "zstd:7", message="live.mem.*changed")

    def test_tree_whose_files_are_not_of_one_moment(self):
        def change_once_both_are_being_stored(calls):
            synced = [call for call in calls if call.kind == "sync" and "/tmp/" in
                      call.path.removeprefix(str(self.store))]
            if len(synced) == 2 and calls[-1] is synced[-1]:
                self.file(changed, b"later")
            return PASS

        for changed in ("tree/sub/state", "tree/new"):
            self.file("tree/memory", IMAGE)
            self.file("tree/sub/state", b"state")
            before = tree_state(self.store)
            outcome = intercepted(self, ["import", "tree", "t"], change_once_both_are_being_stored)
            self.assertEqual((outcome.status, tree_state(self.store)), (1, before))
            self.assertRegex(outcome.stderr, "tree/.*changed")

    def test_missing_things(self):
        other = self.file("other.mem", noise(MIB))
        self.assert_refused("absent.mem", "t", message="absent.mem.*No such file")
        self.assert_refused(other, "base", "--add", "state=absent", message="absent.*No such file")
        self.assert_refused(other, "t", "--parent", "bsae", message="did you mean 'base'")

    def test_bad_names_and_values(self):
        for tag in ("", ".hidden", "a/b", "a b", "é", "a" * 256, self.base):
            self.assert_refused(self.clean, tag, status=2, message="tag")
        for option in ("--compress=gzip", "--compress=zstd:99", "--compress=zstd:", "--as=../up",
                       "--as=MANIFEST", "--add=state", "--add==x", "--add=/abs=clean.mem"):
            self.assert_refused(self.clean, "t", option, status=2, message="^layerfs: ")
        self.assert_refused(self.clean, "t", "--add=memory=clean.mem", message="memory")


if __name__ == "__main__":
    harness.main()
