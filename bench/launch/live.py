"""One run while it lives: its phases, its clock, its samples and how it ends."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.collect.nvml import Nvml
from bench.collect.progress import Follower, RunProgress
from bench.collect.sampler import Sampler
from bench.launch.controls import Controls
from bench.launch.environment import Environment
from bench.launch.ranks import RankFailed, Ranks
from bench.store.replay import pack, read_events
from bench.store.schema import Status
from bench.worker.events import EventFile
from bench.worker.order import Order

_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Launch:
    title: str
    order: Order
    environment: Environment
    controls: Controls
    steps: int
    untimed_steps: int
    score: Callable[[list[Path], Path], dict[str, float]] | None
    """Takes the ranks' evaluation outputs and the run folder."""


class LiveRun:
    """Each public step is one turn. Between turns the ranks are stopped and the clock is too."""

    def __init__(self, launch: Launch, folder: Path, nvml: Nvml | None, lockstep: bool) -> None:
        self.launch, self.folder = launch, folder
        self.status: Status = "running"
        self.error: str | None = None
        self.steps_done = 0
        self._nvml, self._lockstep = nvml, lockstep
        self._ranks = Ranks(folder)
        self._events = EventFile(folder / "events/launcher.jsonl")
        self._sampler: Sampler | None = None
        files = [folder / f"events/rank-{rank}.jsonl" for rank in range(launch.order.workers)]
        self._follower = Follower(files, launch.steps, launch.untimed_steps)
        self._phase = "waiting"
        self._seconds = self._sampled_at = 0.0
        self._turn_began: float | None = None
        self._paused_at: float | None = None

    @property
    def seconds(self) -> float:
        """Since launch, less pauses."""
        return self._seconds + (time.monotonic() - self._turn_began if self._turn_began else 0)

    def start(self, tick: Callable[[], None]) -> None:
        with self._turn(tick):
            self._enter("startup")
            self._ranks.start(self.launch.order, self.launch.environment, self.launch.controls)
            samples = EventFile(self.folder / "events/host-0.jsonl")
            self._sampler = Sampler(samples, self._ranks.pids, self._nvml, self._lockstep)
            self._ranks.wait(tick)
            self._sampler.watch_gpus(self._pids_by_gpu())
            self._enter("training")

    def train(self, steps: int, tick: Callable[[], None]) -> None:
        steps = min(steps, self.launch.steps - self.steps_done)
        if self.status != "running" or not steps:
            return
        with self._turn(tick):
            self._ranks.grant(steps)
            self._ranks.wait(tick)
            self.steps_done += steps

    def finish(self, tick: Callable[[], None], siblings: Sequence["LiveRun"]) -> None:
        if self.status != "running":
            return
        with self._turn(tick):
            self._enter("evaluation" if self.launch.score else "shutdown")
            self._ranks.grant(0)
            self._ranks.wait(tick)
            self.sample(siblings, force=True)
            if self.launch.score:
                self._score(self.launch.score)
                self._enter("shutdown")
            self._ranks.grant(0)
            self._ranks.wait_for_exit()
            self.end("completed")

    def sample(self, siblings: Sequence["LiveRun"], force: bool = False) -> None:
        due = force or self.seconds - self._sampled_at >= _SAMPLE_SECONDS
        if due and self._sampler and self._turn_began and self.status == "running":
            self._sampled_at = self.seconds
            alive = [run._sampler for run in siblings if run._sampler and run.status == "running"]
            self._sampler.sample(self.seconds, self._phase, alive)

    def check(self) -> None:
        """Notice a rank that died while this run was waiting for its turn."""
        if self.status == "running" and not self._turn_began:
            try:
                self._ranks.check()
            except RankFailed as error:
                self.end("failed", str(error))

    def end(self, status: Status, error: str | None = None) -> None:
        if self.status != "running":
            return
        self.status, self.error = status, error
        try:
            self._events.write("end", status=status, error=error, t=round(self.seconds, 4))
        finally:
            self._ranks.close()
            self._events.close()
            if self._sampler:
                self._sampler.close()
        pack(self.folder)

    def progress(self) -> RunProgress:
        memory = self._sampler.largest_memory_bytes if self._sampler else None
        phase = self._phase if self.status == "running" else self.status
        return self._follower.progress(self.launch.title, phase, memory)

    @contextmanager
    def _turn(self, tick: Callable[[], None]) -> Iterator[None]:
        began = time.monotonic()
        if self._paused_at and not self._lockstep:
            began = self._paused_at  # no other arm ran meanwhile, so the time is this run's
        elif self._paused_at:
            pause = round(began - self._paused_at, 4)
            self._events.write("pause", t=round(self._seconds, 4), seconds=pause)
        if self._sampler:
            self._sampler.begin_turn()
        self._turn_began = began
        try:
            self._ranks.resume()
            yield
            if self._lockstep:
                self._ranks.stop()
        except RankFailed as error:
            self.end("failed", str(error))
        finally:
            self._paused_at = time.monotonic()
            if self._sampler and self.status == "running":
                self._sampler.count_energy()
                tick()
            self._seconds += self._paused_at - began
            self._turn_began = None

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self._events.write("phase", name=phase, t=round(self.seconds, 4))

    def _score(self, score: Callable[[list[Path], Path], dict[str, float]]) -> None:
        outputs = sorted(self._ranks.scratch.glob("evaluation-*.npy"))
        try:
            self._events.write("quality", scores=score(outputs, self.folder))
        except ValueError as error:
            raise RankFailed(f"evaluation: {error}") from None

    def _pids_by_gpu(self) -> dict[str, list[int]]:
        pids: dict[str, list[int]] = {}
        for rank in read_events(self.folder, self.launch.order.workers).ranks:
            if rank.start and rank.start.gpu_uuid:
                pids.setdefault(rank.start.gpu_uuid, []).append(rank.start.pid)
        return pids
