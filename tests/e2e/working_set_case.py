"""What the tests of learnt and of recorded working sets share."""

import os

import harness
from harness import PAGE, mount_status, wait_for
from remote_case import RemoteCase


def need_huge_pages():
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        harness.skip_optional("this kernel has no transparent huge pages")


class WorkingSetCase(harness.LooksAtTheCache, RemoteCase):
    """The snapshot "base" has self.data, and is not yet mounted at self.mnt."""

    data = b""

    def setUp(self):
        super().setUp()
        self.import_bytes(self.data, "base")
        self.mnt = self.dir / "mnt"

    def path(self, tag="base"):
        return self.mnt / "tags" / tag / "memory"

    def status(self, key):
        return mount_status(self.mnt)[key]

    def await_prefetch(self):
        wait_for(lambda: self.status("prefetches_running") == 0, "the prefetch")

    def touch(self, mapping, pages, data=None):
        """In their order, and checks their bytes."""
        for page in pages:
            span = slice(page * PAGE, (page + 1) * PAGE)
            self.assertEqual(mapping[span], (data or self.data)[span])

    def page_file(self, pages):
        """For the tool touch_pages."""
        return self.file("pages", "\n".join(map(str, pages)).encode())

    def bottom_layer(self, tag):
        return self.json("show", tag)["files"][0]["layers"][0]["id"].rpartition(":")[2]
