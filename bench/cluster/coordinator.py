"""The leader's hold on the other hosts. On one host it has nobody to tell."""

import dataclasses
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.cluster.connection import Connection, ConnectionLost, Message
from bench.cluster.node import Node
from bench.cluster.remote_ranks import RemoteRanks
from bench.errors import BenchError, ExperimentError
from bench.launch import interrupts
from bench.launch.plan import Plan
from bench.launch.spec import LaunchSpec
from bench.planning import assets
from bench.store.schema import Host
from bench.wire.rank_config import RankConfig


class Coordinator:
    def __init__(self, lines: Sequence[Connection] = (), interface: str = "lo") -> None:
        self._lines, self._interface = lines, interface
        self.others: list[Host] = []

    def agree(self, plan: Plan) -> None:
        """Every host plans and prepares for itself. They must have come to the same work."""
        ours = essentials(plan) if self._lines else {}
        self.others = []
        for line in self._lines:
            with self._present():
                while (answer := line.next(None) or {})["kind"] == "interrupt":
                    interrupts.request()
            if answer["kind"] == "refusal":
                raise BenchError(f"On {line.name}: {answer['text']}")
            theirs = answer["essentials"]
            if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                key = differing[0]
                raise BenchError(
                    f"The hosts differ in {key}: {ours.get(key)} on host 0, {theirs.get(key)} on "
                    f"{line.name}. Give them the same command, packages, data and kind of device."
                )
            self.others.append(Host.model_validate(answer["host"]))

    def require_all(self) -> None:
        """Between launches."""
        for line in self._lines:
            with self._present():
                while message := line.next():
                    if message["kind"] == "interrupt":
                        interrupts.request()

    def meeting(self, launch: LaunchSpec) -> RankConfig:
        """The launch's order, with the way for its ranks to find each other."""
        if launch.hosts == 1:
            return launch.config
        address = self._lines[0].socket.getsockname()[0]
        with socket.create_server((address, 0)) as free:
            meeting = {"address": address, "port": free.getsockname()[1]}
        meeting |= {"interface": self._interface, "hosts": launch.hosts}
        return dataclasses.replace(launch.config, meeting=meeting)

    def remote_ranks(self, launch: LaunchSpec, folder: Path, scratch: Path) -> list[RemoteRanks]:
        return [RemoteRanks(line, folder, scratch) for line in self._lines[: launch.hosts - 1]]

    @contextmanager
    def _present(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as error:
            raise ExperimentError(
                f"The experiment cannot go on, as {error}. When it is back, run `bench resume` on "
                "all hosts."
            ) from None


@contextmanager
def led(member: Node | None) -> Iterator[Coordinator]:
    """However the leader ends, the others end with it, with its exit code."""
    if not member or member.nodes == 1:
        yield Coordinator()
        return
    lines = member.gather()
    farewell: Message = {"code": 1, "text": "Host 0 has failed. Its output says why."}
    try:
        yield Coordinator(lines, member.interface_of(lines[0]))
        farewell = {"code": 0, "text": "Done. Host 0 has the results."}
    except BenchError as error:
        farewell = {"code": error.exit_code, "text": str(error)}
        raise
    except SystemExit as ending:
        farewell = {"code": ending.code, "text": "Not all runs completed. Host 0 has the results."}
        raise
    finally:
        for line in lines:
            line.part("end", **farewell)


def essentials(plan: Plan) -> dict[str, Any]:
    """What must be alike on all hosts, with data and models by content."""
    found: dict[str, Any] = {"arms": [arm.label for arm in plan.arms], "device": plan.device}
    for arm in plan.arms:
        job = arm.job
        work = job.recipe.values() | job.task_settings.values() | assets.prepare(job).contents
        own = {"stack": arm.stack, "workers": arm.workers, "env": plan.stored_env(arm)}
        own |= work | arm.options | arm.versions
        found |= {f"{key} of {arm.label}": value for key, value in own.items()}
    return found
