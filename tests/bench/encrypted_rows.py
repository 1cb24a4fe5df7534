"""What encryption adds to a push, and to a guest's first answer after a lazy pull."""

import functools
import itertools
import os
import shutil

import rows
import servers
from remote_rows import FAR_MS, Restores, far_away

LIMIT = 1.15


def measure(images, scratch):
    environment = servers.client_environment(scratch)
    os.environ.clear()
    os.environ.update(environment)
    origin, restores, numbers = scratch / "origin", Restores(scratch), itertools.count()
    rows.layerfs(origin, "import", images / "base.mem", "guest", "--add", f"state={images}/base.state")
    restores.learn(origin)
    rows.layerfs(origin, "keygen", scratch / "secret")
    secret = "--secret", scratch / "secret"

    def push(to_registry, *how):
        """To a remote that is new, from a store that remembers no other."""
        for note in (origin / "partial").iterdir():
            note.unlink()
        folder = scratch / f"remote{next(numbers)}"
        with servers.Registry(folder) as registry:
            os.sync()
            taken = rows.milliseconds(rows.layerfs, origin, "push", "guest", *how,
                                      f"oci://{registry.host}/guest" if to_registry else folder / "store")
        shutil.rmtree(folder)
        return taken

    for name, to_registry in ("a registry", True), ("a directory", False):
        samples = rows.rounds({"encrypted": functools.partial(push, to_registry, *secret),
                               "plain": functools.partial(push, to_registry, "--declassify")})
        rows.emit(f"encrypted push to {name}", "ms", samples["encrypted"], "in the clear",
                  samples["plain"], LIMIT)

    with servers.Registry(scratch / "registry") as registry, far_away(registry) as far:
        rows.layerfs(origin, "push", "guest", f"oci://{registry.host}/encrypted", *secret)
        rows.layerfs(origin, "push", "guest", f"oci://{registry.host}/plain", "--declassify")
        for host, distance in (registry.host, 0), (far, FAR_MS):
            restore = functools.partial(restores.with_pull, "--lazy")
            samples = rows.rounds({"encrypted": functools.partial(restore, f"oci://{host}/encrypted", *secret),
                                   "plain": functools.partial(restore, f"oci://{host}/plain")})
            rows.emit(f"encrypted lazy pull and first answer, {distance} ms away", "ms",
                      samples["encrypted"], "in the clear", samples["plain"], LIMIT)


if __name__ == "__main__":
    rows.main(measure)
