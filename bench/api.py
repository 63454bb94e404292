"""The functions of `import bench`. docs/python.md is their manual."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bench.errors import BenchError, suggest

if TYPE_CHECKING:
    import pandas as pd

    from bench.planning.request import RunOptions

Where = str | PathLike[str]
Keys = Mapping[str, Any]
Arms = str | Keys | Sequence[str | Keys]
"""An arm is written as after --stack, or as a dictionary of `stack` and the arm's keys."""


def run(
    stacks: Arms = (),
    job: Where | Keys | None = None,
    *,
    scripts: str | Sequence[str] = (),
    against: str | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | Sequence[int] | None = None,
    repeat: int | Literal["auto"] | None = None,
    seeds: Sequence[int] | None = None,
    mode: str | None = None,
    budget: str | None = None,
    name: str | None = None,
    out: Where = "results",
    offline: bool = False,
    writable: Where | Sequence[Where] = (),
    profile: bool | None = None,
) -> Path:
    """Does `bench run`, and returns the experiment's folder. `load` shows any failed run."""
    from bench.experiment.subprocess_run import run_in_subprocess

    given: dict[str, Any] = {"job": job, "workers": workers, "repeat": repeat, "seeds": seeds}
    given |= {"mode": mode, "budget": budget, "name": name, "out": out, "profile": profile}
    given["against"] = against
    return run_in_subprocess(_options(stacks, scripts, settings, offline, writable, given))


def check(
    stacks: Arms = (),
    job: Where | Keys | None = None,
    *,
    scripts: str | Sequence[str] = (),
    against: str | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    budget: str | None = None,
    offline: bool = False,
    writable: Where | Sequence[Where] = (),
    resume: bool = False,
    resume_with: str | None = None,
    save: Where | None = None,
    full: bool = False,
    baseline: Where | None = None,
) -> dict[str, Any]:
    """Returns what `bench check --json` prints."""
    from bench.experiment.subprocess_run import check_in_subprocess
    from bench.planning.request import CheckOptions

    given = {"job": job, "workers": workers, "budget": budget, "against": against}
    shared = _options(stacks, scripts, settings, offline, writable, given).model_dump()
    files = {k: _path(v) for k, v in {"save": save, "baseline": baseline}.items() if v is not None}
    shared |= files | {"resume": bool(resume), "resume_with": resume_with, "full": bool(full)}
    return check_in_subprocess(CheckOptions(**shared))


