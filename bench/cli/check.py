"""`bench check`."""

from typing import Any

import click

from bench.cli import options, output


@click.command(cls=options.WithScripts)
@options.arms
@options.against
@click.option(
    "--resume",
    is_flag=True,
    help="Start one script again on its own checkpoint, and compare it with an unbroken run.",
)
@click.option(
    "--resume-with", metavar="COMMAND", help="The same, if it takes another command to resume."
)
@click.option("--save", type=output.ANY_PATH, help="Keep one script's evidence in this file.")
@click.option("--full", is_flag=True, help="With --save, keep its initial weights too.")
@click.option("--baseline", type=output.ANY_PATH, help="Check one script against such a file.")
@options.job
@options.workers
@options.overrides
@click.option(
    "--budget",
    metavar="TIME",
    help="Follow scripts as written for this long in all, such as 10m. [default: 8s each] With "
    "--resume, the time in which the script must save. [default: 60s]",
)
@options.allow_writes
@options.writable
@options.offline
@options.as_json
def check(as_json: bool, **given: Any) -> None:
    """Say whether scripts or stacks do the same work, and why not. Nothing is timed or stored.

    \b
    bench check --script "python old.py" --script "accelerate launch new.py"
    bench check --script "torchrun --nproc-per-node 2 train.py"    the faults of one script
    bench check --script "python train.py" --against main           your branch against main
    bench check --script "python train.py" --resume                 what its checkpoint loses
    bench check --script "python train.py" --baseline golden.bench  against an earlier --save

    The first arm is the baseline. Exit code: 0 the same work; 1 different work, or an arm failed;
    2 bad usage; 3 unknown.
    """
    from bench.analysis.verdicts import EXIT_CODES
    from bench.experiment import check as workflow
    from bench.planning.request import CheckOptions
    from bench.report import plain, terminal, verdict_files

    found = workflow.check(CheckOptions(**given))
    text = (
        plain.to_json(verdict_files.check_data(found))
        if as_json
        else terminal.check_findings(found)
    )
    output.exit_with(text, EXIT_CODES[verdict_files.overall(found)])
