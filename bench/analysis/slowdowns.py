"""Splits the gap between two arms' step times into kinds, and finds the places within each."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import fmean
from typing import get_args

from bench.analysis import intervals
from bench.analysis.costs import UNSEEN, ArmCosts, Costs, Item, Kind, ledgers_of, mean_costs
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result

_LEAST_GAP = 0.02
"""Two launches of one script differ by about this much."""
_PLAIN_GAP = 0.1
"""A gap of this size in every repeat is explained, even if its interval is still wide."""
_LEAST_PART = 0.05
"""A smaller share of the gap stays in `unexplained`."""
_LARGE_PART = 0.1
_MOST_STRETCH = 0.5
"""A part may be this much larger than the profiles have it, since the machine's speed changes."""
_FOLDS = 4
_KINDS: list[Kind] = [kind for kind in get_args(Kind) if kind != "unexplained"]

Differences = dict[Kind, dict[Item, float]]


@dataclass(frozen=True)
class Slowdown:
    kind: Kind
    seconds: Interval
    """The slower arm's extra time in a step. It is negative where that arm saves time."""
    items: dict[Item, float] = field(default_factory=dict)
    """What each item adds to that, the largest first."""
    is_occasional: bool = False
    """Whether most of it comes from slow steps, or from steps late in the run."""
    is_uneven: bool = False
    """Whether in each step one rank has most of it, and the others wait."""
    late_rank: int | None = None
    """That rank, if it is always the same."""
    causes: Sequence["Slowdown"] = ()
    """If this is the wait for a late rank: what that rank spends the time on."""


@dataclass(frozen=True)
class Gap:
    slower: ArmCosts
    faster: ArmCosts
    faster_seconds: float
    """The faster arm's time for as many samples as the slower one has in a step."""
    seconds: Interval
    slowdowns: list[Slowdown]
    """The largest first. They add up to `seconds`."""

    @property
    def has_profiles(self) -> bool:
        return bool(self.slower.steps and self.faster.steps)


def differ(speed: Interval | None, log_ratios: Sequence[float]) -> bool:
    """Whether there is a gap to explain."""
    if not speed:
        return False
    is_sure = (speed.low or 0) > 1 or (speed.high or 1) < 1
    if is_sure and abs(speed.estimate - 1) >= _LEAST_GAP:
        return True
    least = _PLAIN_GAP if len(log_ratios) > 2 else 2 * _PLAIN_GAP
    return bool(log_ratios) and (min(log_ratios) > least or max(log_ratios) < -least)


def explain(pairs: Sequence[tuple[Result, Result]]) -> Gap:
    """Takes the slower arm's run and the faster arm's of each repeat."""
    sides = [list(side) for side in zip(*pairs, strict=True)]
    ledgers = [ledgers_of(runs[-1]) for runs in sides]
    if not all(own and own[0].steps for own in ledgers):
        ledgers = [[], []]
    is_coarse = any(own and not own[0].operators[1:] for own in ledgers)
    slow, fast = (ArmCosts(*each, is_coarse) for each in zip(sides, ledgers, strict=True))
    return explain_costs(slow, fast)


