"""Runs on each host but the first: starts, samples and stops its ranks, and sends their files.

Interpreters, code, variables and data all come from the agent's own plan. The coordinator only says
which arm is next, and how far it goes.
"""

import base64
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.cluster import messages
from bench.cluster.connection import Connection, ConnectionLost
from bench.cluster.node import Node
from bench.cluster.remote_ranks import OUTPUTS, RUN_FILES
from bench.collect.nvml import Nvml
from bench.collect.sampler import Sampler
from bench.errors import BenchError, ExperimentError
from bench.launch import fork_server, interrupts
from bench.launch.arm import Plan
from bench.launch.local_ranks import LocalRanks, RankFailed
from bench.launch.runner_arm import PROBE_SETTINGS, RunnerArm
from bench.launch.scratch import ScratchFolder
from bench.redaction import hide
from bench.store.replay import pids_by_gpu
from bench.wire.events import EventFile
from bench.wire.messages import Failed, Idle, Message, RankRequest
from bench.wire.rank_config import RankConfig

_TICK_SECONDS = 1.0
_CHUNK_BYTES = 2**18


def serve(node: Node, make_plan: Callable[[], Plan], say: Callable[[str], None]) -> int:
    """Serves the coordinator until it exits, and returns its exit code."""
    connection = node.connect()
    try:
        try:
            plan, interface = make_plan(), node.interface_of(connection)
            answer = messages.HostPlan(essentials(plan), plan.host.model_dump())
        except BenchError as error:
            connection.send_last(messages.Exit(error.exit_code, hide(str(error))))
            raise
        with suppress(ConnectionLost):  # a coordinator that has exited has said why
            connection.send(answer)
        say(f"This is host {node.rank} of {node.nodes}. The results go to host 0.")
        with interrupts.handled(), interrupts.deferred():
            last = _Agent(connection, plan, node.rank, interface, say).serve()
    except ConnectionLost as error:
        raise ExperimentError(f"The ranks here have been ended, as {error}.") from None
    say(last.text)
    return last.code


def essentials(plan: Plan) -> dict[str, Any]:
    """Returns what must be equal on all hosts. Data and models are compared by content."""
    found: dict[str, Any] = {"arms": [arm.label for arm in plan.arms], "device": plan.device}
    for arm in RunnerArm.among(plan):
        job = arm.job
        own = {"stack": arm.stack, "workers": arm.workers, "env": plan.stored_env(arm)}
        own |= job.recipe.values() | job.task_settings.values() | plan.assets(job).contents
        own |= arm.options | arm.versions
        found |= {f"{key} of {arm.label}": value for key, value in own.items()}
    return found


class _Agent:
    def __init__(
        self, coordinator: Connection, plan: Plan, host: int, nic: str, say: Callable[[str], None]
    ) -> None:
        self.coordinator, self.plan, self.host, self.interface = coordinator, plan, host, nic
        self.say, self.nvml = say, Nvml.open() if plan.host.gpus else None
        self._relayed = False
        self.launches: dict[str, _HostLaunch] = {}

    def serve(self) -> messages.Exit:
        launches = self.launches
        try:
            while True:
                while message := self.next(0):
                    if isinstance(message, messages.Exit):
                        return message
                    if isinstance(message, messages.ForLaunch):
                        self._deliver(message.launch, message.message)
                sockets = [each for launch in launches.values() for each in launch.sockets]
                ready = select.select([self.coordinator.socket, *sockets], [], [], _TICK_SECONDS)[0]
                for launch in launches.values():
                    launch.attempt(launch.watch, ready)
        finally:
            for launch in launches.values():
                launch.close()

    def _deliver(self, name: str, message: Message) -> None:
        launches = self.launches

        def send(answer: Message) -> None:
            self.coordinator.send(messages.ForLaunch.of(name, answer))

        if isinstance(message, messages.StartRanks):
            launch = launches[name] = _HostLaunch(self, send, message)
            launch.attempt(launch.start)
        elif isinstance(message, messages.Close):
            if name in launches:  # else it ended before it began here
                launches[name].send_last_files()
                launches.pop(name).close()
            send(message)
        elif name in launches:
            launches[name].attempt(launches[name].handle, message)

    def next(self, seconds: float) -> Message | None:
        if interrupts.pending() and not self._relayed:
            self._relayed = True
            self.coordinator.send(messages.Interrupt())
        return self.coordinator.next(seconds)


