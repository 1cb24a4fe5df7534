"""A web server that notes each request and misbehaves on demand.

It serves a folder, or stands in front of a server on loopback. A test sets front.fault to a function
(request, answer) that returns a Reply; answer() gives the right one.
"""

import contextlib
import dataclasses
import http.client
import http.server
import re
import socket
import threading
import urllib.parse
from pathlib import Path

HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "expect", "date", "server"}


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes
    sent: int = 0  # bytes of the reply's body

    @property
    def ranges(self):
        """[(first, last)]"""
        pairs = re.findall(r"(\d+)-(\d+)", self.headers.get("Range", ""))
        return [(int(first), int(last)) for first, last in pairs]


@dataclasses.dataclass
class Reply:
    status: int
    headers: dict = dataclasses.field(default_factory=dict)
    body: object = b""  # bytes, or pieces to send before hanging up
    length: int = None  # to announce for pieces


def serve_file(root, request):
    path = root / urllib.parse.urlsplit(request.path).path.lstrip("/")
    if not path.is_file():
        return Reply(404)
    data = path.read_bytes()
    parts = [(f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}", data[first:last + 1])
             for first, last in request.ranges if first < len(data)]
    if not parts:
        return Reply(416) if request.ranges else Reply(200, {}, data)
    if len(parts) == 1:
        return Reply(206, {"Content-Range": parts[0][0]}, parts[0][1])
    body = b"".join(f"\r\n--cut\r\nContent-Range: {where}\r\n\r\n".encode() + piece
                    for where, piece in parts)
    return Reply(206, {"Content-Type": "multipart/byteranges; boundary=cut"}, body + b"\r\n--cut--")


def forward(port, request):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
        headers = {name: value for name, value in request.headers.items()
                   if name.lower() not in HOP_HEADERS}
        upstream.request(request.method, request.path, request.body or None, headers)
        answer = upstream.getresponse()
        headers = {name: value for name, value in answer.getheaders()
                   if name.lower() not in HOP_HEADERS}
        if request.method == "HEAD":
            return Reply(answer.status, headers, (), int(answer.getheader("Content-Length", "0")))
        return Reply(answer.status, headers, answer.read())


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.tracking(self.connection), contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        front = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        front.requests.append(request)
        reply = front.fault(request, lambda: front.answer(request))
        whole = isinstance(reply.body, bytes)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        if whole or reply.length is not None:
            self.send_header("Content-Length", len(reply.body) if whole else reply.length)
        self.end_headers()
        self.close_connection = not whole
        for piece in [reply.body] if whole else reply.body:
            request.sent += len(piece)
            self.wfile.write(piece)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


def behave(request, answer):
    return answer()


class Front(http.server.ThreadingHTTPServer):
    """`source` is a folder, or the port of another server."""

    request_queue_size = 512

    def __init__(self, source):
        super().__init__(("127.0.0.1", 0), Handler)
        self.source, self.fault, self.requests = source, behave, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.released = threading.Event()  # what a stalling fault waits for
        self._connections = set()
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def tracking(self, connection):
        self._connections.add(connection)
        try:
            yield
        finally:
            self._connections.discard(connection)

    def answer(self, request):
        if isinstance(self.source, Path):
            return serve_file(self.source, request)
        return forward(self.source, request)

    def take_requests(self):
        """Those since the last call."""
        taken, self.requests = self.requests, []
        return taken

    def take_bytes_sent(self):
        return sum(request.sent for request in self.take_requests())


def for_layers(fault):
    """The fault, for the frames and tables of layers alone: not for their headers."""
    return lambda request, answer: (fault(request, answer)
                                    if request.ranges and request.ranges[0][1] > 127 else answer())


def for_the_first(count, fault):
    left = iter(range(count))
    return lambda request, answer: (answer() if next(left, None) is None
                                    else fault(request, answer))


def refuse(status, headers=None):
    return lambda request, answer: Reply(status, headers or {})


def flip_at(offset):
    """Damages this byte of the file, in answers to one range."""
    def fault(request, answer):
        reply = answer()
        for first, last in request.ranges[:1]:
            if first <= offset <= last and reply.status == 206:
                body = bytearray(reply.body)
                body[offset - first] ^= 0xFF
                reply.body = bytes(body)
        return reply
    return fault


def break_off_after(size):
    def fault(request, answer):
        reply = answer()
        return Reply(reply.status, reply.headers, [reply.body[:size]], len(reply.body))
    return fault


def ignore_ranges(request, answer):
    del request.headers["Range"]
    return answer()


def never_end(request, answer):
    def pieces(start):
        yield start
        while True:
            yield bytes(1 << 16)
    reply = answer()
    return Reply(reply.status, reply.headers, pieces(reply.body))


def stall_until(event):
    def fault(request, answer):
        event.wait()
        return answer()
    return fault