def assert_same_work(a: str, b: str | None = None, **options: Any) -> None:
    """Raises AssertionError, with the causes, unless two scripts are shown to do the same work.

    `a` and `b` are commands, and `options` those of `check`. With `against=`, `baseline=` or
    `resume=`, leave `b` out.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if b is None and not any(map(options.get, ("against", "baseline", "resume", "resume_with"))):
        raise BenchError("Give a second command, or against=, baseline= or resume=.")
    (found,) = check(scripts=[a] if b is None else [a, b], **options)["comparisons"]
    if found["verdict"] == "pass":
        return
    lines = [f"{each['kind']}: {each['text']}" for each in found["causes"]]
    if found["parity"] == "unknown":
        lines += found["differences"]
    answer = "do different work" if found["parity"] == "different" else "may do different work"
    heading = f"{found['baseline']} and {found['candidate']} {answer}."
    raise AssertionError("\n".join([heading, *found["reasons"], *lines]))


def load(*paths: Where, table: str = "runs") -> "pd.DataFrame":
    """Returns one row per run, per step or per score, as `table` is `runs`, `steps` or `scores`."""
    from bench.report import frames

    if table not in frames.TABLES:
        raise BenchError(f"There is no table {table!r}. {suggest(table, frames.TABLES)}")
    return frames.frame(_paths(paths), table, _warn)


def compare(
    path: Where,
    new: Where | None = None,
    *,
    baseline: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    allow: Sequence[str] = (),
    price: float | None = None,
) -> dict[str, Any]:
    """Returns what `bench compare --json` prints."""
    from bench.analysis.judging import judge
    from bench.report import decision, plain, verdict_files

    limits = [f"{name}={value}" for name, value in (thresholds or {}).items()]
    allowed = [allow] if isinstance(allow, str) else allow
    found = judge(_path(path), None if new is None else _path(new), baseline, limits, allowed)
    data = verdict_files.as_data(
        found.comparisons, decision.decide(found.group, price) if found.group else None
    )
    answer: dict[str, Any] = json.loads(plain.to_json(data))
    return answer


def report(
    *paths: Where, out: Where = "reports", baseline: str | None = None, price: float | None = None
) -> Path:
    """Does `bench report`, and returns the path of index.html."""
    from bench.report.document import report_on

    report_on(_paths(paths), baseline, _path(out), price, _warn)
    return Path(out, "index.html")


def _options(
    stacks: Arms,
    scripts: str | Sequence[str],
    settings: Mapping[str, Any] | None,
    offline: bool,
    writable: Where | Sequence[Where],
    others: Mapping[str, Any],
) -> "RunOptions":
    from pydantic import ValidationError

    from bench.jobs.arms import script_arm
    from bench.jobs.load import FULL_JOB, flatten
    from bench.planning.request import RunOptions

    if isinstance(job := others["job"], Mapping):  # as in a job file, its keys change a base
        keys = flatten(job)
        others = {"name": keys.pop("name", None)} | {
            k: v for k, v in others.items() if v is not None
        }
        others["job"] = keys.pop("base", FULL_JOB)
        keys.pop("description", None)
        settings = keys | flatten(settings or {})
    given: dict[str, Any] = {k: _typed(k, v) for k, v in others.items() if v is not None}
    given["stacks"] = list(map(_arm, [stacks] if isinstance(stacks, str | Mapping) else stacks))
    given["stacks"] += map(script_arm, [scripts] if isinstance(scripts, str) else scripts)
    given["overrides"] = [f"{key}={_written(value)}" for key, value in (settings or {}).items()]
    folders = [writable] if isinstance(writable, str | PathLike) else writable
    given["writable"] = list(map(_path, folders))
    if not any(map(str.strip, given["stacks"])):
        raise BenchError('stacks is empty. Name at least one, such as "ddp", or give scripts.')
    try:
        return RunOptions(**given, offline=bool(offline))
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"{problem['loc'][0]}={problem['input']!r}: {problem['msg']}.") from None


def _arm(arm: str | Keys) -> str:
    """Writes an arm as --stack takes it."""
    from bench.jobs.load import flatten

    if isinstance(arm, str):
        return arm
    keys = flatten(arm) if isinstance(arm, Mapping) else {}
    if not (stack := keys.pop("stack", None)):
        raise BenchError('An arm needs its stack. Write "ddp", or {"stack": "ddp", "workers": 2}.')
    values = {key: _written(value) for key, value in keys.items()}
    quoted = {
        k: '"{}"'.format(v.replace('"', '""')) for k, v in values.items() if set(v) & set(",\"' ")
    }
    return f"{stack}:{','.join(f'{k}={v}' for k, v in (values | quoted).items())}".rstrip(":")


def _paths(paths: Sequence[Where]) -> list[Path]:
    return [_path(path) for path in paths or ["results"]]


def _path(path: Where) -> Path:
    if not str(path).strip():  # Path would take it for the current folder
        raise BenchError("A path is empty. Give a folder, such as results.")
    return Path(path)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _typed(name: str, value: Any) -> str:
    """Writes an argument as the command line takes it."""
    many = isinstance(value, Iterable) and not isinstance(value, str)
    if not (text := ",".join(map(str, value)) if many else str(value)).strip():
        raise BenchError(f"The value of {name} is empty. Give a value, or leave it out.")
    return text


def _written(value: Any, inside: bool = False) -> str:
    """Writes a job key's value as --set takes it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={_written(each, True)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_written(each, True) for each in value)}]"
    if value is None:
        return "none"
    return json.dumps(value) if inside or isinstance(value, bool) else str(value)
