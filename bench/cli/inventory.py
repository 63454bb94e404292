"""`bench doctor`, `bench stacks`, `bench jobs` and `bench fetch`."""

import sys
from dataclasses import replace

import click

from bench import units
from bench.cli import options, output

_python = click.option("--python", metavar="PATH", help="Look at another environment.")


@click.command()
@_python
def doctor(python: str | None) -> None:
    """Say what can run here, and how to get the rest."""
    from bench import plugins
    from bench.cache import cache_dir
    from bench.collect.machine import describe_host
    from bench.collect.nvml import Nvml
    from bench.launch.environment import Environment
    from bench.planning.survey import Survey
    from bench.worker.horovod_build import NO_NCCL_WARNING

    environment = Environment.of(python, {})
    survey = Survey.of(environment, plugins.references("stack"))
    host, nvml = describe_host(survey.gpus), Nvml.open()
    gpu = "none; training uses the CPU, and GPU figures are null"
    if survey.gpus:
        gpu = f"driver {host.gpu_driver}" if nvml else "NVML cannot be loaded: its figures are null"
    elif nvml:
        gpu = "there is a driver, but torch sees no GPU. Install a CUDA build of torch."
    rows = [["machine", host.hardware], ["GPU", gpu], ["interpreter", environment.python]]
    rows += [[name, version] for name, version in survey.versions.items()]
    rows.append(["cache", f"{cache_dir()} (set BENCH_CACHE to move it)"])
    for name, stack in survey.stacks.items():
        build = ", ".join(f"{key} {value}" for key, value in stack.versions.items())
        state = f"cannot run: {stack.problem}" if stack.problem else "ready"
        rows.append([f"stack {name}", state + (f" ({build})" if build else "")])
    output.table([], rows)
    if survey.gpus and any(
        stack.versions.get("horovod_nccl") == "none" for stack in survey.stacks.values()
    ):
        output.say(f"Warning: {NO_NCCL_WARNING}")
    if all(stack.problem for stack in survey.stacks.values()):
        sys.exit(1)


@click.command()
@_python
@click.option(
    "--check",
    "checked",
    metavar="ARM",
    multiple=True,
    help="Hold this stack against one plain process, on a tiny model. Repeatable.",
)
def stacks(python: str | None, checked: tuple[str, ...]) -> None:
    """List the stacks and their options, or check a stack."""
    if checked:
        return _check(checked, python)
    from bench import plugins
    from bench.jobs.arms import named_arms
    from bench.launch.environment import Environment
    from bench.launch.kinds import RESERVED_STACKS
    from bench.planning.survey import Survey

    rows, found = [], Survey.of(Environment.of(python, {}), plugins.references("stack")).stacks
    for name, stack in found.items():
        rows.append([name, "no" if stack.problem else "yes", stack.problem or stack.description])
        for key, default in stack.options.items():
            others = [str(choice) for choice in stack.choices.get(key, []) if choice != default]
            shown = str(default).lower() if isinstance(default, bool) else default
            rows.append(
                ["", "", f"  {key}={shown}" + (f" (or {', '.join(others)})" if others else "")]
            )
    for name, kind in RESERVED_STACKS.items():
        rows.append([name, "yes", kind.description])
        rows.append(["", "", f"  {', '.join(f'{key}=' for key in kind.keys)}"])
    for name, arm in named_arms().items():
        rows.append([name, "no" if found[arm.stack].problem else "yes", arm.description])
    output.table(["Stack", "Ready", ""], rows)


def _check(texts: tuple[str, ...], python: str | None) -> None:
    from bench.experiment.stack_check import check
    from bench.jobs.arms import parse_arms

    failed = False
    for found in check([replace(arm, python=arm.python or python) for arm in parse_arms(texts)]):
        output.say(f"{found.label} {'passes' if found.passed else 'fails'}: {found.text}.")
        failed |= not found.passed
    sys.exit(int(failed))


@click.command()
@click.argument("name", required=False)
def jobs(name: str | None) -> None:
    """List the built-in jobs, or print one as a job file."""
    from bench.errors import BenchError, suggest
    from bench.jobs.load import builtin_jobs, read_job

    known = builtin_jobs()
    if name is None:
        output.table(["Job", ""], ([job, read_job(job).description] for job in known))
    elif name in known:
        click.echo(known[name].read_text(), nl=False)
    else:
        raise BenchError(f"There is no built-in job {name!r}. {suggest(name, known)}")


@click.command()
@click.option("--job", metavar="NAME|FILE", required=True, help="A built-in job or a TOML file.")
@options.overrides
def fetch(job: str, overrides: tuple[str, ...]) -> None:
    """Download a job's model and data, and Horovod's source.

    Copy the cache to a machine without a network, point BENCH_CACHE at it, and use --offline.
    """
    from bench.cache import cache_dir
    from bench.install.source import fetch_source
    from bench.jobs.load import parse_assignments, read_job
    from bench.planning import assets
    from bench.tasks.load import load_task

    checked = read_job(job).updated(parse_assignments(overrides), "--set").checked()
    load_task(checked.recipe.task).check(checked)
    for item in assets.missing([checked]):
        output.note(f"Downloading {item}")
    prepared = assets.prepare(checked)
    fetch_source()
    output.say(
        f"{cache_dir()} has all that {checked.name} ({units.count(prepared.job_steps, 'step')}) "
        "needs, and Horovod's source."
    )
