"""Find the texts and the label among a table's columns."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from bench.errors import BenchError, explain_os_errors, suggest
from bench.tasks.classification.table import Table, read_table
from bench.textfile import checked_text

COLUMN_KEYS = ("text_column", "text_pair_column", "label_column")
_PAIRS = [("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")]
_PAIRS += [
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
]
_TEXTS = ("text", "sentence")
_LABELS = ("label", "labels", "class", "gold_label", "is_duplicate")
_MISSING = ("n/a", "#n/a", "<na>", "null", "?")
_PERHAPS_MISSING = ("na", "none", "unknown", "missing")
_MAX_CHECKED_LABELS = 1000
_LONGEST_LABEL = 500
_SPREADSHEET_ERROR = re.compile(r"#[^\sa-z]{3,}[!?]|Err:\d{3}")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
_SUMMARY = re.compile(r"(?i)(grand |sub)?totals?|sum|count|average|mean")


class Row(NamedTuple):
    text: str
    pair: str | None
    label: str


def read(path: Path, job: Mapping[str, Any]) -> list[Row]:
    with explain_os_errors(f"Cannot read the data {path}", "Give a file."):
        stat = path.stat()
    return _read(path, tuple(job[key] for key in COLUMN_KEYS), (stat.st_mtime_ns, stat.st_size))


def classes(path: Path, job: Mapping[str, Any]) -> list[str]:
    """The training file's labels in order, numbers by their value."""
    names = {row.label for row in read(path, job)}
    if len(names) < 2:
        raise BenchError(f"{path} has only the label {min(names)!r}. Check label_column.")
    numbered = {"-1", "0", "1", "2"} <= names and "-2" not in names
    if numbered or ("-" in names and "+" not in names):  # as SNLI has, on the hub and at home
        mark = "-1" if numbered else "'-'"
        raise BenchError(f"{path} has the label {mark}, which marks unlabelled rows. Remove those.")
    return sorted(names, key=int if all(re.fullmatch(r"-?\d+", n) for n in names) else str)


@functools.lru_cache(maxsize=2)
def _read(path: Path, wanted: tuple[str, ...], _version: object) -> list[Row]:
    table = read_table(path, {*_LABELS, wanted[2].strip().lower()})
    (text, pair, label), skipped = _columns(table, wanted, path)
    found, numbers = [], []
    for number, cells in enumerate(table.rows, 1):
        if skipped and cells == table.rows[0]:  # files that were joined repeat their header
            continue
        numbers.append(number)
        try:
            if not checked_text(cells[text], "the text").strip():  # as in a row of totals
                raise ValueError("it has no text")
            second = None if pair is None else checked_text(cells[pair], "the text")
            found.append(Row(cells[text], second, _label(cells[label])))
        except ValueError as error:
            raise BenchError(f"{path}, row {number}: {error}. Correct or remove it.") from None
    if not found:
        raise BenchError(f"{path} has a header and no rows. Give a file with examples.")
    others = {row.label for row in found[1:]}
    if (
        not skipped
        and not table.names
        and found[0].label not in others
        and len(found) > 5 * len(others) > 0
    ):
        raise BenchError(
            f"{path}: only the first row has the label {found[0].label!r}, so it looks like a "
            "header. Give the columns by name, or remove the row."
        )
    if _sums_up(found):
        raise BenchError(
            f"{path}, row {numbers[-1]}: its label {found[-1].label} is no other row's, "
            "and it looks like a row of totals. Remove it."
        )
    if stray := _stray_label(Counter(row.label for row in found)):
        number = numbers[[row.label for row in found].index(stray[0])]
        raise BenchError(
            f"{path}, row {number}: the label {stray[0]!r} would be a class of its own, but "
            f"{stray[1]}. Correct or remove it."
        )
    return found


def _sums_up(rows: Sequence[Row]) -> bool:
    """Whether the last row holds the sum or the count of the others, in whatever language."""
    *others, last = rows
    labels = [row.label for row in others]
    if last.label in labels or not last.label.isdecimal():
        return False
    total = sum(int(label) for label in labels if label.isdecimal())
    is_a_figure = int(last.label) in (total, len(labels)) and len(labels) > 5 * len(set(labels))
    return is_a_figure or bool(_SUMMARY.fullmatch(last.text.strip(" :")))


