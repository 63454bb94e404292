"""Another host's ranks of one launch, as the coordinator sees them, and the files they send."""

import base64
import re
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.cluster import messages
from bench.cluster.connection import Connection, ConnectionLost
from bench.launch import interrupts
from bench.launch.local_ranks import RankFailed, RankState
from bench.launch.spec import LaunchSpec
from bench.wire.messages import Failed, Idle, Message

RUN_FILES = re.compile(
    r"events/(rank|host)-\d+\.jsonl|logs/rank-\d+\.log"
    r"|rank-\d+\.((step-\d+\.)?trace|ledger)\.json\.gz"
)
OUTPUTS = re.compile(r"evaluation-\d+\.npy")
_ANSWER_SECONDS = 15.0


class RemoteRanks:
    def __init__(
        self, agent: Connection, inboxes: dict[str, deque[Message]], folder: Path, scratch: Path
    ) -> None:
        """`inboxes` has the unread messages of each launch that shares the connection."""
        self._agent, self._folder, self._scratch = agent, folder, scratch
        self._inboxes, self._launch = inboxes, scratch.name
        inboxes[self._launch] = deque()
        self.sockets, self.busy = [agent.socket], True
        self.problem: str | None = None
        self._states: list[RankState] = []

    def start(self, spec: LaunchSpec) -> None:
        config, lockstep = asdict(spec.config), bool(spec.controls.cores)
        self.send(messages.StartRanks(spec.title, spec.label, str(self._folder), config, lockstep))

    def enter(self, phase: str) -> None:
        with self._reachable():
            self._send(messages.EnterPhase(phase))

    def pause(self, paused: bool) -> None:
        with self._reachable():
            self._send(messages.Pause(paused))

    def send(self, request: Message) -> None:
        self.busy, self.problem = True, None
        with self._reachable():
            self._send(request)

    def leave(self) -> None:
        self.send(messages.Leave())

    def receive(self, ready: Collection[Any]) -> None:
        with self._reachable():
            while message := self._next(0):
                self._take(message)

    def states(self) -> list[RankState]:
        return self._states if self.busy else []

    def stacks(self, first: Sequence[int]) -> dict[int, str]:
        answer = self._ask(messages.Stacks({str(rank): "" for rank in first}))
        texts = answer.texts if isinstance(answer, messages.Stacks) else {}
        return {int(rank): text for rank, text in texts.items()}

    def close(self) -> None:
        self._ask(messages.Close())
        del self._inboxes[self._launch]

    def _send(self, message: Message) -> None:
        self._agent.send(messages.ForLaunch.of(self._launch, message))

    def _next(self, seconds: float) -> Message | None:
        inbox, deadline = self._inboxes[self._launch], time.monotonic() + seconds
        while not inbox:
            message = self._agent.next(max(0, deadline - time.monotonic()))
            if not isinstance(message, messages.ForLaunch):
                return message
            self._inboxes.get(message.launch, deque()).append(message.message)
        return inbox.popleft()

    def _ask(self, question: Message) -> Message | None:
        """The launch is ending, so nothing that goes wrong here is raised."""
        with suppress(ConnectionLost):
            self._send(question)
            while message := self._next(_ANSWER_SECONDS):
                if type(message) is type(question):
                    return message
                with suppress(RankFailed, OSError):
                    self._take(message)
            self._agent.give_up(f"it has not answered for {_ANSWER_SECONDS:.0f} s")
        return None

    def _take(self, message: Message) -> None:
        match message:
            case messages.FileChunk(name, offset, data):
                self._write(name, offset, base64.b64decode(data))
            case messages.Progress(states):
                self._states = [RankState(*each) for each in states]
            case Idle(problem):
                self.busy, self.problem = False, problem
            case messages.Interrupt():
                interrupts.request()
            case Failed(error, cause):
                raise RankFailed(f"on {self._agent.name}, {error}", cause)

    def _write(self, name: str, offset: int, data: bytes) -> None:
        if not RUN_FILES.fullmatch(name) and not OUTPUTS.fullmatch(name):
            raise RankFailed(f"{self._agent.name} sent a file {name!r}, which is no part of a run")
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
