"""Imports a CSV file of steps, such as simpletransformers' training_progress_scores.csv."""

import csv
from collections.abc import Callable, Mapping
from contextlib import suppress

from bench.errors import BenchError
from bench.importers import cells, columns
from bench.importers.protocol import Importer, LoggedRun
from bench.importers.table_launch import TableLaunch

_HEADER_WITHIN = 50
_LOOK_AHEAD = 500
_MAX_ROW_LENGTH = 2**16
Row = tuple[int, list[str]]
"""A row's line number and its cells."""


class StepTable(Importer):
    format = "CSV of steps (simpletransformers, or your own with --column)"

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        self._line = 0
        self._delimiter, self._mark = "", ""
        self._header: list[str] = []
        self._roles: dict[str, int] = {}
        self._scores: dict[str, int] = {}
        self._buffered: list[Row] = []
        self._unterminated: Row | None = None
        self._launch: TableLaunch | None = None

    def feed(self, text: str) -> None:
        if not self._header and self._line >= _HEADER_WITHIN:
            return
        lines = text.split("\n")
        for index, line in enumerate(lines, 1):
            self._line += index < len(lines) or bool(line)
            if not self._header:
                if self._line > _HEADER_WITHIN:
                    return
                self._try_header(line)
            elif line.strip(" \t,;|:-`") and not line.startswith("#"):
                row = self._line, _split(line, self._delimiter)
                if index == len(lines):
                    self._unterminated = row
                elif [cell.strip() for cell in row[1]] != self._header:
                    self._buffered.append(row)
                    if self._mark or len(self._buffered) >= _LOOK_AHEAD:
                        self._read_buffered()

    def finish(self) -> None:
        if not self._header:
            return
        self._read_buffered()
        if self._unterminated and len(self._unterminated[1]) >= len(self._header):
            with suppress(BenchError):  # the last row may have been cut off
                self._read(self._unterminated, may_be_cut=True)
        if self._launch:
            self._launch.run.status = "completed"

    def _try_header(self, line: str) -> None:
        for delimiter in ",;\t|" if len(line) < _MAX_ROW_LENGTH else "":
            header = [cell.strip() for cell in _split(line, delimiter)]
            roles = columns.find_roles(header, self.columns)
            scores = columns.score_columns(header, roles)
            has_figures = roles.keys() - {"step", "epoch"} or scores
            if roles and (has_figures or columns.vague_clock(header) is not None):
                self._delimiter, self._header = delimiter, header
                self._roles, self._scores = roles, scores
                return

    def _read_buffered(self) -> None:
        if not self._mark:
            self._infer_format(self._buffered)
        for row in self._buffered:
            self._read(row)
        self._buffered.clear()

    def _infer_format(self, rows: list[Row]) -> None:
        """Infer from the first rows the decimal mark and the role of a vaguely named time."""
        mark = cells.decimal_mark((cell for _, row in rows for cell in row), self._delimiter)
        if not mark:
            raise BenchError(
                "Its numbers, such as 1,234 or 1.234, could have a decimal mark or a thousands "
                "mark. Save it with decimal points and without thousands marks."
            )
        self._mark, vague = mark, columns.vague_clock(self._header)
        if vague is not None and not self._roles.keys() & columns.CLOCKS and rows:
            pairs = [
                (step, time)
                for row in rows
                if (step := self._cell(row, self._roles["step"])) is not None
                and (time := self._cell(row, vague, cells.seconds)) is not None
            ]
            steps, times = [step for step, _ in pairs], [time for _, time in pairs]
            self._roles[columns.clock_role(self._header[vague], steps, times)] = vague

    def _cell(
        self, row: Row, column: int | None, read: Callable[[str, str], float | None] = cells.number
    ) -> float | None:
        line, texts = row
        if column is None or column >= len(texts):
            return None
        try:
            return read(texts[column], self._mark)
        except (ValueError, OverflowError):
            raise BenchError(
                f"Line {line} has {texts[column][:40]!r} under {self._header[column]!r}, which is "
                "not a number as the lines before write them. Correct or remove that line."
            ) from None

    def _read(self, row: Row, may_be_cut: bool = False) -> None:
        if any(cell.strip() for cell in row[1][len(self._header) :]):
            raise BenchError(
                f"Line {row[0]} has {len(row[1])} cells, and the header {len(self._header)}. "
                "Quote numbers that have commas, or correct that line."
            )
        figures = {
            role: self._cell(row, column, cells.seconds if role in columns.CLOCKS else cells.number)
            for role, column in self._roles.items()
        }
        step = figures["step"]
        if step is None:
            return
        if not (0 <= step < 1e15 and step.is_integer()):
            raise BenchError(f"Line {row[0]} has the step {step:g}. Correct or remove that line.")
        scores = {}
        for name, column in self._scores.items():
            try:
                if (score := self._cell(row, column)) is not None:
                    scores[name] = score
            except BenchError:
                continue  # the column was chosen by its name alone, so it may hold text
        if self._launch and not may_be_cut:
            self._launch.unwrap_counters(int(step), figures)
        if self._launch and not self._launch.is_continued_by(int(step), figures):
            if may_be_cut:
                return
            if step >= self._launch.last_step:
                raise BenchError(
                    f"On line {row[0]} the time goes back while the steps go on. If it is not the "
                    "time so far, name it with --column step_seconds=NAME."
                )
            resumed = step > self._launch.first_step
            self._launch = TableLaunch(self._new_run(), figures, resumed)
        self._launch = self._launch or TableLaunch(self._new_run(), figures, resumed=False)
        self._launch.add_row(int(step), figures, scores)

    def _new_run(self) -> LoggedRun:
        simple = {"global_step", "train_loss", "eval_loss"} <= set(self._header)
        simple &= not self._roles.keys() & columns.CLOCKS
        run = self.add(LoggedRun("simpletransformers" if simple else "CSV"))
        run.warn("A table does not say whether training finished; its last row counts as the end.")
        return run


def _split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]
