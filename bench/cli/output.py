"""Printing, and reading results, as all commands do it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bench import units
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.analysis.summary import Result

ANY_PATH = click.Path(path_type=Path)


def say(text: str = "") -> None:
    click.echo(units.printable(text))


def note(text: str) -> None:
    click.echo(units.printable(text), err=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned, and never cut to fit: half a number is a wrong number."""
    lines = [header, *rows] if header else list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BenchError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def load(paths: Iterable[Path], strict: bool = False) -> list["Result"]:
    """With `strict` an unreadable run is an error, since a gate must not pass on what is left."""
    from bench.analysis.results import load_results

    return load_results(paths, None if strict else note)
