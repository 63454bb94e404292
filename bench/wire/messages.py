"""What the launcher asks of a rank, and what the rank answers. Each message is one line of JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

Cause = Literal["error", "task", "out_of_memory", "killed", "hang", "host_lost", "disk_full"]
"""Why a run failed. The first three would happen again, and the others come from outside."""


@dataclass(frozen=True)
class Message:
    def encode(self) -> bytes:
        return json.dumps({"kind": type(self).__name__, **asdict(self)}).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for a line that is not one of the subclasses of Message."""
    kinds = {kind.__name__: kind for kind in Message.__subclasses__()}
    fields = json.loads(line)
    try:
        return kinds[fields.pop("kind")](**fields)
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is no bench") from None


@dataclass(frozen=True)
class Train(Message):
    steps: int


@dataclass(frozen=True)
class Proceed(Message):
    """Moves the rank to its next stage: out of the training loop, to its last events, and out."""


@dataclass(frozen=True)
class Evaluate(Message):
    """Has the rank predict its share of the evaluation data."""


@dataclass(frozen=True)
class SaveCheckpoint(Message):
    folder: str
    step: int


@dataclass(frozen=True)
class ExportModel(Message):
    folder: str


RankRequest = Train | Proceed | Evaluate | SaveCheckpoint | ExportModel


@dataclass(frozen=True)
class Idle(Message):
    problem: str | None = None
    """Why the last request could not be met, if the run can go on all the same."""


@dataclass(frozen=True)
class Failed(Message):
    error: str
    cause: Cause


@dataclass(frozen=True)
class FirstStep(Message):
    """A process of a user's script has taken its first step, and is now an idle rank."""

    rank: int
    workers: int
    pid: int


@dataclass(frozen=True)
class Ended(Message):
    """A script's rank is exiting by itself."""

    crashed: bool
