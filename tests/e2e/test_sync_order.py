"""Power can fail between any two calls, and then only what was synced is sure to be there."""

import os
import re

import harness
import stores
from interception import intercepted

# What is in one of these refers to what is in those before it.
AREAS = ["layers", "partial", "signatures", "snapshots", "tags"]
ANY_LAYER = "*"


class SyncOrder(stores.WriterCase):
    def area(self, path):
        name = os.path.relpath(path, self.store).split("/")[0]
        return name if name in AREAS else None

    def is_scratch(self, path):
        """A writer's own files, fetched chunks, which are fetched again if they are torn, and the
        link to a VM's last capture, since no VM outlives the power."""
        return re.fullmatch(r"tmp/.*|format\.new|partial/\w+\.\d|captures/\w+\.last",
                            os.path.relpath(path, self.store))

    def assert_synced(self, areas, call):
        for area in areas:
            self.assertNotIn(f"{self.store}/{area}", self.unsynced, f"not synced before {call}")

    def note_new_name(self, path):
        if not self.is_scratch(path):
            self.unsynced.add(os.path.dirname(path))

    def follow(self, call):
        if call.path == "stdout":
            self.assertEqual({path for path in self.unsynced if not self.is_scratch(path)}, set())
        elif call.kind in ("create", "write"):
            self.assertTrue(self.is_scratch(call.path), f"{call} changes an object in place")
            self.unsynced.add(call.path)
        elif call.kind == "sync":
            self.unsynced.discard(call.path)
            if call.path == f"{self.store}/layers":
                self.unsynced_layers.clear()
        elif call.kind == "mkdir":
            self.note_new_name(call.path)
        elif call.kind in ("rename", "link") and self.is_scratch(call.target):
            if call.path in self.unsynced:
                self.unsynced.add(call.target)
        elif call.kind in ("rename", "link"):
            self.assertNotIn(call.path, self.unsynced, f"not synced before {call}")
            if area := self.area(call.target):
                self.assert_synced(AREAS[:AREAS.index(area)], call)
            if area == "layers":
                self.unsynced_layers.add(os.path.basename(call.target))
            self.note_new_name(call.target)
        elif call.kind == "unlink" and self.area(call.path) == "partial":
            # Layers arrive in parallel, and a partial copy waits only for its own.
            layer = os.path.basename(call.path).partition(".")[0]
            self.assertFalse({layer, ANY_LAYER} & self.unsynced_layers, f"not synced before {call}")
        elif call.kind == "unlink" and (area := self.area(call.path)):
            self.assert_synced(AREAS[AREAS.index(area) + 1:], call)
            # A layer that comes back is only garbage.
            if area != "layers":
                self.note_new_name(call.path)

    def test_pull_of_layers_that_are_here(self):
        self.layerfs("pull", remote := self.pushed(), "other")
        self.exercise("pull", remote, "child")

    def exercise(self, *arguments):
        # An earlier writer may have been killed just before its sync.
        relied_on = {"gc": "tags", "tag": "snapshots", "pull": "layers"}.get(arguments[0])
        self.unsynced = {f"{self.store}/{relied_on}"} if relied_on else set()
        self.unsynced_layers = {ANY_LAYER} if relied_on == "layers" else set()
        outcome = intercepted(self, arguments)
        self.assertEqual(outcome.status, 0, outcome.stderr)
        self.assertTrue(any(call.kind in ("rename", "unlink") and self.area(call.target or call.path)
                            for call in outcome.calls))
        for call in outcome.calls:
            self.follow(call)
        self.assertEqual({path for path in self.unsynced if not self.is_scratch(path)}, set())


if __name__ == "__main__":
    harness.main()