def explain_costs(slow: ArmCosts, fast: ArmCosts) -> Gap:
    scale = fmean(map(_batch_ratio, slow.runs, fast.runs))
    anchored, ordinary_gaps = [], []
    for a, b in zip(slow.runs, fast.runs, strict=True):
        (ours, our_rest), (theirs, their_rest) = slow.anchored(a), fast.anchored(b)
        anchored.append(_differences(ours, _times(theirs, scale)))
        ordinary_gaps.append(our_rest - scale * their_rest)

    def profiled(ours: Costs, theirs: Costs) -> Differences:
        ours, theirs = slow.ordinary(ours), _times(fast.ordinary(theirs), scale)
        return _differences(_without_drift(ours, theirs, fmean(ordinary_gaps)), theirs)

    whole, mean_anchored = profiled(slow.usual, fast.usual), _mean(anchored)
    repeats = [_added(x, _fitted(whole, y)) for x, y in zip(anchored, ordinary_gaps, strict=True)]
    folds = [
        _added(mean_anchored, _fitted(profiled(*each), fmean(ordinary_gaps)))
        for each in zip(_folds(slow), _folds(fast), strict=False)
    ]
    mean = _mean(repeats)
    gaps = [sum(_sum(each, kind) for kind in get_args(Kind)) for each in repeats]

    def significant(kind: Kind) -> Slowdown | None:
        per_repeat, per_fold = ([_sum(x, kind) for x in each] for each in (repeats, folds))
        seconds = _interval(per_repeat, per_fold)
        sign = 1 if seconds.estimate > 0 else -1
        dissenters = sum(sign * value <= 0 for value in per_repeat + per_fold)
        is_large = abs(seconds.estimate) >= _LARGE_PART * fmean(gaps)
        is_consistent = dissenters <= (1 if is_large and len(per_fold) == _FOLDS else 0)
        is_sure = (seconds.low or 0) > 0 or (seconds.high or 0) < 0
        if abs(seconds.estimate) < _LEAST_PART * fmean(gaps) or not (is_consistent or is_sure):
            return None
        is_occasional = sign * _sum(mean_anchored, kind) > abs(seconds.estimate) / 2
        is_occasional &= kind != "data" or slow.is_data_occasional
        items = dict(sorted(mean[kind].items(), key=lambda each: -sign * each[1]))
        return Slowdown(kind, seconds, items, is_occasional)

    named = [_with_late_rank(x, slow, fast) for kind in _KINDS if (x := significant(kind))]

    def interval_of(kinds: Sequence[Kind]) -> Interval:
        sums = ([sum(_sum(x, k) for k in kinds) for x in each] for each in (repeats, folds))
        return _interval(*sums)

    late = [each for each in named if each.late_rank is not None]
    waits = [each for each in named if each.kind == "communication"]
    if late and sum(x.seconds.estimate for x in late) > sum(x.seconds.estimate for x in waits):
        seconds = interval_of([each.kind for each in late + waits])
        late.sort(key=lambda each: -each.seconds.estimate)
        items = waits[0].items if waits else {}
        waiting = Slowdown(
            "communication", seconds, items, late_rank=late[0].late_rank, causes=late
        )
        shown = [waiting, *(each for each in named if each not in late + waits)]
    else:
        shown = [*named]
    rest: list[Kind] = [k for k in get_args(Kind) if k not in {each.kind for each in named}]
    is_unseen = abs(_sum(mean_anchored, "unexplained")) > abs(interval_of(rest).estimate) / 2
    shown.append(Slowdown("unexplained", interval_of(rest), is_occasional=is_unseen))
    shown.sort(key=lambda each: -each.seconds.estimate)
    faster_seconds = scale * fast.step_seconds
    return Gap(slow, fast, faster_seconds, intervals.mean(gaps), shown)


def _differences(slow: Costs, fast: Costs) -> Differences:
    """Operator calls that both arms make are `operator`, and those that one lacks `extra_work`."""
    found: Differences = defaultdict(dict)
    for item in slow.seconds.keys() | fast.seconds.keys():
        ours, theirs = slow.seconds.get(item, 0.0), fast.seconds.get(item, 0.0)
        found[item.kind][item] = ours - theirs
        if not item.operator:
            continue
        calls, their_calls = (side.calls.get(item.operator, 0.0) for side in (slow, fast))
        if calls or their_calls:
            shared = min(calls, their_calls)
            same = shared and shared * (ours / calls - theirs / their_calls)
            found["operator"][item], found["extra_work"][item] = same, ours - theirs - same
    return found


def _sum(differences: Differences, kind: Kind) -> float:
    return sum(differences[kind].values())


def _interval(per_repeat: Sequence[float], per_fold: Sequence[float]) -> Interval:
    """The launches differ in their times, and the profile's steps in their proportions."""
    if len(per_fold) < 2:
        return intervals.mean(per_repeat)
    centre = fmean(per_fold)
    return intervals.sum_of_means([per_repeat, [value - centre for value in per_fold]])


