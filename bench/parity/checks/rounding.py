"""Tells a fault from rounding, in the step that compares two scripts layer by layer.

In 16 bits, honest scripts' whole gradients differ by more than faulty ones' do. With every module
given the same input they do not, and docs/parity.md has the limits.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from bench.parity import phrases
from bench.parity.checks import clipping, layer
from bench.parity.checks.explanations import Disagreement, other_inputs, scaled_gradient
from bench.parity.evidence import Pair
from bench.parity.findings import Cause, Difference, Finding, Measured, NotChecked, doubt
from bench.parity.norms import OTHER_ROUNDING_TOLERANCE
from bench.parity.sketches import distance, length
from bench.wire.observed import ObservedStep

_SAME_FORWARD = 0.02
"""The limit on the gradients if every module gave the very same output."""
_OTHER_FORWARD = 0.10
_LEAST_FACTOR = 0.03


def own_precision(pair: Pair) -> Iterator[Finding]:
    """Yields a cause, or a doubt, or else how far rounding moves the result."""
    first, second = pair.x.by_layer, pair.y.by_layer
    if not first or not second:
        yield doubt("layers", "a script ended or failed in the step that compares its layers")
        return
    gaps, apart = layer.gaps(pair), distance(first.step.gradients, second.step.gradients)
    is_forced = gaps is not None and first.is_whole and second.is_whole
    tolerance = _SAME_FORWARD if is_forced and not gaps else _OTHER_FORWARD
    step = Disagreement(
        pair, 1, first.step, second.step, (first.loss, second.loss), tolerance, True
    )
    if not pair.exact and (cause := _other_tokens(pair)):
        yield cause
    elif found := layer.first_gap(pair, must_persist=apart <= tolerance):
        in_fp32_too = None if pair.exact else step.in_the_forward_pass()
        yield in_fp32_too or layer.other_output(pair, *found, kind="precision")
    elif not math.isfinite(apart):
        yield NotChecked("gradients", "the gradients in 16 bits, which overflowed")
    elif not pair.exact and (cause := _other_scale(step) or _other_setting(step, apart)):
        yield cause
    elif apart > (tolerance if is_forced else OTHER_ROUNDING_TOLERANCE):
        cause = step.explain()
        if pair.exact:
            cause = replace(cause, text=f"{cause.text} With autocast switched off, they agree.")
        yield cause
    elif apart > tolerance or (gaps is None and not pair.exact and apart > _SAME_FORWARD):
        yield doubt(
            "layers",
            f"in 16 bits the gradients are {phrases.apart(apart)}, and only comparing each layer "
            "could tell rounding from a fault, which takes the same micro-batches",
        )
    else:
        yield Measured(own_precision_deviation=apart)
        if apart or gaps:
            yield Difference("equivalent", "rounding", _effect(gaps, apart))


def _effect(gaps: dict[str, float] | None, apart: float) -> str:
    layers = (
        f"no layer's output by more than {phrases.share(max(gaps.values()))} and " if gaps else ""
    )
    return (
        f"rounding moves {layers}the gradient by {phrases.share(apart)}, as the precision explains"
    )


def _other_tokens(pair: Pair) -> Cause | None:
    """A few tokens move a gradient less than rounding does, but they can be counted. Other padding
    alone would leave the targets as they are, and another loss function the inputs."""
    if pair.x.unreduced_loss or pair.y.unreduced_loss:
        return None
    for x, y in zip(pair.x.steps, pair.y.steps, strict=False):
        first, second = (sum(terms[0] for terms in step.loss_terms) for step in (x, y))
        if first and second and first != second and x.inputs[0] != y.inputs[0]:
            return other_inputs(pair, x.inputs[0], y.inputs[0])
    return None


def _other_setting(step: Disagreement, apart: float) -> Cause | None:
    return layer.other_loss_setting(step.pair) if apart > _SAME_FORWARD else None


def _other_scale(by_layer: Disagreement) -> Cause | None:
    """Rounding turns a gradient more than it stretches it, and hardly moves the loss."""
    pair, loss_ratio = by_layer.pair, by_layer.losses[1] / (by_layer.losses[0] or math.nan)
    steps: list[tuple[ObservedStep, ObservedStep]] = []
    if not clipping.limits_differ(pair):
        steps.append((by_layer.x, by_layer.y))
    if not can_underflow(pair) and not clipping.is_constant(pair):
        steps.append((pair.x.steps[0], pair.y.steps[0]))  # this gradient is too short to clip
    for x, y in steps:
        ratio = length(y.gradients) / (length(x.gradients) or math.nan)
        if not ratio > 0 or abs(ratio - 1) < _LEAST_FACTOR:
            continue
        is_only_stretched = distance(x.gradients, y.gradients, ratio) < min(abs(ratio - 1) / 3, 0.1)
        if is_only_stretched or abs(ratio - loss_ratio) < 0.6 * min(abs(loss_ratio - 1), 0.2):
            factor = loss_ratio if abs(ratio - loss_ratio) < abs(ratio - 1) / 2 else ratio
            return scaled_gradient(pair, factor, (x.passes, y.passes), loss_ratio)
    return None


def can_underflow(pair: Pair) -> bool:
    """Whether the first aligned step's gradient, which is made tiny, went through fp16."""
    both = pair.x, pair.y
    return any("float16" in (s.gradient_dtype, None if s.exact else s.compute_dtype) for s in both)
