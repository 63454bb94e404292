"""Read CSV, TSV, JSON Lines or Parquet into rows of cells. The content tells the format."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from bench.errors import BenchError
from bench.textfile import as_text, open_bytes, parquet_rows, parse_json

_FORMATS = "Give CSV, TSV, JSON Lines or Parquet, with one example per row."
_MOST_TITLE_LINES = 10
_SPREADSHEET_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class Table(NamedTuple):
    names: list[str]
    """Empty for CSV and TSV, whose first row may or may not be a header."""
    rows: list[list[Any]]


def read_table(path: Path, label_names: Collection[str]) -> Table:
    """A header is known by one of `label_names`, and any title above it is left out."""
    with open_bytes(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            return _from_records(list(parquet_rows(file.read(), path)), path)
        text = as_text(file).read()
    if "\0" in text or not text.strip():
        raise BenchError(f"{path} is empty or not text. {_FORMATS}")
    if re.match(r"\s*\[\s*\{", text):
        return _from_records(parse_json(text, path), path)
    if re.match(r'\s*\{\s*"', text):
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        return _from_records([parse_json(line, f"{path}, line {n},") for n, line in lines], path)
    return Table([], _delimited(_without_title(text, label_names), path))


def _from_records(records: list[Any], path: Path) -> Table:
    if not records or not all(isinstance(record, dict) for record in records):
        raise BenchError(f"{path} holds no rows with named fields. {_FORMATS}")
    names = list(dict.fromkeys(name for record in records for name in record))
    return Table(names, [[record.get(name) for name in names] for record in records])


def _without_title(text: str, label_names: Collection[str]) -> str:
    """Its lines become empty, so that the others keep their numbers."""
    for number, line in enumerate(text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]):
        cells = re.split("[,;\t]", _SPREADSHEET_QUOTED.sub(_as_one_cell, line[:10_000]))
        if len(filled := [cell.strip().lower() for cell in cells if cell.strip()]) > 1:
            is_header = not set(filled).isdisjoint(label_names)
            return "\n" * number + text.split("\n", number)[-1] if is_header else text
    return text


def _as_one_cell(quoted: re.Match[str]) -> str:
    return re.sub('[,;\t"]', "", quoted[0])


def _delimited(text: str, path: Path) -> list[list[str]]:
    text = re.sub(r"\Asep=.\n", "", text)  # Excel's hint
    lines = [line for line in text.split("\n") if line.strip()]
    unquoted = _SPREADSHEET_QUOTED.sub("", lines[0])
    delimiter = "\t" if "\t" in lines[0] else max(",;", key=unquoted.count)
    if delimiter == "\t" and not all(map(_SPREADSHEET_QUOTED.fullmatch, lines[0].split("\t"))):
        # Published TSV files quote nothing, and their sentences hold stray quotation marks.
        rows = [[_unquoted(cell) for cell in line.split("\t")] for line in lines]
        if len({len(row) for row in rows}) == 1:
            return rows
    csv.field_size_limit(2**30)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = []
    try:
        for row in (row for row in reader if any(cell.strip() for cell in row)):
            if rows and len(row) != len(rows[0]):
                raise csv.Error(f"it has {len(row)} fields, and the first row {len(rows[0])}")
            rows.append(row)
    except csv.Error as error:
        raise BenchError(
            f"{path}, line {reader.line_num}: {error}. Quote a text that holds the separator."
        ) from None
    if not rows:
        raise BenchError(f"{path} has only empty rows. {_FORMATS}")
    return rows


def _unquoted(cell: str) -> str:
    """As a spreadsheet saves a cell with a quotation mark in it."""
    escaped = '""' in cell[1:-1] and _SPREADSHEET_QUOTED.fullmatch(cell)
    return cell[1:-1].replace('""', '"') if escaped else cell
