#!/usr/bin/env python3
"""The same work on ten times the data: ten copies of the guest, no two of which share a page."""

import mmap

import rows
from harness import MIB, PAGE
from mount_rows import Contenders, measure_restores
from rows import emit, layerfs, milliseconds
from store_rows import import_time

ROUNDS = min(rows.ROUNDS, 3)


def write_copies(images, count, folder):
    """Returns the image and its two working sets. Each page of data gets its copy's number."""
    folder.mkdir()
    image = folder / "base.mem"
    size = (images / "base.mem").stat().st_size
    with open(images / "base.mem", "rb") as source, open(image, "wb") as copies:
        copies.truncate(count * size)
        for offset in range(0, size, MIB):
            chunk = bytearray(source.read(MIB))
            marked = [at for at in range(0, MIB, PAGE) if chunk[at:at + PAGE] != bytes(PAGE)]
            for copy in range(count if marked else 0):
                for at in marked:
                    chunk[at + PAGE - 1] = copy + 1
                copies.seek(copy * size + offset)
                copies.write(chunk)
    lists = [folder / f"working-set-{number}.txt" for number in (1, 2)]
    for pages in lists:
        touched = [int(line) for line in (images / pages.name).read_text().split()]
        pages.write_text("".join(f"{copy * size // PAGE + page}\n"
                                 for copy in range(count) for page in touched))
    return image, *lists


def use_memory(size):
    """A hypervisor may take back memory that has lain free, and be slow to return it. Without
    this, only the small runs would find theirs left over from the run before."""
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()


def work_on(images, count, folder):
    image, pages, other_pages = write_copies(images, count, folder)
    contenders = Contenders(image, folder)
    if count > 1:
        measure_restores(contenders, pages, other_pages, "ten times the data: ", ROUNDS)

    def every_page(name):
        with getattr(contenders, name)() as path:
            use_memory(image.stat().st_size * 5 // 4)
            return contenders.touch(path)

    return {
        "import": lambda: import_time(folder / "imported", image),
        "id": lambda: milliseconds(layerfs, contenders.store, "id", image),
        "cold touch of every page": lambda: every_page("ours"),
        "verify": lambda: milliseconds(layerfs, contenders.store, "verify"),
        "squashfs": lambda: every_page("kernel"),
    }


def measure(images, scratch):
    work = {count: work_on(images, count, scratch / f"copies-{count}") for count in (1, 10)}
    times = rows.rounds({(name, count): work[count][name] for name in work[1] for count in work}, ROUNDS)
    for name in [name for name in work[1] if name != "squashfs"]:
        emit(f"ten times the data: {name}", "ms", times[name, 10], "at the guest's size",
             times[name, 1], 11)
    emit("ten times the data: cold touch of every page", "ms", times["cold touch of every page", 10],
         "kernel squashfs", times["squashfs", 10], 1.0)


if __name__ == "__main__":
    rows.main(measure)
