"""Credentials that expire, and the programs that hand them out."""

import json
import os
import time
import urllib.parse
from pathlib import Path

import harness
import servers
import waiting_case
from front import Reply
from remote_case import BASE
from servers import S3_BUCKET, S3_SECRET
from test_remote_s3 import StandIn, error

LONG = bool(os.environ.get("LAYERFS_LONG"))
SCATTERED = range(16, 768, 23)  # 33 pages, each in a frame of its own
load_tests = waiting_case.load_tests


class CredentialCase(waiting_case.WaitingCase):
    def setUp(self):
        super().setUp()
        self.env["PATH"] = f"{self.dir}/bin:{self.env['PATH']}"
        self.runs = self.file("runs", b"")
        self.make()

    def replace(self, name, text):
        """At once, since a mount may be reading it."""
        (self.dir / name).parent.mkdir(exist_ok=True)
        self.file("next", text.encode()).rename(self.dir / name)

    def program(self, name, script):
        """Each run is noted. The script is sourced, since a file that was just written can be busy."""
        self.replace("script", f"echo run >>{self.runs}\n{script}\n")
        if not (self.dir / "bin" / name).exists():
            self.file("start", f"#!/bin/sh\n. {self.dir}/script\n".encode())
            self.command("install", "-D", "start", f"bin/{name}")

    def take_runs(self):
        count = self.runs.read_text().count("run")
        self.runs.write_text("")
        return count


