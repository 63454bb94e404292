"""Logs that no secret reaches: a program's output goes through a pipe, and is redacted on its way.

Each log has a process of its own, log_filter.py. A thread would make the program wait whenever
bench is busy.
"""

import fcntl
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from bench import redaction

_PIPE_BYTES = 2**20
_START = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from bench.launch.log_filter import main; main(int(sys.argv[1]))"
)


@dataclass(frozen=True)
class _Filter:
    child: subprocess.Popen[bytes]
    requests: Connection


_filters: dict[Path, _Filter] = {}
"""Launches may start in several threads, so loops go over a copy."""


@contextmanager
def open_log(path: Path) -> Iterator[IO[bytes]]:
    """Yields the output to start a program with. The log goes on for as long as that writes."""
    redaction.remember("", os.environ)
    for log, each in _filters.copy().items():
        if each.child.poll() is not None and _filters.pop(log, None) is not None:
            each.requests.close()
    path.parent.mkdir(parents=True, exist_ok=True)
    reading, writing = os.pipe()
    ours, theirs = multiprocessing.Pipe()
    with os.fdopen(writing, "wb") as output:
        with suppress(PermissionError):  # this user has too many large pipes
            fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with os.fdopen(reading, "rb") as source, path.open("wb") as file, theirs:
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(theirs.fileno())],
                stdin=source,
                stdout=file,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        _filters[path] = _Filter(child, ours)
        ours.send(redaction.known)
        ours.recv_bytes()  # its start must not fall into a time that is measured
        yield output


def catch_up(path: Path) -> bytes:
    """Waits until the file has the output so far. Returns the rest, redacted: a line that is not
    finished, or the last lines if the disk is full."""
    if not (found := _filters.get(path)):
        return b""
    try:
        found.requests.send_bytes(b"")
        return found.requests.recv_bytes()
    except (EOFError, OSError):  # it has written everything, and ended
        found.child.wait()
        return b""


def catch_up_all(folder: Path) -> None:
    for path in _filters.copy():
        if path.is_relative_to(folder):
            catch_up(path)
