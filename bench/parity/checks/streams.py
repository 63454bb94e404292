"""The scripts' own samples, where bench could not choose their rows.

A replay gives both the same samples, and so hides whatever is wrong with their own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, pvariance

from scipy import stats

from bench.parity import own_samples
from bench.parity.checks import data, order
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, NotChecked, doubt, real_causes
from bench.parity.own_samples import CHANCE, FEWEST
from bench.wire.as_written import PATTERN, OwnSamples
from bench.wire.observed import Observation

_SAME_STEP = 0.03
_UNSURE_STEP = 0.15
"""The shares by which the mean number of samples in a step may differ, if packing varies it."""
_FEWEST_UNPAIRED = 48
_FAIR = 0.47
"""A half, less a little for the remainder of an epoch that only one script drops."""


def unseen_by_workers(arm: Evidence) -> Cause | None:
    if not (name := arm.as_written.unseen_change):
        return None
    text = (
        f"{arm.label} changes {name} between epochs, but its loader's persistent workers go on "
        "with their old copy. Drop persistent_workers, or keep the value in shared memory."
    )
    return Cause("samples", text, name)


def shared_by_workers(arm: Evidence) -> Cause | None:
    own = arm.as_written.samples.get("loader")
    if arm.as_written.reads != "stream" or not own or own.repeated_by != "workers":
        return None
    return Cause(
        "repeated_samples",
        f"The loader workers of {arm.label} yield the same rows, since each has a copy of the "
        "whole stream. In __iter__, keep only the part for torch.utils.data.get_worker_info().id.",
        changes_the_epoch=True,
    )


def one_batch(arm: Evidence) -> Cause | None:
    """Without a loader that may be meant, as when all of the data is one batch."""
    steps, rows = arm.as_written.steps, arm.seen.rows
    if len(steps) < 6 or not steps[0].inputs or any(step.new_rows for step in steps[1:]):
        return None
    if (
        not arm.as_written.reads
        or steps[0].new_rows < 2
        or (rows and rows.dataset_rows <= steps[0].rows)
    ):
        return None
    has_loader = arm.as_written.reads in ("rows", "stream")
    fix = "Check that the position in the data advances, unless that is all of it."
    if has_loader:
        fix = "Make the loader's iterator once, and take a new batch from it in each step."
    return Cause(
        "repeated_samples",
        f"All {len(steps):,} steps of {arm.label} train on the same batch. {fix}",
        step=2,
        harmless=not has_loader,
        changes_the_epoch=has_loader,
    )


def step_size(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    """Counts at the model, since a loader's rows say nothing where they are packed."""
    x, y = (arm.as_written.samples.get("model") for arm in pair.arms)
    if not (x and y and pair.has_packed_rows):
        return
    steps = min(len(x.per_step), len(y.per_step))
    first, second = x.per_step[:steps], y.per_step[:steps]
    gap, mean = abs(fmean(first) - fmean(second)), fmean(first)
    error = math.sqrt((pvariance(first) + pvariance(second)) / max(1, steps - 1))
    text = (
        f"a step of {pair.b.label} has {fmean(second):.3g} samples on average, and one of "
        f"{pair.a.label} has {mean:.3g}"
    )
    if gap > max(_SAME_STEP * mean, 5 * error):
        fix = "A packed row holds several, so packing needs a smaller batch size for the same step."
        yield Cause("global_batch", f"With packing, {text}. {fix}", step=1, changes_the_epoch=True)
    elif gap > _UNSURE_STEP * mean:
        yield doubt("samples", f"{text}; `bench check --budget` can count more steps")


