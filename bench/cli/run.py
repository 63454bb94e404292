"""`bench run` and `bench resume`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench import units
from bench.cli import options, output
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.launch.plan import Plan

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
@options.workers
@click.option("--repeat", type=click.IntRange(1), help="Launches per arm. Default: the job's.")
@click.option("--seeds", metavar="N,N,...", help="Give repeats these seeds, for a score interval.")
@options.overrides
@options.mode
@click.option("--budget", metavar="20m", help="Fit this time, and project the full job's.")
@click.option("--name", help="Part of the experiment's folder name. Default: the job's name.")
@options.results
@options.offline
@click.option(
    "--launcher", type=click.Choice(["local"]), default="local", help="Where the ranks start."
)
@click.option("--profile", is_flag=True, help="Also save a profiler trace of each arm, untimed.")
@click.option("--dry-run", is_flag=True, help="Print the resolved plan and stop.")
def run(
    job: str | None,
    stacks: tuple[str, ...],
    workers: int | None,
    repeat: int | None,
    seeds: str | None,
    overrides: tuple[str, ...],
    mode: Any,
    budget: str | None,
    name: str | None,
    out: Path,
    offline: bool,
    launcher: str,
    profile: bool,
    dry_run: bool,
) -> None:
    """Train one job on each stack, and check that they did the same work.

    \b
    bench run --stack horovod --stack ddp
    bench run --job squad2-roberta-large --stack horovod --stack ddp --budget 20m
    bench run --stack ddp:python=/envs/old/bin/python,label=old --stack ddp:label=new
    """
    from bench.jobs.arms import parse_arms
    from bench.jobs.load import parse_assignments, read_job
    from bench.launch.plan import Request, make_plan

    request = Request(
        arms=parse_arms(stacks),
        job=read_job(job) if job else None,
        overrides=parse_assignments(overrides),
        workers=workers,
        repeats=repeat,
        mode=mode,
        seeds=_parse_seeds(seeds) if seeds else (),
        budget_seconds=units.parse_duration(budget) if budget else None,
        offline=offline,
    )
    plan = make_plan(request)
    if dry_run:
        _print_plan(plan)
    else:
        _conclude(run_plan(plan, out, name, profile))


@click.command()
@click.argument("path", type=output.ANY_PATH)
@click.option(
    "--add-repeats", type=click.IntRange(0), default=0, help="Launch each arm N more times."
)
@options.offline
def resume(path: Path, add_repeats: int, offline: bool) -> None:
    """Finish or extend an experiment (the latest, if PATH has several).

    An interrupted repeat is run again from its first step.
    """
    from bench.collect.progress import Display
    from bench.launch import resume as resuming

    folder = resuming.find_experiment(path)
    with interruptible(folder), Display() as display:
        resuming.resume(folder, add_repeats, offline, display)
    _conclude(folder)


def run_plan(plan: "Plan", out: Path, name: str | None, profile: bool = False) -> Path:
    from bench.collect.progress import Display
    from bench.launch.experiment import Experiment

    with Display() as display:
        for line in [*plan.notes, f"Preparing {_describe(plan)}."]:
            display.say(line)
        experiment = Experiment.create(plan, out, name, display)
        display.say(f"Results go to {experiment.folder}")
        with interruptible(experiment.folder):
            experiment.run()
            if profile:
                experiment.profile()
    return experiment.folder


@contextmanager
def interruptible(folder: Path) -> Iterator[None]:
    """A scheduler's SIGTERM and a closed terminal end the runs as Ctrl-C does."""
    # SIGINT is set too, because a script's background job starts with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        output.note(f"The experiment was interrupted. To finish it: bench resume {folder}")
        sys.exit(INTERRUPTED)


def _conclude(folder: Path) -> None:
    from bench.analysis.groups import groups
    from bench.report import tables, wording

    results = output.load([folder])
    (group,) = groups(results)
    output.say()
    output.table(*tables.arms(group))
    output.say()
    for line in tables.warnings(group):
        output.say(f"Note: {line}")
    for comparison in group.comparisons:
        output.say(f"Parity of {wording.parity_line(comparison)}")
    for line in wording.projections(group):
        output.say(f"Projection: {line}.")
    output.say(wording.finding(group))
    output.say(f"For charts: bench report {folder}")
    if not all(arm.runs and len(arm.completed) == len(arm.runs) for arm in group.arms.values()):
        sys.exit(1)


def _parse_seeds(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    seeds = [int(part) for part in parts if part.isdecimal() and len(part) < 19]
    if len(set(seeds)) != len(parts):
        raise BenchError(f"--seeds {text}: give distinct whole numbers, such as 1,2,3.")
    return seeds


def _describe(plan: "Plan") -> str:
    from bench.tasks.protocol import load_task

    made_up = any(load_task(arm.job.recipe.task).is_synthetic(arm.job) for arm in plan.arms[:1])
    synthetic = " (synthetic data)" if made_up else ""
    length = units.count(plan.repeats, "repeat") if plan.repeats else "repeats to fit the budget"
    return f"{plan.job_name}{synthetic} on {plan.device}, {plan.mode}, {length}"


def _print_plan(plan: "Plan") -> None:
    from bench.launch.assets import missing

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
            | arm.options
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
