"""`bench resume`."""

import sys
from pathlib import Path
from typing import Any

import click

from bench.cli import options, output
from bench.cli.cluster_options import cluster_options
from bench.cli.tune import answer as tuning_answer


@click.command()
@click.argument("path", type=output.ANY_PATH)
@click.option(
    "--add-repeats",
    type=click.IntRange(0),
    default=0,
    help="Launch each arm N more times, in the latest experiment of PATH.",
)
@click.option("--retry-failed", is_flag=True, help="Also go on with runs that raised an error.")
@options.allow_writes
@options.writable
@options.offline
@cluster_options
def resume(path: Path, cluster: Any, allowed: tuple[str, ...], **given: Any) -> None:
    """Finish what is unfinished, each run from its last checkpoint.

    PATH is a results folder, an experiment, one of its runs, or a tuning. Across hosts, or with
    --add-repeats, only its latest experiment is taken.
    """
    from bench.experiment import resume as workflow
    from bench.experiment import tune
    from bench.report import terminal

    def show(outcome: Any) -> None:
        output.say(terminal.findings(outcome.group, outcome.folder))

    if cluster.submits:
        output.exit_with(*cluster.submit("resume", workflow.find_experiments(path)[-1].parent))
    for folder in [] if given["add_repeats"] else tune.unfinished(path):
        text, failed = tuning_answer(tune.resume(folder, given["writable"]))
        if folder == path.absolute():
            output.exit_with(text, failed)
        output.say(text)
    sys.exit(0 if workflow.resume(path, workflow.ResumeOptions(**given), cluster, show) else 1)
