"""A slip on the command line destroys nothing, shows nothing and leaves nothing astray."""

import os
import time

import harness
from harness import PAGE, prose, tree_state
from stand_in import StandIn

DATA = prose(9 * PAGE)


class Addresses(harness.Case):
    def setUp(self):
        super().setUp()
        self.web = self.import_bytes(DATA, "web")

    def test_a_remote_without_its_scheme_is_refused_with_what_was_meant(self):
        before = tree_state(self.dir)
        for typed, meant in (("127.0.0.1:5000/v/web:v1", "oci://127.0.0.1:5000/v/web:v1"),
                             ("localhost/web", "oci://localhost/web"),
                             ("localhost:5000", "oci://localhost:5000"),
                             ("[::1]:5000/web", r"oci://\[::1\]:5000/web"),
                             ("registry:5000/web", "oci://registry:5000/web"),
                             ("registry.example/vms/web:v1", "oci://registry.example/vms/web:v1"),
                             ("me:secret@registry.example/web", "oci://registry.example/web"),
                             ("oci:/localhost/web", "oci://localhost/web"),
                             ("oci:localhost/web", "oci://localhost/web"),
                             ("S3//bucket/web", "s3://bucket/web"),
                             (" http://localhost/store?secret", "http://localhost/store")):
            for line in (("push", "web", typed), ("pull", typed, "web"),
                         ("pull", "--mirror", typed, "./store", "web")):
                done = self.layerfs(*line, status=2, message=rf"did you mean {meant}\?.*\./")
                self.assertNotIn("secret", done.stderr)
        self.assertEqual(tree_state(self.dir), before)

    def test_a_directory_is_still_a_remote(self):
        (self.dir / "backup.old").mkdir()
        for name in ("plain", "two/deep", "web.store", "v1.2/web", ".hidden/web", "backup.old/web",
                     "a:b/", "s3", "./127.0.0.1:5000/v/web", f"{self.dir}/registry.example/web"):
            self.layerfs("push", "web", f"{name}:7")
            self.assertEqual(self.snapshot("pull", f"{name}:7", "back"), self.web)
            self.assertTrue((self.dir / name / "tags/7").exists())

    def test_a_store_or_an_export_named_like_a_remote_is_refused(self):
        before = tree_state(self.dir)
        for line in ("ls", "gc", "verify", "import imported.bin t", "pull ./store web", "mount mnt",
                     "push web ./out", "show web"):
            for store in ("oci://localhost/web", "s3:/bucket", "127.0.0.1:5000/web"):
                refusal = {"status": 2, "message": "local directory.*layerfs pull (oci|s3)://"}
                self.layerfs("--store", store, *line.split(), **refusal)
                self.layerfs(*line.split(), env={"LAYERFS_STORE": store}, **refusal)
        self.layerfs("export", "web", "s3://bucket/web", status=2, message="layerfs push")
        self.assertEqual(tree_state(self.dir), before)


class Reading(harness.Case):
    def test_only_a_command_that_adds_snapshots_creates_a_store(self):
        for before in ([], ["store"]):
            self.assertEqual(self.json("ls")["snapshots"], [])
            self.assertEqual(self.layerfs("ls", "--tags").stdout, "")
            for line in ("ls", "ls --tree", "verify", "gc --dry-run", "gc --keep-fetched 0"):
                self.layerfs(*line.split(), message="no store at .*store")
            for line in ("show a", "diff a b", "export a out", "push a ./out", "warm a",
                         "tag a b", "rm a", "flatten a b", "compress a none", "mount --only a ."):
                self.layerfs(*line.split(), status=1, message="no store at .*store")
            self.assertEqual(list(tree_state(self.dir)), before)
            self.store.mkdir(exist_ok=True)

    def test_a_dry_run_of_gc_counts_the_same_in_a_read_only_store(self):
        harness.need_root()
        self.import_bytes(DATA, "old")
        self.import_bytes(DATA[::-1], "old")
        line = 'mount --bind -o ro "$1" "$1" && ! touch "$1/x" && "$0" gc --dry-run'
        counted = self.command("unshare", "-m", "sh", "-c", line, harness.LAYERFS, self.store).stdout
        self.assertRegex(counted, "would delete 1 snapshot, 1 layer")
        self.assertEqual(len(os.listdir(self.store / "layers")), 2)
        self.assertEqual(self.layerfs("gc").stdout, counted.replace("would delete", "deleted"))


