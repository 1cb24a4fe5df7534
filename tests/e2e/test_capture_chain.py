"""Each capture of a process builds on its last one."""

import mmap
import os
import random
import sys
import time
from pathlib import Path

import harness
from capture_case import SIZE, Restored
from harness import MIB, PAGE, noise, patched
from interception import PASS, intercepted
from jailed import mappings
from stand_in import StandIn


def stored_bytes(store):
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


class Chain(Restored):
    def test_five_checkpoints_of_16_mib_cost_that_each(self):
        data = bytearray(96 * MIB)
        self.snapshot("import", self.sparse_file("large", len(data)), "large")
        ram = self.vmm.map_file(self.mnt / "tags/large/memory")
        before, moments = stored_bytes(self.store), []
        for n in range(5):
            data[16 * n * MIB:16 * (n + 1) * MIB] = new = noise(16 * MIB, n)
            self.vmm.write(ram + 16 * n * MIB, new)
            moments.append((self.snapshot("capture", "--pid", self.vmm.pid, f"step-{n}"), bytes(data)))
        self.assertLessEqual(stored_bytes(self.store) - before, 88 * MIB)
        for snapshot, expected in moments:
            self.assert_same_bytes(self.exported(snapshot), expected)

    def test_pages_that_go_back_to_the_template_are_right(self):
        ram, rng, data = self.map(), random.Random(1), bytearray(self.data)
        for _ in range(6):
            # They reach the template's base, its delta, its zeros and its hole.
            for page in rng.sample([*range(8, 26), *range(596, 604)], 12):
                span = slice(page * PAGE, (page + 1) * PAGE)
                if rng.random() < 0.5:
                    data[span] = rng.choice((rng.randbytes(PAGE), bytes(PAGE)))
                    self.vmm.write(ram + span.start, bytes(data[span]))
                else:
                    data[span] = self.data[span]
                    self.vmm.libc("madvise", ram + span.start, PAGE, mmap.MADV_DONTNEED)
            self.assert_captures(bytes(data))
            self.parent = self.capture()

    def test_a_process_that_writes_while_its_stored_pages_are_compared(self):
        """Each capture is of one moment, also after one that was killed, and a stop lasts."""
        data, rng = noise(12 * MIB), random.Random(2)
        self.snapshot("import", self.sparse_file("large", len(data)), "large")
        ram = self.vmm.map_file(self.mnt / "tags/large/memory")
        self.vmm.write(ram, data)
        cells = range(0, len(data), 64 * PAGE)
        self.vmm.keep_counting([ram + cell for cell in cells], pause=0.01)
        for _ in range(int(os.environ.get("LAYERFS_CASES", 4))):
            killed = self.spawn(harness.LAYERFS, "capture", "--pid", self.vmm.pid, "killed")
            time.sleep(rng.random() / 40)
            harness.stop(killed)
            self.capture()
            got = self.exported("child")
            counts = [int.from_bytes(got[cell:cell + 8], "little") for cell in cells]
            self.assertEqual(counts, sorted(counts, reverse=True))
            self.assertLessEqual(counts[0] - counts[-1], 1)
            self.assert_same_bytes(got, patched(data, {cell: got[cell:cell + 8] for cell in cells}))
        self.stop_vmm()
        self.capture()
        self.assertIn("State:\tT", Path(f"/proc/{self.vmm.pid}/status").read_text())

    def test_a_stored_page_that_is_dropped_and_caught_in_its_next_write_fault(self):
        """The kernel gives such a page the template's bytes, and the protection that it had."""
        data = noise(12 * MIB)
        self.snapshot("import", self.sparse_file("large", len(data)), "large")
        ram = self.vmm.map_file(self.mnt / "tags/large/memory")
        self.vmm.write(ram, bytes(8) + data[8:])
        stored = self.capture()
        self.vmm.keep_dropping(ram, len(data) // PAGE - 1, note=ram)
        for _ in range(int(os.environ.get("LAYERFS_CASES", 6))):
            self.capture("--parent", stored)
            got = self.exported("child")
            if start := int.from_bytes(got[:8], "little") * PAGE:
                self.assert_same_bytes(got[start + 1:start + PAGE], bytes(PAGE - 1))

    def test_a_share_waits_for_the_comparison_which_leaves_nothing_behind(self):
        self.snapshot("import", self.sparse_file("large", 12 * MIB), "large")
        ram, shares = self.vmm.map_file(self.mnt / "tags/large/memory"), []
        self.vmm.write(ram, noise(10 * MIB))
        self.capture()
        descriptors = sorted(os.listdir(f"/proc/{self.vmm.pid}/fd"))

        def is_watched():
            return any("uw" in it["flags"] for it in mappings(self.vmm.pid, ram, ram + 12 * MIB))

        def decide(_):
            if not shares and is_watched():
                shares.append(share := self.spawn(harness.LAYERFS, "share", "--pid", self.vmm.pid))
                harness.wait_for(lambda: share.poll() is not None or any(
                    "->" in line and f" {share.pid} " in line
                    for line in Path("/proc/locks").read_text().splitlines()), "share to wait or end")
                self.assertIsNone(share.poll())
            return PASS
        done = intercepted(self, ["capture", "--pid", self.vmm.pid, "child"], decide,
                           f"/proc/{self.vmm.pid}/pagemap")
        self.assertEqual(done.status, 0, done.stderr)
        if not shares:
            harness.skip_optional("the kernel cannot watch for writes")
        self.assertEqual(shares[0].wait(harness.TIME_LIMIT), 0)
        self.assertEqual(mappings(self.vmm.pid, ram + 11 * MIB, ram + 12 * MIB)[0]["path"], "")
        self.assertFalse(is_watched())
        self.assertEqual(sorted(os.listdir(f"/proc/{self.vmm.pid}/fd")), descriptors)

    def test_parent_overrides_and_the_chain_goes_on_from_there(self):
        ram = self.map()
        self.vmm.write(ram, b"one")
        self.capture()
        self.vmm.write(ram + PAGE, b"two")
        expected = patched(self.data, {0: b"one", PAGE: b"two"})
        for self.parent in "parent", "base", self.import_bytes(noise(SIZE, 9), "stranger"):
            self.assert_captures(expected, "--parent", self.parent)
        self.assert_captures(expected)
        self.import_bytes(noise(SIZE + PAGE), "longer")
        self.refused("cannot build on longer: its 'memory' has", "--parent", "longer")
        self.refused("nothing", "--parent", "nothing")

    def test_a_last_capture_that_is_gone_or_damaged_is_passed_over(self):
        ram, changes = self.map(), {}
        for n, mishap in enumerate(("removed", "lost a layer", "damaged")):
            layers = set((self.store / "layers").iterdir())
            changes[n * PAGE] = noise(PAGE, 20 + n)
            self.vmm.write(ram + n * PAGE, changes[n * PAGE])
            self.capture()
            layer, = set((self.store / "layers").iterdir()) - layers
            if mishap == "removed":
                self.layerfs("rm", "child")
                self.layerfs("gc")
                self.assertEqual(os.listdir(self.store / "captures"), [])
            elif mishap == "damaged":
                os.truncate(layer, 100)
            else:
                layer.unlink()
            self.assert_captures(patched(self.data, changes))
            self.assertEqual(len(list(self.store.glob("captures/*." + "?" * 64))), 1)

    def test_the_chain_goes_on_after_gc(self):
        ram = self.map()
        for n in range(4):
            self.vmm.write(ram + n * PAGE, b"new")
            self.capture()
            if n % 2:
                self.layerfs("gc")
        self.assertEqual(len(os.listdir(self.mnt / "tags/child/LAYERS/memory")), 2 + 4)

    def test_a_delta_whose_damage_only_a_merge_finds_is_passed_over(self):
        ram, changes = self.map(), {}
        for n in range(18):
            changes[n * PAGE] = noise(PAGE, 20 + n)
            self.vmm.write(ram + n * PAGE, changes[n * PAGE])
            layers = set((self.store / "layers").iterdir())
            self.capture()
            if n == 0:
                layer, = set((self.store / "layers").iterdir()) - layers
                harness.flip_byte(layer, layer.read_bytes().index(changes[0][:64]))
        self.assert_same_bytes(self.exported("child"), patched(self.data, changes))


class ReusedPid(Restored):
    def setUp(self):
        harness.need_root()
        if os.getpid() == 1:
            super().setUp()
        else:
            harness.Case.setUp(self)

    def test_a_new_process_with_an_old_pid_starts_its_own_chain(self):
        """Also with the same file at the same address. It picks numbers in its own namespace."""
        if os.getpid() != 1:
            self.command("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable,
                         "-B", Path(__file__).resolve(), type(self).__name__)
            return
        ram, pid = self.map(), self.vmm.pid
        self.vmm.write(ram, noise(2 * PAGE, 1))
        self.capture()
        harness.stop(self.vmm.process)
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        self.vmm = StandIn(self)
        self.assertEqual(self.vmm.pid, pid)
        self.vmm.map_file(self.memory, SIZE, at=ram)
        self.vmm.write(ram, noise(PAGE, 1))
        self.assert_captures(patched(self.data, {0: noise(PAGE, 1)}))


if __name__ == "__main__":
    harness.main()
