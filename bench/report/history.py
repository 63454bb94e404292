"""Charts an arm's speed over its experiments, with lasting shifts and what changed at each."""

from dataclasses import dataclass
from operator import attrgetter

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.analysis.arms import ArmRuns
from bench.analysis.comparison import changed_packages
from bench.analysis.groups import Group
from bench.analysis.history import SHORTEST_LEVEL, Shift, find_shifts
from bench.analysis.intervals import Interval
from bench.analysis.pairing import compare_arms
from bench.analysis.verdicts import Rules
from bench.report import style, wording


@dataclass(frozen=True)
class Track:
    name: str
    arms: list[ArmRuns]
    values: list[Interval]

    @property
    def shifts(self) -> list[Shift]:
        return find_shifts([value.estimate for value in self.values])

    def date(self, index: int) -> str:
        return self.arms[index].runs[0].record.created[:10]

    def changes(self, shift: Shift) -> list[str]:
        before, after = (self.arms[shift.index + n].completed[-1] for n in (-1, 0))
        return wording.package_changes(changed_packages(before, after))


def tracks(group: Group, label: str) -> list[Track]:
    """Gives the speed, and the ratio to the baseline, which a slower machine does not move."""
    if group.imported:
        return []  # a log is dated by its import, so it has no place in a history
    arms = [each.arms[label] for each in group.experiments if label in each.arms]
    unit = "steps" if any(arm.unit == "steps" for arm in arms) else "samples"
    speed = Track(f"{unit} per second", [], [])
    ratio = Track(f"speed over {group.baseline}", [], [])
    for experiment in group.experiments:
        arm, baseline = experiment.arms.get(label), experiment.arms.get(group.baseline)
        if arm and (rate := arm.figure(attrgetter(f"timing.{unit}_per_second"))):
            speed.arms.append(arm)
            speed.values.append(rate)
            paired = baseline and baseline is not arm and compare_arms(baseline, arm, Rules())
            if paired and paired.valid_speed:
                ratio.arms.append(arm)
                ratio.values.append(paired.valid_speed)
    return [track for track in (speed, ratio) if len(track.values) > 1]


def shift_notes(group: Group) -> list[str]:
    return [
        f"{label}: {track.name} shifted by {shift.ratio - 1:+.1%} on {track.date(shift.index)}; "
        f"{', '.join(track.changes(shift)) or 'no package changed then'}."
        for label in group.arms
        for track in tracks(group, label)
        for shift in track.shifts
    ]


def chart(group: Group, label: str) -> Figure | None:
    if not (found := tracks(group, label)):
        return None
    note = (
        "A point per experiment, with its 95% interval over launches. Dashed lines mark shifts "
        f"that lasted {SHORTEST_LEVEL} experiments or more. History never gates."
    )
    figure = style.new_figure(f"History of {label}", 1 + 2.5 * len(found), note)
    for axes, track in zip(figure.subplots(len(found), squeeze=False)[:, 0], found, strict=True):
        _draw(axes, track, style.colour(list(group.arms).index(label)))
    return figure


def _draw(axes: Axes, track: Track, colour: str) -> None:
    count, values = len(track.values), track.values
    axes.plot([value.estimate for value in values], "o-", color=colour, lw=0.8, markersize=4)
    lows = [value.low or value.estimate for value in values]
    highs = [value.high or value.estimate for value in values]
    axes.vlines(range(count), lows, highs, color=colour, lw=1, alpha=0.6)
    ticks = range(0, count, -(-count // (3 if style.is_narrow() else 6)))
    axes.set_xticks(ticks, [track.date(index) for index in ticks])
    axes.set_ylabel(style.wrapped(track.name))
    if shifts := track.shifts:
        bottom, top = axes.get_ylim()
        axes.set_ylim(bottom, top + 0.45 * (top - bottom))
    for shift in shifts:
        changes = track.changes(shift) or ["no package changed"]
        shown = changes if len(changes) <= 2 else [changes[0], f"and {len(changes) - 1} more"]
        late = shift.index > 0.8 * count
        axes.axvline(shift.index - 0.5, color=style.GREY, ls="--", lw=1)
        text = "\n".join([f"{shift.ratio - 1:+.1%}", *(style.wrapped(line, 40) for line in shown)])
        look = {"xycoords": ("data", "axes fraction"), "va": "top", "fontsize": 8}
        offset, side = ((-4, -2), "right") if late else ((4, -2), "left")
        style.label(axes, text, (shift.index - 0.5, 1), offset, ha=side, **look)