def _stray_label(counts: Counter[str]) -> tuple[str, str] | None:
    """Find a label that is probably a slip, and say why."""
    ranked = [label for label, _ in counts.most_common(_MAX_CHECKED_LABELS)]
    spellings: dict[str, str] = {}
    for position, label in enumerate(ranked):
        commoner = ranked[:position]
        if (twin := spellings.setdefault(_plain(label), label)) != label:
            return label, f"it differs from {twin!r} only in case, spacing or a full stop"
        if label.startswith("#") and sum(each.startswith("#") for each in ranked) == 1:
            return label, "it looks like a spreadsheet's error"
        is_rare = len(commoner) > 1 and counts[label] * 20 < counts[commoner[-1]]
        if label.lower() in _MISSING or (is_rare and label.lower() in _PERHAPS_MISSING):
            return label, "it marks a missing value"
        if is_rare and all(each.isdecimal() for each in commoner):
            if not label.removeprefix("-").isdecimal():
                return label, "the other labels are numbers"
            if int(label) > 10 * max(map(int, commoner)):
                return label, "it is far above the other labels, as a subtotal would be"
        if is_rare and (similar := get_close_matches(label, commoner, 1, 0.85)):
            return label, f"it is rare, and spelled much like {similar[0]!r}"
    return None


def _plain(label: str) -> str:
    """What is left of a label without its typing habits. Single letters may differ by case."""
    if len(label) == 1:
        return label
    return unicodedata.normalize("NFKC", label).lower().replace(" ", "").removesuffix(".")


def _columns(
    table: Table, wanted: Sequence[str], path: Path
) -> tuple[tuple[int, int | None, int], int]:
    """Their positions, and how many rows the header takes."""
    names = [str(name).strip().lower() for name in table.names or table.rows[0]]
    text, pair, label = (name.strip().lower() for name in wanted)
    cola = len(names) == 4 and names[1] in ("0", "1") and not table.names
    if text == "auto" and cola:
        text, label = "4", "2" if label == "auto" else label
    if text == "auto":
        known = [*_PAIRS * (pair == "auto"), *((name, pair) for name in _TEXTS)]
        fitting = ((a, b) for a, b in known if a in names and (b in names or b == pair))
        text, pair = next(fitting, (text, pair))
    if pair == "auto":
        pair = next((b for a, b in _PAIRS if a == text and b in names), pair)
    if label == "auto":
        label = next((name for name in _LABELS if name in names), label)

    def position(key: str, name: str) -> int:
        if name in names and not (name.isdecimal() and not table.names):
            return names.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(names):
            return int(name) - 1
        problem = "cannot be told" if name == "auto" else f"{name!r} is not there"
        raise BenchError(
            f"{path}: the {key} {problem}. Set {key} to a number from 1 if there is no header "
            f"row, or else to a name. {suggest(name, [name[:30] for name in names])}"
        )

    second = None if pair in ("auto", "none") else position("text_pair_column", pair)
    found = position("text_column", text), second, position("label_column", label)
    if len(set(found)) < len(found):
        raise BenchError(f"{path}: two of {', '.join(COLUMN_KEYS)} are one column. Change one.")
    header = not table.names and (not (text + label).isdecimal() or names[found[2]] in _LABELS)
    return found, int(header)


def _label(value: Any) -> str:
    """1, 1.0 and "1" are one class, whichever format holds them."""
    text = " ".join(_INVISIBLE.sub("", str(value)).split())
    if len(text) > _LONGEST_LABEL:
        raise ValueError(
            f"the label has {len(text):,} characters, and the limit is {_LONGEST_LABEL}"
        )
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"the label is {text}, which is a spreadsheet's error")
    text = unicodedata.normalize("NFC", text)  # an accent may be stored apart from its letter
    if value is None or not text or isinstance(value, list | dict):
        raise ValueError(f"the label is {value!r:.40}")
    try:
        number = float(re.sub(r",0{1,2}$", "", text))  # 1,0 has a decimal comma
    except ValueError:
        return text.lower() if text.lower() in ("true", "false") else text
    if not math.isfinite(number) or not number.is_integer():
        raise ValueError(f"the label {text} is no class")
    return str(int(number))
