"""Joins what the ranks of a script saw in its aligned steps."""

from collections.abc import Sequence
from dataclasses import replace

from bench.parity.sketches import Sketches, distance, gaps, length
from bench.wire.observed import FreshStep, Observation, ObservedStep, OwnRows

_SAME_REPLICAS = 1e-3
_REPEATED = 0.25
"""Samplers pad the last batch with a few rows that another rank has too."""
_KEPT_INDICES = 64


def leaders(data_ranks: Sequence[int]) -> list[int]:
    """Returns the first of each group of ranks that need the same rows."""
    return [data_ranks.index(each) for each in dict.fromkeys(data_ranks)]


def first_apart(steps: Sequence[Sequence[Sketches]]) -> tuple[int | None, str | None]:
    """Finds the first step in which the ranks' gradients differ, and the parameter where they
    differ most for its size. One small parameter that is not reduced is enough."""
    for number, (own, *others) in enumerate(steps, 1):
        for other in others:
            noise = 1e-4 * length(own)  # some gradients are nothing but rounding errors
            apart = {
                name: gap / max(own.get(name, [0])[0], other.get(name, [0])[0])
                for name, gap in gaps(own, other).items()
                if gap > noise
            }
            if distance(own, other) > _SAME_REPLICAS or max(apart.values(), default=0) > 0.1:
                gross = [name for name, gap in apart.items() if gap > max(apart.values()) / 10]
                return number, gross[-1] if gross else None  # the backward pass reaches it first
    return None, None


def join_observations(every: Sequence[Observation]) -> Observation:
    first, others, data_ranks = every[0], every[1:], [each.data_rank for each in every]
    if first.tensor_parallel == 1:
        data_ranks = list(range(len(every)))
    ranks = [every[rank] for rank in leaders(data_ranks)]
    obstacles = [name for rank in every for name in rank.obstacles]
    if any(rank.parameters.keys() != first.parameters.keys() for rank in others):
        obstacles.append("model_parallel")
    rows = [rank.rows for rank in ranks if rank.rows]
    if len({(each.dataset_rows, each.dataset_digest) for each in rows}) > 1:
        obstacles.append("sharded_rows")
    steps = [*zip(*(rank.steps for rank in ranks), strict=False)]
    joined = replace(first, steps=[_joined_step(each) for each in steps])
    joined.obstacles, joined.data_ranks = list(dict.fromkeys(obstacles)), data_ranks
    # One rank may read the stream for all, as with Accelerate's dispatcher.
    counts = [rank.stream_samples for rank in ranks if "iterable" in rank.obstacles]
    known = [each for each in counts if each]
    joined.stream_samples = [*map(sum, zip(*known, strict=True))] if known == counts != [] else None
    if first.replayed:
        changed = any(rank.replayed and rank.replayed.changed_counts for rank in ranks)
        joined.replayed = replace(first.replayed, changed_counts=changed)
    if first.stirred:
        joined.stirred = FreshStep(_joined_step([r.stirred.step for r in ranks if r.stirred]))
    by_layer = [rank.by_layer for rank in ranks if rank.by_layer]
    if first.by_layer:
        step = _joined_step([each.step for each in by_layer])
        is_whole = all(each.is_whole for each in by_layer)
        joined.by_layer = replace(first.by_layer, step=step, is_whole=is_whole)
    if first.rows:
        joined.rows = replace(
            first.rows,
            with_replacement=_draws_rows_twice(first.rows, len(ranks)),
            indices=first.rows.indices[:_KEPT_INDICES],
            second_epoch=first.rows.second_epoch and first.rows.second_epoch[:_KEPT_INDICES],
            first_round=sorted(row for each in rows for row in each.indices[: first.micro_batch]),
            lowest=[
                sorted({row for own in epoch for row in own})[: len(epoch[0])]
                for epoch in zip(*(each.lowest for each in rows), strict=False)
            ],
        )
    if "model_parallel" in obstacles or not others:
        return joined
    if "sharded_rows" not in obstacles and len(ranks) > 1:
        same_inputs = all(a.inputs == b.inputs and a.inputs[0] for a, b, *_ in steps)
        joined.repeated_share = _repeated_share(rows) if len(rows) > 1 else float(same_inputs)
    joined.starts_apart = any(
        rank.parameters[name].initial != parameter.initial
        for rank in others
        for name, parameter in first.parameters.items()
        if not first.broadcasts_weights
    )
    gradients = zip(*([step.gradients for step in rank.steps] for rank in every), strict=False)
    joined.gradients_apart_at, joined.apart_in = first_apart(list(gradients))
    return joined


def _joined_step(ranks: Sequence[ObservedStep]) -> ObservedStep:
    return replace(
        ranks[0],
        inputs=[sum(each) for each in zip(*(rank.inputs for rank in ranks), strict=True)],
        input_shapes=[shape for rank in ranks for shape in rank.input_shapes],
        samples=_in_turn(ranks),
        labels=sum(rank.labels for rank in ranks),
        loss_terms=[terms for rank in ranks for terms in rank.loss_terms],
    )


def _in_turn(ranks: Sequence[ObservedStep]) -> list[int]:
    """Takes a micro-batch from each rank in turn, which is the order in which rows were chosen."""
    passes = max(1, ranks[0].passes)
    return [
        digest
        for number in range(passes)
        for rank in ranks
        for digest in rank.samples[
            len(rank.samples) * number // passes : len(rank.samples) * (number + 1) // passes
        ]
    ]


def _repeated_share(rows: Sequence[OwnRows]) -> float:
    own, other = rows[0].indices, set(rows[1].indices)
    if _draws_rows_twice(rows[0], len(rows)):  # the ranks then share some rows by chance
        return float(own == rows[1].indices)
    if (rows[0].epoch_rows or 0) >= rows[0].dataset_rows > len(rows) * _KEPT_INDICES:
        return 1.0
    share = sum(row in other for row in own) / len(own)
    return share if share > _REPEATED else 0.0


def _draws_rows_twice(rows: OwnRows, workers: int) -> bool:
    """Looks at half of a rank's share, since a sampler may fill its end with rows of its start."""
    own = rows.indices[
        : min(rows.dataset_rows // workers, rows.epoch_rows or rows.dataset_rows) // 2
    ]
    return len(set(own)) < len(own)
