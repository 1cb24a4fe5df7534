"""What one host fetches from a registry."""

import os

import rows
import harness
import servers
from front import Front
from qemu_rows import NEW_REQUEST
from remote_rows import Restores, emptied

LATER_REQUESTS = range(NEW_REQUEST + 1, NEW_REQUEST + 51)


def measure(images, scratch):
    environment = servers.client_environment(scratch)
    os.environ.clear()
    os.environ.update(environment)
    origin, restores = scratch / "origin", Restores(scratch)
    rows.layerfs(origin, "import", images / "base.mem", "guest", "--add", f"state={images}/base.state")
    restores.learn(origin)
    rows.layerfs(origin, "import", images / "clone.mem", "child", "--parent", "guest")

    with servers.Registry(scratch / "registry") as registry, Front(registry.port) as relay:
        def emit(name):
            rows.emit(f"traffic: {name}", "MiB", [sum(r.sent for r in relay.requests) / harness.MIB],
                      "the flat memory file", [(images / "base.mem").stat().st_size / harness.MIB])

        for tag in "guest", "child":
            rows.layerfs(origin, "push", tag, f"oci://{registry.host}/guest")
        remote, store = f"oci://{relay.host}/guest", emptied(scratch / "host")
        rows.layerfs(store, "pull", remote, "guest")
        emit("a full pull")
        relay.take_requests()
        rows.layerfs(store, "pull", remote, "child")
        emit("a child, on a host with its base")

        relay.take_requests()
        rows.layerfs(emptied(store), "pull", "--lazy", remote, "guest")
        emit("a lazy pull, with the working set")
        with rows.mounted(store, scratch / "mnt") as mount, restores.restore(mount) as clone:
            clone.request(NEW_REQUEST)
            emit("that, and the answer to a new request")
            for request in LATER_REQUESTS:
                clone.request(request)
            emit(f"that, and {len(LATER_REQUESTS)} more")


if __name__ == "__main__":
    rows.main(measure)
