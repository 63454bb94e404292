"""Follows two scripts as they were written, for as long as only rounding sets them apart.

Rounding errors grow from step to step, so a fault is a gap that opens faster than they can.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bench.parity.evidence import Pair, Step
from bench.parity.sketches import gap, is_rearranged, relative_gap, same_values

Part = Literal["gradient", "change", "buffers"]
_GROWTH = 50
"""In a sensitive model, a gap grows by up to this factor in a step without any fault."""
_EXACT_STEPS = 3
"""After this many steps without any gap, the scripts are known to round alike."""
_PROVING_STEPS = 8
_GROSS = 0.35
"""An activation that flips, or Adam's step on a gradient of pure rounding, stays below this."""
_WEIGHT_ROUNDING = 2e-7


class _Limits(NamedTuple):
    first_step: float
    after_exact_steps: float
    loss_jump: float
    drifted: float
    """From this gap between the gradients on, a fault could no longer be told from rounding."""


_FP32 = _Limits(first_step=1e-3, after_exact_steps=1e-4, loss_jump=1e-4, drifted=5e-3)
_LOW_PRECISION = _Limits(first_step=_GROSS, after_exact_steps=0.02, loss_jump=0.05, drifted=0.1)


class Gaps(NamedTuple):
    loss: float = 0.0
    gradient: float = 0.0
    change: float = 0.0
    buffers: float = 0.0


@dataclass(frozen=True)
class Parting:
    step: Step
    part: Part
    gaps: Gaps


@dataclass(frozen=True)
class InStep:
    steps: int
    """How many steps agreed."""
    worst: Gaps
    close_steps: int = 0
    """How many of the first of them agreed as closely as fp32 must."""
    parting: Parting | None = None
    """The step after those, if its gap opened too suddenly to be rounding."""

    @property
    def is_proof(self) -> bool:
        """Whether that is enough to do without the aligned steps."""
        is_close = self.worst.gradient <= _FP32.drifted
        return self.steps >= _EXACT_STEPS and (is_close or self.close_steps >= _PROVING_STEPS)

    @property
    def is_exact(self) -> bool:
        return self.steps >= _EXACT_STEPS and not (self.worst.gradient or self.worst.change)


def follow(pair: Pair) -> InStep:
    limits, found = _FP32 if is_all_fp32(pair) else _LOW_PRECISION, InStep(0, Gaps())
    measure = _Measure(pair)
    for step in pair.steps:
        if step.x.skipped != step.y.skipped:
            break
        gaps = Gaps() if step.x.skipped else measure.gaps(step)
        if part := _sudden(gaps, found, limits):
            return replace(found, parting=Parting(step, part, gaps))
        if found.steps and not gaps.gradient <= limits.drifted:
            break
        worst = Gaps(*map(max, gaps, found.worst))
        is_close = worst.gradient <= _FP32.drifted
        found = InStep(step.number, worst, step.number if is_close else found.close_steps)
    return found


def is_all_fp32(pair: Pair) -> bool:
    return pair.exact and not (pair.x.is_rounded or pair.y.is_rounded)


def have_one_start(pair: Pair) -> bool:
    return all(same_values(*each) or is_rearranged(*each) for each in pair.shared.values())


def _sudden(gaps: Gaps, before: InStep, limits: _Limits) -> Part | None:
    worst = before.worst
    if not before.steps:
        return None if gaps.gradient <= limits.first_step else "gradient"
    if before.is_exact:
        tight = limits.after_exact_steps
        if gaps.change > 10 * tight:
            return "change"
        if not gaps.gradient <= tight:
            return "gradient"
        return "buffers" if gaps.buffers > max(tight, _GROWTH * worst.buffers) else None
    if gaps.change > max(_GROSS, _GROWTH * worst.change, _GROWTH * worst.gradient):
        return "change"
    # An activation that flips makes the gradient jump, but never the loss.
    loss_jumps = gaps.loss > max(limits.loss_jump, _GROWTH * worst.loss, 5 * worst.gradient)
    least = limits.first_step if loss_jumps else max(_GROSS, 2 * limits.first_step)
    if not gaps.gradient <= max(least, _GROWTH * worst.gradient):
        return "gradient"
    return "buffers" if gaps.buffers > _GROWTH * max(limits.first_step, worst.buffers) else None


class _Measure:
    def __init__(self, pair: Pair) -> None:
        x, y = pair.x, pair.y
        # Projections change if values are stored in another order, as in a fused matrix.
        has_other_order = x.matched_by_order or y.matched_by_order or pair.rearranged
        self._figures = 1 if has_other_order or pair.unshared(x) or pair.unshared(y) else 3
        weights = math.hypot(*(p.start[0] for p in x.parameters.values() if p.start))
        self._rounding = _WEIGHT_ROUNDING * weights
        self._has_buffers = pair.has_one_layout
        self._has_change = all(p.dtype == q.dtype for p, q in pair.shared.values())
        first = pair.steps[0] if pair.steps else None
        # A stack may sum a loss where another takes the mean, and make up for that later.
        self._loss_ratio = (first.y.loss / first.x.loss if first and first.x.loss else 0) or 1.0

    def gaps(self, step: Step) -> Gaps:
        x, y, kept = step.x, step.y, slice(self._figures)
        losses = x.loss, y.loss / self._loss_ratio
        change = max(0.0, gap(x.change[kept], y.change[kept]) - self._rounding)
        return Gaps(
            abs(losses[0] - losses[1]) / (max(map(abs, losses)) or 1),
            relative_gap(x.gradient[kept], y.gradient[kept]),
            change / (max(x.change[0], y.change[0]) or 1) if self._has_change else 0.0,
            relative_gap(x.buffers, y.buffers) if self._has_buffers else 0.0,
        )
