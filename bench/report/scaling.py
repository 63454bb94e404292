"""Charts speed-up and efficiency against the number of workers."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.scaling import Point, Sweep, sweeps
from bench.report import style, wording


def chart(group: Group) -> Figure | None:
    if not (found := sweeps(group.arms.values())):
        return None
    points = [point for sweep in found for point in sweep.points]
    note = "The global batch is the same throughout. The dotted line is perfect scaling."
    if any(point.speed_up.low is not None for point in points):
        note += " Whiskers are 95% intervals over launches."
    if any(point.oversubscribed for point in points):
        note += " Hollow points are oversubscribed: more threads than cores."
    figure = style.new_figure(f"Scaling: {wording.title(group)}", 3.8, note)
    speed_up, efficiency = style.panels(figure, 2)
    counts = sorted({point.workers for point in points})
    bases = {sweep.points[0].workers for sweep in found}
    for base in bases:
        ends = [base, counts[-1]]
        speed_up.plot(ends, [count / base for count in ends], ":", color=style.GREY, marker="")
    efficiency.axhline(100, linestyle=":", color=style.GREY)
    for index, sweep in enumerate(found):
        _draw(speed_up, sweep, index, lambda point: point.speed_up, 1)
        _draw(efficiency, sweep, index, lambda point: point.efficiency, 100)
    for axes, title in ((speed_up, "Speed-up"), (efficiency, "Efficiency, %")):
        axes.set(title=title, xlabel="workers", xticks=counts, ylim=(0, None))
    names = [
        f"{sweep.name}, from {sweep.points[0].workers}" if len(bases) > 1 else sweep.name
        for sweep in found
    ]
    style.legend(figure, list(enumerate(names)))
    return figure


def _draw(
    axes: Axes, sweep: Sweep, index: int, read: Callable[[Point], Interval], scale: float
) -> None:
    colour = style.colour(index)
    heights = [scale * read(point).estimate for point in sweep.points]
    axes.plot([point.workers for point in sweep.points], heights, color=colour, lw=1.3)
    for point, height in zip(sweep.points, heights, strict=True):
        look = style.look(index, markerfacecolor="white" if point.oversubscribed else colour)
        errors = style.whiskers(read(point), scale)
        axes.errorbar(point.workers, height, yerr=errors, capsize=3, lw=1, **look)
