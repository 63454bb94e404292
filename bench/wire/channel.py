"""A rank's line to the launcher, which paces it, and the heartbeat by which it shows progress."""

from __future__ import annotations

import json
import mmap
import socket
from pathlib import Path
from typing import Any


class Channel:
    def __init__(self, descriptor: int) -> None:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        self._file = connection.makefile("rwb")

    def wait(self, problem: str | None = None) -> Any:
        """Say that this rank is idle, and what kept it from its last errand, if anything.

        The answer is a number of steps (0: move on), or an errand's name and arguments.
        """
        return json.loads(self._ask({"problem": problem}))

    def fail(self, message: str, cause: str) -> None:
        """Report an error and wait to be killed.

        Exiting would break the peers' connections, and their errors could hide this one.
        """
        self._ask({"error": message, "cause": cause})

    def _ask(self, report: dict[str, Any]) -> bytes:
        self._file.write(json.dumps(report).encode() + b"\n")
        self._file.flush()
        return self._file.readline()


class Heartbeat:
    """A counter in a mapped file. All ranks count the same points, so the lowest is behind."""

    def __init__(self, path: Path | None = None) -> None:
        memory = mmap.mmap(-1, 8)
        if path:
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 8)
        self._counter = memoryview(memory).cast("Q")

    def beat(self) -> None:
        self._counter[0] += 1
