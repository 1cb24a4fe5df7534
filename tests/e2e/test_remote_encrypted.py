"""Encrypted remotes: what they hold, what damage to them does, and what may never go in the clear."""

import base64
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import stat
import tempfile
import unittest
from pathlib import Path

import front
import harness
from harness import KIB, MIB, PAGE
from lazy_case import WatchedMount
from qemu_guest import QEMU, Guest, Image
from reference_cipher import CHUNK, DATA, Secret
from registry_client import Repository
from remote_case import BASE, CHILD, HEADER, RemoteCase, working_set
from servers import S3_BUCKET, S3_ENVIRONMENT
from test_remote_s3 import StandIn

TOKEN = b"sk-live-4f9c2e71-known-secret"
GUEST = harness.patched(BASE, {9 * PAGE: TOKEN * 300})
KEY = ("--secret", "secret")
RAW = ("--compress", "none")


@functools.cache
def saved_guest():
    """Its image, and a folder with its `ram` and `state`."""
    image, folder = Image("small"), Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
    with Guest.boot(image, folder / "ram") as guest:
        guest.save_state(folder / "state")
    return image, folder


class Encrypted(RemoteCase):
    def setUp(self):
        super().setUp()
        self.layerfs("keygen", "secret")
        self.secret = Secret(self.dir / "secret")

    def at_origin(self, *arguments, **options):
        return self.layerfs("--store", self.origin, *arguments, **options)

    def sealed_layer(self, remote="remote", store=None):
        return self.dir / remote / "layers" / self.secret.alias(self.layer_file(store).name)


