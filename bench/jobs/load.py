"""From a job's name or file, and overrides, to a checked Job."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from bench.errors import BenchError, suggest
from bench.jobs.model import Execution, Job, Keys, Measurement, Recipe
from bench.tasks.protocol import load_task
from bench.textfile import read_text

FULL_JOB = "squad2-roberta-large"
SMOKE_JOB = "smoke"
_PATH_KEYS = ("model", "data.train", "data.eval")

K = TypeVar("K", bound=Keys)


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    """Where the value was given, for error messages."""


@dataclass(frozen=True)
class JobDraft:
    """A job's values before they are checked, so that overrides can be laid over them."""

    name: str
    description: str
    settings: Mapping[str, Setting]

    def updated(self, values: Mapping[str, Any], origin: str) -> "JobDraft":
        changes = _settings(values, origin, Path.cwd())
        return JobDraft(self.name, self.description, {**self.settings, **changes})

    def key_names(self) -> list[str]:
        return [name for group in self._groups() for name in group.names()]

    def checked(self) -> Job:
        known = self.key_names()
        for key, setting in self.settings.items():
            if key not in known:
                raise BenchError(f"{setting.origin}: unknown key {key!r}. {suggest(key, known)}")
        return Job(
            self.name,
            self._group(Recipe),
            self._group(self._groups()[1]),
            self._group(Execution),
            self._group(Measurement),
        )

    def _groups(self) -> list[type[Keys]]:
        task = load_task(str(self.settings["task"].value))
        return [Recipe, task.Settings, Execution, Measurement]

    def _group(self, group: type[K]) -> K:
        try:
            return group.model_validate({key: s.value for key, s in self.settings.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if key not in self.settings:
                raise BenchError(f"Job {self.name} needs a value for {key}. Set it.") from None
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "It")
            given = self.settings[key]
            raise BenchError(
                f"{given.origin}: {key} cannot be {given.value!r}. {reason}."
            ) from None


def builtin_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("builtin/*.toml"))}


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
    path = builtin.get(name) or (folder / Path(name).expanduser()).absolute()
    if not path.exists():
        raise BenchError(
            f"{name!r} is neither a job file nor a built-in job. {suggest(name, builtin)}"
        )
    if path.resolve() in children:
        raise BenchError(f"{path} is its own base. Make `base` end at a built-in job.")
    try:
        values = _flatten(tomllib.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    if not values:
        raise BenchError(f'{path} sets nothing. Give it at least `base = "{SMOKE_JOB}"`.')
    inherited: Mapping[str, Setting] = {}
    if name not in builtin:
        base = str(values.pop("base", FULL_JOB))
        inherited = _read(base, path.parent, (*children, path.resolve())).settings
    title, description = str(values.pop("name", path.stem)), str(values.pop("description", ""))
    return JobDraft(title, description, {**inherited, **_settings(values, str(path), path.parent)})


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _settings(values: Mapping[str, Any], origin: str, folder: Path) -> dict[str, Setting]:
    return {
        key: Setting(_anchored(value, folder) if key in _PATH_KEYS else value, origin)
        for key, value in values.items()
    }


def _anchored(value: Any, folder: Path) -> Any:
    """A path is relative to where it was written. Anything else is a hub or data set name."""
    if not isinstance(value, str) or not value:
        return value
    path = os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118 (never raise)
    is_path = os.path.exists(path) or value.startswith((".", "~"))  # noqa: PTH110
    return os.path.normpath(path) if is_path else value
