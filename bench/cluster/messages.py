"""What the coordinator and an agent tell each other, beside the ranks' own requests and answers."""

from dataclasses import dataclass
from typing import Any

from bench.wire.messages import Message, decode


@dataclass(frozen=True)
class Challenge(Message):
    """The coordinator's first message: random text, for the agent to sign with the secret."""

    text: str


@dataclass(frozen=True)
class Hello(Message):
    node: int
    nodes: int
    name: str
    challenge: str
    proof: str


@dataclass(frozen=True)
class Welcome(Message):
    proof: str
    """The coordinator's answer to the agent's challenge."""


@dataclass(frozen=True)
class ForLaunch(Message):
    """Carries a message to or from one of the launches, of which lockstep keeps several alive."""

    launch: str
    line: str

    @classmethod
    def of(cls, launch: str, message: Message) -> "ForLaunch":
        return cls(launch, message.encode().decode())

    @property
    def message(self) -> Message:
        return decode(self.line.encode())


@dataclass(frozen=True)
class Pause(Message):
    """Has the agent stop its ranks for another arm's turn, or let them go on."""

    paused: bool


@dataclass(frozen=True)
class HostPlan(Message):
    """An agent's answer once it has planned the experiment for itself."""

    essentials: dict[str, Any]
    host: dict[str, Any]


@dataclass(frozen=True)
class Exit(Message):
    """The sender's last message. From an agent, it means that its host refuses the experiment."""

    code: int
    text: str


@dataclass(frozen=True)
class Interrupt(Message):
    """The agent has received a signal, which the coordinator is to treat as its own."""


@dataclass(frozen=True)
class StartRanks(Message):
    title: str
    label: str
    folder: str
    config: dict[str, Any]
    lockstep: bool


@dataclass(frozen=True)
class EnterPhase(Message):
    name: str


@dataclass(frozen=True)
class Progress(Message):
    states: list[Any]
    """The fields of a RankState for each rank that is at work."""


@dataclass(frozen=True)
class FileChunk(Message):
    name: str
    offset: int
    base64: str


@dataclass(frozen=True)
class Stacks(Message):
    """Asks for these ranks' stack traces, and comes back with the texts filled in."""

    texts: dict[str, str]


@dataclass(frozen=True)
class Leave(Message):
    """Has the agent's ranks exit in good order."""


@dataclass(frozen=True)
class Close(Message):
    """Has the agent kill its ranks, and comes back after their last files."""