class EveryRemote:
    """For an Encrypted case whose open_remote() sets self.remote, and self.relay if it can."""

    relay = None

    def setUp(self):
        super().setUp()
        self.open_remote()

    def seen_by_owner(self):
        """All that lies on the remote, with its names, and all that was asked of it."""
        seen = [bytes(path) + (path.read_bytes() if path.is_file() else b"")
                for path in self.stored.rglob("*")]
        for request in self.relay.requests if self.relay else []:
            seen.append(f"{request.path} {request.headers}".encode() + request.body)
        return b"\n".join(seen)

    def assert_hidden(self, *values):
        seen = self.seen_by_owner()
        self.assertGreater(len(seen), MIB)
        for value in values:
            for form in value, value.hex().encode(), base64.b64encode(value)[:-4]:
                self.assertFalse(form in seen, f"the remote has seen {value}")

    def test_it_sees_no_secret_hash_or_id_and_every_record_comes_back(self):
        base = self.make(BASE, "base", *RAW)
        pushed = self.make(GUEST, "vm", "--parent", "base", "--image", "--label", "tenant=acme-corporation", *RAW)
        private, public = self.make_key("signer")
        self.at_origin("sign", "vm", "--key", private)
        top = min((self.origin / "layers").iterdir(), key=lambda path: path.stat().st_size)
        (self.origin / "working-sets" / top.name).write_bytes(working_set([9, 10, 11]))
        self.push("vm", f"{self.remote}:v1", *KEY)

        self.assertEqual(self.assert_pulls(f"{self.remote}:v1", GUEST, *KEY), pushed)
        self.assert_pulls(f"{self.remote}@{pushed}", GUEST, "--lazy", "--trust", public, *KEY)
        for area in "signatures", "images", "working-sets":
            records = [path for path in (self.origin / area).iterdir() if "." not in path.name]
            self.assertEqual(len(records), 1, area)
            self.assertEqual((self.store / area / records[0].name).read_bytes(), records[0].read_bytes())
        shown = self.json("show", "pulled")
        self.assertEqual((shown["labels"], shown["parent"]), ({"tenant": "acme-corporation"}, harness.ID_PREFIX + base))
        signer, signature = (self.origin / "signatures" / pushed).read_text().split()[1:]
        ids = [base, pushed, *(path.name for path in (self.origin / "layers").iterdir())]
        self.assert_hidden(TOKEN, b"acme-corporation", BASE[:32], b"layerfs-snapshot", b"lfslayer", b"lfswset", b"lfsimage",
                           hashlib.sha256(GUEST[9 * PAGE:10 * PAGE]).digest(), self.secret.bytes,
                           *(bytes.fromhex(text[:24]) for text in [*ids, signer, signature]))

    def test_a_lazy_pull_resumes_a_guest(self):
        harness.need_program(QEMU)
        image, saved = saved_guest()
        pushed = self.snapshot("import", saved / "ram", "vm", "--add", f"state={saved}/state",
                               "--store", self.origin, *RAW)
        self.push("vm", f"{self.remote}:v1", *KEY)
        self.assertIn(b"Linux version", (saved / "ram").read_bytes())
        self.assert_hidden(b"Linux version", bytes.fromhex(pushed))
        self.layerfs("pull", "--lazy", f"{self.remote}:v1", "vm", *KEY)
        files = self.mount() / "tags/vm"
        with Guest.restore(image, files / "memory", files / "state") as clone:
            clone.request(1)
            clone.check()

    def test_a_child_sends_only_its_delta_from_any_host(self):
        self.make()
        self.push("base", f"{self.remote}:v1", *KEY)
        self.make(CHILD, "child", "--parent", "base")
        self.push("child", f"{self.remote}:v2", *KEY, message="sent 1 of 2")
        self.push("child", f"{self.remote}:v2", *KEY, message="sent 0 of 2")
        for number, how in enumerate([(), ("--lazy",)]):
            self.assert_pulls(f"{self.remote}:v2", CHILD, *how, *KEY)
            data = harness.patched(CHILD, {MIB: harness.noise(PAGE, 9 + number)})
            self.import_bytes(data, "next", "--parent", "pulled")
            sent = self.json("push", "next", f"{self.remote}:next{number}", *KEY)
            self.assertEqual((sent["layers_moved"], sent["layers"]), (1, 3))
            self.assertLess(sent["bytes"], 16 * KIB)
            self.assert_pulls(f"{self.remote}:next{number}", data, *KEY)

    def test_tenants_share_a_public_base_and_nothing_else(self):
        self.make()
        base = self.layer_file().name
        (self.origin / "working-sets" / base).write_bytes(working_set([1, 2]))
        self.push("base", f"{self.remote}:base")
        self.layerfs("keygen", "other")
        pushed = self.make(GUEST, "vm", "--parent", "base", *RAW)
        for key in "secret", "other":
            self.push("vm", f"{self.remote}:{key}", "--secret", key, "--public", "base",
                      message="sent 1 of 2")
            self.assert_pulls(f"{self.remote}:{key}", GUEST, "--lazy", "--secret", key)
        self.assert_pulls(f"{self.remote}:secret", GUEST, *KEY)
        self.assert_pulls(f"{self.remote}:base")
        self.assert_hidden(TOKEN, bytes.fromhex(pushed))
        self.push("vm", f"{self.remote}:secret", *KEY, message="sent 1 of 2")
        self.assert_pulls(f"{self.remote}:secret", GUEST, "--lazy", *KEY)

    def test_a_wrong_or_missing_key_is_its_own_error(self):
        pushed = self.make()
        self.push("base", f"{self.remote}:plain")
        self.push("base", f"{self.remote}:v1", *KEY)
        self.layerfs("keygen", "other")
        for name, key, message in [
                ("v1", (), "is encrypted; give its key"),
                (f"v1@{pushed}", (), "is encrypted; give its key"),
                ("v1", ("--secret", "other"), "wrong key"),
                ("v1", ("--secret", "absent"), "absent: cannot read the secret"),
                ("plain", KEY, "is not encrypted")]:
            with self.subTest(message):
                failure = self.json("pull", f"{self.remote}:{name}", "vm", *key, status=1, message=message)
                self.assertEqual(failure["error"]["code"], "wrong_key")
        self.assert_nothing_pulled()

    def test_signatures_from_two_hosts_are_merged(self):
        self.make()
        keys = [self.make_key(name) for name in ("first", "second")]
        self.import_bytes(BASE, "base")
        self.at_origin("sign", "base", "--key", keys[0][0])
        self.layerfs("sign", "base", "--key", keys[1][0])
        self.push("base", f"{self.remote}:v1", *KEY)
        self.layerfs("push", "base", f"{self.remote}:v1", *KEY)
        pulled = self.assert_pulls(f"{self.remote}:v1", BASE, *KEY)
        self.assertEqual(len((self.store / "signatures" / pulled).read_text().splitlines()), 2)


