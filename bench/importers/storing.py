"""Stores imported launches as runs. A run that is already stored is not added again."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bench import units
from bench.errors import BenchError, explain_os_errors, suggest
from bench.importers import values
from bench.importers.protocol import LoggedRun, Series, is_plausible
from bench.importers.reading import ParsedLog
from bench.store import write
from bench.store.events import Totals
from bench.store.read import read_record
from bench.store.schema import RUN_FILE, Origin, RunRecord
from bench.wire.events import EventFile

UNNAMED_JOB = "imported logs"
_TEXTS = ("label", "stack", "job", "machine", "precision", "padding")
_COUNTS = ("workers", "global_batch", "micro_batch")


@dataclass(frozen=True)
class ImportResult:
    folder: Path
    outcome: Literal["imported", "updated", "unchanged"]


def check_given(assignments: Mapping[str, str], where: str = "--set") -> dict[str, Any]:
    """Check and parse the facts about a run that the user supplies."""
    given: dict[str, Any] = {}
    for key, text in assignments.items():
        if key not in (*_TEXTS, *_COUNTS):
            raise BenchError(f"{where}: unknown key {key!r}. {suggest(key, (*_TEXTS, *_COUNTS))}")
        given[key] = values.count(text) if key in _COUNTS else text.isprintable() and text
        if not given[key]:
            wanted = "a whole number above 0" if key in _COUNTS else "printable text"
            raise BenchError(f"{where}: {key} cannot be {text!r}. Give {wanted}.")
    return given


def store(found: Sequence[ParsedLog], given: Mapping[str, Any], out: Path) -> list[ImportResult]:
    with explain_os_errors(f"Cannot write to {out}", "Choose another --out."):
        known = {file.parent.name: file.parent for file in out.glob(f"imported-*/*/{RUN_FILE}")}
        return [
            _store(run, record, given, known, out)
            for source in dict.fromkeys(each.source for each in found)
            for run, record in _records([each for each in found if each.source == source])
        ]


def write_log_events(folder: Path, run: LoggedRun) -> None:
    """Write a log's figures as events. An impossible value, from a damaged log, becomes None."""
    totals = {name: getattr(run, name) for name in Totals.model_fields}
    for name, value in totals.items():
        if isinstance(value, float):
            possible = is_plausible(value) and (value > 1e-9 or "loss" in name)
            totals[name] = value if possible else None
    events = EventFile(folder / "events/log.jsonl")
    events.write("totals", **totals)
    plain = {name: value for name, value in vars(run).items() if isinstance(value, Series)}
    for kind, table in (("series", plain), ("scores", run.scores)):
        for name, series in table.items():
            if series:
                events.write(kind, name=name, x=series.x.tolist(), y=series.y.tolist())
    if run.quality:
        events.write("quality", scores=run.quality)
    events.close()


def _records(found: Sequence[ParsedLog]) -> Iterator[tuple[LoggedRun, RunRecord]]:
    """Give each launch a record. Interrupted launches count as earlier attempts of the next one."""
    arms: list[tuple[ParsedLog, list[LoggedRun]]] = []
    for each in found:
        for before, run in zip([None, *each.runs], each.runs, strict=False):
            jobs = {run.job, before.job} - {None} if before else set()
            if not before or before.status != "interrupted" or len(jobs) > 1:
                arms.append((each, []))
            arms[-1][1].append(run)
    first, labels = arms[0][1][-1].digest(), set[str]()
    for each, attempts in arms:
        last = attempts[-1]
        job = units.printable(next((r.job for r in attempts[::-1] if r.job), UNNAMED_JOB))
        stack = units.printable(last.stack).replace("\n", " ")
        names = (stack if n == 1 else f"{stack} ({n})" for n in range(1, len(arms) + 1))
        labels.add(label := next(name for name in names if name not in labels))
        experiment = f"imported-{write.slug(job).removeprefix('imported-')}-{first[:8]}"
        for attempt, run in enumerate(attempts, 1):
            record = RunRecord(
                id=f"{experiment}/{run.digest()}",
                created=write.now(),
                source="imported",
                label=label,
                stack=stack,
                job=job,
                experiment=experiment,
                attempt=attempt,
                origin=Origin(format=each.format, file=_name(each.source)),
            )
            yield run, record


def _name(source: Path) -> str:
    """Keep enough of the path to tell logs apart, without revealing where the user keeps them."""
    path = source.absolute()
    return units.printable(f"{path.parent.name}/{path.name}".lstrip("/"))


def _store(
    run: LoggedRun,
    record: RunRecord,
    given: Mapping[str, Any],
    known: dict[str, Path],
    out: Path,
) -> ImportResult:
    folder = known.get(run.digest())
    if folder:
        old = read_record(folder / RUN_FILE, RunRecord)
        if (new := _with_given(old, given)) != old:
            write.write_record(folder / RUN_FILE, new)
        return ImportResult(folder, "unchanged" if new == old else "updated")
    folder = known[run.digest()] = out / record.id
    shutil.rmtree(folder, ignore_errors=True)  # an import that was cut off has no run.json
    write_log_events(folder, run)
    events = EventFile(folder / "events/launcher.jsonl")
    events.write("end", status=run.status, t=0)
    events.close()
    write.write_record(folder / RUN_FILE, _with_given(record, given))
    return ImportResult(folder, "imported")


def _with_given(record: RunRecord, given: Mapping[str, Any]) -> RunRecord:
    assert record.origin
    changes = {key: given[key] for key in ("label", "stack", "job") if key in given}
    if "stack" in given and "label" not in {**record.origin.given, **given}:
        changes["label"] = given["stack"]
    origin = record.origin.model_copy(update={"given": {**record.origin.given, **given}})
    return record.model_copy(update={**changes, "origin": origin})
