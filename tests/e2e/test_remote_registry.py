"""Push and pull against docker-registry."""

import hashlib
import json
import signal
import urllib.parse

import front
import harness
import servers
from front import Reply, for_the_first, refuse
from harness import ID_PREFIX, KIB
from remote_case import BASE, CHILD, RemoteCase, working_set


def is_upload(request):
    return request.method == "PATCH" and len(request.body) > 100 * KIB


class Artifacts(RemoteCase):
    def setUp(self):
        super().setUp()
        self.server = self.registry()
        self.relay = self.front(self.server.port)
        self.repository = f"oci://{self.relay.host}/vms/web"
        self.base = self.make()

    def skopeo(self, *arguments):
        return self.command(harness.need_program("skopeo"), "--insecure-policy", *arguments).stdout

    def bytes_uploaded(self):
        return sum(len(request.body) for request in self.relay.take_requests())

    def test_a_copy_by_skopeo_has_the_same_id(self):
        self.push("base", f"{self.repository}:v1")
        self.skopeo("copy", "--src-tls-verify=false", "--dest-tls-verify=false",
                    f"docker://{self.server.host}/vms/web:v1", f"docker://{self.server.host}/copy:v2")
        self.assertEqual(self.assert_pulls(f"oci://{self.server.host}/copy:v2"), self.base)
        self.assertEqual(self.assert_pulls(f"oci://{self.server.host}/copy@{self.base}"), self.base)

    def test_a_child_sends_and_fetches_only_its_delta(self):
        self.make(CHILD, "child", "--parent", "base")
        self.push("base", f"{self.repository}:v1")
        self.assertGreater(self.bytes_uploaded(), len(BASE))
        self.push("child", f"{self.repository}:v2", message="sent 1 of 2 layers")
        self.assertLess(self.bytes_uploaded(), 64 * KIB)

        self.layerfs("pull", f"{self.repository}:v1", "base")
        self.relay.take_requests()
        self.layerfs("pull", f"{self.repository}:v2", "child", message="fetched 1 of 2 layers")
        self.assertLess(self.relay.take_bytes_sent(), 64 * KIB)
        self.assert_same_bytes(self.exported("child"), CHILD)

    def test_a_child_of_a_lazy_base_is_pushed_without_fetching_the_base(self):
        self.push("base", f"{self.repository}:v1")
        self.layerfs("pull", "--lazy", f"{self.repository}:v1", "base")
        self.import_bytes(CHILD, "child", "--parent", "base")
        self.relay.take_requests()
        self.layerfs("push", "child", f"{self.repository}:v2", message="sent 1 of 2 layers")
        self.assertLess(self.relay.take_bytes_sent(), 64 * KIB)
        self.assert_pulls(f"{self.repository}:v2", CHILD)

        self.layerfs("pull", "--lazy", f"{self.repository}:v2", "child", "--store", "lazy")
        self.relay.take_requests()
        self.layerfs("push", "child", f"{self.repository}-other", "--store", "lazy",
                     message="sent 0 of 2 layers")
        self.assertLess(self.relay.take_bytes_sent(), 64 * KIB)
        self.assert_pulls(f"{self.repository}-other:child", CHILD)
        elsewhere = f"oci://{self.server.host}/elsewhere"
        self.layerfs("push", "child", elsewhere, "--store", "lazy", message="sent 2 of 2 layers")
        self.assert_pulls(f"{elsewhere}:child", CHILD)

    def test_a_layer_is_mounted_from_where_it_was_pushed_before(self):
        def never_mount(request, answer):
            request.path = request.path.partition("?mount=")[0]
            return answer()

        self.push("base", self.repository)
        self.push("base", f"{self.repository}-2", message="sent 0 of 1 layer")
        self.assert_pulls(f"{self.repository}-2:base")
        self.relay.fault = never_mount
        self.relay.take_requests()
        self.push("base", f"{self.repository}-3", message="sent 1 of 1 layer")
        cancelled, = (request for request in self.relay.requests if request.method == "DELETE")
        self.assertEqual(cancelled.headers["Content-Length"], "0")

    def interrupt_push(self, remote, number, spoil=lambda half: half):
        """After half of the layer. Returns {the last address that the push knew: the one now}."""
        moved = {}

        def take_half(request, answer):
            if is_upload(request):
                request.body = spoil(request.body[:len(request.body) // 2])
                del request.headers["Content-Range"]
                moved[request.path] = answer().headers["Location"]
                self.relay.released.wait()
            return answer() if not is_upload(request) else Reply(503)

        self.relay.fault = take_half
        push = self.spawn(harness.LAYERFS, "--store", self.origin, "push", "--force", "base", remote)
        harness.wait_for(lambda: moved, "half of the upload")
        push.send_signal(number)
        push.wait(harness.TIME_LIMIT)
        self.relay.take_requests()
        return moved

    def follow(self, moved):
        """docker-registry 2 drops an upload that has got further than its address says."""
        def fault(request, answer):
            request.path = moved.get(request.path, request.path)
            return answer()
        self.relay.fault = fault

    def test_the_next_push_goes_on_with_an_interrupted_upload(self):
        size = self.layer_file().stat().st_size
        (self.origin / "partial").chmod(0o755)
        for number in signal.SIGKILL, signal.SIGINT:
            self.follow(self.interrupt_push(remote := f"{self.repository}-{number}", number))
            note, = self.origin.glob("partial/*.session")
            self.assertEqual(note.stat().st_mode & 0o777, 0o600)
            self.push("--force", "base", remote)
            self.assertEqual([len(r.body) for r in self.relay.requests if is_upload(r)],
                             [size - size // 2])
            self.assertFalse(note.exists())
            self.assert_pulls(f"{remote}:base")

    def test_an_interrupted_upload_that_is_dropped_or_wrong_starts_over(self):
        self.interrupt_push(f"{self.repository}-dropped", signal.SIGKILL)
        self.relay.fault = front.behave
        self.push("base", f"{self.repository}-dropped")
        self.follow(self.interrupt_push(self.repository, signal.SIGKILL, lambda half: half[::-1]))
        self.push("--force", "base", self.repository)
        self.assert_pulls(f"{self.repository}:base")

    def test_the_address_of_an_upload_elsewhere_is_not_stored(self):
        def offload(request, answer):
            reply = answer()
            if request.method == "POST":
                reply.headers["Location"] = storage.url + reply.headers["Location"]
            return reply

        def look_at_notes(request, answer):
            notes.append(list(self.origin.glob("partial/*.session")))
            return answer()

        storage, notes = self.front(self.server.port), []
        self.relay.fault, storage.fault = offload, look_at_notes
        self.push("base", self.repository)
        self.assertTrue(notes and not any(notes))

    def test_a_registry_that_takes_no_long_patch_gets_one_put(self):
        self.relay.fault = lambda request, answer: Reply(416) if is_upload(request) else answer()
        self.push("base", self.repository)
        self.assert_pulls(f"{self.repository}:base")

    def test_an_upload_is_done_only_when_it_is_created(self):
        self.relay.fault = lambda request, answer: Reply(202) if request.method == "PUT" else answer()
        # The time may run out in the middle of a later try.
        self.push("base", self.repository, "--timeout", "1", status=1, message="202 to the end of the upload|too slow")
        puts = [request.path for request in self.relay.take_requests() if request.method == "PUT"]
        self.assertTrue(puts and not any("/manifests/" in path for path in puts), puts)

    def test_tags_are_searched_page_by_page(self):
        def in_pages(request, answer):
            if "/manifests/terrapin" in request.path:
                return Reply(404)
            if "/tags/list" not in request.path:
                return answer()
            page = int(request.path.partition("page=")[2] or 0)
            link = f'<{other.url if page else ""}/v2/vms/web/tags/list?page={page + 1}>; rel="next"'
            return Reply(200, {"Link": link}, json.dumps({"tags": [f"v{page}"]}).encode())

        other = self.front()
        pin = self.push("base", f"{self.repository}:v3").stdout.strip()
        self.relay.fault = in_pages
        self.assert_pulls(f"{self.repository}@{pin}")
        self.layerfs("pull", f"{self.repository}@{'0' * 64}", "x", status=1, message="matches the pin")
        self.assertEqual(other.requests, [])

    def test_descriptors_may_have_other_digests_but_not_other_sizes(self):
        def with_sha512(request, answer):
            request.path = request.path.replace("sha512:" + "0" * 64, "sha256:")
            reply = answer()
            if "/manifests/" in request.path:
                reply.body = reply.body.replace(b"sha256:", b"sha512:" + b"0" * 64)
                reply.body = reply.body.replace(b'"size":', b'"size":' + prefix)
            return reply

        self.push("base", self.repository)
        self.relay.fault, prefix = with_sha512, b""
        self.assert_pulls(f"{self.repository}:base", BASE, "--lazy")
        prefix = b"1"
        self.layerfs("pull", self.repository, "base", "--timeout", "1", status=3,
                     message="as its descriptor says")

    def test_each_warning_is_shown_once(self):
        def warn(request, answer):
            reply = answer()
            reply.headers["Warning"] = '299 - "Going\x1b away", 299 - "Use /a?key=secret", 299 - "Soon"'
            return reply

        self.relay.fault = warn
        said = self.push("base", self.repository).stderr
        self.assertEqual([line.partition(" says: ")[2] for line in said.splitlines() if "says" in line],
                         ["Going\\x1b away", "Soon"])

    def test_the_tag_is_set_last_and_not_after_a_failure(self):
        self.relay.fault = lambda request, answer: Reply(400) if is_upload(request) else answer()
        self.push("base", f"{self.repository}:v1", status=1, message="layer .* answered 400")
        self.assertEqual(self.relay.requests[-1].method, "DELETE")
        self.layerfs("pull", f"{self.repository}:v1", "x", status=1, message="no tag 'v1'")
        self.relay.fault = lambda request, answer: answer()
        self.push("base", f"{self.repository}:v1")
        last = [request for request in self.relay.requests if request.method != "GET"][-1]
        self.assertEqual((last.method, last.path), ("PUT", "/v2/vms/web/manifests/v1"))

    def test_an_upload_goes_on_from_what_the_registry_has(self):
        moved = {}

        def lose_half(request, answer):
            if request.method == "GET" and request.path in moved:
                request.path = moved[request.path]
            if not is_upload(request) or moved:
                return answer()
            request.body = request.body[:len(request.body) // 2]
            del request.headers["Content-Range"]
            moved[request.path] = answer().headers["Location"]
            return Reply(502)

        self.relay.fault = lose_half
        self.push("base", f"{self.repository}:v1")
        sizes = [len(request.body) for request in self.relay.requests if is_upload(request)]
        self.assertEqual((len(sizes), sum(sizes)), (2, self.layer_file().stat().st_size))
        self.assert_pulls(f"{self.repository}:v1")

    def test_a_push_outlasts_a_busy_registry_that_forgets_uploads(self):
        forget = for_the_first(1, refuse(404))
        self.relay.fault = for_the_first(2, refuse(503))
        self.push("base", f"{self.repository}:v1")
        self.relay.fault = lambda request, answer: (forget(request, answer) if is_upload(request)
                                                    else answer())
        self.push("base", f"{self.repository}-other:v1")
        self.assert_pulls(f"{self.repository}-other:v1")

    def test_signatures_of_two_hosts_add_up_and_records_stay(self):
        first, second = self.make_key("first"), self.make_key("second")
        self.import_bytes(BASE, "base")
        self.make(BASE, "base", "--image")
        self.layerfs("sign", "base", "--key", first[0], "--store", self.origin)
        self.layerfs("sign", "base", "--key", second[0])
        self.push("base", f"{self.repository}:v1")
        self.layerfs("push", "base", f"{self.repository}:v1", message="sent 0 of 1 layer")
        for _, public in first, second:
            self.assert_pulls(f"{self.repository}:v1", BASE, "--trust", public)
        self.assertTrue((self.store / "images" / self.base).exists())

    def test_pins_and_foreign_artifacts(self):
        other = self.make(CHILD, "other")
        self.push("base", f"{self.repository}:v1")
        self.layerfs("pull", f"{self.repository}@{other}", "x", status=1, message="matches the pin")
        self.push("other", f"{self.repository}@{ID_PREFIX}{other}")
        self.layerfs("pull", f"{self.repository}:v1@{other}", "x", status=3, message="not the pinned")
        self.push("base", f"{self.repository}:v1@{other}", status=3, message="not the pinned")

        image = json.dumps({"schemaVersion": 2, "layers": [{"mediaType": "application/x-tar"}]})
        self.relay.fault = lambda request, answer: Reply(200, {}, image.encode())
        self.layerfs("pull", f"{self.repository}:v1", "x", status=1, message="not a layerfs snapshot")
        self.assert_nothing_pulled()
        self.relay.fault = lambda request, answer: answer()
        self.assert_pulls(f"{self.repository}@{other}", CHILD)

    def test_a_busy_list_of_tags_is_no_wrong_pin(self):
        pin = self.push("base", f"{self.repository}:v1").stdout.strip()
        busy = for_the_first(1, refuse(503))
        self.relay.fault = lambda request, answer: (
            Reply(404) if "/manifests/terrapin" in request.path else
            busy(request, answer) if "/tags/list" in request.path else answer())
        self.assert_pulls(f"{self.repository}@{pin}")

    def test_a_mount_waits_for_a_registry_that_its_proxy_has_lost(self):
        self.push("base", self.repository)
        self.layerfs("pull", "--lazy", self.repository, "base")
        self.relay.fault = for_the_first(8, refuse(404))
        with self.mounted() as mount:
            self.assert_same_bytes((mount / "tags/base/memory").read_bytes(), BASE)

    def test_a_registry_off_loopback_is_plain_only_on_request(self):
        self.env.update(http_proxy=self.relay.url, https_proxy=self.relay.url)
        remote = "oci://registry.invalid/web:v1"
        self.push("base", remote, "--timeout", "1", status=1, message="proxy answered 501")
        self.assertEqual(self.relay.requests, [])
        self.push("base", remote, "--plain-http")
        self.assert_pulls(remote, BASE, "--lazy", "--plain-http")

    def test_a_damaged_working_set_is_left_out(self):
        hint = working_set([0], harness.noise(9000))
        (self.origin / "working-sets" / self.layer_file().name).write_bytes(hint)
        self.push("base", f"{self.repository}:v1")
        harness.flip_byte(self.server.blob_path(hashlib.sha256(hint).hexdigest()), 5000)
        self.assert_pulls(f"{self.repository}:v1")
        self.assertEqual(list(self.store.glob("working-sets/*")), [])

    def test_a_damaged_layer_is_not_pushed(self):
        harness.flip_byte(self.layer_file(), 5000)
        self.push("base", f"{self.repository}:v1", status=3, message="layer")
        self.assertLess(self.bytes_uploaded(), KIB)


class Credentials(RemoteCase):
    def setUp(self):
        super().setUp()
        self.make()

    def assert_no_secret(self, *texts):
        stored = [path.read_bytes().decode("latin-1") for path in self.store.glob("partial/*")]
        for text in [*texts, *stored]:
            self.assertNotRegex(text, f"{servers.PASSWORD}|{servers.basic()}|secret")

    def test_tls_and_a_password(self):
        tls = servers.make_certificate(self.dir)
        host = self.registry(tls=tls, login=True).host
        remote = f"oci://{host}/web:v1"
        self.push("base", remote, status=1, message="TLS: .*SSL_CERT_FILE")
        self.env["SSL_CERT_FILE"] = str(tls[0])
        self.push("base", remote, status=1, message=f"wants credentials.*docker login {host}")
        servers.write_docker_config(self.dir, {"auths": {host: {"auth": servers.basic("x", "y")}}})
        self.push("base", remote, status=1, message="refuses access")

        servers.write_docker_config(self.dir, {"auths": {f"https://{host}/v1/":
                                                         {"auth": servers.basic()}}})
        pushed = self.push("base", remote)
        self.assert_pulls(remote, BASE, "--lazy")
        self.assert_no_secret(pushed.stderr)
        proxy = self.front()
        proxy.fault = refuse(502)
        self.assert_pulls(remote, env={"http_proxy": proxy.url})

        answer = json.dumps({"Username": servers.USER, "Secret": servers.PASSWORD})
        helper = self.file("bin/docker-credential-test",
                           f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{answer}'".encode())
        helper.chmod(0o755)
        servers.write_docker_config(self.dir, {"credHelpers": {host: "test"}})
        self.layerfs("pull", remote, "x", status=1, message="docker-credential-test: cannot run")
        self.assert_pulls(remote, env={"PATH": f"{helper.parent}:{self.env['PATH']}"})

    def test_tokens_and_signed_links_that_expire(self):
        server = self.registry()
        relay, tokens, storage = (self.front(server.port) for _ in range(3))
        uses = {}  # of each token and link that is left

        def issue(count):
            uses[secret := f"secret{len(uses)}"] = count
            return secret

        def use(secret):
            uses[secret] = uses.get(secret, 0) - 1
            return uses[secret] >= 0

        def token_server(request, answer):
            asked = urllib.parse.parse_qs(request.body.decode() or request.path.partition("?")[2])
            known = (request.headers["Authorization"] == f"Basic {servers.basic()}" or
                     asked.get("refresh_token") == ["secret identity"])
            if not known or asked["service"] != ["a b"] or asked["scope"] != ["repository:web:*"]:
                return Reply(401)
            return Reply(200, {}, json.dumps({"access_token": issue(5)}).encode())

        def guarded_registry(request, answer):
            if not use(request.headers.get("Authorization", "").removeprefix("Bearer ")):
                return Reply(401, {"WWW-Authenticate": f'Bearer realm="{tokens.url}/token",'
                                                       'service="a b",scope="repository:web:*"'})
            if request.method == "GET" and "/blobs/sha256:" in request.path:
                return Reply(307, {"Location": f"{storage.url}{request.path}?{issue(3)}"})
            return answer()

        tokens.fault, relay.fault = token_server, guarded_registry
        storage.fault = lambda request, answer: (answer() if use(request.path.partition("?")[2])
                                                 else Reply(403))
        remote = f"oci://{relay.host}/web:v1"
        self.push("base", remote, status=1, message="token server: .* 401")
        servers.write_docker_config(self.dir, {"auths": {relay.host: {"auth": servers.basic()}}})
        self.push("base", remote)
        self.assert_pulls(remote, BASE, "--lazy")
        self.assertGreater(len(tokens.requests), 3)
        self.assertEqual({request.headers["Authorization"] for request in storage.requests}, {None})

        servers.write_docker_config(self.dir, {"auths": {relay.host:
                                                         {"identitytoken": "secret identity"}}})
        self.assert_pulls(remote)

        servers.write_docker_config(self.dir, {"auths": {relay.host: {"identitytoken": "x",
                                                                      "auth": servers.basic()}}})
        tokens.fault = lambda request, answer: (Reply(404) if request.method == "POST"
                                                else token_server(request, answer))
        self.assert_pulls(remote)
        self.assertIn("client_id=layerfs", tokens.requests[-1].path)

        tokens.take_requests()
        storage.fault = lambda request, answer: Reply(
            401, {"WWW-Authenticate": f'Bearer realm="{storage.url}/mine"'},
            f"<Code>{request.path}</Code>".encode())
        failed = self.layerfs("pull", remote, "x", "--timeout", "1", status=1, message="gave up")
        self.assertNotIn("/mine", " ".join(request.path for request in storage.requests))
        self.assert_no_secret(failed.stderr)

    def test_a_mount_finds_its_credentials_by_relative_paths(self):
        tls = servers.make_certificate(self.dir)
        host = self.registry(tls=tls, login=True).host
        servers.write_docker_config(self.dir, {"auths": {host: {"auth": servers.basic()}}})
        self.env.update(SSL_CERT_FILE=tls[0].name, DOCKER_CONFIG="docker")
        self.push("base", f"oci://{host}/web")
        self.layerfs("pull", "--lazy", f"oci://{host}/web", "base")
        with self.mounted("-o", "fetch_timeout=10") as mount:
            self.assert_same_bytes((mount / "tags/base/memory").read_bytes(), BASE)

    def test_a_password_in_the_address_is_refused_and_not_repeated(self):
        for remote in ("oci://me:secret@127.0.0.1:1/web:v1", "http://127.0.0.1:1/?secret=1:v1",
                       "oci://me:secret/x@127.0.0.1:1/web:v1"):
            self.assert_no_secret(self.layerfs("pull", remote, "x", status=2).stderr)


if __name__ == "__main__":
    harness.main()
