"""What the optimizers make of a gradient: their settings, their rates and their updates."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from bench.parity import phrases
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, Measured, real_causes
from bench.parity.in_step import follow
from bench.wire.observed import LOWEST_RATE

_WEIGHT_ROUNDING = 2e-7
_LEAST_DECAY = 5e-7
"""A smaller share of a weight than this is lost in fp32's rounding."""


class _Rates(NamedTuple):
    step: int
    x: float | None
    y: float | None
    parameter: str | None = None


def left_out_of_the_optimizer(arm: Evidence) -> Cause | None:
    names = [name for name, p in arm.seen.parameters.items() if p.has_gradient and p.group is None]
    if not names:
        return None
    return Cause(
        "trainable_parameters",
        f"{arm.label} computes gradients for {phrases.parameters(names)} that no optimizer has. "
        "Add them to the optimizer, or freeze them.",
        names[0],
    )


def optimizer_settings(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Another class alone is no difference, since many compute the same update."""
    groups, differing = _groups(pair), dict[tuple[str, str, str], list[str]]()
    for (i, j), names in groups.items():
        first, second = pair.x.groups[i], pair.y.groups[j]
        for key in (k for k in first if k in second and k != "class" and first[k] != second[k]):
            if key != "weight_decay" or not _decays_alike(pair, names, (i, j)):
                differing.setdefault((key, str(first[key]), str(second[key])), []).extend(names)
    sentences, places = [], []
    for (key, x, y), names in list(differing.items())[:3]:
        is_all = len(names) == sum(map(len, groups.values()))
        text = f"{pair.b.label}'s optimizer has {key}={y} and {pair.a.label}'s has {key}={x}"
        sentences.append(text + ("." if is_all else f", for {phrases.parameters(names)}."))
        places.append(None if is_all else names[0])
    if sentences:
        yield Cause("optimizer", " ".join(sentences), places[0], step=1)


def decay_by_hand(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Finds weights that shrink in one script, although the optimizers' settings agree."""
    if real_causes(found) or not _started_alike(pair):
        return
    x, y = pair.x.steps[0].shrinkage, pair.y.steps[0].shrinkage
    names = [name for name in x if name in y and len(pair.x.parameters[name].shape) > 1]
    gaps = [y[name] - x[name] for name in names]
    has_one_sign = gaps and (min(gaps) > 0 or max(gaps) < 0)
    is_uniform = has_one_sign and math.isclose(min(gaps), max(gaps), rel_tol=0.2)
    if is_uniform and len(gaps) > 1 and abs(share := median(gaps)) > _LEAST_DECAY:
        more, less = (pair.b, pair.a) if share > 0 else pair.arms
        yield Cause(
            "optimizer",
            f"In a step, {more.label} shrinks its weights by {abs(share):.2g} of their size more "
            f"than {less.label} does. Check for weight decay that is applied by hand.",
            names[0],
            step=1,
        )


def learning_rate(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    rates = [each for each in _all_rates(pair) if each.x is not None and each.y is not None]
    for step, x, y, name in sorted(rates, key=lambda each: each.step):
        assert x is not None
        assert y is not None
        if not same_rate(x, y):
            by_group = {(each.x, each.y) for each in rates if each.step == step and each.parameter}
            yield other_rate(pair, x, y, step, name if len(by_group) > 1 else None)
            return
    yield Measured(compared_rates=max((each.step for each in rates), default=None))


def other_rate(pair: Pair, x: float, y: float, step: int, name: str | None = None) -> Cause:
    digits, steps = 3 if abs(x - y) > 0.01 * max(x, y) else 7, pair.x.steps
    is_scheduled = step > 1 or any(each.learning_rates != steps[0].learning_rates for each in steps)
    is_mixed = pair.a.is_a_runner != pair.b.is_a_runner
    hint = " For a runner, max_steps is the schedule's length." if is_mixed else ""
    return Cause(
        "learning_rate",
        f"At step {step:,}, {pair.b.label}'s learning rate{f' for {name}' if name else ''} is "
        f"{y:.{digits}g} and {pair.a.label}'s is {x:.{digits}g}. Check the rate, the warm-up, the "
        f"schedule's length, and how often the scheduler steps.{hint}",
        name,
        step,
        may_follow_from_the_epoch=is_scheduled and pair.shows_parameters,
    )


def same_rate(a: float, b: float) -> bool:
    """Long schedules part very slowly, so the tolerance is only what rounding needs."""
    in_fp32 = any(float(np.float32(rate)) == rate for rate in (a, b))
    return math.isclose(a, b, rel_tol=1e-6 if in_fp32 else 1e-9, abs_tol=1e-15)


def in_aligned_step(pair: Pair, index: int, tolerance: float) -> Cause | None:
    if pair.ran_as_written and any(p.dtype != q.dtype for p, q in pair.shared.values()):
        return None  # 16-bit weights lose a part of each update, which has a cause of its own
    x, y = (math.hypot(*seen.steps[index].updates.values()) for seen in (pair.x, pair.y))
    weights = math.hypot(*(p.start[0] for p in pair.x.parameters.values() if p.start))
    allowed = tolerance * max(x, y) + _WEIGHT_ROUNDING * weights
    # An optimizer's own weight decay is part of its update, and one by hand is not.
    for i, j in _groups(pair) if pair.ran_as_written else ():
        allowed += abs(_declared_decay(pair, index, (i, j)) or 0) * weights
    if abs(x - y) <= allowed:
        return None
    cause = other_update(pair, x, y, index + 1)
    first, second = (seen.steps[index].updates for seen in (pair.x, pair.y))
    ratios = [second[name] / first[name] for name in first if first[name] and name in second]
    is_uniform = len(ratios) > 1 and all(math.isclose(r, ratios[0], rel_tol=0.01) for r in ratios)
    if is_uniform and pair.ran_as_written and pair.x.groups == pair.y.groups and not index:
        text = f"Every update of {pair.b.label} is {y / x:#.3g} times {pair.a.label}'s, from the "
        text += "same gradient and settings. Check what scales the rate on its way to the weights."
        return Cause("learning_rate", text, step=1)
    return cause


def other_update(pair: Pair, x: float, y: float, step: int) -> Cause:
    a, b = pair.a.label, pair.b.label
    first, second = (
        " and ".join(sorted({group["class"] for group in seen.groups})) for seen in (pair.x, pair.y)
    )
    hint = "Check the optimizer's settings, and anything else that changes the weights."
    if first != second:
        hint = f"{b} uses {second}, and {a} uses {first}."
    finding = f"For the same gradient, step {step} moves the weights by {y:.3g} in {b} and by "
    return Cause("optimizer", f"{finding}{x:.3g} in {a}. {hint}", step=step)


def _groups(pair: Pair) -> dict[tuple[int, int], list[str]]:
    """Lists the trained parameters by the pair of groups in which the two scripts have them."""
    found: dict[tuple[int, int], list[str]] = {}
    for name, (p, q) in pair.shared.items():
        if p.group is not None and q.group is not None and p.has_gradient:
            found.setdefault((p.group, q.group), []).append(name)
    return found


def _started_alike(pair: Pair) -> bool:
    """Whether the first aligned step had the same inputs, at a rate that was the scripts' own."""
    x, y = pair.x.steps[0], pair.y.steps[0]
    is_own_rate = all(rate >= LOWEST_RATE for rate in x.learning_rates if rate is not None)
    return pair.exact and is_own_rate and math.isclose(x.inputs[2], y.inputs[2], rel_tol=1e-6)


def _declared_decay(pair: Pair, index: int, groups: tuple[int, int]) -> float | None:
    """The share by which b's optimizer says that it shrinks a weight more than a's does."""
    rate = _at(pair.x.steps[index].learning_rates, groups[0])
    first, second = pair.x.groups[groups[0]], pair.y.groups[groups[1]]
    if rate is None or rate < LOWEST_RATE:
        return None
    return rate * float((second.get("weight_decay") or 0) - (first.get("weight_decay") or 0))


def _decays_alike(pair: Pair, names: Sequence[str], groups: tuple[int, int]) -> bool:
    """Whether the weights shrink alike although the settings differ, as when a script applies the
    decay itself. Medians leave out parameters whose gradient is only rounding noise."""
    for index, (x, y) in enumerate(zip(pair.x.steps, pair.y.steps, strict=False)):
        declared = _declared_decay(pair, index, groups)
        both = [name for name in names if name in x.shrinkage and name in y.shrinkage]
        if pair.exact and both and declared and abs(declared) > _LEAST_DECAY:
            gap = median(abs(y.shrinkage[name] - x.shrinkage[name]) for name in both)
            return gap < 0.1 * abs(declared)
    return False


def _all_rates(pair: Pair) -> Iterator[_Rates]:
    for number, (x, y) in enumerate(zip(pair.x.steps, pair.y.steps, strict=False), 1):
        for (i, j), names in _groups(pair).items():
            yield _Rates(number, _at(x.learning_rates, i), _at(y.learning_rates, j), names[0])
    # A loss scaler's skipped step may hold a scheduler back, and that is no fault.
    last = 0 if pair.a.skipped_a_step or pair.b.skipped_a_step else math.inf
    if pair.x.adaptive_rate and pair.y.adaptive_rate:
        last = min(last, follow(pair).steps + 1)
    timed = zip(pair.a.timed["learning_rate"], pair.b.timed["learning_rate"], strict=False)
    later = [_Rates(number, float(x), float(y)) for number, (x, y) in enumerate(timed, 1)]
    for number, first, second in pair.steps:
        extremes = zip(first.learning_rates[::-1], second.learning_rates[::-1], strict=False)
        later += [_Rates(number, x, y) for x, y in extremes]
    # An optimizer of a script's own may keep its rate where bench does not look, and shows 0.
    has_rates = all(any(r is not None for r in s.steps[0].learning_rates) for s in (pair.x, pair.y))
    yield from (each for each in later if each.step <= last and has_rates)
    for step, rate in pair.x.planned_rates.items() if has_rates else ():
        yield _Rates(int(step), rate, pair.y.planned_rates.get(step))


def _at(rates: Sequence[float | None], group: int) -> float | None:
    return rates[group] if group < len(rates) else None
