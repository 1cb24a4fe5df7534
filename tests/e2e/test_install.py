"""`cmake --install` to an odd prefix gives a program and a library that work from there."""

import os
import re
import shlex

import harness
from harness import BUILD, SOURCE

CACHE = dict(re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M))
SANITIZE = [f"-fsanitize={CACHE['LAYERFS_SANITIZE']}"] if CACHE["LAYERFS_SANITIZE"] else []
HELLO_ID = "terrapin-sha256:7bc0163f32e5f6082308ae0dff3dc7c9b0488e5aa652d9de01418df5ec800c8c\n"
CONSUMER = SOURCE / "tests" / "packaging" / "consumer"


class Install(harness.Case):
    def setUp(self):
        super().setUp()
        self.prefix = self.dir / "my prefix"
        self.libdir = self.prefix / CACHE["CMAKE_INSTALL_LIBDIR"]
        self.library = self.libdir / "liblayerfs.so"
        self.program = self.prefix / "bin" / "layerfs"
        self.command("cmake", "--install", BUILD, "--prefix", self.prefix.name)
        self.headers = sorted((self.prefix / "include" / "layerfs").iterdir())

    def test_the_program_works_and_finds_its_shim(self):
        self.assertEqual(self.command(self.program, "id", "-", input=b"hello world").stdout,
                         HELLO_ID.replace("\n", "  -\n"))
        maps = self.command(self.program, "run", "--", "cat", "/proc/self/maps").stdout
        self.assertIn(str(self.libdir / "layerfs"), maps)

    def test_mount_can_mount_through_the_helper(self):
        harness.need_device("/dev/fuse")
        self.import_bytes(b"memory", "base")
        mountpoint = self.dir / "mnt"
        mountpoint.mkdir()
        helper = [self.prefix / "sbin" / "mount.fuse.layerfs", self.store, mountpoint]
        self.command(*helper, "-f", "-o", "rw")
        self.assertFalse(harness.is_mounted(mountpoint))
        self.command(*helper, "-o", "unheard_of", status=32, message="unheard_of")
        self.command(*helper, "-n", "-v", "-o", "ro,noatime,nofail")
        self.assertEqual((mountpoint / "tags" / "base" / "memory").read_bytes(), b"memory")
        self.layerfs("umount", mountpoint)

    def test_a_program_builds_with_pkg_config(self):
        flags = self.command("pkg-config", "--cflags", "--libs", "layerfs",
                             env={"PKG_CONFIG_LIBDIR": str(self.libdir / "pkgconfig")}).stdout
        self.command(CACHE["CMAKE_C_COMPILER"], *SANITIZE, CONSUMER / "main.c", *shlex.split(flags))
        printed = self.command("./a.out", env={"LD_LIBRARY_PATH": str(self.libdir)}).stdout
        self.assertEqual(printed, HELLO_ID)

    def test_a_control_plane_builds_and_mounts_with_the_installed_program(self):
        harness.need_device("/dev/fuse")
        flags = self.command("pkg-config", "--cflags", "--libs", "layerfs-admin",
                             env={"PKG_CONFIG_LIBDIR": str(self.libdir / "pkgconfig")}).stdout
        self.command(CACHE["CMAKE_C_COMPILER"], *SANITIZE, SOURCE / "examples/pull_and_mount.c",
                     *shlex.split(flags))
        self.import_bytes(b"memory", "base")
        self.layerfs("push", "base", "./remote")
        (self.dir / "mnt").mkdir()
        path = self.command("./a.out", "./remote:base", "vm", "mnt",
                            env={"LD_LIBRARY_PATH": str(self.libdir), "LAYERFS_STORE": "far"}).stdout
        self.assertEqual((self.dir / path.strip()).read_bytes(), b"memory")
        daemon = self.json("status", "mnt")["mounts"][0]["counters"]["supervisor_pid"]
        self.assertTrue(self.program.samefile(f"/proc/{daemon}/exe"))
        self.layerfs("umount", "mnt")

    def test_a_program_builds_with_cmake(self):
        self.command("cmake", "-S", CONSUMER, "-B", "out", "-G", CACHE["CMAKE_GENERATOR"],
                     f"-DCMAKE_PREFIX_PATH={self.prefix}",
                     env={"CC": CACHE["CMAKE_C_COMPILER"], "CFLAGS": " ".join(SANITIZE)})
        self.command("cmake", "--build", "out")
        self.assertEqual(self.command("out/consumer").stdout, HELLO_ID)

    def test_each_header_compiles_alone_as_strict_c(self):
        self.assertGreater(len(self.headers), 2)
        for header in self.headers:
            self.command(CACHE["CMAKE_C_COMPILER"], "-std=c11", "-Wall", "-Wextra", "-Werror",
                         "-fsyntax-only", "-I", self.prefix / "include", "-x", "c", "-",
                         input=f"#include <layerfs/{header.name}>\n".encode())

    def test_the_headers_the_version_script_and_the_library_list_the_same_calls(self):
        declared = set()
        for header in self.headers:
            text = self.command(CACHE["CMAKE_C_COMPILER"], "-E", "-P", "-I",
                                self.prefix / "include", header).stdout
            declared.update(re.findall(r'visibility\("default"\)\)\)[^(;]*?(\w+)\(', text))
        exported, listed = set(), set()
        for name in ("layerfs", "layerfs-admin"):
            symbols = self.command("nm", "-D", "--defined-only", self.libdir / f"lib{name}.so").stdout
            exported.update(re.findall(r" [^A] (?!__wrap_\w+@@LAYERFS_PRIVATE)(\w+)", symbols))
            listed.update(re.findall(r"^\t(\w+);", (SOURCE / f"dist/{name}.map").read_text(), re.M))

        self.assertIn("layerfs_id_parse", declared)
        self.assertEqual(listed, declared)
        self.assertEqual(exported, declared)

    def test_the_library_has_its_soname_and_needs_no_fuse_curl_or_jansson(self):
        dynamic = self.command("readelf", "-d", self.library, env={"LC_ALL": "C"}).stdout
        self.assertIn("soname: [liblayerfs.so.0]", dynamic)
        self.assertRegex(dynamic, r"NEEDED.*libcrypto")
        self.assertNotRegex(dynamic, r"NEEDED.*(fuse|curl|jansson)")

    def test_destdir_stages_files_that_name_the_final_prefix(self):
        self.command("cmake", "--install", BUILD, "--prefix", "/opt/layerfs",
                     env={"DESTDIR": str(self.dir / "stage")})
        staged = self.dir / "stage" / "opt" / "layerfs"
        for name in (f"{CACHE['CMAKE_INSTALL_LIBDIR']}/pkgconfig/layerfs.pc",
                     "lib/systemd/system/layerfs.service", "sbin/mount.fuse.layerfs"):
            text = (staged / name).read_text()
            self.assertIn("/opt/layerfs", text)
            self.assertNotIn(str(self.dir), text)
        self.assertTrue(os.access(staged / "sbin" / "mount.fuse.layerfs", os.X_OK))


if __name__ == "__main__":
    harness.main()
