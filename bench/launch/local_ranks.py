"""The ranks of one launch on this host: starts them, sends them requests, and sees them fail."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.launch import fork_server, logs, process
from bench.launch.scratch import ScratchFolder
from bench.launch.spec import LaunchSpec
from bench.wire.messages import Cause, Failed, Idle, Message, Proceed, RankRequest, decode
from bench.wire.rank_config import RankConfig

RANK_MAIN = "bench.worker.rank:main"
_EXIT_SECONDS = 60.0
_STACK_SECONDS = 2.0


class RankFailed(Exception):
    """The message names the rank and gives its error."""

    def __init__(self, message: str, cause: Cause = "error") -> None:
        super().__init__(message)
        self.cause = cause


class RankState(NamedTuple):
    rank: int
    beats: int
    stopped: bool


class LocalRanks:
    def __init__(self, folder: Path, shown_as: Path | None = None) -> None:
        """`shown_as` is where the logs end up, if that is on another host."""
        self._folder, self._shown_as = folder, shown_as or folder
        self._temporary = ScratchFolder()
        self.scratch = self._temporary.path
        self.problem: str | None = None
        """Why a rank could not meet the last request, if one could not."""
        self._processes: dict[int, process.Child] = {}
        self._sockets: dict[int, socket.socket] = {}
        self._busy: set[int] = set()
        self._config: RankConfig | None = None

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._processes.values()]

    @property
    def sockets(self) -> list[socket.socket]:
        return list(self._sockets.values())

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def start(
        self,
        spec: LaunchSpec,
        function: str = RANK_MAIN,
        host: int = 0,
        meeting_dir: Path | None = None,
    ) -> None:
        config = self._config = spec.config
        if meeting_dir:
            (self.scratch / "meeting").symlink_to(meeting_dir)
        else:
            (self.scratch / "meeting").mkdir()
        (self.scratch / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
        plugins = [function, config.runner, config.workload]
        plugins.append(config.job.get("task_class") or function)
        start = fork_server.start if config.forkable else process.start_call
        for local, rank in enumerate(config.ranks_of(host)):
            ours, theirs = socket.socketpair()
            (self.scratch / f"heartbeat-{rank}").write_bytes(bytes(8))
            events = self._folder / f"events/rank-{rank}.jsonl"
            arguments = [str(self.scratch), rank, theirs.fileno(), str(events)]
            cores = spec.controls.cores[local] if spec.controls.cores else ()
            call = process.Call(spec.environment.python, function, arguments, plugins, cores)
            with theirs, logs.open_log(self._folder / _log(rank)) as log:
                self.attach(rank, start(call, log, spec.variables, theirs.fileno()), ours)

    def attach(self, rank: int, child: process.Child, connection: socket.socket) -> None:
        """Takes charge of a running rank, which need not be a direct child of bench."""
        self._processes[rank], self._sockets[rank] = child, connection
        self._busy.add(rank)

    def send(self, request: RankRequest) -> None:
        self._busy, self.problem = set(self._sockets), None
        for rank, each in self._sockets.items():
            try:
                each.sendall(request.encode())
            except OSError:
                raise self._death(rank) from None

    def receive(self, ready: Collection[Any]) -> None:
        """Reads the sockets that are `ready`. If none is, checks that the ranks are alive."""
        messages = {
            rank: read_message(each) for rank, each in self._sockets.items() if each in ready
        }
        if not messages:
            self.check()
        # A silent death comes first: the errors of the other ranks are only its consequence.
        if silent := [rank for rank, message in messages.items() if message is None]:
            raise self._death(silent[0])
        for rank, message in messages.items():
            self._busy.discard(rank)
            self._raise_if_failed(rank, message)
            if isinstance(message, Idle):
                self.problem = self.problem or message.problem

    def check(self) -> None:
        dead = [rank for rank, child in self._processes.items() if child.poll() is not None]
        if failures := [self._death(rank) for rank in dead]:
            raise min(failures, key=lambda failure: failure.cause != "killed")

    def states(self) -> list[RankState]:
        """Returns the progress of each rank that is at work."""
        return [
            RankState(
                rank,
                int.from_bytes((self.scratch / f"heartbeat-{rank}").read_bytes(), sys.byteorder),
                psutil.Process(self._processes[rank].pid).status() == psutil.STATUS_STOPPED,
            )
            for rank in sorted(self._busy)
        ]

    def stacks(self, first: Sequence[int]) -> dict[int, str]:
        """Has every rank log its stacks. Returns the main thread's for the ranks in `first`."""
        files = {rank: self._folder / _log(rank) for rank in first if rank in self._processes}
        logs.catch_up_all(self._folder)
        sizes = {rank: file.stat().st_size for rank, file in files.items()}
        for child in self._processes.values():
            os.kill(child.pid, signal.SIGUSR2)
        self.resume()
        time.sleep(_STACK_SECONDS)
        logs.catch_up_all(self._folder)
        dumps = {}
        for rank, file in files.items():
            with file.open("rb") as log:
                log.seek(sizes[rank])
                dumps[rank] = log.read()
        return {rank: main_thread(dump.decode(errors="replace")) for rank, dump in dumps.items()}

    def stop(self) -> None:
        """Returns once no thread of any rank runs. An idle Horovod would keep polling."""
        self.check()
        for child in self._processes.values():
            process.send_signal(child, signal.SIGSTOP)
        for child in self._processes.values():
            process.wait_until_stopped(child)

    def resume(self) -> None:
        for child in self._processes.values():
            process.send_signal(child, signal.SIGCONT)

    def leave(self) -> None:
        self.send(Proceed())
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank, each in self._sockets.items():
            if not select.select([each], [], [], max(0, deadline - time.monotonic()))[0]:
                raise RankFailed(f"rank {rank} did not exit within {_EXIT_SECONDS:.0f} s", "hang")
            self._raise_if_failed(rank, read_message(each))
            if self._processes[rank].wait() not in (0, process.EXIT_CODE_UNKNOWN):
                raise self._death(rank)
        self.kill()

    def kill(self) -> None:
        for child in self._processes.values():
            process.send_signal(child, signal.SIGKILL)
        for child in self._processes.values():
            process.kill(child)
        for each in self._sockets.values():
            each.close()
        self._processes, self._sockets, self._busy = {}, {}, set()
        logs.catch_up_all(self._folder)

    def close(self) -> None:
        self.kill()
        self._temporary.cleanup()

    def _raise_if_failed(self, rank: int, message: Message | None) -> None:
        if isinstance(message, Failed):
            text = f"rank {rank}: {message.error} (see {self._shown_as / _log(rank)})"
            raise RankFailed(message.error if message.cause == "task" else text, message.cause)

    def _death(self, rank: int) -> RankFailed:
        code = self._processes[rank].wait()
        how = "ended" if code == process.EXIT_CODE_UNKNOWN else f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            how += "; if the host ran out of memory, set a smaller micro_batch or fewer workers"
            how += f". {self._config.memory_need()}" if self._config else ""
        tail = process.last_lines(self._folder / _log(rank), 3)
        message = f"rank {rank} {how} (see {self._shown_as / _log(rank)})\n{tail}".strip()
        return RankFailed(message, "killed" if process.ended_from_outside(code) else "error")


def _log(rank: int) -> str:
    return f"logs/rank-{rank}.log"


def main_thread(dump: str) -> str:
    """faulthandler writes the main thread last, with its innermost call first."""
    calls = dump.strip().split("\n\n")[-1].splitlines()[1:]
    return "\n".join(calls[:12]) or "  It did not answer the request for its stack."


def read_message(connection: socket.socket) -> Message | None:
    """Returns None if the rank is gone. A rank never has two messages under way."""
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as file:
        if (line := file.readline()).endswith(b"\n"):
            return decode(line)
    return None
