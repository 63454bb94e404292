"""`bench tune`."""

from pathlib import Path
from typing import Any

import click

from bench.cli import options, output


@click.command(cls=options.WithScripts)
@options.job
@options.arms
@click.option(
    "--budget",
    metavar="TIME",
    default="10m",
    show_default=True,
    help="The time for everything, shared equally between the stacks.",
)
@click.option(
    "--vary",
    metavar="KEY=A,B,C",
    multiple=True,
    help="The values to try for a setting, or for a {KEY} in a script's command. Repeatable. "
    "KEY:OTHER=A:X,B:Y links two keys.",
)
@click.option(
    "--allow",
    "allowed",
    metavar="WHAT",
    multiple=True,
    help="Also try other `precision` or gradient `compression`, accept `unknown` parity, or let "
    "a script's `writes` through.",
)
@options.writable
@options.workers
@options.overrides
@options.mode
@options.price
@options.results
@options.offline
@options.as_json
def tune(
    vary: tuple[str, ...],
    allowed: tuple[str, ...],
    price: float | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Make a script or a stack faster without changing its work, and measure that afresh.

    \b
    bench tune --job my-job.toml --stack ddp --stack horovod --budget 10m
    bench tune --script "python train.py"      tries bench's remedies, and prints the edits
    bench tune --script "python train.py --loaders {n}" --vary n=0,2,4

    Settings that are written on an arm stay as they are.
    """
    from bench.experiment import tune as workflow
    from bench.planning.request import RunOptions

    output.exit_with(*answer(workflow.tune(RunOptions(**given), vary, allowed), price, as_json))


def answer(folder: Path, price: float | None = None, as_json: bool = False) -> tuple[str, bool]:
    """Returns the text to print, and whether any run failed."""
    from bench.analysis.tuning import tuning_of
    from bench.experiment.run import Outcome
    from bench.report import plain, terminal, tuning

    outcome = Outcome.read(folder)
    found = tuning_of(outcome.group)
    assert found
    text = terminal.tuning_findings(found, folder, price)
    if as_json:
        text = plain.to_json(tuning.as_data(found, price) | {"path": str(folder)})
    return text, not outcome.all_completed
