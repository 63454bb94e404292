"""Distances between tensors, of which only a norm and a few random projections are known."""

import math
from collections.abc import Iterable, Mapping, Sequence

from bench.wire.observed import Parameter

Sketches = Mapping[str, Sequence[float]]
"""For each parameter, a tensor's norm and its random projections."""
_NOTHING = (0.0, 0.0, 0.0)


def length(sketches: Sketches) -> float:
    return math.hypot(*(figures[0] for figures in sketches.values()))


def gap(x: Sequence[float], y: Sequence[float], scale: float = 1.0) -> float:
    """Estimates the norm of `x - y / scale`."""
    y = [each / scale for each in y]
    return max(abs(x[0] - y[0]), math.dist(x[1:], y[1:]) / math.sqrt(max(1, len(x) - 1)))


def relative_gap(x: Sequence[float], y: Sequence[float], scale: float = 1.0) -> float:
    return gap(x, y, scale) / (max(x[0], y[0] / scale) or 1)


def gaps(a: Sketches, b: Sketches, scale: float = 1.0) -> dict[str, float]:
    """Gives the gap for each parameter. A missing one counts as zero."""
    return {name: gap(a.get(name, _NOTHING), b.get(name, _NOTHING), scale) for name in {**a, **b}}


def distance(a: Sketches, b: Sketches, scale: float = 1.0) -> float:
    """Estimates the norm of `a - b / scale` over all parameters, relative to the longer one."""
    return math.hypot(*gaps(a, b, scale).values()) / (max(length(a), length(b) / scale) or 1)


def joined(sketches: Iterable[Sequence[float]]) -> list[float]:
    """Makes one sketch of many. It depends neither on their names nor on their order."""
    norms, *projections = zip(_NOTHING, *sketches, strict=True)
    return [float(f"{each:.7g}") for each in (math.hypot(*norms), *map(math.fsum, projections))]


def same_values(a: Parameter, b: Parameter) -> bool:
    """Allows for rounding to another type, and for one step of weight decay."""
    tolerance = 1e-4 if a.dtype == b.dtype == "float32" else 1e-2
    return math.dist(a.initial, b.initial) <= tolerance * math.hypot(*a.initial)


def is_rearranged(a: Parameter, b: Parameter) -> bool:
    """Whether both have the same values in another order, as a transposed matrix has."""
    (mean_a, spread_a), (mean_b, spread_b) = a.initial[:2], b.initial[:2]
    same_figures = max(abs(mean_a - mean_b), abs(spread_a - spread_b)) <= 1e-6 * spread_a
    return same_figures and not same_values(a, b)
