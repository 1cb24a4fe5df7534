"""Push and pull with a store's directory, plain and behind nginx; pins, trust and records."""

import os
import shutil

import front
import harness
import servers
from harness import PAGE
from remote_case import BASE, CHILD, RemoteCase, working_set


class Directories(RemoteCase):
    def setUp(self):
        super().setUp()
        self.base = self.make()
        self.shared = self.dir / "shared"

    def test_a_pushed_directory_is_a_store_and_pulling_changes_nothing_in_it(self):
        child = self.make(CHILD, "child", "--parent", "base")
        self.push("base", "shared:v1", message="sent 1 of 1 layer")
        self.assertEqual(self.json("--store", self.origin, "push", "child", "shared")["layers_moved"], 1)
        self.layerfs("--store", self.shared, "verify")
        before = harness.tree_state(self.shared)
        self.assertEqual(self.assert_pulls("shared:child", CHILD), child)
        self.assertEqual(self.assert_pulls(f"{self.shared}/@{self.base}"), self.base)
        self.assertEqual(self.snapshot("pull", "shared", "v1"), self.base)
        self.assertEqual(harness.tree_state(self.shared), before)

    def test_a_lazy_pull_from_a_relative_path_reads_from_anywhere(self):
        self.layerfs("pull", "--lazy", "origin:base", "base")
        self.assert_same_bytes(self.exported("base", cwd="/"), BASE)

    def test_files_without_layers_and_folders_travel(self):
        self.file("tree/empty", b"")
        self.file("tree/deep/zeros", bytes(3 * PAGE))
        tree = self.snapshot("import", "tree", "tree", "--store", self.origin)
        self.push("tree", "shared")
        for options in [], ["--lazy"]:
            self.assertEqual(self.snapshot("pull", "shared:tree", "tree", *options), tree)
        self.assertEqual(self.exported("tree", "deep/zeros"), bytes(3 * PAGE))

    def test_pulling_again_repairs_the_store_and_force_repairs_the_remote(self):
        self.push("base", "shared")
        self.layerfs("pull", "shared", "base")
        for store in self.store, self.shared:
            harness.flip_byte(self.layer_file(store), 9000)
        self.layerfs("pull", "shared", "base", "--timeout", "1", status=3)
        self.push("base", "shared", "--force", message="sent 1 of 1")
        self.layerfs("pull", "shared", "base", message="fetching it again")
        self.layerfs("verify")

    def test_a_truncated_remote_layer_is_pushed_again(self):
        self.push("base", "shared")
        os.truncate(self.layer_file(self.shared), 100_000)
        self.layerfs("pull", "--lazy", "shared", "base", "--timeout", "1", status=3, message="not as long as")
        self.assert_nothing_pulled()
        self.push("base", "shared", message="sent 1 of 1")
        self.assert_pulls("shared:base")

    def test_what_is_not_there_is_named(self):
        self.layerfs("pull", "nowhere:v1", "x", status=1, message="nowhere: cannot open the dir")
        self.layerfs("pull", "origin:v1", "x", status=1, message="origin: there is no tag 'v1'")
        self.layerfs("pull", f"{self.dir}:v1", "x", status=1, message="no layerfs store")
        self.layerfs("pull", "ftp://127.0.0.1/x:v1", "x", status=2, message="not ftp://")
        self.layerfs("pull", "origin:base", "x", "--timeout", "soon", status=2, message="seconds")
        self.assertFalse((self.dir / "nowhere").exists())
        layer = self.layer_file()
        layer.rename(self.dir / "elsewhere")
        self.layerfs("pull", "origin:base", "x", "--timeout", "1", status=1,
                     message=f"{layer.name}: .*it is missing")
        layer.symlink_to(self.dir / "elsewhere")
        self.layerfs("pull", "origin:base", "x", "--timeout", "1", status=3,
                     message="not a regular file")
        (self.origin / "format").unlink()
        (self.origin / "format").write_text("layerfs-store 2\n")
        self.layerfs("pull", "origin:base", "x", status=1, message="format 2")
        self.assert_nothing_pulled()

    def test_nginx(self):
        url = self.start(servers.Nginx(self.dir / "nginx", self.dir)).url
        self.assertEqual(self.assert_pulls(f"{url}/origin:base"), self.base)
        self.assert_pulls(f"{url}/origin/:base@{self.base}", BASE, "--lazy")
        self.push("base", f"{url}/origin:v1", status=1, message="read-only")

    def test_tls_is_verified(self):
        right = servers.make_certificate(self.dir)
        misnamed = servers.make_certificate(self.dir, "127.0.0.9")
        url = self.start(servers.Nginx(self.dir / "right", self.origin, right)).url
        self.layerfs("pull", f"{url}:base", "x", status=1, message="TLS: .*self-signed")
        self.assert_pulls(f"{url}:base", env={"SSL_CERT_FILE": str(right[0])})
        url = self.start(servers.Nginx(self.dir / "misnamed", self.origin, misnamed)).url
        self.layerfs("pull", f"{url}:base", "x", env={"SSL_CERT_FILE": str(misnamed[0])},
                     status=1, message="TLS: .*name")

    def test_the_proxy_variables_are_heeded(self):
        server, proxy = self.front(), self.front()
        self.assert_pulls(f"{server.url}:base", env={"http_proxy": proxy.url})
        self.assertEqual(server.requests, [])
        self.assertTrue(proxy.take_requests())
        self.assert_pulls(f"{server.url}:base", env={"http_proxy": proxy.url, "no_proxy": "127.0.0.1"})
        self.assertEqual(proxy.requests, [])


