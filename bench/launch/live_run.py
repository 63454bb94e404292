"""One launch while it lives: its turns, its phases, its clock, its samples and how it ends."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.cluster.coordinator import Coordinator
from bench.collect.nvml import Nvml
from bench.collect.progress import Follower, RunProgress
from bench.collect.sampler import SAMPLE_SECONDS, Sampler
from bench.errors import is_disk_full
from bench.launch import fork_server
from bench.launch.local_ranks import RankFailed, Ranks
from bench.launch.rank_group import RankGroup
from bench.launch.spec import LaunchSpec
from bench.store.events import Cause
from bench.store.replay import pack, pids_by_gpu
from bench.store.schema import Status
from bench.wire.events import EventFile

_LEAST_STARTUP_SECONDS = 900.0
"""Before a start-up counts as hung: imports from a network file system show no progress."""
_RESERVE_BYTES = 2**15

Tick = Callable[[], None]


class LiveRun:
    """Between turns the ranks are idle, and in lockstep they are stopped and the clock is too."""

    def __init__(
        self,
        launch: LaunchSpec,
        folder: Path,
        nvml: Nvml | None,
        lockstep: bool,
        team: Coordinator | None = None,
    ) -> None:
        self.launch, self.folder = launch, folder
        self.status: Status = "running"
        self.error: str | None = None
        self.cause: Cause | None = None
        self.end_is_stored = False
        self.steps_done = launch.config.steps_done
        self.events = EventFile(folder / "events/launcher.jsonl")
        self.held = ExitStack()
        """What is let go when the run ends."""
        self._nvml, self._lockstep, self._team = nvml, lockstep, team or Coordinator()
        self._ranks = Ranks(folder)
        self.scratch = self._ranks.scratch
        self._remote = self._team.remote_ranks(launch, folder, self.scratch)
        self._ranks_everywhere = RankGroup(self._ranks, self._remote)
        self._sampler: Sampler | None = None
        files = [folder / f"events/rank-{rank}.jsonl" for rank in range(launch.config.workers)]
        self._follower = Follower(files, launch.steps, launch.untimed_steps, self.steps_done)
        self._phase, self._in_loop = "waiting", True
        self._seconds = self._sampled_at = 0.0
        self._turn_began: float | None = None
        self._paused_at: float | None = None

    @property
    def seconds(self) -> float:
        """Since launch, less pauses."""
        return self._seconds + (time.monotonic() - self._turn_began if self._turn_began else 0)

    @property
    def has_steps_left(self) -> bool:
        return self.status == "running" and self.steps_done < self.launch.steps

    def start(self, tick: Tick) -> None:
        launch = self.launch
        if launch.config.forkable:  # its clock counts the imports that it is spared, for --budget
            self._seconds = fork_server.warm_up(launch.environment, launch.controls)
        else:
            fork_server.release()
        with self.turn(tick):
            self.enter("startup")
            # Room for the last event, should the disk fill.
            (self.folder / ".reserve").write_bytes(bytes(_RESERVE_BYTES))
            config, meeting_dir = self._team.meeting(launch), None
            if self._remote:
                (meeting_dir := self.folder / "meeting").mkdir()
                self.held.callback(shutil.rmtree, meeting_dir, ignore_errors=True)
            ticket = {"title": launch.title, "label": launch.label, "folder": str(self.folder)}
            for host in self._remote:
                host.tell("launch", order=asdict(config), **ticket)
            self._ranks.start(config, launch.environment, launch.controls, meeting_dir=meeting_dir)
            samples = EventFile(self.folder / "events/host-0.jsonl")
            self._sampler = Sampler(samples, self._ranks.pids, self._nvml, self._lockstep)
            self._ranks_everywhere.wait(tick, max(self._hang_seconds, _LEAST_STARTUP_SECONDS))
            self._sampler.watch_gpus(pids_by_gpu(self.folder, config.ranks_of(0)))
            self.enter("training")

    def train(self, steps: int, tick: Tick) -> None:
        if not self.has_steps_left:
            return
        steps = min(steps, self.launch.steps - self.steps_done)
        with self.turn(tick):
            self.ask(steps, tick)
            self.steps_done += steps

    def finish(self, tick: Tick, siblings: Sequence["LiveRun"]) -> None:
        if self.status != "running":
            return
        with self.turn(tick):
            self.enter("shutdown")
            self.leave_loop(tick)
            self.ask(0, tick)
            self.sample(siblings, force=True)
            self._ranks_everywhere.leave(self._hang_seconds)
            self.end("completed")

    def leave_loop(self, tick: Tick) -> None:
        """Within a turn. The runner's `train` returns, and the ranks still run requests."""
        if self._in_loop:
            self._in_loop = False
            self.ask(0, tick)

    def ask(self, request: int | list[Any], tick: Tick) -> str | None:
        """Within a turn. Gives what kept a rank from the errand, if anything."""
        return self._ranks_everywhere.ask(request, tick, self._hang_seconds)

    def enter(self, phase: str) -> None:
        self._phase = phase
        for host in self._remote:
            host.tell("phase", name=phase)
        self.events.write("phase", name=phase, t=round(self.seconds, 4))

    def sample(self, siblings: Sequence["LiveRun"], force: bool = False) -> None:
        due = force or self.seconds - self._sampled_at >= SAMPLE_SECONDS
        if due and self._sampler and self._turn_began and self.status == "running":
            self._sampled_at = self.seconds
            alive = [run._sampler for run in siblings if run._sampler and run.status == "running"]
            self._sampler.sample(self.seconds, self._phase, alive)

    def check(self) -> None:
        """Notice a rank that died while this run was waiting for its turn."""
        if self.status == "running" and not self._turn_began:
            with self._failing():
                self._ranks.check()

    def end(self, status: Status, error: str | None = None, cause: Cause | None = None) -> None:
        if self.status != "running":
            return
        self.status, self.error, self.cause, t = status, error, cause, round(self.seconds, 4)
        with self.held:
            self._ranks_everywhere.close()  # first, so that the other hosts' last events are here
            with suppress(OSError):  # without an end the run counts as interrupted
                (self.folder / ".reserve").unlink(missing_ok=True)
                self.events.write("end", status=status, error=error, cause=cause, t=t)
                self.events.sync()
                self.end_is_stored = True
            self.events.close()
            if self._sampler:
                self._sampler.close()
        pack(self.folder)

    def progress(self) -> RunProgress:
        memory = self._sampler.largest_memory_bytes if self._sampler else None
        phase = self._phase if self.status == "running" else self.status
        return self._follower.progress(self.launch.title, phase, memory)

    @contextmanager
    def turn(self, tick: Tick) -> Iterator[None]:
        """A failure inside ends the run, and goes no further."""
        began, pause = time.monotonic(), None
        if self._paused_at and not self._lockstep:
            began = self._paused_at  # no other arm ran meanwhile, so the time is this run's
        elif self._paused_at:
            pause = {"t": round(self._seconds, 4), "seconds": round(began - self._paused_at, 4)}
        if self._sampler:
            self._sampler.begin_turn()
        self._turn_began = began
        try:
            with self._failing():
                self._ranks.resume()
                yield
                if self._lockstep:
                    self._ranks.stop()
        finally:
            self._paused_at = time.monotonic()
            if self._sampler and self.status == "running":
                self._sampler.count_energy()
                with self._failing():
                    if pause:
                        self.events.write("pause", **pause)
                    tick()
            self._seconds += self._paused_at - began
            self._turn_began = None

    @property
    def _hang_seconds(self) -> float:
        return float(self.launch.config.job["hang_seconds"])

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except RankFailed as failure:
            self.end("failed", str(failure), failure.cause)
        except OSError as error:
            if not is_disk_full(error):
                raise
            fix = "Free some room, then run `bench resume`."
            self.end("failed", f"the disk is full ({error.strerror}). {fix}", "disk_full")
