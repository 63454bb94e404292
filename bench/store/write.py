"""Create experiment and run folders. Nothing that exists is ever overwritten by another run."""

import re
import secrets
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from bench.drafts import write_whole
from bench.errors import explain_os_errors
from bench.store.owner import current_owner
from bench.store.restarts import next_launch_folder
from bench.store.schema import RUN_FILE, ExperimentRecord, RunRecord, Stored

_LARGE_CHARACTERS = 2**20
"""Nobody reads a larger record by eye, and indenting would nearly double it."""


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def slug(text: str) -> str:
    """Turns a label into part of a file name, which can never point to another folder."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:40].strip("-") or "x"


def new_experiment_folder(results: Path, name: str) -> Path:
    stamp = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S")
    folder = results.absolute() / f"{stamp}-{slug(name)}-{secrets.token_hex(3)}"
    with explain_os_errors(f"Cannot create a folder in {results}", "Choose another with --out."):
        folder.mkdir(parents=True)
    return folder


def folder_name(experiment: ExperimentRecord, label: str) -> str:
    return f"{experiment.labels.index(label) + 1}-{slug(label)}"


def run_record(experiment: ExperimentRecord, label: str, repeat: int, **fields: Any) -> RunRecord:
    """The record of a run's first attempt. `fields` are those that depend on the kind of arm."""
    return RunRecord(
        id=f"{experiment.id}/{folder_name(experiment, label)}-r{repeat}",
        created=now(),
        label=label,
        job=experiment.job,
        experiment=experiment.id,
        arms=experiment.labels,
        mode=experiment.mode,
        repeat=repeat,
        auto_repeat=experiment.auto is not None,
        added=experiment.first_added is not None and repeat >= experiment.first_added,
        stopped=experiment.stopped.get(repeat, []),
        owner=current_owner(),
        **fields,
    )


def new_attempt(experiment: Path, record: RunRecord) -> Path:
    """Creates the run's folder. If that exists, the run is stored as a further attempt."""
    first = record.id
    while (folder := experiment / Path(record.id).name).exists():
        attempt = record.attempt + 1
        record = record.model_copy(update={"id": f"{first}-a{attempt}", "attempt": attempt})
    return new_run_folder(folder, record)


def reopen_run(run: Path, old: RunRecord, new: RunRecord, step: int) -> tuple[Path, RunRecord]:
    """Gives an unfinished run its new owner. Returns the next launch's folder, and the record."""
    changes: dict[str, Any] = {"owner": new.owner, "probes": old.probes or new.probes}
    if not step:  # nothing of the earlier launches counts, so the new settings hold
        changes = dict(new) | {"id": old.id, "created": old.created, "attempt": old.attempt}
    record = old.model_copy(update=changes)
    write_record(run / RUN_FILE, record)
    return next_launch_folder(run), record


def new_run_folder(folder: Path, record: RunRecord) -> Path:
    folder.mkdir()
    write_record(folder / RUN_FILE, record)
    return folder


def write_record(path: Path, record: Stored) -> None:
    text = record.model_dump_json(indent=1)
    if len(text) > _LARGE_CHARACTERS:
        text = record.model_dump_json()
    write_whole(path, text + "\n")