class Trust(RemoteCase):
    def setUp(self):
        super().setUp()
        self.base = self.make(BASE, "base", "--image")
        self.other = self.make(CHILD, "other", "--image")
        self.server = self.front()

    def test_a_signature_that_is_withheld_for_a_moment_is_asked_for_again(self):
        private, public = self.make_key("brief")
        self.layerfs("--store", self.origin, "sign", "base", "--key", private)
        for wrong, trust in ((front.Reply(404), ["--trust", public]),
                             (front.Reply(200, {}, b"<html>back soon</html>"), [])):
            brief = front.for_the_first(1, lambda request, answer, wrong=wrong: wrong)
            self.server.fault = lambda request, answer, brief=brief: (
                brief(request, answer) if "/signatures/" in request.path else answer())
            self.assert_pulls(f"{self.server.url}:base", BASE, *trust)
            self.assertEqual(len(self.json("show", "pulled")["signed_by"]), 1)

    def assert_refused_before_any_layer(self, name, message, *arguments):
        for mode in [], ["--lazy"]:
            self.layerfs("pull", f"{self.server.url}/{name}", "x", *mode, *arguments, status=3,
                         message=message)
        self.assertEqual([r.path for r in self.server.take_requests() if "layers" in r.path], [])
        self.assert_nothing_pulled()

    def test_a_wrong_pin(self):
        self.assert_refused_before_any_layer(f":base@{self.other}", "not the pinned")
        self.assert_refused_before_any_layer(f"@{self.other}:base", "not the pinned")
        self.layerfs("pull", f"{self.server.url}/@{'0' * 64}", "x", status=1, message="matches the pin")
        os.replace(self.origin / "snapshots" / self.other, self.origin / "snapshots" / self.base)
        self.assert_refused_before_any_layer(f"@{self.base}", "does not match", "--timeout", "1")

    def test_a_missing_a_foreign_and_a_borrowed_signature(self):
        (ours, public), (theirs, _) = self.make_key("ours"), self.make_key("theirs")
        self.assert_refused_before_any_layer(":base", "sign", "--trust", public)
        self.layerfs("sign", "base", "--key", theirs, "--store", self.origin)
        self.assert_refused_before_any_layer(":base", "sign", "--trust", public)
        self.layerfs("sign", "other", "--key", ours, "--store", self.origin)
        signatures = self.origin / "signatures"
        os.replace(signatures / self.other, signatures / self.base)
        self.assert_refused_before_any_layer(":base", "forged", "--trust", public)

        self.layerfs("sign", "base", "--key", ours, "--store", self.origin)
        self.assert_pulls(f"{self.server.url}:base", BASE, "--lazy", "--trust", public)
        with self.mounted("--trust", public) as mount:
            self.assert_same_bytes((mount / "tags/pulled/memory").read_bytes(), BASE)

    def test_a_damaged_image_tree(self):
        harness.flip_byte(self.origin / "images" / self.base, -1)
        self.assert_refused_before_any_layer(":base", "tree", "--timeout", "1")

    def test_an_image_is_served_lazily_but_not_under_the_tree_of_another(self):
        image = self.layerfs("id", self.file("flat", CHILD)).stdout.split()[0].partition(":")[2]
        self.layerfs("pull", "--lazy", f"{self.server.url}:other", "other")
        with self.mounted() as mount:
            self.assert_same_bytes((mount / "images" / image).read_bytes(), CHILD)

        shutil.rmtree(self.store)
        os.replace(self.origin / "images" / self.other, self.origin / "images" / self.base)
        self.layerfs("pull", f"{self.server.url}:base", "base", status=3, message="other bytes")
        self.assert_nothing_pulled()
        self.layerfs("pull", "--lazy", f"{self.server.url}:base", "base")
        with self.mounted() as mount, self.assertRaisesRegex(OSError, "Input/output"):
            (mount / "images" / image).read_bytes()

        self.make(BASE, "base", "--image")
        self.layerfs("pull", f"{self.server.url}:base", "base")
        self.layerfs("verify")

    def test_false_claims_to_an_image_do_not_hide_the_true_one(self):
        image = self.layerfs("id", self.file("flat", CHILD)).stdout.split()[0].partition(":")[2]
        liars, sides = [], set()
        while len(sides) < 2:  # of the true one, in the order of IDs
            liars.append(tag := f"liar{len(liars)}")
            liar = self.make(harness.patched(CHILD, {len(CHILD) - 99: tag.encode()}), tag,
                             "--parent", "other")
            shutil.copy(self.origin / "images" / self.other, self.origin / "images" / liar)
            sides.add(liar < self.other)
        for tag in "other", *liars:
            self.layerfs("pull", "--lazy", self.server.url, tag)
        with self.mounted() as mount:
            self.assert_same_bytes((mount / "images" / image).read_bytes(), CHILD)

        self.layerfs("pull", self.server.url, "other")
        for copy in self.store.glob("partial/*.0"):
            copy.unlink()
        self.server.take_requests()
        with self.mounted() as mount:
            self.assert_same_bytes((mount / "images" / image).read_bytes(), CHILD)
        self.assertEqual(self.server.requests, [])

    def test_an_image_moves_to_a_snapshot_that_has_become_local(self):
        image = self.layerfs("id", self.file("flat", CHILD)).stdout.split()[0].partition(":")[2]
        twins = {self.other: "other", self.make(CHILD, "twin", "--image", "--parent", "base"): "twin"}
        self.assertEqual(len(twins), 2)
        for tag in twins.values():
            self.layerfs("pull", "--lazy", self.server.url, tag)
        with self.mounted() as mount:
            (mount / "images" / image).stat()
            self.layerfs("pull", self.origin, twins[max(twins)])
            self.server.take_requests()
            self.assert_same_bytes((mount / "images" / image).read_bytes(), CHILD)
        self.assertEqual(self.server.requests, [])

    def test_a_working_set_that_was_damaged_on_the_way_is_not_kept(self):
        record = self.origin / "working-sets" / self.layer_file().name
        for offset in 0, 8, 16, 24, -1:
            record.write_bytes(working_set([0], harness.noise(100_000)))
            harness.flip_byte(record, offset)
            self.layerfs("pull", self.origin, "base")
            self.assertEqual(list(self.store.glob("working-sets/*")), [])

    def test_the_topmost_working_set_travels_when_it_has_changed(self):
        sets = self.origin / "working-sets"
        before = set(os.listdir(self.origin / "layers"))
        self.make(CHILD, "child", "--parent", "base")
        for layer in before:
            (sets / layer).write_bytes(harness.noise(harness.MIB))
        top = sets / (set(os.listdir(self.origin / "layers")) - before).pop()
        web, registry = self.front(self.dir / "shared"), self.front(self.registry().port)
        repository = f"oci://{registry.host}/web"
        for server, target, remote in (web, "shared", web.url), (registry, repository, repository):
            for seed in 1, 2:
                top.write_bytes(working_set([0], bytes(100_000) + harness.noise(100_000, seed)))
                self.push("child", target)
                for most in 300_000, 30_000:
                    server.take_requests()
                    self.layerfs("pull", "--lazy", remote, "child")
                    self.assertLess(server.take_bytes_sent(), most)
                self.assertEqual([(path.name, path.read_bytes())
                                  for path in self.store.glob("working-sets/*")],
                                 [(top.name, top.read_bytes())])


if __name__ == "__main__":
    harness.main()
