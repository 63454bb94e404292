"""JSON messages between two hosts' benches. Nothing that arrives is ever run as code."""

import json
import select
import socket
from collections import deque
from typing import Any

SILENCE_SECONDS = 45
"""After this long without an answer the kernel gives a connection up."""

Message = dict[str, Any]


class LineLost(Exception):
    pass


class Line:
    def __init__(self, connection: socket.socket, name: str) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 10),
            (socket.TCP_KEEPINTVL, 5),
            (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket, self.name = connection, name
        self.lost: str | None = None
        """Why, once it is."""
        self._partial = b""
        self._messages: deque[Message] = deque()

    def send(self, kind: str, **fields: Any) -> None:
        self._require()
        try:
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        except OSError as error:
            self.give_up(error.strerror or str(error))
        self._require()

    def next(self, seconds: float | None = 0) -> Message | None:
        """None if nothing has come within `seconds`."""
        while not self._messages:
            self._require()
            if not select.select([self.socket], [], [], seconds)[0]:
                return None
            self._read()
        return self._messages.popleft()

    def give_up(self, why: str) -> None:
        self.lost = self.lost or why

    def _read(self) -> None:
        try:
            data = self.socket.recv(2**20)
            *lines, self._partial = (self._partial + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
            if not all(isinstance(each, dict) and "kind" in each for each in messages):
                raise ValueError("it is no bench")
        except (OSError, ValueError) as error:
            self.give_up(getattr(error, "strerror", None) or str(error))
            return
        self._messages += messages
        if not data:
            self.give_up("its bench has ended")

    def _require(self) -> None:
        if self.lost:
            raise LineLost(f"{self.name} is lost: {self.lost}")
