"""What a machine can resolve, from an arm measured against its own twin."""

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
    """The slowdown whose interval would exclude 1 four times in five, at these repeats."""
    repeats_needed: int | None
    """For identical arms to pass the threshold four times in five."""


def resolution(twin_log_ratios: Sequence[float], threshold: float) -> Resolution:
    spread = stdev(twin_log_ratios)

    def resolved(repeats: int) -> float:
        reach = stdtrit(repeats - 1, (1 + CONFIDENCE) / 2) + stdtrit(repeats - 1, POWER)
        return 1 - math.exp(-float(reach) * spread / math.sqrt(repeats))

    enough = (count for count in range(3, MOST_REPEATS + 1) if resolved(count) <= threshold)
    return Resolution(spread, resolved(len(twin_log_ratios)), next(enough, None))
