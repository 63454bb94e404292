"""Starts, signals and kills processes, none of which can outlive bench."""

import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from bench.errors import BenchError
from bench.launch import logs
from bench.redaction import hide

_WORKER = Path(__file__).parent.parent / "worker"
EXIT_CODE_UNKNOWN = 256


class Descendant:
    """A process below bench that `start` did not start: an adopted fork, or a launcher's rank.

    Only its parent can learn its exit code. If that is not bench, the code is EXIT_CODE_UNKNOWN.
    """

    def __init__(self, pid: int) -> None:
        self.pid, self.handle = pid, psutil.Process(pid)

    def poll(self) -> int | None:
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, seconds: float | None = None) -> int:
        code = self.handle.wait(seconds)
        return EXIT_CODE_UNKNOWN if code is None else int(code)


Child = subprocess.Popen[bytes] | Descendant


def start(
    command: Sequence[str],
    output: IO[bytes] | int,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start `command` as a process group of its own, with `env` added to our environment.

    Call this from the main thread: the parent-death signal also fires when the starting
    *thread* ends. Every started process must be given to `kill`, also after it has exited.
    """
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    end_with_bench(process.pid)
    return process


@dataclass(frozen=True)
class Call:
    """A call of `module:function` in any interpreter, with or without bench in it."""

    python: str
    function: str
    arguments: Sequence[Any] = ()
    plugins: Iterable[str] = ()
    """`module:name` references, whose packages are supplied along with bench."""
    cores: Sequence[int] = ()

    def as_json(self) -> dict[str, Any]:
        modules = (plugin.split(":")[0] for plugin in self.plugins if "/" not in plugin)
        names = {"bench", *(module.split(".")[0] for module in modules)}
        specs = {name: importlib.util.find_spec(name) for name in sorted(names)}
        return {
            "parent": os.getpid(),
            "function": self.function,
            "arguments": self.arguments,
            "cores": self.cores,
            "packages": {name: spec.origin for name, spec in specs.items() if spec and spec.origin},
        }

    def command(self) -> list[str]:
        return [self.python, str(_WORKER / "boot.py"), json.dumps(self.as_json())]


def start_call(
    call: Call, output: IO[bytes] | int, variables: Mapping[str, str], descriptor: int
) -> Child:
    return start(call.command(), output, env=variables, pass_fds=[descriptor])


def start_launcher(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Starts srun or torchrun with bench's own output. The terminal's Ctrl-C does not reach it.
    When bench ends, only the launcher is killed, so that what it has started can clean up."""
    tied = Call(sys.executable, "os:execvp", [command[0], command])
    return subprocess.Popen(
        tied.command(),
        stdin=subprocess.DEVNULL,
        env={**os.environ, **variables},
        start_new_session=True,
    )


def end_with_bench(group: int) -> None:
    tell_reaper(f"+{group}")


def delete_with_bench(path: Path | str, wanted: bool = True) -> None:
    """Has a file or folder deleted when bench ends, however it ends, or takes that back.

    Call this before making it, and take it back after deleting it: bench can be killed in between.
    """
    tell_reaper(f"{'+' if wanted else '-'}{json.dumps(str(Path(path).absolute()))}")


def send_signal(process: Child, number: signal.Signals) -> None:
    """Signals the group that the process leads, or else the process alone."""
    try:
        os.killpg(process.pid, number)
    except ProcessLookupError:
        if isinstance(process, Descendant):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.handle.send_signal(number)


def wait_until_stopped(process: Child) -> None:
    """Returns when every thread has obeyed SIGSTOP, or the process has ended."""
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    except ChildProcessError:  # the kernel tells only a parent, so anyone else has to look
        halted = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE}
        with contextlib.suppress(psutil.NoSuchProcess):
            handle = psutil.Process(process.pid)
            while {psutil.Process(each.id).status() for each in handle.threads()} - halted:
                time.sleep(0.0002)


def kill(process: Child) -> None:
    """End the process and all that it started, and wait for it."""
    send_signal(process, signal.SIGKILL)
    process.wait()
    tell_reaper(f"-{process.pid}")


def ended_from_outside(code: int | None) -> bool:
    """Whether an exit code tells of a signal that a scheduler, a user or the kernel sends."""
    return -(code or 0) in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def last_lines(log: Path, count: int = 15) -> str:
    unwritten = logs.catch_up(log)
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 16_000))
        text = (file.read(16_000) + unwritten)[-16_000:].decode(errors="replace")
    return hide("\n".join(text.strip().splitlines()[-count:]))


def tell_reaper(line: str) -> None:
    """worker/reaper.py says what the lines mean."""
    pipe = _reaper().stdin
    assert pipe is not None
    with contextlib.suppress(BrokenPipeError):
        pipe.write(f"{line}\n".encode())


@functools.cache
def _reaper() -> subprocess.Popen[bytes]:
    if sys.platform != "linux":
        raise BenchError("Training needs Linux. Here, use `bench show`, `report` or `compare`.")
    return subprocess.Popen(
        [sys.executable, "-I", "-S", str(_WORKER / "reaper.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
