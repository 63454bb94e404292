"""Fork untimed ranks from one process that has imported torch, which spares seconds each.

Timed ranks always start afresh: forks share a memory layout, and an interval needs launches that
share nothing.
"""

import atexit
import ctypes
import json
import os
import socket
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from bench.launch import process
from bench.launch.controls import Controls
from bench.launch.environment import Environment

_PR_SET_CHILD_SUBREAPER = 36


class Forked:
    """A child of this process, by adoption."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        code = self._reap(0)
        assert code is not None
        return code

    def _reap(self, flags: int) -> int | None:
        if self._code is None:
            pid, status = os.waitpid(self.pid, flags)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code


@dataclass
class _Parent:
    key: object
    child: process.Child
    line: socket.socket
    start_seconds: float = 0.0


_parents: list[_Parent] = []


def start(
    call: process.Call, log: IO[bytes], variables: Mapping[str, str], descriptor: int
) -> process.Child:
    """As process.start_call, which it falls back on. The call's third argument is `descriptor`."""
    if not (parent := _parent(call.python, variables)):
        return process.start_call(call, log, variables, descriptor)
    _adopt_orphans(True)
    try:
        order = json.dumps(call.as_json()).encode()
        socket.send_fds(parent.line, [order], [log.fileno(), descriptor])
        pid = int(parent.line.recv(64))
    except (OSError, ValueError):
        release()
        return process.start_call(call, log, variables, descriptor)
    finally:
        _adopt_orphans(False)
    process.end_with_bench(pid)
    return Forked(pid)


def warm_up(environment: Environment, controls: Controls) -> float:
    """The seconds that a forked rank is spared, which a timed one will take."""
    parent = _parent(environment.python, controls.variables | dict(environment.variables))
    return parent.start_seconds if parent else 0.0


@atexit.register
def release() -> None:
    """Before anything is timed, so that it has the machine's memory to itself."""
    while _parents:
        parent = _parents.pop()
        parent.line.close()
        process.kill(parent.child)


def _parent(python: str, variables: Mapping[str, str]) -> _Parent | None:
    key = (python, dict(variables), dict(os.environ))
    if _parents and _parents[0].key == key:
        return _parents[0]
    release()
    began = time.monotonic()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        serving = process.Call(python, "bench.worker.forking:serve", [theirs.fileno()])
        child = process.start_call(serving, subprocess.DEVNULL, variables, theirs.fileno())
    _parents.append(_Parent(key, child, ours))
    if not ours.recv(64):  # a fresh rank will then say what is wrong
        release()
        return None
    _parents[0].start_seconds = time.monotonic() - began
    return _parents[0]


def _adopt_orphans(on: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)
