"""Lasting shifts in a series of experiments. They annotate charts and never gate."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SHORTEST_LEVEL = 3
SMALLEST_SHIFT = 0.03


@dataclass(frozen=True)
class Shift:
    index: int
    """The first experiment at the new level."""
    ratio: float


def find_shifts(values: Sequence[float]) -> list[Shift]:
    """Cut a positive series into the levels that explain it best, at a price per cut.

    The noise is judged from neighbouring values, which a shift touches only once. Judged from
    the spread of the whole series, one old shift would pass for noise and hide the next.
    """
    logs, count = np.log(values), len(values)
    if count < 2 * SHORTEST_LEVEL:
        return []
    jumps = np.sort(np.abs(np.diff(logs)))
    # The lower three quarters of |N(0, 2 s^2)| average 0.726 s.
    noise = max(float(jumps[: math.ceil(0.75 * len(jumps))].mean()) / 0.726, 0.002)
    price = 5 * noise**2 * math.log(count) + 10 * noise**2
    # A running median of three drops one odd night and leaves a true step where it is.
    padded = np.concatenate([logs[2:3], logs, logs[-3:-2]])
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, 3), axis=1)
    sums, squares = (np.concatenate([[0], np.cumsum(x)]) for x in (smooth, smooth**2))

    cost, start_of = np.full(count + 1, np.inf), np.zeros(count + 1, int)
    cost[0] = 0
    for end in range(SHORTEST_LEVEL, count + 1):
        starts = np.arange(end - SHORTEST_LEVEL + 1)
        misfit = squares[end] - squares[starts] - (sums[end] - sums[starts]) ** 2 / (end - starts)
        start_of[end] = np.argmin(cost[starts] + misfit)
        cost[end] = cost[start_of[end]] + misfit[start_of[end]] + price
    cuts = [count]
    while cuts[0]:
        cuts.insert(0, int(start_of[cuts[0]]))

    levels = [np.median(logs[first:end]) for first, end in itertools.pairwise(cuts)]
    shifts = map(Shift, cuts[1:-1], np.exp(np.diff(levels)).tolist())
    return [shift for shift in shifts if abs(shift.ratio - 1) >= SMALLEST_SHIFT]
