"""Every release pulls what the first one pushed, and can push on top of it."""

import shutil
import sys

import harness
import servers
from registry_client import Repository
from remote_case import RemoteCase
from test_remote_s3 import StandIn

sys.path.append(str(harness.SOURCE / "tests/golden"))
from make_remotes import CHILD, TOUCHED_PAGES

GOLDEN = harness.SOURCE / "tests/golden/remotes-1"


class FirstRelease(RemoteCase):
    def assert_serves(self, place):
        trust = "--trust", GOLDEN / "trusted.pem"
        pinned = self.assert_pulls(f"{place}:v1", CHILD, *trust)
        self.assert_pulls(f"{place}@{pinned}", CHILD, "--lazy", *trust)
        self.assertTrue(list(self.store.glob("partial/*")))
        self.assertTrue((self.store / "images" / pinned).exists())
        memory, = self.json("show", "pulled")["files"]
        self.assertEqual(memory["working_set"]["pages"], len(TOUCHED_PAGES))

        private, public = self.make_key("new")
        self.layerfs("sign", "pulled", "--key", private)
        self.layerfs("push", "pulled", f"{place}:v2", message="sent 0 of 2")
        for key in public, trust[1]:
            self.assert_pulls(f"{place}:v2", CHILD, "--trust", key)

    def test_a_directory(self):
        shared = shutil.copytree(GOLDEN / "directory", self.dir / "shared")
        self.assert_serves(shared)

    def test_a_directory_keeps_what_a_moved_tag_named(self):
        shared = shutil.copytree(GOLDEN / "directory", self.dir / "shared")
        self.layerfs("pull", "--lazy", f"{shared}:v1", "lazy")
        self.make()
        self.push("base", f"{shared}:v1")
        self.layerfs("--store", shared, "gc")
        self.assert_same_bytes(self.exported("lazy"), CHILD)

    def test_a_bucket(self):
        bucket = self.start(StandIn(shutil.copytree(GOLDEN / "bucket", self.dir / "s3")))
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=bucket.url)
        self.assert_serves(f"s3://{servers.S3_BUCKET}")

    def test_a_registry(self):
        host = self.registry().host
        repository = Repository(host, "vm")
        for blob in GOLDEN.glob("registry/blobs/*"):
            repository.put_blob(blob.read_bytes())
        for tag in GOLDEN.glob("registry/tags/*"):
            repository.put_manifest(tag.read_bytes(), tag.name)
        self.assert_serves(f"oci://{host}/vm")


if __name__ == "__main__":
    harness.main()