class Directory(EveryRemote, Encrypted):
    def open_remote(self):
        self.remote = self.stored = self.dir / "remote"

    def test_a_forgotten_key_is_neither_damage_nor_nothing_to_remove(self):
        self.make(BASE[:PAGE], "vm", "--label", "tenant=a")
        self.push("vm", self.remote, *KEY)
        for words in (["--store", self.remote, "verify"], ["--store", self.remote, "show", "vm"],
                      ["rm", self.remote, "--label", "tenant=a"]):
            self.assertEqual(self.json(*words, status=1)["error"]["code"], "wrong_key")
        self.assertEqual(self.layerfs("--store", self.remote, "ls").stderr, "")
        self.layerfs("keygen", "other")
        self.layerfs("rm", self.remote, "--label", "tenant=a", "--secret", "other", message="passed over 1")

    def test_its_gc_needs_no_key(self):
        self.make()
        child = self.make(CHILD, "child", "--parent", "base")
        for tag in "base", "child":
            self.push(tag, self.remote, *KEY)
        self.layerfs("--store", self.remote, "rm", "child", f"terrapin-sha256-{self.secret.alias(child)}")
        self.layerfs("--store", self.remote, "gc")
        self.assertEqual(list((self.remote / "layers").iterdir()), [self.sealed_layer()])
        self.assert_pulls(f"{self.remote}:base", BASE, *KEY)


class Bucket(EveryRemote, Encrypted):
    test_a_lazy_pull_resumes_a_guest = None  # tests/seaweedfs has it

    def open_remote(self):
        self.stored = self.dir / "bucket"
        self.relay = self.start(StandIn(self.stored))
        self.env.update(S3_ENVIRONMENT, AWS_ENDPOINT_URL=self.relay.url)
        self.remote = f"s3://{S3_BUCKET}/vms"

    def test_an_upload_in_parts_goes_on_under_its_salt(self):
        data = harness.noise(17 * MIB, 3)
        self.make(data)
        self.relay.fault = lambda request, answer: (
            front.Reply(403) if request.method == "POST" and "uploadId" in request.path else answer())
        self.push("base", self.remote, *KEY, status=1)
        self.relay.fault = front.behave
        self.relay.take_requests()
        self.push("base", self.remote, *KEY)
        self.assertLess(sum(len(request.body) for request in self.relay.requests), MIB)
        self.assert_pulls(f"{self.remote}:base", data, *KEY)


class Registry(EveryRemote, Encrypted):
    def open_remote(self):
        self.server = self.registry()
        self.relay, self.stored = self.front(self.server.port), self.server.folder
        self.remote = f"oci://{self.relay.host}/vms"

    def test_rm_tells_no_id_that_is_not_there(self):
        self.make(BASE, "vm", *RAW)
        self.push("vm", self.remote, *KEY)
        absent = self.make(TOKEN, "other")
        self.layerfs("rm", f"{self.remote}@{absent}", *KEY, status=1, message="there is no snapshot")
        self.assert_hidden(bytes.fromhex(absent))

    def test_a_lazy_read_takes_no_more_requests_than_in_the_clear(self):
        self.make()
        counts = {}
        for tag, key in ("plain", ()), ("sealed", KEY):
            self.push("base", f"{self.remote}:{tag}", *key)
            self.relay.take_requests()
            self.layerfs("--store", tag, "pull", "--lazy", f"{self.remote}:{tag}", "vm", *key)
            self.layerfs("--store", tag, "export", "vm/memory", "/dev/null")
            counts[tag] = len(self.relay.requests), self.relay.take_bytes_sent()
        self.assertLessEqual(counts["sealed"][0], counts["plain"][0], counts)
        self.assertLessEqual(counts["sealed"][1], 1.05 * counts["plain"][1], counts)

    def test_a_layer_in_parts_also_from_a_copy_by_skopeo(self):
        self.make()
        self.push("base", f"{self.remote}:v1", *KEY, env={"LAYERFS_PART_SIZE": "700K"})
        self.assertEqual(len([blob for blob in Repository(self.server.host, "vms").blobs("v1")
                              if "layer-part." in blob["mediaType"]]), 5)
        self.push("base", f"{self.remote}:v2", *KEY, message="sent 0 of 1")
        self.assert_pulls(f"{self.remote}:v2", BASE, "--lazy", *KEY)
        self.command(harness.need_program("skopeo"), "copy", "--src-tls-verify=false",
                     f"docker://{self.server.host}/vms:v1", "oci:layout:v1")
        self.assert_pulls("oci:layout:v1", BASE, *KEY)

    def test_a_lazy_host_follows_a_layer_that_is_stored_anew(self):
        pushed = self.make()
        self.push("base", f"{self.remote}:v1", *KEY)
        self.layerfs("pull", "--lazy", f"{self.remote}:v1", "vm", *KEY)
        old = max(Repository(self.server.host, "vms").blobs("v1"), key=lambda blob: blob["size"])
        self.at_origin("compress", "base", "none")
        self.push("base", f"{self.remote}:v1", "--force", *KEY)
        self.server.blob_path(old["digest"].split(":")[1]).unlink()
        self.assert_same_bytes(self.exported("vm"), BASE)
        self.assert_hidden(bytes.fromhex(pushed), bytes.fromhex(self.layer_file().name))

    def test_a_blob_in_the_clear_is_not_mounted_into_an_encrypted_repository(self):
        self.make()
        self.push("base", f"oci://{self.relay.host}/open:v1")
        self.layerfs("pull", "--lazy", f"oci://{self.relay.host}/open:v1", "vm")
        self.layerfs("push", "vm", f"{self.remote}:v1", *KEY, message="sent 1 of 1")
        self.push("base", f"oci://{self.relay.host}/third:v1", *KEY, message="sent 1 of 1")
        self.assertEqual([request.path for request in self.relay.requests if "mount=" in request.path], [])


