"""Silence, dead connections, Retry-After and odd statuses. LAYERFS_LONG waits as real servers do."""

import contextlib
import os
import select
import socket
import socketserver
import threading
import time
from email.utils import formatdate

import front
import harness
import servers
import waiting_case
from front import Reply, for_layers, for_the_first, refuse
from remote_case import BASE

LONG = bool(os.environ.get("LAYERFS_LONG"))
load_tests = waiting_case.load_tests


class Wire(socketserver.ThreadingTCPServer):
    """Relays TCP to a port. cut() makes the present connections lose all bytes, and stay open."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.connections, self.dead = port, [], []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def cut(self):
        self.dead = list(self.connections)

    def finish_request(self, client, address):
        self.connections.append(client)
        with socket.create_connection(("127.0.0.1", self.port)) as server, contextlib.suppress(OSError):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if client not in self.dead:
                    (server if source is client else client).sendall(data)


class Transport(waiting_case.WaitingCase):
    def setUp(self):
        super().setUp()
        self.make()
        self.server = self.front()
        self.remote = f"{self.server.url}:base"

    def silent_for(self, seconds):
        """Like a cache that starts to fill anew for each request."""
        def fault(request, answer):
            self.server.released.wait(seconds)
            return answer()
        return fault

    def wire_to(self, port, scheme="http"):
        wire = self.start(Wire(port))
        return wire, f"{scheme}://127.0.0.1:{wire.server_address[1]}:base"

    def test_a_part_with_status_200(self):
        def as_200(request, answer):
            reply = answer()
            return Reply(200, reply.headers, reply.body) if reply.status == 206 else reply

        def whole_with_the_field(request, answer):
            headers = answer().headers
            return Reply(200, headers, front.ignore_ranges(request, answer).body)

        for self.server.fault in as_200, for_layers(whole_with_the_field):
            self.assert_pulls(self.remote)
            self.assert_pulls(self.remote, BASE, "--lazy")

    def test_a_dead_http2_connection_is_not_used_again(self):
        tls = servers.make_certificate(self.dir)
        self.env["SSL_CERT_FILE"] = str(tls[0])
        nginx = self.start(servers.Nginx(self.dir / "nginx", self.origin, tls, http2=True))
        wire, remote = self.wire_to(nginx.port, "https")
        self.mount_lazily(remote)
        self.assertIn("HTTP/2", (nginx.folder / "log").read_text())
        wire.cut()
        self.assert_reads(300)
        self.assertEqual(harness.mount_status(self.mnt)["fetch_retries"], 1)

    def test_one_dead_connection_retires_all_idle_ones(self):
        wire, remote = self.wire_to(self.server.server_port)
        self.mount_lazily(remote)
        together = threading.Barrier(4)
        self.server.fault = for_the_first(4, lambda request, answer: (together.wait(), answer())[1])
        self.assert_reads(100, 200, 300, 400)
        retries = harness.mount_status(self.mnt)["fetch_retries"]
        wire.cut()
        self.assert_reads(500)
        self.assertEqual(harness.mount_status(self.mnt)["fetch_retries"], retries + 1)

    def test_a_connection_to_a_sick_server_behind_a_balancer_is_left(self):
        def by_connection(request, answer):
            sick.append(threading.current_thread())
            return Reply(503) if sick[-1] is sick[0] else answer()

        sick, self.server.fault = [], by_connection
        self.assert_pulls(self.remote, BASE, "--timeout", "10")

    def test_a_proxy_that_is_silent_for_more_than_half_of_the_timeout(self):
        silent = self.silent_for(16 if LONG else 3.3)
        self.server.fault = lambda request, answer: (
            silent(request, answer) if request.ranges or "/signatures/" in request.path else answer())
        self.layerfs("pull", self.remote, "x", "--timeout", "30" if LONG else "6", timeout=300)
        self.assert_same_bytes(self.exported("x"), BASE)

    def test_a_mount_takes_a_late_answer_also_after_a_dead_connection(self):
        def late_body(request, answer):
            def pieces():
                yield reply.body[:10]
                self.server.released.wait(45 if LONG else 7)
                yield reply.body[10:]
            reply = answer()
            return Reply(reply.status, reply.headers, pieces(), len(reply.body))

        self.mount_lazily(self.remote)
        faults = [front.stall_until(self.server.released), late_body]
        self.server.fault = lambda *call: (faults.pop(0) if faults else self.silent_for(None))(*call)
        self.assert_reads(300)
        self.wait_for_log("no answer for 3 s")

    def test_the_wait_for_a_silent_server_does_not_grow_in_a_mount(self):
        self.mount_lazily(self.remote)
        self.server.fault = for_the_first(12 if LONG else 4, self.silent_for(None))
        self.assert_reads(300)

    def test_retry_after_may_be_longer_than_the_timeout(self):
        def busy(request, answer):
            times.append(time.monotonic())
            return Reply(429, {"Retry-After": str(seconds)}) if len(times) == 1 else answer()

        times, seconds = [], 35 if LONG else 6
        relay = self.front(self.registry().port)
        relay.fault = lambda request, answer: (busy(request, answer) if request.method == "PATCH"
                                               else answer())
        self.push("base", f"oci://{relay.host}/web", "--timeout", "30" if LONG else "4")
        self.assertGreaterEqual(times[1] - times[0], seconds)

    def test_retry_after_does_not_hold_a_command_for_ever(self):
        for seconds in 1, 3600:
            self.server.fault = refuse(503, {"Retry-After": str(seconds)})
            self.layerfs("pull", self.remote, "x", "--timeout", "1", status=1,
                         message=f"gave up after 1 s: .* asks to wait {seconds} s")

    def test_retry_after_may_be_a_date(self):
        for ahead, wish in (3600, r", and asks to wait 3\d\d\d s"), (-60, "\n"):
            self.server.fault = refuse(503, {"Retry-After": formatdate(time.time() + ahead, usegmt=True)})
            self.layerfs("pull", self.remote, "x", "--timeout", "1", status=1, message=f"503{wish}")

    def test_a_guest_is_not_held_for_a_long_retry_after(self):
        self.mount_lazily(self.remote)
        self.server.fault = for_the_first(2, refuse(429, {"Retry-After": "3600"}))
        self.assert_reads(300)


if __name__ == "__main__":
    harness.main()
