"""Turns rows of named cells into runs. Tables, event files and matched lines all give such rows."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from bench.errors import BenchError
from bench.importers import cells, columns
from bench.importers.protocol import MAX_LAUNCHES, Importer, LoggedRun
from bench.importers.table_launch import Figures, TableLaunch

_LOOK_AHEAD = 500
_MAX_COLUMNS = 2000


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]


class StepRows(Importer):
    """A subclass splits its format into rows, and passes each one to `take`."""

    stack = ""
    delimiter = ""
    """Only a format that has a delimiter can have a decimal comma."""

    def __init__(self, given: Mapping[str, str]) -> None:
        super().__init__(given)
        self.layout = columns.Layout([], {})
        self._buffered: list[Row] = []
        self._mark, self._from_zero, self._stamps = "", False, cells.Stamps()
        self._launches: dict[tuple[str, ...], TableLaunch] = {}
        self._writers: dict[tuple[str, ...], tuple[int, int, int]] = {}
        self._rank: str | None = None
        self._arm: tuple[str, ...] = ()
        self._arm_cells: dict[int, Mapping[str, str]] = {}
        """The cells that tell each run's arm from the others, by the run's `id`."""

    def add_columns(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self.layout.names]
        if new and len(self.layout.names) < _MAX_COLUMNS:
            self.layout = columns.Layout([*self.layout.names, *new], self.columns)

    def take(self, row: Row) -> None:
        self._buffered.append(row)
        if self._mark or len(self._buffered) >= _LOOK_AHEAD:
            self.flush()

    def flush(self) -> None:
        if not self._mark and self._buffered:
            self._infer_format(self._buffered)
        for row in self._buffered:
            self.read(row)
        self._buffered.clear()

    def finish(self) -> None:
        self.flush()
        for launch in self._launches.values():
            launch.finish(is_last=True)
        arms = [self._arm_cells.get(id(run), {}) for run in self.runs]
        for run, arm in zip(self.runs, arms, strict=True):
            differing = {k: v for k, v in arm.items() if any(o.get(k, v) != v for o in arms)}
            words = (f"{k}={v}" if v[:1].isdigit() else v for k, v in differing.items())
            run.stack = " ".join(words)[:80] or run.stack
        stacks = [run.stack for run in self.runs]
        self.runs.sort(key=lambda run: stacks.index(run.stack))

    def _infer_format(self, rows: list[Row]) -> None:
        """Infer from the first rows the decimal mark, the kind of time and the first step."""
        texts = (cell for row in rows for cell in row.cells.values())
        if not (mark := cells.decimal_mark(texts, self.delimiter) if self.delimiter else "."):
            raise BenchError(
                "Its numbers, such as 1,234 or 1.234, could have a decimal mark or a thousands "
                "mark. Save it with decimal points and without thousands marks."
            )
        self._mark, roles = mark, self.layout.roles

        def by_step(name: str | None) -> list[tuple[float, float]]:
            read = cells.number if name == roles.get("loss") else cells.Stamps().read
            pairs = ((self._cell(r, roles.get("step")), self._cell(r, name, read)) for r in rows)
            return [(step, y) for step, y in pairs if step is not None and y is not None]

        steps = [step for step, _ in by_step(roles.get("step"))]
        if len(steps) > 2 and all(earlier > later for earlier, later in pairwise(steps)):
            raise BenchError("Its steps run backwards. Sort it with the oldest row first.")
        if "timestamp" in roles and not by_step(roles["timestamp"]) and self.layout.vague_clock:
            roles["timestamp"] = self.layout.vague_clock  # a date, with its time in another column
        if (vague := self.layout.vague_clock) and not roles.keys() & columns.CLOCKS:
            self.columns = {**self.columns, columns.clock_role(vague, by_step(vague)): vague}
            self.layout = columns.Layout(self.layout.names, self.columns)
        self._stamps = cells.Stamps(by_step(self.layout.roles.get("timestamp")))
        # Lightning counts from 0, so logging every 50 steps gives the steps 49, 99 and so on.
        logged = {int(step) + 1 for step, _ in by_step(roles.get("loss")) if 0 <= step < 1e15}
        is_lightning = roles.get("loss", "").endswith(("_step", "_epoch"))
        self._from_zero |= gcd(*logged) >= 5 and (len(logged) > 1 or is_lightning)

    def _cell(
        self, row: Row, name: str | None, read: Callable[[str, str], float | None] = cells.number
    ) -> float | None:
        text = row.cells.get(name) if name is not None else None
        try:
            return read(text, self._mark) if text else None
        except (ValueError, OverflowError):
            fix = "Split it at the header in" if text in self.layout.names else "Correct or remove"
            raise BenchError(
                f"Line {row.line} has {str(text)[:40]!r} under {name!r}, which is not a "
                f"{'number' if read is cells.number else 'time'} as the lines before write them. "
                f"{fix} that line."
            ) from None

    def read(self, row: Row, may_be_cut: bool = False) -> None:
        readers = dict.fromkeys(columns.CLOCKS, cells.seconds) | {"timestamp": self._stamps.read}
        found = {
            role: value
            for role, name in self.layout.roles.items()
            if (value := self._cell(row, name, readers.get(role, cells.number))) is not None
        }
        scores = {}
        for name in self.layout.scores:
            with suppress(BenchError):  # the column was chosen by its name, so it may hold text
                if (score := self._cell(row, name)) is not None:
                    scores[name[:60]] = score
        part = next(filter(None, map(row.cells.get, ("split", "phase", "mode", "stage"))), "")
        if part.lower().startswith(("val", "eval", "test", "dev")) and "loss" in found:
            scores[f"{part[:20]}_loss"] = found.pop("loss")
        self._rank = self._rank or row.cells.get("rank")
        if (row.cells.get("rank") or self._rank) != self._rank:
            return  # the other ranks take the same steps
        if "step" not in found or not (scores or found.keys() - {"step", "epoch", "workers"}):
            return
        if not (0 <= (step := found["step"]) < 1e15 and step.is_integer()):
            raise BenchError(f"Line {row.line} has the step {step:g}. Correct or remove that line.")
        self._place(row, Figures(int(step), found, scores), may_be_cut)

    def _refuse_two_writers(self, step: int, line: int) -> None:
        """A restart takes its lost steps again. Another writer leaps to where it had left off."""
        latest, left_at, leaps = self._writers.get(self._arm, (step, step, 0))
        if (leaps := leaps + (latest < left_at < step)) > 1:
            raise BenchError(
                f"By line {line} its steps have twice gone back and leapt forward again, so two "
                "launches were appending to it at once. Split it, with a file for each launch."
            )
        self._writers[self._arm] = step, latest if step < latest else left_at, leaps

    def _place(self, row: Row, figures: Figures, may_be_cut: bool) -> None:
        """Add the row to its arm's launch, or start a launch with it."""
        arm = {name: row.cells.get(name, "").strip() for name in self.layout.arms}
        self._arm = tuple(arm.values()) if any(arm.values()) else self._arm
        launch = self._launches.get(self._arm)
        if launch and not may_be_cut:
            launch.unwrap_counters(figures)
        if "loss" in figures.by_role:
            self._refuse_two_writers(figures.step, row.line)
        if not launch or not launch.is_continued_by(figures, row.line):
            if launch and may_be_cut:
                return
            if len(self._launches) > MAX_LAUNCHES:
                raise BenchError(f"It holds more than {MAX_LAUNCHES:,} arms. Split it.")
            # A setting that changes just where the steps start again is the mark of another arm.
            changed = launch.changed_settings(row.cells) if launch else {}
            resumed = bool(launch and not changed and figures.step > launch.first_step)
            run = LoggedRun(self.stack, resumed=resumed)
            new = self._launches[self._arm] = TableLaunch(run, self.layout, self._from_zero)
            if launch:
                new.deferred, launch.deferred = launch.deferred, []
                launch.finish(is_last=bool(changed))
                before = self._arm_cells[id(launch.run)]
                self._arm_cells[id(launch.run)] = {**changed, **before}
                arm |= {name: row.cells.get(name, "") for name in [*before, *changed]}
            self._arm_cells[id(self.add(run))], launch = arm, new
        launch.add_row(figures, row.cells)
