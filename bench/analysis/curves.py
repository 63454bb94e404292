"""Thins a run's series to what a chart can show, so that its events can be freed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.analysis.steps import Steps

_MOST_POINTS = 400
_RATE_POINTS = 40


class Curve(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]


@dataclass(frozen=True)
class Curves:
    """The x values of each curve are seconds of training, unless its comment says otherwise."""

    samples_per_second: Curve | None = None
    loss: Curve | None = None
    """Its x values are steps."""
    gpu_memory_bytes: Curve | None = None
    host_memory_bytes: Curve | None = None
    """Its x values are seconds since the launch."""
    eta_seconds: Curve | None = None
    scores: Mapping[str, Curve] = field(default_factory=dict)
    scores_by: str = "step"
    """The unit of the scores' x values: `step` or `second`."""


def measured_curves(
    steps: Steps,
    samples: NDArray[Any],
    job_steps: int | None,
    evaluations: Sequence[Mapping[str, Any]] = (),
) -> Curves:
    table, elapsed, timed = steps.table, steps.seconds.cumsum(), slice(steps.untimed, None)
    done = table["samples"].cumsum()
    seconds = np.array([each["train_seconds"] for each in evaluations], float)
    return Curves(
        samples_per_second=rates(elapsed, done) if done.any() else None,
        loss=means(table["step"], table["loss"]),
        gpu_memory_bytes=peaks(elapsed, table["gpu_reserved_bytes"]),
        host_memory_bytes=peaks(samples["t"], samples["largest_memory_bytes"]),
        eta_seconds=peaks(elapsed[timed], steps.eta_seconds(job_steps or len(steps))[timed]),
        scores={
            name: _known(
                seconds, np.array([each["scores"].get(name, np.nan) for each in evaluations])
            )
            for name in (evaluations[-1]["scores"] if evaluations else ())
        },
        scores_by="second",
    )


def rates(elapsed: NDArray[Any], done: NDArray[Any]) -> Curve | None:
    """Gives the work per second in each bin, from running totals of time and work."""
    elapsed, done = _known(elapsed, done)
    if not len(done):
        return None
    began, done_before = 0, 0
    ticks = np.flatnonzero(np.diff(elapsed)) + 1
    if len(ticks) < len(done) - 1:
        # Steps share a coarse time stamp, so the time is known only where the stamp changes.
        # The stretches before the first change and after the last are of unknown length.
        if len(ticks) > 1:
            began, done_before = elapsed[ticks[0]], done[ticks[0]]
        known = ticks[1:] if len(ticks) > 1 else np.array([-1])
        elapsed, done = elapsed[known], done[known]
    _, last = _bins(len(done), _RATE_POINTS)
    seconds, work = np.diff(elapsed[last], prepend=began), np.diff(done[last], prepend=done_before)
    took_time = seconds > 0
    if not took_time.any():
        return None
    return Curve(elapsed[last][took_time], work[took_time] / seconds[took_time])


def means(x: NDArray[Any], y: NDArray[Any]) -> Curve | None:
    x, y = _known(x, y)
    if not len(x):
        return None
    first, last = _bins(len(x), _MOST_POINTS)
    return Curve(x[last], np.add.reduceat(y, first) / (last + 1 - first))


def peaks(x: NDArray[Any], y: NDArray[Any]) -> Curve | None:
    """Keeps the highest value of each bin, so that thinning never loses a peak."""
    x, y = _known(x, y)
    if not len(x):
        return None
    first, _ = _bins(len(x), _MOST_POINTS)
    return Curve(x[first], np.maximum.reduceat(y, first))


def _known(x: NDArray[Any], y: NDArray[Any]) -> Curve:
    both = np.isfinite(x) & np.isfinite(y)
    return Curve(x[both], y[both])


def _bins(count: int, most: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Splits `count` points into at most `most` bins, and gives their first and last indices."""
    first = np.arange(0, count, -(-count // most))
    return first, np.append(first[1:], count) - 1