def own_data(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    if not pair.chose_own_samples or real_causes(found):
        return
    is_in_doubt = any(isinstance(each, NotChecked) and each.is_a_doubt for each in found)
    at_loader = any(seen.replayed and seen.replayed.place == "loader" for seen in (pair.x, pair.y))
    first, second = (arm.as_written.samples for arm in pair.arms)
    places = [p for p in sorted(first) if p in second and (p == "model" or at_loader)]
    both = [(first[p], second[p]) for p in places if first[p].form == second[p].form]
    if not both or (at_loader and "loader" not in places):
        if pair.is_replayed:
            yield doubt(
                "samples",
                "the scripts' own samples could not be compared, since their inputs have other "
                "types or only one gives its labels to its model or to a loss function of torch's",
            )
        return
    if cause := _repeated_in_a_step(pair, *both[-1]):
        yield cause
        return
    for x, y in both:
        if cause := _other_labels(pair, x, y) or _other_figures(pair, x, y):
            yield order.stored(pair, *both[-1]) or cause
            return
    x, y = both[-1]
    if own_samples.shares_by_step(x, y) == 1:
        return
    # Where the gradients are in doubt, the scripts may make their samples as they go.
    causes = (
        ()
        if is_in_doubt
        else (_other_long_ones(pair, x, y), _other_pool(pair, x, y), _left_out(pair, x, y))
    )
    if cause := next(filter(None, causes), None):
        yield cause
        return
    if finding := _rearranged(pair, x, y) or _other_epoch(pair, x) or _other_inputs(pair, x, y):
        yield finding
        return
    yield from order.compared(pair, x, y)
    count, common = min(len(x.inputs), len(y.inputs)), len({*x.inputs} & {*y.inputs})
    if count < _FEWEST_UNPAIRED and common < count / 4:
        yield doubt(
            "samples",
            f"each script chooses its own samples, and {count} of them are too few to compare; "
            "`bench check --budget` can look at more",
        )
    elif common < count / 2:
        yield NotChecked(
            "samples", f"their own samples beyond the statistics of the first {count:,}"
        )


def _other_labels(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    """This only holds where an input always has the same labels."""
    first, second = (defaultdict[int, set[int]](set) for _ in range(2))
    for labels, own in ((first, x), (second, y)):
        for inputs, digest in zip(own.inputs, own.labels, strict=True):
            labels[inputs].add(digest)
    common = first.keys() & second.keys()
    other = sum(first[each] != second[each] for each in common)
    ambiguous = min(sum(len(each) > 1 for each in labels.values()) for labels in (first, second))
    if other < max(FEWEST / 2, len(common) / 20, 10 * ambiguous):
        return None
    return Cause(
        "samples",
        f"Of {len(common):,} samples that both scripts train on, {other:,} have other labels in "
        f"{pair.b.label} than in {pair.a.label}. Check how they are made, shifted and masked.",
        "labels",
    )


def _other_figures(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    step = max([*x.per_step[:1], *y.per_step[:1], 1])
    for name in (name for name in x.figures if name in y.figures):
        count = min(len(x.inputs), len(y.inputs)) // FEWEST * FEWEST  # they are sorted in groups
        first, second = ([*map(float, own.figures[name].split()[:count])] for own in (x, y))
        if count and own_samples.differ(first, second, step):
            how = f"is {_range(second)} in {pair.b.label}, and {_range(first)} in {pair.a.label}"
            if name in ("first token", "last token") or name.startswith(PATTERN):
                how = f"is of another kind in {pair.b.label} than in {pair.a.label}"
            hint = "the source, any filter or sorting, and how it is tokenized, cut or normalised"
            if name == "length":
                hint = "the truncation, the tokenizer, any filter, and that padding has no labels"
            elif "label" in name:
                hint = "how the labels are made, shifted and masked, and that packed rows have "
                hint += "position_ids"
            text = f"Over their own first {count:,} samples, the {name} {how}. Check {hint}."
            return Cause("samples", text, "labels" if "label" in name else None)
    return None


def _other_pool(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    """Scripts that read the same data meet each other's samples at least as often as their own."""
    fix = "Check the source, the split, the sharding, and how each sample is prepared."
    start = f"{pair.b.label} and {pair.a.label} do not train on the same data:"
    for arm, own, other in ((pair.a, x, y), (pair.b, y, x)):
        again, met = own_samples.meetings(own, other)
        if stats.binom.cdf(met, again + met, _FAIR) < CHANCE:
            text = (
                f"{arm.label} sees {again} of its own samples again, and only {met} of the other's."
            )
            return Cause("samples", f"{start} {text} {fix}")
        rows, seen, known, theirs = arm.seen.rows, arm.seen, {*own.inputs}, {*other.inputs}
        is_plain = not (seen.random or seen.is_packed or "loader" in arm.as_written.draws_in)
        if rows and is_plain and data.is_shuffled(rows) and "sharded_rows" not in seen.obstacles:
            share, met = min(1, len(known) / data.rows_in_use(rows, seen)), len(known & theirs)
            if stats.binom.cdf(met, len(theirs), 0.75 * share) < CHANCE:
                text = f"{arm.label} has seen {share:.0%} of its data set, but only {met} of the "
                return Cause("samples", f"{start} {text}other's {len(theirs):,} samples. {fix}")
    return None


def _other_long_ones(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    """Whether both scripts have met a sample yet cannot depend on its length."""
    for own, other in ((x, y), (y, x)) if "length" in x.figures and "length" in y.figures else ():
        lengths = dict(zip(own.inputs, map(float, own.figures["length"].split()), strict=True))
        longest, met = max(lengths.values()), lengths.keys() & {*other.inputs}
        long = {digest for digest, length in lengths.items() if length == longest}
        chance = stats.hypergeom.cdf(len(met & long), len(lengths), len(met), len(long))
        if len(met & long) <= len(long) * len(met) / len(lengths) / 2 and chance < CHANCE:
            return Cause(
                "samples",
                f"{pair.b.label} and {pair.a.label} have {len(met):,} samples in common, but only "
                f"{len(met & long)} of the {len(long):,} longest. Check how long samples are cut, "
                "and at which end.",
            )
    return None


def _other_inputs(pair: Pair, x: OwnSamples, y: OwnSamples) -> NotChecked | None:
    """The same labels in the same order show the same rows, however small the change to them."""
    count = min(len(x.labels), len(y.labels))
    same = sum(first == second for first, second in zip(x.labels, y.labels, strict=False))
    is_telling = max(Counter(x.labels).values()) < 0.8 * len(x.labels) and same > 0.95 * count
    draws_alike = all(step.x.draws == step.y.draws for step in pair.steps)
    when_seeded = [bool(s.replayed and s.replayed.other_inputs) for s in (pair.x, pair.y)]
    as_written = is_telling and draws_alike and own_samples.shares_by_step(x, y) <= 0.5
    if not as_written and when_seeded[0] == when_seeded[1]:
        return None
    return doubt(
        "samples",
        "from the same random numbers the scripts have the same labels, but other inputs; seed "
        "them alike, and check how the inputs are prepared",
    )


def _other_epoch(pair: Pair, own: OwnSamples) -> Cause | None:
    """A stream may repeat its data, so it has at least its distinct samples, and at most all."""

    def bounds(seen: Observation) -> list[int] | None:
        if seen.rows and not seen.has_packed_rows:
            return [data.rows_in_use(seen.rows, seen)] * 2
        return seen.stream_samples

    x, y = bounds(pair.x), bounds(pair.y)
    if not x or not y or {"sliced_batch", "sharded_rows"} & {*pair.x.obstacles, *pair.y.obstacles}:
        return None
    dropped = 4 * max(own.per_step, default=FEWEST)  # each worker may drop its last batch
    if max(x[0] - y[1], y[0] - x[1]) <= dropped + 0.02 * x[1]:
        return None
    return Cause(
        "samples",
        f"An epoch of {pair.b.label} has {y[1]:,} samples, and one of {pair.a.label} has "
        f"{x[1]:,}. Check any filter, and that the stream is sharded only once.",
    )


def _rearranged(pair: Pair, x: OwnSamples, y: OwnSamples) -> Finding | None:
    """Finds samples that have the same values in another order, as with swapped channels."""
    alike, same = len({*x.values} & {*y.values}), len({*x.inputs} & {*y.inputs})
    # Few values, such as the pixels of small black and white images, are often alike by chance.
    by_chance = sum(len({*own.inputs}) - len({*own.values}) for own in (x, y))
    if alike < FEWEST + 10 * same + 3 * max(0, by_chance):
        return None
    arms = f"{pair.b.label} and {pair.a.label}"
    text = f"{alike} samples of {arms} have the same values in another order"
    if all({"loader", "loop"} & {*arm.as_written.draws_in} for arm in pair.arms):
        return doubt("samples", f"{text}, which a random augmentation may explain")
    return Cause("samples", f"{text}. Check the order of the axes and of the channels.")


def _left_out(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    """Scripts that keep to one order and draw nothing have every sample in common."""
    draws = {source for arm in pair.arms for source in arm.as_written.draws_in} - {"model"}
    if (
        draws
        or own_samples.shares_by_step(x, y) < 0.5
        or len({*x.inputs}) < 4 * max(x.per_step, default=1)
    ):
        return None
    half = min(len(x.inputs), len(y.inputs)) // 2
    missing = max(len({*p.inputs[:half]} - {*q.inputs}) for p, q in ((x, y), (y, x)))
    if missing <= (0 if x.form.startswith("tokens") else half / 10):  # a digest may round apart
        return None
    return Cause(
        "samples",
        f"{pair.b.label} and {pair.a.label} read their data in one order, but {missing} of the "
        f"first {half} samples of one never reach the other's model. Check any filter, and the "
        "truncation.",
    )


def _repeated_in_a_step(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    def share(own: OwnSamples) -> float:
        edges = pairwise(accumulate(own.per_step or [len(own.inputs)], initial=0))
        return 1 - sum(len({*own.inputs[first:end]}) for first, end in edges) / len(own.inputs)

    if abs(gap := share(y) - share(x)) < 0.25:
        return None
    text = f"The micro-batches of a step of {(pair.b if gap > 0 else pair.a).label} have the same "
    return Cause("repeated_samples", f"{text}rows. Take a new batch for each.", step=1)


def _range(values: Sequence[float]) -> str:
    if min(values) == max(values):
        return f"always {values[0]:.4g}"
    return f"{fmean(values):.4g} on average ({min(values):.4g} to {max(values):.4g})"
