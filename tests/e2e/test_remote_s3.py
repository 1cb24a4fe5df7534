"""Push and pull with S3, here against a stand-in that checks signatures as Amazon specifies."""

import base64
import hashlib
import hmac
import re
import time
import urllib.parse

import front
import harness
from front import Reply
from harness import KIB, MIB
from remote_case import BASE, CHILD, RemoteCase
from servers import S3_BUCKET, S3_ENVIRONMENT


def error(status, code):
    return Reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode())


def is_signed_rightly(request):
    found = re.fullmatch(r"AWS4-HMAC-SHA256 Credential=\w+/(.+), SignedHeaders=(.+), Signature=(\w+)",
                         request.headers["Authorization"])
    scope, names, signature = found.groups()
    path, _, query = request.path.partition("?")
    payload = hashlib.sha256(request.body).hexdigest()
    canonical = "\n".join([
        request.method, urllib.parse.quote(urllib.parse.unquote(path)),
        urllib.parse.urlencode(sorted(urllib.parse.parse_qsl(query, keep_blank_values=True)),
                               quote_via=urllib.parse.quote),
        *(f"{name}:{request.headers[name]}" for name in names.split(";")), "", names, payload])
    key = f"AWS4{S3_ENVIRONMENT['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in [*scope.split("/"), "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope,
                                               hashlib.sha256(canonical.encode()).hexdigest()])]:
        key = hmac.digest(key, part.encode(), "sha256")
    amazon = {name.lower() for name in request.headers if name.lower().startswith("x-amz-")}
    return (key.hex() == signature and amazon <= set(names.split(";")) and
            request.headers["X-Amz-Content-Sha256"] == payload and "/eu-west-1/s3/" in scope)


class StandIn(front.Front):
    """Like a bucket that may not be listed, it says 403 for a missing key."""

    def __init__(self, folder):
        super().__init__(folder)
        self.uploads = {}

    def answer(self, request):
        if not is_signed_rightly(request):
            return error(403, "SignatureDoesNotMatch")
        if not request.path.startswith(f"/{S3_BUCKET}/"):
            return error(404, "NoSuchBucket")
        path, _, query = request.path.partition("?")
        if request.method == "GET":
            if len(request.ranges) > 1:
                del request.headers["Range"]
            reply = super().answer(request)
            return error(403, "AccessDenied") if reply.status == 404 else reply
        if query:
            return self.answer_in_parts(request, path, dict(urllib.parse.parse_qsl(query)))
        return self.put(path, request.body)

    def put(self, path, data):
        file = self.source / path[1:]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        return Reply(200, {"ETag": f'"{len(data)}"'})

    def answer_in_parts(self, request, path, query):
        if "uploadId" not in query:
            self.uploads[name := f"odd+/=&{len(self.requests)}"] = {}
            escaped = name.replace("&", "&amp;")
            return Reply(200, {}, f"<Result><UploadId>{escaped}</UploadId></Result>".encode())
        if (parts := self.uploads.get(query["uploadId"])) is None:
            return error(404, "NoSuchUpload")
        if request.method == "DELETE":
            del self.uploads[query["uploadId"]]
            return Reply(204)
        if request.method == "PUT":
            parts[etag := f'"{len(request.body)}-{query["partNumber"]}"'] = request.body
            return Reply(200, {"ETag": etag})
        etags = re.findall("<ETag>(.*?)</ETag>", request.body.decode())
        if request.headers["Content-Type"] != "application/xml":
            return error(400, "InvalidRequest")
        self.put(path, b"".join(parts[etag] for etag in etags))
        del self.uploads[query["uploadId"]]
        return Reply(200, {}, b"<CompleteMultipartUploadResult/>")