class Registries(CredentialCase):
    """docker-registry, behind a guard that knows one password and the tokens given for it."""

    def setUp(self):
        super().setUp()
        self.relay = self.front(self.registry().port)
        self.remote = f"oci://{self.relay.host}/team/web:v1"
        self.push("base", self.remote)
        self.relay.fault = self.guard
        self.bearer, self.expired, self.extra = False, Reply(403), {}
        self.password, self.tokens, self.refused = "first", {}, []
        self.log_in()

    def log_in(self, key=""):
        self.replace("docker/config.json", json.dumps(
            {"auths": {self.relay.host + key: {"auth": servers.basic("me", self.password)}}}))

    def helper(self, before=""):
        self.replace("docker/config.json", '{"credsStore": "test"}')
        answer = json.dumps({"Username": "me", "Secret": self.password})
        self.program("docker-credential-test", f"{before}\necho '{answer}'")

    def expire(self):
        self.password += "+"
        self.tokens.clear()

    def guard(self, request, answer):
        given = request.headers["Authorization"]
        has_password = given == f"Basic {servers.basic('me', self.password)}"
        if request.path.startswith("/token"):
            if given and not has_password:
                return Reply(401)
            scopes = urllib.parse.parse_qs(request.path.partition("?")[2])["scope"]
            token = os.urandom(8).hex()
            self.tokens[f"Bearer {token}"] = scopes[0].split(":")[2] if given else ""
            return Reply(200, {}, json.dumps({"token": token, **self.extra}).encode())
        need = "pull" if request.method in ("GET", "HEAD") else "push"
        if need in self.tokens.get(given, "") if self.bearer else has_password:
            return answer()
        self.refused.append(given)
        if given and self.expired:
            return self.expired
        return Reply(401, {"WWW-Authenticate": 'Basic realm="r"' if not self.bearer else
                           f'Bearer realm="{self.relay.url}/token",scope="repository:team/web:pull"'})

    def test_expiry_is_answered_with_403_or_400(self):
        self.mount_lazily(self.remote)
        pages = iter(SCATTERED)
        for self.bearer in False, True:
            for status in 403, 400:
                self.expired = Reply(status, {}, b'{"errors": [{"code": "DENIED"}]}')
                self.expire()
                self.log_in()
                self.assert_reads(next(pages))
        self.assertEqual(harness.mount_status(self.mnt)["fetch_retries"], 0)

    def test_any_other_failure_brings_fresh_credentials_too(self):
        self.mount_lazily(self.remote)
        self.expired = Reply(500)
        self.expire()
        self.log_in()
        self.assert_reads(300)

    def test_a_token_expires_during_a_push(self):
        def expire_once(request, answer):
            if request.method == "PATCH" and len(request.body) > len(BASE) and not any(self.refused):
                self.tokens.clear()
            return self.guard(request, answer)

        self.bearer, self.relay.fault = True, expire_once
        self.push("--force", "base", self.remote)
        self.assertTrue(any(self.refused))

    def test_a_token_is_renewed_before_its_end_but_serves_while_that_fails(self):
        self.bearer, self.extra = True, {"expires_in": 1}
        self.mount_lazily(self.remote)
        time.sleep(1)
        self.tokens.clear()
        self.assert_reads(300)
        self.assertFalse(any(self.refused))
        self.relay.fault = lambda request, answer: (Reply(503) if request.path.startswith("/token")
                                                    else self.guard(request, answer))
        time.sleep(1)
        self.assert_reads(400)

    def test_the_first_push_to_a_registry_that_only_ever_asks_for_pull(self):
        self.bearer, self.expired = True, None
        self.push("--force", "base", self.remote)

    def test_keys_with_a_path(self):
        for key in "/v2/", "/team", "/team/web":
            self.log_in(key)
            self.layerfs("pull", "--lazy", self.remote, "x")
        self.log_in("/other")
        self.layerfs("pull", self.remote, "x", status=1, message="wants credentials")
        self.log_in()
        config = self.dir / "docker/config.json"
        text = config.read_text()
        config.write_text(text, "utf-8-sig")
        self.layerfs("pull", "--lazy", self.remote, "x")
        config.write_text(text, "utf-16")
        self.layerfs("pull", self.remote, "x", status=1, message="config.json .* save it as UTF-8")

    def test_many_faults_at_an_expiry_run_the_helper_once(self):
        self.bearer, self.expired = True, None
        self.helper()
        self.mount_lazily(self.remote)
        self.expire()
        self.helper(f"until [ -e {self.dir}/open ]; do sleep 0.05; done")
        self.take_runs()
        self.refused.clear()
        readers = [self.start_read(page) for page in SCATTERED]
        harness.wait_for(lambda: len(self.refused) >= len(readers), "all to be refused")
        self.file("open", b"")
        for reader in readers:
            self.finish_read(reader)
        self.assertEqual(self.take_runs(), 1)

    def test_a_hung_helper_is_logged_and_killed_with_its_children(self):
        def is_gone(pid):
            try:
                return ") Z " in Path(f"/proc/{pid}/stat").read_text()
            except (FileNotFoundError, ProcessLookupError):
                return True

        self.helper()
        self.mount_lazily(self.remote)
        self.expire()
        children = self.file("children", b"")
        self.helper(f"echo 'asking the vault' >&2; sleep 100 & echo $! >>{children}; wait")
        killed, patient = self.start_read(200), self.start_read(300)
        self.wait_for_log("docker-credential-test has not answered")
        killed.kill()
        killed.wait(harness.TIME_LIMIT)
        if LONG:
            self.wait_for_log("killed after 30 s")
        self.helper()
        self.finish_read(patient)
        self.assertRegex(self.log.read_text(), "docker-credential-test: killed .*: asking the vault")
        harness.wait_for(lambda: all(map(is_gone, children.read_text().split())), "its children to end")

    def test_a_slow_helper_gets_its_time_and_may_leave_a_daemon(self):
        self.helper("sleep 8; sleep 2 &")
        self.layerfs("pull", self.remote, "x")

    def test_a_helper_that_fails_is_quoted_but_no_secret(self):
        for self.bearer in False, True:
            self.helper("echo 'vault is'; echo 'sealed' >&2; exit 7")
            self.layerfs("pull", self.remote, "x", status=1,
                         message="docker-credential-test: it ended with status 7: vault is: sealed; see")
        for script, message in (("echo '{\"Secret\": \"hidden\"}'; exit 1", "status 1; see"),
                                ("echo hidden; exit", "not JSON"), ("yes", "prints too much")):
            self.helper(script)
            self.assertNotIn("hidden", self.layerfs("pull", self.remote, "x", status=1,
                                                    message=message).stderr)

    def test_a_helper_that_fails_does_not_bar_a_public_repository(self):
        def public(request, answer):
            self.tokens.update(dict.fromkeys(list(self.tokens), "pull"))
            return self.guard(request, answer)

        self.bearer, self.relay.fault = True, public
        self.helper("echo 'no keyring'; exit 1")
        self.layerfs("pull", "--lazy", self.remote, "x", message="no keyring")
        self.helper("echo 'credentials not found in native keychain'; exit 1")
        self.assertNotIn("keychain", self.layerfs("pull", "--lazy", self.remote, "x").stderr)


