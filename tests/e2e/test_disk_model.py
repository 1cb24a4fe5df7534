"""A clone's disk against a plain file, through kills, captures and power cuts.

LAYERFS_SEED and LAYERFS_STEPS choose the run.
"""

import contextlib
import fcntl
import mmap
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import harness
from disk_case import DISK, KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE, DiskCase, fallocate
from harness import KIB, MIB, PAGE, mount_status, noise, wait_for

SEED = int(os.environ.get("LAYERFS_SEED", "1"))
STEPS = int(os.environ.get("LAYERFS_STEPS", "3000"))
SECTOR = 512
# One block of a clone's map ends at 128 MiB.
FAR = 127 * MIB
POOL = noise(2 * MIB)


class Model(DiskCase):
    def setUp(self):
        super().setUp()
        self.random = random.Random(SEED)
        self.size = FAR + len(DISK)
        self.aligned = mmap.mmap(-1, MIB)

    def start(self):
        self.plain_path = self.sparse_file("plain", self.size, {FAR: DISK})
        self.import_bytes(b"", "base", "--add", f"disks/root={self.plain_path}")
        self.mnt = self.mount()
        self.disk = self.clone(self.mnt)
        self.inode = self.disk.stat().st_ino
        self.plain = self.open(self.plain_path)
        self.fd, self.direct = self.open(self.disk), self.open(self.disk, os.O_DIRECT)

    def open(self, path, flags=0):
        fd = os.open(path, os.O_RDWR | flags)
        self.addCleanup(os.close, fd)
        return fd

    def span(self, unit=1):
        length = self.random.randint(1, self.random.choice([600, 3 * PAGE, 3 * PAGE, 600 * KIB]))
        offset = self.random.randrange(FAR, self.size) // unit * unit
        return offset, min(-(-length // unit) * unit, self.size - offset)

    def data(self, length):
        start = self.random.randrange(MIB)
        return POOL[start:start + length]

    def write(self, fd=None):
        offset, length = self.span(self.random.choice([1, PAGE]))
        data = self.data(length)
        self.assertEqual(os.pwrite(fd or self.fd, data, offset), length)
        os.pwrite(self.plain, data, offset)

    def write_direct(self):
        offset, length = self.span(SECTOR)
        self.aligned[:length] = self.data(length)
        with memoryview(self.aligned)[:length] as data:
            self.assertEqual(os.pwrite(self.direct, data, offset), length)
            os.pwrite(self.plain, data, offset)

    def zero(self):
        offset, length = self.span(self.random.choice([1, PAGE]))
        fallocate(self.fd, self.random.choice([PUNCH_HOLE | KEEP_SIZE, ZERO_RANGE]), offset, length)
        os.pwrite(self.plain, bytes(length), offset)

    def read(self):
        offset, length = self.span()
        self.assert_same_bytes(os.pread(self.fd, length + 9, offset),
                               os.pread(self.plain, length + 9, offset))

    def read_direct(self):
        offset, length = self.span(SECTOR)
        with memoryview(self.aligned)[:length] as room:
            self.assertEqual(os.preadv(self.direct, [room], offset), length)
        self.assert_same_bytes(self.aligned[:length], os.pread(self.plain, length, offset))

    def seek(self):
        hole, end = os.lseek(self.fd, self.span()[0], os.SEEK_HOLE), self.size
        with contextlib.suppress(OSError):
            end = os.lseek(self.fd, hole, os.SEEK_DATA)
        self.assertTrue(end > hole or hole == self.size)
        self.assert_same_bytes(os.pread(self.plain, end - hole, hole), bytes(end - hole))

    def sync(self):
        os.fsync(self.fd)

    def content(self, fd):
        return os.pread(fd, len(DISK) + PAGE, FAR - PAGE)

    def capture(self):
        self.command(harness.tool("capture_disk"), self.inode, "next")
        with open(self.mnt / "tags/next/disks/root", "rb") as file:
            self.assert_same_bytes(self.content(file.fileno()), self.content(self.plain))
        self.layerfs("gc")

    def step(self):
        weights = {self.write: 300, self.write_direct: 150, self.zero: 100, self.read: 250,
                   self.read_direct: 100, self.seek: 50, self.sync: 20, self.capture: 3}
        self.random.choices(list(weights), list(weights.values()))[0]()

    @contextlib.contextmanager
    def meanwhile(self, action, pause):
        done, failures = threading.Event(), []

        def repeat():
            try:
                while not done.wait(pause):
                    action()
            except Exception as failure:
                failures.append(failure)

        thread = threading.Thread(target=repeat)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        self.assertEqual(failures, [])

    def kill_worker(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(mount_status(self.mnt)["worker_pid"], signal.SIGKILL)

    def test_it_equals_a_plain_file_while_workers_die(self):
        self.start()
        with self.meanwhile(self.kill_worker, 0.1):
            steps = 0
            while steps < STEPS or mount_status(self.mnt)["requests_replayed"] == 0:
                self.step()
                steps += 1
        self.assert_same_bytes(self.content(self.fd), self.content(self.plain))
        status = mount_status(self.mnt)
        print(f"{steps} steps, {status['restarts']} kills, {status['requests_replayed']} replays")
        self.assertEqual(status["failures"], 0)

    def test_a_capture_in_the_middle_of_a_write_does_not_lose_it(self):
        self.start()
        self.write()
        first = next(self.store.glob("clones/*/0.*.pages"))
        self.capture()
        # A lease on the next generation's file stops the worker once it has read the head.
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        with open(os.open(first.with_name("1" + first.name[1:]), os.O_CREAT)) as leased, \
                ThreadPoolExecutor() as pool:
            fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            writing = pool.submit(self.write)
            wait_for(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) == fcntl.F_UNLCK, "the worker")
            self.command(harness.tool("capture_disk"), self.inode, "next")
            fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            writing.result()
        self.assert_same_bytes(self.content(self.fd), self.content(self.plain))

    def after_power_cut(self, image, name):
        """The disk as a machine finds it that has only what has reached the store's device."""
        copy, store = self.dir / f"{name}.img", self.dir / name
        self.command("cp", "--sparse=always", image, copy)
        self.mount_file_system(store, "-o", "loop", copy)
        with self.mounted(at="later", env={"LAYERFS_STORE": str(store)}) as mnt:
            with open(mnt / "clones/one/disks/root", "rb") as file:
                return self.content(file.fileno())

    def test_a_power_cut_keeps_all_that_was_synced(self):
        image = self.sparse_file("store.img", 64 * MIB)
        self.command(harness.need_program("mkfs.ext4"), "-q", "-b", PAGE, "-E",
                     "lazy_itable_init=0,lazy_journal_init=0", image)
        self.mount_file_system(self.store, "-o", "loop,commit=600", image)
        self.start()
        synchronous = self.open(self.disk, os.O_DSYNC)
        for cut, make_durable in enumerate([self.sync, lambda: self.write(synchronous),
                                            self.capture, self.sync]):
            for _ in range(10):
                self.write()
                self.zero()
            if cut == 3:
                self.kill_worker()
            make_durable()
            states = [self.content(self.plain)]
            for _ in range(10):
                self.write()
                states.append(self.content(self.plain))
            # The worst order of writeback: the maps, and none of the pages.
            for path in self.store.glob("clones/*/*.map"):
                os.fsync(self.open(path))
            found = self.after_power_cut(image, f"cut{cut}")
            for at in range(0, len(found), SECTOR):
                self.assertTrue(any(found[at:at + SECTOR] == state[at:at + SECTOR]
                                    for state in states), f"cut {cut} lost the sector at {at}")


if __name__ == "__main__":
    harness.main()
