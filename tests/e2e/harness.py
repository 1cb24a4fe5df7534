"""What the end-to-end tests share. A test file subclasses Case and ends with harness.main()."""

import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

SOURCE = Path(os.environ.get("LAYERFS_SOURCE") or Path(__file__).resolve().parents[2])
BUILD = Path(os.environ.get("LAYERFS_BUILD") or SOURCE / "build").resolve()
LAYERFS = BUILD / "bin" / "layerfs"
SANITIZED = bool(os.environ.get("LAYERFS_SANITIZE"))

PAGE = 4096
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ID_PREFIX = "terrapin-sha256:"
# In seconds. It ends a hang and measures nothing.
TIME_LIMIT = int(os.environ.get("LAYERFS_PATIENCE", "60"))
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|: runtime error: ")
OPTIONAL = " (optional)"


def tool(name):
    """The program built from tests/tools/NAME.c."""
    return BUILD / "tests" / name


def noise(size, seed=0):
    """Seeded bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def prose(size, seed=0):
    """Seeded bytes that compress to about half, with no two pages alike."""
    return noise(size, seed).translate(b"etaoin shrdlucmf" * 16)


def patched(data, changes):
    """A copy of data with {offset: bytes} written over it."""
    copy = bytearray(data)
    for offset, piece in changes.items():
        copy.extend(bytes(max(0, offset - len(copy))))
        copy[offset:offset + len(piece)] = piece
    return bytes(copy)


def flip_byte(path, offset):
    """Damages a file in place, even a read-only one. A negative offset counts from its end."""
    mode = os.stat(path).st_mode
    os.chmod(path, mode | 0o200)
    with open(path, "r+b") as file:
        position = file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 0xFF]), position)
    os.chmod(path, mode)


def tree_state(root):
    """{relative path: digest, or None for a folder}, to show that nothing changed."""
    return {
        str(path.relative_to(root)):
            None if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(root).rglob("*")
    }


def wait_for(condition, what, timeout=TIME_LIMIT):
    """Returns the first true result of condition()."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return result


def need_device(path):
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        raise unittest.SkipTest(f"cannot open {path}: {error.strerror}") from None


def need_program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if not path and os.path.basename(name) in os.environ.get("LAYERFS_WITHOUT", "").split():
        skip_optional(f"{name} is left out here")
    if not path:
        raise unittest.SkipTest(f"{name} is not installed")
    return path


def need_root():
    if os.geteuid() != 0:
        raise unittest.SkipTest("needs root")


def skip_optional(reason):
    """Skips for what no package provides, such as a CPU feature. CI allows only these skips."""
    raise unittest.SkipTest(reason + OPTIONAL)


def need_variable(name):
    """For a test that runs only when it is asked for."""
    if not os.environ.get(name):
        skip_optional(f"{name} is not set")


def need_plain_build():
    if SANITIZED:
        skip_optional("needs a build without sanitizers")


def mount_status(mountpoint):
    """MNT/status as a dictionary, with numbers as numbers."""
    lines = (Path(mountpoint) / "status").read_text().splitlines()
    pairs = (line.partition(" ")[::2] for line in lines)
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


def fuse_mounts():
    """{mount point: connection number}, without touching any of them."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        if fields[fields.index("-") + 1].startswith("fuse."):
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
            mounts[Path(point)] = int(fields[2].split(":")[1])
    return mounts


def is_mounted(mountpoint):
    return Path(mountpoint) in fuse_mounts()


def force_unmount(mountpoint):
    """Aborts this one mount's connection, which frees whatever hangs on it, and detaches it."""
    connection = fuse_mounts().get(Path(mountpoint))
    if connection is None:
        return
    with contextlib.suppress(OSError):
        Path(f"/sys/fs/fuse/connections/{connection}/abort").write_text("1")
    command = ["umount", "-c", "-f", "-l"] if os.geteuid() == 0 else ["fusermount3", "-u", "-z"]
    subprocess.run([*command, mountpoint], timeout=TIME_LIMIT, check=False)


def stop(process):
    process.kill()
    process.wait(TIME_LIMIT)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe:
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


