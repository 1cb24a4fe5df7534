"""The tests of encrypted remotes, against SeaweedFS."""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
import harness
import servers
from test_remote_encrypted import Encrypted, EveryRemote


class Seaweed(EveryRemote, Encrypted):
    # These push in the clear too, which the others would find on the one server.
    test_a_wrong_or_missing_key_is_its_own_error = None
    test_tenants_share_a_public_base_and_nothing_else = None

    @classmethod
    def setUpClass(cls):
        if not shutil.which("weed"):
            harness.skip_optional("weed is not installed")
        cls.stored = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="seaweed-")))
        cls.seaweed = cls.enterClassContext(servers.Seaweed(cls.stored))

    def open_remote(self):
        self.relay = self.front(self.seaweed.port)
        self.env.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=self.relay.url)
        self.remote = f"s3://{servers.S3_BUCKET}/{self.dir.name}"


if __name__ == "__main__":
    harness.main()