def _fitted(found: Differences, gap: float) -> Differences:
    """Stretches or shrinks the profiles' differences to the gap that a repeat has measured.

    Differences are what is scaled, and not whole steps: the profiler adds about the same time to
    both arms, and that cancels. What the profiles do not show stays unexplained.
    """
    totals = {kind: _sum(found, kind) for kind in _KINDS}
    shown, size = sum(totals.values()), sum(map(abs, totals.values()))
    stretch = min((gap - shown) / size, _MOST_STRETCH) if size else 0.0
    fitted: Differences = defaultdict(dict)
    for kind, total in totals.items():
        if stretch >= 0:
            factor = 1 + stretch if total > 0 else 1 - stretch
        else:  # the profiler has magnified the differences, savings included
            factor = max(0.0, min(gap / shown, 1 + _MOST_STRETCH)) if shown else 0.0
        fitted[kind] = {item: factor * seconds for item, seconds in found[kind].items()}
    fitted["unexplained"] = {UNSEEN: gap - sum(_sum(fitted, kind) for kind in _KINDS)}
    return fitted


def _without_drift(slow: Costs, fast: Costs, gap: float) -> Costs:
    """Each arm has one profile, which may have met the machine at another speed. So a factor by
    which all operators differ counts only as far as the timed gap needs it."""
    ratios = sorted(
        (slow.seconds[item] / calls * their_calls / seconds, seconds)
        for item, seconds in fast.seconds.items()
        if item.operator and seconds and slow.seconds.get(item)
        if (calls := slow.calls.get(item.operator))
        if (their_calls := fast.calls.get(item.operator))
    )
    if not ratios:
        return slow
    weights = list(accumulate(seconds for _, seconds in ratios))
    common = ratios[bisect_left(weights, weights[-1] / 2)][0]
    shared = {
        item: min(seconds / common, fast.seconds.get(item, 0.0)) * (common - 1)
        for item, seconds in slow.seconds.items()
    }
    drift = sum(shared.values())
    missing = gap - (sum(slow.seconds.values()) - drift - sum(fast.seconds.values()))
    kept = max(0.0, min(missing / drift, 1.0)) if drift else 0.0
    seconds = {item: value - (1 - kept) * shared[item] for item, value in slow.seconds.items()}
    return Costs(seconds, slow.calls)


def _folds(arm: ArmCosts) -> list[Costs]:
    """Splits the profile's usual steps into a few runs of steps."""
    count = min(_FOLDS, len(arm.usual_steps))
    size = len(arm.usual_steps) / max(1, count)
    return [
        mean_costs(arm.usual_steps[round(n * size) : round((n + 1) * size)]) for n in range(count)
    ]


def _added(*parts: Differences, factor: float = 1.0) -> Differences:
    total: Differences = defaultdict(lambda: defaultdict(float))
    for part in parts:
        for kind, items in part.items():
            for item, seconds in items.items():
                total[kind][item] += factor * seconds
    return total


def _mean(parts: Sequence[Differences]) -> Differences:
    return _added(*parts, factor=1 / len(parts))


def _times(costs: Costs, factor: float) -> Costs:
    seconds = {item: factor * value for item, value in costs.seconds.items()}
    return Costs(seconds, {operator: factor * count for operator, count in costs.calls.items()})


def _batch_ratio(slow: Result, fast: Result) -> float:
    """Speed is in samples, so steps of different sizes are compared for the same number."""
    sizes = [
        (run.timing.samples_per_second or 0) / (run.timing.steps_per_second or 1)
        for run in (slow, fast)
    ]
    ratio = sizes[0] / sizes[1] if all(sizes) else 1.0
    return 1.0 if abs(ratio - 1) < 1e-6 else ratio


def _with_late_rank(part: Slowdown, slow: ArmCosts, fast: ArmCosts) -> Slowdown:
    if part.kind == "communication" or part.seconds.estimate < 0 or not slow.steps:
        return part
    kind: Kind = part.kind
    if kind == "extra_work" and next(iter(part.items)).operator:
        kind = "operator"
    leads = [sum(arm.lead(kind).values()) for arm in (slow, fast)]
    spent = [fmean(step.of_kind(kind) for step in arm.steps) for arm in (slow, fast)]
    if leads[0] - leads[1] <= max(0.0, spent[0] - spent[1]) / 2 or spent[0] <= spent[1]:
        return part
    return replace(part, is_uneven=True, late_rank=slow.late_rank(kind))
