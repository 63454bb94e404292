"""Reads each script's clipping limit from the aligned step whose loss was enlarged."""

import math

from bench.parity.evidence import Pair
from bench.parity.findings import Cause
from bench.parity.sketches import length
from bench.wire.observed import LOSS_FACTORS, Observation


def was_tested(seen: Observation) -> bool:
    whole = len(seen.steps) == len(LOSS_FACTORS) and math.isfinite(length(seen.steps[-1].gradients))
    return whole and "refused_step" not in seen.obstacles


def limit(seen: Observation) -> float | None:
    """Returns the norm to which the last step's enlarged gradient was cut, if it was cut."""
    if not was_tested(seen):
        return None
    first, second, *_, last = (length(step.gradients) for step in seen.steps)
    usual = first / LOSS_FACTORS[0]
    if seen.gradient_dtype == "float16":  # the first step's tiny gradient may have become 0
        usual = max(usual, second)
    return last if last / LOSS_FACTORS[-1] < 0.05 * usual else None


def limits_differ(pair: Pair) -> bool:
    first, second = limit(pair.x), limit(pair.y)
    if first is None or second is None:
        return first != second and was_tested(pair.x) and was_tested(pair.y)
    return not math.isclose(first, second, rel_tol=0.01 if pair.exact else 0.05)


def is_constant(pair: Pair) -> bool:
    """Whether a script cut even the first step's tiny gradient, as it does if it clips before it
    has undone a loss scaler's factor."""
    both = pair.x, pair.y
    return any(length(s.steps[0].gradients) > 0.5 * (limit(s) or math.inf) for s in both)


def other_limit(pair: Pair) -> Cause:
    def cut(norm: float | None) -> str:
        return "is not clipped" if norm is None else f"is cut to a norm of {norm:.3g}"

    x, y = limit(pair.x), limit(pair.y)
    finding = f"A large gradient {cut(y)} in {pair.b.label}, and {cut(x)} in {pair.a.label}."
    if x and y and math.isclose(x, y, rel_tol=0.01):
        finding = f"Both clip a large gradient to a norm of {x:.3g}, but in other directions."
    return Cause(
        "clipping",
        f"{finding} Check the limit, whether it is on the norm or on each value, and that clipping "
        "comes after the last backward pass, the all-reduce and unscale_.",
    )
