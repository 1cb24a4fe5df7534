"""Runs a command while a function decides on each of its file system calls."""

import collections
import contextlib
import socket
import unittest

import harness

PASS, KILL = 0, "kill"
KILLED = 128 + 9
CANNOT_INTERCEPT = 125

Call = collections.namedtuple("Call", "kind path target", defaults=[None])
Outcome = collections.namedtuple("Outcome", "status stdout stderr calls")


def intercepted(case, arguments, decide=lambda calls: PASS, below=None):
    """Runs layerfs. decide() gets the calls so far and returns PASS, KILL or an errno for the last.

    Only calls on the store (or `below` another folder), syncs and writes to standard output count.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = case.spawn(harness.tool("intercept"), theirs.fileno(), harness.LAYERFS,
                             *arguments, pass_fds=[theirs.fileno()])
    calls = []
    # When one thread ends the process, another may still have a call waiting.
    with ours, contextlib.suppress(BrokenPipeError, ConnectionResetError):
        ours.settimeout(harness.TIME_LIMIT)
        while message := ours.recv(16384):
            call = Call(*message.decode(errors="replace").split("\t"))
            verdict = PASS
            in_store = f"{call.path}/".startswith(f"{below or case.store}/")
            if in_store or call[:2] == ("write", "stdout") or call.kind == "sync":
                calls.append(call)
                verdict = decide(calls)
            ours.send(str(verdict).encode(), socket.MSG_NOSIGNAL)
    stdout, stderr = (text.decode() for text in process.communicate(timeout=harness.TIME_LIMIT))
    harness.stop(process)
    if process.returncode == CANNOT_INTERCEPT:
        raise unittest.SkipTest(stderr)
    case.assertNotRegex(stderr, harness.SANITIZER_REPORT)
    return Outcome(process.returncode, stdout, stderr, calls)
