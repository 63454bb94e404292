"""A user's own command line, and all the processes that it starts."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench import redaction
from bench.errors import BenchError, suggest
from bench.jobs.arms import Arm, refuse_if_empty
from bench.launch import process
from bench.launch.logs import open_log
from bench.textfile import expanded
from bench.worker.reaper import marked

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

    def __str__(self) -> str:
        return f"{self.settings['run']} (in {self.folder})"


class ProcessTree:
    """Launchers put ranks in sessions of their own, and some ranks outlive their parent. So a
    process belongs to the tree if it descends from the command, or has the tree's mark in its
    environment."""

    def __init__(self, program: Program, log: Path, variables: Mapping[str, str] | None = None):
        token, self._groups = secrets.token_hex(8), set[int]()
        self._mark = f"BENCH_LAUNCH={token}"
        process.tell_reaper(f"+{self._mark}")
        env = {"PYTHONUNBUFFERED": "1", **program.env, **(variables or {}), "BENCH_LAUNCH": token}
        with open_log(log) as file:
            self._child = process.start(program.words, file, env=env, cwd=program.folder)

    def wait(self, seconds: float) -> int | None:
        """Returns the command's exit code, or None if it is still running after that time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._child.wait(seconds)
        return None

    def members(self) -> list[int]:
        """Also has their process groups end with bench, in case one has dropped the mark."""
        pids, groups = marked(self._mark), set()
        if self._child.returncode is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(self._child.pid).children(recursive=True)
                pids = [self._child.pid, *(each.pid for each in family), *pids]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(pid))
        groups -= {self._child.pid, os.getpgrp()}
        for group in groups - self._groups:
            process.end_with_bench(group)
        for group in self._groups - groups:  # its number could go to a stranger's process
            if not _signal_group(group, 0):
                process.tell_reaper(f"-{group}")
            else:
                groups.add(group)
        self._groups = groups
        return list(dict.fromkeys(pids))

    def send_signal(self, number: int) -> None:
        """Reaches the process groups that `members` has seen."""
        for group in (self._child.pid, *self._groups):
            _signal_group(group, number)

    def kill(self) -> None:
        self.members()
        self.send_signal(signal.SIGKILL)
        process.kill(self._child)
        for target in (*self._groups, self._mark):
            process.tell_reaper(f"-{target}")


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
