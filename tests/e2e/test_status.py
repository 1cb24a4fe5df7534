"""status reports what processes really hold, and doctor what a host really lacks."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import harness
from harness import ID_PREFIX, LAYERFS, MIB, PAGE, noise, patched

SIZE = 4 * MIB
DATA = noise(SIZE)

# Maps a file privately, reads all of it, writes some pages, and waits.
MAPPER = r"""
import mmap, sys
with open(sys.argv[1], "rb") as file:
    memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
memory[::4096]
for page in range(int(sys.argv[2])):
    memory[page * 4096] = 1
print("ready", flush=True)
sys.stdin.read()
"""


class Status(harness.Case):
    def setUp(self):
        super().setUp()
        self.base = self.import_bytes(DATA, "base")
        self.mnt = self.mount(at='my "mnt"')

    def map(self, path, written=0, launcher=()):
        process = self.spawn(*launcher, sys.executable, "-S", "-c", MAPPER, path, written,
                             stdin=subprocess.PIPE)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        return process.pid

    def status(self, **options):
        [mount] = self.json("status", self.mnt, **options)["mounts"]
        return mount

    def metrics(self, *arguments):
        """Holds the text to the rules of the format, and returns {name{labels}: value}."""
        samples, declared = {}, []
        for line in self.layerfs("status", "--prometheus", *arguments).stdout.splitlines():
            if line.startswith("# TYPE "):
                self.assertNotIn(line.split()[2], declared)
                declared.append(line.split()[2])
            elif not line.startswith("# HELP "):
                self.assertRegex(line, r'^layerfs_\w+\{(\w+="([^"\\]|\\["\\n])*",?)+\} [\d.]+$')
                self.assertRegex(line, rf"^{declared[-1]}(_bucket|_sum|_count)?\{{")
                name, value = line.rsplit(" ", 1)
                self.assertNotIn(name, samples)
                samples[name] = float(value)
        return samples

    def test_shared_pages_count_once(self):
        self.assertEqual(self.status()["snapshots"], [])
        pids = [self.map(self.mnt / "tags/base/memory", written) for written in (0, 0, 0, 256)]
        [snapshot] = self.status()["snapshots"]
        self.assertEqual((snapshot["id"], snapshot["tags"]), (ID_PREFIX + self.base, ["base"]))
        self.assertEqual({row["pid"]: (row["composed"], row["private_bytes"])
                          for row in snapshot["processes"]},
                         dict(zip(pids, [(False, 0)] * 3 + [(False, MIB)])))
        self.assertEqual(snapshot["shared_bytes"], 4 * SIZE - MIB)
        self.assertAlmostEqual(snapshot["proportional_bytes"], SIZE + MIB, delta=2 * PAGE)
        self.assertAlmostEqual(snapshot["sharing_factor"], 16 / 5, places=1)

        text = self.layerfs("status", self.mnt).stdout
        self.assertRegex(text, rf"\n +{pids[3]} python\S* +flat +3.0 MiB +1.0 MiB ")
        self.assertRegex(text, r"\ntotal +15.0 MiB +1.0 MiB +5.0 MiB +3.20x\n")
        self.assertRegex(text, r"latency: +mean .* 99% within ")
        self.assertNotIn("\x1b", text)

    def test_composed_siblings_share_their_base(self):
        for tag in ("a", "b"):
            self.import_bytes(patched(DATA, {0: tag.encode()}), tag, "--parent", "base")
            self.map(self.mnt / "tags" / tag / "memory", launcher=(LAYERFS, "run", "--"))
        mount = self.status()
        self.assertEqual(sorted((row["tags"], row["processes"][0]["composed"])
                                for row in mount["snapshots"]), [(["a"], True), (["b"], True)])
        self.assertAlmostEqual(mount["sharing_factor"], 2, places=1)

    def test_a_jailed_process_is_traced_to_its_snapshot(self):
        harness.need_root()
        self.import_bytes(b"another", "another")
        jail = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" guest.mem && exec "$@"',
                self.mnt / "tags/base/memory")
        pid = self.map(self.file("guest.mem", b""), launcher=jail)
        [snapshot] = self.status()["snapshots"]
        self.assertEqual((snapshot["tags"], snapshot["processes"][0]["pid"]), (["base"], pid))

    def test_metrics_of_two_mounts(self):
        second = self.mount(at="second")
        self.map(self.mnt / "tags/base/memory")
        samples = self.metrics()
        label, reads = f"mount={json.dumps(str(self.mnt))}", harness.mount_status(self.mnt)["reads"]
        self.assertGreater(reads, 0)
        for name, value in ((f"up{{{label}}}", 1), (f'reads_total{{mount="{second}"}}', 0),
                            (f"reads_total{{{label}}}", reads),
                            (f'read_latency_seconds_bucket{{{label},le="+Inf"}}', reads),
                            (f'snapshot_shared_bytes{{{label},snapshot="{self.base}"}}', SIZE)):
            self.assertEqual(samples[f"layerfs_{name}"], value, name)

    def test_failures_show(self):
        harness.flip_byte(next((self.store / "layers").iterdir()), MIB)
        self.assertRaises(OSError, (self.mnt / "tags/base/memory").read_bytes)
        self.assertRegex(self.layerfs("status", self.mnt).stdout, r"failures: [1-9].*verify")

    def test_a_stalled_mount_is_down_and_does_not_stall_status(self):
        worker = harness.mount_status(self.mnt)["worker_pid"]
        os.kill(worker, signal.SIGSTOP)
        self.addCleanup(os.kill, worker, signal.SIGCONT)
        harness.wait_for(lambda: all("\nState:\tT" in path.read_text() for path in
                                     Path(f"/proc/{worker}/task").glob("*/status")), "its stop")
        done = self.layerfs("status", self.mnt, "--prometheus", "--timeout", "1",
                            message="no answer in 1 s")
        self.assertRegex(done.stdout, r"\nlayerfs_up\{.*\} 0\n")

    def test_a_mount_that_is_out_of_reach_is_passed_over(self):
        harness.need_root()
        hide = 'mount -t tmpfs none "$1" && exec "$0" status --json'
        done = self.command("unshare", "--mount", "sh", "-c", hide, LAYERFS, self.dir, status=None)
        self.assertNotIn(str(self.dir), done.stderr)
        self.assertNotIn(str(self.mnt), [mount["path"] for mount in json.loads(done.stdout)["mounts"]])

    def test_a_dead_mount_and_a_plain_directory(self):
        self.layerfs("status", self.dir, status=1, message="not a layerfs mount")
        self.assertIn(f'layerfs_up{{mount="{self.dir}"}} 0\n',
                      self.layerfs("status", self.dir, "--prometheus").stdout)
        daemon = harness.mount_status(self.mnt)
        self.command("sh", "-c", 'kill -9 "$@"', "sh", daemon["supervisor_pid"], daemon["worker_pid"])
        harness.wait_for(lambda: self.layerfs("status", self.mnt, status=None).returncode, "its end")
        self.assertFalse(self.status(status=1, message="is gone.*layerfs mount")["up"])
        self.assertEqual([value for name, value in self.metrics(self.mnt).items()
                          if name.startswith("layerfs_up")], [0])


class Doctor(harness.Case):
    def examine(self, script, status, user=0):
        """Runs doctor on a host that script has changed, in a mount namespace of its own."""
        harness.need_root()
        self.dir.chmod(0o755)
        # By its descriptor, since the user may not be able to reach the build.
        script += f"""
            exec setpriv --reuid={user} --regid={user} --clear-groups /proc/self/fd/3 doctor --json 3<"$0"
        """
        done = self.command("unshare", "--mount", "sh", "-ec", script, LAYERFS, status=status)
        return {check["name"]: check for check in json.loads(done.stdout)["checks"]}

    def host(self, mappings, requests, ptrace, fuse_conf, qemu):
        self.file("bin/qemu", f"#!/bin/sh\necho QEMU emulator version {qemu}".encode()).chmod(0o755)
        return f"""
            mount -t tmpfs none /proc/sys; mkdir -p /proc/sys/vm /proc/sys/kernel/yama
            echo {mappings} >/proc/sys/vm/max_map_count
            echo {ptrace} >/proc/sys/kernel/yama/ptrace_scope
            mount -t tmpfs none /sys/module; mkdir -p /sys/module/fuse/parameters
            echo {requests} >/sys/module/fuse/parameters/max_user_bgreq
            echo {requests} >/sys/module/fuse/parameters/max_user_congthresh
            mount -t tmpfs none /sys/fs/cgroup; mkdir -p /proc/sys/fs/fuse
            echo Filename >swaps; mount --bind swaps /proc/swaps
            mount -t tmpfs none /etc; echo '{fuse_conf}' >/etc/fuse.conf
            mount -t tmpfs none /dev; touch /dev/null
            mv bin/qemu bin/qemu-system-$(uname -m); PATH=$PWD/bin:$PATH
        """

    def test_a_good_host(self):
        script = self.host(1048576, 4096, 1, "user_allow_other", "10.0.2") + "touch /dev/fuse /dev/kvm"
        self.assertEqual({(check["verdict"], check["fix"])
                          for check in self.examine(script, status=0).values()}, {("ok", None)})

    def test_each_shortfall_has_its_fix(self):
        checks = self.examine(self.host(65530, 12, 3, "#user_allow_other", "7.2.9"), status=1)
        for name, verdict, fix in (("/dev/fuse", "broken", "modprobe fuse"),
                                   ("/dev/kvm", "limited", "modprobe kvm"),
                                   ("user_allow_other", "limited", "/etc/fuse.conf"),
                                   ("vm.max_map_count", "limited", "sysctl"),
                                   ("max_user_bgreq", "limited", "/sys/module/fuse"),
                                   ("ptrace", "limited", "ptrace_scope"),
                                   ("QEMU", "limited", "layerfs run")):
            self.assertEqual(checks[name]["verdict"], verdict, name)
            self.assertIn(fix, checks[name]["fix"])

    def test_settings_that_end_vms_or_spoil_diffs(self):
        good = "echo 0::/pods/pod/box >cgroup; mount --bind cgroup /proc/$$/cgroup; touch /dev/fuse\n"
        for name, detail, change in (
                ("request_timeout", "max_request_timeout is 60 s",
                 "echo 60 >/proc/sys/fs/fuse/max_request_timeout"),
                ("request_timeout", "default_request_timeout is 30 s",
                 "echo 30 >/proc/sys/fs/fuse/default_request_timeout"),
                ("memory.oom.group", "cgroup /$", "echo 1 >/sys/fs/cgroup/memory.oom.group"),
                ("memory.oom.group", "cgroup /pods/pod$",
                 "cd /sys/fs/cgroup; mkdir -p pods/pod/box; echo 1 >pods/pod/memory.oom.group; "
                 "echo 0 >pods/pod/box/memory.oom.group"),
                ("swap", "track_dirty_pages", "echo /swapfile file 1024 0 -2 >>swaps")):
            with self.subTest(change):
                script = self.host(1048576, 4096, 0, "user_allow_other", "10.0.2") + good + change
                check = self.examine(script, status=0)[name]
                self.assertEqual(check["verdict"], "limited")
                self.assertRegex(check["detail"], detail)

    def test_an_ordinary_user_hears_what_root_would_not_need(self):
        script = self.host(1048576, 4096, 1, "user_allow_other", "10.0.2") + """
            touch /dev/fuse /dev/kvm; chmod 666 /dev/null; chmod 660 /dev/fuse /dev/kvm
            chgrp 7 /dev/kvm; chmod 755 bin; ln -s "$(command -v setpriv)" "$(command -v uname)" bin
            PATH=$PWD/bin
        """
        checks = self.examine(script, status=1, user=65534)
        self.assertEqual({name: (check["verdict"], check["fix"].split()[1])
                          for name, check in checks.items() if check["fix"]},
                         {"/dev/fuse": ("broken", "chmod"), "fusermount3": ("broken", "apt-get"),
                          "/dev/kvm": ("limited", "usermod"), "ptrace": ("limited", "sysctl")})

    def test_fusermount_cannot_unmount_without_mtab(self):
        for link, verdict in ("", "limited"), ("ln -s ../proc/self/mounts /etc/mtab", "ok"):
            script = self.host(1048576, 4096, 0, "user_allow_other", "10.0.2") + f"""
                touch /dev/fuse; chmod 666 /dev/null /dev/fuse; {link}
            """
            check = self.examine(script, status=0, user=65534)["fusermount3"]
            self.assertEqual(check["verdict"], verdict)
            self.assertEqual("/etc/mtab" in (check["fix"] or ""), verdict == "limited")

    def test_text_has_a_line_for_each_check(self):
        names = [check["name"] for check in self.json("doctor", status=None)["checks"]]
        text = self.layerfs("doctor", status=None).stdout
        self.assertEqual(re.findall(r"^(?:ok|limited|broken) +(\S+)", text, re.MULTILINE), names)


if __name__ == "__main__":
    harness.main()
