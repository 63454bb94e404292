"""Random draws that are shared or repeated, which no single step shows."""

from collections.abc import Iterator, Sequence

from scipy import stats

from bench.parity import phrases
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, real_causes
from bench.wire.as_written import SharedDraws, Source

_WHAT: dict[Source, str] = {
    "loader": "random numbers for their samples",
    "loop": "random numbers between the loader and the model",
    "model": "dropout masks or other random numbers in the model",
}
_CHANCE = 1e-5


def shared_by_workers(arm: Evidence) -> Cause | None:
    if not _shared(arm, "workers"):
        return None
    return Cause(
        "randomness",
        f"The loader workers of {arm.label} all draw the same {_WHAT['loader']}. In "
        "worker_init_fn, seed every generator from torch.initial_seed(), which differs by worker "
        "and by epoch.",
    )


def repeated(arm: Evidence) -> Cause | None:
    for each in _shared(arm, "steps")[:1]:
        when = f"From step {each.step}, the steps" if each.step else "The epochs"
        return Cause(
            "randomness",
            f"{when} of {arm.label} draw the same {_WHAT[each.source]} as earlier ones. Look for a "
            "constant seed that is set again: in each epoch, in an evaluation or in a worker.",
            step=each.step,
        )
    return None


def redrawn(arm: Evidence) -> Cause | None:
    """A recomputation that restores the generator leaves it where the forward pass did."""
    own = arm.as_written
    recomputes = own.recomputed is not None or (own.compiled and arm.seen.dropout)
    if not recomputes or "backward" not in own.draws_in:
        return None
    what = "a part of the model" if own.recomputed is None else phrases.module(own.recomputed)
    return Cause(
        "randomness",
        f"The backward pass of {arm.label} computes {what} again with other random numbers, so its "
        "gradient belongs to other dropout masks than its loss. Keep preserve_rng_state=True.",
        own.recomputed or None,
        step=1,
    )


def shared_by_ranks(arm: Evidence) -> Iterator[Cause]:
    """Most scripts seed their ranks alike, and for dropout alone that does little harm."""
    if not arm.seen.repeated_share:
        for each in _shared(arm, "ranks"):
            yield _ranks_share(arm, each.source, harmless=each.source != "loader")


def shared_by_ranks_of_one(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    for arm, other in (pair.arms, pair.arms[::-1]):
        separate = set(other.as_written.draws_in) - {s.source for s in _shared(other, "ranks")}
        for each in _shared(arm, "ranks") if other.seen.data_workers > 1 else ():
            if each.source in separate and not real_causes(found):
                yield _ranks_share(arm, each.source, harmless=False)
                return


def may_explain(pair: Pair) -> bool:
    """Whether the aligned steps may differ only because the scripts draw in different ways."""
    x, y = pair.x.rows, pair.y.rows
    if pair.x.random and pair.y.random:
        # Scripts that draw alike as they are written have been given the same numbers.
        return not (pair.steps and pair.steps[0].x.draws == pair.steps[0].y.draws != "")
    if not x or not y or pair.is_replayed:
        return False
    if bool(pair.x.as_written) != bool(pair.y.as_written):
        # An earlier release gave every row one seed, and took rows that a sampler leaves out.
        return (
            bool(x.draws or y.draws) or (x.epoch_rows or 0) * pair.x.data_workers < x.dataset_rows
        )
    if not (x.draws and y.draws) or x.draws == y.draws:
        return False
    columns = zip(zip(*x.variants, strict=True), zip(*y.variants, strict=True), strict=False)
    return all(stats.ks_2samp(_coarse(p), _coarse(q)).pvalue > _CHANCE for p, q in columns)


def _coarse(values: Sequence[float]) -> list[float]:
    """The test would take rounding for a difference, if many values are the same."""
    return [float(f"{each:.4g}") for each in values]


def _shared(arm: Evidence, among: str) -> list[SharedDraws]:
    return [each for each in arm.as_written.shared_draws if each.among == among]


def _ranks_share(arm: Evidence, source: Source, harmless: bool) -> Cause:
    text = f"The ranks of {arm.label} all draw the same {_WHAT[source]}. Add the rank to the seed "
    return Cause("randomness", f"{text}once the model is made.", step=1, harmless=harmless)
