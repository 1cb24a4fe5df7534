"""A mount of lazily pulled snapshots: what it fetches, what it keeps, and what it lives through."""

import concurrent.futures
import errno
import os
import signal
import sys
import threading
import time

import front
import harness
import mapping
from front import for_layers, refuse
from harness import KIB, MIB, PAGE
from remote_case import BASE, CHILD, HEADER, RemoteCase, working_set

READ_ONE_PAGE = "import os, sys; os.pread(os.open(sys.argv[1], os.O_RDONLY), 4096, int(sys.argv[2]))"
TOUCH_ONE_PAGE = ("import mmap, os, sys; mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, "
                  "mmap.MAP_PRIVATE)[int(sys.argv[2])]")


def read_page(path, offset):
    """With no readahead."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return os.pread(file.fileno(), PAGE, offset)


class LazyCase(RemoteCase):
    def setUp(self):
        super().setUp()
        self.make()
        self.size = self.layer_file().stat().st_size
        self.server = self.front()
        self.remote = f"{self.server.url}:base"
        self.memory = self.dir / "mnt/tags/base/memory"

    def pull(self, *arguments):
        self.layerfs("pull", "--lazy", self.remote, "base", *arguments)
        return self.server.take_bytes_sent()

    def in_background(self, function, *arguments):
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self.addCleanup(pool.shutdown, wait=False)
        return pool.submit(function, *arguments)

    def assert_page(self, offset):
        self.assert_same_bytes(read_page(self.memory, offset), BASE[offset:offset + PAGE])

    def assert_unreadable(self, offset):
        with self.assertRaises(OSError) as failure:
            read_page(self.memory, offset)
        self.assertEqual(failure.exception.errno, errno.EIO)

    def assert_all_bytes(self):
        self.assert_same_bytes(self.memory.read_bytes(), BASE)


class Fetching(LazyCase):
    def test_only_what_is_touched_is_fetched_and_it_is_kept(self):
        self.assertLess(self.pull(), self.size // 50)
        with self.mounted():
            self.assert_page(MIB)
        self.assertTrue(0 < self.server.take_bytes_sent() < 100 * KIB)
        with self.mounted():
            self.assert_page(MIB)
        self.assertEqual(self.server.requests, [])
        self.assertIn("lazy", self.layerfs("show", "base").stdout)

    def test_a_copy_that_is_deleted_under_a_mount_is_begun_again(self):
        self.pull()
        with self.mounted(), open(self.memory, "rb"):
            self.assert_page(0)
            next(self.store.glob("partial/*.0")).unlink()
            self.assert_page(MIB)
            copy, = self.store.glob("partial/*.[0-3]")
            self.assertIn(BASE[MIB:][:PAGE], copy.read_bytes())

    def test_zero_pages_cost_no_request(self):
        self.make(bytes(MIB) + BASE)
        self.pull()
        with self.mounted():
            self.assertEqual(read_page(self.memory, 5 * PAGE), bytes(PAGE))
        self.assertEqual(self.server.requests, [])

    def test_two_mounts_and_an_export_fetch_each_byte_about_once(self):
        self.pull()
        files = [self.mount(at=name) / "tags/base/memory" for name in ("one", "two")]
        readers = [self.in_background(file.read_bytes) for file in files]
        for data in [self.exported("base"), *(reader.result(harness.TIME_LIMIT) for reader in readers)]:
            self.assert_same_bytes(data, BASE)
        self.assertLess(self.server.take_bytes_sent(), 1.1 * self.size)

    def test_a_scan_fetches_ahead(self):
        def read_uncached():
            with self.mounted(), open(self.memory, "r+b", buffering=0) as uncached:
                return b"".join(iter(lambda: uncached.read(128 * KIB), b""))

        for read, most in (lambda: self.exported("base"), 4), (read_uncached, 12):
            self.env["LAYERFS_STORE"] = str(self.dir / f"store-{most}")
            self.pull()
            self.assert_same_bytes(read(), BASE)
            self.assertIn(len(self.server.requests), range(1, most + 1))
            self.assertLess(self.server.take_bytes_sent(), self.size)

    def test_a_working_set_without_a_copy_of_its_pages_takes_a_handful_of_requests(self):
        pages = range(0, len(BASE) // PAGE, 16)
        (self.origin / "working-sets" / self.layer_file().name).write_bytes(working_set(pages))

        def one_range_only(request, answer):
            return front.ignore_ranges(request, answer) if len(request.ranges) > 1 else answer()

        def refuse_several(request, answer):
            return front.Reply(416) if len(request.ranges) > 1 else answer()

        for fault, most in ((front.behave, 8), (one_range_only, 8 + len(pages)),
                            (refuse_several, 16 + len(pages))):
            self.env["LAYERFS_STORE"] = str(self.dir / f"store-{most}")
            self.server.fault = fault
            self.pull()
            with self.mounted(), mapping.private_map(self.memory) as ram:
                harness.wait_for(lambda: mapping.cached_pages(ram) >= set(pages), "the prefetch")
                self.assertTrue(all(ram[page * PAGE] == BASE[page * PAGE] for page in pages))
            self.assertIn(len(self.server.take_requests()), range(1, most + 1))

    def test_a_plain_pull_completes_it_under_a_running_mount(self):
        self.pull()
        with self.mounted():
            self.assert_page(0)
            self.layerfs("pull", self.remote, "base")
            self.assertLess(self.server.take_bytes_sent(), self.size)
            self.server.stop()
            self.assert_all_bytes()
        self.assertEqual(list(self.store.glob("partial/*")), [])

    def test_the_rest_is_filled_in_the_background_and_can_be_evicted(self):
        self.pull()
        with self.mounted("-o", "fill"):
            self.assert_page(0)
            harness.wait_for(lambda: list(self.store.glob("layers/*")), "the whole layer")
            self.assert_all_bytes()
        self.assertLess(self.server.take_bytes_sent(), 1.1 * self.size)
        self.layerfs("gc", "--keep-fetched", "0")
        self.assertEqual(list(self.store.glob("layers/*")), [])
        self.layerfs("verify")
        self.assert_same_bytes(self.exported("base"), BASE)

    def test_eviction_takes_the_least_recently_used_and_only_what_can_be_fetched(self):
        self.make(harness.noise(3 * MIB, 5), "recent")
        self.import_bytes(CHILD, "own")
        for tag in "base", "recent":
            self.layerfs("pull", "--lazy", self.server.url, tag)
        for tag in "base", "recent":
            self.exported(tag)

        def fetched_by_reading(tag):
            self.server.take_requests()
            self.exported(tag)
            return self.server.take_bytes_sent()

        self.server.fault = refuse(404)
        self.layerfs("gc", "--keep-fetched", "0", message="cannot be fetched now")
        self.server.fault = front.behave
        self.layerfs("gc", "--keep-fetched", "0", "--dry-run")
        self.assertEqual([fetched_by_reading(tag) for tag in ("base", "recent")], [0, 0])
        for tag in "base", "recent":
            self.exported(tag)
        self.layerfs("gc", "--keep-fetched", "4M", "--dry-run")
        self.layerfs("gc", "--keep-fetched", "4M")
        self.assertEqual(fetched_by_reading("recent"), 0)
        self.assertGreater(fetched_by_reading("base"), 2 * MIB)
        self.layerfs("gc", "--keep-fetched", "0")
        self.assert_same_bytes(self.exported("own"), CHILD)

    def test_eviction_spares_a_lazy_layer_that_has_since_been_imported(self):
        self.pull()
        self.import_bytes(BASE, "own")
        self.layerfs("gc", "--keep-fetched", "0")
        self.server.stop()
        self.assert_same_bytes(self.exported("own"), BASE)

    def test_eviction_takes_the_copies_of_other_encodings(self):
        self.make(harness.prose(2 * MIB))
        self.pull()
        self.exported("base")
        self.layerfs("compress", "base", "none", "--store", self.origin)
        self.pull()
        self.assertEqual(len(list(self.store.glob("partial/*.[0-3]"))), 2)
        self.layerfs("gc", "--keep-fetched", "0")
        self.assertEqual(len(list(self.store.glob("partial/*.[0-3]"))), 1)

    def test_eviction_takes_nothing_from_under_a_pull(self):
        self.pull()
        with self.mounted():
            self.assert_page(0)
        self.server.take_requests()
        self.server.fault = for_layers(front.stall_until(go_on := threading.Event()))
        self.addCleanup(go_on.set)
        pull = self.spawn(harness.LAYERFS, "pull", self.remote, "base")
        harness.wait_for(lambda: any(r.ranges and r.ranges[0][0] for r in self.server.requests), "a stall")
        self.assertEqual(self.json("gc", "--keep-fetched", "0")["evicted"]["bytes"], 0)
        go_on.set()
        self.assertEqual(pull.wait(harness.TIME_LIMIT), 0)

    def test_a_deep_lazy_stack_needs_few_descriptors(self):
        data = harness.noise(400 * PAGE, 100)
        self.command(harness.tool("fill_store"), "stack", self.file("deep", data), 40,
                     env={"LAYERFS_STORE": str(self.origin)})
        self.layerfs("--store", self.origin, "tag", "stack", "base")
        self.pull()
        limited = ["sh", "-c", 'ulimit -n 40 && exec "$@"', "sh", harness.LAYERFS]
        done = self.command(*limited, "export", "base/memory", "-", binary=True,
                            env={"LAYERFS_THREADS": "2"})
        self.assert_same_bytes(done.stdout, data)


class Damage(LazyCase):
    def test_bytes_that_are_wrong_everywhere_fail_their_page_alone_and_are_not_kept(self):
        mirror = self.front()
        self.pull("--mirror", mirror.url)
        self.server.fault = mirror.fault = front.flip_at(HEADER + MIB + 9)
        with self.mounted("-o", "fetch_timeout=1"):
            self.assert_unreadable(MIB)
            self.assertTrue(self.server.requests and mirror.requests)
            for offset in MIB - PAGE, MIB + PAGE:
                self.assert_page(offset)
            self.server.fault = front.behave
            self.assert_all_bytes()
        self.layerfs("pull", self.remote, "base")
        self.layerfs("verify")

    def test_a_bad_frame_takes_nothing_from_the_pages_that_are_here(self):
        self.make(text := harness.prose(6 * MIB))
        self.pull()
        layer = max(self.origin.glob("layers/*"), key=lambda path: path.stat().st_mtime)
        with self.mounted("-o", "fetch_timeout=1"):
            read_page(self.memory, 0)
            self.server.fault = front.flip_at(layer.stat().st_size // 2)
            with self.assertRaisesRegex(OSError, "Input/output"):
                self.memory.read_bytes()
        self.server.fault = refuse(503)
        with self.mounted("-o", "fetch_timeout=1"):
            self.assertEqual(read_page(self.memory, 0), text[:PAGE])

    def test_the_unread_rest_of_a_bad_answer_is_not_kept(self):
        def poison(request, answer):
            reply = answer()
            reply.body = (b"poison" * len(reply.body))[:len(reply.body)]
            return reply

        def poison_kept():
            return [path.read_bytes().count(b"poison") for path in self.store.glob("partial/*")]

        self.pull()
        self.server.fault = for_layers(poison)
        with self.mounted("-o", "fetch_timeout=1"):
            self.assert_unreadable(MIB + 5 * PAGE)
        self.assertEqual(poison_kept(), [0, 0])
        self.layerfs("pull", self.remote, "base", "--timeout", "1", status=3)
        self.assertEqual(poison_kept(), [0, 0])

    def test_a_good_source_that_is_away_is_waited_for_past_a_bad_one(self):
        mirror = self.front()
        self.pull("--mirror", mirror.url)
        mirror.fault = front.flip_at(HEADER + MIB + 9)
        self.server.fault = front.for_the_first(4, refuse(503))
        with self.mounted():
            self.assert_page(MIB)

    def test_a_damaged_local_copy_is_fetched_again(self):
        self.pull()
        self.exported("base")
        copy, = self.store.glob("partial/*.0")
        for offset in HEADER + MIB, HEADER + len(BASE) + 70, self.size - 9, 40, -1:
            with self.subTest(offset=offset):
                harness.flip_byte(copy, offset)
                self.server.take_requests()
                self.assert_same_bytes(self.exported("base"), BASE)
                self.assertTrue(self.server.take_requests())
                self.assert_same_bytes(self.exported("base"), BASE)
                self.assertEqual(self.server.requests, [], "the copy was not mended")
                copy = max(self.store.glob("partial/*.?"), key=lambda path: path.stat().st_mtime)

    def test_a_remote_that_is_recompressed_under_a_mount(self):
        text = harness.prose(2 * MIB)
        self.make(text)
        self.pull()
        with self.mounted():
            self.assertEqual(read_page(self.memory, 0), text[:PAGE])
            self.layerfs("compress", "base", "none", "--store", self.origin)
            self.assert_same_bytes(self.memory.read_bytes(), text)

    def test_a_full_disk_serves_without_keeping(self):
        harness.need_root()
        self.store.mkdir()
        self.command("mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", self.store)
        self.addCleanup(self.command, "umount", "-l", self.store)
        self.pull()
        with self.mounted():
            self.assert_all_bytes()
        self.layerfs("pull", self.remote, "base", status=1, message="No space left")
        self.layerfs("verify")


class Outages(LazyCase):
    def status(self, key):
        return harness.mount_status(self.dir / "mnt")[key]

    def test_a_read_outlasts_an_outage_which_shows_in_the_log_and_in_status(self):
        self.pull()
        harness.need_device("/dev/fuse")
        (self.dir / "mnt").mkdir()
        daemon = self.spawn(harness.LAYERFS, "mount", "-f", self.dir / "mnt")
        harness.wait_for(self.memory.exists, "the mount")
        for status in 503, 401, 404, 407, 400:
            self.server.fault = refuse(status)
            offset = status % 47 * 64 * KIB
            read = self.in_background(read_page, self.memory, offset)
            harness.wait_for(lambda: self.status("reads_in_outage") == 1, "the outage to show")
            self.server.fault = front.behave
            self.assertEqual(read.result(harness.TIME_LIMIT), BASE[offset:offset + PAGE])
            self.assertEqual(self.status("reads_in_outage"), 0)
        self.layerfs("umount", self.dir / "mnt")
        self.assertRegex(daemon.stderr.read().decode(), r"(?s)answered 503; will retry.*answers again")

    def test_a_mirror_that_is_added_during_an_outage_ends_it(self):
        self.pull()
        self.server.fault = refuse(503)
        with self.mounted():
            read = self.in_background(read_page, self.memory, MIB)
            harness.wait_for(lambda: self.status("reads_in_outage"), "the outage to show")
            self.layerfs("pull", "--lazy", self.origin, "base")
            self.assertEqual(read.result(harness.TIME_LIMIT), BASE[MIB:][:PAGE])

    def test_a_pull_from_elsewhere_rescues_a_read_that_waits_to_replace_a_damaged_frame(self):
        self.pull()
        with self.mounted():
            self.assert_page(MIB)
        harness.flip_byte(next(self.store.glob("partial/*.0")), HEADER + MIB)
        self.server.fault = refuse(503)
        with self.mounted() as mount:
            read = self.in_background(read_page, self.memory, MIB)
            harness.wait_for(lambda: harness.mount_status(mount)["reads_in_outage"], "the outage")
            self.layerfs("pull", self.origin, "base")
            self.assert_same_bytes(read.result(harness.TIME_LIMIT), BASE[MIB:][:PAGE])
            self.assertEqual(harness.mount_status(mount)["failures"], 0)

    def test_a_timeout_longer_than_the_hosts_uptime_is_waited_out_too(self):
        self.pull()
        self.server.fault = refuse(503)
        with self.mounted("-o", "fetch_timeout=4000000000") as mount:
            read = self.in_background(read_page, self.memory, MIB)
            harness.wait_for(lambda: read.done() or harness.mount_status(mount)["fetch_retries"] > 5,
                             "a second of retries")
            self.server.fault = front.behave
            self.assert_same_bytes(read.result(harness.TIME_LIMIT), BASE[MIB:][:PAGE])
            self.assertEqual(harness.mount_status(mount)["failures"], 0)

    def test_a_hundred_stalled_fetches_do_not_hold_up_a_local_page(self):
        self.make(data := harness.noise(8 * MIB))
        self.pull()
        with self.mounted():
            read_page(self.memory, 0)
            mapping.drop_cache(self.memory)
            self.server.take_requests()
            self.server.fault = for_layers(front.stall_until(go_on := threading.Event()))
            self.addCleanup(go_on.set)
            offsets = [(1 + number) * 64 * KIB for number in range(100)]
            reads = [self.in_background(read_page, self.memory, offset) for offset in offsets]
            harness.wait_for(lambda: len(self.server.requests) >= 100, "all to be in flight")
            self.assertEqual(read_page(self.memory, 0), data[:PAGE])
            self.assertFalse(any(read.done() for read in reads))
            go_on.set()
            for offset, read in zip(offsets, reads):
                self.assertEqual(read.result(harness.TIME_LIMIT), data[offset:offset + PAGE])

    def test_a_killed_reader_goes_and_the_mount_can_end(self):
        self.pull()
        self.server.fault = front.stall_until(self.server.released)
        with self.mounted():
            reader = self.spawn(sys.executable, "-c", READ_ONE_PAGE, self.memory, MIB)
            harness.wait_for(lambda: self.server.requests, "the fetch")
            reader.kill()
            self.assertEqual(reader.wait(harness.TIME_LIMIT), -signal.SIGKILL)

    def test_fetch_timeout_chooses_an_error(self):
        self.pull()
        self.server.fault = refuse(503)
        with self.mounted("-o", "fetch_timeout=1"):
            self.assert_unreadable(MIB)
            self.server.fault = front.behave
            self.assert_page(MIB)

    def test_the_kernels_repeats_of_a_read_share_its_timeout(self):
        self.pull()
        self.server.fault = refuse(503)
        with self.mounted("-o", "fetch_timeout=3") as mount:
            began = time.monotonic()
            touch = self.spawn(sys.executable, "-c", TOUCH_ONE_PAGE, self.memory, MIB)
            self.assertEqual(touch.wait(harness.TIME_LIMIT), -signal.SIGBUS)
            self.assertGreaterEqual(time.monotonic() - began, 3)
            # The backoff fits six or seven retries into a whole timeout, and four into a short try.
            self.assertLess(harness.mount_status(mount)["fetch_retries"], 3 * 6)


if __name__ == "__main__":
    harness.main()
