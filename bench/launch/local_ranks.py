"""One host's processes of one launch: start them, send them requests, and see them fail."""

import dataclasses
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.launch import fork_server, process
from bench.launch.controls import Controls
from bench.launch.environment import Environment
from bench.store.events import Cause
from bench.wire.rank_config import RankConfig

RANK_MAIN = "bench.worker.rank:main"
_EXIT_SECONDS = 60.0
_STACK_SECONDS = 2.0
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class RankFailed(Exception):
    """The message names the rank and gives its error."""

    def __init__(self, message: str, cause: Cause = "error") -> None:
        super().__init__(message)
        self.cause = cause


class Heartbeat(NamedTuple):
    rank: int
    beats: int
    stopped: bool


class Ranks:
    def __init__(self, folder: Path, shown_as: Path | None = None) -> None:
        """`shown_as` is where the logs end up, if that is on another host."""
        self._folder, self._shown_as = folder, shown_as or folder
        self._temporary = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name)
        self.problem: str | None = None
        """What kept a rank from the last errand."""
        self._processes: dict[int, process.Child] = {}
        self._lines: dict[int, socket.socket] = {}
        self._busy: set[int] = set()

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._processes.values()]

    @property
    def lines(self) -> list[socket.socket]:
        return list(self._lines.values())

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def start(
        self,
        config: RankConfig,
        environment: Environment,
        controls: Controls,
        function: str = RANK_MAIN,
        host: int = 0,
        meeting_dir: Path | None = None,
    ) -> None:
        if meeting_dir:
            (self.scratch / "meeting").symlink_to(meeting_dir)
        else:
            (self.scratch / "meeting").mkdir()
        (self.scratch / "order.json").write_text(json.dumps(dataclasses.asdict(config)))
        (self._folder / "logs").mkdir(exist_ok=True)
        variables = controls.variables | dict(environment.variables)
        plugins = [
            function,
            config.runner,
            config.workload,
            config.job.get("task_class") or function,
        ]
        for local, rank in enumerate(config.ranks_of(host)):
            self._lines[rank], theirs = socket.socketpair()
            (self.scratch / f"heartbeat-{rank}").write_bytes(bytes(8))
            events = self._folder / f"events/rank-{rank}.jsonl"
            call = process.Call(
                environment.python,
                function,
                [str(self.scratch), rank, theirs.fileno(), str(events)],
                plugins,
                controls.cores[local] if controls.cores else (),
            )
            with theirs, (self._folder / _log(rank)).open("wb") as log:
                start = fork_server.start if config.forkable else process.start_call
                self._processes[rank] = start(call, log, variables, theirs.fileno())
        self._busy = set(self._lines)

    def send(self, request: int | list[Any]) -> None:
        """A number of steps, 0 to move on, or an errand."""
        self._busy, self.problem = set(self._lines), None
        for rank, line in self._lines.items():
            try:
                line.sendall(json.dumps(request).encode() + b"\n")
            except OSError:
                raise self._death(rank) from None

    def receive(self, ready: Collection[Any]) -> None:
        """Take what the ranks have said. With no `ready` line, only see whether they live."""
        messages = {rank: _receive(line) for rank, line in self._lines.items() if line in ready}
        if not messages:
            self.check()
        # A silent death comes first: the errors of its peers are only its consequence.
        if silent := [rank for rank, message in messages.items() if message is None]:
            raise self._death(silent[0])
        for rank, message in messages.items():
            self._busy.discard(rank)
            self._raise_error(rank, message or {})
            self.problem = self.problem or (message or {})["problem"]

    def check(self) -> None:
        dead = [rank for rank, child in self._processes.items() if child.poll() is not None]
        if failures := [self._death(rank) for rank in dead]:
            raise min(failures, key=lambda failure: failure.cause != "killed")

    def heartbeats(self) -> list[Heartbeat]:
        """Of the ranks that are at work."""
        return [
            Heartbeat(
                rank,
                int.from_bytes((self.scratch / f"heartbeat-{rank}").read_bytes(), sys.byteorder),
                psutil.Process(self._processes[rank].pid).status() == psutil.STATUS_STOPPED,
            )
            for rank in sorted(self._busy)
        ]

    def stacks(self, first: Sequence[int]) -> dict[int, str]:
        """Have every rank log where its threads are. Gives the main thread's of those asked for."""
        logs = {rank: self._folder / _log(rank) for rank in self._processes}
        sizes = {rank: log.stat().st_size for rank, log in logs.items()}
        for child in self._processes.values():
            os.kill(child.pid, signal.SIGUSR2)
        self.resume()
        time.sleep(_STACK_SECONDS)
        dumps = {rank: logs[rank].read_bytes()[sizes[rank] :] for rank in first if rank in logs}
        return {rank: _main_thread(dump.decode(errors="replace")) for rank, dump in dumps.items()}

    def stop(self) -> None:
        """Return once no thread of any rank runs. Idle is not enough: Horovod keeps polling."""
        self.check()
        for child in self._processes.values():
            process.send_signal(child, signal.SIGSTOP)
        for child in self._processes.values():
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        for child in self._processes.values():
            process.send_signal(child, signal.SIGCONT)

    def leave(self) -> None:
        self.send(0)
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank, line in self._lines.items():
            if not select.select([line], [], [], max(0, deadline - time.monotonic()))[0]:
                raise RankFailed(f"rank {rank} did not exit within {_EXIT_SECONDS:.0f} s", "hang")
            self._raise_error(rank, _receive(line) or {})
            if self._processes[rank].wait() != 0:
                raise self._death(rank)
        self.kill()

    def kill(self) -> None:
        for child in self._processes.values():
            process.send_signal(child, signal.SIGKILL)
        for child in self._processes.values():
            process.kill(child)
        for line in self._lines.values():
            line.close()
        self._processes, self._lines, self._busy = {}, {}, set()

    def close(self) -> None:
        self.kill()
        self._temporary.cleanup()

    def _raise_error(self, rank: int, message: dict[str, Any]) -> None:
        if message.get("cause") == "task":
            raise RankFailed(message["error"], "task")
        if "error" in message:
            where = self._shown_as / _log(rank)
            raise RankFailed(f"rank {rank}: {message['error']} (see {where})", message["cause"])

    def _death(self, rank: int) -> RankFailed:
        code = self._processes[rank].wait()
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            how += "; if the host ran out of memory, set a smaller micro_batch or fewer workers"
        tail = process.last_lines(self._folder / _log(rank), 3)
        message = f"rank {rank} {how} (see {self._shown_as / _log(rank)})\n{tail}".strip()
        return RankFailed(message, "killed" if -code in _SENT_FROM_OUTSIDE else "error")


def _log(rank: int) -> str:
    return f"logs/rank-{rank}.log"


def _main_thread(dump: str) -> str:
    """faulthandler writes it last, innermost call first."""
    calls = dump.strip().split("\n\n")[-1].splitlines()[1:]
    return "\n".join(calls[:12]) or "  It did not answer the request for its stack."


def _receive(line: socket.socket) -> dict[str, Any] | None:
    """One message, or nothing if the rank is gone. A rank never has two under way."""
    message = b""
    while not message.endswith(b"\n"):
        try:
            part = line.recv(65536)
        except ConnectionError:
            part = b""
        if not part:
            return None
        message += part
    fields: dict[str, Any] = json.loads(message)
    return fields
