"""Parses numbers and times as the spreadsheets of different countries write them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial

from dateutil.parser import parse as parse_date

from bench import units
from bench.errors import BenchError
from bench.importers.scanning import CLOCK

_EMPTY = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_SPACERS = re.compile(r"(?<=\d)[ '\u2019\u202f_](?=\d{3})")
_TENSOR = re.compile(r"[\w.]{1,20}+\(([^,()]*+)[^()]*+\)")
_CLOCK = re.compile(CLOCK)
_DATE_ALONE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}")
_EPOCH = datetime(1970, 1, 1)


def _grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})++"


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Find the decimal mark. Return None if only ambiguous cells, such as 1,234, have a mark."""
    ambiguous = False
    for cell in (_SPACERS.sub("", cell.strip()) for cell in cells):
        for mark in ".,":
            if re.fullmatch(_grouped(mark), cell):
                if cell.count(mark) > 1:
                    return "." if mark == "," else ","
                ambiguous |= mark == "," or delimiter == ";"
            elif re.fullmatch(
                rf"[-+]?[\d.,]*?\d?{re.escape(mark)}\d++(?:[eE][-+]?\d++)?%?", cell[:60]
            ):
                return mark
    return None if ambiguous else "."


def number(cell: str, mark: str) -> float | None:
    """Parse a cell. Return None if it is empty, and raise ValueError if it is not a number."""
    if (text := cell.strip()).lower() in _EMPTY:
        return None
    if wrapped := _TENSOR.fullmatch(text):
        return float(wrapped[1])
    text = _SPACERS.sub("", text.replace("\u2212", "-"))
    other = "." if mark == "," else ","
    if other in text and not re.fullmatch(_grouped(other), text.partition(mark)[0]):
        raise ValueError(cell)
    return float(text.replace(other, "").replace(mark, "."))


def seconds(cell: str, mark: str) -> float | None:
    """Parse a duration: a number of seconds, 1:02:03 or 1h 2m 3s."""
    spelt = units.seconds_in(cell.strip())
    return number(cell, mark) if spelt is None else spelt


class Stamps:
    """Reads a column of moments as seconds. Only their differences are used."""

    def __init__(self, by_step: Sequence[tuple[float, float]] = ()) -> None:
        self._readings: list[float] = []
        self._seconds, self._unit = 0.0, 1
        if len(by_step) > 1 and 30_000 < by_step[0][1] < 70_000:  # a spreadsheet's day, or seconds
            (first, began), (last, ended) = min(by_step), max(by_step)
            if 0.001 <= (pace := (ended - began) / max(1, last - first)) < 0.01:
                raise BenchError(
                    f"Its time stamps, such as {began}, could count a spreadsheet's days or "
                    "seconds. Save them as dates with times."
                )
            self._unit = 86400 if 0 < pace < 0.001 else 1

    def read(self, cell: str, mark: str) -> float | None:
        text = cell.strip()
        if _DATE_ALONE.fullmatch(text):
            return None
        if ":" not in text or _CLOCK.fullmatch(text):
            value = seconds(text, mark)
            if value and value > 1e11:  # Unix time in milliseconds
                return value / 1000
            return value and value * (1 if ":" in text else self._unit)
        with suppress(ValueError):
            return _unix(datetime.fromisoformat(text))
        # 05/06 can be either order. A log's rows are close in time, which settles it or not.
        parse = partial(parse_date, text, default=_EPOCH, tzinfos=lambda _, offset: offset or 0)
        readings = [_unix(parse(dayfirst=order)) for order in (False, True)]
        gaps = {new - old for new, old in zip(readings, self._readings, strict=False)}
        near = gaps if len(gaps) < 2 else {gap for gap in gaps if abs(gap) < 20 * 86400}
        if gaps and len(near) != 1:
            raise BenchError(f"In {text!r} the day or the month could be first. Write YYYY-MM-DD.")
        self._seconds = self._seconds + min(near) if gaps else readings[0]
        self._readings = readings
        return self._seconds


def _unix(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
