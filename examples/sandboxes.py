#!/usr/bin/env python3
"""A sandbox service for many tenants, which drives layerfs through its JSON alone.

    sandboxes.py QEMU ARGS...      as the template was booted; the store must be mounted

It reads one request from each line of standard input, and answers with one line:

    {"op": "create", "name": "a1", "tenant": "acme", "snapshot": "template"}
    {"op": "ask", "name": "a1", "line": "7"}        a line to the guest's serial port, and its answer
    {"op": "checkpoint", "name": "a1"}
    {"op": "fork", "name": "a1", "child": "a2"}
    {"op": "park", "name": "a1"}                    the next "ask" wakes it
    {"op": "expire", "idle": "30m"}                 all that have had no checkpoint for so long
    {"op": "bill", "tenant": "acme"}

The store is its database: a sandbox is a tag, and a label says whose it is.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
OURS = "--label=service=sandboxes"


class Failure(Exception):
    """Its arguments are a code and a message."""


def layerfs(*arguments: str) -> Json:
    done = subprocess.run(["layerfs", "--json", "--quiet", *arguments], check=False,
                          stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    result: Json = json.loads(done.stdout or "{}")
    if done.returncode != 0:
        error = result.get("error", {"code": "failed", "message": "layerfs was killed"})
        raise Failure(error["code"], error["message"])
    return result


@dataclass
class Sandbox:
    tag: str
    tenant: str
    snapshot: str  # the ID that its tag should name
    qemu: "subprocess.Popen[str]"
    monitor: Path

    def qmp(self, command: str) -> Json:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.monitor))
            for name in "qmp_capabilities", command:
                connection.sendall(json.dumps({"execute": name}).encode())
            replies = (reply for reply in map(json.loads, connection.makefile())
                       if "return" in reply or "error" in reply)
            next(replies)
            return dict(next(replies))

    def save(self, command: str) -> Json:
        """If someone else has moved the tag, this is a conflict and overwrites nothing."""
        self.snapshot = layerfs(command, f"--qmp={self.monitor}", f"--if-tag={self.snapshot}", OURS,
                                f"--label=tenant={self.tenant}", self.tag)["id"]
        return {"id": self.snapshot}

    def stop(self) -> None:
        self.qemu.terminate()
        self.qemu.communicate()


class Service:
    def __init__(self, qemu: list[str], folder: Path) -> None:
        self.qemu, self.folder = qemu, folder
        self.running: dict[str, Sandbox] = {}

    def find(self, name: str) -> Sandbox:
        if name not in self.running:
            raise Failure("not_found", f"no sandbox {name!r}")
        return self.running[name]

    def create(self, name: str, tenant: str, snapshot: str) -> Json:
        tag, snapshot = f"sandbox.{name}", layerfs("show", "--", snapshot)["id"]
        # Of two requests for one name, even to two services, one wins.
        layerfs("tag", "--if-tag=none", OURS, f"--label=tenant={tenant}", snapshot, tag)
        monitor = Path(tempfile.mkdtemp(dir=self.folder), "qmp")
        qemu = subprocess.Popen(
            ["layerfs", "restore", snapshot, "--", *self.qemu,
             "-serial", "stdio", "-qmp", f"unix:{monitor},server=on,wait=off"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        sandbox = Sandbox(tag, tenant, snapshot, qemu, monitor)
        while qemu.poll() is None:
            try:
                if sandbox.qmp("query-status")["return"]["running"]:
                    self.running[name] = sandbox
                    return {"id": snapshot}
            except (OSError, StopIteration):
                pass
            time.sleep(0.01)
        layerfs("rm", tag)
        raise Failure("failed", f"QEMU ended with status {qemu.returncode}")

    def ask(self, name: str, line: str) -> Json:
        sandbox = self.find(name)
        assert sandbox.qemu.stdout
        sandbox.qmp("cont")
        print(line, file=sandbox.qemu.stdin, flush=True)
        return {"answer": sandbox.qemu.stdout.readline().strip()}

    def checkpoint(self, name: str) -> Json:
        return self.find(name).save("capture")

    def fork(self, name: str, child: str) -> Json:
        return self.create(child, self.find(name).tenant, self.checkpoint(name)["id"])

    def park(self, name: str) -> Json:
        return self.find(name).save("park")

    def expire(self, idle: str) -> Json:
        tags = layerfs("rm", OURS, f"--older-than={idle}")["removed"]
        names = [tag.removeprefix("sandbox.") for tag in tags]
        for name in self.running.keys() & names:
            self.running.pop(name).stop()
        return {"expired": names, "freed_bytes": layerfs("gc")["bytes"]}

    def bill(self, tenant: str) -> Json:
        """The template is everyone's, so a tenant pays for what only its snapshots hold."""
        usage = layerfs("du", OURS, f"--label=tenant={tenant}")
        return {"bytes": usage["own_bytes"] + usage["held_bytes"]}

    def answer(self, line: str) -> Json:
        operations: list[Callable[..., Json]] = [self.create, self.ask, self.checkpoint, self.fork,
                                                 self.park, self.expire, self.bill]
        try:
            request = dict(json.loads(line))
            return {call.__name__: call for call in operations}[request.pop("op")](**request)
        except Failure as failure:
            code, message = failure.args
        except (KeyError, TypeError, ValueError) as error:
            code, message = "usage", f"bad request: {error!r}"
        except OSError as error:
            code, message = "unreachable", str(error)
        return {"error": {"code": code, "message": message}}


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="sandboxes-") as folder:
        service = Service(sys.argv[1:], Path(folder))
        try:
            for line in filter(str.strip, sys.stdin):
                print(json.dumps(service.answer(line)), flush=True)
        finally:
            for sandbox in service.running.values():
                sandbox.stop()


if __name__ == "__main__":
    main()
