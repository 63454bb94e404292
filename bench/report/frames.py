"""Exports runs, steps and scores as tables for pandas, Parquet and TensorBoard."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from bench.analysis import against_baseline, measured
from bench.analysis.results import Skip, analyse
from bench.analysis.summary import Result
from bench.errors import BenchError
from bench.report.plain import flat
from bench.store.read import Run, read_runs
from bench.store.schema import RunRecord
from bench.store.write import slug

TABLES = ("runs", "steps", "scores")
_STEP_COLUMNS = ["step", "loss", "learning_rate", "gradient_norm", "samples", "tokens", "skipped"]
_STEP_COLUMNS += ["data_seconds", "communication_seconds", "gpu_reserved_bytes"]
_SCALARS = {
    "loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "gradient_norm": "train/gradient_norm",
    "seconds": "speed/step_seconds",
    "samples_per_second": "speed/samples_per_second",
    "communication_seconds": "speed/communication_seconds",
    "gpu_reserved_bytes": "memory/gpu_reserved_bytes",
}


def frame(paths: Iterable[Path], table: str, skip: Skip) -> pd.DataFrame:
    return _frames(paths, [table], skip)[table]


def write_parquet(paths: list[Path], out: Path, skip: Skip) -> None:
    found = _frames(paths, TABLES, skip)
    out.mkdir(parents=True, exist_ok=True)
    for table, rows in found.items():
        known = {"runs": _run_types(), "steps": {"step": "Int64"}}.get(table, {})
        # A key such as max_grad_norm is a number in one run and a word in another, and so is text.
        kinds = {name: set(rows[name].dropna().map(type)) for name in rows if name not in known}
        known |= {name: "boolean" for name, kind in kinds.items() if kind == {bool}}
        # A column that is empty in these runs must have the type that it has in others.
        rows = rows.astype(
            {
                n: known.get(n, "string")
                for n in rows
                if n in known or is_string_dtype(rows[n].dtype)
            }
        )
        rows.to_parquet(out / f"{table}.parquet", index=False)


def _run_types() -> dict[str, str]:
    """Gives the Parquet type of each numeric or boolean figure, by its annotation."""
    types = {bool: "boolean", int: "Int64", float: "float64"}
    parts = (RunRecord, *filter(is_dataclass, get_type_hints(Result).values()))
    hints = {name: hint for part in parts for name, hint in get_type_hints(part).items()}
    return {
        n: types[kind] for n, hint in hints.items() for kind in types if hint in (kind, kind | None)
    }


def write_tensorboard(paths: list[Path], out: Path, skip: Skip) -> None:
    """Writes a folder for each run. Wall time is the run's creation plus its training time."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise BenchError("This export needs TensorBoard. Run `pip install tensorboard`.") from None
    for run, result in _each(paths, skip):
        folder = out.joinpath(*(_folder_name(part) for part in run.record.id.split("/")))
        folder.mkdir(parents=True, exist_ok=True)
        began = pd.Timestamp(run.record.created).timestamp()
        # The name is fixed, so that exporting again replaces the run.
        with (folder / "events.out.tfevents.0.bench").open("wb") as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=began, file_version="brain.Event:2").SerializeToString())
            for step, seconds, values in _scalars(run, result):
                event = Event(wall_time=began + np.nan_to_num(seconds), step=int(step))
                for tag, value in values.items():
                    if np.isfinite(value):
                        event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())


def _frames(paths: Iterable[Path], tables: Sequence[str], skip: Skip) -> dict[str, pd.DataFrame]:
    """Builds the tables, oldest run first, reading each run only once."""
    read: dict[str, Any] = {"runs": lambda _, result: result, "steps": _steps, "scores": _scores}
    runs = [
        ((run.record.created, run.record.id), {name: read[name](run, result) for name in tables})
        for run, result in _each(paths, skip)
    ]
    runs.sort(key=lambda each: each[0])
    return {name: _joined(name, [parts[name] for _, parts in runs]) for name in tables}


def _joined(table: str, parts: list[Any]) -> pd.DataFrame:
    if table == "runs":
        pairs = zip(parts, against_baseline.columns(parts), strict=True)
        rows = pd.DataFrame([flat(run) | _settings(run) | more for run, more in pairs])
        return rows.astype(dict.fromkeys(rows.filter(regex="^speed_ratio"), float))
    return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)


def _settings(result: Result) -> dict[str, Any]:
    record = result.record
    tables = {"settings": record.recipe | record.execution | record.course}
    tables |= {"options": record.options, "env": record.env}
    return {
        f"{prefix}.{key}": json.dumps(value) if isinstance(value, list | dict) else value
        for prefix, table in tables.items()
        for key, value in table.items()
    }


def _folder_name(part: str) -> str:
    return part if part.replace("-", "").isalnum() else slug(part)


def _scalars(run: Run, result: Result) -> Iterator[tuple[float, float, dict[str, float]]]:
    for row in _steps(run, result).to_dict("records"):
        values = {tag: row[name] for name, tag in _SCALARS.items() if name in row}
        yield row["step"], row["train_seconds"], values
    for number, row in enumerate(_scores(run, result).to_dict("records")):
        step = row["step"] if np.isfinite(row["step"]) else number
        yield step, row["train_seconds"], {f"eval/{row['name']}": row["value"]}


def _each(paths: Iterable[Path], skip: Skip) -> Iterator[tuple[Run, Result]]:
    return ((run, analyse(run)) for run in read_runs(paths, skip))


def _steps(run: Run, _: Result) -> Any:
    if run.record.origin:
        series = {
            n: pd.Series(p.y[: len(p.x)], p.x[: len(p.y)], float)
            for n, p in run.events.series.items()
        }
        columns = {name: each[~each.index.duplicated(keep="last")] for name, each in series.items()}
        table = pd.DataFrame(columns).sort_index().rename_axis("step").reset_index()
        table = table.rename(columns={"seconds": "train_seconds"})
        return _named(run, table.reindex(columns=list(dict.fromkeys([*table, "train_seconds"]))))
    steps = measured.steps_of(run)
    table = pd.DataFrame({name: steps.table[name] for name in _STEP_COLUMNS})
    table["samples"] = table["samples"].where(table["samples"] > 0)  # else they are not known
    table["seconds"], table["train_seconds"] = steps.seconds, steps.seconds.cumsum()
    table["samples_per_second"], table["timed"] = table["samples"] / steps.seconds, steps.timed
    return _named(run, table.astype({"skipped": "boolean", "timed": "boolean"}))


def _scores(run: Run, result: Result) -> Any:
    rows = [
        (each["step"], each["train_seconds"], name, value)
        for each in result.scores.evaluations or ()
        for name, value in each["scores"].items()
    ]
    by_step = result.curves.scores_by == "step"
    for name, points in run.events.scores.items():
        for x, y in zip(points.x, points.y, strict=False):
            rows.append((x if by_step else None, None if by_step else x, name, y))
    logged = {row[2] for row in rows}
    final = {name: v for name, v in (result.scores.quality or {}).items() if name not in logged}
    end = result.training.steps, result.timing.train_seconds
    rows += [(*end, name, value) for name, value in final.items()]
    table = pd.DataFrame(rows, columns=["step", "train_seconds", "name", "value"])
    return _named(run, table.astype({"step": float, "train_seconds": float, "value": float}))


def _named(run: Run, table: Any) -> Any:
    table.insert(0, "label", run.record.label)
    table.insert(0, "id", run.record.id)
    return table