def flipped(offset):
    return lambda data: harness.patched(data, {offset: bytes([data[offset] ^ 1])})


def swapped(data):
    return harness.patched(data, {5 * CHUNK: data[6 * CHUNK:7 * CHUNK], 6 * CHUNK: data[5 * CHUNK:6 * CHUNK]})


class Ciphertext(Encrypted):
    def test_two_encodings_share_no_key_and_nonce_and_are_as_the_format_says(self):
        self.make(harness.prose(MIB))
        used = []
        for remote in "first", "again", "raw":
            if remote == "raw":
                self.at_origin("compress", "base", "none")
            self.push("base", f"./{remote}", *KEY)
            plain, file = self.layer_file().read_bytes(), self.sealed_layer(remote)
            path, last = f"layers/{file.name}", (len(plain) - 1) // DATA
            for number in 0, last:
                self.assertEqual(self.secret.open_chunk(path, file.read_bytes(), number),
                                 (len(plain), plain[number * DATA:][:DATA].ljust(DATA, b"\0")))
            used += self.secret.keys_and_nonces(path, file.read_bytes())
        self.assertGreater(len(used), 256)
        self.assertEqual(len(set(used)), len(used))

    def test_flipped_cut_swapped_and_replayed_ciphertext_gives_no_snapshot(self):
        pushed = self.make(BASE, "base", *RAW)
        other = self.make(harness.noise(len(BASE), 8), "other", *RAW)
        for tag in "base", "other":
            self.push(tag, "./remote", *KEY)
        name = re.search("layer (.*)", (self.origin / "snapshots" / pushed).read_text())[1]
        layer = self.dir / "remote/layers" / self.secret.alias(name)
        rival, = set(layer.parent.iterdir()) - {layer}
        envelope, other_envelope = (self.dir / "remote/snapshots" / self.secret.alias(each)
                                    for each in (pushed, other))
        pulls = []
        for number, (file, damage) in enumerate([
                (layer, flipped(3)), (layer, flipped(9 * CHUNK + 3)), (layer, flipped(9 * CHUNK + 17)),
                (layer, flipped(MIB)), (layer, swapped), (layer, lambda data: data[:-CHUNK]),
                (layer, lambda data: data[:-1]), (layer, lambda data: rival.read_bytes()),
                (layer, lambda data: data[:CHUNK] + rival.read_bytes()[CHUNK:]),
                (envelope, flipped(50)), (envelope, flipped(90)), (envelope, flipped(300)),
                (envelope, lambda data: data[:-CHUNK]), (envelope, lambda data: other_envelope.read_bytes())]):
            copy = shutil.copytree(self.dir / "remote", self.dir / f"damaged{number}", copy_function=os.link)
            self.file("changed", damage(file.read_bytes())).rename(copy / file.parent.name / file.name)
            pulls.append(self.spawn(harness.LAYERFS, "--store", f"store{number}", "pull", f"{copy}:base",
                                    "vm", "--timeout", "1", *KEY))
        for number, pull in enumerate(pulls):
            said = pull.communicate(timeout=harness.TIME_LIMIT)[1].decode()
            self.assertEqual(pull.returncode, 3, f"{number}: {said}")
            self.assertNotRegex(said, harness.SANITIZER_REPORT)
            self.assertEqual(list(self.dir.glob(f"store{number}/[tl]a*/*")), [])
        self.assert_pulls("./remote:base", BASE, *KEY)

    def test_web_servers_that_ignore_ranges_or_break_off_and_mirrors_all_serve(self):
        self.make()
        self.push("base", "./remote:v1", *KEY)
        web = self.front(self.dir / "remote")
        for web.fault in front.behave, front.ignore_ranges, front.for_the_first(12, front.break_off_after(30001)):
            self.assert_pulls(f"{web.url}:v1", BASE, "--lazy", *KEY)
        self.push("base", "./mirror:v1", *KEY)
        self.sealed_layer().unlink()
        self.assert_pulls(f"{web.url}:v1", BASE, "--lazy", "--mirror", "./mirror", *KEY)


