"""All the processes that a user's command starts. bench/sandbox/keeper.py stands above them."""

import contextlib
import dataclasses
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from bench.launch.logs import open_log
from bench.launch.program import Program
from bench.sandbox.order import Confinement, Order

_KEEPER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from bench.sandbox.keeper import main; main(int(sys.argv[2]))"
)
_PLACE_AMONG_TASKS = re.compile(
    r"SLURM_(NTASKS|NPROCS|N?TASKS_PER_NODE|STEP_(NUM_TASKS|TASKS_PER_NODE)|PROCID|LOCALID|GTIDS)"
    r"|PMI_(RANK|SIZE)|PMIX_RANK"
)
"""From these, Lightning and many scripts conclude that Slurm has already started their ranks."""


def _inherited_variables(may_call_srun: bool) -> dict[str, str]:
    """A user's command is not one of Slurm's tasks, even if bench is.

    One that calls srun needs the allocation's task counts. Within a step, those are overwritten.
    """
    if may_call_srun and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return dict(os.environ)
    return {name: v for name, v in os.environ.items() if not _PLACE_AMONG_TASKS.fullmatch(name)}


class ProcessTree:
    def __init__(
        self,
        program: Program,
        log: Path,
        variables: Mapping[str, str] | None = None,
        confinement: Confinement | None = None,
        may_call_srun: bool = False,
    ) -> None:
        self.problem: str | None = None
        """Why the command did not start. It is known once `wait` has returned a code."""
        self._name, self._groups = program.words[0], set[int]()
        self._code: int | None = None
        self._socket, theirs = socket.socketpair()
        package_folder = str(Path(__file__).parents[2])
        with theirs, open_log(log) as output:
            # Not `process.start`, whose reaper would kill the keeper before it had done its work.
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _KEEPER, package_folder, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._answers = self._socket.makefile("rb", buffering=0)
        env = _inherited_variables(may_call_srun)
        env |= {"PYTHONUNBUFFERED": "1", **program.env, **(variables or {})}
        order = Order(program.words, str(program.folder), env, confinement)
        self._socket.sendall(json.dumps(dataclasses.asdict(order)).encode() + b"\n")

    def wait(self, seconds: float) -> int | None:
        """Returns the command's exit code, or None if it is still running after that time."""
        while self._code is None and select.select([self._socket], [], [], seconds)[0]:
            line = self._answers.readline()
            answer = json.loads(line) if line else {"code": self._keeper.wait()}
            if "problem" in answer:
                self.problem = f"{self._name} {answer['problem']}"
            self._code = answer.get("code")
        return self._code

    def members(self) -> list[int]:
        pids, self._groups = [], set()
        with contextlib.suppress(psutil.Error):
            if self._keeper.returncode is None:
                pids = [p.pid for p in psutil.Process(self._keeper.pid).children(recursive=True)]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                self._groups.add(os.getpgid(pid))
        self._groups.discard(self._keeper.pid)
        return pids

    def send_signal(self, number: int) -> None:
        """Reaches the process groups that `members` last saw."""
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def kill(self) -> None:
        """Returns once every process has ended."""
        if (self._keeper.poll() or 0) < 0:  # someone has killed the keeper
            self.send_signal(signal.SIGKILL)
        with self._socket, self._answers:
            self._socket.shutdown(socket.SHUT_WR)
            self._keeper.wait()
