"""Phrases that the sentences of several checks share."""

import math
from collections.abc import Sequence

from bench import units

_NAMED = 3


def listed(names: Sequence[str]) -> str:
    first = ", ".join(names[:_NAMED])
    return f"{first} and {len(names) - _NAMED} more" if len(names) > _NAMED else first


def parameters(names: Sequence[str]) -> str:
    return f"{units.count(len(names), 'parameter')} ({listed(names)})"


def share(fraction: float) -> str:
    return f"{fraction:.1e}" if fraction < 1e-3 else f"{fraction:.1%}"


def apart(distance: float) -> str:
    return f"{share(distance)} apart" if math.isfinite(distance) else "not both finite"


def module(name: str) -> str:
    """A number alone, as in a `Sequential`, would not read as a name."""
    return f"module {name}" if name.isdecimal() else name or "the model"
