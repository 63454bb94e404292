"""Draws the charts that have a bar or a point for each arm."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import units
from bench.analysis import intervals
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result
from bench.analysis.verdicts import METRICS
from bench.report import style, wording

_PHASES = {
    "startup": ("start-up", "#b9bec6"),
    "data": ("waiting for data", "#E69F00"),
    "forward_backward": ("forward and backward", "#3d5a80"),
    "communication": ("exposed communication", "#CC79A7"),
    "optimizer": ("optimizer", "#98c1d9"),
    "evaluation": ("evaluation", "#009E73"),
    "checkpoint": ("checkpoints", "#F0E442"),
    "lost": ("lost to restarts", "#D55E00"),
    "other": ("other", "#e3e5e8"),
}


def headline(group: Group) -> Figure | None:
    """Draws each arm's speed and its ratio to the baseline, with the finding as the title."""
    if group.imported and not any(arm.speed for arm in group.arms.values()):
        return None
    sentence = wording.finding(group)
    note = f"{wording.setting(group)}. {about_whiskers(group)}"
    if group.example.record.mode == "lockstep" and _has_ratio_intervals(group):
        note += " The arms took turns, so it drops out of the ratio."
    height = 1.5 + 0.5 * len(group.arms) + 0.21 * style.wrapped(sentence, 84).count("\n")
    figure = style.new_figure(sentence, height + 0.4, note)
    panels = figure.subplots(1, 2 if group.comparisons else 1, sharey=True, squeeze=False)[0]
    _bars(panels[0], group, [arm.speed for arm in group.arms.values()], units.number)
    panels[0].set_xlabel("samples per second")
    if group.comparisons:
        _ratios(panels[1], group)
    return figure


def wall_clock(group: Group) -> Figure | None:
    arms = group.arms.values()
    totals = [arm.figure(lambda run: run.timing.wall_seconds) for arm in arms]
    if not any(run.timing.phase_seconds for run in group.runs) or not any(totals):
        return None
    note = f"The mean of completed launches, less lockstep pauses. {about_whiskers(group)}"
    measured = [run for run in group.runs if run.timing.phase_seconds]
    unknown = [run for run in measured if run.efficiency.reduced_bytes_per_step is None]
    if unsplit := dict.fromkeys(run.record.label for run in unknown):
        note += f" Communication is inside the other parts for {', '.join(unsplit)}."
    figure = style.new_figure("Where the wall clock went", 2.3 + 0.45 * len(arms), note)
    axes = figure.subplots()
    unit, per_unit = time_unit(max(total.estimate for total in totals if total))
    lefts, counts, bars = [0.0] * len(arms), [len(arm.completed) or 1 for arm in arms], {}
    for phase, (name, shade) in _PHASES.items():
        sums = [sum(_phases(run).get(phase, 0) for run in arm.completed) for arm in arms]
        widths = [total / count / per_unit for total, count in zip(sums, counts, strict=True)]
        if any(widths):
            bars[name] = axes.barh(range(len(arms)), widths, 0.6, lefts, color=shade)
        lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
    for row, arm in enumerate(arms):
        if walls := [run.timing.wall_seconds or 0 for run in arm.completed]:
            wall = intervals.mean(walls)
            style.end_of_bar(axes, row, wall, units.duration(wall.estimate), 1 / per_unit)
    _label_rows(axes, group)
    axes.set_xlabel(unit)
    style.legend(figure, [(bar, name) for name, bar in bars.items()])
    return figure


def _phases(run: Result) -> dict[str, float]:
    return run.timing.phase_seconds or {"other": run.timing.wall_seconds or 0}


def projection(group: Group) -> Figure | None:
    arms = group.arms.values()
    times = [arm.figure(lambda run: run.timing.projected_train_seconds) for arm in arms]
    if not any(times):
        return None
    note = f"Projected from shortened runs, without start-up or evaluation. {about_whiskers(group)}"
    figure = style.new_figure("Training time of the full job", 1.7 + 0.45 * len(arms), note)
    axes = figure.subplots()
    unit, per_unit = time_unit(max(time.estimate for time in times if time))
    _bars(axes, group, times, units.duration, 1 / per_unit)
    axes.set_xlabel(unit)
    return figure


def time_unit(longest_seconds: float) -> tuple[str, float]:
    if longest_seconds < 300:
        return "seconds", 1
    return ("minutes", 60) if longest_seconds < 3 * 3600 else ("hours", 3600)


def about_whiskers(group: Group) -> str:
    if any(len(arm.completed) > 1 for arm in group.arms.values()):
        return "Whiskers are 95% intervals over launches; an arm's own include the machine's drift."
    return "One launch per arm gives no interval."


def _has_ratio_intervals(group: Group) -> bool:
    return any(each.speed and each.speed.low is not None for each in group.comparisons)


def arm_name(group: Group, label: str) -> str:
    """Marks an arm that did different work, since a chart may be shared without its report."""
    unfair = any(c.candidate == label and c.parity.level == "different" for c in group.comparisons)
    return f"{label} (different work)" if unfair else label


def _bars(
    axes: Axes,
    group: Group,
    values: Sequence[Interval | None],
    show: Callable[[float], str],
    scale: float = 1,
) -> None:
    for row, value in enumerate(values):
        if value:
            axes.barh(row, scale * value.estimate, 0.6, color=style.colour(row))
            style.end_of_bar(axes, row, value, show(value.estimate), scale)
        else:
            axes.text(0, row, " no figure", va="center", color=style.GREY)
    _label_rows(axes, group)


def _label_rows(axes: Axes, group: Group) -> None:
    style.label_rows(axes, [style.wrapped(arm_name(group, label)) for label in group.arms])
    axes.set_xlim(0, 1.15 * axes.get_xlim()[1])


def _ratios(axes: Axes, group: Group) -> None:
    rows, close = list(group.arms), 100 * METRICS["speed"].threshold
    axes.axvspan(-close, close, color="#eef0f2", zorder=0)
    axes.axvline(0, color=style.GREY, lw=1)
    at = (0, rows.index(group.baseline))
    style.label(axes, "baseline", at, (5, 0), va="center", color=style.GREY)
    for comparison in group.comparisons:
        if speed := comparison.speed:
            row, change = rows.index(comparison.candidate), 100 * (speed.estimate - 1)
            errors = style.whiskers(speed, 100)
            axes.errorbar(change, row, xerr=errors, capsize=3, **style.look(row))
            style.label(axes, f"{change:+.1f}%", (change, row), (0, 7), ha="center")
    axes.margins(x=0.15)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(style.wrapped(f"speed against {group.baseline}, % (band: {close:.0f}%)", 45))
