"""`bench explain`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from bench.cli import options, output
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.planning.request import RunOptions

_RUNNER_STEPS = 40


@click.command(cls=options.WithScripts)
@options.job
@options.arms
@options.workers
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Timed launches of each arm, and for stacks of each change.",
)
@click.option(
    "--steps",
    type=click.IntRange(2),
    help=f"Where each launch stops. Default: {_RUNNER_STEPS} for stacks, up to 300 for scripts.",
)
@click.option("--budget", metavar="20m", help="Choose the steps to fit this time.")
@options.overrides
@options.mode
@options.allow_writes
@options.writable
@options.results
@options.offline
@click.option("--dry-run", is_flag=True, help="List the changes between two stacks, and stop.")
@options.as_json
def explain(steps: int | None, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Say where a script's time goes, or where the gap between two arms comes from.

    \b
    bench explain --script "python train.py"        its time, and what is worth changing
    bench explain --script "python a.py" --script "python b.py"     why one is slower
    bench explain --stack ddp-2020 --stack horovod-2020     the gap, one setting at a time
    """
    from bench.jobs.arms import parse_arms
    from bench.planning.request import RunOptions

    if not any(arm.stack == "script" for arm in parse_arms(given["stacks"])):
        return _explain_settings(RunOptions(**given), steps or _RUNNER_STEPS, dry_run, as_json)
    if dry_run:
        raise BenchError("--dry-run lists the changes between two stacks. Drop it for a script.")
    if steps and any(each.startswith("max_steps=") for each in given["overrides"]):
        raise BenchError("--steps and --set max_steps say the same. Give one of them.")
    given["overrides"] += (f"max_steps={steps}",) if steps else ()
    _explain_scripts(RunOptions(**given), as_json)


def _explain_scripts(asked: "RunOptions", as_json: bool) -> None:
    from bench.experiment import explain_scripts as workflow
    from bench.report import breakdown, decision, plain, tables, terminal, verdict_files

    found = workflow.explain(asked)
    group, folder = found.outcome.group, found.outcome.folder
    is_invalid = any(each.verdict == "invalid" for each in group.comparisons)
    failed = is_invalid or not found.outcome.all_completed or len(found.arms) < len(group.arms)
    if as_json:
        data: dict[str, Any] = {"arms": breakdown.as_data(found.arms), "path": str(folder)}
        data["comparisons"] = list(map(verdict_files.comparison_data, group.comparisons))
        output.exit_with(plain.to_json(data), failed)
    parts: list[Any] = [""]
    if group.comparisons or not found.arms:
        parts += [*terminal.lead(group, decision.decide(group)), ""]
    for arm in found.arms:
        parts += [*breakdown.findings(arm, with_advice=not group.comparisons), ""]
    parts += [f"Note: {line}" for line in tables.warnings(group)]
    if (chart := folder / f"{workflow.CHART}.png").exists():
        parts.append(f"Wrote {chart}")
    if found.arms and not group.comparisons:
        parts.append("`bench tune` with the same --script tries what bench can change by itself.")
    output.exit_with(terminal.page(*parts), failed)


def _explain_settings(asked: "RunOptions", steps: int, dry_run: bool, as_json: bool) -> None:
    from bench.experiment import explain as workflow
    from bench.report import explanation as answer
    from bench.report import plain

    if dry_run:
        _, changes = workflow.plan_changes(asked)
        rows = [{"setting": each.setting, "from": each.old, "to": each.new} for each in changes]
        if as_json:
            click.echo(plain.to_json({"factors": rows}), nl=False)
        else:
            output.table(["Setting", "From", "To"], (list(row.values()) for row in rows))
        return
    explanation, folder = workflow.explain(asked, steps)
    if as_json:
        click.echo(plain.to_json(answer.as_data(explanation) | {"path": str(folder)}), nl=False)
    else:
        output.table(*answer.table(explanation))
        output.say("\n".join(["", answer.finding(explanation), *answer.notes(explanation)]))
        output.say(f"Wrote {folder / 'explanation.png'}")
    if explanation.invalid:
        sys.exit(1)
