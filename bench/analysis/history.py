"""Finds lasting shifts in a series of experiments. They annotate charts and decide no verdict."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHORTEST_LEVEL = 3
SMALLEST_SHIFT = 0.03
_SHORTEST_PERIOD = 5
_LEAST_NOISE = 0.002


@dataclass(frozen=True)
class Shift:
    index: int
    """The first experiment at the new level."""
    ratio: float


def find_shifts(values: Sequence[float]) -> list[Shift]:
    """Splits a positive series into the levels that fit best, with a penalty for each cut. Each
    value is weighted by the noise of its own period, so that noisy weeks long ago do not hide a
    small shift among quiet ones."""
    logs, count = np.log(values), len(values)
    if count < 2 * SHORTEST_LEVEL:
        return []
    # A running median of three drops a single outlier and leaves a true step where it is.
    padded = np.concatenate([logs[2:3], logs, logs[-3:-2]])
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, 3), axis=1)
    weight = _noise(logs) ** -2
    weights, sums, squares = (_running_total(weight * smooth**power) for power in range(3))

    def misfit(starts: NDArray[Any], end: int) -> Any:
        explained = (sums[end] - sums[starts]) ** 2 / (weights[end] - weights[starts])
        return squares[end] - squares[starts] - explained

    cuts = _best_cuts(count, SHORTEST_LEVEL, misfit, price=5 * math.log(count) + 10)
    levels = [_median(logs[a:b], weight[a:b]) for a, b in itertools.pairwise(cuts)]
    shifts = map(Shift, cuts[1:-1], np.exp(np.diff(levels)).tolist())
    return [shift for shift in shifts if abs(shift.ratio - 1) >= SMALLEST_SHIFT]


def _noise(logs: NDArray[Any]) -> NDArray[Any]:
    """Estimates each value's standard deviation, which is constant in a period of similar noise. It
    uses the jumps between neighbours, which a shift touches only once. In the spread of the values,
    one old shift would look like noise and hide the next."""
    jumps = np.abs(np.diff(logs))
    # A jump that stands above both its neighbours may be a shift, which starts no noisy period.
    beside = np.pad(jumps, 1)
    totals = _running_total(np.minimum(jumps, np.maximum(beside[:-2], beside[2:])) + _LEAST_NOISE)

    def misfit(starts: NDArray[Any], end: int) -> Any:
        """Twice the negative log-likelihood of exponential jumps, less a constant."""
        return 2 * (end - starts) * np.log((totals[end] - totals[starts]) / (end - starts))

    noise = np.full(len(logs), _LEAST_NOISE)
    cuts = _best_cuts(len(jumps), _SHORTEST_PERIOD, misfit, price=2 * math.log(len(logs)) + 3)
    for first, end in itertools.pairwise(cuts):
        # The lower three quarters of |N(0, 2 s^2)| average 0.726 s.
        usual = np.sort(jumps[first:end])[: math.ceil(0.75 * (end - first))].mean() / 0.726
        noise[first : end + 1] = np.maximum(noise[first : end + 1], usual)
    return noise


def _best_cuts(
    count: int, shortest: int, misfit: Callable[[NDArray[Any], int], Any], price: float
) -> list[int]:
    """Gives the bounds, from 0 to `count`, of the segments with the least misfit plus penalty."""
    cost, start_of = np.full(count + 1, np.inf), np.zeros(count + 1, int)
    cost[0] = 0
    for end in range(shortest, count + 1):
        starts = np.arange(end - shortest + 1)
        totals = cost[starts] + misfit(starts, end)
        start_of[end], cost[end] = totals.argmin(), totals.min() + price
    cuts = [count]
    while cuts[0]:
        cuts.insert(0, int(start_of[cuts[0]]))
    return cuts


def _running_total(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(values)])


def _median(values: NDArray[Any], weights: NDArray[Any]) -> float:
    order = np.argsort(values)
    middles = weights[order].cumsum() - weights[order] / 2
    return float(np.interp(weights.sum() / 2, middles, values[order]))
