"""The tests of the S3 back end, against SeaweedFS."""

import shutil
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
import harness
import servers
from remote_case import RemoteCase
from test_remote_push import BucketPushers
from test_remote_s3 import BucketTests
from test_remote_upkeep import BucketUpkeep


class OnSeaweed(RemoteCase):
    @classmethod
    def setUpClass(cls):
        # Debian has none. e2e/test_remote_s3.py runs the same tests against a stand-in.
        if not shutil.which("weed"):
            harness.skip_optional("weed is not installed")
        folder = cls.enterClassContext(tempfile.TemporaryDirectory(prefix="seaweed-"))
        cls.seaweed = cls.enterClassContext(servers.Seaweed(Path(folder)))

    def open_bucket(self):
        return self.front(self.seaweed.port)


class Upkeep(BucketUpkeep, OnSeaweed):
    def put(self, key, text):
        self.assertTrue(self.seaweed.put(f"/{self.dir.name}/a%20b%2Bc/{key}", "-d", text))

    def test_a_listing_of_more_than_one_page(self):
        self.make()
        self.push("base", f"{self.remote}:v1")
        self.put(f"layers/{'0' * 60}[1000-2100]", "x")
        self.assertEqual(self.collect()["layers"], 1101)
        self.assertEqual(self.collect()["layers"], 0)
        self.assert_pulls(f"{self.remote}:v1")


class Seaweed(BucketTests, BucketPushers, OnSeaweed):
    def test_keys_that_the_server_no_longer_knows_are_asked_for_again(self):
        self.make()
        self.push("base", self.remote)
        for name, key in ("old", "REVOKED"), ("new", servers.S3_KEY):
            self.file(name, json.dumps({"Version": 1, "AccessKeyId": key,
                                        "SecretAccessKey": servers.S3_SECRET}).encode())
        self.file("aws/config", b"[default]\ncredential_process = sh -c 'cat old; cp new old'")
        self.env.update(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
        self.bucket.take_requests()
        self.assert_pulls(f"{self.remote}:base")
        self.assertIn("REVOKED", self.bucket.requests[0].headers["Authorization"])


if __name__ == "__main__":
    harness.main()