class Case(unittest.TestCase):
    """Each test has a scratch folder, self.dir, and a store in it that self.env names."""

    def setUp(self):
        self.dir = Path(tempfile.mkdtemp(prefix="layerfs-test-")).resolve()
        self.store = self.dir / "store"
        self.env = {**os.environ, "LAYERFS_STORE": str(self.store)}
        self.addCleanup(self._remove_scratch)

    def _remove_scratch(self):
        for mountpoint in sorted(fuse_mounts(), reverse=True):
            if self.dir in mountpoint.parents:
                force_unmount(mountpoint)
        shutil.rmtree(self.dir)

    def file(self, name, data):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def sparse_file(self, name, size, pieces=None):
        """A file of holes, but for {offset: bytes}."""
        path = self.file(name, b"")
        with open(path, "r+b") as file:
            file.truncate(size)
            for offset, piece in (pieces or {}).items():
                os.pwrite(file.fileno(), piece, offset)
        return path

    def _process_options(self, options):
        options.setdefault("cwd", self.dir)
        options["env"] = {**self.env, **options.get("env", {})}
        options.setdefault("stdout", subprocess.PIPE)
        options.setdefault("stderr", subprocess.PIPE)
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return options

    def command(self, *argv, status=0, message=None, binary=False, timeout=TIME_LIMIT, **options):
        """Runs a program; asserts its status (unless None) and that its stderr matches message.

        Other options go to subprocess.run(): input is bytes, and env adds to self.env.
        """
        argv = [str(word) for word in argv]
        done = subprocess.run(argv, timeout=timeout, check=False, **self._process_options(options))
        done.stderr = (done.stderr or b"").decode(errors="replace")
        if not binary:
            done.stdout = (done.stdout or b"").decode(errors="replace")
        self.assertNotRegex(done.stderr, SANITIZER_REPORT)
        if status is not None:
            self.assertEqual(done.returncode, status, f"{argv}\n{done.stderr}")
        if message is not None:
            self.assertRegex(done.stderr, message)
        return done

    def spawn(self, *argv, **options):
        """Starts a program, with pipes of bytes. It is killed when the test ends."""
        process = subprocess.Popen([str(word) for word in argv], **self._process_options(options))
        self.addCleanup(stop, process)
        return process

    def layerfs(self, *arguments, **options):
        return self.command(LAYERFS, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.layerfs("--json", *arguments, **options).stdout)

    def snapshot(self, *arguments, **options):
        """Runs a command that makes a snapshot, and returns the hex digits of its ID."""
        printed = self.layerfs(*arguments, **options).stdout
        self.assertRegex(printed, rf"\A{ID_PREFIX}[0-9a-f]{{64}}\n\Z")
        return printed[len(ID_PREFIX):-1]

    def import_bytes(self, data, tag, *arguments, **options):
        source = self.file("imported.bin", data)
        return self.snapshot("import", source, tag, *arguments, **options)

    def exported(self, snapshot, name="memory", **options):
        return self.layerfs("export", f"{snapshot}/{name}", "-", binary=True, **options).stdout

    def assert_same_bytes(self, got, expected):
        """Unlike assertEqual(), it is brief about large data."""
        self.assertEqual(len(got), len(expected), "the lengths differ")
        if got != expected:
            offset = next(i for i, pair in enumerate(zip(got, expected)) if pair[0] != pair[1])
            self.fail(f"the bytes differ at offset {offset}")

    @contextlib.contextmanager
    def mounted(self, *arguments, at="mnt", **options):
        """Mounts the store and yields the mount point. It is gone afterwards, come what may."""
        need_device("/dev/fuse")
        mountpoint = self.dir / at
        mountpoint.mkdir(exist_ok=True)
        try:
            self.layerfs("mount", *arguments, mountpoint, **options)
            yield mountpoint
            if is_mounted(mountpoint):
                self.layerfs("umount", mountpoint)
        finally:
            force_unmount(mountpoint)

    def mount(self, *arguments, **options):
        """mounted(), until the test ends."""
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        return stack.enter_context(self.mounted(*arguments, **options))


class LooksAtTheCache(Case):
    """A host may reclaim cached pages at any moment, so a test that fails gets a second try."""

    def run(self, result=None):
        trial = unittest.TestResult()
        Case.run(type(self)(self._testMethodName), trial)
        if trial.skipped or not trial.wasSuccessful():
            return super().run(result)
        result.startTest(self)
        result.addSuccess(self)
        result.stopTest(self)
        return result


def main():
    """Exit status 77 says that all passed, but that something was skipped which is not optional."""
    result = unittest.main(exit=False, verbosity=2).result
    for test, reason in result.skipped:
        print(f"SKIPPED {test}: {reason}", file=sys.stderr)
    lacking = any(not reason.endswith(OPTIONAL) for _, reason in result.skipped)
    sys.exit(1 if not result.wasSuccessful() else 77 if lacking else 0)
