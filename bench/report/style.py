"""Sets how every chart looks, and saves it."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench import units
from bench.analysis.intervals import Interval

# These are Okabe and Ito's colours, which people with common colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444"]
MARKERS = "osD^vPX<"
GREY = "#5f6670"
WIDTH = 8.6

_SETTINGS: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "figure.titlesize": 12,
    "figure.titleweight": "bold",
    "font.size": 10,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "savefig.dpi": 150,
    "svg.hashsalt": "bench",
    "text.parse_math": False,  # a label with dollar signs is text
    "text.usetex": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def new_figure(title: str, height: float, note: str = "") -> Figure:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(wrapped(title, 84), x=0.01, ha="left")
    if note:
        figure.supxlabel(wrapped(note, 135), x=0.01, ha="left", fontsize=8, color=GREY)
    return figure


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def wrapped(text: str, width: int = 28) -> str:
    return textwrap.fill(units.printable(text), width, max_lines=6, placeholder="...")


def look(index: int, marked: bool = True, **more: Any) -> dict[str, Any]:
    """Gives the marker and the colour of the arm with this index."""
    marker = MARKERS[index % len(MARKERS)] if marked else None
    return {"marker": marker, "color": colour(index), **more}


def legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    """Each entry is a drawn artist, or an arm's index, with its label."""
    handles = [Line2D([], [], **look(key)) if isinstance(key, int) else key for key, _ in entries]
    figure.legend(handles, [wrapped(text, 22) for _, text in entries], loc="outside right center")


def label(axes: Axes, text: str, at: Any, offset: tuple[int, int], **settings: Any) -> None:
    axes.annotate(text, at, offset, textcoords="offset points", **settings)


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)


def end_of_bar(
    axes: Axes, row: int, value: Interval, text: str, scale: float = 1, start: float = -math.inf
) -> None:
    """Draws the whiskers of a bar, and its text to the right of them and of `start`."""
    if errors := whiskers(value, scale):
        axes.errorbar(scale * value.estimate, row, xerr=errors, color="black", capsize=3, lw=1)
    end = max(start, scale * (value.high or value.estimate))
    label(axes, text, (end, row), (5, 0), va="center")


def whiskers(interval: Interval, scale: float = 1) -> list[list[float]] | None:
    if interval.low is None or interval.high is None:
        return None
    below, above = interval.estimate - interval.low, interval.high - interval.estimate
    return [[scale * below], [scale * above]]


def save(figure: Figure, stem: Path) -> None:
    figure.savefig(stem.with_suffix(".png"), metadata={"Software": None})
    figure.set_layout_engine("none")  # it is laid out already
    figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
