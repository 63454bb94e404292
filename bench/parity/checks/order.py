"""Whether scripts that choose their own samples both shuffle them, and anew in each epoch."""

import math
from collections.abc import Iterator

from bench.parity import own_samples
from bench.parity.checks import data
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, doubt
from bench.parity.own_samples import CHANCE
from bench.wire.as_written import OwnSamples


def compared(pair: Pair, x: OwnSamples, y: OwnSamples) -> Iterator[Finding]:
    a, b = pair.arms
    if len({*x.inputs}) <= 2 * max(x.per_step, default=1) or own_samples.shares_by_step(x, y) > 0.9:
        return
    if cause := stored(pair, x, y):
        yield cause
        return
    for arm, own, other, theirs in ((b, y, a, x), (a, x, b, y)):
        shuffles, other_shuffles = _shuffles(arm, own), _shuffles(other, theirs)
        repeats = [own_samples.repeats_its_order(each) for each in (own, theirs)]
        # A data set's own order is known, and was not followed, so it was shuffled beforehand.
        is_known = bool(other.seen.rows) and not other.seen.is_packed and not arm.seen.rows
        if shuffles and repeats == [True, False]:
            text = f"{arm.label} sees its rows in the same order in every epoch, and {other.label} "
            text += "does not. Give the shuffle another seed in each, as set_epoch(epoch) does."
            yield Cause("repeated_samples", text)
        elif other_shuffles and shuffles is False and not is_known:
            yield _not_shuffled(arm, other)
        elif other_shuffles and shuffles is None and not is_known:
            yield doubt(
                "samples", f"{other.label} shuffles, and bench cannot see if {arm.label} does"
            )
        elif _repeats_sooner(own, theirs):
            text = f"{arm.label} sees rows again while {other.label} still sees only new ones, as "
            yield Cause("sample_order", f"{text}drawing with replacement does.")
        else:
            continue
        return
    text = f"{b.label} takes its samples in another order than {a.label}, as another seed would."
    yield Cause("sample_order", text, harmless=True)


def stored(pair: Pair, x: OwnSamples, y: OwnSamples) -> Cause | None:
    """The aligned steps of a data set with an index have its first rows, in their stored order."""
    for indexed, other, own in ((pair.a, pair.b, y), (pair.b, pair.a, x)):
        seen = indexed.seen
        if seen.rows and data.is_shuffled(seen.rows) and not other.seen.rows:
            stored = [digest for step in seen.steps for digest in step.samples]
            closeness = own_samples.follows(
                seen.replayed.own_samples if seen.replayed else stored, own.inputs
            )
            if closeness > (0.95 if _shuffles(other, own) else 0.5):
                return _not_shuffled(other, indexed)
    return None


def _not_shuffled(arm: Evidence, other: Evidence) -> Cause:
    fixes = {
        "rows": "Check the sampler's shuffle setting.",
        "stream": "A stream takes no sampler, so shuffle the stream itself, as with a buffer.",
        "no_loader": "Shuffle the indices in each epoch.",
    }
    text = f"{arm.label} reads its rows in their stored order, while {other.label} shuffles them."
    return Cause("sample_order", f"{text} {fixes[arm.as_written.reads or 'rows']}")


def _shuffles(arm: Evidence, own: OwnSamples) -> bool | None:
    """A loop without a loader may have a generator of its own, which bench does not see."""
    if arm.seen.rows:
        return data.is_shuffled(arm.seen.rows)
    written, repeats = arm.as_written, own_samples.repeats_its_order(own)
    if written.reads != "no_loader":
        return repeats is False or written.stream_draws or "loader" in written.draws_in
    if repeats is None:
        return "loop" in written.draws_in or None
    return not repeats


def _repeats_sooner(own: OwnSamples, other: OwnSamples) -> bool:
    new = next((n for n, each in enumerate(other.inputs) if each in other.inputs[:n]), None)
    first = own.inputs[: len(other.inputs) if new is None else new]
    return len(first) - len({*first}) > -math.log2(CHANCE) + 2 * max(own.per_step, default=0)
