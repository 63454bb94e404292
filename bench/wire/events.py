"""The events that the launcher and the ranks record, and the JSON Lines file that holds them.

Steps and samples come by the thousand and are read as tables, whose columns bench.store lists.
"""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["completed", "running", "failed", "interrupted"]


@dataclass(frozen=True)
class Start:
    rank: int
    host: int
    pid: int
    gpu_uuid: str | None
    threads: int
    cores: list[int]
    weights_digest: str


@dataclass(frozen=True)
class Probed:
    """What the parity probe did and saw in one step, beyond that step's own event."""

    step: int
    loss_factor: float
    received_norms: dict[str, float] | None = None
    loss_weights: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class OffClock:
    """A script evaluated or saved during this step. The step's own times leave that out."""

    step: int
    evaluation_seconds: float
    checkpoint_seconds: float


@dataclass(frozen=True)
class Helped:
    """By this step, a script had threads, processes or streams that may work in the background."""

    step: int


@dataclass(frozen=True)
class LeftInEval:
    """The first step that a script trained after `eval()`, having trained in training mode."""

    step: int


@dataclass(frozen=True)
class Waited:
    """How long a script's training thread was blocked, outside backward passes and updates."""

    step: int
    seconds: float


@dataclass(frozen=True)
class Inherited:
    """A script started from what an earlier launch had left behind."""

    file: str | None
    """None means that its optimizer already had a state."""


@dataclass(frozen=True)
class Trained:
    weights_digest: str
    conduct: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peaks:
    host_bytes: int | None
    gpu_reserved_bytes: int | None
    gpu_allocated_bytes: int | None
    flops_per_second: float | None = None


class PeaksSoFar(Peaks):
    """The peaks at a checkpoint, which a resumed run would otherwise lose."""


@dataclass(frozen=True)
class Phase:
    name: str
    t: float
    """The seconds since launch, without the time in which other arms had their turns."""


@dataclass(frozen=True)
class Quality:
    scores: dict[str, int | float]


@dataclass(frozen=True)
class Evaluation(Quality):
    step: int


@dataclass(frozen=True)
class Checkpoint:
    step: int
    t: float


@dataclass(frozen=True)
class Resumed:
    step: int
    """The step of the checkpoint, or 0 if the run started again."""
    alone: bool = False
    """Whether a lockstep run went on without the other arms at the same step."""


@dataclass(frozen=True)
class End:
    status: Status
    t: float
    error: str | None = None
    cause: str | None = None


class EventFile:
    """Appends each event in one write, so that a kill loses at most one."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)

    def record(self, event: Any) -> None:
        """Writes one of the classes above, under its name in snake case."""
        self.write(re.sub(r"\B([A-Z])", r"_\1", type(event).__name__).lower(), **asdict(event))

    def write(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}, separators=(",", ":"))
        data = line.encode() + b"\n"
        whole = self._file.tell()
        try:
            while data:  # a disk that fills up accepts part of a write without an error
                data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(whole)  # so that the next event starts on a line of its own
            self._file.seek(whole)
            raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
