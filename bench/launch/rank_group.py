"""All ranks of one launch, on whichever hosts: wait for them, and find the one that is to blame."""

import select
import time
from collections.abc import Callable, Sequence
from typing import Any

from bench import units
from bench.cluster.remote_ranks import RemoteRanks
from bench.launch.local_ranks import Heartbeat, RankFailed, Ranks

_TICK_SECONDS = 1.0
_BLAME_SECONDS = {False: 0.1, True: 1.5}
"""How long a failure waits for news of its cause, on one host and across several."""


class RankGroup:
    def __init__(self, local: Ranks, remote: Sequence[RemoteRanks] = ()) -> None:
        self._local, self._remote = local, remote
        self._sites: list[Ranks | RemoteRanks] = [local, *remote]

    def ask(
        self, request: int | list[Any], tick: Callable[[], None], hang_seconds: float
    ) -> str | None:
        """Gives what kept a rank from the errand, if anything."""
        for site in reversed(self._sites):  # the far ones first
            site.send(request)
        self.wait(tick, hang_seconds)
        return next((site.problem for site in self._sites if site.problem), None)

    def wait(self, tick: Callable[[], None], hang_seconds: float) -> None:
        """Return when every rank is idle. `tick` is called about once a second meanwhile."""
        ticked, still, heartbeats = time.monotonic(), 0.0, list[Heartbeat]()
        while any(site.busy for site in self._sites):
            self._listen(_TICK_SECONDS)
            if (passed := time.monotonic() - ticked) < _TICK_SECONDS:
                continue
            ticked, earlier = time.monotonic(), heartbeats
            heartbeats = [heartbeat for site in self._sites for heartbeat in site.heartbeats()]
            # Time for which bench itself was suspended is no rank's fault.
            still = still + min(passed, 2 * _TICK_SECONDS) if heartbeats == earlier else 0
            if still > hang_seconds:
                raise self._hang(heartbeats, hang_seconds)
            tick()

    def leave(self, hang_seconds: float) -> None:
        for site in self._remote:
            site.leave()
        self._local.leave()
        self.wait(lambda: None, hang_seconds)

    def close(self) -> None:
        self._local.close()
        for site in self._remote:
            site.close()

    def _listen(self, seconds: float) -> None:
        lines = [line for site in self._sites for line in site.lines]
        ready = select.select(lines, [], [], seconds)[0]
        try:
            for site in self._sites:
                site.receive(ready)
        except RankFailed as failure:
            raise self._root_of(failure) from None

    def _root_of(self, failure: RankFailed) -> RankFailed:
        """The peers of a rank that was killed may report their broken connections first."""
        deadline = time.monotonic() + _BLAME_SECONDS[bool(self._remote)]
        while failure.cause == "error" and time.monotonic() < deadline:
            ready = select.select([site.lines[0] for site in self._remote], [], [], 0.05)[0]
            for site in self._sites:
                try:
                    site.receive(ready)
                except RankFailed as other:
                    failure = other if failure.cause == "error" != other.cause else failure
        return failure

    def _hang(self, heartbeats: Sequence[Heartbeat], seconds: float) -> RankFailed:
        least = min((heartbeat.beats for heartbeat in heartbeats), default=0)
        stopped = [heartbeat.rank for heartbeat in heartbeats if heartbeat.stopped]
        ranks = stopped or [heartbeat.rank for heartbeat in heartbeats if heartbeat.beats == least]
        stacks = {rank: text for site in self._sites for rank, text in site.stacks(ranks).items()}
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