class Buckets(CredentialCase):
    """The bucket takes the one session token self.token."""

    def setUp(self):
        super().setUp()
        self.bucket = self.start(StandIn(self.dir / "s3"))
        self.remote = f"s3://{S3_BUCKET}/vms:v1"
        self.env.update(AWS_ENDPOINT_URL=self.bucket.url, AWS_REGION="eu-west-1")
        self.push("base", self.remote, env=servers.S3_ENVIRONMENT)
        self.token, self.refusal, self.refused = "first", error(400, "ExpiredToken"), []
        self.bucket.fault = self.guard

    def guard(self, request, answer):
        if request.headers["X-Amz-Security-Token"] == self.token:
            return answer()
        self.refused.append(request)
        return self.refusal if request.headers["Authorization"] else error(403, "AccessDenied")

    def write_keys(self, profile="default"):
        self.replace("aws/credentials", f"\ufeff[{profile}]\r\naws_access_key_id = AKID\r\n"
                     f"aws_secret_access_key = {S3_SECRET}\r\naws_session_token = {self.token}\r\n")

    def process(self, before="", **more):
        answer = json.dumps({"Version": 1, "AccessKeyId": "AKID", "SecretAccessKey": S3_SECRET,
                             "SessionToken": self.token, **more})
        self.replace("aws/config", "[default]\ncredential_process = \"get keys\" '$HOME'\n")
        self.program("get keys", f"[ \"$1\" = '$HOME' ] || exit 9\n{before}\necho '{answer}'")

    def test_a_mount_reads_its_profile_again(self):
        self.env["AWS_PROFILE"] = "fleet"
        self.write_keys("fleet")
        self.mount_lazily(self.remote)
        for page, self.refusal in (300, self.refusal), (400, error(403, "AccessDenied")):
            self.token += "+"
            reader = self.start_read(page)
            harness.wait_for(lambda: self.refused, "a refusal")
            self.write_keys("fleet")
            self.finish_read(reader)
            self.refused.clear()

    def test_a_mount_finds_its_profile_by_a_relative_path(self):
        self.env["AWS_SHARED_CREDENTIALS_FILE"] = "aws/credentials"
        self.write_keys()
        self.layerfs("pull", "--lazy", self.remote, "base")
        with self.mounted("-o", "fetch_timeout=10") as mount:
            self.assert_same_bytes((mount / "tags/base/memory").read_bytes(), BASE)

    def test_a_profile_frees_a_mount_whose_environment_has_expired_but_no_command(self):
        self.env.update(servers.S3_ENVIRONMENT, AWS_SESSION_TOKEN=self.token)
        self.mount_lazily(self.remote)
        self.token = "second"
        reader = self.start_read(300)
        self.wait_for_log("ExpiredToken")
        self.write_keys()
        self.finish_read(reader)
        self.layerfs("pull", self.remote, "x", status=1, message="ExpiredToken")

    def test_a_credential_process_runs_once_for_an_expiry(self):
        self.process()
        self.mount_lazily(self.remote)
        self.token = "second"
        self.process()
        self.take_runs()
        self.assert_reads(*SCATTERED)
        self.assertEqual(self.take_runs(), 1)

    def test_a_credential_process_runs_ahead_of_the_expiration(self):
        self.process("soon=$(date -u -d '3 seconds' +%FT%TZ)", Expiration="'$soon'")
        self.mount_lazily(self.remote)
        time.sleep(3)
        self.token = "second"
        self.process()
        self.assert_reads(300)
        self.assertEqual(self.refused, [])

    def test_a_credential_process_that_fails_is_quoted(self):
        self.process("echo 'session has expired' >&2; exit 255")
        self.layerfs("pull", self.remote, "x", status=1,
                     message="credential_process: get keys: .* 255: session has expired")

    def test_a_profile_names_its_place_and_the_environment_wins(self):
        self.write_keys("lab")
        self.replace("aws/config", f"[profile lab]\nregion = eu-west-1\nendpoint_url = {self.bucket.url}")
        self.env.update(AWS_PROFILE="lab", AWS_REGION="")
        # Should the profile's endpoint be missed, this keeps the request from Amazon.
        proxy = self.front()
        self.assert_pulls(self.remote, env={"AWS_ENDPOINT_URL": "", "https_proxy": proxy.url})
        self.layerfs("pull", self.remote, "x", env=servers.S3_ENVIRONMENT, status=1, message="ExpiredToken")
        self.layerfs("pull", self.remote, "x", env={"AWS_PROFILE": "lba"}, status=1,
                     message="profile 'lba'.* neither")
        self.replace("aws/credentials", "")
        self.layerfs("pull", self.remote, "x", status=1, message="profile 'lab': it has neither keys")

    def test_a_default_profile_that_cannot_be_used_is_named_only_upon_a_refusal(self):
        self.replace("aws/config", "[default]\nrole_arn = arn:x\ncredential_source = Ec2InstanceMetadata")
        self.layerfs("pull", self.remote, "x", status=1, message="AccessDenied.*credential_process")
        public = self.front(self.dir / "s3")
        self.assert_pulls(self.remote, env={"AWS_ENDPOINT_URL": public.url})


if __name__ == "__main__":
    harness.main()
