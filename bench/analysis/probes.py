"""Compares the parity probes of two arms, and checks each probe against its clipping limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench.analysis.notes import Note
from bench.store.schema import Probe, ProbeStep

FP32_TOLERANCE = 1e-3
SAME_ROUNDING_TOLERANCE = 0.05
"""Applies to a low-precision step taken from equal weights with the same arithmetic."""
OTHER_ROUNDING_TOLERANCE = 0.35
"""Rounding can move a large model's gradient norm this far. A factor of 2 is still caught."""
RECEIVED_TOLERANCE = 0.02
"""Applies to the gradient that the optimizer received. Some parameters have only a few values, so
compression to 16 bits moves their norms by up to half a percent."""
_NEGLIGIBLE_SHARE = 1e-3
"""A share of the whole gradient. Some gradients, such as a key bias's, are only rounding noise."""


@dataclass(frozen=True)
class Agreement:
    problems: list[Note]
    """What disagrees at the first step where anything does."""
    deviation: float
    """The largest relative difference in a loss, gradient norm or update norm."""


def compare_probes(a: Probe, b: Probe, same_arithmetic: bool = True) -> Agreement:
    in_fp32 = a.precision == b.precision == "fp32"
    largest = 0.0
    for number, (x, y) in enumerate(zip(a.steps, b.steps, strict=False), 1):
        problems = [samples_problem(x.samples, y.samples)] if x.digest != y.digest else []
        if not problems and (x.skipped or y.skipped):
            break  # an overflow has no gradient norm, and the arms may diverge after it
        tolerance = FP32_TOLERANCE if in_fp32 else _low_precision_tolerance(number, same_arithmetic)
        for quantity, first in quantities(x).items():
            second = quantities(y)[quantity]
            deviation = abs(first - second) / (max(abs(first), abs(second)) or 1)
            largest = max(largest, deviation)
            if not deviation <= tolerance:
                problems.append(Note.of("quantity", name=quantity, a=first, b=second))
        if in_fp32 and not problems:
            problems = _parameter_problems(a.steps[:number], b.steps[:number])
        if problems:
            return Agreement([_at_step(number, problem, a, b) for problem in problems], largest)
    return Agreement([], largest)


def quantities(step: ProbeStep) -> dict[str, float]:
    """Gives the figures of a step that two arms must share, under the names that users see."""
    return {
        "learning rate": step.learning_rate,
        "loss": step.loss,
        "gradient norm": step.gradient_norm / step.loss_factor,
        "update norm": step.update_norm,
    }


def clipping_problem(probe: Probe, label: str) -> Note | None:
    """Finds the first step whose gradient reached the optimizer with the wrong norm. This needs no
    second arm, so it also finds a flaw that both arms have."""
    limit = probe.max_grad_norm
    for number, step in enumerate(probe.steps, 1):
        if step.received_norm is None:
            continue
        expected = min(step.gradient_norm, limit or math.inf)
        if abs(step.received_norm - expected) > RECEIVED_TOLERANCE * expected:
            figures = {"label": label, "step": step, "limit": limit, "expected": expected}
            return _at_step(number, Note.of("wrong_clipping", **figures), probe)
    return None


def checks_clipping(probe: Probe) -> bool:
    """Whether the optimizer's gradient was seen in a step that clipping, if any, had to shorten."""
    return any(
        step.received_norm is not None and step.gradient_norm > (probe.max_grad_norm or 0)
        for step in probe.steps
    )


def samples_problem(a: int, b: int) -> Note:
    return Note.of("count", name="samples", a=a, b=b) if a != b else Note.of("other_samples")


def _at_step(step: int, problem: Note, *probes: Probe) -> Note:
    precisions = [probe.precision for probe in probes]
    return Note.of("at_probe_step", step=step, precisions=precisions, problem=problem)


def _low_precision_tolerance(step: int, same_arithmetic: bool) -> float:
    """After one update the weights differ in their last bits, if only by the order of a sum. Some
    then round the other way, and within a few layers the arms' rounding errors are unrelated."""
    return SAME_ROUNDING_TOLERANCE if same_arithmetic and step == 1 else OTHER_ROUNDING_TOLERANCE


def _parameter_problems(a: Sequence[ProbeStep], b: Sequence[ProbeStep]) -> list[Note]:
    """Names the parameter whose gradient differs most in the last of these steps, if any does."""
    first, second = a[-1].received_norms, b[-1].received_norms
    if not first or not second:
        return []
    negligible = _NEGLIGIBLE_SHARE * (a[-1].received_norm or 0)

    def deviation(name: str) -> float:
        # A norm is read from a running mean, so its error grows with the earlier steps' norms.
        scale = max(negligible, *(step.received_norms.get(name, 0) for step in (*a, *b)))
        return abs(first[name] - second[name]) / (scale or 1)

    # A runner that wraps the model may name its parameters otherwise.
    wrong = [name for name in first if name in second and not deviation(name) <= RECEIVED_TOLERANCE]
    if not wrong:
        return []
    worst = max(wrong, key=deviation)
    figures = {"a": first[worst], "b": second[worst], "differing": len(wrong), "total": len(first)}
    return [Note.of("parameter_gradient", name=worst, **figures)]
