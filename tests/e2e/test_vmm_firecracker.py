"""Firecracker's own snapshot files, and how it maps them. test_firecracker.py drives its API."""

import os
import random
import re
import struct

import harness
from harness import GIB, MIB, PAGE, noise, prose
from stand_in import MAP_NORESERVE, StandIn

# Guest addresses skip from 3 to 4 GiB. The file does not, and is mapped as two regions.
LOW_REGION = 3 * GIB
NOBODY = 65534


def stamp(page, generation):
    """How a page begins. Generation 0 stands for a page of zeros."""
    return struct.pack("<QQ", page, generation) if generation else bytes(16)


class Firecracker(harness.Case):
    def write_memory_file(self, name, size, pages):
        """Sets the length, then seeks over what is clean and writes what is dirty, zeros too."""
        # In RAM, since some disks take minutes to delete a file of so many extents.
        fd = os.memfd_create(name)
        self.addCleanup(os.close, fd)
        with open(fd, "wb", buffering=0, closefd=False) as file:
            file.truncate(size)
            for page in sorted(pages):
                file.seek(page * PAGE)
                file.write(stamp(page, pages[page]).ljust(PAGE, b"\0"))
        return f"/proc/{os.getpid()}/fd/{fd}"

    def restore(self, vmm, memory, size):
        """Returns a function from a page's number to its address."""
        low = vmm.map_file(memory, min(size, LOW_REGION), flags=MAP_NORESERVE)
        high = size > LOW_REGION and vmm.map_file(memory, size - LOW_REGION, LOW_REGION,
                                                  flags=MAP_NORESERVE)
        return lambda page: page * PAGE + (low if page * PAGE < LOW_REGION else high - LOW_REGION)

    def assert_pages(self, vmm, address_of, pages, numbers):
        got = vmm.read_each([address_of(page) for page in numbers], 16)
        wrong = [page for page, begins in zip(numbers, got) if begins != stamp(page, pages.get(page))]
        self.assertEqual(wrong[:10], [])

    def data_pages(self, mnt, tag):
        top = max((mnt / f"tags/{tag}/LAYERS/memory").iterdir())
        return (top / "pages").stat().st_size // PAGE

    def test_a_chain_of_diffs_of_an_8_gib_guest(self):
        size, rng = 8 * GIB, random.Random(1)
        edge, last = LOW_REGION // PAGE, size // PAGE - 1
        # Dirty pages come in clusters: here every other page, in 100 places.
        fragments = [start + 2 * n for start in rng.sample(range(0, last - 2000, 2000), 100)
                     for n in range(1000)]
        base = dict.fromkeys([0, edge - 1, edge, last, *fragments[:3000], *range(5001, 6001, 2)], 1)
        first = dict.fromkeys(fragments, 2)
        first.update(dict.fromkeys(fragments[:1000], 0))  # zeros over data
        first.update(dict.fromkeys(fragments[1000:2000], 1))  # dirty, but as they were
        second = {edge - 1: 3, edge: 0, last: 3, fragments[0]: 3, fragments[-1]: 0}

        self.snapshot("import", self.write_memory_file("base", size, base), "base")
        for tag, parent, diff in ("first", "base", first), ("second", "first", second):
            self.snapshot("import", self.write_memory_file("diff", size, diff), tag, "--diff",
                          "--parent", parent, "--add", f"state={self.file('state', tag.encode())}")
        mnt, vmm = self.mount(), StandIn(self)
        self.assertEqual(self.data_pages(mnt, "first"), len(fragments) - 2000)
        self.assertEqual((mnt / "tags/second/state").read_bytes(), b"second")

        some = sorted({*base, *second, *rng.sample(range(last), 500), *range(edge - 50, edge + 50)})
        self.assert_pages(vmm, self.restore(vmm, mnt / "tags/first/memory", size), base | first, some)
        vmm = StandIn(self)
        address_of = self.restore(vmm, mnt / "tags/second/memory", size)
        self.assert_pages(vmm, address_of, base | first | second, sorted({*some, *fragments}))

        # The guest runs on and its balloon inflates. A capture is what its next diff would be.
        third = {1: 4, edge + 1: 4, fragments[5000]: 0, fragments[5001]: 0}
        for page in 1, edge + 1:
            vmm.write(address_of(page), stamp(page, 4))
        vmm.map_anonymous(3 * PAGE, at=address_of(fragments[5000]))
        third[fragments[5000] + 1] = 0
        self.assertEqual(self.snapshot("capture", "--pid", vmm.pid, "captured"), self.snapshot(
            "import", self.write_memory_file("diff", size, third), "third", "--diff", "--parent",
            "second"))

    def follow_the_docs(self, tracking, diff):
        """Runs the commands for a diff. Their api() writes diff, as Firecracker would."""
        page = (harness.SOURCE / "docs/vmm/firecracker.md").read_text()
        commands = re.search(r"(?s)## Import.*?```sh\napi\(\)[^\n]*\n(.*?)```", page)[1]
        api = f"""api() {{
            case $2 in
            machine-config) echo '{{"smt":false,"track_dirty_pages":{tracking}}}' ;;
            snapshot/create) echo devices >vm.state; cp {diff} vm.diff ;;
            esac
        }}\n"""
        path = f"{harness.LAYERFS.parent}:{os.environ['PATH']}"
        self.command("sh", "-c", api + commands, env={"PATH": path}, status=None)

    def test_the_docs_take_no_diff_that_may_lack_swapped_pages(self):
        memory = prose(MIB)
        self.import_bytes(memory, "base")
        diff = self.sparse_file("diff", MIB, {0: noise(PAGE)})
        self.follow_the_docs("false", diff)
        self.assertEqual(os.listdir(self.store / "tags"), ["base"])
        self.follow_the_docs("true", diff)
        self.assert_same_bytes(self.exported("step-1"), noise(PAGE) + memory[PAGE:])

    def test_a_full_snapshot_has_no_holes_and_costs_what_changed(self):
        memory = prose(2 * MIB) + bytes(6 * MIB)
        self.import_bytes(memory, "base")
        changed = harness.patched(memory, {PAGE: noise(PAGE), 7 * MIB: b"new"})
        self.import_bytes(changed, "later", "--parent", "base")
        mnt, vmm = self.mount(), StandIn(self)
        self.assertEqual(self.data_pages(mnt, "later"), 2)
        address_of = self.restore(vmm, mnt / "tags/later/memory", len(memory))
        self.assert_same_bytes(vmm.read(address_of(0), len(memory)), changed)

    def test_a_jailed_vm_restores_through_a_bind_mount_and_is_captured(self):
        harness.need_root()
        memory = prose(MIB)
        self.import_bytes(memory, "base", "--add", f"state={self.file('state', b'devices')}")
        snapshot = (self.mount("-o", "allow_other") / "tags/base").resolve()
        for jail, source, path in (("folder", snapshot, "/snapshot/memory"),
                                   ("file", snapshot / "memory", "/snapshot")):
            with self.subTest(jail):
                inside = self.dir / jail / "snapshot"
                inside.parent.mkdir(0o755)
                inside.mkdir() if source.is_dir() else inside.touch()
                self.command("mount", "--bind", source, inside)
                vmm = StandIn(self)
                vmm.enter_jail(inside.parent)
                self.command("umount", inside)
                vmm.become(NOBODY)
                ram = self.restore(vmm, path, MIB)(0)
                self.assert_same_bytes(vmm.read(ram, MIB), memory)
                vmm.write(ram, jail.encode())
                self.assertEqual(self.snapshot("capture", "--pid", vmm.pid, "captured"),
                                 self.import_bytes(harness.patched(memory, {0: jail.encode()}),
                                                   "imported", "--parent", "base"))
                self.assertNotEqual(os.stat(f"/proc/{vmm.pid}/root").st_ino, os.stat("/").st_ino)


if __name__ == "__main__":
    harness.main()
