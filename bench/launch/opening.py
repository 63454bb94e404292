"""Open a timed run: a new folder, or a further launch in the folder of an unfinished one."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bench.experiment.unfinished import Restart
from bench.launch.spec import LaunchSpec
from bench.store import checkpoints, write
from bench.store.restarts import next_launch_folder
from bench.store.schema import RUN_FILE, RunRecord


def new_run(experiment: Path, record_of: Callable[[int], RunRecord]) -> tuple[Path, RunRecord]:
    """`record_of` takes the number of the attempt."""
    records = map(record_of, itertools.count(1))
    record = next(each for each in records if not (experiment / Path(each.id).name).exists())
    return write.new_run_folder(experiment / Path(record.id).name, record), record


def reopened(restart: Restart, now: RunRecord) -> tuple[Path, RunRecord]:
    """The folder for the launch, and the run's record with its new owner."""
    run = restart.run
    changes = {"owner": now.owner, "probes": run.record.probes or now.probes}
    if not restart.step:  # nothing of the earlier launches counts, so this one's settings do
        changes = dict(now) | {name: getattr(run.record, name) for name in ("id", "created")}
    record = run.record.model_copy(update=changes | {"attempt": run.record.attempt})
    write.write_record(run.path / RUN_FILE, record)
    return next_launch_folder(run.path), record


def from_checkpoint(launch: LaunchSpec, restart: Restart) -> LaunchSpec:
    if not restart.step:
        return launch
    folder = checkpoints.folder_of(restart.run.path, restart.step)
    config = replace(launch.config, checkpoint=str(folder), steps_done=restart.step)
    return replace(launch, config=config, title=f"{launch.title} from step {restart.step}")
