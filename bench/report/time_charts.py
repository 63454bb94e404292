"""Charts with a line per launch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from bench.analysis.groups import Group
from bench.analysis.summary import Result
from bench.report import style
from bench.report.arm_charts import time_unit

Series = tuple[NDArray[Any], NDArray[Any]]

_MOST_POINTS = 400
_RATE_POINTS = 40
_DASHES = ["-", (0, (4, 3)), (0, (1, 2)), (0, (5, 2, 1, 2))]


def throughput(group: Group) -> Figure | None:
    def series(run: Result) -> Series:
        steps = run.steps
        starts = _bins(len(steps), _RATE_POINTS)
        seconds = np.add.reduceat(steps.seconds, starts)
        return seconds.cumsum(), np.add.reduceat(steps.table["samples"], starts) / seconds

    note = "A line per launch. Warm-up is drawn here, but left out of the speed figures."
    return _over_time(group, "Throughput", "samples per second", "training time", series, note)


def loss(group: Group) -> Figure | None:
    def series(run: Result) -> Series:
        table = run.steps.table
        starts = _bins(len(table), _MOST_POINTS)
        ends = np.append(starts[1:], len(table))
        return ends, np.add.reduceat(table["loss"], starts) / (ends - starts)

    if not (lines := _lines(group, series)):
        return None
    figure = style.new_figure("Loss", 3.3, "Arms that do the same work lie on top of each other.")
    axes = figure.subplots()
    _draw(figure, axes, group, lines, dashed=True)
    axes.set(xlabel="step", ylabel="training loss")
    axes.locator_params(axis="x", integer=True)
    return figure


def memory(group: Group) -> Figure | None:
    def gpu(run: Result) -> Series:
        return run.steps.seconds.cumsum(), run.steps.table["gpu_reserved_bytes"] / 2**30

    def host(run: Result) -> Series:
        known = [s for s in run.events.samples if any(s.rank_memory_bytes)]
        sizes = [max(filter(None, sample.rank_memory_bytes)) / 2**30 for sample in known]
        return np.array([sample.t for sample in known]), np.array(sizes)

    if any(run.summary.peak_gpu_memory_bytes for arm in group.arms.values() for run in arm.runs):
        note = "What torch's allocator has reserved on the largest rank. A line per launch."
        if figure := _over_time(group, "GPU memory", "GiB", "training time", gpu, note):
            return figure
    note = "The resident memory of the largest rank. A line per launch."
    return _over_time(group, "Host memory", "GiB", "time since launch", host, note, trains=False)


def eta(group: Group) -> Figure | None:
    runs = [run for arm in group.arms.values() for run in arm.runs if run.steps]
    longest = max(
        (run.steps.seconds.mean() * (run.record.job_steps or 0) for run in runs), default=0
    )
    unit, per_unit = time_unit(longest)

    def series(run: Result) -> Series:
        steps = run.steps
        left = steps.eta_seconds(run.record.job_steps or len(steps)) / per_unit
        return steps.seconds.cumsum()[steps.untimed :], left[steps.untimed :]

    note = "The job's training time left, as estimated at that moment. A line per launch."
    return _over_time(group, "ETA", f"{unit} left", "training time", series, note)


def _bins(count: int, most: int) -> NDArray[Any]:
    return np.arange(0, count, -(-count // most))


def _lines(
    group: Group, series: Callable[[Result], Series], trains: bool = True
) -> list[tuple[int, Series]]:
    lines = [
        (index, series(run))
        for index, arm in enumerate(group.arms.values())
        for run in arm.runs
        if run.steps or not trains
    ]
    return [(index, (x, y)) for index, (x, y) in lines if len(x)]


def _over_time(
    group: Group,
    title: str,
    ylabel: str,
    clock: str,
    series: Callable[[Result], Series],
    note: str,
    trains: bool = True,
) -> Figure | None:
    if not (lines := _lines(group, series, trains)):
        return None
    unit, per_unit = time_unit(max(x[-1] for _, (x, _) in lines))
    figure = style.new_figure(title, 3.3, note)
    axes = figure.subplots()
    _draw(figure, axes, group, [(index, (x / per_unit, y)) for index, (x, y) in lines])
    axes.set(xlabel=f"{clock}, {unit}", ylabel=ylabel)
    return figure


def _draw(
    figure: Figure, axes: Axes, group: Group, lines: list[tuple[int, Series]], dashed: bool = False
) -> None:
    handles: dict[int, Line2D] = {}
    for index, (x, y) in lines:
        # Each bin's highest value, so that thinning a long line never loses a peak.
        starts = _bins(len(x), _MOST_POINTS)
        (handles[index],) = axes.plot(
            x[starts],
            np.fmax.reduceat(y, starts),
            color=style.colour(index),
            linestyle=_DASHES[index % len(_DASHES)] if dashed else "-",
            marker=style.marker(index) if len(x) < 10 else None,
            lw=1.3,
            alpha=0.85,
        )
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    labels = list(group.arms)
    style.legend(figure, handles.values(), [labels[index] for index in handles])
