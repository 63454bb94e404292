"""A user's own command line."""

import os
import shlex
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench import redaction
from bench.errors import BenchError, suggest
from bench.git import git, new_python_files
from bench.jobs.arms import Arm, refuse_if_empty
from bench.store.schema import Revision
from bench.textfile import expanded

_NO_SHELL = "There is no shell: for pipes or variables, start the command with bash -c '...'."


@dataclass(frozen=True)
class Program:
    words: list[str]
    folder: Path
    env: Mapping[str, str]

    @classmethod
    def of(cls, arm: Arm, keys: Collection[str]) -> "Program":
        where, settings = f"The arm {arm.label}", {key: str(v) for key, v in arm.settings.items()}
        refuse_if_empty(arm.stack, settings, "cwd")
        for key in [*settings, *(["python"] if arm.python else [])]:
            if key not in keys:
                raise BenchError(
                    f"{where}: a {arm.stack} takes no key {key!r}. {suggest(key, keys)}"
                )
        try:
            words = shlex.split(settings.get("run", ""))
        except ValueError as error:
            raise BenchError(
                f"{where}: its command line cannot be split into words: {error}."
            ) from None
        if not words:
            raise BenchError(
                f"""{where}: say what to run, as in '{arm.stack}:run="python train.py"'."""
            )
        redaction.remember(shlex.join(words), arm.env)
        folder = expanded(settings.get("cwd", ".")).absolute()
        if not folder.is_dir():
            raise BenchError(f"{where}: cwd={folder} is not a folder. Check the path.")
        program = folder / words[0] if os.sep in words[0] else words[0]
        if not shutil.which(program, path=arm.env.get("PATH")):
            fix = f"Write python {words[0]}." if words[0].endswith(".py") else _NO_SHELL
            fix = f"To set a variable, write env {words[0]}." if "=" in words[0] else fix
            raise BenchError(f"{where}: {words[0]} is not a program. {fix}")
        return cls(words, folder, arm.env)

    @property
    def settings(self) -> dict[str, object]:
        return {"run": redaction.hide(shlex.join(self.words)), "cwd": str(self.folder)}

    def revision(self) -> Revision | None:
        """Returns None outside a git checkout, and where git cannot read it."""
        try:
            root = Path(git(self.folder, "rev-parse", "--show-toplevel"))
            commit = git(root, "rev-parse", "--verify", "HEAD")
            changes = git(root, "status", "--porcelain", "--untracked-files=no")
            is_changed = bool(changes or new_python_files(root))
        except BenchError:
            return None
        return Revision(commit=commit, has_uncommitted_changes=is_changed)

    def __str__(self) -> str:
        return f"{self.settings['run']} (in {self.folder})"
