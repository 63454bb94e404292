"""`bench check`."""

from typing import Any

import click

from bench.cli import options, output


@click.command(cls=options.WithScripts)
@options.arms
@options.against
@options.job
@options.workers
@options.overrides
@click.option(
    "--budget",
    metavar="TIME",
    help="Follow scripts as written for this long in all, such as 10m. [default: 8s each]",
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

    The first arm is the baseline. Exit code: 0 the same work; 1 different work, or an arm failed;
    2 bad usage; 3 unknown.
    """
    from bench.analysis.verdicts import EXIT_CODES
    from bench.experiment import check as workflow
    from bench.planning.request import RunOptions
    from bench.report import plain, terminal, verdict_files

    found = workflow.check(RunOptions(**given))
    text = (
        plain.to_json(verdict_files.check_data(found))
        if as_json
        else terminal.check_findings(found)
    )
    output.exit_with(text, EXIT_CODES[verdict_files.overall(found)])
