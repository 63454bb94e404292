"""`bench resume`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bench.cli import hosts, options, output
from bench.cli.run import conclude, interruptible
from bench.errors import BenchError, ExperimentError

if TYPE_CHECKING:
    from bench.cluster.coordinator import Coordinator
    from bench.experiment.resume import ResumeOptions


@click.command()
@click.argument("path", type=output.ANY_PATH)
@click.option(
    "--add-repeats",
    type=click.IntRange(0),
    default=0,
    help="Launch each arm N more times, in the latest experiment of PATH.",
)
@click.option("--retry-failed", is_flag=True, help="Also go on with runs that raised an error.")
@options.offline
@hosts.options
def resume(
    path: Path, add_repeats: int, retry_failed: bool, offline: bool, cluster: hosts.Cluster
) -> None:
    """Finish what is unfinished, each run from its last checkpoint.

    PATH is a results folder, an experiment, or one of its runs. Across hosts, or with
    --add-repeats, only its latest experiment is taken.
    """
    from bench.experiment.resume import ResumeOptions, find_experiments, replan

    folders = find_experiments(path, output.note)
    if cluster.submits:
        return cluster.submit("resume", folders[-1].parent)
    member = cluster.member()
    wish = ResumeOptions(add_repeats, retry_failed, offline, member.nodes if member else 1)
    if add_repeats or wish.hosts > 1:
        folders = folders[-1:]
    with hosts.leading(member, lambda: replan(folders[-1], wish)) as team:
        outcomes, refused = [], False
        for folder in folders[:-1]:
            try:
                outcomes.append(_resume(folder, wish, team))
            except BenchError as error:
                # One that was abandoned must neither hold up the rest nor fail every later call.
                output.note(f"{folder.name} is left as it is. {error}")
                outcomes.append(False if isinstance(error, ExperimentError) else None)
                refused = True
        outcomes.append(_resume(folders[-1], wish, team))
        if all(outcome is None for outcome in outcomes):
            output.note(
                f"Nothing {'else ' * refused}is unfinished. --add-repeats N extends the latest "
                "experiment, and --retry-failed goes on with runs that raised an error."
            )
            outcomes = [conclude(folders[-1])]
        if False in outcomes:
            sys.exit(1)


def _resume(folder: Path, wish: "ResumeOptions", team: "Coordinator") -> bool | None:
    """Whether every run has completed, or None if there was nothing to do."""
    from bench.collect.progress import Display
    from bench.experiment import resume as resuming

    with interruptible(folder), Display() as display:
        worked = resuming.resume(folder, wish, display, team)
    return conclude(folder) if worked else None
