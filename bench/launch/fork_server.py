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
from bench.launch.spec import LaunchSpec

_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class _Server:
    key: object
    child: process.Child
    connection: socket.socket
    start_seconds: float = 0.0


_servers: list[_Server] = []


def start(
    call: process.Call, log: IO[bytes], variables: Mapping[str, str], descriptor: int
) -> process.Child:
    """Forks the call, whose third argument is `descriptor`. Failing that, starts it afresh."""
    if not (server := _server(call.python, variables)):
        return process.start_call(call, log, variables, descriptor)
    _adopt_orphans(True)
    try:
        request = json.dumps(call.as_json()).encode()
        socket.send_fds(server.connection, [request], [log.fileno(), descriptor])
        pid = int(server.connection.recv(64))
    except (OSError, ValueError):
        release()
        return process.start_call(call, log, variables, descriptor)
    finally:
        _adopt_orphans(False)
    process.end_with_bench(pid)
    return process.Descendant(pid)


def warm_up(spec: LaunchSpec) -> float:
    """Returns the seconds of start-up that a forked rank is spared and a timed one will take."""
    server = _server(spec.environment.python, spec.variables)
    return server.start_seconds if server else 0.0


@atexit.register
def release() -> None:
    """Ends the fork server, so that a timed launch has the machine's memory to itself."""
    while _servers:
        server = _servers.pop()
        server.connection.close()
        process.kill(server.child)


def _server(python: str, variables: Mapping[str, str]) -> _Server | None:
    key = (python, dict(variables), dict(os.environ))
    if _servers and _servers[0].key == key:
        return _servers[0]
    release()
    began = time.monotonic()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        serving = process.Call(python, "bench.worker.forking:serve", [theirs.fileno()])
        child = process.start_call(serving, subprocess.DEVNULL, variables, theirs.fileno())
    _servers.append(_Server(key, child, ours))
    if not ours.recv(64):  # a fresh rank will then say what is wrong
        release()
        return None
    _servers[0].start_seconds = time.monotonic() - began
    return _servers[0]


def _adopt_orphans(on: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)
