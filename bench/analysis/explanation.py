"""Splits the speed gap between two arms into a factor per setting, and checks their product."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.analysis import intervals
from bench.analysis.arms import ExperimentRuns
from bench.analysis.comparison import Comparison
from bench.analysis.intervals import Interval
from bench.analysis.pairing import compare_arms
from bench.analysis.verdicts import Rules


@dataclass(frozen=True)
class Factor:
    """The effect of one setting: the second arm's speed over the first's, in one experiment."""

    setting: str
    old: str
    new: str
    experiment: str
    comparison: Comparison

    @classmethod
    def of(
        cls, setting: str, old: str, new: str, experiment: ExperimentRuns, changed: Sequence[str]
    ) -> "Factor":
        start, end = experiment.arms.values()
        # The changed recipe key is what is being measured. Parity still says `different`.
        comparison = compare_arms(start, end, Rules(allowed=[setting, *changed]))
        return cls(setting, old, new, experiment.id, comparison)

    @property
    def ratio(self) -> Interval | None:
        return self.comparison.speed


@dataclass(frozen=True)
class Explanation:
    factors: Sequence[Factor]
    total: Factor
    """The last arm against the first, measured in launches that no factor shares."""

    @property
    def product(self) -> Interval | None:
        samples = [factor.comparison.log_speed_ratios for factor in self.factors]
        return intervals.sum_of_means(samples).exp() if all(samples) else None

    @property
    def adds_up(self) -> bool | None:
        """Whether the interval of the product divided by the total contains 1."""
        samples = [factor.comparison.log_speed_ratios for factor in self.factors]
        samples.append([-value for value in self.total.comparison.log_speed_ratios])
        if not all(samples) or len(self.factors) < 2 or self.invalid:
            return None
        gap = intervals.sum_of_means(samples)
        return None if gap.low is None or gap.high is None else gap.low <= 0 <= gap.high

    @property
    def invalid(self) -> list[Factor]:
        everything = {factor.experiment: factor for factor in (self.total, *self.factors)}
        return [factor for factor in everything.values() if factor.comparison.verdict == "invalid"]
