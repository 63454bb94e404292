"""`bench nightly`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench.cli import options
from bench.cli.cluster_options import take_cluster_options
from bench.cli.compare import compare
from bench.cli.run import run
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.experiment.nightly import Gate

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
def nightly(lock: Path, candidate: Path, state: Path, out: Path, **given: Any) -> None:
    """Gate an upgrade: run a locked environment against an upgraded one.

    Exit code: 0 for a pass or the first two inconclusive nights running, and otherwise 1.
    """
    from bench.experiment.nightly import run_night

    text, code = run_night(lambda: read_gate(**given), lock, candidate, state, out)
    click.echo(text)
    sys.exit(code)


def read_gate(
    stack: str, repeat: int, extra: str, run_args: str | None, compare_args: str, envs: Path
) -> "Gate":
    from bench.experiment.nightly import Gate, Judging
    from bench.jobs.arms import parse_arm
    from bench.launch.kinds import kind_of
    from bench.planning.request import RunOptions

    if run_args is None:
        run_args = "--job smoke" if kind_of(parse_arm(stack).stack).trains_the_job else ""
    given = options.with_writes(_parsed(run, ["--stack", stack, "--repeat=auto"], run_args))
    cluster = take_cluster_options(given, command=())
    running = {name: value for name, value in given.items() if name in RunOptions.model_fields}
    rules = _parsed(compare, ["results"], compare_args)
    if rules["markdown"] or rules["junit"] or rules["baseline"] or rules["new"]:
        raise BenchError(
            "--compare-args takes --threshold, --allow and --price. The verdict's files go to --out"
        )
    judging = Judging(rules["thresholds"], rules["allowed"], rules["price"])
    return Gate(RunOptions(**running, least_repeats=repeat, extra=extra), cluster, judging, envs)


def _parsed(command: click.Command, first: list[str], text: str) -> dict[str, Any]:
    """Reads arguments as that command would, without running it."""
    try:
        return command.make_context(command.name, [*first, *shlex.split(text)]).params
    except (click.UsageError, ValueError) as error:
        problem = error.format_message() if isinstance(error, click.UsageError) else error
        raise BenchError(f"--{command.name}-args: {problem}") from None
