"""`bench explain`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench import units
from bench.cli import options, output
from bench.cli.run import interruptible
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.analysis.explanation import Factor
    from bench.launch.plan import Plan
    from bench.planning.ablation import Hop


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
    help="Launches per hop and arm.",
)
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=40,
    show_default=True,
    help="Where each launch stops. It keeps the full job's schedule.",
)
@click.option("--budget", metavar="20m", help="Choose the steps to fit this time, for all hops.")
@options.overrides
@options.mode
@options.results
@options.offline
@click.option("--dry-run", is_flag=True, help="List the hops and stop.")
@options.as_json
def explain(
    job: str | None,
    stacks: tuple[str, ...],
    workers: int | None,
    repeat: int,
    steps: int,
    budget: str | None,
    overrides: tuple[str, ...],
    mode: Any,
    out: Path,
    offline: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Say where the gap between two arms comes from.

    Walks from the first arm to the second, one setting at a time, and measures each hop.

    \b
    bench explain --stack ddp-2020 --stack horovod-2020
    """
    from bench.analysis.explanation import Explanation
    from bench.jobs.arms import parse_arms
    from bench.jobs.load import parse_assignments, read_job
    from bench.launch.plan import Request
    from bench.planning import assets
    from bench.planning.ablation import Hop, walk
    from bench.planning.planner import make_plan
    from bench.report import explanation as answer
    from bench.report import plain
    from bench.store.write import new_experiment_folder

    if len(stacks) != 2:
        raise BenchError("Give --stack exactly twice: the arm to start from, and the one to reach.")
    request = Request(
        arms=parse_arms(stacks),
        job=read_job(job) if job else None,
        overrides={"max_eval_examples": 0, "cpu_mode": "lockstep", **parse_assignments(overrides)},
        workers=workers,
        repeats=repeat,
        mode=mode,
        budget_seconds=units.parse_duration(budget) if budget else None,
        offline=offline,
    )
    plan = make_plan(request)
    if plan.commands:
        raise BenchError("bench cannot change a command's settings. Compare it with `bench run`.")
    a, b = plan.arms
    if 0 in (a.job.recipe.max_steps, b.job.recipe.max_steps):
        raise BenchError("max_steps=0 trains nothing, so there is no speed to explain. Raise it.")
    hops = walk(a, b)
    if dry_run:
        rows = [{"setting": hop.setting, "from": hop.old, "to": hop.new} for hop in hops]
        if as_json:
            click.echo(plain.to_json({"factors": rows}), nl=False)
        else:
            output.table(["Setting", "From", "To"], (list(row.values()) for row in rows))
        return

    for arm in (a, *(hop.end for hop in hops)):  # so that none is refused halfway
        assets.prepare(arm.job)
    folder = new_experiment_folder(out, "explain")
    whole = [Hop("total", a.label, b.label, a, b)] if len(hops) > 1 else []
    factors = _measure([*hops, *whole], plan, steps, folder)
    total = factors[-1] if whole else replace(factors[0], old=a.label, new=b.label)
    explanation = Explanation(factors[: len(hops)], total)
    answer.write(explanation, folder)
    if as_json:
        click.echo(plain.to_json(answer.as_data(explanation) | {"path": str(folder)}), nl=False)
    else:
        output.table(*answer.table(explanation))
        output.say("\n".join(["", answer.finding(explanation), *answer.notes(explanation)]))
        output.say(f"Wrote {folder / 'explanation.png'}")
    if explanation.invalid:
        sys.exit(1)


def _measure(hops: list["Hop"], plan: "Plan", steps: int, folder: Path) -> list["Factor"]:
    """Each hop is an experiment of its own, so only two arms need to fit in memory at a time."""
    from bench.analysis.arms import experiments
    from bench.analysis.explanation import Factor
    from bench.collect.progress import Display
    from bench.experiment.repeats import Experiment

    share = plan.budget_seconds and plan.budget_seconds / len(hops)
    factors, done = [], list[Experiment]()
    with Display() as display:
        for line in [*plan.notes, f"Results go to {folder}"]:
            display.say(line)
        for number, hop in enumerate(hops, 1):
            display.say(f"{number} of {len(hops)}, {hop.setting}: {hop.old} to {hop.new}")
            pair = replace(plan, arms=[hop.start, hop.end], budget_seconds=share)
            experiment = Experiment.create(pair, folder, f"{number}-{hop.setting}", display)
            experiment.update(shortened_steps=steps)
            for earlier in done:
                experiment.adopt_probes(earlier)
            with interruptible(experiment.folder):
                experiment.run()
            done.append(experiment)
            (runs,) = experiments(output.load([experiment.folder], strict=True))
            changed = [each.setting for each in hops] if hop is hops[-1] else []
            factors.append(Factor.of(hop.setting, hop.old, hop.new, runs, changed))
    return factors
