"""A rank's end of its connection to the launcher, and the heartbeat that shows its progress."""

import mmap
import socket
from pathlib import Path

from bench.wire.messages import Failed, Idle, Message, decode


class Channel:
    def __init__(self, descriptor: int) -> None:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        self._file = connection.makefile("rwb")

    def wait(self, problem: str | None = None) -> Message:
        """Reports that this rank is idle, and returns the launcher's next request."""
        return self.exchange(Idle(problem))

    def fail(self, failure: Failed) -> None:
        """Reports an error and waits to be killed.

        Exiting would break the other ranks' connections, and their errors could hide this one.
        """
        self.send(failure)
        self._file.readline()

    def exchange(self, message: Message) -> Message:
        self.send(message)
        return decode(self._file.readline())

    def send(self, message: Message) -> None:
        self._file.write(message.encode())
        self._file.flush()


class Heartbeat:
    """A counter in a mapped file. All ranks beat at the same points, so the lowest is behind."""

    def __init__(self, path: Path | None = None) -> None:
        memory = mmap.mmap(-1, 8)
        if path:
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 8)
        self._counter = memoryview(memory).cast("Q")

    def beat(self) -> None:
        self._counter[0] += 1
