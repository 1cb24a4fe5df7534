"""A second reader of stores, which follows docs/format.md and shares no code with layerfs."""

import collections
import ctypes
import hashlib
import re
import struct
import urllib.parse

PAGE, BLOCK = 4096, 2097152
DATA, ZERO, COPY = 1, 2, 3

ZSTD = ctypes.CDLL("libzstd.so.1")
ZSTD.ZSTD_decompress.restype = ctypes.c_size_t
XXHASH = ctypes.CDLL("libxxhash.so.0")
XXHASH.XXH3_64bits.restype = ctypes.c_uint64

Extent = collections.namedtuple("Extent", "kind page count source")
File = collections.namedtuple("File", "length layers")


def xxh3(data):
    return XXHASH.XXH3_64bits(data, ctypes.c_size_t(len(data)))


def unzstd(data, size):
    out = ctypes.create_string_buffer(size)
    assert ZSTD.ZSTD_decompress(out, ctypes.c_size_t(size), data, ctypes.c_size_t(len(data))) == size
    return out.raw


def gitoid(data):
    return hashlib.sha256(b"blob %d\0" % len(data) + data).digest()


def leaves_of(data):
    return b"".join(gitoid(data[at:at + BLOCK]) for at in range(0, len(data) or 1, BLOCK))


def terrapin_id(data):
    tree = leaves_of(data)
    while len(tree) > 32:
        tree = leaves_of(tree)
    text = f"terrapin: sha256\nblock_size: {BLOCK}\nlength: {len(data)}\ntree: {tree.hex()}\n"
    return gitoid(text.encode()).hex()


class Layer:
    def __init__(self, store, layer_id):
        self.id, self.path = layer_id, store / "layers" / layer_id
        self.bytes = self.path.read_bytes()
        self._read_header()
        self._read_index()

    def _read_header(self):
        (magic, version, self.codec, _, self.frame_pages, own_id, self.data_pages, self.stored_pages,
         frames, dictionary, index, tables_checksum, spare,
         checksum) = struct.unpack_from("<8sIBbH32s6Q24sQ", self.bytes)
        assert (magic, version, own_id.hex(), dictionary, spare) == (b"lfslayer", 1, self.id, 0, bytes(24))
        assert checksum == xxh3(self.bytes[:120])
        self.frame_count = -(-self.stored_pages // self.frame_pages)
        sizes = {"header": 128, "frames": frames, "index": index,
                 "leaves": 32 * -(-index // BLOCK), "page table": 4 * self.data_pages,
                 "frame table": 16 * self.frame_count}
        self.regions, end = {}, 0
        for name, size in sizes.items():
            self.regions[name] = range(end, end := end + size)
        assert end == len(self.bytes)
        assert tables_checksum == xxh3(self.region("page table") + self.region("frame table"))

    def _read_index(self):
        index = self.region("index")
        assert terrapin_id(index) == self.id and leaves_of(index) == self.region("leaves")
        magic, self.length, count, data_pages, base = struct.unpack_from("<8s3Q32s", index)
        assert (magic, data_pages) == (b"lfsindex", self.data_pages)
        assert len(index) == 64 + 16 * count + 32 * data_pages
        self.base = base.hex()
        self.extents = [
            Extent(index[at], *(int.from_bytes(index[at + skip:at + skip + 5], "little")
                                for skip in (1, 6, 11)))
            for at in range(64, 64 + 16 * count, 16)]
        span = self.regions["index"]
        self.regions.update({"index header": span[:64], "extents": span[64:64 + 16 * count],
                             "hashes": span[64 + 16 * count:]})

        # {page of the file: (kind, the number of its data page or the page that it copies)}
        self.pages, numbers = {}, iter(range(data_pages))
        for extent in self.extents:
            for i in range(extent.count):
                source = next(numbers) if extent.kind == DATA else extent.source + i
                self.pages[extent.page + i] = extent.kind, source

    def region(self, name, number=0, size=None):
        """All of a region, or one entry of it."""
        span = self.regions[name]
        span = span[number * size:][:size] if size else span
        return self.bytes[span.start:span.stop]

    def place(self, data_page):
        """(frame, page in the frame)"""
        stored, = struct.unpack("<I", self.region("page table", data_page, 4))
        return divmod(stored, self.frame_pages)

    def frame_span(self, frame):
        offset, size_and_hints, checksum = struct.unpack("<QII", self.region("frame table", frame, 16))
        size = size_and_hints & 0xffffff
        assert checksum == xxh3(self.bytes[offset:offset + size]) & 0xFFFFFFFF
        return range(offset, offset + size)

    def data_page(self, number):
        frame, slot = self.place(number)
        span = self.frame_span(frame)
        size = min(self.frame_pages, self.stored_pages - frame * self.frame_pages) * PAGE
        stored = self.bytes[span.start:span.stop]
        page = (stored if len(stored) == size else unzstd(stored, size))[slot * PAGE:][:PAGE]
        assert hashlib.sha256(page).digest() == self.region("hashes", number, 32)
        return page


def resolve_tag(store, tag):
    assert (store / "format").read_text() == "layerfs-store 1\n"
    return re.fullmatch(r"terrapin-sha256:(\w{64})\n", (store / "tags" / tag).read_text())[1]


def read_manifest(store, snapshot):
    """{path as bytes: File, or None for a directory}"""
    text = (store / "snapshots" / snapshot).read_bytes()
    first, *lines, last = text.split(b"\n")
    assert (terrapin_id(text), first, last) == (snapshot, b"layerfs-snapshot 1", b"")
    entries, entry = {}, None
    for line in lines:
        word, *fields = line.split(b" ")
        if word == b"layer":
            entry.layers.append(Layer(store, fields[0].decode()))
        else:
            entry = {b"directory": lambda: None, b"file": lambda: File(int(fields[0]), [])}[word]()
            entries[urllib.parse.unquote_to_bytes(fields[-1])] = entry
    assert list(entries) == sorted(entries, key=lambda path: path.split(b"/"))
    return entries


def origins(file):
    """{page: (the layer that stores it, the number of its data page)}, without the zeros."""
    found = {}
    for page, layer in {page: layer for layer in file.layers for page in layer.pages}.items():
        kind, source = layer.pages[page]
        if kind == COPY:
            assert layer.base == file.layers[0].id
            layer = file.layers[0]
            kind, source = layer.pages[source]
        if kind == DATA:
            found[page] = layer, source
    return found


def read_pages(file):
    """{page: its bytes}, without the zeros."""
    return {page: layer.data_page(number) for page, (layer, number) in origins(file).items()}


def giving_layers(file):
    """The IDs of the layers that a manifest must list."""
    topmost = {page: layer for layer in file.layers for page in layer.pages}
    copied = any(layer.pages[page][0] == COPY for page, layer in topmost.items())
    giving = set(topmost.values()) | set(file.layers[:copied])
    return [layer.id for layer in file.layers if layer in giving]
