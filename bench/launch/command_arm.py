"""The keys of a `command` arm."""

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import BenchError, suggest
from bench.importers.storing import check_given
from bench.jobs.arms import Arm

STACK = "command"
DESCRIPTION = "Your own training command, sampled from outside and read by its log"
KEYS = ("run", "log", "cwd", "workers", "global_batch", "micro_batch", "precision", "padding")


@dataclass(frozen=True)
class CommandArm:
    label: str
    words: list[str]
    folder: str
    log: str | None
    """A file or folder to read in place of the command's output."""
    env: Mapping[str, str]
    given: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """As an arm's keys, for `bench resume`."""
        log = {"log": self.log} if self.log else {}
        return {"run": shlex.join(self.words), "cwd": self.folder, **log, **self.given}


def plan_command(arm: Arm) -> CommandArm:
    where, settings = f"--stack {arm.label}", {key: str(v) for key, v in arm.settings.items()}
    for key in [*settings, *(["python"] if arm.python else [])]:
        if key not in KEYS:
            raise BenchError(f"{where}: a command takes no key {key!r}. {suggest(key, KEYS)}")
    try:
        words = shlex.split(settings.pop("run", ""))
    except ValueError as error:
        raise BenchError(f"{where}: run cannot be split into words: {error}.") from None
    if not words:
        raise BenchError(f"""{where}: say what to run, as in 'command:run="python train.py"'.""")
    folder = Path(settings.pop("cwd", ".")).expanduser().absolute()
    if not folder.is_dir():
        raise BenchError(f"{where}: cwd={folder} is not a folder. Check the path.")
    program = folder / words[0] if os.sep in words[0] else words[0]
    if not shutil.which(program, path=arm.env.get("PATH")):
        raise BenchError(
            f"{where}: {words[0]} is not a program. There is no shell: for pipes or variables, "
            "write run=\"bash -c '...'\"."
        )
    log = settings.pop("log", None)
    return CommandArm(arm.label, words, str(folder), log, arm.env, check_given(settings, where))
