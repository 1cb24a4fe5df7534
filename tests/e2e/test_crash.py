"""A writer that is killed, or whose disk fails or fills, loses nothing and can be run again."""

import errno
import os
import re
import unittest

import harness
import stores
from harness import PAGE
from interception import KILL, KILLED, PASS, intercepted

CHANGES = {"create", "write", "sync", "syncfs", "rename", "link", "unlink", "mkdir"}


def changes(calls):
    return [call for call in calls if call.kind in CHANGES]


class Recovery:
    def rehearse(self, arguments):
        """Notes what an undisturbed run does, and returns a function that undoes any run."""
        restore = self.save_store()
        self.arguments, self.tags_before, self.recovered = arguments, self.tags(), set()
        self.clean = intercepted(self, arguments)
        self.assertEqual(self.clean.status, 0, self.clean.stderr)
        self.tags_after, self.state_after = self.tags(), self.collected_state()
        return restore

    def assert_recovers(self, claimed_success):
        tags = self.tags()
        self.assertIn(tags, [self.tags_after] + [self.tags_before] * (not claimed_success))
        # Many faults leave the same files behind, and then one recovery speaks for all.
        state = frozenset((re.sub(r"^tmp/\w+", "tmp/writer", path), digest)
                          for path, digest in self.timeless_state().items())
        if (state, claimed_success) in self.recovered:
            return
        self.recovered.add((state, claimed_success))
        self.layerfs("verify")
        if not claimed_success and not (self.arguments[0] == "rm" and tags == self.tags_after):
            self.layerfs(*self.arguments)
        self.assertEqual(self.collected_state(), self.state_after)
        if self.arguments[0] == "pull":
            self.assertEqual(self.exported("child"), stores.OTHER)


class AtEveryCall(Recovery, stores.WriterCase):
    def disturbed(self, number, verdict):
        def decide(calls):
            return verdict if calls[-1].kind in CHANGES and len(changes(calls)) == number else PASS

        outcome = intercepted(self, self.arguments, decide)
        return outcome, changes(outcome.calls)[number - 1]

    def assert_killed_safely(self, number):
        outcome, _ = self.disturbed(number, KILL)
        self.assertEqual(outcome.status, KILLED)
        self.assert_recovers(claimed_success=bool(outcome.stdout))

    def assert_failed_safely(self, number):
        code = errno.ENOSPC if number % 2 else errno.EIO
        outcome, call = self.disturbed(number, code)
        # Only tidying up and caching may fail unnoticed.
        is_cache = "/partial/" in call.path or (call.target or "").endswith(".last")
        if outcome.status != 0 or not (call.kind == "unlink" or is_cache):
            self.assertEqual(outcome.status, 1, f"{call}\n{outcome.stderr}")
            self.assertIn(os.strerror(code), outcome.stderr)
            self.assertNotIn(harness.ID_PREFIX, outcome.stdout)
            if call.path != "stdout" and call[:2] != ("sync", f"{self.store}/tags"):
                self.assertEqual(self.tags(), self.tags_before, call)
        self.assert_recovers(claimed_success=outcome.status == 0)

    def exercise(self, *arguments):
        restore = self.rehearse(arguments)
        calls = changes(self.clean.calls)
        self.assertIn("sync", [call.kind for call in calls])
        checks = [self.assert_failed_safely]
        # Sanitizers are slow, and have nothing to say about a process that is killed.
        with self.subTest("kills"):
            harness.need_plain_build()
            checks.append(self.assert_killed_safely)
        for number, call in enumerate(calls, 1):
            for check in checks:
                with self.subTest(check.__name__, number=number, call=call):
                    restore()
                    check(number)


class FullDisk(Recovery, stores.WriterCase):
    """A real file system, with a little more room each time until the command fits."""

    def resize(self, pages):
        self.command("mount", "-o", f"remount,nr_blocks={pages}", self.store)

    def exercise(self, *arguments):
        harness.need_root()
        restore = self.rehearse(arguments)
        if self.command("mount", "-t", "tmpfs", "full", self.store, status=None).returncode:
            raise unittest.SkipTest("cannot mount a tmpfs")
        self.addCleanup(self.command, "umount", self.store)

        for room in [0, 1, 2, 3] + [2 ** power for power in range(2, 12)]:
            restore()
            usage, before = os.statvfs(self.store), self.state()
            self.resize(max(1, usage.f_blocks - usage.f_bfree + room))
            done = self.layerfs(*arguments, status=None)
            self.resize(64 * harness.MIB // PAGE)
            if done.returncode == 0:
                break
            self.assertEqual(done.returncode, 1)
            self.assertIn(os.strerror(errno.ENOSPC), done.stderr)
            # A pull keeps the layers that have arrived, so that it can go on from there.
            if before and arguments[0] != "pull":
                self.assertEqual(self.state(), before)
            self.assert_recovers(claimed_success=False)
        self.assert_recovers(claimed_success=True)
        # What frees space must work without any.
        self.assertEqual(room == 0, arguments[0] in ("rm", "gc"))


if __name__ == "__main__":
    harness.main()
