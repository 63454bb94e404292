"""Charts the scores against speed, and during training."""

import math
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch
from matplotlib.transforms import offset_copy

from bench import units
from bench.analysis.arms import ArmRuns, score_range
from bench.analysis.groups import Group
from bench.analysis.summary import Result
from bench.report import style, wording
from bench.report.arm_charts import about_whiskers, arm_name, time_unit

_LABEL_POINTS = 13
_MOST_PANELS = 12
_WORTH_DRAWING = 0.5
"""A tuned score is drawn only if it lies this many points above the fixed one."""


def speed_against_quality(group: Group) -> Figure | None:
    names = dict(list(wording.score_names(group.runs).items())[:2])
    arms = [
        (index, arm)
        for index, arm in enumerate(group.arms.values())
        if arm.speed and any(arm.score(name) or arm.score(f"best_{name}") for name in names)
    ]
    if not arms:
        return None
    note = f"{wording.context(group)} "
    if names == wording.SCORE_NAMES:
        note += "Filled points are at the fixed no-answer threshold. "
    if any(_tuned(arm, name) for _, arm in arms for name in names):
        note += "Hollow ones have it tuned on the evaluation set, which flatters them. "
    seeds = any((s := arm.score(name)) and s.low is not None for _, arm in arms for name in names)
    note += "Score intervals are over seeds. " if seeds else "One seed gives scores no interval. "
    title = f"Speed against {' and '.join(names.values())}"
    lengths = {wording.scored_after(arm) for _, arm in arms}
    if unequal := wording.scored_unequally(group):
        title, note = f"{title}, from shortened runs", f"{unequal[0]} {note}"
    elif steps := lengths.pop():
        title += f", from a shortened run: {steps}"
    label_inches = _LABEL_POINTS / 72 * len(arms)
    figure = style.new_figure(title, 3.6 + label_inches, note + about_whiskers(group))
    if style.is_narrow():
        figure.set_figheight(figure.get_figheight() + (len(names) - 1) * (label_inches - 0.8))
    short = units.short_names([arm_name(group, arm.label) for _, arm in arms], 26)
    arms.sort(key=lambda each: each[1].speed.estimate if each[1].speed else 0, reverse=True)
    for axes, (name, heading) in zip(style.panels(figure, len(names)), names.items(), strict=True):
        drawn = [(index, arm, _points(axes, arm, index, name)) for index, arm in arms]
        # Make the axis tall enough that rounding noise does not look like a gap.
        low, high = axes.get_ylim()
        middle = (low + high) / 2
        least = 2.5 if names == wording.SCORE_NAMES else 0.03 * abs(middle) or 1
        half = max(least, 0.6 * (high - low))
        axes.set(ylabel=style.wrapped(heading, 24), xlabel="samples per second")
        axes.set_ylim(middle - half, middle + half)
        _keep_in_range(axes, arms[0][1].runs[0], name)
        axes.margins(x=0.15)
        for row, (index, arm, point) in enumerate(each for each in drawn if each[2]):
            assert point
            x, y, text = point
            if unequal and (steps := wording.scored_after(arm)):
                text += f" ({steps})"
            _label_above(figure, axes, row, index, short[arm_name(group, arm.label)], x, y, text)
    return figure


def _keep_in_range(axes: Axes, run: Result, name: str) -> None:
    """Ends the axis where the score does. One of unknown range may be a percentage."""
    least, most = score_range(run, name) or (-math.inf, 100)
    bottom, top = axes.get_ylim()
    if least <= axes.dataLim.y0 and axes.dataLim.y1 <= most:
        axes.set_ylim(max(bottom, least), min(top, most))
        for line in axes.lines:  # a point on the limit is drawn whole
            line.set_clip_on(False)


def _label_above(
    figure: Figure, axes: Axes, row: int, index: int, name: str, x: float, y: float, score: str
) -> None:
    """Gives each arm a row of its own above the panel, so that no two labels can overlap. The rows
    rise from the fastest arm on, so that no line crosses a label."""
    height, colour = 4 + _LABEL_POINTS * row, style.colour(index)
    top = offset_copy(axes.get_xaxis_transform(), figure, y=height + 8, units="points")
    axes.add_artist(
        ConnectionPatch((x, y), (x, 1), axes.transData, top, color=colour, lw=0.6, clip_on=False)
    )
    text = style.wrapped(f"{name} {score}", 200)
    style.label(axes, text, (x, 1), (3, height), xycoords=("data", "axes fraction"), fontsize=9)


