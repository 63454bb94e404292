"""Runs on host 0, and sends the experiment's requests to the agents on the other hosts."""

import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.cluster import agent
from bench.cluster.connection import Connection, ConnectionLost
from bench.cluster.messages import Exit, HostPlan, Interrupt
from bench.cluster.node import Node
from bench.cluster.remote_ranks import RemoteRanks
from bench.errors import BenchError, ExperimentError
from bench.exits import INTERRUPTED
from bench.launch import interrupts
from bench.launch.arm import Plan
from bench.launch.spec import LaunchSpec
from bench.redaction import hide
from bench.store.schema import Host
from bench.wire.messages import Message

_INCOMPLETE = "Not all runs completed. Host 0 has the results."


class Coordinator:
    """On a single host it has no agents, and its methods do nothing."""

    def __init__(self, agents: Sequence[Connection] = (), interface: str = "lo") -> None:
        self._agents, self._interface = agents, interface
        self._inboxes = {each: dict[str, deque[Message]]() for each in agents}
        self.all_completed = True
        """Decides the exit code of the agents."""

    def agree(self, plan: Plan) -> list[Host]:
        """Checks that every host has planned the same work, and returns the other hosts."""
        ours, hosts = agent.essentials(plan) if self._agents else {}, []
        for each in self._agents:
            if isinstance(answer := self._next(each, None), Exit):
                raise BenchError(f"On {each.name}: {answer.text}")
            assert isinstance(answer, HostPlan)
            theirs = answer.essentials
            for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                raise BenchError(
                    f"The hosts differ in {key}: {ours.get(key)} on host 0, {theirs.get(key)} on "
                    f"{each.name}. Give them the same command, packages, data and kind of device."
                )
            hosts.append(Host.model_validate(answer.host))
        return hosts

    def require_all(self) -> None:
        """Raises if a host has been lost since the last launch."""
        for each in self._agents:
            while self._next(each, 0):
                pass

    def with_rendezvous(self, spec: LaunchSpec) -> LaunchSpec:
        """Adds the address at which the launch's ranks find each other."""
        address = self._agents[0].socket.getsockname()[0]
        with socket.create_server((address, 0)) as free:
            meeting = {"address": address, "port": free.getsockname()[1]}
        meeting |= {"interface": self._interface, "hosts": spec.hosts}
        return replace(spec, config=replace(spec.config, meeting=meeting))

    def ranks(self, spec: LaunchSpec, folder: Path, scratch: Path) -> list[RemoteRanks]:
        used = self._agents[: spec.hosts - 1]
        return [RemoteRanks(each, self._inboxes[each], folder, scratch) for each in used]

    def _next(self, connection: Connection, seconds: float | None) -> Message | None:
        try:
            while isinstance(message := connection.next(seconds), Interrupt):
                interrupts.request()
        except ConnectionLost as error:
            raise ExperimentError(
                f"The experiment cannot go on, as {error}. When it is back, run `bench resume` on "
                "all hosts."
            ) from None
        return message


@contextmanager
def coordinating(
    node: Node, make_plan: Callable[[], Plan], say: Callable[[str], None]
) -> Iterator[Coordinator]:
    """Only host 0 enters the block. The others serve as its agents, and exit with its exit code."""
    if node.rank:
        sys.exit(agent.serve(node, make_plan, say))
    if node.nodes == 1:
        yield Coordinator()
        return
    agents, last = node.accept_agents(say), Exit(1, "Host 0 has failed. Its output says why.")
    try:
        yield (coordinator := Coordinator(agents, node.interface_of(agents[0])))
        done = Exit(0, "Done. Host 0 has the results.")
        last = done if coordinator.all_completed else Exit(1, _INCOMPLETE)
    except BenchError as error:
        last = Exit(error.exit_code, hide(str(error)))
        raise
    except KeyboardInterrupt:
        last = Exit(INTERRUPTED, _INCOMPLETE)
        raise
    finally:
        for each in agents:
            each.send_last(last)
