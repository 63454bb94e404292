"""Estimates the smallest change that a machine can detect, from two identical arms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

from scipy.special import stdtrit

from bench.analysis.intervals import CONFIDENCE
from bench.analysis.verdicts import MOST_REPEATS

POWER = 0.8


@dataclass(frozen=True)
class Resolution:
    launch_spread: float
    """The standard deviation of one launch's log speed ratio."""
    smallest_change: float
    """The slowdown that this many repeats would detect four times in five."""
    repeats_needed: int | None
    """The repeats that identical arms need to pass the threshold four times in five."""


def resolution(twin_log_ratios: Sequence[float], threshold: float) -> Resolution:
    spread = stdev(twin_log_ratios)

    def resolved(repeats: int) -> float:
        reach = stdtrit(repeats - 1, (1 + CONFIDENCE) / 2) + stdtrit(repeats - 1, POWER)
        return 1 - math.exp(-float(reach) * spread / math.sqrt(repeats))

    enough = (count for count in range(3, MOST_REPEATS + 1) if resolved(count) <= threshold)
    return Resolution(spread, resolved(len(twin_log_ratios)), next(enough, None))
