"""`bench run`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench import outcome, units
from bench.cli import hosts, options, output
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.cluster.coordinator import Coordinator
    from bench.launch.plan import Plan, Request

INTERRUPTED = 130


@click.command()
@options.job
@click.option(
    "--stack",
    "stacks",
    metavar="ARM",
    multiple=True,
    required=True,
    help="NAME[:key=value,...], once per arm. Keys: label, python, env.NAME, workers, the "
    "runner's options, or any job key.",
)
@click.option(
    "--workers",
    metavar="N[,N...]",
    help="Ranks per arm, on all hosts together; several counts make a scaling sweep. Default: one "
    "per GPU, or 2 on a CPU.",
)
@click.option("--repeat", type=click.IntRange(1), help="Launches per arm. Default: the job's.")
@click.option("--seeds", metavar="N,N,...", help="Give repeats these seeds, for a score interval.")
@options.overrides
@options.mode
@click.option("--budget", metavar="20m", help="Fit this time, and project the full job's.")
@click.option("--name", help="Part of the experiment's folder name. Default: the job's name.")
@options.results
@options.offline
@click.option("--profile", is_flag=True, help="Also save a profiler trace of each arm, untimed.")
@click.option("--dry-run", is_flag=True, help="Print the resolved plan and stop.")
@hosts.options
def run(
    job: str | None,
    stacks: tuple[str, ...],
    workers: str | None,
    repeat: int | None,
    seeds: str | None,
    overrides: tuple[str, ...],
    mode: Any,
    budget: str | None,
    name: str | None,
    out: Path,
    offline: bool,
    profile: bool,
    dry_run: bool,
    cluster: hosts.Cluster,
) -> None:
    """Train one job on each stack, and check that the work is equal.

    \b
    bench run --stack horovod --stack ddp
    bench run --job squad2-roberta-large --stack horovod --stack ddp --budget 20m
    bench run --stack ddp:python=/envs/old/bin/python,label=old --stack ddp:label=new
    bench run --stack fsdp --stack deepspeed:stage=3 --workers 1,2,4
    """
    from bench.jobs.arms import parse_arms, swept
    from bench.jobs.load import parse_assignments, read_job
    from bench.launch.plan import Request
    from bench.planning.planner import make_plan

    counts = _numbers("--workers", workers, least=1)
    request = Request(
        arms=swept(parse_arms(stacks), sorted(counts)),
        job=read_job(job) if job else None,
        overrides=parse_assignments(overrides),
        workers=counts[0] if len(counts) == 1 else None,
        repeats=repeat,
        mode=mode,
        seeds=_numbers("--seeds", seeds, least=0),
        budget_seconds=units.parse_duration(budget) if budget else None,
        offline=offline,
    )
    if cluster.submits:
        return _submit(request, cluster, name, out, dry_run)
    member = cluster.member(dry_run)
    request = replace(request, hosts=member.nodes if member else 1)
    if dry_run:
        if not member or not member.node or cluster.nnodes:
            _print_plan(make_plan(request))
        return
    with hosts.leading(member, lambda: make_plan(request)) as team:
        completed = conclude(run_plan(make_plan(request), out, name, profile, team))
        outcome.tell(concluded=True)
        if not completed:
            sys.exit(1)


def run_plan(
    plan: "Plan",
    out: Path,
    name: str | None,
    profile: bool = False,
    team: "Coordinator | None" = None,
) -> Path:
    from bench.collect.progress import Display
    from bench.experiment.repeats import Experiment

    with Display() as display:
        for line in [*plan.notes, f"Preparing {_describe(plan)}."]:
            display.say(line)
        experiment = Experiment.create(plan, out, name, display, team)
        with interruptible(experiment.folder):
            display.say(f"Results go to {experiment.folder}")
            outcome.tell(folder=str(experiment.folder))
            experiment.run()
            if profile:
                experiment.profile()
    return experiment.folder


@contextmanager
def interruptible(folder: Path) -> Iterator[None]:
    """A scheduler's signals and a closed terminal end the runs as Ctrl-C does."""
    from bench.launch import interrupts

    try:
        with interrupts.handled():
            yield
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may be what has gone
            output.note(f"The experiment was interrupted. To finish it: bench resume {folder}")
        sys.exit(INTERRUPTED)


