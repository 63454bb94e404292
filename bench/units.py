"""Formats figures for people to read. An unknown figure is shown as a dash, never as zero."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bench.errors import BenchError

UNKNOWN = "-"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_CLOCK = re.compile(r"(?:(\d++)\sdays?,\s)?(?:(\d+):)?(\d++):(\d\d(?:\.\d++)?)")
_AMOUNT = re.compile(r"(\d++(?:\.\d*+)?|\.\d++)\s*+([dhms])(?:(?<=m)in)?\s*+")
_AMOUNTS = re.compile(f"(?:{_AMOUNT.pattern})++")


def number(value: float | None, decimals: int | None = None) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if decimals is None:
        decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def prefixed(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    power = min(int(math.log10(max(value, 1)) // 3), 6)
    return f"{number(value / 1000**power)} {' kMGTPE'[power]}".strip()


def score(value: float) -> str:
    """Format a score: two decimals for points out of 100, and four for a fraction."""
    return f"{value:.2f}" if abs(value) >= 2 or not value else f"{value:.4f}"


def percent(share: float | None, decimals: int = 1) -> str:
    return UNKNOWN if share is None else f"{100 * share:.{decimals}f}%"


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    if 0 < count < 2**20:
        return f"{max(1, count / 2**10):.0f} KiB"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if 0 < seconds < 1:
        return f"{1000 * seconds:.{1 if seconds < 0.1 else 0}f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.2f} h"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def aligned(
    header: Sequence[str], rows: Iterable[Sequence[str]], width: float = math.inf
) -> list[str]:
    """Lays out a table's lines. No cell is cut to fit, since half a number is a wrong number.
    Columns that exceed `width` go on in another table, which repeats the first column."""
    lines = [header, *rows] if header else list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ends = itertools.accumulate(each + 2 for each in widths)
    fitting = max(2, sum(end - 2 <= width for end in ends))
    table = ["  ".join(map(str.ljust, line[:fitting], widths)).rstrip() for line in lines]
    rest = [[line[0], *line[fitting:]] for line in lines if line[fitting:]]
    return [*table, "", *aligned((), rest, width)] if rest else table


def short_names(labels: Sequence[str], width: int, words: float = math.inf) -> dict[str, str]:
    """Shortens labels to this many characters and words, keeping the parts in which they differ."""

    def fits(name: str) -> bool:
        return len(name) <= width and len(name.split()) <= words

    parts = {label: re.findall(r"[^\s,:/]+[\s,:/]*|[\s,:/]+", label) for label in labels}
    known = {label: {part.rstrip(" ,:/") for part in own} for label, own in parts.items()}
    names = {}
    for label, own in parts.items():
        alike = [other for other in labels if parts[other][:1] == own[:1]]
        shared = set.intersection(*(known[other] for other in alike)) if alike[1:] else set()
        kept = "".join("…" if p.rstrip(" ,:/") in shared else p for p in own[1:])
        distinct = re.sub("…+", "…", kept)
        choices = [label, "".join(own[:1]) + distinct, distinct if shared else label]
        start = " ".join(choices[-1].split()[: int(min(words, width))])[: width - 1]
        names[label] = next((name for name in choices if fits(name)), f"{start}…")
    counts = Counter(names.values())
    return {
        label: name if counts[name] == 1 or name == label else f"{name[: width - 4]}#{number}"
        for number, (label, name) in enumerate(names.items(), 1)
    }


def seconds_in(text: str) -> float | None:
    """Reads 1h 2m 3s, or a clock such as 4:32:29 or `1 day, 0:01:02.5`. Anything else is None."""
    if clock := _CLOCK.fullmatch(text):
        parts = list(zip(clock.groups("0"), _SECONDS, strict=True))
    elif _AMOUNTS.fullmatch(text):
        parts = _AMOUNT.findall(text)
    else:
        return None
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def parse_duration(text: str) -> float:
    """Reads a time that the user typed. A clock is refused, since 1:30 may be hours or minutes."""
    seconds = None if ":" in text else seconds_in(text.strip())
    if not seconds or math.isinf(seconds):
        raise BenchError(f"{text!r} is not a duration. Write it like 90s, 20m or 1h30m.")
    return seconds


def printable(text: str) -> str:
    """Blank out the control characters, which a terminal would obey, in text from outside."""
    return re.sub(r"[^ -~\n]", lambda c: c[0] if c[0].isprintable() else " ", _COLOUR.sub("", text))
