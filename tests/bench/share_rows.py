"""What `layerfs share` saves and what it costs, under a static, jailed and filtered VMM."""

import contextlib
import time

import rows
from harness import MIB, prose
from jailed import JailedVmm, cached_bytes, private_bytes, scattered

SIZE = 256 * MIB


def ram_of(store, scratch, tags, share):
    with rows.mounted(store, scratch / "mnt") as mnt, contextlib.ExitStack() as stack:
        vmms = [stack.enter_context(JailedVmm(mnt / "tags" / tag / "memory", scratch / "jail"))
                for tag in tags]
        for vmm in vmms:
            vmm.ask("t")
            if share:
                rows.layerfs(store, "share", "--pid", vmm.pid)
                vmm.ask("t")
        private = sum(private_bytes(vmm.pid, vmm.address, vmm.size) for vmm in vmms)
        return (cached_bytes(mnt) + private) / MIB


def longest_stop(store, scratch):
    """As a thread sees it that does nothing but read the clock, with every page resident."""
    with JailedVmm(scratch / "mnt/tags/runs/memory", scratch / "jail", "spin") as vmm:
        vmm.ask("t")
        time.sleep(0.05)
        vmm.ask("g")
        rows.layerfs(store, "share", "--pid", vmm.pid)
        return vmm.ask("g") / 1000


def measure(_, scratch):
    store, image, base = scratch / "store", scratch / "image", prose(SIZE // 2) + prose(SIZE // 2, 1)
    siblings = [f"sibling{n}" for n in range(8)]
    (scratch / "jail").mkdir()
    image.write_bytes(base)
    rows.layerfs(store, "import", image, "base")
    for seed, tag in enumerate([*siblings, "runs"]):
        image.write_bytes(scattered(base, 1000 if tag == "runs" else 669, seed))
        rows.layerfs(store, "import", image, tag, "--parent", "base")

    rows.emit("eight siblings after share", "MiB", [ram_of(store, scratch, siblings, True)],
              "eight clones", [ram_of(store, scratch, siblings[:1] * 8, False)], 1.1)
    with rows.mounted(store, scratch / "mnt"):
        stops = [longest_stop(store, scratch) for _ in range(rows.ROUNDS)]
    rows.emit("longest stop of share, 1,000 runs", "ms", stops, "allowed", [5], 1)


rows.main(measure)