class Mounted(Encrypted, WatchedMount):
    def setUp(self):
        super().setUp()
        self.push("base", "./remote", *KEY)
        self.web = self.front(self.dir / "remote")
        self.store.mkdir(mode=0o755)
        self.layerfs("ls")
        self.command("chmod", "-R", "a+rX", self.store)
        self.layerfs("pull", "--lazy", self.web.url, "base", "--secret", "/dev/stdin",
                     input=(self.dir / "secret").read_bytes())
        (self.dir / "secret").unlink()

    def test_a_flipped_byte_is_an_outage_of_its_frame_alone(self):
        stored = (MIB + HEADER) // DATA * CHUNK + 500
        self.serve()
        harness.flip_byte(self.sealed_layer(), stored)
        reader = self.touch(MIB)
        self.assert_waits(reader, "wrong bytes")
        self.assert_reads(MIB + 64 * KIB)
        harness.flip_byte(self.sealed_layer(), stored)
        self.assert_gets(reader, MIB)

    def test_a_new_worker_finds_the_key_and_nobody_else_does(self):
        origin, = (path for path in (self.store / "partial").iterdir() if "." not in path.name)
        os.chmod(origin.parent, 0o755)
        self.layerfs("keygen", "other")
        self.push("base", "./remote:other", "--secret", "other")
        self.layerfs("pull", "--lazy", f"{self.web.url}:other", "other", "--secret", "other")
        self.assertEqual(stat.S_IMODE(origin.stat().st_mode), 0o600)
        keys = [source["key"] for source in json.loads(origin.read_text())["sources"]]
        self.assertEqual(len(set(keys)), 2)
        (self.dir / "remote/layers" / Secret(self.dir / "other").alias(origin.name)).unlink()

        self.serve()
        self.assert_reads(0)
        os.kill(int(self.status("worker_pid")), signal.SIGKILL)
        self.assert_reads(2 * MIB)
        self.assertLess(self.web.take_bytes_sent(), len(BASE) / 2)
        shown = [self.log, self.mnt / "status", *(path for path in self.store.glob("*/*") if path != origin)]
        for path in shown:
            for key in *keys, self.secret.bytes.hex():
                self.assertFalse(key.encode() in path.read_bytes() or bytes.fromhex(key) in path.read_bytes())
        self.assertNotIn(self.secret.bytes.hex(), origin.read_text())


class SecretFiles(Encrypted):
    def test_keygen_is_private_new_each_time_and_overwrites_nothing(self):
        self.layerfs("keygen", "other", umask=0)
        self.assertEqual(stat.S_IMODE((self.dir / "other").stat().st_mode), 0o600)
        self.assertNotEqual(Secret(self.dir / "other").bytes, self.secret.bytes)
        (self.dir / "link").symlink_to("nowhere")
        for name in "secret", "link":
            self.layerfs("keygen", name, status=1, message="never overwritten")
        self.assertEqual(Secret(self.dir / "secret").bytes, self.secret.bytes)

    def test_it_is_read_as_users_save_it_and_never_shown(self):
        self.make(BASE[:PAGE])
        self.push("base", "./remote", *KEY)
        digits = self.secret.bytes.hex()
        for text in (digits.encode(), f"{digits}\r\n".encode("utf-8-sig"), f"\n\n {digits.upper()}\t\n\n".encode(),
                     f"{digits}\r\n".encode("utf-16"), f"{digits}\xa0\r".encode()):
            self.layerfs("pull", "./remote", "base", "--secret", self.file("saved", text))
        for text in "", digits[:-1], digits + "0", digits[:-1] + "g", f"{digits}\n{digits}":
            done = self.push("base", "./new", "--secret", self.file("bad", text.encode()), status=1,
                             message="holds no secret")
            self.assertNotIn(digits[:16], done.stderr)
        done = self.push("base", "./new", "--secret", digits, status=1, message="not the secret itself")
        self.assertNotIn(digits[:16], done.stderr)
        self.push("base", "./new", "--secret", "", status=None, message="secret")
        self.push("base", "./new", "--public", "base", status=2, message="needs --secret")
        self.assertFalse((self.dir / "new").exists())


if __name__ == "__main__":
    harness.main()
