"""layerfs run as a command. unit/test_shim.c has what the shim does to a mapping."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import harness
from harness import BUILD, LAYERFS, PAGE
from qemu_guest import QEMU

SHIM = next(BUILD.glob("lib*/**/layerfs/liblayerfs-preload.so"))

# Maps a file, and prints its digest and the files that the process has mapped.
MAPPER = """
import hashlib, json, mmap, sys
with open(sys.argv[1], "rb") as file:
    ram = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
mappings = [line.split()[-1] for line in open("/proc/self/maps")]
print(json.dumps([hashlib.sha256(ram).hexdigest(), mappings]))
"""


class Run(harness.Case):
    def map_under_run(self, path, program=LAYERFS):
        """The digest of a mapping of path, and how many mappings are of layers' files."""
        done = self.command(program, "run", "--", sys.executable, "-c", MAPPER, path)
        self.assertEqual(done.stderr, "")
        digest, mappings = json.loads(done.stdout)
        return digest, sum(name.endswith(("/flat", "/pages")) for name in mappings)

    def test_becomes_the_command_with_its_arguments_and_status(self):
        process = self.spawn(LAYERFS, "run", "--", "sh", "-c", 'echo $$ "$@"; exit 7', "sh",
                             "--store", "-h", "a b")
        self.assertEqual(process.communicate(), (b"%d --store -h a b\n" % process.pid, b""))
        self.assertEqual(process.returncode, 7)
        self.assertFalse(self.store.exists())

    def test_missing_command_is_an_error(self):
        self.layerfs("run", status=2)
        self.layerfs("run", "--", "no-such-program", status=1, message="cannot run no-such-program")

    def test_keeps_what_the_user_preloads(self):
        env = {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "verify_asan_link_order=0"}
        printed = self.layerfs("run", "printenv", "LD_PRELOAD", env=env).stdout
        self.assertEqual(printed, f"libm.so.6:{SHIM}\n")

    def test_says_that_it_cannot_help_a_static_program_and_runs_it(self):
        static = harness.need_program("ldconfig")
        done = self.layerfs("run", "--", "ldconfig", "--version", env={"PATH": os.path.dirname(static)},
                            message="cannot help ldconfig .*statically linked")
        self.assertIn("ldconfig", done.stdout)

    def test_says_that_it_cannot_help_a_setuid_program_and_runs_it(self):
        program = shutil.copy(harness.need_program("echo"), self.dir)
        os.chmod(program, 0o4755)
        done = self.layerfs("run", "--", program, "ran", message="cannot help .*setuid")
        self.assertEqual(done.stdout, "ran\n")

    def test_shim_exports_what_it_wraps_and_needs_libc_alone(self):
        symbols = self.command("nm", "-D", "--defined-only", "--format=just-symbols", SHIM).stdout
        self.assertEqual(set(symbols.split()), {"madvise", "mmap", "mmap64", "mremap", "munmap"})
        headers = self.command("objdump", "-p", SHIM).stdout
        self.assertEqual(re.findall(r"NEEDED\s+(\S+)", headers), ["libc.so.6"])

    def test_shim_is_found_under_any_prefix(self):
        prefix = self.dir / "my tools"
        program, shim = (prefix / path.relative_to(BUILD) for path in (LAYERFS, SHIM))
        for source, copy in ((LAYERFS, program), (SHIM, shim)):
            copy.parent.mkdir(parents=True)
            shutil.copy(source, copy)
        (self.dir / "link").symlink_to(program)
        self.import_bytes(harness.noise(8 * PAGE), "base")
        path = self.mount() / "tags/base/memory"
        self.assertEqual(self.map_under_run(path, self.dir / "link")[1], 1)

        shim.unlink()
        done = self.command(program, "run", "echo", "ran", message="cannot use .*preload.so")
        self.assertEqual(done.stdout, "ran\n")

    def test_copy_of_the_mounts_tree_is_left_alone(self):
        snapshot = self.import_bytes(harness.noise(8 * PAGE), "base")
        shutil.copytree(self.mount(), self.dir / "copy", symlinks=True, copy_function=shutil.copyfile)
        self.command("chmod", "-R", "u+w", self.dir / "copy")
        edited = harness.noise(8 * PAGE, seed=1)
        path = self.file(f"copy/snapshots/{snapshot}/memory", edited)
        self.assertEqual(self.map_under_run(path), (hashlib.sha256(edited).hexdigest(), 0))

    def fragmented(self):
        """The bytes and the path of a delta of some hundred runs."""
        base = harness.noise(1024 * PAGE)
        data = harness.patched(base, {page * PAGE: b"child" for page in range(0, 1024, 4)})
        self.import_bytes(base, "base")
        self.import_bytes(data, "child", "--parent", "base")
        return data, self.mount() / "tags/child/memory"

    def test_shim_passes_the_seccomp_filters_of_cloud_hypervisor(self):
        harness.need_plain_build()
        data, path = self.fragmented()
        printed = self.layerfs("run", harness.tool("filtered_mapper"), path, self.file("other", data),
                               binary=True).stdout
        self.assert_same_bytes(printed[:len(data)], data)
        self.assertEqual(printed[len(data):].count(b"/pages\n"), 256)

    def test_shim_passes_the_sandbox_of_qemu(self):
        data, path = self.fragmented()
        qemu = self.spawn(
            LAYERFS, "run", "--", harness.need_program(QEMU), "-nodefaults", "-display", "none", "-S",
            "-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
            "-machine", "none,memory-backend=ram", "-m", "4M", "-monitor", "stdio", "-object",
            f"memory-backend-file,id=ram,size=4M,share=off,mem-path={path}", stdin=subprocess.PIPE)
        qemu.stdin.write(b"pmemsave 0 %d \"dump\"\n" % len(data))
        qemu.stdin.flush()
        harness.wait_for((self.dir / "dump").exists, "the dump")
        with open(f"/proc/{qemu.pid}/maps") as maps:
            self.assertEqual(maps.read().count("/pages\n"), 256)
        qemu.communicate(b"quit\n", harness.TIME_LIMIT)
        self.assertEqual(qemu.returncode, 0)
        self.assert_same_bytes((self.dir / "dump").read_bytes(), data)

    def test_images_and_layers_stay_flat(self):
        self.import_bytes(harness.noise(8 * PAGE), "base")
        data = harness.patched(harness.noise(8 * PAGE), {PAGE: b"child"})
        self.import_bytes(data, "child", "--parent", "base", "--image")
        mount = self.mount()
        [image] = (mount / "images").iterdir()
        self.assertEqual(self.map_under_run(image), (hashlib.sha256(data).hexdigest(), 0))
        self.assertEqual(self.map_under_run(mount / "tags/child/LAYERS/memory/0001/pages"),
                         (hashlib.sha256(data[PAGE:2 * PAGE]).hexdigest(), 1))

    def test_snapshot_of_200000_scattered_runs_starts_and_reads_right(self):
        # Past the base's end, pages of data and of zeros in turn are a run each.
        runs, pair = 200_000, b"\1" * PAGE + bytes(PAGE)
        self.import_bytes(b"\1" * PAGE, "base")
        importer = self.spawn(LAYERFS, "import", "-", "scattered", "--parent", "base", "--raw",
                              stdin=subprocess.PIPE)
        expected = hashlib.sha256()
        for number in range(runs // 2000):
            piece = (bytes([number + 1]) + pair[1:]) * 1000
            importer.stdin.write(piece)
            expected.update(piece)
        importer.communicate()
        self.assertEqual(importer.returncode, 0)

        mount = self.mount()
        self.assertEqual((mount / "tags/scattered/MAPS/memory").read_bytes().count(b"\n"), runs)
        digest, composed = self.map_under_run(mount / "tags/scattered/memory")
        self.assertEqual(digest, expected.hexdigest())
        self.assertTrue(5000 < composed < 32768, composed)


if __name__ == "__main__":
    harness.main()
