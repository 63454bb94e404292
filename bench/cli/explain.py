"""`bench explain`."""

import sys
from typing import Any

import click

from bench.cli import options, output


@click.command()
@options.job
@click.option(
    "--stack", "stacks", metavar="ARM", multiple=True, required=True, help="Twice: from, and to."
)
@options.workers
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Launches per change and arm.",
)
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=40,
    show_default=True,
    help="Where each launch stops. It keeps the full job's schedule.",
)
@click.option("--budget", metavar="20m", help="Choose the steps to fit this time, for all changes.")
@options.overrides
@options.mode
@options.results
@options.offline
@click.option("--dry-run", is_flag=True, help="List the changes and stop.")
@options.as_json
def explain(steps: int, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Say where the gap between two arms comes from.

    Goes from the first arm to the second, one setting at a time, and measures each change.

    \b
    bench explain --stack ddp-2020 --stack horovod-2020
    """
    from bench.experiment import explain as workflow
    from bench.planning.request import RunOptions
    from bench.report import explanation as answer
    from bench.report import plain

    if dry_run:
        _, changes = workflow.plan_changes(RunOptions(**given))
        rows = [{"setting": each.setting, "from": each.old, "to": each.new} for each in changes]
        if as_json:
            click.echo(plain.to_json({"factors": rows}), nl=False)
        else:
            output.table(["Setting", "From", "To"], (list(row.values()) for row in rows))
        return
    explanation, folder = workflow.explain(RunOptions(**given), steps)
    if as_json:
        click.echo(plain.to_json(answer.as_data(explanation) | {"path": str(folder)}), nl=False)
    else:
        output.table(*answer.table(explanation))
        output.say("\n".join(["", answer.finding(explanation), *answer.notes(explanation)]))
        output.say(f"Wrote {folder / 'explanation.png'}")
    if explanation.invalid:
        sys.exit(1)
