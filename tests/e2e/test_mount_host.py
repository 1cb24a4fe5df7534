"""How a mount guards its VMs against settings of the host. The kernel's own stay untouched."""

import concurrent.futures
import errno
import os
import re
import threading
from pathlib import Path

import harness
from front import Front, Reply
from harness import LAYERFS

CAP_SYS_RESOURCE = 24


class HostSettings(harness.Case):
    def test_a_stalled_or_slow_read_fails_before_the_kernel_would_end_the_connection(self):
        harness.need_root()
        harness.need_device("/dev/fuse")
        self.import_bytes(harness.noise(4 * harness.MIB), "far", "--store", "remote")
        self.import_bytes(b"near", "near")
        server, released = Front(self.dir / "remote"), threading.Event()
        self.addCleanup(server.stop)
        self.addCleanup(released.set)
        self.layerfs("pull", "--lazy", f"{server.url}/:far", "far")
        (self.dir / "mnt").mkdir()
        daemon = self.spawn("unshare", "--mount", "sh", "-ec", """
            mount -t tmpfs none /proc/sys/fs; mkdir /proc/sys/fs/fuse
            echo 15 >/proc/sys/fs/fuse/max_request_timeout; exec "$0" mount -f mnt""", LAYERFS)
        tags = Path(f"/proc/{daemon.pid}/root{self.dir}/mnt/tags")
        harness.wait_for(tags.exists, "the mount")
        self.addCleanup(daemon.wait, harness.TIME_LIMIT)
        self.addCleanup(daemon.terminate)

        def trickle(body):
            for at in range(0, len(body), 1024):
                released.wait(0.1)
                yield body[at:at + 1024]

        def stall_or_trickle(request, answer):
            reply = answer()
            if request.ranges[0][0] < 2 * harness.MIB:
                released.wait(harness.TIME_LIMIT)
            return Reply(reply.status, reply.headers, trickle(reply.body), len(reply.body))

        with open(tags / "far/memory", "r+b", buffering=0) as far:
            server.fault = stall_or_trickle
            with concurrent.futures.ThreadPoolExecutor() as pool:
                reads = [pool.submit(os.pread, far.fileno(), 240 * harness.KIB, at * harness.MIB)
                         for at in (1, 3)]
        self.assertEqual([getattr(read.exception(), "errno", 0) for read in reads], [errno.EIO] * 2)
        self.assertEqual((tags / "near/memory").read_bytes(), b"near")
        self.assertRegex(daemon.stderr.readline(), b"max_request_timeout .* 9 s")

    def test_the_oom_killer_spares_the_daemon(self):
        capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1]
        if not int(capabilities, 16) >> CAP_SYS_RESOURCE & 1:
            harness.skip_optional("needs CAP_SYS_RESOURCE")
        self.import_bytes(b"bytes", "base")
        status = harness.mount_status(self.mount())
        for pid in status["supervisor_pid"], status["worker_pid"]:
            self.assertEqual(Path(f"/proc/{pid}/oom_score_adj").read_text(), "-1000\n")


if __name__ == "__main__":
    harness.main()
