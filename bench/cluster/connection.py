"""The connection between the coordinator and an agent. Nothing that arrives is ever run as code."""

import math
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from bench import units
from bench.wire.messages import Message, decode

SILENCE_SECONDS = 45
"""After this long without an answer the kernel gives a connection up."""
FROZEN_SECONDS = 300.0
"""A frozen bench's kernel still answers, so each bench also beats. The limit is long because
loading a library from a slow file system holds up every thread."""
MESSAGE_BYTES = 2**23
_BEAT_SECONDS = 5.0


class ConnectionLost(Exception):
    pass


class Connection:
    def __init__(self, connection: socket.socket, name: str, limit: int = MESSAGE_BYTES) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 10),
            (socket.TCP_KEEPINTVL, 5),
            (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket, self.name, self.limit = connection, name, limit
        self.lost: str | None = None
        """The reason why the connection was lost, once it has been."""
        self._partial = b""
        self._messages: deque[Message] = deque()
        self._sending = threading.Lock()
        self._unanswered_beats = 0
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, message: Message) -> None:
        self._require()
        try:
            with self._sending:
                self.socket.sendall(message.encode())
        except OSError as error:
            self.give_up(error.strerror or str(error))
        self._require()

    def next(self, seconds: float | None = 0) -> Message | None:
        """Returns None if nothing has come within `seconds`."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while not self._messages:
            self._require()
            left = max(deadline - time.monotonic(), 0)
            if select.select([self.socket], [], [], min(left, _BEAT_SECONDS))[0]:
                self._read()
            elif self._unanswered_beats * _BEAT_SECONDS > FROZEN_SECONDS:
                self.give_up(f"its bench has been frozen for {units.duration(FROZEN_SECONDS)}")
            elif not left:
                return None
        return self._messages.popleft()

    def send_last(self, message: Message) -> None:
        """Sends the last message, to a bench that may have gone already."""
        with suppress(ConnectionLost, OSError):
            self.send(message)
            self.socket.shutdown(socket.SHUT_WR)
            while self.next(1):  # unread data would make the close discard the message
                pass

    def give_up(self, why: str) -> None:
        self.lost = self.lost or why

    def _beat(self) -> None:
        """Silence is counted in our own beats, so hosts that were suspended together go on."""
        with suppress(OSError, ValueError):  # the socket has been closed
            ending = select.poll()
            ending.register(self.socket, select.POLLRDHUP)
            # A beat to an ended bench would break the connection before its Exit is read.
            while not ending.poll(1000 * _BEAT_SECONDS) and not self.lost:
                self._unanswered_beats += 1
                with self._sending:
                    self.socket.sendall(b"\n")

    def _read(self) -> None:
        self._unanswered_beats = 0
        try:
            data = self.socket.recv(2**20)
            *lines, self._partial = (self._partial + data).split(b"\n")
            if max(map(len, [*lines, self._partial])) > self.limit:
                raise ValueError(f"it sent a message of more than {units.size(self.limit)}")
            messages = [decode(line) for line in lines if line]
        except (OSError, ValueError, RecursionError) as error:
            self.give_up(getattr(error, "strerror", None) or str(error))
            return
        self._messages += messages
        if not data:
            self.give_up("its bench has ended")

    def _require(self) -> None:
        if self.lost:
            raise ConnectionLost(f"{self.name} is lost: {self.lost}")
