"""The four functions of `import bench`. docs/python.md is their manual."""

import json
import os
import secrets
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench import outcome
from bench.errors import BenchError, suggest

if TYPE_CHECKING:
    import pandas as pd

Where = str | PathLike[str]


def run(
    stacks: str | Sequence[str],
    job: Where | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | Sequence[int] | None = None,
    repeat: int | None = None,
    seeds: Sequence[int] | None = None,
    mode: str | None = None,
    budget: str | None = None,
    name: str | None = None,
    out: Where = "results",
    offline: bool = False,
) -> Path:
    """`bench run`. Gives the experiment's folder, also when a run failed: `load` tells which."""
    words = [f"--stack={stack}" for stack in ([stacks] if isinstance(stacks, str) else stacks)]
    words += [f"--set={key}={_written(value)}" for key, value in (settings or {}).items()]
    options = {"job": job, "workers": workers, "repeat": repeat, "seeds": seeds, "mode": mode}
    for flag, value in (options | {"budget": budget, "name": name, "out": out}).items():
        if value is not None:
            many = isinstance(value, Iterable) and not isinstance(value, str)
            words.append(f"--{flag}={','.join(map(str, value)) if many else value}")  # type: ignore[arg-type]
    code, told = _command(["run", *words, *["--offline"] * offline])
    # An experiment that lost a host or filled the disk has its runs, and can be resumed.
    if "folder" in told and (told.get("concluded") or told.get("exit_code") == 1):
        return Path(told["folder"])
    kept = f" What it had done is in {told['folder']}." if "folder" in told else ""
    raise BenchError(told.get("error", f"bench run ended unexpectedly, with code {code}.{kept}"))


def load(*paths: Where, table: str = "runs") -> "pd.DataFrame":
    """One row per run, per step or per score, as `table` is `runs`, `steps` or `scores`."""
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
) -> dict[str, Any]:
    """What `bench compare --json` prints."""
    from bench.analysis.judging import judge
    from bench.report import plain, verdict_files

    limits = [f"{name}={value}" for name, value in (thresholds or {}).items()]
    allowed = [allow] if isinstance(allow, str) else allow
    found = judge(_path(path), None if new is None else _path(new), baseline, limits, allowed)
    answer: dict[str, Any] = json.loads(plain.to_json(verdict_files.as_data(found)))
    return answer


def report(
    *paths: Where, out: Where = "reports", baseline: str | None = None, price: float | None = None
) -> Path:
    """`bench report`. Gives the path of index.html."""
    from bench.report.document import report_on

    report_on(_paths(paths), baseline, _path(out), price, _warn)
    return Path(out, "index.html")


def _paths(paths: Sequence[Where]) -> list[Path]:
    return [_path(path) for path in paths or ["results"]]


def _path(path: Where) -> Path:
    if not str(path).strip():  # Path would take it for the current folder
        raise BenchError("A path is empty. Give a folder, such as results.")
    return Path(path)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _written(value: Any, inside: bool = False) -> str:
    """As --set takes it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={_written(each, True)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_written(each, True) for each in value)}]"
    if value is None:
        return "none"
    return json.dumps(value) if inside or isinstance(value, bool) else str(value)


def _command(words: Sequence[str]) -> tuple[int, dict[str, Any]]:
    """Runs bench in a process of its own, whose signals, threads and memory are not the caller's.

    Gives its exit code, and the fields that it told through `bench.outcome`.
    """
    mark, told = secrets.token_hex(8), dict[str, Any]()
    command = [sys.executable, "-P", "-m", "bench", *words]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {outcome.VARIABLE: mark}, **pipes) as child:
        try:
            for line in child.stdout or ():
                text, _, fields = line.partition(mark)
                print(text, end="", file=sys.stderr)
                told |= json.loads(fields or "{}")
        except KeyboardInterrupt:
            child.send_signal(signal.SIGTERM)  # a notebook interrupts only its own process
            print(child.communicate()[0], end="", file=sys.stderr)
            raise
    return child.returncode, told