class _HostLaunch:
    """This host's part of one launch."""

    def __init__(
        self, agent: _Agent, send: Callable[[Message], None], start: messages.StartRanks
    ) -> None:
        self._agent, self._send, self._start_message = agent, send, start
        self._scratch = ScratchFolder()
        self._folder = self._scratch.path
        self._ranks = LocalRanks(self._folder, Path(start.folder))
        self._began = self._ticked = time.monotonic()
        self._phase, self._failed = "startup", False
        self._paused_at: float | None = None
        self.sampler: Sampler | None = None
        self._sent: dict[str, int] = {}

    @property
    def sockets(self) -> list[Any]:
        return [] if self._failed else self._ranks.sockets

    def send_last_files(self) -> None:
        self._ranks.kill()
        self._send_files()

    def close(self) -> None:
        self._ranks.close()
        if self.sampler:
            self.sampler.close()
        self._scratch.cleanup()

    def start(self) -> None:
        agent, start = self._agent, self._start_message
        theirs = RankConfig(**start.config)
        (arm,) = (each for each in RunnerArm.among(agent.plan) if each.label == start.label)
        arm = arm.with_seed(theirs.job["seed"])
        arm = replace(arm, job=arm.job.changed("execution", threads=theirs.job["threads"]))
        if theirs.checkpoint and not Path(theirs.checkpoint).is_dir():
            raise RankFailed(
                f"there is no {theirs.checkpoint}. Share or copy the results folder to the same "
                "path on all hosts.",
                "host_lost",
            )
        plan = replace(agent.plan, mode="lockstep" if start.lockstep else "sequential")
        spec = arm.timed_spec(plan, "", None)
        # The coordinator has resolved `auto`, and a probe has settings of its own.
        settings = [*arm.job.execution.names(), *PROBE_SETTINGS]
        config = replace(
            spec.config,
            job=spec.config.job | {key: theirs.job[key] for key in settings if key in theirs.job},
            eval_folder=theirs.eval_folder and spec.config.eval_folder,
            probe=theirs.probe,
            checkpoint=theirs.checkpoint,
            steps_done=theirs.steps_done,
            profile=theirs.profile,
            profile_folder=str(self._folder),
            meeting=theirs.meeting | {"interface": agent.interface},
        )
        self._own_ranks = config.ranks_of(agent.host)
        if not config.forkable:
            fork_server.release()
        shared = Path(start.folder, "meeting")
        meeting_dir = shared if shared.is_dir() else None
        self._ranks.start(replace(spec, config=config), host=agent.host, meeting_dir=meeting_dir)
        samples = EventFile(self._folder / f"events/host-{agent.host}.jsonl")
        self.sampler = Sampler(samples, self._ranks.pids, agent.nvml, start.lockstep)

    def handle(self, message: Message) -> None:
        match message:
            case messages.EnterPhase(name):
                if self._phase == "startup" and self.sampler:
                    self.sampler.watch_gpus(pids_by_gpu(self._folder, self._own_ranks))
                self._phase = name
                self._sample()
            case messages.Pause(paused):
                self._pause(paused)
            case messages.Stacks(wanted):
                texts = self._ranks.stacks([int(rank) for rank in wanted])
                self._send(messages.Stacks({str(rank): text for rank, text in texts.items()}))
            case messages.Leave():
                self._ranks.leave()
                self._report_idle()
            case request if isinstance(request, RankRequest):
                self._ranks.send(request)

    def _pause(self, paused: bool) -> None:
        """The launch's clock and its count of energy stand still with its ranks."""
        if paused:
            self._ranks.stop()
        else:
            self._ranks.resume()
            self._began += time.monotonic() - (self._paused_at or time.monotonic())
        self._paused_at = time.monotonic() if paused else None
        if self.sampler:
            self.sampler.count_energy() if paused else self.sampler.begin_turn()

    def watch(self, ready: list[Any]) -> None:
        was_busy = self._ranks.busy
        try:
            self._ranks.receive(ready)
        except RankFailed as failure:
            if failure.cause == "error":
                time.sleep(0.1)  # its cause may be the death of a rank beside it
                self._ranks.check()
            raise
        if was_busy and not self._ranks.busy:
            self._report_idle()
        if not self._paused_at and time.monotonic() - self._ticked >= _TICK_SECONDS:
            self._ticked = time.monotonic()
            self._sample()
            self._send_files()
            self._send(messages.Progress(self._ranks.states()))

    def _sample(self) -> None:
        if self.sampler and self._ranks.pids:
            others = (each.sampler for each in self._agent.launches.values() if each is not self)
            seconds = time.monotonic() - self._began
            self.sampler.sample(seconds, self._phase, list(filter(None, others)))

    def _report_idle(self) -> None:
        self._send_files()
        for path in self._ranks.scratch.iterdir():
            if OUTPUTS.fullmatch(path.name):
                self._send_file(path, path.name, 0)
                path.unlink()
        self._send(Idle(self._ranks.problem))

    def attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._failed:
            return
        try:
            action(*arguments)
        except (RankFailed, BenchError, OSError) as error:
            self._failed = True
            self._agent.say(f"{self._start_message.title} failed: {hide(str(error))}")
            cause = error.cause if isinstance(error, RankFailed) else "host_lost"
            self._send(Failed(hide(str(error)), cause))

    def _send_files(self) -> None:
        for path in sorted(self._folder.rglob("*")):
            if RUN_FILES.fullmatch(name := str(path.relative_to(self._folder))):
                self._sent[name] = self._send_file(path, name, self._sent.get(name, 0))

    def _send_file(self, path: Path, name: str, offset: int) -> int:
        with path.open("rb") as file:
            file.seek(offset)
            while data := file.read(_CHUNK_BYTES):
                self._send(messages.FileChunk(name, offset, base64.b64encode(data).decode()))
                offset += len(data)
        return offset
