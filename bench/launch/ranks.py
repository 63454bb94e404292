"""The processes of one launch: start them, grant them steps, stop them, and see them fail."""

import dataclasses
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench.launch import process
from bench.launch.controls import Controls
from bench.launch.environment import Environment
from bench.worker.order import Order

_TICK_SECONDS = 1.0
_EXIT_SECONDS = 60.0


class RankFailed(Exception):
    """The message names the rank and gives its error."""


class Ranks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._temporary = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[socket.socket] = []

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._processes]

    def start(
        self,
        order: Order,
        environment: Environment,
        controls: Controls,
        function: str = "bench.worker.rank:main",
    ) -> None:
        (self.scratch / "meeting").mkdir()
        (self.scratch / "order.json").write_text(json.dumps(dataclasses.asdict(order)))
        (self._folder / "logs").mkdir()
        for rank in range(order.workers):
            ours, theirs = socket.socketpair()
            self._lines.append(ours)
            events = self._folder / f"events/rank-{rank}.jsonl"
            command = process.boot_command(
                environment.python,
                function,
                [str(self.scratch), rank, theirs.fileno(), str(events)],
                plugins=[function, order.runner, order.workload],
                cores=controls.cores[rank] if controls.cores else (),
            )
            variables = controls.variables | dict(environment.variables)
            with theirs, self._log(rank).open("wb") as log:
                child = process.start(command, log, env=variables, pass_fds=[theirs.fileno()])
            self._processes.append(child)

    def grant(self, steps: int) -> None:
        for rank, line in enumerate(self._lines):
            try:
                line.sendall(b"%d\n" % steps)
            except OSError:
                raise self._death(rank) from None

    def wait(self, tick: Callable[[], None]) -> None:
        """Return when every rank is idle. `tick` is called about once a second meanwhile."""
        busy = set(self._lines)
        while busy:
            ready, _, _ = select.select(self._lines, [], [], _TICK_SECONDS)
            if not ready:
                self.check()
                tick()
            messages = {self._lines.index(line): _receive(line) for line in ready}
            # A silent death comes first: the errors of its peers are only its consequence.
            for rank, message in sorted(messages.items(), key=lambda item: bool(item[1])):
                if not message:
                    raise self._death(rank)
                if (error := json.loads(message)) is not None:
                    self.check()
                    raise RankFailed(f"rank {rank}: {error} (see {self._log(rank)})")
            busy.difference_update(ready)

    def check(self) -> None:
        for rank, child in enumerate(self._processes):
            if child.poll() is not None:
                raise self._death(rank)

    def stop(self) -> None:
        """Return once no thread of any rank runs. Idle is not enough: Horovod keeps polling."""
        self.check()
        for child in self._processes:
            process.send_signal(child, signal.SIGSTOP)
        for child in self._processes:
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        for child in self._processes:
            process.send_signal(child, signal.SIGCONT)

    def wait_for_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank, line in enumerate(self._lines):
            if not select.select([line], [], [], max(0, deadline - time.monotonic()))[0]:
                raise RankFailed(f"rank {rank} did not exit within {_EXIT_SECONDS:.0f} s")
            if message := _receive(line):
                raise RankFailed(f"rank {rank}: {json.loads(message)} (see {self._log(rank)})")
            if self._processes[rank].wait() != 0:
                raise self._death(rank)

    def close(self) -> None:
        for child in self._processes:
            process.send_signal(child, signal.SIGKILL)
        for child in self._processes:
            process.kill(child)
        for line in self._lines:
            line.close()
        self._processes, self._lines = [], []
        self._temporary.cleanup()

    def _log(self, rank: int) -> Path:
        return self._folder / f"logs/rank-{rank}.log"

    def _death(self, rank: int) -> RankFailed:
        code = self._processes[rank].wait()
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            how += "; if the host ran out of memory, set a smaller micro_batch or fewer workers"
        tail = process.last_lines(self._log(rank), 3)
        return RankFailed(f"rank {rank} {how} (see {self._log(rank)})\n{tail}".strip())


def _receive(line: socket.socket) -> bytes:
    """One message, or nothing if the rank is gone. A rank never has two under way."""
    message = b""
    while not message.endswith(b"\n"):
        try:
            part = line.recv(65536)
        except ConnectionError:
            part = b""
        if not part:
            return b""
        message += part
    return message
