"""Every mount learns working sets by itself, and they stay right."""

import contextlib
import fcntl
import mmap
import os
import random
import shutil
import statistics
from itertools import pairwise
from pathlib import Path

import front
import harness
from harness import MIB, PAGE, mount_status, noise, patched, prose, wait_for
from mapping import cached_pages, drop_cache, private_map
from microvm import PEEK, Firecracker
from remote_case import working_set
from stand_in import StandIn
from working_set_case import WorkingSetCase, need_huge_pages

DATA = prose(20 * MIB) + bytes(4 * MIB) + prose(8 * MIB, 1)
PAGES = len(DATA) // PAGE
SHUFFLED = random.Random(1).sample(range(PAGES), PAGES)
USUAL, OTHER, RARE = SHUFFLED[:1000], SHUFFLED[1000:2000], SHUFFLED[2000:]
CHILD = patched(DATA, {page * PAGE: noise(99, page) for page in USUAL[::10]})
# One page in 32 is left for the guest to fault in.
NEARLY_ALL = 0.95
CONTROL_COMPOSING = 0xF715


class Learning(WorkingSetCase):
    data = DATA

    def restore(self, pages, tag="base", data=DATA, options=()):
        """Cold, on a mount of its own unless there is one. Returns the pages that came unasked."""
        with contextlib.ExitStack() as stack:
            if harness.is_mounted(self.mnt):
                drop_cache(self.path(tag))
            else:
                stack.enter_context(self.mounted(*options))
            with private_map(self.path(tag)) as mapping:
                self.await_prefetch()
                prefetched = cached_pages(mapping)
                self.touch(mapping, pages, data)
                return prefetched

    def assert_fits(self, prefetched, pages, covers=NEARLY_ALL, excess=0.0):
        self.assertGreaterEqual(len(prefetched & set(pages)), covers * len(pages))
        self.assertLessEqual(len(prefetched - set(pages)), excess * len(pages))

    def shown(self, tag="base"):
        return self.json("show", tag)["files"][0]["working_set"]

    def records(self):
        return sorted((self.store / "learnt").iterdir())

    def listed(self, record=None):
        record, = [record] if record else self.records()
        data = record.read_bytes()
        return list(memoryview(data[24:24 + 4 * int.from_bytes(data[8:12], "little")]).cast("I"))


