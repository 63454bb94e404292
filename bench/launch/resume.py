"""Finish an experiment's unfinished repeats, and add more."""

import os
from pathlib import Path

from bench.collect.progress import Display
from bench.errors import BenchError
from bench.jobs.arms import REDACTED, Arm, resupply_name
from bench.jobs.load import JobDraft
from bench.jobs.model import Measurement
from bench.launch import assets, command_arm
from bench.launch.experiment import Experiment, exclusive
from bench.launch.plan import Plan, Request, make_plan
from bench.store.read import Run, read_experiments, read_record, read_run
from bench.store.schema import EXPERIMENT_FILE, RUN_FILE, ExperimentRecord, StoredArm, StoredCommand


def find_experiment(path: Path) -> Path:
    """The experiment at `path`, around it, or the latest under it."""
    for folder in (path, path.parent):
        if path.is_dir() and (folder / EXPERIMENT_FILE).exists():
            return folder.absolute()
    if not (found := read_experiments(path)):
        raise BenchError(f"There is no experiment in {path}. Give a folder that `bench run` made.")
    return list(found)[-1].absolute()


def resume(folder: Path, add_repeats: int, offline: bool, display: Display) -> None:
    with exclusive(folder):
        _resume(folder, add_repeats, offline, display)


def _resume(folder: Path, add_repeats: int, offline: bool, display: Display) -> None:
    record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
    runs = [read_run(file.parent) for file in sorted(folder.glob(f"*/{RUN_FILE}"))]
    if not record.repeats:
        raise BenchError(f"{folder} ended before its budget was planned. Start it anew.")
    # A failed run stays failed: running it again until it works would hide a real fault.
    # One that seems to be running was killed on another host, since we hold the lock.
    latest = {(r.record.repeat, r.record.label): r.status for r in sorted(runs, key=_attempt)}
    ended = {key for key, status in latest.items() if status in ("completed", "failed")}
    labels = record.labels
    work = {
        repeat: left
        for repeat in range(1, record.repeats + add_repeats + 1)
        if (left := [label for label in labels if (repeat, label) not in ended])
    }
    if not work:
        display.say("Nothing is unfinished. Use --add-repeats N to extend the experiment.")
        return
    experiment = Experiment(_replan(record, offline), folder, record, display)
    experiment.update(repeats=record.repeats + add_repeats)
    experiment.probe()
    if not any(run.events.phases for run in runs):
        experiment.fall_back_if_too_large()
    for repeat, left in work.items():
        # Lockstep runs are comparable only with those that they took turns with.
        experiment.run_repeat(repeat, None if experiment.plan.mode == "lockstep" else left)


def _attempt(run: Run) -> int:
    return run.record.attempt


def _replan(record: ExperimentRecord, offline: bool) -> Plan:
    job = None
    if record.arms:
        job = JobDraft(record.job, "", {}).updated(record.arms[0].job, EXPERIMENT_FILE)
    numbers = {label: number for number, label in enumerate(record.labels, 1)}
    arms = [_arm(numbers[arm.label], arm, keep_seed=not record.seeds) for arm in record.arms]
    for each in record.commands:
        env = _env(numbers[each.label], each)
        arms.insert(each.position, Arm(each.label, command_arm.STACK, None, env, each.settings))
    plan = make_plan(Request(arms, job, mode=record.mode, seeds=record.seeds, offline=offline))
    changes = [] if plan.host.hardware == record.host.hardware else ["the machine"]
    for arm, stored in zip(plan.arms, record.arms, strict=True):
        now = arm.versions | assets.prepare(arm.job).contents
        then = stored.versions | stored.contents
        changes += [f"{key} of {arm.label}" for key in then if now.get(key) != then[key]]
    if changes:
        raise BenchError(
            f"Since this experiment began, these have changed: {', '.join(changes)}. New repeats "
            "would measure something else, so start a new experiment."
        )
    return plan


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
    job = {key: value for key, value in arm.job.items() if key not in shared}
    return Arm(arm.label, arm.stack, arm.python, env, job | arm.options | {"workers": arm.workers})