def _submit(
    request: "Request", cluster: hosts.Cluster, name: str | None, out: Path, dry_run: bool
) -> None:
    from bench.planning import assets
    from bench.planning.planner import unresolved_jobs
    from bench.store.write import slug
    from bench.tasks.load import load_task

    if not request.job:
        raise BenchError(
            "The default job depends on the compute node's GPUs, which cannot be seen from here. "
            "Name one with --job."
        )
    jobs = unresolved_jobs(request)
    if dry_run:
        for item in assets.missing(jobs):
            output.note(f"To download first, with `bench fetch`: {item}")
    else:
        assets.require_cached(jobs, "A batch job runs offline")
    for job in jobs:
        load_task(job.recipe.task).check(job)
    cluster.submit(slug(name or request.job.name), out, dry_run)


def conclude(folder: Path) -> bool:
    """Print the findings. Gives whether every run completed."""
    from bench.analysis.groups import groups
    from bench.report import causes, parity, tables, wording

    results = output.load([folder])
    (group,) = groups(results)
    output.say()
    output.table(*tables.arms(group))
    output.say()
    for line in tables.warnings(group):
        output.say(f"Note: {line}")
    if (sweep := tables.scaling(group)).rows:
        output.table(*sweep)
    for _, line in parity.parity_lines(group):
        output.say(f"Parity of {line}")
    for line in wording.projections(group):
        output.say(f"Projection: {line}.")
    for line in causes.remarks(group):
        output.say(line)
    output.say(wording.finding(group))
    output.say(f"For charts: bench report {folder}")
    return all(arm.runs and len(arm.completed) == len(arm.runs) for arm in group.arms.values())


def _numbers(flag: str, text: str | None, least: int) -> list[int]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    numbers = [int(part) for part in parts if part.isdecimal() and len(part) < 19]
    if len(set(numbers)) != len(parts) or any(number < least for number in numbers):
        raise BenchError(f"{flag} {text}: give distinct whole numbers, such as 1,2,4.")
    return numbers


def _describe(plan: "Plan") -> str:
    from bench.tasks.load import load_task

    made_up = any(load_task(arm.job.recipe.task).is_synthetic(arm.job) for arm in plan.arms[:1])
    synthetic = " (synthetic data)" if made_up else ""
    length = units.count(plan.repeats, "repeat") if plan.repeats else "repeats to fit the budget"
    where = plan.device + (f" on {plan.hosts} hosts" if plan.hosts > 1 else "")
    return f"{plan.job_name}{synthetic} on {where}, {plan.mode}, {length}"


def _print_plan(plan: "Plan") -> None:
    from bench.planning.assets import missing

    for line in [*plan.notes, f"Job: {_describe(plan)}", f"Machine: {plan.host.hardware}", ""]:
        output.say(line)
    columns = []
    for arm in plan.arms:
        job: dict[str, Any] = {
            key: "all" if v is None else v for key, v in arm.job.values().items()
        }
        env = plan.stored_env(arm)
        columns.append(
            {"stack": arm.stack, "workers": arm.workers}
            | {"accumulation": job["global_batch"] // arm.workers // job["micro_batch"]}
            | job
            | {"repeat": plan.repeats or "by budget"}
            | ({"seed": ",".join(map(str, plan.seeds))} if plan.seeds else {})
            | {f"option {key}" if key in job else key: v for key, v in arm.options.items()}
            | {f"env.{name}": value for name, value in env.items()}
            | {"interpreter": arm.environment.python}
            | arm.versions
        )
    keys = dict.fromkeys(key for column in columns for key in column if key != "cpu_mode")
    rows = ([key, *(str(column.get(key, "")) for column in columns)] for key in keys)
    if plan.arms:
        output.table(["", *(arm.label for arm in plan.arms)], rows)
    for command in plan.commands.values():
        output.say(f"{command.label}: {command.settings['run']} (in {command.folder})")
    for item in missing(arm.job for arm in plan.arms):
        output.say(f"To download: {item}")
