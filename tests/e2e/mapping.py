"""Looking at a file as a VMM and the page cache do, for the tests of the mount."""

import contextlib
import ctypes
import mmap
import os
import signal
from pathlib import Path

from harness import PAGE, wait_for

LIBC = ctypes.CDLL(None, use_errno=True)
MAP_NORESERVE = 0x4000


def private_map(path, flags=os.O_RDONLY):
    fd = os.open(path, flags)
    try:
        return mmap.mmap(fd, 0, mmap.MAP_PRIVATE | MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE)
    finally:
        os.close(fd)


def page_is_readable(mapping, page):
    """Faults a page in. False where an access would end in SIGBUS."""
    # The kernel does the reading. MADV_POPULATE_READ would retry a bad page for ever on Linux 6.1.
    reader, writer = os.pipe()
    try:
        with memoryview(mapping) as view, view[page * PAGE:page * PAGE + 1] as byte:
            return os.write(writer, byte) == 1
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def cached_pages(mapping):
    """The numbers of the pages of a mapped file that are in the page cache."""
    flags = (ctypes.c_ubyte * -(-len(mapping) // PAGE))()
    start = ctypes.c_char.from_buffer(mapping)
    if LIBC.mincore(ctypes.byref(start), ctypes.c_size_t(len(mapping)), flags) != 0:
        raise OSError(ctypes.get_errno(), "mincore")
    return {page for page, flag in enumerate(flags) if flag & 1}


def drop_cache(path):
    fd = os.open(path, os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


def map_lines(mountpoint, tag, name="memory"):
    """MAPS/NAME as a list of (offset, length, source, source offset)."""
    lines = (Path(mountpoint) / "tags" / tag / "MAPS" / name).read_text().splitlines()
    return [(int(a), int(b), source, int(c)) for a, b, source, c in map(str.split, lines)]


def thread_files(pid, name):
    """{thread: its /proc file of this name}, without the threads that end meanwhile."""
    texts = {}
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                texts[int(task.name)] = (task / name).read_text()
    return texts


def thread_states(pid):
    return {stat.rpartition(") ")[2][0] for stat in thread_files(pid, "stat").values()}


def is_running(pid):
    return bool(thread_states(pid) - {"Z", "X"})


def freeze(pid):
    """After SIGSTOP alone, the threads work on until one of them has taken the signal."""
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: thread_states(pid) == {"T"}, "every thread to stop")
