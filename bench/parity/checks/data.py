"""Which rows the arms train on, how many in a step, and for how long."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from bench import units
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, real_causes
from bench.parity.norms import FP32_TOLERANCE
from bench.parity.sketches import distance, relative_gap
from bench.wire.observed import Observation, OwnRows

_FEWEST_ROWS = 16
_LESS_VARIETY = 0.65
"""Drawing with replacement finds 63% of the rows in an epoch, and has a check of its own."""
_HOW_TO_SHARD = {
    "rows": "Give the loader a DistributedSampler, with the same seed on every rank.",
    "stream": "A stream takes no sampler, so have each rank keep only its own part of it.",
    "no_loader": "Have each rank read a part of its own, or add the rank to the seed of its draws.",
}


def repeated_rows(arm: Evidence) -> Cause | None:
    rows, share = arm.seen.rows, arm.seen.repeated_share
    is_reported = any(step.ranks_share_samples for probe in arm.probes for step in probe.steps)
    own, reads = arm.as_written.samples.get("model"), arm.as_written.reads or "rows"
    if share or is_reported or (not rows and own and own.repeated_by == "ranks"):
        which = f"{share:.0%} of the same rows" if 0 < share < 1 else "the same rows"
        return Cause(
            "repeated_samples",
            f"The ranks of {arm.label} train on {which}. {_HOW_TO_SHARD[reads]}",
            only_explains=is_reported,
            changes_the_epoch=True,
        )
    if rows and is_shuffled(rows) and rows.second_epoch == rows.indices:
        return Cause(
            "repeated_samples",
            f"{arm.label} sees its rows in the same order in every epoch. Call "
            "sampler.set_epoch(epoch) before each one.",
        )
    return None


def batch(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """If one script's samples were counted at its model, so are the other's."""
    both = pair.x, pair.y
    if pair.is_replayed and any(seen.counts_samples is False for seen in both):
        return  # a replay needs steps of one size, and `streams.step_size` counts packed ones
    if pair.has_packed_rows and any(cause.kind == "global_batch" for cause in real_causes(found)):
        return
    if any(seen.counts_samples is False for seen in both):
        yield from _other_step_size(pair)
        return
    at_model = {seen.data_workers * seen.steps[0].passes * (seen.micro_batch or 0) for seen in both}
    alike = any(seen.samples_per_pass for seen in both) and len(at_model) == 1
    if not alike and pair.a.global_batch != pair.b.global_batch:
        yield other_aligned_batch(pair, 0)


def other_aligned_batch(pair: Pair, index: int) -> Cause:
    first, second = (arm.probes[-1].steps[index].samples for arm in pair.arms)
    passes = [seen.steps[index].passes for seen in (pair.x, pair.y)]
    return other_batch(pair, first, second, index + 1, passes)


def other_batch(pair: Pair, x: int, y: int, step: int = 1, passes: Sequence[int] = (0, 0)) -> Cause:
    def layout(arm: Evidence, samples: int, count: int) -> str:
        if not count:
            return ""
        workers, batches = arm.seen.data_workers, "micro-batches" if count > 1 else "micro-batch"
        size = samples / workers / count
        return f" ({units.count(workers, 'rank')} x {count} {batches} of {size:g})"

    return Cause(
        "global_batch",
        f"A step of {pair.b.label} has {y} samples{layout(pair.b, y, passes[1])}, and one of "
        f"{pair.a.label} has {x}{layout(pair.a, x, passes[0])}. Check the batch size per rank, the "
        "accumulation count and the number of ranks.",
        step=step,
        changes_the_epoch=True,
    )


def later_batches(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Finds an epoch's remainder that one script trains on, and the other drops or carries over."""
    is_counted = all(seen.counts_samples and not seen.samples_per_pass for seen in (pair.x, pair.y))
    if real_causes(found) or not is_counted:
        return
    # A sampler may fill an epoch's last batch with a few rows again, so that no rank lacks one.
    filling, totals = max(pair.x.data_workers, pair.y.data_workers), [0, 0]
    dataset_rows = pair.x.rows.dataset_rows if pair.x.rows else math.inf
    for number, x, y in pair.steps:
        totals = [totals[0] + x.samples, totals[1] + y.samples]
        if x.samples and y.samples and abs(x.samples - y.samples) >= filling:
            is_filled = filling > 1 and max(totals) > dataset_rows and _have_equal_epochs(pair)
            if not is_filled and len({step.x.samples for step in pair.steps}) <= 3:
                yield Cause(
                    "global_batch",
                    f"Step {number} of {pair.b.label} has {y.samples} samples, and that of "
                    f"{pair.a.label} has {x.samples}. Check drop_last, and what becomes of the "
                    "micro-batches that are left at the end of an epoch.",
                    step=number,
                    changes_the_epoch=True,
                )
            return


