"""A host that does not lead: it starts, samples and stops its own ranks, and sends what they write.

Interpreters, code, variables and data all come from its own plan. The leader only says which arm
is next, and how far it goes.
"""

import base64
import select
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.cluster.connection import Connection, ConnectionLost, Message
from bench.cluster.coordinator import essentials
from bench.cluster.node import Node
from bench.cluster.remote_ranks import OUTPUTS, RUN_FILES
from bench.collect.nvml import Nvml
from bench.collect.sampler import Sampler
from bench.errors import BenchError, ExperimentError
from bench.launch import fork_server, interrupts, runner_arm
from bench.launch.controls import controls_for
from bench.launch.local_ranks import RankFailed, Ranks
from bench.launch.plan import Plan
from bench.planning import assets
from bench.store.replay import pids_by_gpu
from bench.wire.events import EventFile
from bench.wire.rank_config import RankConfig

_TICK_SECONDS = 1.0
_CHUNK_BYTES = 2**18


def serve(member: Node, make_plan: Callable[[], Plan], say: Callable[[str], None]) -> int:
    """Until the leader ends. Gives its exit code."""
    line = member.report()
    try:
        try:
            plan, interface = make_plan(), member.interface_of(line)
            facts = {"essentials": essentials(plan), "host": plan.host.model_dump()}
        except BenchError as error:
            line.part("refusal", text=str(error))
            raise
        with suppress(ConnectionLost):  # a leader that has ended meanwhile has left word of why
            line.send("plan", **facts)
        say(f"This is host {member.node} of {member.nodes}. The results go to host 0.")
        with interrupts.handled(), interrupts.deferred():
            farewell = _Agent(line, plan, member.node, interface, say).serve()
    except ConnectionLost as error:
        raise ExperimentError(f"The ranks here have been ended, as {error}.") from None
    say(farewell["text"])
    return int(farewell["code"])


class _Agent:
    def __init__(
        self, line: Connection, plan: Plan, node: int, interface: str, say: Callable[[str], None]
    ) -> None:
        self.line, self.plan, self.node, self.interface = line, plan, node, interface
        self.say = say
        self.nvml = Nvml.open() if plan.host.gpus else None
        self._relayed = False

    def serve(self) -> Message:
        while True:
            message = self.next(_TICK_SECONDS)
            if message and message["kind"] == "close":  # of a launch that ended before it began
                self.line.send("close")
            if message and message["kind"] == "launch":
                with tempfile.TemporaryDirectory(prefix="bench-") as folder:
                    message = _Share(self, Path(folder), message).serve()
            if message and message["kind"] == "end":
                return message

    def next(self, seconds: float) -> Message | None:
        if interrupts.pending() and not self._relayed:
            self._relayed = True
            self.line.send("interrupt")
        return self.line.next(seconds)


