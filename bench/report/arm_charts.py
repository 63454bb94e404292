"""Draws the charts that have a bar or a point for each arm."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import units
from bench.analysis import intervals
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result
from bench.report import style, wording
from bench.report.decision import decide, signed, standing

_STANDING_COLOURS = {"pick": "#009E73", "tie": "#9ad8c4", "different": "#eeb1a5"}
_PLAIN = "#c9ced6"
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
    """Draws each arm's speed against the baseline's, the fastest first, under the decision."""
    if not any(arm.speed or arm.throughput for arm in group.arms.values()):
        return None
    decided = decide(group)
    entries, note = decided.pick.entries, wording.context(group)
    if any(each.ratio and each.ratio.low for each in entries):
        note += " Whiskers are 95% intervals of the ratio to the baseline."
    figure = style.new_figure(decided.headline, 1.9 + 0.5 * len(entries), note)
    axes = figure.subplots()
    axes.axvline(100, color=style.GREY, lw=1, zorder=1)
    reach = 100 * max((each.ratio.estimate for each in entries if each.ratio), default=1)
    for row, entry in enumerate(entries):
        facts = [standing(decided.pick, entry)] * bool(group.comparisons and not group.imported)
        if (ratio := entry.ratio) and (speed := (arm := group.arms[entry.label]).throughput):
            colour = _STANDING_COLOURS.get(entry.standing, _PLAIN)
            if decided.pick.is_undecided and entry.standing in ("pick", "tie"):
                colour = _PLAIN
            axes.barh(row + 0.16, 100 * ratio.estimate, 0.42, color=colour, zorder=2)
            errors = style.whiskers(ratio, 100)
            look: Any = {"color": "black", "capsize": 3, "lw": 1, "zorder": 3}
            axes.errorbar(100 * ratio.estimate, row + 0.16, xerr=errors, **look)
            facts.append(signed(Interval(ratio.estimate)) if entry.comparison else "baseline")
            facts += [f"{units.number(speed.estimate)} {arm.unit}/s"] * (not style.is_narrow())
            reach = max(reach, 100 * min(ratio.high or 0, 1.5 * ratio.estimate))
        is_chosen = entry.standing == "pick" and not (group.imported or decided.pick.is_undecided)
        weight = "bold" if is_chosen else "normal"
        text = ", ".join(facts) or "no figure"
        style.label(axes, text, (0, row - 0.07), (4, 2), fontsize=9.5, weight=weight)
    style.label_rows(axes, style.names([each.label for each in entries]))
    axes.grid(visible=False)
    axes.set(xlim=(0, 1.04 * reach), xlabel="speed, as % of the baseline's")
    return figure


def wall_clock(group: Group) -> Figure | None:
    arms = [arm.for_totals for arm in group.arms.values()]
    totals = [arm.figure(lambda run: run.timing.wall_seconds) for arm in arms]
    if not any(run.timing.phase_seconds for run in group.runs) or not any(totals):
        return None
    launches = "launches of the whole job" if all(arm.whole for arm in arms) else "launches"
    note = f"The mean of completed {launches}, less lockstep pauses."
    if any(len(arm.completed) > 1 for arm in arms):
        note += f" {about_whiskers(group)}"
    measured = [run for run in group.runs if run.timing.phase_seconds]
    unknown = [run for run in measured if run.efficiency.communication_seconds_per_step is None]
    unknown = [run for run in unknown if run.record.workers != 1]
    if unsplit := dict.fromkeys(run.record.label for run in unknown):
        note += f" Communication is inside the other parts for {', '.join(unsplit)}."
    figure = style.new_figure("Where the wall clock went", 2.3 + 0.45 * len(arms), note)
    axes = figure.subplots()
    unit, per_unit = time_unit(max(total.estimate for total in totals if total))
    lefts, counts, bars = [0.0] * len(arms), [len(arm.completed) or 1 for arm in arms], {}
    for phase, (name, shade) in _PHASES.items():
        sums = [sum(_phases(run).get(phase, 0) for run in arm.completed) for arm in arms]
        widths = [total / count / per_unit for total, count in zip(sums, counts, strict=True)]
        if phase == "forward_backward" and any(run.record.observed for run in group.runs):
            name = "forward, backward and the rest of the loop"
        if any(widths):
            bars[name] = axes.barh(range(len(arms)), widths, 0.6, lefts, color=shade)
        lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
    for row, arm in enumerate(arms):
        if walls := [run.timing.wall_seconds or 0 for run in arm.completed]:
            _label_time(axes, row, intervals.mean(walls), unit, per_unit)
    _label_rows(axes, group)
    axes.set_xlabel(unit)
    style.legend(figure, [(bar, name) for name, bar in bars.items()])
    return figure


def _phases(run: Result) -> dict[str, float]:
    return run.timing.phase_seconds or {"other": run.timing.wall_seconds or 0}


def projection(group: Group) -> Figure | None:
    arms = group.arms.values()
    times = [arm.projected_seconds for arm in arms]
    if not any(times):
        return None
    note = f"Projected from shortened runs, without start-up or evaluation. {about_whiskers(group)}"
    figure = style.new_figure("Training time of the full job", 1.7 + 0.45 * len(arms), note)
    axes = figure.subplots()
    unit, per_unit = time_unit(max(time.estimate for time in times if time))
    for row, time in enumerate(times):
        if time:
            axes.barh(row, time.estimate / per_unit, 0.6, color=style.colour(row))
            _label_time(axes, row, time, unit, per_unit)
        else:
            axes.text(0, row, " no figure", va="center", color=style.GREY)
    _label_rows(axes, group)
    axes.set_xlabel(unit)
    return figure


def _label_time(axes: Axes, row: int, time: Interval, unit: str, per_unit: float) -> None:
    """The label stands above the bar's own end, and not the whisker's, in the axis's unit."""
    errors = style.whiskers(wording.if_telling(time) or time, 1 / per_unit)
    if errors:
        axes.errorbar(time.estimate / per_unit, row, xerr=errors, color="black", capsize=3, lw=1)
    text = f"{units.number(time.estimate / per_unit)} {unit}"
    style.label(axes, text, (time.estimate / per_unit, row), (4, 4), va="bottom")


def time_unit(longest_seconds: float) -> tuple[str, float]:
    if longest_seconds < 300:
        return "seconds", 1
    return ("minutes", 60) if longest_seconds < 3 * 3600 else ("hours", 3600)


def about_whiskers(group: Group) -> str:
    if any(len(arm.completed) > 1 for arm in group.arms.values()):
        return (
            "Whiskers are 95% intervals over launches, and include changes in the machine's speed."
        )
    return "One launch per arm gives no interval."


def arm_name(group: Group, label: str) -> str:
    """Marks an arm that did different work, since a chart may be shared without its report."""
    unfair = any(c.candidate == label and c.parity.level == "different" for c in group.comparisons)
    return f"{label} (different work)" if unfair else label


def _label_rows(axes: Axes, group: Group) -> None:
    style.label_rows(axes, style.names([arm_name(group, label) for label in group.arms]))
    axes.set_xlim(0, (1.35 if style.is_narrow() else 1.15) * axes.get_xlim()[1])
