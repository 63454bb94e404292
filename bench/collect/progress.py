"""Show progress, throughput, ETA and memory: a live table on a terminal, else plain lines."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from bench import units
from bench.analysis.steps import Steps, join_ranks
from bench.store.events import STEP, RankEvents
from bench.store.lines import step_row
from bench.wire.events import OffClock

_REDRAW_SECONDS = 0.5
_LINE_SECONDS = 10.0
_BAR_WIDTH = 6


@dataclass(frozen=True)
class RunProgress:
    title: str
    phase: str
    steps: int
    total_steps: int
    samples_per_second: float | None
    eta_seconds: float | None
    host_memory_bytes: int | None
    gpu_memory_bytes: float | None

    def cells(self) -> list[str]:
        memory = [("GPU", self.gpu_memory_bytes), ("host", self.host_memory_bytes)]
        return [
            self.phase,
            f"step {self.steps}/{self.total_steps}" if self.steps else "",
            f"{units.number(self.samples_per_second)} samples/s" if self.samples_per_second else "",
            f"ETA {units.duration(self.eta_seconds)}" if self.eta_seconds else "",
            ", ".join(f"{where} {units.size(size)}" for where, size in memory if size),
        ]

    def brief_cells(self) -> list[str]:
        """The live table has one cell for the phase or the step, and one kind of memory."""
        phase, step, rate, _, memory = self.cells()
        return [step if phase == "training" and step else phase, rate, memory.partition(",")[0]]


@dataclass(frozen=True)
class Forecast:
    """Where the whole experiment stands. Its times are those of `time.monotonic`."""

    stage: str
    stage_ends: float | None = None
    later_seconds: float = 0.0
    deadline: float = math.inf
    may_end_sooner: bool = False

    def text(self, runs: Sequence[RunProgress]) -> str:
        now = time.monotonic()
        left, limit = math.inf, self.deadline - now
        if self.stage_ends:
            # A stage that is late still has to take the steps that its runs have left.
            training = sum(run.eta_seconds or 0 for run in runs)
            left = max(self.stage_ends - now, training) + self.later_seconds
        if math.isinf(seconds := min(left, limit)):
            return self.stage
        bound = "up to" if self.may_end_sooner or not self.stage_ends else "about"
        return f"{self.stage}, {bound} {units.duration(max(seconds, 1))} left in all"


class Follower:
    """Reads the ranks' step events as they are appended."""

    def __init__(
        self, files: Sequence[Path], total_steps: int, untimed: int, done: int = 0
    ) -> None:
        """`done` steps were taken before a restart, and are in none of the files."""
        self._done = done
        self._offsets = dict.fromkeys(files, 0)
        self._ranks = [RankEvents() for _ in files]
        self._total_steps, self._untimed = total_steps, untimed
        self._evaluated_share = 0.0

    def steps(self) -> Steps:
        for path, rank in zip(self._offsets, self._ranks, strict=True):
            rank.steps = np.concatenate([rank.steps, self._new_steps(path, rank)])
        return join_ranks(self._ranks, self._untimed)

    def progress(self, title: str, phase: str, host_memory_bytes: int | None) -> RunProgress:
        steps = self.steps()
        eta = reserved = None
        if len(steps):
            eta = float(steps.eta_seconds(self._total_steps - self._done)[-1])
            reserved = float(np.nan_to_num(steps.table["gpu_reserved_bytes"][-1])) or None
        rate = steps.rate("samples") if steps.table["samples"].all() else None
        if phase == "evaluation":
            phase += f" {self._evaluated_share:.0%}"
        done, total = self._done + len(steps), self._total_steps
        return RunProgress(title, phase, done, total, rate, eta, host_memory_bytes, reserved)

    def _new_steps(self, path: Path, rank: RankEvents) -> np.ndarray:
        lines: list[bytes] = []
        if path.exists():
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                lines = [line for line in file if line.endswith(b"\n")]
        self._offsets[path] += sum(map(len, lines))
        events = [json.loads(line) for line in lines]
        for event in events:
            if event["event"] == "evaluating":
                self._evaluated_share = event["share"]
            elif event["event"] == "off_clock":
                rank.off_clock.append(OffClock(*(event[each.name] for each in fields(OffClock))))
        steps = np.array([step_row(event) for event in events if event["event"] == "step"], STEP)
        steps["step"] -= self._done
        return steps


class _QuietOnBrokenPipe(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True


class Display:
    """Draws only on request, since a refresh thread would take time from the ranks. It ignores a
    closed pipe or terminal, which must not keep an interrupted run from saving its checkpoint."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or _QuietOnBrokenPipe(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._shown_at = time.monotonic()
        self.forecast: Forecast | None = None

    def __enter__(self) -> "Display":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.update(Text())  # or stopping would draw the table again, and erase its height
        with suppress(OSError):
            self._live.stop()

    def say(self, message: str) -> None:
        self._live.update(Text())
        with suppress(OSError):
            self._console.print(Text(units.printable(message)), soft_wrap=True)

    def is_due(self) -> bool:
        interval = _REDRAW_SECONDS if self._console.is_terminal else _LINE_SECONDS
        return time.monotonic() - self._shown_at >= interval

    def show(self, runs: Sequence[RunProgress]) -> None:
        self._shown_at = time.monotonic()
        overall = [self.forecast.text(runs)] if self.forecast else []
        if not self._console.is_terminal:
            for line in [f"{run.title}: {', '.join(filter(None, run.cells()))}" for run in runs]:
                self.say(line)
            for line in overall:
                self.say(line)
            return
        # The last two columns stay free, for the ^C that a terminal echoes.
        rows, width = [run.brief_cells() for run in runs], self._console.width - 3
        room = (
            width - _BAR_WIDTH - sum(max(map(len, cells)) + 2 for cells in zip(*rows, strict=True))
        )
        labels = [run.title.rpartition(" (")[0] or run.title for run in runs]
        names = units.short_names(labels, max(room - 2, 8))
        table = Table.grid(*(Column(no_wrap=True) for _ in range(5)), padding=(0, 2))
        for run, label, cells in zip(runs, labels, rows, strict=True):
            bar = ProgressBar(total=max(run.total_steps, 1), completed=run.steps, width=_BAR_WIDTH)
            table.add_row(Text(units.printable(names[label])), bar, *cells)
        with suppress(OSError):
            self._live.update(Group(table, *map(Text, overall)), refresh=True)
