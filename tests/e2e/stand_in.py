"""A process that makes a VMM's system calls when it is told to, and is idle in between."""

import ctypes
import fcntl
import itertools
import mmap
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time

PROT_NONE = 0
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_PAGEOUT = 21
CLONE_NEWNS = 0x20000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
MNT_DETACH = 2
KVM_CREATE_VM, KVM_CREATE_VCPU, KVM_CREATE_IRQCHIP, KVM_RUN = 0xAE01, 0xAE41, 0xAE60, 0xAE80
KVM_SET_MP_STATE, KVM_MP_STATE_HALTED = 0x4004AE99, 3
IO_URING_SETUP, IO_URING_ENTER, IORING_OFF_SQES = 425, 426, 0x10000000
IORING_OP_POLL_ADD, IORING_OP_READ = 6, 22
IO_URING_REGISTER, IORING_REGISTER_BUFFERS = 427, 0


class StandIn:
    """Calls to the methods of Calls run in the process. `prefix` may be `layerfs run --`."""

    def __init__(self, case, prefix=()):
        self.process = case.spawn(*prefix, sys.executable, "-B", __file__, stdin=-1, stderr=None)
        self.pid = self.process.pid

    def __getattr__(self, name):
        def call(*arguments, **options):
            pickle.dump((name, arguments, options), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        return call


class Calls:
    def __init__(self):
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._threads, self._halt = [], threading.Event()
        self.hands_over = False
        sys.setswitchinterval(0.0005)

    def libc(self, name, *arguments):
        function = getattr(self._libc, name)
        function.restype = ctypes.c_long if name == "mmap" else ctypes.c_int
        result = function(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
        if result == -1:
            raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
        return result

    def map_file(self, path, length=None, offset=0, at=0, open_flags=os.O_RDONLY, flags=0):
        fd = os.open(path, open_flags)
        flags |= mmap.MAP_PRIVATE | (MAP_FIXED if at else 0)
        address = self.libc("mmap", at, length or os.fstat(fd).st_size, READ_WRITE, flags, fd, offset)
        os.close(fd)
        return address

    def map_anonymous(self, length, at=0, protection=READ_WRITE, flags=0):
        flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED if at else 0)
        return self.libc("mmap", at, length, protection, flags, -1, 0)

    def reserve(self, length):
        """Address space with a guard page on each side, so that no neighbour is there by chance."""
        guarded = self.map_anonymous(length + 2 * mmap.PAGESIZE, 0, PROT_NONE, MAP_NORESERVE)
        return guarded + mmap.PAGESIZE

    def make_mappings(self, count):
        start = self.reserve(count * mmap.PAGESIZE)
        for page in range(0, count, 2):
            self.libc("mprotect", start + page * mmap.PAGESIZE, mmap.PAGESIZE, mmap.PROT_READ)

    def read(self, address, length):
        return ctypes.string_at(address, length)

    def read_each(self, addresses, length):
        return [self.read(address, length) for address in addresses]

    def write(self, address, data):
        ctypes.memmove(address, data, len(data))

    def fill(self, address, byte, length):
        ctypes.memset(address, byte, length)

    def _repeat(self, step, pause=0):
        def run():
            for turn in itertools.count(1):
                step(turn)
                if self._halt.wait(pause) if pause else self._halt.is_set():
                    return
        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def keep_counting(self, addresses, pause=0):
        """A thread writes 1 to each address in turn, then 2, and so on."""
        cells = [ctypes.c_uint64.from_address(address) for address in addresses]

        def step(turn):
            for cell in cells:
                cell.value = turn
        step(0)
        self._repeat(step, pause)

    def keep_ballooning(self, address):
        """A thread maps a page of zeros there, writes a 1 to it, and begins again."""
        def step(_):
            self.fill(self.map_anonymous(mmap.PAGESIZE, at=address), 1, 1)
        step(0)
        self._repeat(step)

    def keep_dropping(self, address, pages, note):
        """A thread drops each page in turn, and writes it again as it was. While one has lost its
        bytes and has at most the first again, its number is at `note`."""
        dropped = ctypes.c_uint64.from_address(note)

        def step(turn):
            page = turn % pages + 1
            start = address + page * mmap.PAGESIZE
            saved = self.read(start, mmap.PAGESIZE)
            self.libc("madvise", start, mmap.PAGESIZE, mmap.MADV_DONTNEED)
            dropped.value = page
            self.write(start, saved[:1])
            dropped.value = 0
            self.write(start, saved)
        self._repeat(step)

    def keep_starting_threads(self):
        def step(_):
            thread = threading.Thread(target=time.sleep, args=(0,))
            thread.start()
            thread.join()
        self._repeat(step)

    def halt_threads(self):
        self._halt.set()
        while self._threads:
            thread = self._threads.pop()
            while thread.join(0.002) or thread.is_alive():
                if signal.getsignal(signal.SIGUSR2) != signal.SIG_DFL:
                    self._libc.tgkill(os.getpid(), thread.native_id, signal.SIGUSR2)
        self._halt.clear()

    def end_main_thread(self):
        """Another thread takes the calls from here on."""
        self.hands_over = True

    def run_vcpu(self):
        """Starts a KVM guest that halts for ever, inside KVM_RUN. halt_threads() pauses it."""
        vm = self.libc("ioctl", self.open("/dev/kvm"), KVM_CREATE_VM, 0)
        self.libc("ioctl", vm, KVM_CREATE_IRQCHIP, 0)
        vcpu = self.libc("ioctl", vm, KVM_CREATE_VCPU, 0)
        fcntl.ioctl(vcpu, KVM_SET_MP_STATE, struct.pack("I", KVM_MP_STATE_HALTED))
        signal.signal(signal.SIGUSR2, lambda *_: None)
        self._repeat(lambda _: self._libc.ioctl(vcpu, KVM_RUN, 0))
        return self._threads[-1].native_id

    def ring_new(self):
        """An io_uring of one entry."""
        params = ctypes.create_string_buffer(120)
        self._ring = self.libc("syscall", IO_URING_SETUP, 1, params)
        self._ring_tail = mmap.mmap(self._ring, mmap.PAGESIZE), struct.unpack_from("I", params, 44)[0]
        self._ring_entry = mmap.mmap(self._ring, 64, offset=IORING_OFF_SQES)

    def ring_submit(self, operation, path, address=0, length=0, flags=0):
        queue, tail = self._ring_tail
        self._ring_entry[:32] = struct.pack("BxxxiQQII", operation, self.open(path), 0, address,
                                            length, flags)
        struct.pack_into("I", queue, tail, struct.unpack_from("I", queue, tail)[0] + 1)
        self.libc("syscall", IO_URING_ENTER, self._ring, 1, 0, 0, 0, 0)

    def ring_pin(self, address, length):
        self.libc("syscall", IO_URING_REGISTER, self._ring, IORING_REGISTER_BUFFERS,
                  struct.pack("QQ", address, length), 1)

    def start_receiving(self):
        """A thread waits on a socket that has a timeout, and ends at any result, even EINTR."""
        self._sockets = socket.socketpair()
        self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 3600, 0))
        self._receiver = threading.Thread(target=self._libc.recv, daemon=True, args=(
            self._sockets[0].fileno(), ctypes.create_string_buffer(1), 1, 0))
        self._receiver.start()
        return self._receiver.native_id

    def count_signals(self, number):
        """Each delivery leaves a byte in a pipe, whose reading end is returned."""
        reading, writing = os.pipe2(os.O_NONBLOCK)
        signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(writing)
        return reading

    def open(self, path):
        return os.open(path, os.O_RDWR)

    def enter_jail(self, root):
        """As Firecracker's jailer does: no mount is left but those below `root`."""
        root = os.fsencode(root)
        self.libc("unshare", CLONE_NEWNS)
        self.libc("mount", None, b"/", None, MS_SLAVE | MS_REC, None)
        self.libc("mount", root, root, None, MS_BIND | MS_REC, None)
        os.chdir(root)
        os.mkdir("old")
        self.libc("pivot_root", b".", b"old")
        os.chdir("/")
        self.libc("umount2", b"old", MNT_DETACH)

    def become(self, user):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)


def serve(calls):
    while sys.stdin.buffer.peek(1):
        name, arguments, options = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(calls, name)(*arguments, **options), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        if calls.hands_over:
            calls.hands_over = False
            threading.Thread(target=serve, args=(calls,)).start()
            ctypes.CDLL(None).pthread_exit(None)


if __name__ == "__main__":
    serve(Calls())
