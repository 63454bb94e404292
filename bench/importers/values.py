"""Parses numbers in printed dictionaries, argument lists and clocks. Nothing is evaluated."""

import re
from collections.abc import Mapping

from bench.importers.scanning import NUM

RANK_SKEW_SECONDS = 60
"""Opening lines that are further apart come from two launches, not from two ranks of one."""

# transformers 5 prints numbers as strings, and numpy and torch print theirs as calls.
_VALUE = rf"""(?:[\w.]{{1,20}}+\(\s*+)?["']?({NUM})["']?(?=\s*+[,)}}])"""
_PAIR = re.compile(rf"""["']([^"'\n]{{1,100}}+)["']\s*+:\s*+{_VALUE}""")
_LONE_VALUE = re.compile(rf"""\{{\s*+["'][^"'{{}}]*+["']\s*+:\s*+({NUM})\s*+\}}""")
_NESTED = re.compile(r"\{[^{}]*+\}")
_ARGUMENT = re.compile(r"(?<!\w)(\w++)=(?:'([^']*+)'|([^,\s]*+))")
_SQUAD_SCORE = re.compile(r"(?:HasAns_|NoAns_|best_)?(?:exact|f1|total)(?:_thresh)?")
_MODEL_NOISE = re.compile(r"^(?:fairseq|google|gluon)[-_](?:en[-_])?")


def numbers(table: str) -> dict[str, float]:
    """Parse a dictionary's top-level numbers. A nested `{name: number}` counts as its number."""
    body = table[1:]
    if "{" in body:
        body = _NESTED.sub("_", _NESTED.sub("_", _LONE_VALUE.sub(r"\1", body)))
    return {name: float(value) for name, value in _PAIR.findall(body)}


def arguments(text: str) -> dict[str, str]:
    """Parse a printed argparse namespace."""
    return {name: quoted or bare for name, quoted, bare in _ARGUMENT.findall(text)}


def count(value: str | float | None) -> int | None:
    """Return the value if it is a whole number above zero, and otherwise None."""
    try:
        number = float(value.replace(",", "") if isinstance(value, str) else value or 0)
    except ValueError:
        return None
    return int(number) if 0 < number < 1e15 and number.is_integer() else None


def elapsed(start: float | None, end: float | None) -> float | None:
    return end - start if start is not None and end is not None and end > start else None


def with_squad_names(scores: Mapping[str, float]) -> dict[str, float]:
    """Give SQuAD's scores their official names. An F1 without exact match is another task's."""
    bare = {name: name.removeprefix("eval_").replace("exact_match", "exact") for name in scores}
    if not {"exact", "f1"} <= set(bare.values()):
        return dict(scores)
    return {
        bare[name] if _SQUAD_SCORE.fullmatch(bare[name]) else name: value
        for name, value in scores.items()
    }


def model_name(path: str) -> str | None:
    """Normalise a model's name across tools: `fairseq_roberta_large` becomes `roberta-large`."""
    name = path.rstrip("/").rpartition("/")[2].lower()
    return _MODEL_NOISE.sub("", name).replace("_", "-")[:80] or None
