"""A live run of a user's script, from its launch to the step at which bench ends it."""

import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from bench import units
from bench.collect.nvml import Nvml
from bench.collect.sampler import Sampler
from bench.launch.local_ranks import RankFailed
from bench.launch.paced_run import STARTUP_SECONDS, PacedRun
from bench.launch.program import Program
from bench.launch.protection import Protection
from bench.launch.rank_group import Tick
from bench.launch.script_ranks import ScriptRanks
from bench.store.events import RankEvents
from bench.store.replay import pids_by_gpu, read_events
from bench.wire.events import EventFile, Peaks
from bench.wire.messages import Proceed, RankRequest
from bench.wire.observed import ObserverConfig

_MOST_TRACING = 0.01
_SLOWED_BY_TRACING = (
    "The script opens many files while it trains. Here bench can protect your files only by "
    "tracing each such call, which took over 1% of the time, so the script may be faster than "
    "this. Measure it where user namespaces are allowed, or with --allow writes."
)


@dataclass(frozen=True)
class ScriptLaunch:
    title: str
    program: Program
    config: ObserverConfig
    variables: Mapping[str, str]
    last_step: int
    untimed_steps: int
    hang_seconds: float | None
    protection: Protection
    say: Callable[[str], None]


class ScriptRun(PacedRun):
    """The first step is part of start-up, since only a step shows which processes are ranks."""

    saves_checkpoints = True

    def __init__(self, launch: ScriptLaunch, folder: Path, nvml: Nvml | None, lockstep: bool):
        self.script = ScriptRanks(folder, launch.program, launch.protection)
        hang_seconds = launch.hang_seconds or STARTUP_SECONDS
        super().__init__(launch.title, folder, self.script, [], nvml, lockstep, hang_seconds)
        self._launch, self._has_ended = launch, False
        self._had_bystanders = False
        self._timed_seconds = self._tracing_seconds = 0.0
        self.last_step, self.untimed_steps = launch.last_step, launch.untimed_steps

    @property
    def rank_events(self) -> list[RankEvents]:
        return read_events(self.folder, self.script.workers).ranks

    @property
    def had_helpers(self) -> bool:
        return self._had_bystanders or any(rank.helped for rank in self.rank_events)

    def start(self, tick: Tick) -> None:
        launch, script = self._launch, self.script
        others = [each.script for each in self.siblings if isinstance(each, ScriptRun)]
        taken = {port for other in others for port in other.listening_ports()}
        config = replace(launch.config, moved_ports=_free_ports_for(taken))
        with self.turn(tick):
            self.enter("startup")
            script.launch(config, launch.variables)
            script.await_first_step(tick, self._hang_seconds)
            self._had_bystanders = script.has_bystanders()
            samples = EventFile(self.folder / "events/host-0.jsonl")
            self.sampler = Sampler(
                samples, script.pids, self._nvml, self._lockstep, script.tree.members
            )
            self.sampler.watch_gpus(pids_by_gpu(self.folder, range(script.workers)))
            self.steps_done = 1
            self.follow(script.workers)
            self.enter("training")

    def train(self, steps: int, tick: Tick) -> None:
        began, traced = self.seconds, self.script.tracing_seconds()
        super().train(steps, tick)
        if self.steps_done > self.untimed_steps and not self._has_ended:
            self._timed_seconds += self.seconds - began
            self._tracing_seconds += self.script.tracing_seconds() - traced

    def ask(self, request: RankRequest, tick: Tick) -> None:
        script = self.script
        try:
            super().ask(request, tick)
            while script.ended and script.sockets:  # a rank with more rows has more steps
                super().ask(request, tick)
        except RankFailed as failure:
            ending = f"\n{script.ending()}" if failure.cause == "hang" else ""
            raise RankFailed(f"{failure}{ending}", failure.cause) from None
        if script.ended:
            self._has_ended, self.last_step = True, 0
            self.enter("shutdown")
            if remark := script.await_exit(tick, self._hang_seconds):
                self.events.write("note", text=remark)
            self._complete_events()

    def save(self, tick: Tick) -> None:
        """Lets the script finish any checkpoint that it is writing in the background."""
        if self.status == "running" and not self._has_ended:
            with self.turn(tick):
                self.enter("shutdown")
                self._sample()
                self._had_bystanders |= self.script.has_bystanders()
                self.ask(Proceed(), tick)

    def finish(self, tick: Tick) -> None:
        self.save(tick)
        if self.status == "running" and self._tracing_seconds > _MOST_TRACING * self._timed_seconds:
            self.events.write("note", text=_SLOWED_BY_TRACING)
        has_fewer_steps = self.steps_done < self._launch.last_step
        if self.status == "running" and not self._has_ended and has_fewer_steps:
            self.events.write("cut_short")
        self.end("completed")

    def kill(self) -> None:
        script, launch = self.script, self._launch
        script.kill()
        places, services = script.changed_places, script.services_held_back()
        if line := launch.protection.held_back(launch.title, places, services):
            launch.say(line)
        super().kill()

    def outcome(self) -> str:
        early = f". The script ended by itself after {units.count(self.progress().steps, 'step')}"
        return super().outcome() + early * (self._has_ended and not self.error)

    def _complete_events(self) -> None:
        """A rank that leaves by `os._exit` has no chance to write its peak memory."""
        ranks = self.rank_events
        for number in (number for number, rank in enumerate(ranks) if not rank.peaks):
            file = EventFile(self.folder / f"events/rank-{number}.jsonl")
            file.record(Peaks(None, None, None))
            file.close()


def _free_ports_for(taken: set[int]) -> dict[str, int]:
    moved = {}
    with ExitStack() as held:
        for port in taken:
            (spare := held.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            moved[str(port)] = spare.getsockname()[1]
    return moved
