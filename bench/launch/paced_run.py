"""A live run whose ranks bench paces: its turns, its phases, its clock and its samples."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.collect.nvml import Nvml
from bench.collect.progress import Follower, RunProgress
from bench.collect.sampler import SAMPLE_SECONDS
from bench.errors import is_disk_full
from bench.launch.live_run import LiveRun
from bench.launch.local_ranks import LocalRanks, RankFailed
from bench.launch.rank_group import RankGroup, RanksElsewhere, Tick
from bench.wire.events import Phase
from bench.wire.messages import RankRequest, Train

STARTUP_SECONDS = 900.0
"""Start-up gets this long, since imports from a network file system show no progress."""


class PacedRun(LiveRun):
    """Between turns the ranks are idle. In lockstep they are also stopped, and so is the clock."""

    def __init__(
        self,
        title: str,
        folder: Path,
        local: LocalRanks,
        remote: Sequence[RanksElsewhere],
        nvml: Nvml | None,
        lockstep: bool,
        hang_seconds: float,
    ) -> None:
        super().__init__(title, folder)
        self._local, self._remote, self._ranks = local, remote, RankGroup(local, remote)
        self._nvml, self._lockstep, self._hang_seconds = nvml, lockstep, hang_seconds
        self._phase = "waiting"
        self._seconds = self._sampled_at = 0.0
        self._turn_began: float | None = None
        self._paused_at: float | None = None

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._turn_began if self._turn_began else 0)

    def follow(self, workers: int, done: int = 0) -> None:
        """Starts to read the ranks' events, for the live display. `done` steps precede them."""
        files = [self.folder / f"events/rank-{rank}.jsonl" for rank in range(workers)]
        self.follower = Follower(files, self.last_step, self.untimed_steps, done)

    def train(self, steps: int, tick: Tick) -> None:
        if not self.has_steps_left:
            return
        steps = min(steps, self.last_step - self.steps_done)
        with self.turn(tick):
            self.ask(Train(steps), tick)
            self.steps_done += steps

    def kill(self) -> None:
        self._ranks.close()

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
        return self.follower.progress(self.title, phase, memory)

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
                self._pause_other_hosts(False)
                yield
                if self._lockstep:
                    self._pause_other_hosts(True)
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

    def _pause_other_hosts(self, paused: bool) -> None:
        for host in self._remote if self._lockstep and self.status == "running" else ():
            host.pause(paused)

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
            self.end("failed", f"the disk is full ({error.strerror or error}). {fix}", "disk_full")
