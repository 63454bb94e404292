"""Draws the walk from the faster arm's step time to the slower arm's, reason by reason."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.slowdowns import Gap
from bench.report import slowdowns, style

_MOST_GAPS = 4
_NOTE = "Whiskers are 95% intervals, over the timed launches and over the profile's steps."


def walk(group: Group) -> Figure | None:
    if not (gaps := [each.gap for each in group.comparisons if each.gap][:_MOST_GAPS]):
        return None
    rows = [len(gap.slowdowns) + 2 for gap in gaps]
    title = "Where the extra time of a step goes"
    figure = style.new_figure(title, 1.2 + 0.5 * len(gaps) + 0.45 * sum(rows), _NOTE)
    panels = figure.subplots(len(gaps), sharex=True, squeeze=False, height_ratios=rows)[:, 0]
    for axes, gap in zip(panels, gaps, strict=True):
        _draw(axes, gap, list(group.arms))
    panels[-1].set_xlim(0, 1.25 * panels[-1].get_xlim()[1])
    panels[-1].set_xlabel("time per step, ms")
    return figure


def _draw(axes: Axes, gap: Gap, labels: list[str]) -> None:
    def bar(row: int, start: float, seconds: Interval, colour: str, sign: str = "") -> None:
        axes.barh(row, 1000 * seconds.estimate, 0.6, 1000 * start, color=colour)
        low, high = (None if x is None else start + x for x in (seconds.low, seconds.high))
        end, text = Interval(start + seconds.estimate, low, high), sign
        text += slowdowns.milliseconds(seconds.estimate)
        style.end_of_bar(axes, row, end, text, 1000, start=1000 * start)

    ends = [gap.faster.label, gap.slower.label]
    faster, slower = (style.colour(labels.index(label)) for label in ends)
    bar(0, 0, Interval(so_far := gap.faster_seconds), faster)
    for row, part in enumerate(gap.slowdowns, 1):
        axes.vlines(1000 * so_far, row - 0.7, row - 0.3, color=style.GREY, lw=0.8)
        colour = "#c4c8ce" if part.kind == "unexplained" else "#8a919b"
        bar(row, so_far, part.seconds, colour, "+" if part.seconds.estimate >= 0 else "")
        so_far += part.seconds.estimate
    last = len(gap.slowdowns) + 1
    axes.vlines(1000 * so_far, last - 0.7, last - 0.3, color=style.GREY, lw=0.8)
    bar(last, 0, Interval(so_far), slower)
    first, final = style.names(ends)
    width = 15 if style.is_narrow() else 28
    reasons = [style.wrapped(slowdowns.title(part), width) for part in gap.slowdowns]
    style.label_rows(axes, [first, *reasons, final])
