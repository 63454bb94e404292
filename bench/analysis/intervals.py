"""Computes 95% t intervals over independent launches or experiments, never over steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy.special import stdtrit

CONFIDENCE = 0.95
_ANYTIME_RISK = 0.03
"""Below 5%, so that identical arms are called a regression less than once in 100 at any noise."""
_PRIOR_PRECISION = 0.05
"""This makes the sequence narrowest at about four to ten repeats. It does not affect validity."""


@dataclass(frozen=True)
class Interval:
    """`low` and `high` are None when there is no second measurement."""

    estimate: float
    low: float | None = None
    high: float | None = None

    def exp(self) -> "Interval":
        if self.low is None or self.high is None:
            return Interval(math.exp(self.estimate))
        return Interval(*(math.exp(min(x, 700)) for x in (self.estimate, self.low, self.high)))


def t_interval(estimate: float, standard_error: float, freedom: float) -> Interval:
    half = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * standard_error
    return Interval(estimate, estimate - half, estimate + half)


def fixed(estimate: float, spread: float, count: int) -> Interval:
    """The t interval, which holds if `count` was chosen before the values were seen."""
    return t_interval(estimate, spread / math.sqrt(count), count - 1)


def anytime(estimate: float, spread: float, count: int) -> Interval:
    """A confidence sequence, which holds at all counts at once, and so under any stopping rule.

    It keeps each mean at which the t test's Bayes factor, under a normal prior on the effect size,
    is below 1 / risk. That factor is a martingale, so Ville's inequality bounds the risk.
    """
    share = _PRIOR_PRECISION / (count + _PRIOR_PRECISION)
    bound = (_ANYTIME_RISK**2 * share) ** (1 / count)
    if bound <= share:  # two values rule nothing out
        return Interval(estimate)
    half = spread * math.sqrt((count - 1) / count * (1 - bound) / (bound - share))
    return Interval(estimate, estimate - half, estimate + half)


Method = Callable[[float, float, int], Interval]
"""Makes an interval from the mean, the standard deviation and the number of values."""


def mean(values: Sequence[float], method: Method = fixed) -> Interval:
    if len(values) < 2:
        return Interval(values[0])
    return method(fmean(values), stdev(values), len(values))


def is_beyond_doubt(values: Sequence[float]) -> bool:
    """Whether noise alone would put the mean this far to one side of 0 once in 1,000 or less."""
    error = math.sqrt(variance(values) / len(values))
    return abs(fmean(values)) >= float(stdtrit(len(values) - 1, 0.999)) * error


def geometric_mean(values: Sequence[float]) -> Interval:
    return mean([math.log(value) for value in values]).exp()


def ratio_of_sums(above: Sequence[float], below: Sequence[float]) -> Interval:
    """Divides the totals of paired values. A mean of ratios would play down a few large ones."""
    top, bottom = fmean(above), fmean(below)
    residuals = [a / top - b / bottom for a, b in zip(above, below, strict=True)]
    return fixed(math.log(top / bottom), stdev(residuals), len(residuals)).exp()


def sum_of_means(samples: Sequence[Sequence[float]]) -> Interval:
    """Adds the means of independent samples, with Welch-Satterthwaite degrees of freedom."""
    estimate = sum(map(fmean, samples))
    if any(len(sample) < 2 for sample in samples):
        return Interval(estimate)
    squares = [variance(sample) / len(sample) for sample in samples]
    weights = sum(s**2 / (len(sample) - 1) for s, sample in zip(squares, samples, strict=True))
    freedom = sum(squares) ** 2 / weights if weights else 1
    return t_interval(estimate, math.sqrt(sum(squares)), freedom)


def difference(old: Sequence[float], new: Sequence[float]) -> Interval:
    """Subtracts unpaired means by Welch's method. A single value borrows the other's variance."""
    estimate = fmean(new) - fmean(old)
    spread = [side for side in (old, new) if len(side) > 1]
    if not spread:
        return Interval(estimate)
    if len(spread) == 1:
        error = math.sqrt(variance(spread[0]) * (1 / len(old) + 1 / len(new)))
        return t_interval(estimate, error, len(spread[0]) - 1)
    return sum_of_means([new, [-value for value in old]])
