"""Draws the charts of what happened during the launches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from bench.analysis.curves import Curve, Curves
from bench.analysis.groups import Group
from bench.report import style
from bench.report.arm_charts import time_unit

Lines = list[tuple[int, Curve]]
"""Each curve comes with the index of its arm."""

_MOST_LAUNCHES = 12
_DASHES = ["-", (0, (4, 3)), (0, (1, 2)), (0, (5, 2, 1, 2))]


class Band(NamedTuple):
    x: NDArray[Any]
    low: NDArray[Any]
    median: NDArray[Any]
    high: NDArray[Any]


def throughput(group: Group) -> Figure | None:
    note = "Warm-up is drawn here, but left out of the speed figures."
    if group.imported:
        note = "The whole job's, from the log's steps and times."
    elif any(run.record.origin for run in group.runs):
        note = "Warm-up is drawn here. It counts in a command's speed, and not in a stack's."
    lines = _lines(group, lambda curves: curves.samples_per_second)
    return _over_time(group, lines, "Throughput", "samples per second", note)


def loss(group: Group) -> Figure | None:
    if not (lines := _lines(group, lambda curves: curves.loss)):
        return None
    note = "Arms that do the same work lie on top of each other."
    if any(each.parity.level == "equivalent" for each in group.comparisons):
        note = (
            "Arms that do the same work lie together, or close if they shuffle or round otherwise."
        )
    if any(run.record.origin for run in group.runs):
        note = "As logged. Tools define and average the loss in different ways."
    figure = style.new_figure("Loss", 3.3, note)
    axes = figure.subplots()
    _draw(figure, axes, group, lines, dashed=True)
    axes.set(xlabel="step", ylabel="training loss")
    axes.locator_params(axis="x", integer=True)
    return figure


def memory(group: Group) -> Figure | None:
    if lines := _lines(group, lambda curves: curves.gpu_memory_bytes):
        note = "What torch's allocator has reserved on the largest rank."
        if group.imported:
            note = "The most that tensors had held, as logged."
        elif any(run.record.origin and run.curves.gpu_memory_bytes for run in group.runs):
            note += " A command's line is the most that tensors had held, as logged."
        drawn = {index for index, _ in lines}
        if absent := [label for index, label in enumerate(group.arms) if index not in drawn]:
            note += f" It is not known for {', '.join(absent)}."
        return _over_time(group, _scaled(lines, y=2**30), "GPU memory", "GiB", note)
    lines = _scaled(_lines(group, lambda curves: curves.host_memory_bytes), y=2**30)
    note = "The resident memory of the largest rank."
    return _over_time(group, lines, "Host memory", "GiB", note, "time since launch")


def eta(group: Group) -> Figure | None:
    if any(run.training.steps != run.training.job_steps for run in group.runs if run.pace):
        return None  # the line of a run that was cut never comes down
    lines = _lines(group, lambda curves: curves.eta_seconds)
    unit, per_unit = time_unit(max((curve.y.max() for _, curve in lines), default=0))
    note = "The job's training time left, as estimated at that moment."
    return _over_time(group, _scaled(lines, y=per_unit), "ETA", f"{unit} left", note)


def _lines(group: Group, read: Callable[[Curves], Curve | None]) -> Lines:
    return [
        (index, curve)
        for index, arm in enumerate(group.arms.values())
        for run in arm.runs[-_MOST_LAUNCHES:]
        if (curve := read(run.curves))
    ]


def _scaled(lines: Lines, x: float = 1, y: float = 1) -> Lines:
    return [(index, Curve(curve.x / x, curve.y / y)) for index, curve in lines]


def _over_time(
    group: Group, lines: Lines, title: str, ylabel: str, note: str, clock: str = "training time"
) -> Figure | None:
    if not lines:
        return None
    unit, per_unit = time_unit(max(curve.x[-1] for _, curve in lines))
    many = any(len(arm.runs) > _MOST_LAUNCHES for arm in group.arms.values())
    if len(lines) > len({index for index, _ in lines}):
        launches = f"latest {_MOST_LAUNCHES} launches" if many else "launches"
        note += f" The line is the median of an arm's {launches}, and the band is their range."
    figure = style.new_figure(title, 3.3, note)
    axes = figure.subplots()
    _draw(figure, axes, group, _scaled(lines, x=per_unit))
    axes.set(xlabel=f"{clock}, {unit}", ylabel=ylabel)
    return figure


def band(curves: Sequence[Curve]) -> Band:
    """Joins an arm's launches. Each counts only over the stretch that it has points for."""
    if len(curves) == 1:
        x, y = curves[0]
        return Band(x, y, y, y)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    values = [np.interp(x, curve.x, curve.y, left=np.nan, right=np.nan) for curve in curves]
    return Band(x, np.nanmin(values, 0), np.nanmedian(values, 0), np.nanmax(values, 0))


def _draw(figure: Figure, axes: Axes, group: Group, lines: Lines, dashed: bool = False) -> None:
    handles: dict[int, Line2D] = {}
    for index in dict.fromkeys(index for index, _ in lines):
        curves = [curve for own, curve in lines if own == index]
        x, low, median, high = band(curves)
        look = style.look(index, marked=len(x) < 10)
        dashes = _DASHES[index % len(_DASHES)] if dashed else "-"
        (handles[index],) = axes.plot(x, median, linestyle=dashes, lw=1.3, alpha=0.85, **look)
        if len(curves) > 1:
            axes.fill_between(x, low, high, color=style.colour(index), alpha=0.15, lw=0)
    axes.set_xlim(left=0)
    axes.set_ylim(min(0, *(curve.y.min() for _, curve in lines)), 1.05 * axes.get_ylim()[1])
    style.legend(figure, [(line, list(group.arms)[index]) for index, line in handles.items()])