class Pipes(harness.Case):
    def test_capture_refuses_an_added_pipe_that_was_cut(self):
        before = self.import_bytes(DATA, "vm", "--add", f"state={self.file('state', b'registers')}")
        vm = StandIn(self)
        with self.mounted() as mnt:
            vm.write(vm.map_file(str(mnt / "tags/vm/memory")), b"written")
            line = ("capture", "--pid", vm.pid, "vm", "--add", "state=-")
            self.layerfs(*line, input=b"", status=1, message="is empty")
            self.layerfs(*line, input=b"regis", status=1, message="shorter.*--resize")
            self.assertEqual((mnt / "tags/vm").resolve().name, before)
            self.snapshot(*line, "--resize", input=b"regis")
            self.assertEqual(self.exported("vm", "state"), b"regis")
            harness.stop(vm.process)

    def test_capture_refuses_an_added_file_that_is_newer_than_the_memory(self):
        before = self.import_bytes(DATA, "vm")
        os.mkfifo(self.dir / "fifo")
        disk, vm = self.file("disk", b"old"), StandIn(self)
        with self.mounted() as mnt:
            vm.map_file(str(mnt / "tags/vm/memory"))
            capture = self.spawn(harness.LAYERFS, "capture", "--pid", vm.pid, "vm",
                                 "--add", "first=fifo", "--add", "disk=disk")
            with open(self.dir / "fifo", "wb") as fifo:  # it is opened after the pause
                disk.write_bytes(b"newer")
                fifo.write(b"x")
            self.assertRegex(capture.communicate(timeout=harness.TIME_LIMIT)[1], b"disk changed")
            self.assertEqual((capture.returncode, (mnt / "tags/vm").resolve().name), (1, before))
            harness.stop(vm.process)

    def test_no_stream_is_read_twice(self):
        before = self.import_bytes(DATA, "vm")
        os.mkfifo(self.dir / "fifo")
        vm = StandIn(self)
        with self.mounted() as mnt:
            vm.map_file(str(mnt / "tags/vm/memory"))
            refusal = {"status": 1, "message": "only one file can come from"}
            for start in ("import imported.bin vm", f"capture --pid {vm.pid} vm"):
                for a, b in ("-", "-"), ("/dev/stdin", "-"), ("/dev/fd/0",) * 2, ("fifo", "./fifo"):
                    self.layerfs(*f"{start} --resize --add a={a} --add b={b}".split(), input=b"x",
                                 **refusal)
                with open(self.dir / "imported.bin", "rb") as file:
                    self.layerfs(*f"{start} --add a=- --add b=-".split(), stdin=file, **refusal)
            self.layerfs(*"import - vm --resize --add a=/dev/stdin".split(), input=DATA, **refusal)
            self.assertEqual((mnt / "tags/vm").resolve().name, before)
            harness.stop(vm.process)


class Copies(harness.Case):
    def test_size_and_time_tell_any_two_files_apart_in_every_mount(self):
        def seen(mnt):
            found = os.stat(mnt / "tags/cur/memory")
            self.assertLess(found.st_mtime, time.time())
            return found.st_size, int(found.st_mtime)

        ids = [self.import_bytes(prose(PAGE, seed), f"t{seed}") for seed in range(4)]
        rounds = []
        for _ in range(2):
            with self.mounted() as mnt:
                rounds.append([self.layerfs("tag", name, "cur") and seen(mnt) for name in ids])
        self.assertEqual(len(set(rounds[0])), len(ids))
        self.assertEqual(rounds[0], rounds[1])

    def test_a_copy_from_a_private_mount_is_private(self):
        self.import_bytes(DATA, "vm")
        with self.mounted() as mnt:
            layer, = (mnt / "layers").iterdir()
            for path in mnt / "tags/vm/memory", layer / "pages":
                self.command("cp", path, ".", umask=0)
                self.assertEqual((self.dir / path.name).stat().st_mode & 0o077, 0)

    def test_exports_are_private_whatever_the_umask(self):
        self.import_bytes(DATA, "vm", "--add", "disks/root=imported.bin")
        for umask in (0, 0o277):
            out = self.dir / f"out{umask}"
            self.layerfs("export", "vm", out / "deep/er", umask=umask)
            for name in ("old", "redirected", "descriptor"):
                self.file(out / name, b"old").chmod(0o666)
            for name in ("new", "old", "."):
                self.layerfs("export", "vm/memory", out / name, umask=umask)
            for name, destination in (("redirected", "-"), ("descriptor", "/dev/stdout")):
                with open(out / name, "wb") as file:
                    self.layerfs("export", "vm/memory", destination, stdout=file)
            paths = [out, *out.rglob("*")]
            self.assertEqual([path.read_bytes() for path in paths if path.is_file()], [DATA] * 7)
            for path in paths:
                self.assertEqual(path.stat().st_mode & 0o777, 0o700 if path.is_dir() else 0o600, path)


if __name__ == "__main__":
    harness.main()
