"""Working sets: recording them, and having them in the page cache before they are touched."""

import mmap
import os
import random
import signal
import subprocess
import sys

import harness
from harness import MIB, PAGE, mount_status, noise, patched, prose, wait_for
from mapping import cached_pages, drop_cache, private_map
from stand_in import StandIn
from working_set_case import WorkingSetCase, need_huge_pages

DATA = prose(6 * MIB) + bytes(3 * MIB) + prose(MIB + 100, 1)
SYS_MMAP = {"x86_64": 9, "aarch64": 222}[os.uname().machine]
LAST = len(DATA) // PAGE
TOUCHED = {*random.Random(1).sample(range(LAST), 300), *range(700, 790), LAST}
CHILD = patched(DATA, {page * PAGE: noise(99, page) for page in range(690, 720)})

# Touches pages through libc's mmap(), which `layerfs run` composes.
TOUCH = """
import mmap, sys
with open(sys.argv[1], "r+b") as file:
    mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
sys.stdout.buffer.write(bytes(mapping[int(page) * 4096] for page in sys.argv[2:]))
"""


class WorkingSets(WorkingSetCase):
    data = DATA

    def touch_composed(self, tag, pages, data):
        done = self.layerfs("run", "--", sys.executable, "-IS", "-c", TOUCH, self.path(tag), *pages,
                            binary=True)
        self.assertEqual(done.stdout, bytes(data[page * PAGE] for page in pages))

    def record(self, pages=TOUCHED):
        with self.mounted("--record"), private_map(self.path()) as mapping:
            self.touch(mapping, sorted(pages))

    def prefetched(self, tag="base", *options, flags=os.O_RDONLY):
        """The pages that the first open brings into the cache, having checked them."""
        with self.mounted(*options), private_map(self.path(tag), flags) as mapping:
            self.await_prefetch()
            pages = cached_pages(mapping)
            self.touch(mapping, sorted(pages), self.exported(tag))
            self.assertEqual((self.status("reads"), self.status("failures")), (0, 0))
            self.assertEqual(self.path(tag).stat().st_size, len(DATA))
            return pages

    def stored_set(self):
        record, = (self.store / "working-sets").iterdir()
        record.chmod(0o600)
        return record


