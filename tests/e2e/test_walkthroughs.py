"""The demo, and the shell examples of the README and the QEMU page, run as they are written."""

import contextlib
import os
import re
import signal

import harness
from harness import BUILD, LAYERFS, SOURCE
from qemu_guest import PATIENCE, QEMU


class Walkthroughs(harness.Case):
    def setUp(self):
        harness.need_device("/dev/fuse")
        super().setUp()
        self.scratch = self.dir / "tmp"
        self.scratch.mkdir()
        self.env.update(TMPDIR=str(self.scratch), PATH=f"{LAYERFS.parent}:{os.environ['PATH']}")
        self.addCleanup(self.end_daemons)

    def end_daemons(self):
        """QEMU removes its pid file when it ends."""
        for path in self.scratch.glob("*/*.pid"):
            with contextlib.suppress(OSError):
                os.kill(int(path.read_text()), signal.SIGKILL)

    def run_examples(self, page):
        blocks = re.findall(r"(?ms)^```sh\n(.*?)^```$", (SOURCE / page).read_text())
        self.assertTrue(blocks)
        done = self.command("sh", "-eux", self.file("page.sh", "".join(blocks).encode()),
                            timeout=PATIENCE)
        self.assertEqual([point for point in harness.fuse_mounts() if self.dir in point.parents], [])
        return done.stdout

    def test_the_demo_runs_and_cleans_up(self):
        harness.need_program(QEMU)
        shown = self.command(SOURCE / "examples/demo.sh", timeout=PATIENCE,
                             env={"LAYERFS": str(LAYERFS), "LAYERFS_BUILD": str(BUILD)}).stdout
        self.assertIn("Every checksum was right, and the damage was refused", shown)
        self.assertIn("fork-2: on the disk: booted fork-2\n", shown)
        clones, flat, composed = map(int, re.findall(r"costs the host (\d+) MiB", shown))
        self.assertLess(2 * max(clones, composed), flat)
        self.assertEqual(list(self.scratch.iterdir()), [])

    def test_the_readme(self):
        self.assertEqual(self.run_examples("README.md").count(harness.ID_PREFIX), 2)

    def test_the_qemu_page(self):
        harness.need_program(QEMU)
        (self.dir / "examples").symlink_to(SOURCE / "examples")
        (self.dir / "build").symlink_to(BUILD)
        self.assertRegex(self.run_examples("docs/qemu.md"), r"\nbooted forked\n")


if __name__ == "__main__":
    harness.main()
