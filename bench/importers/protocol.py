"""What an importer is given, and what it finds. Importers are found by entry point."""

import json
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from bench.checksums import text_digest
from bench.errors import BenchError
from bench.store.events import LoggedFigures

MOST_LAUNCHES = 1000
MOST_SCORES = 100
_MOST_POINTS = 2048
_LARGEST = 1e30


class Series:
    """Values at rising positions. A long one is thinned evenly, and keeps its last point."""

    def __init__(self) -> None:
        self.x, self.y = array("d"), array("d")
        self.thinned = False
        self._stride, self._count = 1, 0

    def __len__(self) -> int:
        return len(self.x)

    def add(self, x: float, y: float | None) -> None:
        """An earlier position, as when several ranks log, is passed over, and so is a value that
        is not a number. The last position takes the new value."""
        if y is None or not is_figure(y) or not is_figure(x) or (self.x and x < self.x[-1]):
            return
        if self.x and x == self.x[-1]:
            self.y[-1] = y
            return
        if self.x and (self._count - 1) % self._stride:
            self.x.pop()
            self.y.pop()
        if len(self.x) == _MOST_POINTS:
            self.x, self.y, self._stride = self.x[::2], self.y[::2], 2 * self._stride
            self.thinned = True
        self.x.append(x)
        self.y.append(y)
        self._count += 1


@dataclass
class _Identity:
    stack: str
    job: str | None = None
    """The model's name, if the log has it. Runs of one job are charted together."""
    status: Literal["completed", "interrupted", "failed"] = "interrupted"


@dataclass
class LoggedRun(LoggedFigures, _Identity):
    """Holds what a log says about one launch. A field that the log does not give stays None.

    The fields come in the order `_Identity`, `LoggedFigures`, then those below. Positional
    arguments and the digests of stored runs depend on that order.
    """

    seconds: Series = field(default_factory=Series)
    """Training time so far, by step."""
    loss: Series = field(default_factory=Series)
    gpu_memory_bytes: Series = field(default_factory=Series)
    scores: dict[str, Series] = field(default_factory=dict)
    scores_by: Literal["step", "second"] = "step"
    quality: dict[str, float] = field(default_factory=dict)
    """The final scores. SQuAD's take the official names, and tuned ones begin with `best_`."""
    warnings: list[str] = field(default_factory=list)

    def score(self, at: float | None, values: Mapping[str, float]) -> None:
        """An evaluation. Each name's final value is that of the latest position."""
        for name, value in values.items():
            if at is not None and (earlier := self.scores.get(name)) and at < earlier.x[-1]:
                continue
            if not is_figure(value):
                self.quality.pop(name, None)
                self.warn("Some scores are not finite, and are left out.")
            elif name in self.quality or len(self.quality) < MOST_SCORES:
                self.quality[name] = value
                if at is not None:
                    self.scores.setdefault(name, Series()).add(at, value)
            else:
                self.warn(f"Only the first {MOST_SCORES} kinds of score are kept.")

    def log_loss(self, step: float, loss: float) -> None:
        self.loss.add(step, loss)
        self.final_loss = loss if is_figure(loss) else None
        if not is_figure(loss):
            self.warn("The loss was not finite at some steps, which the chart leaves out.")

    def warn(self, sentence: str) -> None:
        if sentence not in self.warnings:
            self.warnings.append(sentence)

    def digest(self) -> str:
        """Of what was read, so that one log saved in two ways is one run."""
        return text_digest([json.dumps(vars(self), default=lambda s: [s.x.tolist(), s.y.tolist()])])


class Importer(ABC):
    """Reads one format. Every importer is fed every file, and finds no run in what is not its own.

    It must take time in proportion to the text, keep little of it, and evaluate none of it.
    """

    format: ClassVar[str]
    """Its name in messages."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns
        """The user's `--column` arguments, by role."""
        self.runs: list[LoggedRun] = []

    @classmethod
    def files_of(cls, folder: Path) -> list[Path]:
        """If this folder is one run, the files to feed, in order. The rest of it is passed over."""
        return []

    @abstractmethod
    def feed(self, text: str) -> None:
        """Take the next whole lines, cleaned of colours, prefixes and table bars."""

    @abstractmethod
    def finish(self) -> None:
        """The file has ended: complete `runs`. Raise BenchError if it is this format's, but
        ambiguous."""

    def add(self, run: LoggedRun) -> LoggedRun:
        """Append a launch. Those before it must be complete."""
        if len(self.runs) >= 2 * MOST_LAUNCHES:
            self.runs = distinct(self.runs)
        self.runs.append(run)
        return run


def distinct(runs: list[LoggedRun]) -> list[LoggedRun]:
    kept = list({run.digest(): run for run in runs}.values())
    if len(kept) > MOST_LAUNCHES:
        raise BenchError(f"It holds more than {MOST_LAUNCHES:,} launches. Split it.")
    return kept


def is_figure(value: float) -> bool:
    return math.isfinite(value) and abs(value) < _LARGEST
