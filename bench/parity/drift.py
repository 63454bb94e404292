"""Finds the step from which two runs' losses or gradient norms diverge more than is normal.
Some drift is normal: rounding errors grow, and other dropout masks give other losses at once.
docs/parity.md gives the limits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WINDOW = 10
_ROUNDING = 1e-5
_VISIBLE = 1e-3
_JUMP = 1e-2
_FAR = 0.025
_FAR_WITH_NOISE = 0.25


@dataclass(frozen=True)
class Drift:
    quantity: str
    step: int
    """The step at which the runs begin to diverge."""
    sudden: bool
    """Whether it grew faster than rounding errors do."""


def find_drift(a: NDArray[Any], b: NDArray[Any], same_rounding: bool) -> Drift | None:
    """`a` and `b` hold equally many steps. `same_rounding` says that both ran in fp32 with the same
    arithmetic and dropout masks, so that only the order of their sums differs."""
    if not len(a):
        return None
    losses = _relative_gaps(a["loss"], b["loss"])
    if not same_rounding:
        # The noise of single steps cancels in a mean over several.
        means = np.abs(np.convolve(losses, np.ones(_WINDOW))[: len(losses)]) / _WINDOW
        far = _first(means > _FAR_WITH_NOISE)
        if far is None:
            return None
        while far and abs(losses[far - 1]) > _FAR_WITH_NOISE:
            far -= 1
        return Drift("loss", far + 1, False)
    norms = _relative_gaps(a["gradient_norm"], b["gradient_norm"])
    found = []
    for quantity, gaps in (("loss", abs(losses)), ("gradient norm", abs(norms))):
        jump, start = _first(gaps > _JUMP), _first(gaps > _ROUNDING)
        if jump is not None and start is not None and jump - start < 2:
            found.append(Drift(quantity, start + 1, True))
    if not found and (abs(losses) > _FAR).any():
        return Drift("loss", (_first(abs(losses) > _VISIBLE) or 0) + 1, False)
    return min(found, key=lambda drift: drift.step, default=None)


def _relative_gaps(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    """Divides each gap by the mean so far, since a single step's loss may be nearly zero."""
    known = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(known, a, 0), np.where(known, b, 0)
    level = np.maximum(abs(a), abs(b)).cumsum() / np.maximum(known.cumsum(), 1)
    gaps: NDArray[np.float64] = (a - b) / np.where(level > 0, level, 1)
    return gaps


def _first(condition: NDArray[np.bool_]) -> int | None:
    return int(condition.argmax()) if condition.any() else None
