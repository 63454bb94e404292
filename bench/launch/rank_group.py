"""Waits for all ranks of one launch, on whichever hosts, and finds the one that failed first."""

import select
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from socket import socket
from typing import Any, Protocol

from bench import units
from bench.launch.local_ranks import LocalRanks, RankFailed, RankState
from bench.launch.spec import LaunchSpec
from bench.wire.messages import RankRequest

Tick = Callable[[], None]
"""Is called regularly while bench waits, to take samples and to redraw the display."""

_TICK_SECONDS = 1.0
_BLAME_SECONDS = {False: 0.1, True: 1.5}
"""How long a failure waits for news of its cause, on one host and across several."""


class RanksElsewhere(Protocol):
    """Another host's ranks. The members that LocalRanks also has mean the same here."""

    busy: bool
    problem: str | None
    sockets: list[socket]

    def start(self, spec: LaunchSpec) -> None: ...
    def enter(self, phase: str) -> None: ...
    def pause(self, paused: bool) -> None: ...
    def send(self, request: RankRequest) -> None: ...
    def receive(self, ready: Collection[Any]) -> None: ...
    def states(self) -> list[RankState]: ...
    def stacks(self, first: Sequence[int]) -> dict[int, str]: ...
    def leave(self) -> None: ...
    def close(self) -> None: ...


class OtherHosts(Protocol):
    """What a launch needs of bench.cluster."""

    def ranks(self, spec: LaunchSpec, folder: Path, scratch: Path) -> Sequence[RanksElsewhere]: ...
    def with_rendezvous(self, spec: LaunchSpec) -> LaunchSpec: ...


class RankGroup:
    def __init__(self, local: LocalRanks, remote: Sequence[RanksElsewhere] = ()) -> None:
        self._local, self._remote = local, remote
        self._hosts: list[LocalRanks | RanksElsewhere] = [local, *remote]

    def ask(self, request: RankRequest, tick: Tick, hang_seconds: float) -> str | None:
        """Returns why a rank could not meet the request, if one could not."""
        for host in reversed(self._hosts):  # the remote ones first, since they take longer to hear
            host.send(request)
        self.wait(tick, hang_seconds)
        return next((host.problem for host in self._hosts if host.problem), None)

    def wait(self, tick: Tick, hang_seconds: float) -> None:
        """Return when every rank is idle. `tick` is called about once a second meanwhile."""
        ticked, still, states = time.monotonic(), 0.0, list[RankState]()
        while any(host.busy for host in self._hosts):
            self._listen(_TICK_SECONDS)
            if (passed := time.monotonic() - ticked) < _TICK_SECONDS:
                continue
            ticked, earlier = time.monotonic(), states
            states = [state for host in self._hosts for state in host.states()]
            # Time for which bench itself was suspended is no rank's fault.
            still = still + min(passed, 2 * _TICK_SECONDS) if states == earlier else 0
            if still > hang_seconds:
                raise self._hang(states, hang_seconds)
            tick()

    def leave(self, hang_seconds: float) -> None:
        for host in self._remote:
            host.leave()
        self._local.leave()
        self.wait(lambda: None, hang_seconds)

    def close(self) -> None:
        self._local.close()
        for host in self._remote:
            host.close()

    def _listen(self, seconds: float) -> None:
        sockets = [each for host in self._hosts for each in host.sockets]
        ready = select.select(sockets, [], [], seconds)[0]
        try:
            for host in self._hosts:
                host.receive(ready)
        except RankFailed as failure:
            raise self._root_cause(failure) from None

    def _root_cause(self, failure: RankFailed) -> RankFailed:
        """Listens a little longer, since a killed rank's peers may report their errors first."""
        deadline = time.monotonic() + _BLAME_SECONDS[bool(self._remote)]
        while failure.cause == "error" and time.monotonic() < deadline:
            ready = select.select([host.sockets[0] for host in self._remote], [], [], 0.05)[0]
            for host in self._hosts:
                try:
                    host.receive(ready)
                except RankFailed as other:
                    failure = other if failure.cause == "error" != other.cause else failure
        return failure

    def _hang(self, states: Sequence[RankState], seconds: float) -> RankFailed:
        least = min((state.beats for state in states), default=0)
        stopped = [state.rank for state in states if state.stopped]
        ranks = stopped or [state.rank for state in states if state.beats == least]
        stacks = {rank: text for host in self._hosts for rank, text in host.stacks(ranks).items()}
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
        shown = next(iter(stacks), None)
        return RankFailed(
            f"{who} hung: {'stopped by a signal, with ' if stopped else ''}no progress for "
            f"{units.duration(seconds)}. If that is only slow, raise hang_seconds. The logs have "
            "every rank's stack."
            + (
                "" if shown is None else f" That of rank {shown}, innermost first:\n{stacks[shown]}"
            ),
            "hang",
        )
