"""Runs the commands of the set-up: short ones silently, long ones with progress and a log."""

import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from bench.cache import cache_dir
from bench.errors import BenchError
from bench.launch import process
from bench.launch.scratch import ScratchFolder

PLAIN_LINE_SECONDS = 20.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def scratch_folder() -> ScratchFolder:
    return ScratchFolder("bench-horovod-")


def pip(python: str, *arguments: str | Path) -> list[str]:
    quiet = ["--disable-pip-version-check", "--no-input"]
    return [python, "-m", "pip", *quiet, *map(str, arguments)]


def run_quietly(command: Sequence[str]) -> tuple[bool, str]:
    """Run a short command. Return whether it succeeded, and its output."""
    with tempfile.TemporaryFile() as output:
        try:
            child = process.start(command, output)
        except OSError as error:
            return False, error.strerror or str(error)
        try:
            succeeded = child.wait() == 0
        finally:
            process.kill(child)
        output.seek(0)
        return succeeded, output.read().decode(errors="replace").strip()


def run_step(
    title: str,
    command: Sequence[str],
    *,
    log_name: str,
    fix: str,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run a long command. If it fails, the error gives the cause, the log's path and `fix`."""
    log = _new_log(log_name)
    log.write_text(f"$ {shlex.join(command)}\n")
    with log.open("ab") as output, _progress(title) as show:
        # `python -m` imports from the working folder first, and the user's may hold anything.
        child = process.start(command, output, env=env, cwd=log.parent)
        try:
            while child.poll() is None:
                show(_percent_done(log))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.5)
        finally:
            process.kill(child)
    if child.returncode != 0:
        raise BenchError(f"{title} failed:\n{_failure_cause(log)}\nThe whole log is {log}. {fix}")


def _new_log(name: str) -> Path:
    folder = cache_dir() / "horovod" / "logs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError:
        # A cache that was filled on another machine may be read-only, yet hold all that is needed.
        folder = Path(tempfile.mkdtemp(prefix="bench-horovod-logs-"))
    return folder / name


def _failure_cause(log: Path) -> str:
    """Return the compiler's first errors, which pip's traceback would bury, or the log's end."""
    lines = log.read_text(errors="replace").splitlines()
    pattern = re.compile(r":\d+: (fatal )?error|CMake Error|undefined reference|Killed signal")
    first = next((number for number, line in enumerate(lines) if pattern.search(line)), None)
    if first is None:
        return process.last_lines(log)
    # The lines are shortened, since compiler commands run to thousands of characters.
    return "\n".join(line[:300] for line in lines[first : first + 6])


def _percent_done(log: Path) -> int | None:
    marks = re.findall(rb"\[ *(\d+)%\] ", log.read_bytes())
    return int(marks[-1]) if marks else None


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Callable[[int | None], None]]:
    if sys.stderr.isatty():
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done: bar.update(task, total=100 if done else None, completed=done)
        say(title)
        return

    started = last_line = time.monotonic()

    def show(percent: int | None) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= PLAIN_LINE_SECONDS:
            last_line = time.monotonic()
            done = "" if percent is None else f"{percent}%, "
            say(f"{title}: {done}{last_line - started:.0f} s")

    say(title)
    yield show
