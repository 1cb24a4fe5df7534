"""A full pull against curl, and a guest's first answer from remotes near and far."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import rows
import harness
import servers
from guest_images import REQUESTS
from qemu_guest import Guest, Image
from qemu_rows import NEW_REQUEST, answered_since, serve

FAR_MS = 20
KNOWN_REQUEST = 0


@contextlib.contextmanager
def far_away(server):
    """Yields the host and port of the same server, FAR_MS away."""
    relay = subprocess.Popen([sys.executable, "-B", Path(__file__).with_name("delay.py"),
                              str(server.port), str(FAR_MS)], stdout=subprocess.PIPE)
    try:
        yield f"127.0.0.1:{int(relay.stdout.readline())}"
    finally:
        harness.stop(relay)


def emptied(store):
    shutil.rmtree(store, ignore_errors=True)
    store.mkdir()
    (store / "format").write_text("layerfs-store 1\n")
    rows.layerfs(store, "ls")
    os.sync()
    return store


def pull_rows(scratch, origin, web):
    files = [path.relative_to(origin) for area in ("layers", "snapshots", "tags")
             for path in (origin / area).iterdir()]

    def curl_and_verify(store):
        rows.run("curl", "-sf", *(word for file in files
                                  for word in ("-o", store / file, f"{web.url}/{file}")))
        rows.layerfs(store, "verify")

    store = scratch / "host"
    samples = rows.rounds({
        "pull": lambda: rows.milliseconds(rows.layerfs, emptied(store), "pull", web.url, "guest"),
        "curl": lambda: rows.milliseconds(curl_and_verify, emptied(store)),
    })
    rows.emit("full pull from nginx", "ms", samples["pull"], "curl, then layerfs verify",
              samples["curl"], 1.3)


class Restores:
    """Each method returns the milliseconds until a restored guest has answered."""

    def __init__(self, scratch, kind="python"):
        self.image, self.scratch, self.fetched = Image(kind), scratch, []

    def restore(self, mount):
        return Guest.restore(self.image, mount / "tags/guest/memory", mount / "tags/guest/state")

    def learn(self, store, scale=1):
        with rows.mounted(store, self.scratch / "mnt") as mount, self.restore(mount) as clone:
            serve(clone, count=REQUESTS * scale)

    def from_store(self, store, *pull, request=NEW_REQUEST):
        """With `pull`, the clock starts before a pull with these arguments."""
        sets = rows.learnt(store)
        rows.evict(store)
        with rows.mounted(store, self.scratch / "mnt") as mount:
            start = time.perf_counter()
            if pull:
                rows.layerfs(store, "pull", *pull, "guest")
            taken = answered_since(start, lambda: self.restore(mount), request)
        rows.cold(store, sets)
        return taken

    def after_lazy_pull(self, remote, **options):
        store = emptied(self.scratch / "host")
        rows.layerfs(store, "pull", "--lazy", remote, "guest")
        taken = self.from_store(store, **options)
        self.fetched.append(sum(path.stat().st_blocks * 512 for path in store.glob("*/*")))
        return taken

    def with_pull(self, *arguments):
        return self.from_store(emptied(self.scratch / "host"), *arguments)


def restore_rows(restores, origin, near, far, far_web):
    samples = rows.rounds({
        "local": functools.partial(restores.from_store, origin),
        "nginx": functools.partial(restores.after_lazy_pull, far_web),
        "registry": functools.partial(restores.after_lazy_pull, far),
        "local, again": functools.partial(restores.from_store, origin, request=KNOWN_REQUEST),
        "nginx, again": functools.partial(restores.after_lazy_pull, far_web, request=KNOWN_REQUEST),
        **{(remote, *mode): functools.partial(restores.with_pull, *mode, remote)
           for remote in (near, far) for mode in ((), ("--lazy",))},
    })
    for name in "registry", "nginx":
        rows.emit(f"QEMU's first answer, lazy, {name} {FAR_MS} ms away", "ms", samples[name],
                  "from a local store", samples["local"], 1.3)
    rows.emit("the same, to a request that was learnt from", "ms", samples["nginx, again"],
              "from a local store", samples["local, again"], 1.3)
    for remote, distance in (near, 0), (far, FAR_MS):
        rows.emit(f"lazy pull and first answer, {distance} ms away", "ms",
                  samples[remote, "--lazy"], "the same with a full pull", samples[remote,])
    rows.emit("fetched by the first answer, lazy", "MiB", [size / harness.MIB for size in restores.fetched],
              "the stored snapshot", [rows.stored_bytes(origin) / harness.MIB], 1 / 3)


def large_row(images, scratch):
    scratch.mkdir()
    origin, restores = scratch / "origin", Restores(scratch, "large")
    rows.layerfs(origin, "import", images / "large.mem", "guest", "--add", f"state={images}/large.state")
    restores.learn(origin, 10)
    rows.layerfs(origin, "push", "guest", scratch / "served")
    with servers.Nginx(scratch / "nginx", scratch / "served") as web, far_away(web) as far:
        samples = rows.rounds({"local": functools.partial(restores.from_store, origin),
                               "lazy": functools.partial(restores.after_lazy_pull, f"http://{far}")})
    rows.emit(f"ten times the data: QEMU's first answer, lazy, nginx {FAR_MS} ms away", "ms",
              samples["lazy"], "from a local store", samples["local"], 1.3)


def measure(images, scratch):
    environment = servers.client_environment(scratch)
    os.environ.clear()
    os.environ.update(environment)
    origin, restores = scratch / "origin", Restores(scratch)
    rows.layerfs(origin, "import", images / "base.mem", "guest", "--add", f"state={images}/base.state")
    restores.learn(origin)
    rows.layerfs(origin, "push", "guest", scratch / "served")

    with servers.Nginx(scratch / "nginx", scratch / "served") as web, far_away(web) as far_web, \
            servers.Registry(scratch / "registry") as registry, far_away(registry) as far_registry:
        rows.layerfs(origin, "push", "guest", f"oci://{registry.host}/guest")
        pull_rows(scratch, scratch / "served", web)
        restore_rows(restores, origin, f"oci://{registry.host}/guest", f"oci://{far_registry}/guest",
                     f"http://{far_web}")
    large_row(images, scratch / "large")


if __name__ == "__main__":
    rows.main(measure)
