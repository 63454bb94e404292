"""Another host's ranks of one launch, as the leader sees them. Their files arrive as they grow."""

import base64
import re
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bench.cluster.connection import Connection, ConnectionLost, Message
from bench.launch import interrupts
from bench.launch.local_ranks import Heartbeat, RankFailed

RUN_FILES = re.compile(
    r"events/(rank|host)-\d+\.jsonl|logs/rank-\d+\.log|rank-\d+\.trace\.json\.gz"
)
OUTPUTS = re.compile(r"evaluation-\d+\.npy")
_ANSWER_SECONDS = 15.0


class RemoteRanks:
    def __init__(self, line: Connection, folder: Path, scratch: Path) -> None:
        self._line, self._folder, self._scratch = line, folder, scratch
        self.busy = True
        self.problem: str | None = None
        self._heartbeats: list[Heartbeat] = []

    @property
    def lines(self) -> list[socket.socket]:
        return [self._line.socket]

    def tell(self, kind: str, **fields: Any) -> None:
        with self._reachable():
            self._line.send(kind, **fields)

    def send(self, request: int | list[Any]) -> None:
        self.busy, self.problem = True, None
        self.tell("request", request=request)

    def leave(self) -> None:
        self.busy = True
        self.tell("leave")

    def receive(self, ready: Collection[Any]) -> None:
        with self._reachable():
            while message := self._line.next():
                self._take(message)

    def heartbeats(self) -> list[Heartbeat]:
        return self._heartbeats if self.busy else []

    def stacks(self, first: Sequence[int]) -> dict[int, str]:
        answer = self._ask("stacks", ranks=first)
        return {int(rank): text for rank, text in answer.get("texts", {}).items()}

    def close(self) -> None:
        self._ask("close")

    def _ask(self, kind: str, **fields: Any) -> Message:
        """The launch is ending, so nothing that goes wrong here is raised."""
        with suppress(ConnectionLost):
            self._line.send(kind, **fields)
            while message := self._line.next(_ANSWER_SECONDS):
                if message["kind"] == kind:
                    return message
                with suppress(RankFailed, OSError):
                    self._take(message)
            self._line.give_up(f"it has not answered for {_ANSWER_SECONDS:.0f} s")
        return {}

    def _take(self, message: Message) -> None:
        match message["kind"]:
            case "file":
                self._write(message["name"], message["offset"], base64.b64decode(message["data"]))
            case "heartbeats":
                self._heartbeats = [Heartbeat(*each) for each in message["heartbeats"]]
            case "idle":
                self.busy, self.problem = False, message["problem"]
            case "interrupt":
                interrupts.request()
            case "failed":
                raise RankFailed(f"on {self._line.name}, {message['error']}", message["cause"])

    def _write(self, name: str, offset: int, data: bytes) -> None:
        if not RUN_FILES.fullmatch(name) and not OUTPUTS.fullmatch(name):
            raise RankFailed(f"{self._line.name} sent a file {name!r}, which is no part of a run")
        path = (self._scratch if OUTPUTS.fullmatch(name) else self._folder) / name
        path.parent.mkdir(exist_ok=True)
        with path.open("ab" if offset else "wb") as file:
            file.write(data)

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as error:
            raise RankFailed(str(error), "host_lost") from None
