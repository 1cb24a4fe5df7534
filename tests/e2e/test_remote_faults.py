"""A pull from a server that misbehaves gives the right bytes, or a clear error and a clean store."""

import os
import signal
import time

import front
import harness
from front import Reply, for_layers, for_the_first, refuse
from harness import KIB, MIB
from remote_case import BASE, HEADER, RemoteCase


class Faults(RemoteCase):
    def setUp(self):
        super().setUp()
        self.base = self.make()
        self.size = self.layer_file().stat().st_size
        self.server = self.front()
        self.remote = f"{self.server.url}:base"

    def assert_fails(self, status, message, *arguments):
        self.layerfs("pull", self.remote, "x", *arguments, status=status, message=message)
        self.assert_nothing_pulled()

    def test_a_flipped_byte_anywhere_in_a_layer_is_caught_and_not_kept(self):
        for offset in 20, HEADER + 5, MIB, HEADER + len(BASE) + 70, self.size - 4000, self.size - 1:
            with self.subTest(offset=offset):
                self.server.fault = front.flip_at(offset)
                self.layerfs("pull", self.remote, "x", "--timeout", "1", status=3, message="layer")
                self.assertEqual([*self.store.glob("partial/*"), *self.store.glob("layers/*")], [])
        self.assert_nothing_pulled()

    def test_after_one_flipped_byte_only_the_suspects_are_fetched_again(self):
        self.server.fault = for_layers(for_the_first(1, front.flip_at(MIB)))
        self.assert_pulls(self.remote)
        self.assertLess(self.server.take_bytes_sent(), self.size + 128 * KIB)

    def test_a_lazy_pull_refuses_a_damaged_index(self):
        self.server.fault = front.flip_at(HEADER + len(BASE) + 70)
        self.layerfs("pull", "--lazy", self.remote, "x", "--timeout", "1", status=3, message="index")
        self.assertEqual(list(self.store.glob("partial/*")), [])
        self.assert_nothing_pulled()

    def test_answers_that_break_off_are_resumed(self):
        self.server.fault = for_layers(front.break_off_after(700_001))
        self.assert_pulls(self.remote)
        self.assertLess(self.server.take_bytes_sent(), self.size + 32 * KIB)

    def test_answers_that_never_get_anywhere_end_at_the_deadline(self):
        self.server.fault = for_layers(front.break_off_after(100))
        self.assert_fails(1, "gave up after 1 s", "--timeout", "1")

    def test_a_server_that_ignores_ranges(self):
        self.server.fault = front.ignore_ranges
        for mode in [], ["--lazy"]:
            self.assert_pulls(self.remote, BASE, *mode)
            self.assertLessEqual(sum("layers" in r.path for r in self.server.take_requests()), 2)

    def test_a_server_that_sends_other_ranges(self):
        def shifted(request, answer):
            (first, last), = request.ranges
            request.headers.replace_header("Range", f"bytes={max(0, first - 999)}-{last + 999}")
            return answer()

        self.server.fault = for_layers(shifted)
        self.assert_pulls(self.remote, BASE, "--lazy")
        self.server.fault = for_layers(refuse(206, {"Content-Range": "bytes 9-1/x"}))
        self.layerfs("pull", self.remote, "x", "--store", "new", "--timeout", "1", status=1)

    def test_a_busy_server_is_asked_again_when_it_says(self):
        times = []

        def busy(request, answer):
            times.append(time.monotonic())
            return [Reply(503), Reply(429, {"Retry-After": "1"}), answer()][min(len(times), 3) - 1]

        self.server.fault = busy
        self.assert_pulls(self.remote)
        self.assertGreaterEqual(times[2] - times[1], 1)

    def test_a_stalled_request_is_abandoned_for_a_new_one(self):
        self.server.fault = for_layers(for_the_first(1, front.stall_until(self.server.released)))
        self.assert_pulls(self.remote, BASE, "--timeout", "3")

    def test_a_server_that_stalls_for_good_or_trickles(self):
        def trickle():
            while not self.server.released.wait(0.05):
                yield b"x"

        self.server.fault = lambda request, answer: Reply(200, {}, trickle())
        self.assert_fails(1, "gave up after 1 s", "--timeout", "1")

    def test_endless_bodies_take_bounded_memory(self):
        for part, status in ("tags", 1), ("snapshots", 1), ("layers", 0), ("signatures", 0):
            with self.subTest(part=part):
                self.server.fault = lambda request, answer: (
                    front.never_end(request, answer) if part in request.path else answer())
                pull = self.spawn(harness.LAYERFS, "pull", self.remote, "x", "--store", part)
                _, ended, usage = os.wait4(pull.pid, 0)
                self.assertEqual(os.waitstatus_to_exitcode(ended), status)
                self.assertRegex(pull.stderr.read(), b"longer than" if status else b"fetched")
                with self.subTest("memory"):
                    harness.need_plain_build()
                    self.assertLess(usage.ru_maxrss * KIB, 160 * MIB)
                self.layerfs("verify", "--store", part)

    def test_redirects(self):
        elsewhere = self.front()
        self.server.fault = lambda request, answer: Reply(302, {"Location": elsewhere.url + request.path})
        self.assert_pulls(self.remote, BASE, "--lazy")
        for target, message in ("/again", "redirects"), (f"file://{self.origin}/format", "no HTTP"):
            self.server.fault = refuse(302, {"Location": target})
            self.layerfs("pull", self.remote, "x", status=1, message=message)

    def test_links_to_a_bucket_that_refuses_expired_links_and_missing_keys_alike(self):
        def like_a_bucket(request, answer):
            reply = answer()
            return Reply(403) if reply.status == 404 or len(bucket.requests) in (2, 4) else reply

        bucket = self.front()
        bucket.fault = like_a_bucket
        self.server.fault = lambda request, answer: Reply(302, {"Location": bucket.url + request.path})
        self.assert_pulls(self.remote, BASE, "--timeout", "10")

    def test_an_interrupted_pull_resumes(self):
        def hang_halfway(request, answer):
            def pieces():
                yield reply.body[:2 * MIB]
                self.server.released.wait()
            reply = answer()
            return Reply(206, reply.headers, pieces(), len(reply.body)) if reply.body[MIB:] else reply

        for number in signal.SIGKILL, signal.SIGINT:
            with self.subTest(signal=number):
                store = self.dir / f"store-{number}"
                self.server.fault = for_layers(hang_halfway)
                pull = self.spawn(harness.LAYERFS, "pull", self.remote, "x", "--store", store)
                harness.wait_for(lambda: any(path.stat().st_blocks * 512 > 1.7 * MIB
                                             for path in store.glob("partial/*")), "the first half")
                pull.send_signal(number)
                self.assertNotEqual(pull.wait(harness.TIME_LIMIT), 0)
                self.assertEqual(list(store.glob("tags/*")), [])
                self.server.fault = front.behave
                self.assertLess(self.json("pull", self.remote, "x", "--store", store)["bytes"],
                                1.5 * MIB)
                self.layerfs("verify", "--store", store)

    def test_pulls_at_once_all_succeed(self):
        pulls = [self.spawn(harness.LAYERFS, "pull", self.remote, f"tag{i}", *["--lazy"] * (i % 2))
                 for i in range(6)]
        for pull in pulls:
            self.assertEqual(pull.wait(harness.TIME_LIMIT), 0, pull.stderr.read())
        self.layerfs("verify")
        self.assert_same_bytes(self.layer_file(self.store).read_bytes(), self.layer_file().read_bytes())

    def test_mirrors_are_asked_in_order(self):
        busy, empty, wrong, good = (self.front() for _ in range(4))
        busy.fault, empty.fault, wrong.fault = refuse(503), refuse(404), front.flip_at(MIB)
        self.assert_pulls(self.remote, BASE, "--mirror", good.url, "--mirror", wrong.url)
        self.assertEqual(wrong.requests, [])
        self.assert_pulls(self.remote, BASE,
                          *(f"--mirror={each.url}" for each in (busy, empty, wrong, good)))
        self.assertEqual([r.path for r in self.server.requests if "layers" in r.path], [])

    def test_a_mirror_names_the_snapshot_only_while_the_remote_is_away(self):
        mirror = self.front()
        self.server.fault = refuse(404)
        self.assert_fails(1, "no layerfs store", "--mirror", mirror.url)
        self.server.fault = refuse(503)
        self.assert_pulls(self.remote, BASE, "--mirror", mirror.url)


if __name__ == "__main__":
    harness.main()