def sampling(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    a, b, x, y = pair.a.label, pair.b.label, pair.x.rows, pair.y.rows
    if not x or not y or pair.x.repeated_share or pair.y.repeated_share:
        return
    if pair.has_packed_rows and x.dataset_rows != y.dataset_rows:
        return
    stored_apart = x.stored_order_differs or y.stored_order_differs
    counts = [rows_in_use(rows, seen) for rows, seen in ((x, pair.x), (y, pair.y))]
    exact = counts == [x.dataset_rows, y.dataset_rows]
    is_sharded = "sharded_rows" in (*pair.x.obstacles, *pair.y.obstacles)
    if abs(counts[0] - counts[1]) > (0 if exact else len(x.first_round) + len(y.first_round)):
        if not is_sharded:
            text = f"An epoch of {b} has {counts[1]:,} rows, and one of {a} has {counts[0]:,}."
            text += " Check the split, any filter, and the sampler."
            yield Cause("samples", text, changes_the_epoch=True)
    elif x.with_replacement != y.with_replacement:
        yield Cause(
            "sample_order",
            f"Only {a if x.with_replacement else b} draws rows with replacement, so an epoch of it "
            "repeats some rows and misses others.",
        )
    elif x.weights and y.weights and not stored_apart and relative_gap(x.weights, y.weights) > 1e-3:
        yield Cause("samples", f"The sampler of {b} weighs its rows otherwise than that of {a}.")
    elif not is_sharded and (common := _share_in_common(x, y)) is not None:
        yield Cause(
            "samples",
            f"{b} and {a} train on other parts of the data set: they have "
            f"{f'{common:.0%} of their rows' if common else 'no row'} in common. Check the split, "
            "and the indices that the sampler is given.",
        )
    elif is_shuffled(x) != is_shuffled(y) and not stored_apart:
        shuffles, does_not = (a, b) if is_shuffled(x) else (b, a)
        yield Cause(
            "sample_order",
            f"{does_not} reads its rows in their stored order, while {shuffles} shuffles them. "
            "Check the sampler's shuffle setting.",
        )
    elif stored_apart or not _one_within_other(x.first_round, y.first_round):
        text = f"{b} shuffles the same rows in another order than {a}, as another seed would."
        yield Cause("sample_order", text, harmless=True)


def variety(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Counts the distinct rows that each model was given, which no shuffle changes."""
    if real_causes(found) or any(step.x.rows != step.y.rows for step in pair.steps[:3]):
        return
    given, distinct = 0, {"x": 0, "y": 0}
    for number, x, y in pair.steps:
        given += x.rows
        distinct = {"x": distinct["x"] + x.new_rows, "y": distinct["y"] + y.new_rows}
        fewer, more = sorted(distinct.values())
        if more >= 8 * _FEWEST_ROWS and fewer < _LESS_VARIETY * more:
            repeats = pair.a if distinct["x"] == fewer else pair.b
            has_seen_all = repeats.seen.rows and fewer >= 0.9 * repeats.seen.rows.dataset_rows
            fix = "Check that each loader worker and each rank reads a part of its own."
            if has_seen_all:
                fix = "Check the augmentation, and whether loading changes a stored row in place."
            yield Cause(
                "samples" if has_seen_all else "repeated_samples",
                f"Of the {given:,} rows in the first {number} steps, {distinct['y']:,} are "
                f"distinct in {pair.b.label} and {distinct['x']:,} in {pair.a.label}. {fix}",
                step=number,
            )
            return


def length(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    for short, long in (pair.arms, pair.arms[::-1]):
        steps, reached = len(short.timed), max(len(long.timed), len(long.as_written.steps))
        has_ended = short.completed and short.ended_by_itself and 0 < steps < len(long.timed)
        if short.as_written.ended_by_itself and pair.ran_as_written:
            steps = len(short.as_written.steps)
            has_ended = steps < reached
        if has_ended:
            yield Cause(
                "samples",
                f"{short.label} ends after {steps:,} steps, while {long.label} takes at least "
                f"{reached:,}. Check the number of epochs, and drop_last.",
                step=steps + 1,
                may_follow_from_the_epoch=True,
            )


def planned_length(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    x, y = pair.x.job_steps, pair.y.job_steps
    if x and y and x != y and not real_causes(found):
        yield Cause(
            "samples",
            f"{pair.b.label} is set to train for {y:,} steps, and {pair.a.label} for {x:,}. Check "
            "the number of epochs or steps, and drop_last.",
        )


def epoch_steps(seen: Observation) -> int:
    """Returns the whole steps of an epoch, or 0 if that is not known."""
    per_step = seen.steps[0].passes * (seen.micro_batch or 0)
    return (seen.rows.epoch_rows or 0) // per_step if seen.rows and per_step else 0


class _Size(NamedTuple):
    values: int
    """The product of the axes that never change, times a step's passes on all ranks."""
    free_axes: int


def _other_step_size(pair: Pair) -> Iterator[Cause]:
    """Compares the steps of scripts whose samples cannot be counted, by their inputs' shapes.

    Other padding changes the shapes too, but neither the gradient nor the number of targets.
    """
    first, second = _fixed_size(pair.x), _fixed_size(pair.y)
    if not first or not second or first.free_axes != second.free_axes:
        return
    x, y = pair.x.steps, pair.y.steps
    if first.values == second.values or distance(x[0].gradients, y[0].gradients) <= FP32_TOLERANCE:
        return
    steps = min(len(x), len(y))
    work = [sum(terms[0] for step in own[:steps] for terms in step.loss_terms) for own in (x, y)]
    if not all(work):
        work = [sum(step.inputs[0] for step in own[:steps]) for own in (x, y)]
    if all(work) and math.log(work[1] / work[0]) / math.log(second.values / first.values) >= 0.5:
        ours, theirs = (
            f"{units.count(len(shapes), 'input')} of shape {shapes[0]}"
            for shapes in (x[0].input_shapes, y[0].input_shapes)
        )
        text = (
            f"In a step, {pair.b.label}'s model is given {theirs}, and {pair.a.label}'s {ours}. "
            "Check the batch size, the sequence length, the accumulation count and the number of "
            "ranks."
        )
        yield replace(other_batch(pair, 0, 0), text=text)


def _fixed_size(seen: Observation) -> _Size | None:
    shapes = [shape for step in seen.steps for shape in step.input_shapes]
    if len(set(map(len, shapes))) != 1 or not seen.steps[0].input_shapes:
        return None
    fixed = [axis[0] for axis in zip(*shapes, strict=True) if len(set(axis)) == 1]
    return _Size(math.prod(fixed) * len(seen.steps[0].input_shapes), len(shapes[0]) - len(fixed))


def _have_equal_epochs(pair: Pair) -> bool:
    rows = [(s.rows.epoch_rows or 0) * s.data_workers if s.rows else 0 for s in (pair.x, pair.y)]
    return rows[0] == rows[1] and not rows[0] % (pair.a.global_batch or 1)


def _share_in_common(x: OwnRows, y: OwnRows) -> float | None:
    """Returns it only if it is lower than the share that each has in common with its own next
    epoch, since a sampler may pick another part each time."""

    def overlap(first: Sequence[int], second: Sequence[int]) -> float:
        known_up_to = min(first[-1], second[-1])
        sizes = (sum(row <= known_up_to for row in rows) for rows in (first, second))
        return len(set(first) & set(second)) / max(sizes)

    if (x.dataset_rows, x.dataset_digest) != (y.dataset_rows, y.dataset_digest):
        return None
    if not (x.lowest and y.lowest) or min(len(x.lowest[0]), len(y.lowest[0])) < _FEWEST_ROWS:
        return None
    common = overlap(x.lowest[0], y.lowest[0])
    own = [overlap(*rows.lowest) for rows in (x, y) if len(rows.lowest) == 2 and all(rows.lowest)]
    if len(own) == 2:
        return common if min(own) > 0.9 and common < min(own) - 0.1 else None
    by_chance = len(x.lowest[0]) * (x.epoch_rows or 0) / x.dataset_rows
    return common if not common and by_chance >= _FEWEST_ROWS else None


def rows_in_use(rows: OwnRows, seen: Observation) -> int:
    """A sampler may cover only a part of its data set."""
    return min(rows.dataset_rows, (rows.epoch_rows or rows.dataset_rows) * seen.data_workers)


def is_shuffled(rows: OwnRows) -> bool:
    """A sampler may start again from the first row, to fill its last batch."""
    return sum(later < earlier for earlier, later in pairwise(rows.indices)) > 1


def _one_within_other(a: Sequence[int], b: Sequence[int]) -> bool:
    return set(a) <= set(b) or set(b) <= set(a)
