"""Finish an experiment's unfinished repeats, and add more."""

import os
from pathlib import Path

from filelock import FileLock, Timeout

from bench.collect.progress import Display
from bench.errors import BenchError
from bench.jobs.arms import REDACTED, Arm
from bench.jobs.load import JobDraft
from bench.jobs.model import Measurement
from bench.launch import assets
from bench.launch.experiment import Experiment
from bench.launch.plan import Plan, Request, make_plan
from bench.store.read import read_record, read_run
from bench.store.schema import EXPERIMENT_FILE, RUN_FILE, ExperimentRecord, StoredArm


def find_experiment(path: Path) -> Path:
    """The experiment at `path`, around it, or the latest under it."""
    for folder in (path, path.parent):
        if path.is_dir() and (folder / EXPERIMENT_FILE).exists():
            return folder.absolute()
    files = list(path.rglob(EXPERIMENT_FILE))
    if not files:
        raise BenchError(f"There is no experiment in {path}. Give a folder that `bench run` made.")
    latest = max(files, key=lambda file: read_record(file, ExperimentRecord).created)
    return latest.parent.absolute()


def resume(folder: Path, add_repeats: int, offline: bool, display: Display) -> None:
    try:
        with FileLock(folder / ".lock", timeout=0):
            _resume(folder, add_repeats, offline, display)
    except Timeout:
        raise BenchError(f"Another `bench resume` is working on {folder}. Wait for it.") from None


def _resume(folder: Path, add_repeats: int, offline: bool, display: Display) -> None:
    record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
    runs = [read_run(file.parent) for file in sorted(folder.glob(f"*/{RUN_FILE}"))]
    if any(run.status == "running" for run in runs):
        raise BenchError(f"{folder} is still running. Wait for it, or interrupt it first.")
    if not record.repeats:
        raise BenchError(f"{folder} ended before its budget was planned. Start it anew.")
    # A failed run stays failed: running it again until it works would hide a real fault.
    ended = {(r.record.repeat, r.record.label) for r in runs if r.status != "interrupted"}
    labels = [arm.label for arm in record.arms]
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
    for repeat, left in work.items():
        # Lockstep runs are comparable only with those that they took turns with.
        experiment.run_repeat(repeat, None if record.mode == "lockstep" else left)


def _replan(record: ExperimentRecord, offline: bool) -> Plan:
    job = JobDraft(record.job, "", {}).updated(record.arms[0].job, EXPERIMENT_FILE)
    arms = [_arm(arm, keep_seed=not record.seeds) for arm in record.arms]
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


def _arm(arm: StoredArm, keep_seed: bool) -> Arm:
    env = dict(arm.env)
    for name in (name for name, value in arm.env.items() if value == REDACTED):
        if name not in os.environ:
            raise BenchError(
                f"The value of env.{name} of {arm.label} was not stored, in case it is a secret. "
                f"Set {name} in the environment of `bench resume`."
            )
        env[name] = os.environ[name]
    shared = {*Measurement.names(), *([] if keep_seed else ["seed"])}
    job = {key: value for key, value in arm.job.items() if key not in shared}
    return Arm(arm.label, arm.stack, arm.python, env, job | arm.options | {"workers": arm.workers})
