"""Defines the interface of importers, which are found by entry point, and what they return."""

import json
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Literal

from bench.checksums import text_digest
from bench.errors import BenchError
from bench.store.events import LoggedFigures

MAX_LAUNCHES = 1000
MAX_SCORES = 100
_MAX_POINTS = 2048


class Series:
    """Holds points in order of rising `x`. A long series is thinned evenly, but keeps its end."""

    def __init__(self) -> None:
        self.x, self.y = array("d"), array("d")
        self.thinned = False
        self._stride, self._count = 1, 0

    def __len__(self) -> int:
        return len(self.x)

    def add(self, x: float, y: float | None) -> None:
        """Append a point, or replace the last one if it has the same `x`. An earlier `x`, as when
        several ranks log, is ignored, and so is a value that is not a finite number."""
        if y is None or not is_plausible(y) or not is_plausible(x) or (self.x and x < self.x[-1]):
            return
        if self.x and x == self.x[-1]:
            self.y[-1] = y
            return
        if self.x and (self._count - 1) % self._stride:
            self.x.pop()
            self.y.pop()
        if len(self.x) == _MAX_POINTS:
            self.x, self.y, self._stride = self.x[::2], self.y[::2], 2 * self._stride
            self.thinned = True
        self.x.append(x)
        self.y.append(y)
        self._count += 1

    def accumulate(self, x: float, amount: float) -> None:
        """Extend a running total by `amount`."""
        self.add(x, amount + (self.y[-1] if self else 0))

    def total_at(self, x: float) -> float:
        """Return a running total as it stood at `x`."""
        count = bisect_right(self.x, x)
        return self.y[count - 1] if count else 0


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
    """The training time so far, by step."""
    loss: Series = field(default_factory=Series)
    gpu_memory_bytes: Series = field(default_factory=Series)
    scores: dict[str, Series] = field(default_factory=dict)
    scores_by: Literal["step", "second"] = "step"
    quality: dict[str, float] = field(default_factory=dict)
    """The final scores. SQuAD's have their official names, and tuned ones begin with `best_`."""
    warnings: list[str] = field(default_factory=list)

    def score(self, at: float | None, values: Mapping[str, float]) -> None:
        """Record an evaluation. A score's final value is the one with the highest `at`."""
        for name, value in values.items():
            if at is not None and (earlier := self.scores.get(name)) and at < earlier.x[-1]:
                continue
            if not is_plausible(value):
                self.quality.pop(name, None)
                self.warn("Some scores are not finite, and are left out.")
            elif name in self.quality or len(self.quality) < MAX_SCORES:
                self.quality[name] = value
                if at is not None:
                    self.scores.setdefault(name, Series()).add(at, value)
            else:
                self.warn(f"Only the first {MAX_SCORES} kinds of score are kept.")

    def log_loss(self, step: float, loss: float) -> None:
        self.loss.add(step, loss)
        self.final_loss = loss if is_plausible(loss) else None
        if not is_plausible(loss):
            self.warn("The loss was not finite at some steps, which the chart leaves out.")

    def warn(self, sentence: str) -> None:
        if sentence not in self.warnings:
            self.warnings.append(sentence)

    def digest(self) -> str:
        """Hash what was read, so that one log saved in two ways counts as one run."""
        later = {each.name for each in fields(self) if each.kw_only}  # stored digests lack these
        read = {name: value for name, value in vars(self).items() if name not in later}
        return text_digest([json.dumps(read, default=lambda s: [s.x.tolist(), s.y.tolist()])])


class Importer(ABC):
    """Reads one log format. It is fed every file, and must find no run in other formats.

    It must take time in proportion to the text, keep little of it, and evaluate none of it.
    """

    format: ClassVar[str]
    """The format's name in messages."""
    is_last_resort = False
    """Whether to use this importer only for a file in which no other one finds steps."""
    file_name = ""
    """The name of the file that is being read."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns
        """The user's `--column` arguments, by role."""
        self.runs: list[LoggedRun] = []

    @classmethod
    def files_of(cls, folder: Path) -> list[Path]:
        """If the folder holds one run, list the files to feed, in order. Others are skipped."""
        return []

    @abstractmethod
    def feed(self, text: str) -> None:
        """Read the next whole lines. Colours, prefixes and table bars have been removed."""

    @abstractmethod
    def finish(self) -> None:
        """Complete `runs` at the file's end. Raise BenchError if the file is ambiguous."""

    def add(self, run: LoggedRun) -> LoggedRun:
        """Append a launch to `runs`. The launches before it must be complete."""
        if len(self.runs) >= 2 * MAX_LAUNCHES:
            self.runs = distinct(self.runs)
        self.runs.append(run)
        return run


def distinct(runs: list[LoggedRun]) -> list[LoggedRun]:
    kept = list({run.digest(): run for run in runs}.values())
    if len(kept) > MAX_LAUNCHES:
        raise BenchError(f"It holds more than {MAX_LAUNCHES:,} launches. Split it.")
    return kept


def is_plausible(value: float) -> bool:
    """Tell a usable number from NaN, infinity, or the huge values of a damaged log."""
    return abs(value) < 1e30
