"""How every chart looks, and how it is saved."""

import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench import units
from bench.analysis.intervals import Interval

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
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


def marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def wrapped(text: str, width: int = 28) -> str:
    return textwrap.fill(units.printable(text), width, max_lines=6, placeholder="...")


def legend(figure: Figure, handles: Iterable[Any], labels: Iterable[str]) -> None:
    figure.legend(
        list(handles), [wrapped(label, 22) for label in labels], loc="outside right center"
    )


def whiskers(interval: Interval, scale: float = 1) -> list[list[float]] | None:
    if interval.low is None or interval.high is None:
        return None
    return [
        [scale * (interval.estimate - interval.low)],
        [scale * (interval.high - interval.estimate)],
    ]


def save(figure: Figure, stem: Path) -> None:
    figure.savefig(stem.with_suffix(".png"), metadata={"Software": None})
    figure.set_layout_engine("none")  # it is laid out already
    figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
