"""A rank's line to the launcher, which paces it."""

from __future__ import annotations

import json
import socket


class Channel:
    def __init__(self, descriptor: int) -> None:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        self._file = connection.makefile("rwb")

    def wait(self) -> int:
        """Say that this rank is idle, and block until granted that many steps (0: move on)."""
        return int(self._ask(None))

    def fail(self, message: str) -> None:
        """Report an error and wait to be killed.

        Exiting would break the peers' connections, and their errors could hide this one.
        """
        self._ask(message)

    def _ask(self, error: str | None) -> bytes:
        self._file.write(json.dumps(error).encode() + b"\n")
        self._file.flush()
        return self._file.readline()
