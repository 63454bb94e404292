"""Finish an experiment's unfinished runs, and add more."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import units
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.locking import exclusive
from bench.experiment.repeats import Experiment
from bench.experiment.unfinished import unfinished_work
from bench.job_keys import Measurement, Recipe
from bench.jobs.arms import JOB_PREFIX, REDACTED, Arm, resupply_name
from bench.jobs.load import JobDraft, read_job
from bench.launch import command_arm
from bench.launch.plan import Plan, Request
from bench.planning import assets
from bench.planning.planner import job_file, make_plan
from bench.store.read import NewerFormat, Run, read_experiments, read_record, read_run
from bench.store.schema import EXPERIMENT_FILE, RUN_FILE, ExperimentRecord, StoredArm, StoredCommand

_UNSTORED_OPTIONS = {"deepspeed": {"mixed_precision": True}}
"""How a stack behaved before it had these options, so that an older run goes on as it began."""


@dataclass(frozen=True)
class ResumeOptions:
    add_repeats: int
    retry_failed: bool
    offline: bool
    hosts: int


def find_experiments(path: Path, skip: Callable[[str], None]) -> list[Path]:
    """The experiment at `path` or around it, or else all under it, oldest first."""
    for folder in (path.absolute(), path.resolve().parent):
        if path.is_dir() and (folder / EXPERIMENT_FILE).exists():
            return [folder]
    if not (found := read_experiments(path, skip)):
        raise BenchError(f"There is no experiment in {path}. Give a folder that `bench run` made.")
    return [folder.absolute() for folder in found]


def resume(folder: Path, wish: ResumeOptions, display: Display, team: Coordinator) -> bool:
    """Whether there was anything to do."""
    with exclusive(folder):
        record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
        if not record.repeats:
            raise BenchError(f"{folder} ended before its budget was planned. Start it anew.")
        runs, repeats = _readable_runs(folder, display), record.repeats + wish.add_repeats
        if not (work := unfinished_work(record, runs, repeats, wish.retry_failed)):
            return False
        plan = replan(folder, wish)
        team.agree(plan)
        machines = zip([plan.host, *team.others], [record.host, *record.other_hosts], strict=True)
        if any(now.hardware != then.hardware for now, then in machines):
            raise _changed(["the machine"])
        display.say(f"Resuming {folder}")
        experiment = Experiment(plan, folder, record, display, team)
        experiment.update(repeats=repeats)
        experiment.restarts = work
        experiment.probe({label for left in work.values() for label in left})
        if not any(run.events.phases for run in runs):
            experiment.fall_back_if_too_large()
        for repeat in work:
            experiment.run_repeat(repeat)
        return True


def _readable_runs(folder: Path, display: Display) -> list[Run]:
    runs = []
    for file in sorted(folder.glob(f"*/{RUN_FILE}")):
        try:
            runs.append(read_run(file.parent))
        except NewerFormat:
            raise
        except BenchError as error:
            display.say(f"A damaged run is left as it is, and run anew. {error}")
    return runs


def replan(folder: Path, wish: ResumeOptions) -> Plan:
    """From what was stored, and only if it still means the same work."""
    record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
    if (hosts := 1 + len(record.other_hosts)) != wish.hosts:
        raise BenchError(
            f"{folder} ran on {units.count(hosts, 'host')}, and this is {wish.hosts}. Resume it "
            + ("with --launcher local." if hosts == 1 else "on as many hosts as it began with.")
        )
    _check_job_file(record)
    job = None
    if record.arms:
        job = JobDraft(record.job, "", {}).updated(record.arms[0].job, EXPERIMENT_FILE)
    numbers = {label: number for number, label in enumerate(record.labels, 1)}
    arms = [_arm(numbers[arm.label], arm, keep_seed=not record.seeds) for arm in record.arms]
    for each in record.commands:
        env = _env(numbers[each.label], each)
        arms.insert(each.position, Arm(each.label, command_arm.STACK, None, env, each.settings))
    plan = make_plan(
        Request(arms, job, mode=record.mode, seeds=record.seeds, offline=wish.offline, hosts=hosts)
    )
    changes = []
    for arm, stored in zip(plan.arms, record.arms, strict=True):
        now = arm.versions | assets.prepare(arm.job).contents
        then = stored.versions | stored.contents
        changes += [f"{key} of {arm.label}" for key in then if now.get(key) != then[key]]
    if changes:
        raise _changed(changes)
    return plan


def _check_job_file(record: ExperimentRecord) -> None:
    """The stored job is what would run. Whoever has edited the file expects something else."""
    if not (then := record.job_file) or not Path(then.path).exists():
        return
    now = job_file(read_job(then.path))
    assert now
    known = Recipe.defaults() | then.recipe
    if keys := [key for key, value in now.recipe.items() if known.get(key) != value]:
        raise _changed([f"{key} in {then.path}" for key in keys])


def _changed(changes: list[str]) -> BenchError:
    return BenchError(
        f"Since this experiment began, these have changed: {', '.join(changes)}. Going on would "
        "measure something else, so put them back or start a new experiment."
    )


def _env(number: int, arm: StoredArm | StoredCommand) -> dict[str, str]:
    env = dict(arm.env)
    for name in (name for name, value in arm.env.items() if value.startswith(REDACTED)):
        if (source := resupply_name(number, name)) not in os.environ:
            raise BenchError(
                f"The value of env.{name} of {arm.label} was not stored, in case it is a secret. "
                f"Set {source} to it in the environment of `bench resume`."
            )
        env[name] = os.environ[source]
    return env


def _arm(number: int, arm: StoredArm, keep_seed: bool) -> Arm:
    env = _env(number, arm)
    shared = {*Measurement.names(), *([] if keep_seed else ["seed"])}
    job = {JOB_PREFIX + key: value for key, value in arm.job.items() if key not in shared}
    options = _UNSTORED_OPTIONS.get(arm.stack, {}) | arm.options
    return Arm(arm.label, arm.stack, arm.python, env, job | options | {"workers": arm.workers})
