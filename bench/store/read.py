"""Find and open runs. Damage to one run costs only that run."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from bench.errors import BenchError
from bench.store import events as ev
from bench.store.owner import is_gone
from bench.store.schema import (
    EXPERIMENT_FILE,
    FORMAT_VERSION,
    RUN_FILE,
    ExperimentRecord,
    RunRecord,
    Status,
    Stored,
)
from bench.textfile import parse_json, read_text

S = TypeVar("S", bound=Stored)


@dataclass(frozen=True)
class Run:
    path: Path
    record: RunRecord
    events: ev.Events
    status: Status


def read_runs(paths: Iterable[Path], skip: Callable[[str], None] | None = None) -> list[Run]:
    """All runs at or under `paths`, oldest first.

    An unreadable run is reported to `skip`, or is an error without it.
    """
    paths = list(paths)
    runs: dict[str, Run] = {}
    for folder in (folder for path in paths for folder in _run_folders(path)):
        try:
            run = read_run(folder)
        except BenchError as error:
            if skip is None:
                raise
            skip(f"Left out a run. {error}")
        else:
            runs.setdefault(run.record.id, run)  # a copy is not another measurement
    if not runs:
        where = ", ".join(map(str, paths))
        raise BenchError(f"There are no readable runs in {where}. Make some with `bench run`.")
    return sorted(runs.values(), key=lambda run: (run.record.created, run.record.id))


def read_experiments(path: Path) -> dict[Path, ExperimentRecord]:
    """Those at or under `path` by folder, oldest first, also those that have no run yet."""
    found = {f.parent: read_record(f, ExperimentRecord) for f in path.rglob(EXPERIMENT_FILE)}
    return dict(sorted(found.items(), key=lambda item: item[1].created))


def read_run(folder: Path) -> Run:
    record = read_record(folder / RUN_FILE, RunRecord)
    # Asked first: an owner that ends after the events were read did not leave them unfinished.
    abandoned = record.owner is None or is_gone(record.owner)
    events = read_events(folder, record.workers or 0)
    unfinished: Status = "interrupted" if abandoned else "running"
    return Run(folder, record, events, events.end.status if events.end else unfinished)


def read_record(path: Path, kind: type[S]) -> S:
    document = parse_json(read_text(path), path)
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise BenchError(f"{path} has no format_version, so bench did not write it.")
    if version > FORMAT_VERSION:
        raise BenchError(
            f"{path} has format version {version}, and this bench reads up to {FORMAT_VERSION}. "
            "Upgrade bench."
        )
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(
            f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            "Restore it from a copy."
        ) from None


def read_events(folder: Path, workers: int) -> ev.Events:
    events = ev.Events()

    def launcher_event(kind: str, fields: dict[str, Any]) -> None:
        if kind == "phase":
            events.phases.append(ev.Phase(**fields))
        elif kind == "quality":
            events.quality = ev.Quality(**fields)
        elif kind == "end":
            events.end = ev.End(**fields)
        elif kind == "sample":
            events.samples.append(ev.Sample(**fields))

    # The launcher's file first: if it says the run has ended, the others are whole.
    for path in (folder / "events/launcher.jsonl", *sorted(folder.glob("events/host-*.jsonl"))):
        _replay(path, launcher_event, events.damage)
    for rank in range(workers):
        events.ranks.append(_read_rank(folder / f"events/rank-{rank}.jsonl", events.damage))
    if events.end and events.end.status == "completed":
        events.damage += [
            f"events/rank-{number}.jsonl is cut off or missing"
            for number, rank in enumerate(events.ranks)
            if rank.peaks is None
        ]
    return events


def step_row(fields: dict[str, Any]) -> tuple[Any, ...]:
    for name in ev.OPTIONAL_STEP_FIELDS:
        if fields.get(name) is None:
            fields[name] = np.nan
    return tuple(fields[name] for name in ev.STEP.names or ())


def _read_rank(path: Path, damage: list[str]) -> ev.RankEvents:
    rank, rows = ev.RankEvents(), []

    def rank_event(kind: str, fields: dict[str, Any]) -> None:
        if kind == "step":
            rows.append(np.array(step_row(fields), ev.STEP))
        elif kind == "start":
            rank.start = ev.Start(**fields)
        elif kind == "trained":
            rank.trained = ev.Trained(**fields)
        elif kind == "peaks":
            rank.peaks = ev.Peaks(**fields)

    _replay(path, rank_event, damage)
    rank.steps = np.array(rows, ev.STEP)
    return rank


def _replay(path: Path, take: Callable[[str, dict[str, Any]], None], damage: list[str]) -> None:
    bad = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    fields = json.loads(line)
                    take(fields["event"], fields)
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                    # A last line without its end is being written, or was when the run was killed.
                    if line.endswith(b"\n") and line.strip():
                        bad.append(number)
    except FileNotFoundError:
        return
    except OSError as error:
        damage.append(f"events/{path.name} cannot be read ({error.strerror})")
    if bad:
        damage.append(f"events/{path.name} has {len(bad)} unreadable lines, first line {bad[0]}")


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
        if RUN_FILE in files or real in seen:
            children.clear()
        if RUN_FILE in files:
            yield Path(folder)
        seen.add(real)
        children.sort()
