"""The ranks of a user's script, which its own launcher starts and which then call in to bench."""

import dataclasses
import errno
import json
import os
import select
import signal
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from bench import units
from bench.errors import is_disk_full
from bench.launch import offline, process
from bench.launch.layer import Layer
from bench.launch.local_ranks import LocalRanks, RankFailed, main_thread, read_message
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.protection import METHOD_VARIABLE, Protection
from bench.launch.rank_group import Tick
from bench.launch.scratch import is_full, no_room_in
from bench.wire.messages import Cause, Ended, FirstStep
from bench.wire.observed import SCRATCH_VARIABLE, ObserverConfig

_STARTUP = Path(__file__).parent.parent / "observer/startup"
_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 10.0
"""A launcher gets this long to report a rank's error and exit."""
_NOT_REACHED = (
    "bench's observer did not reach its Python. The observer arrives on PYTHONPATH, so drop -I, -E "
    "and -S, and extend that variable instead of replacing it, as in PYTHONPATH=src:$PYTHONPATH. "
    "For a container, run bench inside it"
)
_OVERLAY_ERRORS = (errno.EOVERFLOW, errno.EROFS, errno.EXDEV, errno.EBUSY)
"""overlayfs gives these for some changes that the real file system would allow."""


class ScriptRanks(LocalRanks):
    def __init__(self, folder: Path, program: Program, protection: Protection) -> None:
        super().__init__(folder)
        self._program, self._protection = program, protection
        self._layer: Layer | None = None
        self.changed_places: list[str] = []
        """Where the script tried to change the user's files. It is known after `kill`."""
        self.workers = 0
        self.ended: set[int] = set()
        """The ranks that have reached the end of the script."""
        self._log = folder / "logs/output.log"
        self._tree: ProcessTree | None = None
        self._listener = socket.socket(socket.AF_UNIX)

    def launch(self, config: ObserverConfig, variables: Mapping[str, str]) -> None:
        program, confinement = self._program, None
        if self._protection.method:
            # The observer reaches the results by other names. The script may well have a folder
            # called `results` too, and must be able to delete that.
            names = [name for name in ("folder", "baseline") if getattr(config, name)]
            doors = {self.scratch / name: Path(getattr(config, name)) for name in names}
            for door in doors:
                door.mkdir()
            inside: dict[str, Any] = {door.name: str(door) for door in doors}
            config = dataclasses.replace(config, **inside)
            doors[self.scratch] = self.scratch
            self._layer, confinement = self._protection.cover(program, doors)
        (self.scratch / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
        self._listener.bind(str(self.scratch / "socket"))
        self._listener.listen(1024)
        own = program.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        ours = {"PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), own]))}
        ours[SCRATCH_VARIABLE] = str(self.scratch)
        ours |= offline.variables({**os.environ, **program.env})
        variables = {k: v for k, v in variables.items() if k not in program.env} | ours
        self._tree = ProcessTree(program, self._log, variables, confinement)

    @property
    def tree(self) -> ProcessTree:
        assert self._tree
        return self._tree

    def await_first_step(self, tick: Tick, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.workers or len(self._sockets) < self.workers:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                self._accept()
                continue
            members = self.tree.members()
            # A wrapper may return while the training that it has started goes on.
            if (code := self.tree.wait(0)) or (code == 0 and not members) or self.fault:
                raise self._failure(
                    code, f"the script ended before its first step: {self._stage()}"
                )
            if any(map(self._is_unobserved, members)):
                raise self._failure(None, _NOT_REACHED)
            if time.monotonic() > deadline:
                stack = next(iter(self.stacks([]).values()), "")
                raise self._failure(
                    None,
                    f"the script took no step within {units.duration(seconds)}: {self._stage()}. "
                    f"If it is only slow to start, raise hang_seconds with --set"
                    + (stack and f". It was here, innermost call first:\n{stack}"),
                    "hang",
                )
            tick()
        self.tree.members()

    def await_exit(self, tick: Tick, seconds: float) -> str | None:
        """Call this once the ranks have ended. Returns a remark if the exit was not a clean one."""
        deadline = time.monotonic() + seconds
        while (code := self.tree.wait(_POLL_SECONDS)) is None:
            if select.select([self._listener], [], [], 0)[0]:
                return (
                    "The command went on to a second training, which bench ended at its first step."
                )
            if time.monotonic() > deadline:
                raise self._failure(None, "the script finished training but did not exit", "hang")
            tick()
        if code and "terminate called" in process.last_lines(self._log, 200):
            return (
                "The script aborted while exiting, after all of its steps. Calling "
                "torch.distributed.destroy_process_group() at its end usually prevents that."
            )
        if code:
            raise self._failure(code, "")
        return None

    @property
    def fault(self) -> str | None:
        """The traceback of an error in the observer itself."""
        file = self.scratch / "fault"
        return file.read_text() if file.exists() else None

    def listening_ports(self) -> set[int]:
        ports = set()
        for pid in self._tree.members() if self._tree else ():
            with suppress(psutil.Error):
                found = psutil.Process(pid).net_connections("tcp")
                ports |= {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}
        return ports

    def has_bystanders(self) -> bool:
        """Whether the command runs any process beside the ranks and those that started them."""
        others = set(self.tree.members())
        for rank in self._processes.values():
            with suppress(psutil.Error):
                others -= {rank.pid, *(each.pid for each in psutil.Process(rank.pid).parents())}
        return any(map(_may_work, others))

    def receive(self, ready: Collection[Any]) -> None:
        for rank in [rank for rank, each in self._sockets.items() if each in ready]:
            message = read_message(self._sockets[rank])
            self._busy.discard(rank)
            if message is None or isinstance(message, Ended):
                self._note_end(rank, message)
        if not ready:
            self.check()

    def check(self) -> None:
        if not self._tree:
            return
        for rank in [rank for rank in self._sockets if not _is_alive(self._processes[rank])]:
            said = select.select([self._sockets[rank]], [], [], 0)[0]
            self._note_end(rank, read_message(self._sockets[rank]) if said else None)
        if not self.ended and (code := self.tree.wait(0)):
            raise self._failure(code, "")

    def stacks(self, first: Sequence[int]) -> dict[int, str]:
        """Before the first step there are no ranks, so the youngest process with torch answers."""
        pids = {rank: self._processes[rank].pid for rank in first}
        watched = [p for p in self.tree.members() if (self.scratch / f"stack-{p}").exists()]
        pids = pids or dict(enumerate(sorted(watched)[-1:]))
        for pid in pids.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2)
        time.sleep(1)
        dumps = {rank: (self.scratch / f"stack-{pid}").read_text() for rank, pid in pids.items()}
        return {rank: main_thread(dump) for rank, dump in dumps.items()}

    def stop(self) -> None:
        """A data loader's workers stop too, or they would prepare batches in other arms' time."""
        self.tree.send_signal(signal.SIGSTOP)
        for rank in self._sockets:
            process.wait_until_stopped(self._processes[rank])

    def resume(self) -> None:
        if self._tree:
            self._tree.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        if self._tree:
            self._tree.kill()
        for each in (self._listener, *self._sockets.values()):
            each.close()
        self._processes, self._sockets, self._busy, self._tree = {}, {}, set(), None
        if layer := self._layer:
            self._layer = None
            self.changed_places = self._protection.lift(layer, self._program.folder)

    def copy_of_files(self) -> Layer:
        """Returns all that the script has changed so far. The caller discards it."""
        assert self._layer
        return self._layer.copy()

    def tracing_seconds(self) -> float:
        return self._layer.tracing_seconds() if self._layer else 0.0

    def services_held_back(self) -> list[str]:
        file = self.scratch / "held-back"
        return sorted(set(file.read_text().splitlines())) if file.exists() else []

    def last_words(self) -> str:
        """A launcher's own report can push a rank's error out of the lines that `ending` shows."""
        return process.last_lines(self._log, 400) if self._log.exists() else ""

    def ending(self) -> str:
        return f"Its output ends as follows (see {self._log}):\n{process.last_lines(self._log, 12)}"

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        hello = read_message(connection)
        if not isinstance(hello, FirstStep):
            return connection.close()
        if hello.rank in self._sockets:
            connection.close()
            problem = (
                f"two processes both train as rank {hello.rank}. Run one training in each script"
            )
            raise self._failure(None, problem)
        self.workers = hello.workers
        self.attach(hello.rank, process.Descendant(hello.pid), connection)
        self._busy.clear()

    def _note_end(self, rank: int, message: object) -> None:
        self._sockets.pop(rank).close()
        self._busy.discard(rank)
        if not isinstance(message, Ended) or message.crashed:
            self.resume()
            if (code := self.tree.wait(_LAST_WORDS_SECONDS)) != 0 or message or self.fault:
                if self.ended and not message and not self.fault:
                    return  # its launcher has ended it, because another rank aborted at exit
                raise self._failure(code, f"rank {rank} of the script crashed")
        self.ended.add(rank)

    def _death(self, rank: int) -> RankFailed:
        return self._failure(
            self.tree.wait(_LAST_WORDS_SECONDS), f"rank {rank} of the script is gone"
        )

    def _failure(self, code: int | None, otherwise: str, cause: Cause = "error") -> RankFailed:
        if problem := self.tree.problem:
            return RankFailed(f"{problem}.")
        output = process.last_lines(self._log, 50)
        if full := self._full_folder(output):
            return RankFailed(f"the script ran out of room. {no_room_in(full)}", "disk_full")
        if (refusal := self.scratch / "refusal").exists():
            return RankFailed(f"bench stopped the script: {refusal.read_text()}")
        if fault := self.fault:
            return RankFailed(
                "bench's observer had an error of its own, which is no fault of the script. Please "
                f"report it. Meanwhile a `command` arm can time the script.\n{fault.strip()}"
            )
        what = f"the script crashed with exit code {code}" if code else otherwise
        if code and code < 0:
            what = f"the script was killed by signal {-code} ({signal.strsignal(-code)})"
            cause = "killed" if process.ended_from_outside(code) else cause
        if self._protection.method == "overlay" and any(
            os.strerror(number) in output for number in _OVERLAY_ERRORS
        ):
            what += (
                ". Perhaps the overlay that protects your files cannot follow what it did. With "
                f"{METHOD_VARIABLE}=trace in its environment, bench protects them in another way"
            )
        return RankFailed(f"{what}.\n{self.ending()}", cause)

    def _full_folder(self, output: str) -> Path | None:
        """Some libraries delete what they could not finish, so that only their message tells."""
        ours = [self.scratch, self._folder, *([self._layer.path.parent] if self._layer else [])]
        if full := next(filter(is_full, ours), None):
            return full
        is_shared_memory = "shared memory" in output or "/torch_" in output
        said = is_disk_full(OSError(f"{output} {self.fault}")) and not is_shared_memory
        return ours[-1] if said and self._layer else None

    def _stage(self) -> str:
        """Says how far a script without a step has come."""
        if self._sockets:
            return (
                f"only {len(self._sockets)} of its {self.workers} ranks stepped on this host. "
                "Scripts on several hosts are not supported"
            )
        for pattern, stage in (
            ("backward", "it computed gradients, but never called a torch optimizer's step()"),
            ("stack-*", "it imported torch, but never called backward() and an optimizer's step()"),
            ("python-*", "it never imported torch. For other frameworks, use a `command` arm"),
        ):
            if any(self.scratch.glob(pattern)):
                return stage
        return f"either it starts no Python, or {_NOT_REACHED}"

    def _is_unobserved(self, pid: int) -> bool:
        """Whether it has loaded torch without the observer. A fork has its parent's observer."""
        with suppress(OSError, psutil.Error):
            family = [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
            if not any((self.scratch / f"python-{each}").exists() for each in family):
                return b"libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
        return False


def _may_work(pid: int) -> bool:
    """A zombie has no command line, and the tracker that `mp.spawn` starts only cleans up."""
    with suppress(psutil.Error):
        command = " ".join(psutil.Process(pid).cmdline())
        return bool(command) and "multiprocessing.resource_tracker" not in command
    return False


def _is_alive(child: process.Child) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(child.pid).status() != psutil.STATUS_ZOMBIE
    return False
