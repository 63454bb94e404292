"""Numbers out of printed dictionaries, argument lists and clocks. Nothing is evaluated."""

import re
from collections.abc import Mapping

from bench.importers.scanning import NUM

# transformers 5 prints numbers as strings, and numpy and torch print theirs as calls.
_VALUE = rf"""(?:[\w.]{{1,20}}+\(\s*+)?["']?({NUM})["']?(?=\s*+[,)}}])"""
_PAIR = re.compile(rf"""["']([^"'\n]{{1,100}}+)["']\s*+:\s*+{_VALUE}""")
_LONE_VALUE = re.compile(rf"""\{{\s*+["'][^"'{{}}]*+["']\s*+:\s*+({NUM})\s*+\}}""")
_NESTED = re.compile(r"\{[^{}]*+\}")
_ARGUMENT = re.compile(r"(?<!\w)(\w++)=(?:'([^']*+)'|([^,\s]*+))")
_SQUAD_SCORE = re.compile(r"(?:HasAns_|NoAns_|best_)?(?:exact|f1|total)(?:_thresh)?")
_MODEL_NOISE = re.compile(r"^(?:fairseq|google|gluon)[-_](?:en[-_])?")


def numbers(table: str) -> dict[str, float]:
    """The top level's. A table with one number in it stands for that number."""
    body = table[1:]
    if "{" in body:
        body = _NESTED.sub("_", _NESTED.sub("_", _LONE_VALUE.sub(r"\1", body)))
    return {name: float(value) for name, value in _PAIR.findall(body)}


def arguments(text: str) -> dict[str, str]:
    """Of a printed argparse namespace."""
    return {name: quoted or bare for name, quoted, bare in _ARGUMENT.findall(text)}


def count(value: str | float | None) -> int | None:
    """A whole number above zero, or None."""
    try:
        number = float(value.replace(",", "") if isinstance(value, str) else value or 0)
    except ValueError:
        return None
    return int(number) if 0 < number < 1e15 and number.is_integer() else None


def clock_seconds(text: str) -> float:
    """Of `02:00`, `4:32:29` or `1 day, 0:01:02.5`."""
    days, _, clock = text.rpartition(",")
    parts = reversed(clock.split(":"))
    seconds: float = sum(float(part) * 60**place for place, part in enumerate(parts))
    return seconds + (86400 * int(days.split()[0]) if days else 0)


def between(start: float | None, end: float | None) -> float | None:
    return end - start if start is not None and end is not None and end > start else None


def with_squad_names(scores: Mapping[str, float]) -> dict[str, float]:
    """SQuAD's scores under their official names. An F1 with no EM beside it is another task's."""
    bare = {name: name.removeprefix("eval_").replace("exact_match", "exact") for name in scores}
    if not {"exact", "f1"} <= set(bare.values()):
        return dict(scores)
    return {
        bare[name] if _SQUAD_SCORE.fullmatch(bare[name]) else name: value
        for name, value in scores.items()
    }


def model_name(path: str) -> str | None:
    """The same for one model under different tools: `fairseq_roberta_large` is `roberta-large`."""
    name = path.rstrip("/").rpartition("/")[2].lower()
    return _MODEL_NOISE.sub("", name).replace("_", "-")[:80] or None
