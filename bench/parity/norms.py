"""Compares probes by the norms that a loop reports, and checks one against its clipping limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    problems: list[str]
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
                problems.append(f"{quantity} {first:.6g} against {second:.6g}")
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


def clipping_problem(probe: Probe, label: str) -> str | None:
    """Finds the first step whose gradient reached the optimizer with the wrong norm. This needs no
    second arm, so it also finds a flaw that both arms have."""
    limit = probe.max_grad_norm
    for number, step in enumerate(probe.steps, 1):
        if step.received_norm is None:
            continue
        expected = min(step.gradient_norm, limit or math.inf)
        if abs(step.received_norm - expected) > RECEIVED_TOLERANCE * expected:
            clipping = f"clipping at {limit:g}" if limit else "no clipping"
            problem = (
                f"the optimizer of {label} received a gradient of norm {step.received_norm:.4g}, "
                f"but the reported norm of {step.gradient_norm:.4g} and {clipping} give "
                f"{expected:.4g}"
            )
            return _at_step(number, problem, probe)
    return None


def checks_clipping(probe: Probe) -> bool:
    """Whether the optimizer's gradient was seen in a step that clipping, if any, had to shorten."""
    return any(
        step.received_norm is not None and step.gradient_norm > (probe.max_grad_norm or 0)
        for step in probe.steps
    )


def samples_problem(a: int, b: int) -> str:
    return f"samples {a} against {b}" if a != b else "samples differ in content"


def _at_step(step: int, problem: str, *probes: Probe) -> str:
    precisions = " and ".join(dict.fromkeys(probe.precision for probe in probes))
    return f"probe step {step} ({precisions}): {problem}"


def _low_precision_tolerance(step: int, same_arithmetic: bool) -> float:
    """After one update the weights differ in their last bits, if only by the order of a sum. Some
    then round the other way, and within a few layers the arms' rounding errors are unrelated."""
    return SAME_ROUNDING_TOLERANCE if same_arithmetic and step == 1 else OTHER_ROUNDING_TOLERANCE


def _parameter_problems(a: Sequence[ProbeStep], b: Sequence[ProbeStep]) -> list[str]:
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
    return [
        f"the optimizers received gradients of norm {first[worst]:.4g} against "
        f"{second[worst]:.4g} for {worst}, and {len(wrong)} of {len(first)} parameters differ"
    ]