class BucketTests:
    """For a RemoteCase whose open_bucket() returns a Front."""

    def setUp(self):
        super().setUp()
        self.bucket = self.open_bucket()
        self.env.update(S3_ENVIRONMENT, AWS_ENDPOINT_URL=self.bucket.url)
        self.remote = f"s3://{S3_BUCKET}/{self.dir.name}/a b+c"

    def parts_sent(self):
        paths = " ".join(request.path for request in self.bucket.take_requests())
        return sorted(re.findall(r"partNumber=(\d+)", paths))

    def test_push_and_pull_move_only_what_is_missing(self):
        base, child = self.make(), self.make(CHILD, "child", "--parent", "base")
        self.push("base", f"{self.remote}:v1")
        writes = [request for request in self.bucket.take_requests() if request.method != "GET"]
        self.assertRegex(writes[-1].path, "/tags/v1$")
        self.push("child", f"{self.remote}:v2", message="sent 1 of 2")
        self.assertLess(sum(len(r.body) for r in self.bucket.take_requests()), 64 * KIB)
        self.assertEqual(self.assert_pulls(f"{self.remote}@{base}"), base)
        self.assertEqual(self.assert_pulls(f"{self.remote}:v2", CHILD, "--lazy"), child)

    def test_a_lazy_layer_remembers_its_endpoint_but_no_key(self):
        self.make()
        self.push("base", self.remote)
        self.layerfs("pull", "--lazy", self.remote, "base")
        unused = self.front()
        self.assert_same_bytes(self.exported("base", env={"AWS_ENDPOINT_URL": unused.url}), BASE)
        self.assertEqual(unused.requests, [])
        kept = b"".join(path.read_bytes() for path in self.store.glob("partial/*"))
        self.assertIn(b"s3://", kept)
        self.assertNotRegex(kept, b"AKID|secret")

    def test_a_wrong_key_is_named(self):
        self.make()
        self.push("base", self.remote, env={"AWS_SECRET_ACCESS_KEY": "wrong"}, status=1,
                  message="SignatureDoesNotMatch; check the AWS_")
        self.push("base", self.remote, env={"AWS_SECRET_ACCESS_KEY": ""}, status=1, message="set both")

    def test_a_large_layer_goes_in_parts_and_resumes(self):
        data = harness.noise(17 * MIB)
        self.make(data)
        self.bucket.fault = lambda request, answer: (error(400, "BadDigest") if "partNumber=2" in
                                                     request.path else answer())
        self.push("base", self.remote, status=1, message="BadDigest")
        self.assertEqual(self.parts_sent(), ["1", "2"])

        # A completion can fail after its status has been sent.
        late_failure = front.for_the_first(1, lambda *_: error(200, "InternalError"))
        self.bucket.fault = lambda request, answer: (late_failure(request, answer)
                                                     if request.method == "POST" else answer())
        self.push("base", self.remote)
        self.assertEqual(self.parts_sent(), ["2"])
        self.assert_pulls(f"{self.remote}:base", data)


class WithStandIn(BucketTests, RemoteCase):
    def open_bucket(self):
        return self.start(StandIn(self.dir / "s3"))

    def test_a_session_token_is_signed_and_follows_no_redirect(self):
        self.env["AWS_SESSION_TOKEN"] = "secret-token"
        self.make()
        self.push("base", self.remote)
        self.assertEqual({r.headers["X-Amz-Security-Token"] for r in self.bucket.requests},
                         {"secret-token"})
        elsewhere = self.front(self.dir / "s3")
        self.bucket.fault = lambda request, _: Reply(307, {"Location": elsewhere.url + request.path})
        self.assert_pulls(f"{self.remote}:base")
        self.assertTrue(elsewhere.requests)
        for request in elsewhere.requests:
            self.assertNotRegex(str(request.headers), "secret|Authorization")

    def test_an_upload_that_the_server_has_lost_starts_over(self):
        self.make(harness.noise(17 * MIB))
        self.bucket.fault = lambda request, answer: (error(403, "AccessDenied") if "?uploadId" in
                                                     request.path else answer())
        self.push("base", self.remote, status=1, message="AccessDenied")
        self.bucket.fault, self.bucket.uploads = front.behave, {}
        self.parts_sent()
        self.push("base", self.remote)
        self.assertEqual(self.parts_sent(), ["1", "2"])

    def test_a_completion_may_be_refused_cut_short_or_slow(self):
        def slow(request, answer):
            def pieces():
                for _ in range(10):
                    yield b" "
                    time.sleep(0.45)
                yield answer().body
            return Reply(200, {}, pieces())

        faults = [lambda *_: error(400, "InvalidPart"), lambda *_: Reply(200, {}, [b"  "]), slow]
        self.bucket.fault = lambda request, answer: (
            faults.pop(0)(request, answer) if request.method == "POST" and "?uploadId" in request.path
            else answer())
        self.make(harness.noise(17 * MIB))
        self.push("base", self.remote, "--timeout", "2")
        self.assertEqual((faults, self.bucket.uploads), ([], {}))

    def test_a_bucket_with_object_lock_gets_an_md5(self):
        def locked(request, answer):
            md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
            if request.method == "PUT" and request.headers["Content-MD5"] != md5:
                refused.append(request.path)
                return Reply(400, {}, b"<Code>InvalidRequest</Code><Message>Content-MD5</Message>")
            return answer()

        refused, self.bucket.fault = [], locked
        self.make()
        self.push("base", self.remote)
        self.assertEqual(len(refused), 1)

    def test_refusals_that_are_no_missing_key(self):
        self.make()
        for status, code in (409, "OperationAborted"), (400, "IncompleteBody"):
            self.bucket.fault = front.for_the_first(1, lambda *_: error(status, code))
            self.push("base", self.remote)
        for status, code, advice in ((403, "RequestTimeTooSkewed", "clock"), (400, "InvalidToken", "AWS_"),
                                     (403, "InvalidObjectState", "archive")):
            self.bucket.fault = lambda request, answer: (error(status, code) if "/signatures/" in
                                                         request.path else answer())
            self.layerfs("pull", self.remote, "base", status=1, message=f"{code}; .*{advice}")

    def test_a_missing_bucket_and_a_wrong_region(self):
        self.make()
        self.push("base", "s3://absent:v1", status=1, message="NoSuchBucket")
        self.bucket.fault = lambda *_: error(301, "PermanentRedirect")
        self.push("base", self.remote, status=1, message="not in the region eu-west-1")


if __name__ == "__main__":
    harness.main()
