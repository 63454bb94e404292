"""Parses numbers and times as the spreadsheets of different countries write them."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone

from bench.importers import values
from bench.importers.scanning import CLOCK

_EMPTY = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_SPACERS = re.compile(r"(?<=\d)[ '\u2019\u202f_](?=\d{3})")
_TENSOR = re.compile(r"[\w.]{1,20}+\(([^,()]*+)[^()]*+\)")
_CLOCK = re.compile(CLOCK)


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
    text = cell.strip()
    if mark == "." and text[-1:].isdigit() and "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    if text.lower() in _EMPTY:
        return None
    if wrapped := _TENSOR.fullmatch(text):
        return float(wrapped[1])
    text = _SPACERS.sub("", text.replace("\u2212", "-"))
    other = "." if mark == "," else ","
    if other in text and not re.fullmatch(_grouped(other), text.partition(mark)[0]):
        raise ValueError(cell)
    return float(text.replace(other, "").replace(mark, "."))


def seconds(cell: str, mark: str) -> float | None:
    """Parse a number of seconds, a clock such as 1:02:03, or an ISO date and time."""
    text = cell.strip()
    if ":" not in text:
        value = number(text, mark)
        return value / 1000 if value and value > 1e11 else value  # Unix time in milliseconds
    if _CLOCK.fullmatch(text):
        return values.clock_seconds(text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
