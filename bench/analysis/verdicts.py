"""Turns an interval and a threshold into a verdict."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Literal, get_args

from bench.analysis.intervals import Interval, Method, fixed
from bench.errors import BenchError, suggest

Verdict = Literal["pass", "inconclusive", "regression", "invalid"]
Direction = Literal["higher", "lower"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "regression": 1, "invalid": 1, "inconclusive": 3}
GATING_REPEATS = 6
MOST_REPEATS = 200


@dataclass(frozen=True)
class Metric:
    name: str
    unit: Literal["ratio", "points"]
    direction: Direction
    threshold: float

    def judge(self, interval: Interval) -> Verdict:
        if interval.low is None or interval.high is None:
            return "inconclusive"
        same = 1 if self.unit == "ratio" else 0
        if self.direction == "higher":
            limit = same - self.threshold
            passed, regressed = interval.low >= limit, interval.high < same
            regressed &= interval.estimate < limit
        else:
            limit = same + self.threshold
            passed, regressed = interval.high <= limit, interval.low > same
            regressed &= interval.estimate > limit
        return "pass" if passed else "regression" if regressed else "inconclusive"

    def repeats_to_settle(self, differences: Sequence[float], method: Method = fixed) -> int:
        """Estimates the total, if these paired differences (logs for a ratio) stay as they are."""
        if len(differences) < 2:
            return GATING_REPEATS
        centre, spread = fmean(differences), stdev(differences)
        for count in range(len(differences) + 1, MOST_REPEATS + 1):
            interval = method(centre, spread, count)
            if self.judge(interval.exp() if self.unit == "ratio" else interval) != "inconclusive":
                return count
        return max(MOST_REPEATS, len(differences) + 1)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("speed", "ratio", "higher", 0.03),
        Metric("peak_memory", "ratio", "lower", 0.10),
        Metric("exact", "points", "higher", 1.0),
        Metric("f1", "points", "higher", 1.0),
    )
}
_ALIASES = {"memory": "peak_memory", "em": "exact", "samples_per_second": "speed"}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=get_args(Verdict).index)


@dataclass(frozen=True)
class Rules:
    """The user's rules for a verdict."""

    metrics: Mapping[str, Metric] = field(default_factory=lambda: METRICS)
    allowed: Collection[str] = ()
    """The recipe keys that may differ, and the words `unknown` and `machine`."""
    own_thresholds: Mapping[str, float] = field(default_factory=dict)
    """The thresholds for the scores of tasks other than SQuAD."""

    def own_metric(self, name: str, direction: Direction, baseline: float) -> Metric:
        """Describes a score of a task other than SQuAD. By default it may lose 0.01 or 1%."""
        default = 0.01 * max(1, abs(baseline)) if math.isfinite(baseline) else 0.01
        return Metric(name, "points", direction, self.own_thresholds.get(name, default))


def parse_rules(
    thresholds: Iterable[str], allowed: Collection[str] = (), own_scores: Collection[str] = ()
) -> Rules:
    """Reads `--threshold` arguments, which are METRIC=X, or just X for speed."""
    metrics, own = dict(METRICS), {}
    for text in thresholds:
        typed, _, number = text.rpartition("=")
        typed = typed.strip()
        name = _ALIASES.get(typed.lower(), typed.lower() or "speed")
        if typed in metrics or typed not in own_scores:
            if name not in metrics:
                hint = suggest(name, {*metrics, *own_scores})
                raise BenchError(f"--threshold {text}: unknown metric. {hint}")
            ratio = metrics[name].unit == "ratio"
            if not 0 <= (value := _number(number, ratio)) < (1 if ratio else 100):
                form = "a fraction below 1, such as 0.03 or 3%" if ratio else "points, such as 0.5"
                raise BenchError(f"--threshold {text}: {name} takes {form}.")
            metrics[name] = replace(metrics[name], threshold=value)
        if typed in own_scores:
            own[typed] = _number(number, ratio=False)
            if not 0 <= own[typed] < math.inf:
                raise BenchError(f"--threshold {text}: give the loss in the score's own unit.")
    return Rules(metrics, allowed, own)


def _number(text: str, ratio: bool) -> float:
    try:
        return float(text[:-1]) / 100 if ratio and text.endswith("%") else float(text)
    except ValueError:
        return math.nan
