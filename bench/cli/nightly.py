"""`bench nightly`."""

import sys
from pathlib import Path
from typing import Any

import click

from bench.cli import options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path, resolve_path=True)


@click.command()
@click.option("--lock", type=_FILE, required=True, help="The baseline's exact versions.")
@click.option("--candidate", type=_FILE, required=True, help="Requirements, at their newest.")
@options.one_arm
@click.option(
    "--repeat", type=click.IntRange(1), default=6, show_default=True, help="The fewest repeats."
)
@click.option(
    "--extra",
    default="30m",
    show_default=True,
    help="The time for added repeats, and to find the package.",
)
@click.option("--run-args", help="For `bench run`.  [default: --job smoke, or none for a script]")
@click.option("--compare-args", default="", help="For `bench compare`.")
@click.option("--state", type=_FOLDER, default="nightly/state", help="Kept from night to night.")
@click.option("--envs", type=_FOLDER, default="nightly/envs", help="For the two environments.")
@click.option("--out", type=_FOLDER, default="nightly/out", help="For tonight's files.")
def nightly(**given: Any) -> None:
    """Gate an upgrade: run a locked environment against an upgraded one.

    Exit code: 0 for a pass or the first two inconclusive nights running, and otherwise 1.
    """
    from bench.experiment.nightly import run_night

    text, code = run_night(**given)
    click.echo(text)
    sys.exit(code)
