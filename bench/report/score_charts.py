"""Charts the scores against speed, and during training."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.groups import Group
from bench.report import style, wording
from bench.report.arm_charts import about_whiskers, arm_name, time_unit

_MOST_LABELLED_POINTS = 4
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
    note = f"{wording.finding(group)} {wording.setting(group)}. "
    if names == wording.SCORE_NAMES:
        note += "Filled points are at the fixed no-answer threshold. "
    if any(_tuned(arm, name) for _, arm in arms for name in names):
        note += "Hollow ones have it tuned on the evaluation set, which flatters them. "
    seeds = any((s := arm.score(name)) and s.low is not None for _, arm in arms for name in names)
    note += "Score intervals are over seeds. " if seeds else "One seed gives scores no interval. "
    title = f"Speed against {' and '.join(names.values())}: {wording.title(group)}"
    figure = style.new_figure(title, 4.3, note + about_whiskers(group))
    panels = figure.subplots(1, len(names), sharex=True, squeeze=False)[0]
    for axes, (name, heading) in zip(panels, names.items(), strict=True):
        for index, arm in arms:
            _points(axes, arm, index, name, labelled=len(arms) <= _MOST_LABELLED_POINTS)
        # Make the axis tall enough that rounding noise does not look like a gap.
        low, high = axes.get_ylim()
        middle = (low + high) / 2
        scores = [y for line in axes.lines for y in np.ravel(line.get_ydata())]
        least = 2.5 if names == wording.SCORE_NAMES else 0.03 * abs(middle) or 1
        half = max(least, 0.7 * (max(scores, default=0) - min(scores, default=0)))
        axes.set(title=style.wrapped(heading, 40), xlabel="samples per second")
        axes.set_ylim(middle - half, min(middle + half, 101 if high <= 101 else middle + half))
        axes.margins(x=0.25)
    style.legend(figure, [(index, arm_name(group, arm.label)) for index, arm in arms])
    return figure


def scores_over_training(group: Group) -> Figure | None:
    runs = [(n, run) for n, arm in enumerate(group.arms.values()) for run in arm.runs[-1:]]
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
        note += " Each arm's last launch; evaluation is off the clock."
        if any(run.scores.target_score is not None for run in measured):
            note += " The dotted line is the target."
    names = names[:_MOST_PANELS]
    columns = min(len(names), 2 if len(names) == 4 else 3)
    rows = -(-len(names) // columns)
    figure = style.new_figure("Scores during training", max(3.6, 1.3 + 1.9 * rows), note.strip())
    handles = {}
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number)
        title = wording.score_names(measured).get(name, name)
        axes.set(title=style.wrapped(title), xlabel=f"training time, {unit}" if measured else unit)
        for target in {r.scores.target_score for r in measured if r.scores.target_metric == name}:
            if target is not None:
                axes.axhline(target, color=style.GREY, linestyle=":", lw=1.2)
        axes.locator_params(axis="x", nbins=9 // columns)
        for index, (x, y) in ((n, each[name]) for n, each in curves if name in each):
            look = style.look(index, marked=len(x) < 25)
            (handles[index],) = axes.plot(x / per_unit, y, markersize=3, lw=1.3, **look)
    style.legend(figure, [(line, list(group.arms)[index]) for index, line in handles.items()])
    return figure


def _tuned(arm: ArmRuns, name: str) -> float | None:
    fixed, tuned = arm.score(name), arm.score(f"best_{name}")
    logged = any(run.record.origin for run in arm.runs)
    if not tuned or not logged or (fixed and tuned.estimate - fixed.estimate < _WORTH_DRAWING):
        return None
    return tuned.estimate


def _points(axes: Axes, arm: ArmRuns, index: int, name: str, labelled: bool) -> None:
    speed, score, tuned = arm.speed, arm.score(name), _tuned(arm, name)
    assert speed
    look = style.look(index, markersize=8)
    labels = []
    if score:
        whiskers = {"xerr": style.whiskers(speed), "yerr": style.whiskers(score), "capsize": 3}
        axes.errorbar(speed.estimate, score.estimate, **whiskers, **look)  # type: ignore[arg-type]
        labels.append((score.estimate, units.score(score.estimate)))
    if tuned is not None:
        fixed = score.estimate if score else tuned
        axes.vlines(speed.estimate, fixed, tuned, style.GREY, ":", lw=1)
        axes.plot(speed.estimate, tuned, markerfacecolor="white", **look)
        labels.append((tuned, f"{units.score(tuned)} tuned"))
    for number, (height, text) in enumerate(labels if labelled else ()):
        above = number == 1 or (index % 2 == 0 and len(labels) == 1)
        offset = (0, (11 + 11 * (index // 2)) * (1 if above else -1))
        font = {"ha": "center", "va": "center", "color": style.colour(index), "fontsize": 9}
        style.label(axes, text, (speed.estimate, height), offset, **font)