class Recording(WorkingSets):
    def test_exactly_what_was_touched_is_prefetched(self):
        self.assertEqual(self.prefetched(), set())
        self.record()
        self.assertEqual(self.prefetched(), TOUCHED)
        self.assertEqual(self.prefetched("base", "-o", "noprefetch"), set())

    def test_the_readahead_of_huge_pages_is_not_recorded(self):
        need_huge_pages()
        with self.mounted("--record"), private_map(self.path()) as mapping:
            mapping.madvise(mmap.MADV_WILLNEED, 0, MIB)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            self.touch(mapping, {5, 1300})
            self.assertEqual(self.status("failures"), 0)
        self.assertEqual(self.prefetched(), {5, 1300})

    def test_it_is_saved_when_the_last_reader_has_gone_and_covers_them_all(self):
        with self.mounted("--record"):
            with private_map(self.path()) as first:
                self.touch(first, {1})
                with private_map(self.path()) as second:
                    self.touch(second, {2})
                self.assertEqual(os.listdir(self.store / "working-sets"), [])
            wait_for(lambda: self.status("working_sets_saved"), "the working set")
            with private_map(self.path()) as third:
                self.touch(third, {3})
        self.assertEqual(self.prefetched(), {1, 2, 3})
        self.record({9})
        self.assertEqual(self.prefetched(), {9})

    def test_a_composed_mapping_is_recorded_in_the_pages_of_its_snapshot(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        with self.mounted("--record"):
            self.touch_composed("child", [3, 695, 719, 720], CHILD)
        self.assertEqual(self.prefetched("child"), {3, 695, 719, 720})
        self.assertEqual(self.prefetched("base"), set())


class Prefetch(WorkingSets):
    def setUp(self):
        super().setUp()
        self.record()

    def test_a_push_sends_no_page_of_a_layer_that_stays_behind(self):
        secret = noise(PAGE, 7)
        self.import_bytes(patched(DATA, {0: secret}), "secret", "--parent", "base")
        self.import_bytes(patched(DATA, {0: secret, PAGE: b"x"}), "warm", "--parent", "secret")
        with self.mounted("--record"), private_map(self.path("warm")) as mapping:
            self.assertEqual(mapping[:PAGE + 1], secret + b"x")
        self.import_bytes(patched(DATA, {0: noise(PAGE, 8), PAGE: b"x"}), "wiped", "--parent", "warm")
        for tag in "warm", "wiped":
            self.layerfs("push", tag, self.dir / tag)
            sent, = (self.dir / tag).glob("working-sets/*")
            copies = self.command("zstd", "-d", input=sent.read_bytes()[36:], binary=True).stdout
            self.assertEqual((len(copies), secret in copies), (2 * PAGE, tag == "warm"))

    def test_a_child_inherits_the_set_and_gets_its_own_bytes(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.assertEqual(self.prefetched("child"), TOUCHED)

    def test_so_does_one_many_layers_up(self):
        data, parent = DATA, "base"
        for page in range(12):
            data = patched(data, {page * PAGE: noise(99, page)})
            parent = self.import_bytes(data, "deep", "--parent", parent)
        self.assertEqual(self.prefetched("deep"), TOUCHED)

    def test_only_a_cold_open_starts_one(self):
        self.mount()
        self.path().stat()
        (self.mnt / "tags/base/MANIFEST").read_bytes()
        self.assertEqual(self.status("prefetches"), 0)
        for _ in range(3):
            with private_map(self.path()):
                self.await_prefetch()
        self.assertEqual(self.status("prefetches"), 1)
        self.assertEqual(self.status("pages_prefetched"), len(TOUCHED))
        drop_cache(self.path())
        with private_map(self.path()):
            self.await_prefetch()
        self.assertEqual(self.status("pages_prefetched"), 2 * len(TOUCHED))

    def test_beside_a_reader_whose_worker_was_killed(self):
        self.mount()
        with private_map(self.path()) as first:
            os.kill(self.status("worker_pid"), signal.SIGKILL)
            drop_cache(self.path())
            with private_map(self.path()):
                wait_for(lambda: cached_pages(first) == TOUCHED, "the working set")
        self.assertEqual(self.status("pages_prefetched"), len(TOUCHED))

    def test_a_burst_checks_each_page_once(self):
        self.mount()
        pages = self.page_file(TOUCHED)
        clones = [self.spawn(harness.tool("touch_pages"), self.path(), pages) for _ in range(20)]
        self.assertEqual(len({clone.communicate()[0].split()[1] for clone in clones}), 1)
        self.await_prefetch()
        status = mount_status(self.mnt)
        self.assertLessEqual(status["pages_verified"],
                             status["pages_prefetched"] + status["bytes_read"] // PAGE + 1)
        with private_map(self.path()) as mapping:
            self.assertLessEqual(status["pages_verified"], len(cached_pages(mapping)))

    def test_no_flag_of_the_open_and_no_way_of_starting_the_program_matters(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        for flags in os.O_SYNC, os.O_DSYNC, os.O_NONBLOCK:
            with self.subTest(flags):
                self.assertEqual(self.prefetched("child", flags=flags), TOUCHED)
        # It makes the system call itself, as a static program does.
        with self.mounted():
            vmm = StandIn(self, (harness.LAYERFS, "run", "--"))
            vmm.libc("syscall", SYS_MMAP, 0, len(DATA), mmap.PROT_READ, mmap.MAP_PRIVATE,
                     vmm.libc("open", bytes(self.path("child")), os.O_RDONLY), 0)
            self.await_prefetch()
            self.assertEqual(self.status("pages_prefetched"), len(TOUCHED))
            harness.stop(vmm.process)

    def test_a_composed_mapping_that_waits_gets_it_in_its_layers_alone(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.mount()
        StandIn(self, (harness.LAYERFS, "run", "--")).map_file(self.path("child"))
        self.await_prefetch()
        with private_map(self.path("base")) as base, private_map(self.path("child")) as flat:
            self.assertEqual(cached_pages(flat), set())
            self.assertLessEqual(set(range(720, 790)), cached_pages(base))

    def test_a_composed_mapping_gets_it_in_the_files_of_its_layers(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        with_data = [page for page in TOUCHED if any(DATA[page * PAGE:][:9])]
        for tag, data in (("child", CHILD), ("base", DATA)):
            with self.subTest(tag), self.mounted():
                self.touch_composed(tag, with_data, data)
                self.await_prefetch()
                self.assertEqual(self.status("prefetches"), 1)
                with private_map(self.path("base")) as base:
                    self.assertLessEqual(cached_pages(base), TOUCHED)

    def test_a_mapping_of_a_writable_descriptor_gets_it_after_its_first_fault(self):
        self.mount()
        with private_map(self.path(), os.O_RDWR) as mapping:
            self.touch(mapping, {0})
            wait_for(lambda: TOUCHED <= cached_pages(mapping), "the working set")
            self.touch(mapping, TOUCHED)

    def test_a_damaged_record_costs_only_time(self):
        record = self.stored_set()
        good = record.read_bytes()
        tables = 24 + 4 * len(TOUCHED)
        for offset in (0, 8, 10, 25, tables - 1, tables, tables + 3, len(good) // 2, -1):
            with self.subTest(offset):
                record.write_bytes(good)
                harness.flip_byte(record, offset)
                self.prefetched()
        for length, pages in ((0, set()), (20, set()), (len(good) // 2, TOUCHED)):
            record.write_bytes(good[:length])
            self.assertEqual(self.prefetched(), pages)

    def test_the_record_of_other_bytes_gives_none_of_them(self):
        record = self.stored_set()
        self.import_bytes(noise(len(DATA)), "other")
        record.rename(record.with_name(self.bottom_layer("other")))
        self.assertEqual(self.prefetched("other"), TOUCHED)
        with self.mounted(), private_map(self.path("other"), os.O_RDWR) as mapping:
            self.touch(mapping, TOUCHED, noise(len(DATA)))


class Kills(WorkingSets):
    def test_killing_the_worker_during_prefetches_hangs_nobody(self):
        self.record()
        self.import_bytes(prose(len(DATA), 2), "learnt")
        self.mount()
        pages = self.page_file(random.Random(2).sample(range(LAST), 400))
        commands = {tag: [harness.tool("touch_pages"), self.path(tag), pages] for tag in ("base", "learnt")}
        expected = {tag: self.command(*command).stdout.split()[1].encode() for tag, command in commands.items()}
        wait_for(lambda: self.status("working_sets_saved"), "the learnt set")
        for number in range(int(os.environ.get("LAYERFS_PREFETCH_KILLS", "20"))):
            tag = ("base", "learnt")[number % 2]
            drop_cache(self.path(tag))
            status = mount_status(self.mnt)
            clones = [self.spawn(*commands[tag], stderr=subprocess.STDOUT) for _ in range(3)]
            # A prefetch lasts milliseconds, so this does not sleep.
            while self.status("prefetches") == status["prefetches"] and clones[-1].poll() is None:
                pass
            os.kill(status["worker_pid"], signal.SIGKILL)
            for clone in clones:
                self.assertEqual(clone.communicate(timeout=harness.TIME_LIMIT)[0].split()[1:], [expected[tag]])


class Readahead(WorkingSets):
    def test_a_scan_is_read_ahead_of_and_scattered_faults_are_not(self):
        self.mount()
        with private_map(self.path()) as mapping:
            self.touch(mapping, range(1500, LAST, 50))
            self.assertEqual(self.status("scan_windows"), 0)
            self.touch(mapping, range(200))
            wait_for(lambda: 250 in cached_pages(mapping), "the pages ahead")
            self.assertNotIn(700, cached_pages(mapping))


class Warm(WorkingSets):
    def test_it_reads_all_data_or_the_working_set_even_beside_a_vm(self):
        self.layerfs("warm", "base", status=1, message="no mount shows 'base'")
        with self.mounted():
            self.assertEqual(self.json("warm", "base"), {"bytes": 7 * MIB + PAGE})
            with private_map(self.path()) as mapping:
                self.assertEqual(len(cached_pages(mapping)), 7 * MIB // PAGE + 1)
        self.record()
        with self.mounted(), private_map(self.path()) as mapping:
            for name in ("base", "base/", self.path(), self.path().parent):
                drop_cache(self.path())
                self.layerfs("warm", name)
                self.assertEqual(cached_pages(mapping), TOUCHED)
            self.layerfs("warm", self.mnt, status=1, message="not a snapshot under")
            self.layerfs("warm", self.path().with_name("MAPS"), status=1, message="not one of")

    def test_it_warms_the_layers_for_composed_mappings(self):
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.mount()
        self.layerfs("warm", "--composed", "child")
        reads = self.status("reads")
        self.touch_composed("child", list(range(600, 800)), CHILD)
        self.assertEqual(self.status("reads"), reads)


if __name__ == "__main__":
    harness.main()