class EveryMount(Learning):
    def test_the_next_restore_gets_what_the_last_touched_and_nothing_else(self):
        self.mount()
        self.assertEqual(self.restore(USUAL), set())
        wait_for(lambda: self.status("working_sets_saved"), "the set")
        self.assertEqual(self.listed(), USUAL)
        self.assert_fits(self.restore(USUAL), USUAL)
        status = mount_status(self.mnt)
        # More, if the open that dropped the cache lasted long enough to start a prefetch too.
        self.assertGreaterEqual(status["pages_prefetched"] + status["reads_waited"], len(USUAL))
        self.assertLess(status["reads_waited"], len(USUAL) / 20)
        self.assertEqual(self.shown(), {"pages": len(USUAL), "learnt": True, "inherited": False,
                                        "stored_bytes": self.records()[0].stat().st_size})
        self.assertRegex(self.layerfs("show", "base").stdout, "working set: 1000 pages .* learnt")

    def test_unless_it_is_told_not_to(self):
        self.restore(USUAL, options=("-o", "nolearn"))
        self.assertEqual(self.records(), [])
        self.restore(USUAL)
        self.assertEqual(self.restore(OTHER, options=("-o", "nolearn")), set(USUAL))
        self.assertEqual(self.listed(), USUAL)

    def test_from_a_vm_that_goes_on_running(self):
        self.mount()
        with private_map(self.path(), os.O_RDWR) as mapping:
            self.touch(mapping, USUAL)
            learnt = wait_for(lambda: (pages := (self.shown() or {}).get("pages", 0)) > 900 and pages, "the set")
            self.assertLess(self.json("warm", "base")["bytes"], 1.1 * learnt * PAGE)
            # As QEMU 7.2 does, this empties the cache.
            with private_map(self.path(), os.O_RDWR) as second:
                self.touch(second, RARE[:1])
                self.await_prefetch()
                self.assert_fits(cached_pages(second), USUAL, 0.85, 0.01)

    def test_beside_a_descriptor_that_stays_open(self):
        self.mount()
        with open(self.path(), "rb"):
            self.restore(USUAL)
            wait_for(lambda: (self.shown() or {}).get("pages") == len(USUAL), "the set")
            self.assert_fits(self.restore(USUAL), USUAL)

    def test_through_a_composed_mapping(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        with_data = [page for page in USUAL if CHILD[page * PAGE]]
        for _ in range(2):
            with self.mounted():
                vmm = StandIn(self, (harness.LAYERFS, "run", "--"))
                address = vmm.map_file(self.path("child"))
                self.await_prefetch()
                self.assertEqual(vmm.read_each([address + page * PAGE for page in with_data], 1),
                                 [bytes([CHILD[page * PAGE]]) for page in with_data])
                reads = self.status("reads")
                harness.stop(vmm.process)
        self.assertLess(reads, len(USUAL) / 10)
        self.assert_fits(self.restore(with_data, "child", CHILD), with_data)
        self.assertEqual(self.restore([]), set())

    def test_a_mapping_that_is_composed_late_leaves_no_flat_copy(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.restore(USUAL, "child", CHILD)
        self.mount()
        with private_map(self.path("child")) as flat:
            self.await_prefetch()
            self.assert_fits(cached_pages(flat), USUAL)
            (self.mnt / "tags/child/MAPS/memory").read_bytes()
            self.await_prefetch()
            self.assertEqual(cached_pages(flat), set())

    def test_through_a_firecracker_that_loads_the_flat_file_and_is_then_composed(self):
        harness.need_root()
        booted = Firecracker(self, real=False)
        booted.boot(len(DATA))
        state = booted.snapshot("Full")[:2]
        self.import_bytes(CHILD, "child", "--parent", "base", *state)
        with_data = [page for page in USUAL if CHILD[page * PAGE]]
        self.restore(with_data, "child", CHILD)
        self.mount()
        vm = Firecracker(self, real=False)
        self.layerfs("restore", "child", "--firecracker", vm.socket)
        for page in with_data:
            self.assertEqual(vm.ask(PEEK, page * PAGE) & 0xFF, CHILD[page * PAGE])
            if page == with_data[0]:
                self.await_prefetch()
        self.assertLess(self.status("reads"), len(with_data) / 10)
        self.assertLess(self.status("pages_verified"), 1.1 * len(with_data))
        harness.stop(vm.process)

    def test_a_flat_mapping_that_is_not_composed_after_all_gets_it_with_its_next_fault(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.restore(USUAL, "child", CHILD)
        self.mount()
        with open(self.path("child"), "rb") as announced:
            fcntl.ioctl(announced, CONTROL_COMPOSING)
            with private_map(self.path("child")) as mapping:
                self.touch(mapping, RARE[:1], CHILD)
                self.await_prefetch()
                announced.close()
                more = iter(RARE)
                wait_for(lambda: self.touch(mapping, [next(more)], CHILD) or self.status("prefetches"), "a prefetch")
                self.await_prefetch()
                self.assert_fits(cached_pages(mapping), USUAL, excess=0.1)

    def test_runs_that_were_read_ahead_of_are_learnt_as_far_as_they_were_used(self):
        runs = [page for start, count in ((3000, 300), (500, 200), (7000, 100), (1500, 32), (2000, 64))
                for page in range(start, start + count)]
        with self.mounted(), private_map(self.path()) as mapping:
            for page in runs:
                self.touch(mapping, [page])
                if page % 4 == 0:
                    self.await_prefetch()
        self.assertLessEqual(set(self.listed()), set(runs))
        self.assertGreater(len(self.listed()), 0.93 * len(runs))

    def test_pages_that_ascend_with_gaps_are_learnt_and_not_read_ahead_of(self):
        for name, pages in ("scattered", sorted(SHUFFLED[:2000])), ("every other", list(range(0, PAGES, 2))):
            with self.subTest(name):
                with self.mounted():
                    self.restore(pages)
                    self.assertEqual(self.status("scan_windows"), 0)
                self.assertEqual(self.listed(), pages)
                self.records()[0].unlink()

    def test_readahead_for_huge_pages_is_neither_read_nor_learnt(self):
        need_huge_pages()
        for _ in range(2):
            with self.mounted(), private_map(self.path()) as mapping:
                mapping.madvise(mmap.MADV_HUGEPAGE)
                self.touch(mapping, USUAL[:100])
                self.await_prefetch()
                self.assertLess(len(cached_pages(mapping)), 200)
                self.assertEqual(self.status("failures"), 0)
        self.assert_fits(self.restore([]), USUAL[:100], 0.9, 0.3)

    def test_a_scan_with_huge_pages_still_reads_ahead(self):
        need_huge_pages()
        with self.mounted(), private_map(self.path()) as mapping:
            mapping.madvise(mmap.MADV_HUGEPAGE)
            self.touch(mapping, range(PAGES))
            self.assertLess(self.status("reads"), PAGES / 2)
        self.assertEqual(self.records(), [])


class StaysRight(Learning):
    def test_a_scan_teaches_nothing_and_replaces_nothing(self):
        def through_a_mapping(pages):
            with private_map(self.path()) as mapping:
                self.touch(mapping, pages)

        def in_four_places_at_once():
            with open(self.path(), "rb") as file:
                for offset in range(0, len(DATA) // 4, MIB // 16):
                    for part in 3, 2, 1, 0:
                        os.pread(file.fileno(), MIB // 16, part * len(DATA) // 4 + offset)

        scans = {
            "sha256sum": lambda: self.command("sha256sum", self.path()),
            "sparse copy": lambda: self.command("cp", "--sparse=always", self.path(), "copy"),
            "by pages": lambda: self.command("dd", f"if={self.path()}", "of=/dev/null", "bs=4k"),
            "the start": lambda: self.command("head", "-c", "300K", self.path(), binary=True),
            "a part": lambda: self.command("dd", f"if={self.path()}", "of=/dev/null", "bs=1M", "skip=9", "count=3"),
            "mapped": lambda: through_a_mapping(range(PAGES)),
            "threads": in_four_places_at_once,
        }
        for known in [], USUAL:
            self.restore(known)
            before = [hash(record.read_bytes()) for record in self.records()]
            for name, scan in scans.items():
                with self.subTest(name, known=len(known)):
                    with self.mounted():
                        scan()
                    self.assertEqual([hash(record.read_bytes()) for record in self.records()], before)
        self.assertEqual(self.listed(), USUAL)

    def test_a_guest_that_is_migrated_teaches_what_it_touched_before(self):
        interrupted = [page for start in range(0, PAGES, 512) for page in (*range(start, start + 512), start // 3)]
        self.restore(USUAL + interrupted)
        self.assert_fits(self.restore([]), USUAL, 0.9, 0.3)

    def test_twenty_restores_leave_it_as_good(self):
        used, unused = [], []
        for number in range(20):
            pages = USUAL[:870] + random.Random(number).sample(RARE, 130)
            prefetched = self.restore(random.Random(number).sample(pages, len(pages)))
            used.append(len(prefetched & set(pages)))
            unused.append(len(prefetched - set(pages)))
        self.assertGreater(statistics.median(used[10:]), 750)
        self.assertLess(statistics.median(unused[10:]), 330)
        for _ in range(4):
            prefetched = self.restore(USUAL)
        self.assert_fits(prefetched, USUAL, 0.9, 0.2)

    def test_restores_that_find_it_all_cached_or_stop_early_cost_it_nothing(self):
        self.restore(USUAL)
        with self.mounted():
            self.layerfs("warm", "base")
            for _ in range(3):
                with private_map(self.path()) as mapping:
                    self.await_prefetch()
                    self.touch(mapping, USUAL)
        for pages in [], USUAL[:3], USUAL[:200], USUAL, USUAL[:200], USUAL:
            self.assert_fits(self.restore(pages), USUAL)

    def test_a_changed_workload_is_learnt_within_three(self):
        for name, pages in (("another", OTHER), ("half of each", USUAL[:500] + OTHER[:500]),
                            ("a small part", USUAL[:200]), ("a small other", OTHER[:100])):
            with self.subTest(name):
                shutil.rmtree(self.store / "learnt")
                self.restore(USUAL)
                for _ in range(3):
                    self.restore(pages)
                self.assert_fits(self.restore(pages), pages, 0.9, 0.3)

    def test_it_has_no_cap(self):
        count = 300_000
        self.layerfs("import", self.sparse_file("large", 4 << 30, {0: b"x"}), "large")
        (self.store / "learnt" / self.bottom_layer("large")).write_bytes(working_set(range(count * 3, 0, -3)))
        self.assertEqual(self.shown("large")["pages"], count)
        with self.mounted(), private_map(self.path("large")) as mapping:
            wait_for(lambda: self.status("pages_prefetched") > 5000, "the prefetch")
            self.assertGreater(max(cached_pages(mapping)), count * 3 - 10)


class ACache(Learning):
    def setUp(self):
        super().setUp()
        self.restore(USUAL)

    def test_a_damaged_or_foreign_set_gives_right_bytes_and_is_learnt_again(self):
        record, = self.records()
        good = record.read_bytes()
        for offset in 0, 9, 12, 30, 24 + 4 * len(USUAL), len(good) // 2:
            record.write_bytes(good)
            harness.flip_byte(record, offset)
            self.restore(USUAL)
        record.write_bytes(good[:10])
        self.assertEqual(self.restore(USUAL), set())
        self.assertEqual(self.listed(), USUAL)

        other = noise(len(DATA))
        self.import_bytes(other, "other")
        record.rename(record.with_name(self.bottom_layer("other")))
        self.assert_fits(self.restore(USUAL, "other", other), USUAL)

    def test_it_goes_with_any_layer_that_it_has_pages_of(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.restore(OTHER, "child", CHILD)
        self.layerfs("gc")
        self.assertEqual(len(self.records()), 2)
        self.layerfs("rm", "child")
        self.layerfs("gc")
        self.assertEqual(self.listed(), USUAL)
        self.layerfs("flatten", "base", "flat")
        self.layerfs("rm", "base", "flat")
        self.layerfs("gc")
        self.assertEqual(self.records(), [])

    def test_a_recorded_set_wins_and_stays(self):
        self.restore(OTHER, options=["--record"])
        before = harness.tree_state(self.store)
        for _ in range(2):
            self.assertEqual(self.restore(USUAL), set(OTHER))
        self.assertEqual(harness.tree_state(self.store), before)
        self.assertFalse(self.shown()["learnt"])

    def test_a_read_only_store_learns_in_memory(self):
        harness.need_root()
        self.records()[0].unlink()
        self.command("mount", "-o", "bind,ro", self.store, self.store)
        self.addCleanup(self.command, "umount", self.store)
        with self.mounted():
            self.restore(USUAL)
            wait_for(lambda: len(self.restore([])) > 900, "the set")
            self.assert_fits(self.restore(USUAL), USUAL)
        self.assertEqual(self.records(), [])

    def test_its_folder_may_be_deleted_under_a_mount(self):
        self.mount()
        shutil.rmtree(self.store / "learnt")
        self.restore(OTHER)
        wait_for(lambda: self.status("working_sets_saved"), "the set")
        self.assertEqual(self.listed(), OTHER)

    def test_the_oldest_make_room_for_learnt_and_for_pulled_ones(self):
        harness.need_root()
        shutil.rmtree(self.store)
        self.store.mkdir()
        self.command("mount", "-t", "tmpfs", "-o", "size=100m", "small", self.store)
        self.addCleanup(self.command, "umount", self.store)
        for seed in range(4):
            data = noise(4 * MIB, seed)
            self.import_bytes(data, f"vm{seed}")
            self.restore([page for page in SHUFFLED if page < 1024][:200], f"vm{seed}", data)
            self.layerfs("push", f"vm{seed}", self.origin)
        self.assertEqual([bool(self.shown(f"vm{seed}")) for seed in range(4)], [False, False, True, True])
        for seed in range(2):
            self.layerfs("pull", self.origin, f"vm{seed}")
        self.assertEqual([bool(self.shown(f"vm{seed}")) for seed in range(4)], [True, True, False, False])

    def test_a_host_that_is_short_of_memory_gets_no_prefetch(self):
        harness.need_root()
        harness.need_device("/dev/fuse")
        short = self.file("meminfo", b"MemTotal: 1000000 kB\nMemAvailable: 9000 kB\n")
        script = """mount --bind "$1" /proc/meminfo && "$0" mount mnt || exit
                    exec 3<mnt/tags/base/memory
                    until grep -qx 'prefetches_running 0' mnt/status; do sleep 0.1; done
                    cat mnt/status; exec 3<&-; "$0" umount mnt"""
        self.mnt.mkdir(exist_ok=True)
        status = self.command("unshare", "--mount", "sh", "-c", script, harness.LAYERFS, short).stdout
        self.assertIn("pages_prefetched 0\n", status)
        self.assertIn("prefetch_pauses 10\n", status)


class NeverIgnorant(Learning):
    def test_an_import_inherits_also_when_it_is_flattened(self):
        self.restore(USUAL)
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.assertTrue(self.shown("child")["inherited"])
        self.layerfs("flatten", "child", "flat")
        self.layerfs("rm", "base")
        self.layerfs("gc")
        for tag in "child", "flat":
            self.assert_fits(self.restore(USUAL, tag, CHILD), USUAL)

    def test_a_capture_is_born_with_what_its_vm_had_touched_over_its_parents(self):
        self.restore(USUAL)
        with self.mounted("-o", "nolearn,noprefetch"):
            vmm = StandIn(self)
            address = vmm.map_file(self.path())
            vmm.read_each([address + page * PAGE for page in OTHER[:500]], 1)
            for page in OTHER[500:]:
                vmm.write(address + page * PAGE, b"new")
            self.layerfs("capture", "--pid", vmm.pid, "child")
            harness.stop(vmm.process)
        data = patched(DATA, {page * PAGE: b"new" for page in OTHER[500:]})
        self.assertLess(self.shown("child")["stored_bytes"], 5 * (len(USUAL) + len(OTHER)))
        self.assert_fits(self.restore(OTHER, "child", data), USUAL + OTHER)
        self.restore(OTHER, "child", data)
        self.assert_fits(self.restore(OTHER, "child", data), OTHER, 0.9, 0.3)

    def test_a_capture_takes_the_order_that_its_parent_has_learnt_since(self):
        with self.mounted("-o", "nolearn,noprefetch"):
            vmm = StandIn(self)
            address = vmm.map_file(self.path())
            vmm.read_each([address + page * PAGE for page in USUAL], 1)
            vmm.write(address + USUAL[0] * PAGE, b"new")
            self.layerfs("capture", "--pid", vmm.pid, "child")
            harness.stop(vmm.process)
        born, = self.records()
        self.assertEqual(self.listed(born), sorted(USUAL))
        self.restore(USUAL)
        self.restore(USUAL + OTHER, "child", patched(DATA, {USUAL[0] * PAGE: b"new"}))
        in_order = set(pairwise(self.listed(born))) & set(pairwise(USUAL))
        self.assertGreater(len(in_order), 0.8 * len(USUAL))

    def lazily(self, tag, data):
        """Returns the requests of a lazy host's restore, which has as good a set."""
        self.layerfs("push", tag, self.origin)
        server = self.front(self.origin)
        shutil.rmtree(self.store)
        self.layerfs("pull", "--lazy", server.url, tag)
        self.assertTrue(self.shown(tag)["learnt"])
        server.take_requests()
        with self.mounted():
            with private_map(self.path(tag)) as mapping:
                self.await_prefetch()
                self.assert_fits(cached_pages(mapping), USUAL)
                requests = server.take_requests()
                server.fault = front.refuse(503)
                self.command(harness.tool("touch_pages"), self.path(tag), self.page_file(USUAL))
                self.touch(mapping, USUAL, data)
        return requests

    def test_a_push_carries_it(self):
        self.restore(USUAL)
        self.assertLess(len(self.lazily("base", DATA)), 3)

    def test_a_lazy_host_connects_before_the_first_fault_and_tells_nobody_if_it_cannot(self):
        self.restore(USUAL)
        self.layerfs("push", "base", self.origin)
        server = self.front(self.origin)
        shutil.rmtree(self.store)
        self.layerfs("pull", "--lazy", server.url, "base")
        for fault in server.fault, front.refuse(503):
            server.fault = fault
            server.take_requests()
            with self.mounted():
                self.restore(USUAL)
                wait_for(server.take_requests, "a request")
                self.restore(USUAL)
                self.assertEqual(server.take_requests(), [])
                status = mount_status(self.mnt)
                self.assertEqual((status["failures"], status["reads_delayed"], status.get("outage")), (0, 0, None))

    def test_with_a_small_child_it_carries_the_list_alone(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.restore(USUAL, "child", CHILD)
        self.assertLess(len(self.lazily("child", CHILD)), 30)
        sent, = self.origin.glob("working-sets/*")
        self.assertLess(sent.stat().st_size, 5 * len(USUAL))

    def test_it_replaces_no_recorded_set_on_a_remote_or_from_one(self):
        def pulled(remote, store):
            self.layerfs("pull", remote, "base", "--store", store)
            return self.json("show", "base", "--store", store)["files"][0]["working_set"]

        recorded = shutil.copytree(self.store, self.dir / "recorded")
        self.restore(USUAL)
        with self.mounted("--record", "--store", recorded), private_map(self.path()) as mapping:
            self.touch(mapping, OTHER[:50])
        self.layerfs("push", "base", self.origin)
        self.assertEqual(pulled(self.origin, recorded)["pages"], 50)
        for number, remote in enumerate((self.origin, f"oci://{self.registry().host}/vm")):
            self.layerfs("push", "base", remote, "--store", recorded)
            self.layerfs("push", "base", remote)
            self.assertEqual(pulled(remote, Path(f"host{number}"))["pages"], 50)


if __name__ == "__main__":
    harness.main()
