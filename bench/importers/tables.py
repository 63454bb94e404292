"""Splits tables of steps into rows: CSV files and JSON Lines."""

import csv
import json
import re
from collections.abc import Mapping
from contextlib import suppress

from bench.errors import BenchError
from bench.importers import columns
from bench.importers.rows import Row, StepRows
from bench.jobs.load import flatten

_HEADER_WITHIN = 50
_MAX_ROW_LENGTH = 2**16


class StepTable(StepRows):
    format = "CSV of steps (simpletransformers, or your own with --column)"
    stack = "CSV"

    def __init__(self, given: Mapping[str, str]) -> None:
        super().__init__(given)
        self._line = 0
        self._header: list[str] = []
        self._by_run: dict[str, dict[str, int]] = {}
        """The position of each named column. A W&B chart has a set of columns for each run."""
        self._unterminated: list[str] = []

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
                cells = _split(line, self.delimiter)
                if index == len(lines):
                    self._unterminated = cells
                elif [cell.strip() for cell in cells] != self._header:
                    for row in self._rows(cells):
                        self.take(row)

    def finish(self) -> None:
        self.flush()
        if len(self._unterminated) >= len(self._header) > 0:
            with suppress(BenchError):  # the last row may have been cut off
                for row in self._rows(self._unterminated):
                    self.read(row, may_be_cut=True)
        super().finish()

    def _try_header(self, line: str) -> None:
        for delimiter in ",;\t|" if len(line) < _MAX_ROW_LENGTH and line[:1] != "{" else "":
            header = [cell.strip() for cell in _split(line, delimiter)]
            by_run, given = columns.split_by_run(self._named(header), self.columns)
            names = [name for own in by_run.values() for name in own] + ["run"] * ("" not in by_run)
            if (layout := columns.Layout(names, given)).has_steps and len(header) > 1:
                layout.check(given)
                self.delimiter, self._header, self._by_run = delimiter, header, by_run
                self.layout, self.columns = layout, given
                simple = {"global_step", "train_loss", "eval_loss"} <= set(header)
                if simple and not layout.roles.keys() & columns.CLOCKS:
                    self.stack = "simpletransformers"
                return

    def _named(self, header: list[str]) -> list[str]:
        """TensorBoard exports any scalar as `Value`, and puts its tag in the file's name."""
        if header != ["Wall time", "Step", "Value"] or "Value" in self.columns.values():
            return header
        if not (tag := re.search(r"tag[-_](.+?)\.csv", self.file_name)):
            raise BenchError(
                "TensorBoard's export does not say what its Value is. Add --column loss=Value or "
                "--column score=Value, or import the event file."
            )
        return [*header[:2], tag[1]]

    def _rows(self, cells: list[str]) -> list[Row]:
        if cells[0].strip().lower() in ("total", "totals", "grand total"):  # a spreadsheet's sums
            return []
        if any(cell.strip() for cell in cells[len(self._header) :]):
            raise BenchError(
                f"Line {self._line} has {len(cells)} cells, and the header {len(self._header)}. "
                "Quote numbers that have commas, or correct that line."
            )
        return [
            Row(self._line, {"run": run} | {k: cells[n] for k, n in own.items() if n < len(cells)})
            for run, own in self._by_run.items()
        ]


class JsonLines(StepRows):
    format = "JSON Lines of steps (LLaMA-Factory, ms-swift, or your own with --column)"
    stack = "JSON Lines"
    is_last_resort = True
    _line = _objects = _damaged = 0

    def feed(self, text: str) -> None:
        for line in text.splitlines():
            if self._objects > _HEADER_WITHIN and "step" not in self.layout.roles:
                return
            self._line += 1
            if line.startswith("{") and len(line) < _MAX_ROW_LENGTH:
                try:
                    self.take_object(self._line, json.loads(line.rstrip(", ")))
                except (ValueError, RecursionError):  # a line that is only cut off is normal
                    self._damaged = self._damaged or (self._line if line.endswith("}") else 0)

    def take_object(self, line: int, values: Mapping[str, object]) -> None:
        flat = flatten(values, joint="/")  # as in train/loss
        cells = {name: str(value) for name, value in flat.items() if value is not None}
        if both := cells.pop("global_step/max_steps", None):  # as ms-swift writes them
            cells["global_step"], _, cells["max_steps"] = both.partition("/")
        self._objects += 1
        self.add_columns(cells)
        if "step" in self.layout.roles:
            self.take(Row(line, cells))

    def finish(self) -> None:
        if self.layout.has_steps:
            self.layout.check(self.columns)
            super().finish()
        if self._damaged and self.runs:
            self.runs[-1].warn(f"Lines that are not JSON are left out, first {self._damaged}.")


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]
