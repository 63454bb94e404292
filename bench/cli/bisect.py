"""`bench bisect`."""

from pathlib import Path
from typing import Any

import click

from bench.cli import options, output


@click.command()
@click.option("--good", metavar="REV", required=True, help="A commit at which all was well.")
@click.option("--bad", metavar="REV", required=True, help="A later one: slower, or other work.")
@click.option(
    "--script",
    metavar="COMMAND",
    required=True,
    help="The command that launches your PyTorch script, with paths relative to --repo.",
)
@click.option(
    "--repo",
    type=output.ANY_PATH,
    default=".",
    help="The folder of your git checkout in which the command starts. Default: this one.",
)
@click.option(
    "--setup",
    metavar="COMMAND",
    help="A shell command that builds each commit, at the top of its fresh checkout. "
    "$BENCH_REPO is the top of your own.",
)
@options.overrides
@options.thresholds
@options.allowed
@options.writable
@options.mode
@options.results
@options.as_json
def bisect(
    good: str, bad: str, script: str, repo: Path, setup: str | None, as_json: bool, **given: Any
) -> None:
    """Find the commit that slowed a script down, or that changed its work.

    \b
    bench bisect --good v1.4 --bad main --script "torchrun --nproc-per-node 8 train.py"

    Your checkout stays as it is. Exit code: 0 one commit is named; 2 bad usage; 3 none, or several.
    """
    from bench.experiment import bisect as workflow
    from bench.jobs.arms import script_arm
    from bench.planning.request import RunOptions
    from bench.report import bisection, plain

    asked = RunOptions(stacks=[script_arm(script)], repeat="auto", **given)
    found, folder = workflow.bisect(asked, good, bad, repo, setup)
    data = plain.to_json(bisection.as_data(found) | {"path": str(folder)})
    output.write(folder / "bisection.json", data)
    output.exit_with(data if as_json else bisection.findings(found), 0 if found.first_bad else 3)
