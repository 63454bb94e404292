"""A live run whose ranks bench paces: its turns, its phases, its clock and its samples."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.collect.nvml import Nvml
from bench.collect.progress import Follower, RunProgress
from bench.collect.sampler import SAMPLE_SECONDS, Sampler
from bench.errors import is_disk_full
from bench.launch import fork_server
from bench.launch.live_run import LiveRun
from bench.launch.local_ranks import LocalRanks, RankFailed
from bench.launch.rank_group import OtherHosts, RankGroup, Tick
from bench.launch.spec import LaunchSpec
from bench.store.replay import pids_by_gpu
from bench.wire.events import EventFile, Phase
from bench.wire.messages import Proceed, RankRequest, Train

_LEAST_STARTUP_SECONDS = 900.0
"""Start-up gets this long, since imports from a network file system show no progress."""
_RESERVE_BYTES = 2**15
"""Room that is set aside for the last event, in case the disk fills up."""


class RankRun(LiveRun):
    """Between turns the ranks are idle. In lockstep they are also stopped, and so is the clock."""

    def __init__(
        self,
        spec: LaunchSpec,
        folder: Path,
        nvml: Nvml | None = None,
        lockstep: bool = False,
        hosts: OtherHosts | None = None,
    ) -> None:
        super().__init__(spec.title, folder)
        self.spec, self.steps_done = spec, spec.config.steps_done
        self.last_step, self.untimed_steps = spec.last_step, spec.untimed_steps
        self._nvml, self._lockstep, self._hosts = nvml, lockstep, hosts
        self._hang_seconds = float(spec.config.job["hang_seconds"])
        self._local = LocalRanks(folder)
        self.scratch = self._local.scratch
        self._remote = hosts.ranks(spec, folder, self.scratch) if hosts else []
        self._ranks = RankGroup(self._local, self._remote)
        files = [folder / f"events/rank-{rank}.jsonl" for rank in range(spec.config.workers)]
        self._follower = Follower(files, spec.last_step, spec.untimed_steps, self.steps_done)
        self._phase, self._in_loop = "waiting", True
        self._seconds = self._sampled_at = 0.0
        self._turn_began: float | None = None
        self._paused_at: float | None = None

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._turn_began if self._turn_began else 0)

    def start(self, tick: Tick) -> None:
        spec, meeting_dir = self.spec, None
        if spec.config.forkable:  # its clock counts the imports that it is spared, for --budget
            self._seconds = fork_server.warm_up(spec)
        else:
            fork_server.release()
        with self.turn(tick):
            self.enter("startup")
            (self.folder / ".reserve").write_bytes(bytes(_RESERVE_BYTES))
            if self._hosts and self._remote:
                spec = self._hosts.with_rendezvous(spec)
                (meeting_dir := self.folder / "meeting").mkdir()
                self.on_end.callback(shutil.rmtree, meeting_dir, ignore_errors=True)
            for host in self._remote:
                host.start(spec)
            self._local.start(spec, meeting_dir=meeting_dir)
            samples = EventFile(self.folder / "events/host-0.jsonl")
            self.sampler = Sampler(samples, self._local.pids, self._nvml, self._lockstep)
            self._ranks.wait(tick, max(self._hang_seconds, _LEAST_STARTUP_SECONDS))
            self.sampler.watch_gpus(pids_by_gpu(self.folder, spec.config.ranks_of(0)))
            self.enter("training")

    def train(self, steps: int, tick: Tick) -> None:
        if not self.has_steps_left:
            return
        steps = min(steps, self.last_step - self.steps_done)
        with self.turn(tick):
            self.ask(Train(steps), tick)
            self.steps_done += steps

    def finish(self, tick: Tick) -> None:
        if self.status != "running":
            return
        with self.turn(tick):
            self.enter("shutdown")
            self.leave_loop(tick)
            self.ask(Proceed(), tick)
            self._sample()
            self._ranks.leave(self._hang_seconds)
            self.end("completed")

    def kill(self) -> None:
        self._ranks.close()

    def leave_loop(self, tick: Tick) -> None:
        """Makes the runner's `train` return. The ranks still serve requests after that."""
        if self._in_loop:
            self._in_loop = False
            self.ask(Proceed(), tick)

    def ask(self, request: RankRequest, tick: Tick) -> str | None:
        """Call this within a turn. Returns why a rank could not meet the request, if any."""
        return self._ranks.ask(request, tick, self._hang_seconds)

    def enter(self, phase: str) -> None:
        self._phase = phase
        for host in self._remote:
            host.enter(phase)
        self.events.record(Phase(phase, round(self.seconds, 4)))

    def watch(self) -> None:
        if self.status == "running" and not self._turn_began:
            with self._failing():
                self._local.check()
        elif self.seconds - self._sampled_at >= SAMPLE_SECONDS:
            self._sample()

    def _sample(self) -> None:
        if self.sampler and self.status == "running":
            self._sampled_at = self.seconds
            alive = [each.sampler for each in self.siblings if each.status == "running"]
            self.sampler.sample(self.seconds, self._phase, list(filter(None, alive)))

    def progress(self) -> RunProgress:
        memory = self.sampler.largest_memory_bytes if self.sampler else None
        phase = self._phase if self.status == "running" else self.status
        return self._follower.progress(self.title, phase, memory)

    @contextmanager
    def turn(self, tick: Tick) -> Iterator[None]:
        """Lets the ranks run, on this run's clock. A failure ends the run and is not raised."""
        began, pause = time.monotonic(), None
        if self._paused_at and not self._lockstep:
            began = self._paused_at  # no other arm ran meanwhile, so the time is this run's
        elif self._paused_at:
            pause = {"t": round(self._seconds, 4), "seconds": round(began - self._paused_at, 4)}
        if self.sampler:
            self.sampler.begin_turn()
        self._turn_began = began
        try:
            with self._failing():
                self._local.resume()
                yield
                if self._lockstep:
                    self._local.stop()
        finally:
            self._paused_at = time.monotonic()
            if self.sampler and self.status == "running":
                self.sampler.count_energy()
                with self._failing():
                    if pause:
                        self.events.write("pause", **pause)
                    tick()
            self._seconds += self._paused_at - began
            self._turn_began = None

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
