"""Join the ranks' step events into the whole job's steps. Every speed figure starts here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.store.events import STEP, RankEvents

PARTS = ("data", "forward_backward", "optimizer", "other")
_SUMMED = ("samples", "tokens", "padded_tokens", "loss", "flops")
_ETA_WINDOW = 50


@dataclass(frozen=True)
class Steps:
    """The steps that every rank finished."""

    table: NDArray[Any]
    """Counts, loss and digest are summed over the ranks, and times are the slowest rank's.
    Communication is the shortest wait of any rank, since the others also waited for that rank."""
    seconds: NDArray[np.float64]
    untimed: int
    restarts: Sequence[int] = ()
    """The steps after which a new launch took over, with a warm-up of its own."""
    interrupted: Sequence[int] = ()
    """The steps in which a script evaluated or saved. Its other ranks may have waited for that."""

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def timed(self) -> NDArray[np.bool_]:
        """Marks the steps that count towards speed."""
        warm = np.arange(len(self)) >= self.untimed
        again = warm.copy()
        for step in self.restarts:
            again[step : step + self.untimed] = False
        again = again if again.any() else warm
        undisturbed = again & ~np.isin(self.table["step"], self.interrupted)
        return undisturbed if undisturbed.any() else again

    @property
    def timed_seconds(self) -> float:
        return float(self.seconds[self.timed].sum())

    def rate(self, count: str) -> float | None:
        """Divides the total work by the total time, after warm-up."""
        total = float(self.table[count][self.timed].sum())
        return total / self.timed_seconds if total and self.timed_seconds > 0 else None

    @property
    def mean_seconds(self) -> float | None:
        return self.timed_seconds / int(self.timed.sum()) if self.timed.any() else None

    def eta_seconds(self, total_steps: int) -> NDArray[np.float64]:
        """Estimates the time left after each step, at the pace of the last 50 after warm-up."""
        done = np.arange(1, len(self) + 1)
        window = np.maximum(done - _ETA_WINDOW, self.untimed)
        first = np.where(done > self.untimed, window, done - 1)
        elapsed = np.concatenate([[0.0], self.seconds.cumsum()])
        eta: NDArray[np.float64] = (elapsed[done] - elapsed[first]) / (done - first)
        return eta * (total_steps - done)


def join_ranks(
    ranks: Sequence[RankEvents], untimed: int = 0, restarts: Sequence[int] = ()
) -> Steps:
    """Joins the ranks' steps, so that each turn lasts as long as its slowest rank took. Taking the
    slowest rank step by step would count one wait twice: a rank that ends a step late makes its
    peers wait in the next one."""
    count = min((_unbroken(rank.steps) for rank in ranks), default=0)
    if not count:
        return Steps(np.empty(0, STEP), np.empty(0), untimed)

    def each(name: str) -> NDArray[Any]:
        return np.array([rank.steps[name][:count] for rank in ranks])

    table, parts = ranks[0].steps[:count].copy(), {part: each(f"{part}_seconds") for part in PARTS}
    seconds = np.sum(list(parts.values()), axis=0)
    _, starts, turn_of = np.unique(table["turn"], return_index=True, return_inverse=True)
    slowest = np.add.reduceat(seconds, starts, axis=1).argmax(0)[turn_of], np.arange(count)
    for part, values in parts.items():
        table[f"{part}_seconds"] = values[slowest]
    for name in _SUMMED:
        table[name] = each(name).sum(0)
    table["digest"] = each("digest").sum(0) % 2**48
    shares = each("update_norm")  # under a stack that shards, each rank measures a part
    table["update_norm"] = np.hypot(
        shares[0], np.hypot.reduce(np.nan_to_num(shares[1:]), initial=0)
    )
    table["gpu_reserved_bytes"] = each("gpu_reserved_bytes").max(0)
    table["communication_seconds"] = each("communication_seconds").min(0)
    interrupted = sorted({each.step for rank in ranks for each in rank.off_clock})
    return Steps(table, seconds[slowest], untimed, restarts, interrupted)


def has_all_samples(ranks: Sequence[RankEvents]) -> bool:
    """Whether every step's samples were counted. One rank may draw the batches of all."""
    counts = [
        rank.steps["samples"]
        for rank in ranks
        if rank.steps["samples"].any() or rank.steps["data_seconds"].any()
    ]
    return bool(counts) and all(each.all() for each in counts)


def waiting_share(ranks: Sequence[RankEvents], untimed: int) -> float:
    """Returns the share of the timed steps in which the rank that waited most was blocked."""
    steps = join_ranks(ranks, untimed)
    timed = set(steps.table["step"][steps.timed].tolist())
    waits = [sum(each.seconds for each in rank.waited if each.step in timed) for rank in ranks]
    return max(waits) / steps.timed_seconds if steps.timed_seconds else 0.0


def replicas_agree(ranks: Sequence[RankEvents]) -> bool | None:
    digests = [rank.trained.weights_digest for rank in ranks if rank.trained]
    return len(set(digests)) == 1 if digests and len(digests) == len(ranks) else None


def _unbroken(steps: NDArray[Any]) -> int:
    """Counts the steps numbered 1, 2, 3 and so on before the first gap."""
    gaps = np.flatnonzero(steps["step"] != np.arange(1, len(steps) + 1))
    return int(gaps[0]) if len(gaps) else len(steps)
