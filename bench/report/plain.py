"""Writes JSON, CSV and Markdown, escaped so that a label is never run or read as markup."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from bench import units
from bench.analysis import against_baseline
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result
from bench.report.sentences import distinct_sentences, sentence


def to_json(value: Any) -> str:
    return json.dumps(_finite(value), indent=2, allow_nan=False) + "\n"


def bounds(interval: Interval | None, name: str = "estimate") -> dict[str, float | None]:
    keys = {name: "estimate", "low": "low", "high": "high"}
    return {key: getattr(interval, field, None) for key, field in keys.items()}


def warnings_of(result: Result) -> list[str]:
    return [*distinct_sentences(result.cautions), *map(sentence, result.warnings)]


def _summary(result: Result) -> dict[str, Any]:
    return result.summary() | {"warnings": warnings_of(result)}


def summaries_json(results: Iterable[Result]) -> str:
    return to_json([_summary(result) for result in results])


def flat(result: Result) -> dict[str, Any]:
    """Spreads mappings into columns such as `quality.f1`, and leaves out the evaluations."""
    row: dict[str, Any] = {}
    for key, value in _finite(_summary(result)).items():
        if key in ("quality", "phase_seconds", "given", "conduct"):
            row |= {f"{key}.{name}": figure for name, figure in (value or {}).items()}
        elif key != "evaluations":
            row[key] = " ".join(value) if isinstance(value, list) else value
    return row


def summaries_csv(results: Sequence[Result], baseline: str | None = None) -> str:
    """Writes a row for each run. An unknown figure is an empty cell."""
    pairs = zip(results, against_baseline.columns(results, baseline), strict=True)
    rows = [{_cell(k): _cell(v) for k, v in (flat(run) | more).items()} for run, more in pairs]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def markdown(text: object) -> str:
    line = units.printable(str(text)).replace("\n", " ")
    line = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_with_code(text: str) -> str:
    """What stands between backticks is shown as it is, and so needs no escaping."""
    pieces = split_at_code(units.printable(text).replace("\n", " "))
    return "".join(f"`{piece}`" if is_code else markdown(piece) for piece, is_code in pieces)


def split_at_code(text: str) -> list[tuple[str, bool]]:
    """Returns the pieces of a sentence, each with whether it is code."""
    pieces = re.split(r"(?<![^\s(])`([^`]+)`(?![^\s.,;:)])", text)
    return [(piece, number % 2 == 1) for number, piece in enumerate(pieces)]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(markdown, header), ["---"] * len(header), *(map(markdown, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(value: Any) -> Any:
    """Blanks control characters, and quotes what a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = units.printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
