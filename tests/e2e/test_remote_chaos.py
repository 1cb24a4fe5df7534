"""A real guest runs from a lazy snapshot behind a proxy that picks among all faults at random.

LAYERFS_SEED chooses the faults, and LAYERFS_OUTAGES=60 makes it a long test.
"""

import concurrent.futures
import hashlib
import json
import os
import random
import threading
import time

import front
import harness
import mapping
from bad_answers import WRONG_FOR_A_WHILE, registry_error, with_maintenance_pages
from front import Reply, refuse
from harness import PAGE, TIME_LIMIT
from qemu_guest import QEMU, Guest, Image
from remote_case import RemoteCase

SEED = int(os.environ.get("LAYERFS_SEED", "1"))
IS_LONG = "LAYERFS_OUTAGES" in os.environ
OUTAGES = int(os.environ.get("LAYERFS_OUTAGES", "2"))
# In seconds. The long test's outages last until the pauses between tries are at their longest.
LONGEST_OUTAGE = 12 if IS_LONG else 2
RECOVERY_LIMIT = 10


def part_as_200(request, answer):
    reply = answer()
    reply.status = 200 if reply.status == 206 else reply.status
    return reply


def flip_one_byte(request, answer):
    return front.flip_at(sum(request.ranges[0]) // 2)(request, answer) if request.ranges else answer()


class Proxy:
    """Stands for a registry with bearer tokens. It is as bad as `faults`, of which it picks one."""

    def __init__(self, server):
        self.server, self.chance = server, random.Random(SEED)
        self.faults, self.token, self.expiry = [front.behave], 0, 401
        self.all_faults = {
            **{name: fault for name, (fault, _) in WRONG_FOR_A_WHILE.items()},
            **{str(status): refuse(status) for status in (400, 401, 403, 500, 502, 503)},
            "Retry-After": refuse(429, {"Retry-After": "35"}),
            "a flipped byte": flip_one_byte,
            "a part as 200": part_as_200,
            "no ranges": front.ignore_ranges,
            "cut short": front.break_off_after(1000),
            "silence": front.stall_until(server.released),
            "silence after the headers": self.fall_silent,
            "expiry": self.expire,
        }
        server.fault = with_maintenance_pages(
            lambda request, answer: self.chance.choice(self.faults)(
                request, lambda: self.guard(request, answer)))

    def guard(self, request, answer):
        if request.path.startswith("/token"):
            return Reply(200, {}, json.dumps({"token": f"token{self.token}"}).encode())
        given = request.headers["Authorization"]
        if given == f"Bearer token{self.token}":
            return answer()
        if given and self.expiry != 401:
            return registry_error(self.expiry, "DENIED")(request, answer)
        return Reply(401, {"WWW-Authenticate": f'Bearer realm="{self.server.url}/token"'})

    def expire(self, request, answer):
        self.token, self.expiry = self.token + 1, self.chance.choice([400, 401, 403])
        return answer()

    def fall_silent(self, request, answer):
        def pieces():
            yield reply.body[:100]
            self.server.released.wait()
        reply = answer()
        return Reply(reply.status, reply.headers, pieces(), len(reply.body))


class Chaos(RemoteCase):
    def setUp(self):
        super().setUp()
        harness.need_program(QEMU)
        self.chance = random.Random(SEED)
        self.server = self.registry()
        self.direct = f"oci://{self.server.host}/guest:v1"
        self.image = Image()
        with Guest.boot(self.image, self.dir / "ram") as guest:
            guest.save_state(self.dir / "state")
        self.ram = (self.dir / "ram").read_bytes()
        self.pages = [at for at in range(0, len(self.ram), PAGE) if any(self.ram[at:at + 64])]
        self.snapshot("import", "ram", "guest", "--add", "state=state", "--store", self.origin)
        self.push("guest", self.direct)
        self.proxy = Proxy(self.front(self.server.port))
        self.layerfs("pull", "--lazy", f"oci://{self.proxy.server.host}/guest:v1", "guest")
        self.mnt = self.mount()
        self.memory = self.mnt / "tags/guest/memory"
        self.encodings = 0

    def run_guest(self):
        with Guest.restore(self.image, self.memory, self.memory.with_name("state")) as clone:
            for request in [1, "sum"] if IS_LONG else [1]:
                clone.request(request)
            clone.check()

    def read_pages(self, seed, is_over):
        """Returns when its last read ended. That one was under way when the outage did."""
        chance = random.Random(seed)
        with open(self.memory, "r+b", buffering=0) as uncached:
            while True:
                at = chance.choice(self.pages)
                self.assertEqual(os.pread(uncached.fileno(), PAGE, at), self.ram[at:at + PAGE])
                ended = time.monotonic()
                if is_over.wait(0.2):
                    return ended

    def encode_anew(self):
        """And the registry collects the old blob."""
        old = self.server.blob_path(hashlib.sha256(self.layer_file().read_bytes()).hexdigest())
        self.encodings += 1
        self.layerfs("compress", "guest", f"zstd:{1 + self.encodings % 2 * 2}", "--store", self.origin)
        self.push("guest", self.direct, "--force")
        self.command(self.server.argv[0], "garbage-collect", "--delete-untagged",
                     self.server.folder / "config.yml")
        self.assertFalse(old.exists())

    def live_through_an_outage(self, names, seconds, event):
        self.layerfs("gc", "--keep-fetched", "0")
        mapping.drop_cache(self.memory)
        volume, is_over = self.server.folder / "data", threading.Event()
        pool = concurrent.futures.ThreadPoolExecutor(3)
        self.addCleanup(pool.shutdown, wait=False)
        self.addCleanup(is_over.set)

        self.proxy.faults = [self.proxy.all_faults[name] for name in names]
        guest = pool.submit(self.run_guest)
        readers = [pool.submit(self.read_pages, self.chance.random(), is_over) for _ in range(2)]
        if event == "another encoding":
            self.encode_anew()
        if event == "a lost volume":
            volume.rename(self.dir / "volume")
        time.sleep(seconds)
        if event == "a lost volume":
            (self.dir / "volume").rename(volume)
        self.proxy.faults = [front.behave]
        recovered = time.monotonic()
        is_over.set()

        ends = [reader.result(TIME_LIMIT) for reader in readers]
        harness.wait_for(lambda: not harness.mount_status(self.mnt)["reads_in_outage"], "the guest")
        took = max(*ends, time.monotonic()) - recovered
        guest.result(TIME_LIMIT)
        self.proxy.server.take_requests()
        return took

    def test_no_wrong_byte_no_sigbus_and_reads_end_soon_after_the_recovery(self):
        events = ["another encoding", "a lost volume", None, None]
        for number in range(OUTAGES):
            everything = sorted(self.proxy.all_faults)
            count = self.chance.choice([1, 3]) if IS_LONG and number % 3 else len(everything)
            names = self.chance.sample(everything, count)
            seconds, event = self.chance.uniform(0.3, 1) * LONGEST_OUTAGE, events[number % 4]
            took = self.live_through_an_outage(names, seconds, event)
            print(f"{seconds:.1f} s of {names if names[3:] == [] else 'all'} and {event}: "
                  f"reads ended after {took:.1f} s", flush=True)
            self.assertLess(took, RECOVERY_LIMIT)
        status = harness.mount_status(self.mnt)
        self.assertEqual((status["failures"], status["restarts"]), (0, 0))
        self.assertGreater(status["fetch_retries"], 0)
        self.layerfs("verify")


if __name__ == "__main__":
    harness.main()
