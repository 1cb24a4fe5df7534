"""A mount of lazily pulled layers, whose remote is slow or gone."""

import http.server
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import harness
from harness import MIB, PAGE, TIME_LIMIT, mount_status, noise, wait_for

DATA = noise(16 * MIB)

# Like QEMU, it asks for huge pages, upon which older kernels read megabytes ahead of each fault.
TOUCH = """
import contextlib, mmap, sys
with open(sys.argv[1], sys.argv[2]) as file:
    mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
with contextlib.suppress(OSError):
    mapping.madvise(mmap.MADV_HUGEPAGE)
sys.stdout.buffer.write(bytes(mapping[int(page) * 4096] for page in sys.argv[3:]))
"""


class Remote(http.server.ThreadingHTTPServer):
    """Serves a store's directory. It can stall, or be down."""
    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.is_down, self.flowing = root, False, threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.flowing.wait()
        path = self.server.root / self.path.lstrip("/")
        if self.server.is_down or not path.is_file():
            self.send_error(503 if self.server.is_down else 404)
            return
        size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), min(int(wanted[2] or size) + 1, size)) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", end - start)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            with open(path, "rb") as file:
                self.wfile.write(os.pread(file.fileno(), end - start, start))

    do_HEAD = do_GET


class LazyMount(harness.Case):
    def setUp(self):
        super().setUp()
        self.origin = {"LAYERFS_STORE": str(self.dir / "origin")}
        self.import_bytes(DATA, "vm", env=self.origin)
        self.remote = Remote(self.dir / "origin")
        self.addCleanup(self.remote.close)
        self.mnt = self.dir / "mnt"
        self.path = self.mnt / "tags/vm/memory"

    def pull_and_mount(self, *options):
        self.layerfs("pull", "--lazy", f"http://127.0.0.1:{self.remote.server_port}/:vm", "vm")
        self.mount(*options)

    def status(self, key):
        return mount_status(self.mnt)[key]

    def read_page(self, page):
        with open(self.path, "r+b", buffering=0) as uncached:
            return os.pread(uncached.fileno(), PAGE, page * PAGE) == DATA[page * PAGE:][:PAGE]

    def test_stalled_fetches_delay_no_local_read_and_outlive_the_worker(self):
        self.import_bytes(b"local", "local")
        self.pull_and_mount()
        self.assertTrue(self.read_page(0))
        self.remote.flowing.clear()
        with ThreadPoolExecutor(100) as pool:
            try:
                stalled = pool.map(self.read_page, range(40, 4040, 40))
                for _ in range(2):
                    wait_for(lambda: self.status("requests_waiting") == 100, "the reads to stall")
                    self.assertEqual((self.mnt / "tags/local/memory").read_bytes(), b"local")
                    self.assertTrue(self.read_page(0))
                    os.kill(self.status("worker_pid"), signal.SIGKILL)
            finally:
                self.remote.flowing.set()
            self.assertEqual(list(stalled), [True] * 100)
        tasks = f"/proc/{self.status('worker_pid')}/task"
        wait_for(lambda: self.read_page(0) and len(os.listdir(tasks)) < 30, "the threads to end")

    def test_an_outage_is_waited_out_and_only_a_killed_reader_is_let_go(self):
        self.pull_and_mount("-o", "readahead=0")
        self.remote.is_down = True
        command = [harness.tool("touch_pages"), self.path, self.file("pages", b"1000")]
        patient, killed = self.spawn(*command), self.spawn("dd", f"if={self.path}", "iflag=direct",
                                                           "bs=4096", "of=/dev/null")
        wait_for(lambda: self.status("reads_in_outage") and self.status("requests_waiting") == 2,
                 "the outage to show")
        wait_for(lambda: self.status("fetch_retries"), "a second attempt")
        for number in (signal.SIGSTOP, signal.SIGCONT):
            patient.send_signal(number)
        killed.kill()
        self.assertEqual(killed.wait(TIME_LIMIT), -signal.SIGKILL)

        self.remote.is_down = False
        word = int.from_bytes(DATA[1000 * PAGE:][:8], "little")
        self.assertEqual(int(patient.communicate(timeout=TIME_LIMIT)[0].split()[1]), word)
        self.assertEqual((self.status("reads_in_outage"), self.status("failures")), (0, 0))

    def test_fetch_timeout_fails_the_read_instead(self):
        self.pull_and_mount("-o", "fetch_timeout=1")
        self.remote.is_down = True
        self.assertRaisesRegex(OSError, "Input/output error", self.read_page, 5)
        self.remote.is_down = False
        self.assertTrue(self.read_page(5))

    def touch(self, pages, mode="rb"):
        """In another process: a fault here would hold the interpreter, and so the server, up."""
        done = self.command(sys.executable, "-IS", "-c", TOUCH, self.path, mode, *pages,
                            binary=True)
        self.assertEqual(done.stdout, bytes(DATA[page * PAGE] for page in pages))

    def test_scattered_faults_fetch_little_and_a_scan_fetches_in_large_pieces(self):
        self.pull_and_mount()
        self.touch(range(100, 4096, 512))
        self.assertLess(self.status("fetch_bytes"), len(DATA) // 8)
        requests = self.status("fetch_requests")
        self.touch(range(4096))
        self.assertLess(self.status("fetch_requests") - requests, len(DATA) // (128 * 1024))
        self.assertLess(self.status("fetch_bytes"), len(DATA) * 1.1)

    def test_a_working_set_needs_no_frame_from_the_remote(self):
        with self.mounted("--record", env=self.origin):
            self.touch(range(0, 4096, 13))
        self.pull_and_mount()
        self.touch(range(0, 4096, 13))
        self.touch(range(0, 4096, 13), "r+b")  # which empties the cache
        self.assertGreater(self.status("bytes_read") // PAGE + self.status("pages_prefetched"), 600)
        self.assertLess(self.status("fetch_requests"), 5)
        self.assertLess(self.status("fetch_bytes"), MIB // 2)

    def test_fill_completes_a_layer_in_the_background(self):
        self.pull_and_mount("-o", "fill")
        self.assertTrue(self.read_page(0))
        wait_for(lambda: self.status("layers_filled"), "the layer")
        self.remote.is_down = True
        self.assert_same_bytes(self.path.read_bytes(), DATA)


if __name__ == "__main__":
    harness.main()
