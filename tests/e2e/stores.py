"""Stores to work on, and every command that writes to one."""

import os
import re
import shutil
import unittest.mock

import harness
import servers
from front import Front
from harness import MIB, PAGE
from qemu_guest import QEMU
from stand_in import StandIn

RAM = "/dev/shm"
BASE = harness.prose(16 * PAGE + 100, 1)
CHILD = harness.patched(BASE, {PAGE: harness.noise(2 * PAGE, 2), 8 * PAGE: bytes(PAGE)})
OTHER = harness.patched(BASE, {3 * PAGE: harness.noise(PAGE, 3)})


class MemoryCase(harness.Case):
    """Its scratch folder is in RAM where it can be, since thousands of syncs take their time."""

    def setUp(self):
        has_room = os.access(RAM, os.W_OK) and shutil.disk_usage(RAM).free > harness.GIB
        with unittest.mock.patch("tempfile.tempdir", RAM if has_room else None):
            super().setUp()

    def tags(self):
        return {path.name: path.read_text() for path in self.store.glob("tags/*")}


class StoreCase(MemoryCase):
    """The store holds the tags 'base' and 'child'."""

    def setUp(self):
        super().setUp()
        self.env["LAYERFS_THREADS"] = "4"
        self.base = self.import_bytes(BASE, "base")
        self.child = self.import_bytes(CHILD, "child", "--parent", "base")

    def save_store(self):
        """Returns a function that puts the store back as it is now."""
        saved = self.dir / "saved"
        existed = self.store.exists() and shutil.copytree(self.store, saved)

        def restore():
            shutil.rmtree(self.store, ignore_errors=True)
            if existed:
                shutil.copytree(saved, self.store, dirs_exist_ok=True)

        return restore

    def state(self):
        """Without what was fetched in part, which is kept on purpose and checked like a remote."""
        return {path: digest for path, digest in self.timeless_state().items()
                if not path.startswith("partial/")}

    def timeless_state(self):
        """Provenance counts without its times, and a tag's record only if it has labels."""
        state = harness.tree_state(self.store)
        for path in self.store.rglob("*"):
            name = str(path.relative_to(self.store))
            if path.is_file() and (text := path.read_bytes()).startswith(b"layerfs-provenance"):
                state[name] = re.sub(rb"(?m)^(created|tagged|check) .*", b"", text)
                if ".tag-" in name and b"\nlabel " not in text:
                    del state[name]
        return state

    def collected_state(self):
        self.layerfs("gc")
        return self.state()


class WriterCase(StoreCase):
    """Each test hands one command to self.exercise(), which a subclass gives."""

    def test_first_import(self):
        shutil.rmtree(self.store)
        self.exercise("import", self.file("source", BASE), "base")

    def test_import_that_moves_a_tag(self):
        # Long enough for several threads to write.
        memory = self.sparse_file("source", 8 * MIB, {0: OTHER, MIB: harness.prose(MIB + PAGE)})
        self.exercise("import", memory, "child", "--parent", "base",
                      "--add", f"state={self.file('state', b'registers')}")

    def test_tag(self):
        self.exercise("tag", "base", "child")

    def test_rm(self):
        self.exercise("rm", "child")

    def test_gc(self):
        self.import_bytes(OTHER, "other", "--parent", "child")
        self.layerfs("rm", "other", "child")
        self.exercise("gc")

    def test_flatten(self):
        self.exercise("flatten", "child", "child")

    def test_import_with_an_image_record(self):
        self.exercise("import", self.file("source", OTHER), "child", "--parent", "base", "--image")

    def served_memory(self):
        """The mount is of a copy, so that the store under test can be put back again and again."""
        shutil.copytree(self.store, self.dir / "served")
        return self.mount("--store", self.dir / "served") / "tags/child/memory"

    def test_capture(self):
        memory, vmm = self.served_memory(), StandIn(self)
        vmm.write(vmm.map_file(memory) + 3 * PAGE, b"changed")
        self.exercise("capture", "--pid", vmm.pid, "child", "--store", self.store)

    def test_capture_of_qemu(self):
        # Its machine never starts, so that each capture gives the same snapshot.
        self.import_bytes(CHILD.ljust(2 * MIB, b"\0"), "child", "--parent", "base")
        self.spawn(harness.need_program(QEMU), "-nodefaults", "-no-user-config", "-S",
                   "-display", "none", "-accel", "tcg,tb-size=1", "-qmp", "unix:qmp,server,nowait",
                   "-machine", "microvm,memory-backend=ram,rtc=off", "-object",
                   f"memory-backend-file,id=ram,size=2M,share=off,mem-path={self.served_memory()}",
                   "-bios", self.file("firmware", bytes(16 * PAGE)),
                   "-device", f"loader,addr={3 * PAGE},data=1234,data-len=8")
        harness.wait_for((self.dir / "qmp").exists, "QEMU")
        self.exercise("capture", "--qmp", "qmp", "child", "--store", self.store)

    def test_sign(self):
        self.command(harness.need_program("openssl"), "genpkey", "-algorithm", "ed25519",
                     "-out", "key.pem")
        self.exercise("sign", "child", "--key", "key.pem")

    def pushed(self):
        """A remote directory with a snapshot of which the store has only the base."""
        self.import_bytes(OTHER, "other", "--parent", "base")
        self.layerfs("push", "other", remote := f"{self.dir}/remote:other")
        self.layerfs("rm", "other")
        self.layerfs("gc")
        return remote

    def test_pull(self):
        self.exercise("pull", self.pushed(), "child")

    def test_lazy_pull(self):
        self.exercise("pull", "--lazy", self.pushed(), "child")

    def on_a_server(self):
        """pushed(), over HTTP."""
        self.pushed()
        self.env = {**servers.client_environment(self.dir), "LAYERFS_STORE": str(self.store),
                    "LAYERFS_THREADS": self.env["LAYERFS_THREADS"]}
        front = Front(self.dir / "remote")
        self.addCleanup(front.stop)
        return f"{front.url}/:other"

    def test_pull_over_the_network(self):
        self.exercise("pull", self.on_a_server(), "child")

    def test_lazy_pull_over_the_network(self):
        self.exercise("pull", "--lazy", self.on_a_server(), "child")

    def test_compress(self):
        self.exercise("compress", "child", "none")
