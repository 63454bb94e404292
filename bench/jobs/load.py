"""Reads a job by name or from a file, applies overrides, and validates it."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from bench.errors import BenchError, suggest
from bench.job_keys import Execution, Job, Keys, Measurement, Monitoring, Recipe
from bench.tasks.load import load_task
from bench.tasks.own import task_file
from bench.textfile import expanded, read_text

FULL_JOB = "squad2-roberta-large"
SMOKE_JOB = "smoke"
_BUILTIN = Path(__file__).parent / "builtin"
_BACKSLASH = r"A backslash needs single quotes, as in 'C:\data\train.jsonl'."
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){100}""")
"""tomllib takes quadratic time over such a key."""
_PATH_KEYS = ("model", "data.train", "data.eval")

K = TypeVar("K", bound=Keys)


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    """Where the value was given, for error messages."""

    @property
    def is_builtin(self) -> bool:
        return Path(self.origin).parent == _BUILTIN


@dataclass(frozen=True)
class JobDraft:
    """Holds a job's values before validation, so that overrides can still be applied."""

    name: str
    description: str
    settings: Mapping[str, Setting]
    file: Path | None = None
    """The job's file, or None for a built-in job."""

    def updated(self, values: Mapping[str, Any], origin: str) -> "JobDraft":
        changes = _settings(values, origin, Path.cwd())
        return replace(self, settings={**self.settings, **changes})

    def key_names(self) -> list[str]:
        return [name for group in self._groups() for name in group.names()]

    def checked(self) -> Job:
        known = self.key_names()
        for key, setting in self.settings.items():
            # A built-in base may have another task, with keys of its own.
            if key not in known and not setting.is_builtin:
                raise BenchError(f"{setting.origin}: unknown key {key!r}. {suggest(key, known)}")
        job = Job(
            self.name,
            self._group(Recipe),
            self._group(self._groups()[1]),
            self._group(Execution),
            self._group(Monitoring),
            self._group(Measurement),
        )
        _check_monitoring(job)
        return job

    def _groups(self) -> list[type[Keys]]:
        task = load_task(str(self.settings["task"].value))
        return [Recipe, task.Settings, Execution, Monitoring, Measurement]

    def _group(self, group: type[K]) -> K:
        try:
            return group.model_validate({key: s.value for key, s in self.settings.items()})
        except ValidationError as error:
            problem, *others = error.errors()
            key = str(problem["loc"][0])
            if key not in self.settings:
                raise BenchError(f"Job {self.name} needs a value for {key}. Set it.") from None
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "It")
            if words := [e for e in others if e["loc"][0] == key and e["type"] == "literal_error"]:
                reason += f", or {words[0]['ctx']['expected']}"
            if len(problem["loc"]) > 2:
                reason = f"At {problem['loc'][-1]}: {reason}"
            given = self.settings[key]
            raise BenchError(
                f"{given.origin}: {key} cannot be {given.value!r:.200}. {reason}."
            ) from None


def _check_monitoring(job: Job) -> None:
    monitoring, scores = job.monitoring, load_task(job.recipe.task).scores
    if monitoring.target_metric not in ("auto", *scores):
        name = monitoring.target_metric
        raise BenchError(f"target_metric: the task has no score {name!r}. {suggest(name, scores)}")
    if monitoring.stop_at_target and monitoring.target_score == "none":
        raise BenchError("stop_at_target needs a target. Set target_score.")
    for key in ("stop_at_target", "patience"):
        if getattr(monitoring, key) and not monitoring.eval_every:
            raise BenchError(f"{key} needs scores during training. Set eval_every.")
    for key in ("eval_every", "target_score", "keep_best"):
        is_set = getattr(monitoring, key) != Monitoring.defaults()[key]
        if is_set and job.recipe.max_eval_examples == 0:
            raise BenchError(f"{key} needs an evaluation, and max_eval_examples is 0. Change one.")


def builtin_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILTIN.glob("*.toml"))}


def read_job(name_or_file: str) -> JobDraft:
    return _read(name_or_file, Path.cwd(), ())


def parse_assignments(
    assignments: Iterable[str], flag: str = "--set", form: str = "KEY=VALUE, such as max_steps=100"
) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise BenchError(f"{flag} {assignment}: write {form}.")
        values[key.strip()] = value.strip()
    return values


def _read(name: str, folder: Path, children: tuple[Path, ...]) -> JobDraft:
    builtin = builtin_jobs()
    path = builtin.get(name) or (folder / expanded(name)).absolute()
    if not path.exists() or path.is_dir():
        raise BenchError(
            f"{name!r} is neither a job file nor a built-in job. {suggest(name, builtin)}"
        )
    if path.resolve() in children:
        raise BenchError(f"{path} is its own base. Make `base` end at a built-in job.")
    text = read_text(path, limit_mib=1)
    try:
        if _DEEP_KEY.search(text):
            raise ValueError("a key has more than 100 parts")
        values = flatten(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is not valid TOML: {error}. {_fix_for(error, text)}") from None
    for key in (key for key in _PATH_KEYS if re.search("[\b-\r]", str(values.get(key)))):
        raise BenchError(f"{path}: {key} has an escape such as \\t. {_BACKSLASH}")
    if not values:
        raise BenchError(f'{path} sets nothing. Give it at least `base = "{SMOKE_JOB}"`.')
    inherited: Mapping[str, Setting] = {}
    if name not in builtin:
        base = str(values.pop("base", FULL_JOB))
        inherited = _read(base, path.parent, (*children, path.resolve())).settings
    title, description = str(values.pop("name", path.stem)), str(values.pop("description", ""))
    settings = {**inherited, **_settings(values, str(path), path.parent)}
    return JobDraft(title, description, settings, None if name in builtin else path)


def _fix_for(error: Exception, text: str) -> str:
    if re.search("(?i)hex value|escape", str(error)):
        return _BACKSLASH
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if typeset := re.search("[\xa0\u2018-\u201e]", line):
        return f"That line has a {unicodedata.name(typeset[0]).lower()}. Type a plain one."
    return "Correct that line."


def flatten(table: Mapping[str, Any], joint: str = ".", prefix: str = "") -> dict[str, Any]:
    """Name each nested value by its path, as in data.train."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key
        flat |= flatten(value, joint, name + joint) if isinstance(value, dict) else {name: value}
    return flat


def _settings(values: Mapping[str, Any], origin: str, folder: Path) -> dict[str, Setting]:
    values = dict(values)
    values |= {key: _resolve_path(values[key], folder) for key in _PATH_KEYS if key in values}
    if file := task_file(task := str(values.get("task"))):
        values["task"] = f"{_resolve_path(str(file), folder)}:{task.rpartition(':')[2]}"
    return {key: Setting(value, origin) for key, value in values.items()}


def _resolve_path(value: Any, folder: Path) -> Any:
    """Resolve a path against `folder`, where it was written. A hub or data set name is kept."""
    if not isinstance(value, str) or not value:
        return value
    path = os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118 (never raise)
    is_path = os.path.exists(path) or value.startswith((".", "~"))  # noqa: PTH110
    return os.path.normpath(path) if is_path else value
