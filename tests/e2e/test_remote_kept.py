"""Whatever a server sends and however it is fetched, partial/ never holds a wrong byte."""

import os
import re
import struct

import front
import harness
import mapping
from front import Reply
from harness import KIB, MIB, PAGE
from reference_reader import xxh3
from remote_case import HEADER, RemoteCase, working_set

TEXT = harness.prose(4 * MIB)
# Compressed frames, raw ones, and pages that are stored once for two places.
DATA = TEXT + harness.noise(2 * MIB, 3) + TEXT[5 * PAGE:MIB]
FRAME, INDEX_BLOCK = 32 * KIB, 2 * MIB


def checksum(data):
    return xxh3(bytes(data))


class LayerFile:
    """The sections of a layer, and its chunks as (start, end)."""

    def __init__(self, data):
        self.data = data
        frame_pages, = struct.unpack_from("<H", data, 14)
        pages, stored, frames, _, index = struct.unpack_from("<5Q", data, 48)
        self.index = HEADER + frames
        self.leaves = self.index + index
        self.tables = self.leaves + 32 * -(-index // INDEX_BLOCK)
        self.frame_table = self.tables + 4 * pages
        starts = [offset for offset, _, _ in struct.iter_unpack("<QII", data[self.frame_table:])]
        assert len(starts) == -(-stored // frame_pages)
        self.frames = list(zip(starts, [*starts[1:], self.index]))
        starts += [*range(self.index, self.leaves, INDEX_BLOCK), self.leaves, self.tables]
        self.chunks = list(zip(starts, [*starts[1:], len(data)]))

    def flipped(self, offsets):
        data = bytearray(self.data)
        for offset in offsets:
            data[offset] ^= 0x40
        return data

    def with_checksums_of(self, data):
        """As a forger would have them: then only SHA-256 can tell."""
        for number, (start, end) in enumerate(self.frames):
            struct.pack_into("<I", data, self.frame_table + 16 * number + 12,
                             checksum(data[start:end]) & 0xFFFFFFFF)
        struct.pack_into("<Q", data, 88, checksum(data[self.tables:]))
        struct.pack_into("<Q", data, 120, checksum(data[:120]))
        return data


class KeptCase(RemoteCase):
    data = DATA

    def setUp(self):
        super().setUp()
        self.make(self.data)
        self.layer = LayerFile(self.layer_file().read_bytes())
        self.server = self.front()
        self.remote = f"{self.server.url}:base"
        self.memory = self.dir / "mnt/tags/base/memory"

    def serve(self, data):
        self.layer_file().write_bytes(data)

    def kept(self):
        """The chunks that are marked. Each must be the true one, and all else a hole."""
        copy, = self.store.glob("partial/*.[0-3]")
        data = copy.read_bytes()
        marks = data[-len(self.layer.chunks):]
        self.assertEqual(len(data) - len(marks), -(-len(self.layer.data) // PAGE) * PAGE)
        for (start, end), mark in zip(self.layer.chunks, marks):
            right = self.layer.data[start:end]
            # A kill can come between a write and its mark.
            self.assertTrue(data[start:end] in ([right] if mark else [right, bytes(end - start)]),
                            f"bytes {start} to {end}, marked {mark}")
        return {chunk for chunk, mark in zip(self.layer.chunks, marks) if mark}

    def read(self, pages):
        """Each is right, or is waited for until its reader is killed."""
        def is_waiting():
            return harness.mount_status(self.dir / "mnt")["reads_in_outage"]

        for page in pages:
            reader = self.spawn("dd", f"if={self.memory}", "iflag=direct", "bs=4096", "count=1",
                                f"skip={page}", "status=none")
            harness.wait_for(lambda: reader.poll() is not None or is_waiting(), "the read")
            reader.kill()
            self.assertEqual(reader.communicate(timeout=harness.TIME_LIMIT)[0],
                             self.data[page * PAGE:][:PAGE] if reader.returncode >= 0 else b"")


class FlippedFrames(KeptCase):
    def setUp(self):
        super().setUp()
        self.bad = self.layer.frames[35::7]
        self.serve(self.damaged())

    def damaged(self):
        return self.layer.flipped((start + end) // 2 for start, end in self.bad)

    def pull(self):
        self.layerfs("pull", "--lazy", self.remote, "base")
        self.server.take_requests()

    def assert_kept_what_was_right(self):
        """Of what was asked for, which must include wrong frames."""
        asked = [pair for request in self.server.requests for pair in request.ranges]
        sent = {(start, end) for start, end in self.layer.frames
                if any(first <= start and end <= last + 1 for first, last in asked)}
        self.assertTrue(sent & set(self.bad))
        self.assertEqual(self.kept() & set(self.layer.frames), sent - set(self.bad))

    def test_plain_reads(self):
        self.pull()
        with self.mounted():
            self.read(range(7, len(DATA) // PAGE, 53))
        self.assert_kept_what_was_right()

    def test_what_comes_unasked(self):
        self.pull()
        self.server.fault = front.for_layers(front.ignore_ranges)
        with self.mounted():
            self.read([1030])
        self.assertEqual(self.kept() & set(self.layer.frames[:129]),
                         set(self.layer.frames[:129]) - set(self.bad))

    def test_readahead(self):
        self.pull()
        with self.mounted(), open(self.memory, "rb", buffering=0) as file:
            for offset in range(0, 32 * FRAME, 64 * KIB):
                self.assertEqual(os.pread(file.fileno(), PAGE, offset), DATA[offset:offset + PAGE])
            os.posix_fadvise(file.fileno(), 34 * FRAME, 128 * KIB, os.POSIX_FADV_WILLNEED)
            harness.wait_for(lambda: harness.mount_status(self.dir / "mnt")["fetch_ranges_rejected"],
                             "a wrong frame to arrive")
        self.assertGreater(len(self.kept()), 20)

    def test_prefetch(self):
        pages = range(0, len(DATA) // PAGE, 28)
        (self.origin / "working-sets" / self.layer_file().name).write_bytes(working_set(pages))
        self.pull()
        with self.mounted(), mapping.private_map(self.memory):
            harness.wait_for(lambda: harness.mount_status(self.dir / "mnt")["fetch_ranges_rejected"],
                             "the prefetch")
        self.assertGreater(len(self.kept()), 5)

    def test_fill(self):
        self.pull()
        harness.need_device("/dev/fuse")
        (self.dir / "mnt").mkdir()
        daemon = self.spawn(harness.LAYERFS, "mount", "-f", "-o", "fill", self.dir / "mnt")
        harness.wait_for(self.memory.exists, "the mount")
        self.read([0])
        self.assertTrue(any(re.search(b"wrong bytes", line) for line in daemon.stderr))
        self.layerfs("umount", self.dir / "mnt")
        daemon.wait(harness.TIME_LIMIT)
        self.assert_kept_what_was_right()

    def test_a_killed_pull(self):
        def hang_before_the_end(request, answer):
            def pieces():
                yield reply.body[:-MIB]
                self.server.released.wait()
            reply = answer()
            return Reply(206, reply.headers, pieces(), len(reply.body)) if reply.body[MIB:] else reply

        self.server.fault = hang_before_the_end
        pull = self.spawn(harness.LAYERFS, "pull", self.remote, "base")
        harness.wait_for(lambda: any(path.stat().st_blocks * 512 > self.layer.index - 1.7 * MIB
                                     for path in self.store.glob("partial/*")), "most of it")
        pull.kill()
        pull.wait()
        self.assertGreater(max(self.kept() & set(self.layer.frames)), self.bad[5])

    def test_a_failed_pull_leaves_a_lazy_layer_its_index(self):
        self.pull()
        self.layerfs("pull", self.remote, "base", "--timeout", "1", status=3, message="frame")
        self.assertEqual(self.kept(), set(self.layer.chunks) - set(self.bad))


class ForgedFrames(FlippedFrames):
    def damaged(self):
        """Raw frames only: a flip in a compressed one need not change a page."""
        self.bad = [(start, end) for start, end in self.layer.frames[::7] if end - start == FRAME]
        forged = self.layer.with_checksums_of(super().damaged())
        self.layer.data = self.layer.data[:self.layer.tables] + bytes(forged[self.layer.tables:])
        return forged

    test_readahead = test_what_comes_unasked = None


class Metadata(KeptCase):
    def test_a_flip_in_the_index_or_the_tables(self):
        layer = self.layer
        self.layerfs("pull", "--lazy", self.remote, "base")
        for offset in layer.index + 999, layer.leaves, layer.tables + 4001, len(layer.data) - 1:
            with self.subTest(offset=offset):
                next(self.store.glob("partial/*.0")).unlink()
                self.serve(layer.flipped([offset]))
                self.layerfs("export", "base/memory", "-", "--timeout", "1", status=None)
                self.assertFalse([start for start, end in self.kept() if start <= offset < end])

    def test_a_page_table_that_gives_an_equal_page_another(self):
        forged = bytearray(self.layer.data)
        struct.pack_into("<I", forged, self.layer.frame_table - 4, 0)
        self.serve(self.layer.with_checksums_of(forged))
        self.layerfs("pull", self.remote, "base", "--timeout", "1", status=3, message="layer")
        self.assert_nothing_pulled()

    def test_a_later_header_cannot_make_an_open_layer_fetch_larger_tables(self):
        self.layerfs("pull", "--lazy", self.remote, "base")
        header = bytearray(self.layer.data[:HEADER])
        pages, index = 1 << 22, 64 + (32 << 22)
        struct.pack_into("<Q", header, 48, pages)
        struct.pack_into("<Q", header, 80, index)
        struct.pack_into("<Q", header, 120, checksum(header[:120]))
        with self.mounted("-o", "fetch_timeout=1"), open(self.memory, "r+b", 0) as uncached:
            self.serve(header)
            os.truncate(self.layer_file(), self.layer.index + index + 32 * -(-index // INDEX_BLOCK) +
                        4 * pages + 16 * len(self.layer.frames))
            self.server.take_requests()
            self.assertRaisesRegex(OSError, "Input/output", os.pread, uncached.fileno(), PAGE, MIB)
        self.assertLess(self.server.take_bytes_sent(), MIB)


class OtherShapes(KeptCase):
    def test_a_dictionary_is_refused(self):
        data = bytearray(self.layer.data)
        struct.pack_into("<Q", data, 72, 1000)
        self.serve(self.layer.with_checksums_of(data))
        self.assertIn("has a zstd dictionary", str(self.layerfs(
            "pull", "--timeout", "1", self.remote, "base", status=1).stderr))

    def test_a_layer_without_frames(self):
        self.make(zeroed := bytes(PAGE) + DATA[PAGE:], "zeroed", "--parent", "base")
        for mode in [], ["--lazy"]:
            self.assert_pulls(f"{self.server.url}:zeroed", zeroed, *mode)

    def test_a_layer_too_large_to_wait_in_memory_from_a_server_without_ranges(self):
        self.make(data := harness.noise(17 * MIB, 9), "large")
        self.server.fault = front.ignore_ranges
        self.assert_pulls(f"{self.server.url}:large", data)


class ManyFrames(KeptCase):
    """More than one look at the frame table finds, of uneven sizes, and each with a shared page."""

    text = harness.prose(12 * MIB, 4)
    data = text + harness.noise(12 * MIB, 5) + text

    def test_each_read_keeps_its_own_frame(self):
        self.layerfs("pull", "--lazy", self.server.url, "base")
        numbers = range(0, len(self.layer.frames), 3)
        with self.mounted():
            self.read(number * FRAME // PAGE for number in numbers)
        self.assertEqual(self.kept() & set(self.layer.frames),
                         {self.layer.frames[number] for number in numbers})


class LargeIndex(KeptCase):
    """Its hashes fill three blocks, of which a lazy pull fetches only the first."""

    def setUp(self):
        RemoteCase.setUp(self)
        (self.dir / "tail").write_bytes(harness.noise(3 * PAGE))
        self.command("sh", "-c", '{ echo; yes; } | head -c 520M | cat - tail | '
                     '"$0" --store origin import - base', harness.LAYERFS)
        self.layer = LayerFile(self.layer_file().read_bytes())
        self.server = self.front()

    def test_a_frame_brings_the_hashes_that_prove_it(self):
        def read_second_page():
            self.server.take_requests()
            with self.mounted() as mount, open(mount / "tags/base/memory", "r+b", 0) as uncached:
                self.assertEqual(os.pread(uncached.fileno(), 4, PAGE), b"\ny\ny")
            return self.server.take_requests()

        self.layerfs("pull", "--lazy", self.server.url, "base")
        first, _, last, leaves, tables = self.layer.chunks[-5:]
        self.assertEqual(self.kept(), {first, leaves, tables})
        self.serve(self.layer.flipped([last[0] + 5]))
        self.assertTrue(read_second_page())
        self.assertEqual(self.kept(), {first, leaves, tables})
        self.serve(self.layer.data)
        self.assertTrue(read_second_page())
        self.assertEqual(self.kept(), {self.layer.frames[0], first, last, leaves, tables})
        self.assertEqual(read_second_page(), [])
        self.layerfs("pull", self.server.url, "base", "--store", "whole")
        self.assertEqual(self.layer_file(self.dir / "whole").read_bytes(), self.layer.data)

    def test_hashes_that_arrive_in_pieces_between_refusals_are_not_begun_again(self):
        def unsteady(request, answer):
            fault = front.refuse(503) if len(self.server.requests) % 2 else front.break_off_after(20_000)
            return fault(request, answer)

        self.layerfs("pull", "--lazy", self.server.url, "base")
        with self.mounted() as mount, open(mount / "tags/base/memory", "r+b", 0) as uncached:
            self.server.fault = unsteady
            read = self.spawn("dd", "bs=4096", "count=1", "status=none", stdin=uncached)
            self.assertEqual(read.communicate(timeout=harness.TIME_LIMIT)[0][:3], b"\ny\n")
        self.assertIn(self.layer.frames[0], self.kept())


if __name__ == "__main__":
    harness.main()
