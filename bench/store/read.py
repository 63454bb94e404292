"""Finds and opens stored runs. A damaged run does not keep the others from being read."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from bench.errors import BenchError
from bench.store import events as ev
from bench.store.owner import is_gone
from bench.store.restarts import read_launches
from bench.store.schema import (
    EXPERIMENT_FILE,
    FORMAT_VERSION,
    RUN_FILE,
    TRIALS_FOLDER,
    ExperimentRecord,
    RunRecord,
    Stored,
)
from bench.textfile import parse_json, read_text
from bench.wire.events import Status

S = TypeVar("S", bound=Stored)
_MOST_RECORD_MIB = 48
"""This holds the evidence of a script with about 30,000 parameter tensors."""


class NewerFormat(BenchError):
    """A file was written in a later format than this release can read."""


@dataclass(frozen=True)
class Run:
    path: Path
    record: RunRecord
    events: ev.Events
    status: Status


@dataclass(frozen=True)
class ResumePoint:
    """An unfinished run, and the step from which it goes on."""

    run: Run
    step: int
    alone: bool
    passed_over: list[str]
    """A sentence for each later checkpoint that cannot be used."""


Unfinished = dict[str, ResumePoint | None]
"""What is left of one repeat, by label. None stands for a run that starts anew."""


def read_runs(paths: Iterable[Path], skip: Callable[[str], None] | None = None) -> Iterator[Run]:
    """Yield the runs at or under `paths` one at a time, since all may not fit in memory.

    An unreadable run is reported to `skip`. Without `skip`, it raises BenchError.
    """
    paths, seen = list(paths), set()
    for folder in (folder for path in paths for folder in _run_folders(path)):
        try:
            run = read_run(folder)
        except BenchError as error:
            if skip is None:
                raise
            skip(f"Left out a run. {error}")
            continue
        if run.record.id not in seen:  # a copy is not another measurement
            seen.add(run.record.id)
            yield run
    if not seen:
        where = ", ".join(map(str, paths))
        raise BenchError(f"There are no readable runs in {where}. Make some with `bench run`.")


def read_experiments(
    path: Path, skip: Callable[[str], None] | None = None
) -> dict[Path, ExperimentRecord]:
    """Read the experiments at or under `path`, oldest first, including those with no run yet."""
    found = {}
    for folder, children, files in os.walk(path):
        children[:] = set(children) - {TRIALS_FOLDER}
        if EXPERIMENT_FILE in files:
            children.clear()
            try:
                found[Path(folder)] = read_record(Path(folder, EXPERIMENT_FILE), ExperimentRecord)
            except BenchError as error:
                if skip is None:
                    raise
                skip(f"Left out an experiment. {error}")
    return dict(sorted(found.items(), key=lambda item: item[1].created))


def read_run(folder: Path) -> Run:
    record = read_record(folder / RUN_FILE, RunRecord)
    # Check this first, or a run that finishes while its events are read would look interrupted.
    abandoned = record.owner is None or is_gone(record.owner, folder)
    events = read_launches(folder, record.workers or 0)
    if record.origin and not events.totals and events.end and events.end.status == "completed":
        events.damage.append("events/log.jsonl is cut off or missing")
    unfinished: Status = "interrupted" if abandoned else "running"
    return Run(folder, record, events, events.end.status if events.end else unfinished)


def read_record(path: Path, kind: type[S]) -> S:
    document = parse_json(read_text(path, limit_mib=_MOST_RECORD_MIB), path)
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise BenchError(f"{path} has no format_version, so bench did not write it. Move it away.")
    refuse_newer_format(path, version, FORMAT_VERSION)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(
            f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            "Restore it from a copy."
        ) from None


def refuse_newer_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this bench reads up to {newest}. "
            "Upgrade bench."
        )


def _run_folders(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise BenchError(f"{path} does not exist. Give a results folder, such as results/.")
    if path.is_file():
        if path.name != RUN_FILE:
            raise BenchError(f"{path} is a file. Give a run, an experiment or a results folder.")
        path = path.parent
    seen = set()
    for folder, children, files in os.walk(path, followlinks=True):
        real = os.path.realpath(folder)
        # Another tool's run.json may lie above the runs, and must not hide them.
        is_run = RUN_FILE in files and not any(Path(folder).glob(f"*/*/{RUN_FILE}"))
        is_run &= EXPERIMENT_FILE not in files
        if is_run or real in seen:
            children.clear()
        if is_run:
            yield Path(folder)
        seen.add(real)
        children[:] = sorted(set(children) - {TRIALS_FOLDER})
