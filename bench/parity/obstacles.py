"""Says why two arms' aligned steps may not have had the same rows or weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bench.parity import phrases
from bench.parity.evidence import BLIND_SPOTS, UNCHOSEN_ROWS, Evidence, Pair
from bench.parity.findings import NotChecked, doubt
from bench.parity.in_step import have_one_start
from bench.parity.sketches import same_values

_REASONS = {
    "no_loader": "{} takes its batches from no DataLoader, so bench could not choose its rows",
    "iterable": "{} reads an iterable or ready-batched data set, so bench could not choose its "
    "rows",
    "sharded_rows": "each rank of {} has a data set of its own, so bench could not choose its rows",
    "sliced_batch": "each rank of {} takes a slice of a shared batch, so bench could not choose "
    "its rows",
    "unrepeatable": "a row of {} is another each time that it is loaded, by a generator that bench "
    "could not find and seed",
    "model_parallel": "{} splits its model in a way that the probe cannot follow (pipeline "
    "parallelism, or tensor parallelism without DTensor)",
    "no_backward": "{} computes its gradients without backward(), which the probe needs",
    "refused_step": "{} skips steps whose gradient is large, so its clipping was not tested",
    "resumed": "{} resumed from a checkpoint, so it did not start from its first step",
    "observer_fault": "bench's own observer failed in the probe of {}",
}


class Obstacle(NamedTuple):
    name: str
    text: str


def blind_spots(arm: Evidence) -> list[NotChecked]:
    """Says why nothing was seen of an arm's parameters, if that is so."""
    return [doubt("gradients", each.text) for each in _of(arm) if each.name in BLIND_SPOTS]


def obstacles(pair: Pair) -> Iterator[Obstacle]:
    x, y = pair.x, pair.y
    for each in (each for arm in pair.arms for each in _of(arm)):
        if each.name not in UNCHOSEN_ROWS:
            yield each
        elif not pair.is_replayed:
            yield Obstacle(each.name, f"{each.text}, nor replay the same ones into both scripts")
    for arm in (arm for arm in pair.arms if arm.as_written.peers_get_other_rows):
        yield Obstacle(
            "peers",
            f"ranks of {arm.label} that share each layer are given different rows; unless its "
            "tensor parallelism gathers them, give them all the same batch",
        )
    if odd := [*pair.unshared(x), *pair.unshared(y)]:
        yield Obstacle("unmatched", f"no counterpart was found for {phrases.parameters(odd)}")
    if names := pair.rearranged:
        text = f"the scripts store the values of {phrases.parameters(names)} in other orders"
        yield Obstacle("rearranged", text)
    buffers = [(p, y.buffers[name]) for name, p in x.buffers.items() if name in y.buffers]
    keeps_own = x.calls_other_models or not all(same_values(*each) for each in buffers)
    if keeps_own and not have_one_start(pair):
        text = "the scripts are seeded differently, and have buffers or an untrained model that "
        yield Obstacle("own_state", f"{text}bench does not replace; seed them alike")
    starts = [(p.start, q.start) for p, q in pair.shared.values() if p.start and q.start]
    tolerance = 1e-5 if x.exact and y.exact else 0.05
    if any(math.dist(p, q) > tolerance * p[0] for p, q in starts):
        yield Obstacle(
            "other_start",
            "the probes did not start from the same weights; run both scripts in one experiment, "
            "or seed them alike",
        )
    if x.batch_norm == y.batch_norm == "training" and x.micro_batch != y.micro_batch:
        yield Obstacle(
            "batch_norm",
            f"batch norm sees micro-batches of {x.micro_batch} in {pair.a.label} and of "
            f"{y.micro_batch} in {pair.b.label}, so their gradients cannot agree",
        )


def _of(arm: Evidence) -> list[Obstacle]:
    return [Obstacle(name, _REASONS[name].format(arm.label)) for name in arm.seen.obstacles]
