"""Printing, and reading results, as all commands do it."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from bench import units
from bench.errors import explain_os_errors

if TYPE_CHECKING:
    from bench.analysis.summary import Result

ANY_PATH = click.Path(path_type=Path)


def say(text: str = "") -> None:
    click.echo(units.printable(text))


def note(text: str) -> None:
    click.echo(units.printable(text), err=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for line in units.aligned(header, rows):
        say(line)


def exit_with(text: str, code: int) -> NoReturn:
    say(text.removesuffix("\n"))
    sys.exit(int(code))


def write(path: Path, text: str) -> None:
    with explain_os_errors(f"Cannot write {path}", "Choose another path."):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def load(paths: Iterable[Path]) -> list["Result"]:
    """An unreadable run is left out, with a note."""
    from bench.analysis.results import load_results

    return load_results(paths, note)