def scores_over_training(group: Group) -> Figure | None:
    # Under a budget, an arm's last launches only measure speed.
    evaluated = [[run for run in arm.runs if run.curves.scores] for arm in group.arms.values()]
    runs = [(n, own[-1]) for n, own in enumerate(evaluated) if own]
    runs = [(n, run) for n, run in runs if any(len(c.x) > 1 for c in run.curves.scores.values())]
    if not runs:
        return None
    by = Counter(run.curves.scores_by for _, run in runs).most_common(1)[0][0]
    curves = [(n, run.curves.scores) for n, run in runs if run.curves.scores_by == by]
    names = list(dict.fromkeys(k for _, each in curves for k in each if wording.is_score(k)))
    if measured := [run for _, run in runs if not run.record.origin]:
        names = [name for name in wording.score_names(measured) if name in names]
    if not names:
        return None
    unit, per_unit = "step", 1.0
    if by == "second":
        unit, per_unit = time_unit(max(c.x[-1] for _, each in curves for c in each.values()))
    note = f"The first {_MOST_PANELS} of {len(names)} scores." if len(names) > _MOST_PANELS else ""
    if measured:
        note += " Each arm's last scored launch; evaluation is off the clock."
        if any(run.scores.target_score is not None for run in measured):
            note += " The dotted line is the target."
    names = names[:_MOST_PANELS]
    columns = min(len(names), 2 if len(names) == 4 else 3)
    rows = -(-len(names) // columns)
    figure = style.new_figure("Scores during training", max(3.6, 1.3 + 1.9 * rows), note.strip())
    handles = {}
    for axes, name in zip(style.panels(figure, len(names), columns), names, strict=True):
        title = wording.score_names(measured).get(name, name)
        axes.set(title=style.wrapped(title), xlabel=f"training time, {unit}" if measured else unit)
        for target in {r.scores.target_score for r in measured if r.scores.target_metric == name}:
            if target is not None:
                axes.axhline(target, color=style.GREY, linestyle=":", lw=1.2)
        axes.locator_params(axis="x", nbins=9 // columns)
        for index, (x, y) in ((n, each[name]) for n, each in curves if name in each):
            look = style.look(index, marked=len(x) < 25)
            (handles[index],) = axes.plot(x / per_unit, y, markersize=3, lw=1.3, **look)
        _keep_in_range(axes, runs[0][1], name)
    style.legend(figure, [(line, list(group.arms)[index]) for index, line in handles.items()])
    return figure


def _tuned(arm: ArmRuns, name: str) -> float | None:
    fixed, tuned = arm.score(name), arm.score(f"best_{name}")
    logged = any(run.record.origin for run in arm.runs)
    if not tuned or not logged or (fixed and tuned.estimate - fixed.estimate < _WORTH_DRAWING):
        return None
    return tuned.estimate


def _points(axes: Axes, arm: ArmRuns, index: int, name: str) -> tuple[float, float, str] | None:
    """Draws an arm's scores. Returns the position of the highest, and the scores as text."""
    speed, score, tuned = arm.speed, arm.score(name), _tuned(arm, name)
    assert speed
    look = style.look(index, markersize=8)
    texts = {}
    if score:
        whiskers = {"xerr": style.whiskers(speed), "yerr": style.whiskers(score), "capsize": 3}
        axes.errorbar(speed.estimate, score.estimate, **whiskers, **look)  # type: ignore[arg-type]
        texts[score.estimate] = units.score(score.estimate)
    if tuned is not None:
        fixed = score.estimate if score else tuned
        axes.vlines(speed.estimate, fixed, tuned, style.GREY, ":", lw=1)
        axes.plot(speed.estimate, tuned, markerfacecolor="white", **look)
        texts[tuned] = f"{units.score(tuned)} tuned"
    return (speed.estimate, max(texts), ", ".join(texts.values())) if texts else None