class _Share:
    """This host's part of one launch."""

    def __init__(self, agent: _Agent, folder: Path, ticket: Message) -> None:
        self._agent, self._line, self._folder, self._ticket = agent, agent.line, folder, ticket
        self._ranks = Ranks(folder, Path(ticket["folder"]))
        self._began = self._ticked = time.monotonic()
        self._phase, self._failed = "startup", False
        self._sampler: Sampler | None = None
        self._sent: dict[str, int] = {}

    def serve(self) -> Message:
        """Gives the message that ended it."""
        try:
            self._attempt(self._start)
            while True:
                while message := self._agent.next(0):
                    if message["kind"] == "close":
                        self._ranks.kill()
                        self._send_files()
                        self._line.send("close")
                    if message["kind"] in ("close", "end"):
                        return message
                    self._attempt(self._obey, message)
                lines = [] if self._failed else self._ranks.lines
                ready = select.select([self._line.socket, *lines], [], [], _TICK_SECONDS)[0]
                self._attempt(self._watch, ready)
        finally:
            self._ranks.close()
            if self._sampler:
                self._sampler.close()

    def _start(self) -> None:
        plan, theirs = self._agent.plan, RankConfig(**self._ticket["order"])
        (arm,) = (each for each in plan.arms if each.label == self._ticket["label"])
        arm = arm.with_seed(theirs.job["seed"])
        execution = arm.job.execution.model_copy(update={"threads": theirs.job["threads"]})
        arm = replace(arm, job=replace(arm.job, execution=execution))
        own = runner_arm.order_for(arm, plan, assets.prepare(arm.job), bool(theirs.eval_folder))
        if theirs.checkpoint and not Path(theirs.checkpoint).is_dir():
            raise RankFailed(
                f"there is no {theirs.checkpoint}. Share or copy the results folder to the same "
                "path on all hosts.",
                "host_lost",
            )
        # The leader has resolved `auto`, and a probe has settings of its own.
        settings = [*execution.names(), *runner_arm.PROBE_SETTINGS]
        config = replace(
            own,
            job=own.job | {key: theirs.job[key] for key in settings if key in theirs.job},
            probe=theirs.probe,
            checkpoint=theirs.checkpoint,
            steps_done=theirs.steps_done,
            trace_folder=theirs.trace_folder and str(self._folder),
            meeting=theirs.meeting | {"interface": self._agent.interface},
        )
        self._own_ranks = config.ranks_of(self._agent.node)
        if not config.forkable:
            fork_server.release()
        shared = Path(self._ticket["folder"], "meeting")
        self._ranks.start(
            config,
            arm.environment,
            controls_for(arm, plan),
            host=self._agent.node,
            meeting_dir=shared if shared.is_dir() else None,
        )
        samples = EventFile(self._folder / f"events/host-{self._agent.node}.jsonl")
        self._sampler = Sampler(samples, self._ranks.pids, self._agent.nvml, shares_devices=False)

    def _obey(self, message: Message) -> None:
        match message["kind"]:
            case "request":
                self._ranks.send(message["request"])
            case "phase":
                if self._phase == "startup" and self._sampler:
                    self._sampler.watch_gpus(pids_by_gpu(self._folder, self._own_ranks))
                self._phase = message["name"]
                self._sample()
            case "stacks":
                self._line.send("stacks", texts=self._ranks.stacks(message["ranks"]))
            case "leave":
                self._ranks.leave()
                self._report_idle()

    def _watch(self, ready: list[Any]) -> None:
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
        if time.monotonic() - self._ticked >= _TICK_SECONDS:
            self._ticked = time.monotonic()
            self._sample()
            self._send_files()
            self._line.send("heartbeats", heartbeats=self._ranks.heartbeats())

    def _sample(self) -> None:
        if self._sampler and self._ranks.pids:
            self._sampler.sample(time.monotonic() - self._began, self._phase, [])

    def _report_idle(self) -> None:
        self._send_files()
        for path in self._ranks.scratch.iterdir():
            if OUTPUTS.fullmatch(path.name):
                self._send_file(path, path.name, 0)
                path.unlink()
        self._line.send("idle", problem=self._ranks.problem)

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._failed:
            return
        try:
            action(*arguments)
        except (RankFailed, BenchError, OSError) as error:
            self._failed = True
            cause = error.cause if isinstance(error, RankFailed) else "host_lost"
            self._agent.say(f"{self._ticket['title']} failed: {error}")
            self._line.send("failed", error=str(error), cause=cause)

    def _send_files(self) -> None:
        for path in sorted(self._folder.rglob("*")):
            if RUN_FILES.fullmatch(name := str(path.relative_to(self._folder))):
                self._sent[name] = self._send_file(path, name, self._sent.get(name, 0))

    def _send_file(self, path: Path, name: str, offset: int) -> int:
        with path.open("rb") as file:
            file.seek(offset)
            while data := file.read(_CHUNK_BYTES):
                self._line.send(
                    "file", name=name, offset=offset, data=base64.b64encode(data).decode()
                )
                offset += len(data)
        return offset
