"""Sets how every chart looks, and saves it."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from matplotlib.lines import Line2D

from bench import units
from bench.analysis.intervals import Interval

# These are Okabe and Ito's colours, which people with common colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444"]
MARKERS = "osD^vPX<"
GREY = "#5f6670"
WIDTH = 8.6
_NARROW_WIDTH = 4.0
_FONT = "DejaVu Sans"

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
    "svg.fonttype": "none",  # the viewer draws the text, with its fonts for every script
    "svg.hashsalt": "bench",
    "text.parse_math": False,  # a label with dollar signs is text
    "text.usetex": False,
}


@dataclass(frozen=True)
class Medium:
    """What a chart is drawn for."""

    narrow: bool = False
    """On a phone, panels are stacked, and the page shows the title and the note as text."""
    escaped: frozenset[str] = frozenset()
    """The characters that no installed font has, which a picture can only show by their codes."""


_medium = ContextVar("medium", default=Medium())  # noqa: B039 (it is frozen)


@contextmanager
def styled(medium: Medium | None = None, text: str = "") -> Iterator[None]:
    """`text` holds the users' words that the charts will show, so that fonts can be chosen."""
    families = {"font.family": [*_fonts_for(text)[0], "sans-serif"]}
    token = _medium.set(medium or Medium())
    with matplotlib.rc_context(_SETTINGS | families), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        try:
            yield
        finally:
            _medium.reset(token)


def without_a_font(text: str) -> frozenset[str]:
    return _fonts_for(text)[1]


@cache
def _fonts_for(text: str) -> tuple[list[str], frozenset[str]]:
    """Returns the font families that draw this text, and the characters that none of them has."""
    families, missing = list[str](), set(units.printable(text)) - {"\n"}
    fonts = sorted(fontManager.ttflist, key=lambda font: (font.name != _FONT, font.name))
    for font in fonts:
        if not missing and families:
            break
        regular = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if regular and Path(font.fname).exists():
            drawn = set(map(chr, get_font(font.fname).get_charmap())) & missing
            families += [font.name] if drawn or not families else []
            missing -= drawn
    return families, frozenset(missing)


def is_narrow() -> bool:
    return _medium.get().narrow


def new_figure(title: str, height: float, note: str = "") -> Figure:
    if is_narrow():
        return Figure(figsize=(_NARROW_WIDTH, height - 0.6), layout="constrained")
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(wrapped(title, 84), x=0.01, ha="left")
    if note:
        figure.supxlabel(wrapped(note, 120), x=0.01, ha="left", fontsize=9, color=GREY)
    return figure


def panels(figure: Figure, count: int, columns: int = 2, **shared: Any) -> list[Axes]:
    """Lays panels out side by side, or on a phone below each other."""
    columns = min(columns, count)
    if is_narrow():
        figure.set_figheight(figure.get_figheight() + 2.4 * (count - -(-count // columns)))
        columns = 1
    grid = list(figure.subplots(-(-count // columns), columns, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def names(labels: Sequence[str], width: int = 44) -> list[str]:
    """Shortens arms' labels, and wraps them so that they leave room for the chart."""
    short = units.short_names(labels, width)
    return [wrapped(short[label], 15 if is_narrow() else 28) for label in labels]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def wrapped(text: str, width: int = 28) -> str:
    codes = {ord(each): f"<U+{ord(each):04X}>" for each in _medium.get().escaped}
    shown = units.printable(text).translate(codes)
    return textwrap.fill(shown, width, max_lines=6, placeholder="...")


def look(index: int, marked: bool = True, **more: Any) -> dict[str, Any]:
    """Gives the marker and the colour of the arm with this index."""
    marker = MARKERS[index % len(MARKERS)] if marked else None
    return {"marker": marker, "color": colour(index), **more}


def legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    """Each entry is a drawn artist, or an arm's index, with its label."""
    handles = [Line2D([], [], **look(key)) if isinstance(key, int) else key for key, _ in entries]
    short = units.short_names([text for _, text in entries], 44)
    texts = [wrapped(short[text], 21) for _, text in entries]
    if not is_narrow():
        figure.legend(handles, texts, loc="outside right center")
        return
    lines = sum(text.count("\n") + 1 for text in texts)
    figure.set_figheight(figure.get_figheight() + 0.2 + 0.12 * lines)
    figure.legend(
        handles,
        texts,
        loc="outside lower left",
        ncols=2,
        fontsize=9,
        columnspacing=0.8,
        handlelength=1.4,
    )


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
    stem.with_suffix(".svg").write_bytes(svg(figure))


def svg(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
