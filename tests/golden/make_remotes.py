#!/usr/bin/env python3
"""Usage: make_remotes.py FOLDER

Pushes one snapshot to a registry, a bucket and a directory, and keeps in a new folder what each
then holds. remotes-1/ was made so by the first release, and must never be made again: it stands for
the remotes that people have. tests/e2e/test_golden_remotes.py reads it.
"""

import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
import harness
import servers
from harness import PAGE
from make import run
from registry_client import Repository
from remote_case import working_set
from test_remote_s3 import StandIn

# Too large for a lazy pull to fetch at once.
BASE = hashlib.shake_128(b"base").digest(10 * PAGE)
CHILD = harness.patched(BASE, {PAGE: b"child"})
TOUCHED_PAGES = [1, 3]


def make_snapshot(layerfs, folder, scratch):
    for tag, data, options in ("base", BASE, []), ("child", CHILD, ["--parent", "base", "--image"]):
        (scratch / "memory").write_bytes(data)
        run(*layerfs, "import", scratch / "memory", tag, *options)
    top = min((scratch / "store/layers").iterdir(), key=lambda path: path.stat().st_size)
    (scratch / "store/working-sets" / top.name).write_bytes(working_set(TOUCHED_PAGES))
    run("openssl", "genpkey", "-algorithm", "ed25519", "-out", scratch / "key.pem")
    run("openssl", "pkey", "-in", scratch / "key.pem", "-pubout", "-out", folder / "trusted.pem")
    run(*layerfs, "sign", "child", "--key", scratch / "key.pem")


def save_repository(repository, folder):
    for kind in "tags", "blobs":
        (folder / kind).mkdir(parents=True)
    for tag in repository.tags():
        (folder / "tags" / tag).write_bytes(text := repository.get(f"manifests/{tag}"))
        manifest = json.loads(text)
        for digest in (blob["digest"] for blob in [manifest["config"], *manifest["layers"]]):
            (folder / "blobs" / digest[-64:]).write_bytes(repository.get(f"blobs/{digest}"))


def make_remotes(folder, scratch):
    layerfs = [harness.LAYERFS, "--store", scratch / "store"]
    folder.mkdir()
    make_snapshot(layerfs, folder, scratch)
    run(*layerfs, "push", "child", f"{folder}/directory:v1")
    with StandIn(folder / "bucket") as bucket:
        os.environ.update(servers.S3_ENVIRONMENT, AWS_ENDPOINT_URL=bucket.url)
        run(*layerfs, "push", "child", f"s3://{servers.S3_BUCKET}:v1")
    with servers.Registry(scratch / "registry") as registry:
        run(*layerfs, "push", "child", f"oci://{registry.host}/vm:v1")
        save_repository(Repository(registry.host, "vm"), folder / "registry")


if __name__ == "__main__":
    if len(sys.argv) != 2 or os.path.exists(sys.argv[1]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        environment = servers.client_environment(Path(temporary))
        os.environ.clear()
        os.environ.update(environment)
        make_remotes(Path(sys.argv[1]).resolve(), Path(temporary))
