"""The tests of the S3 back end, against SeaweedFS."""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
import harness
import servers
from remote_case import RemoteCase
from test_remote_s3 import BucketTests


class Seaweed(BucketTests, RemoteCase):
    @classmethod
    def setUpClass(cls):
        # Debian has none. e2e/test_remote_s3.py runs the same tests against a stand-in.
        if not shutil.which("weed"):
            harness.skip_optional("weed is not installed")
        folder = cls.enterClassContext(tempfile.TemporaryDirectory(prefix="seaweed-"))
        cls.seaweed = cls.enterClassContext(servers.Seaweed(Path(folder)))

    def open_bucket(self):
        return self.front(self.seaweed.port)


if __name__ == "__main__":
    harness.main()
