"""Statistics of the samples that scripts chose for themselves, of which only digests are known."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Literal

import numpy as np
from scipy import stats

from bench.wire.as_written import KEPT_SAMPLES, OwnBatch, OwnSamples, Place

CHANCE = 1e-6
"""A test names a difference only if honest scripts would show it less often than this."""
FEWEST = 16
_ENOUGH_FOR_MEANS, _STANDARD_ERRORS = 256, 6


def joined(ranks: Sequence[Sequence[OwnBatch]], place: Place) -> OwnSamples | None:
    """Takes each rank's first batch, then each rank's second, and so on."""
    own = [[(n, each) for each in rank if each.place == place] for n, rank in enumerate(ranks)]
    if place == "model":  # the ranks need not have noted equally many steps
        last = min((rank[-1][1].step for rank in own if rank), default=0)
        own = [[each for each in rank if each[1].step <= last] for rank in own]
    batches = [each for round_ in zip_longest(*own) for each in round_ if each]
    samples = [sample for _, batch in batches for sample in batch.samples][:KEPT_SAMPLES]
    if not samples:
        return None
    per_step = Counter(batch.step for _, batch in batches for _ in batch.samples)
    names = [name for name in samples[0].figures if all(name in s.figures for s in samples)]
    repeated_by: Literal["ranks", "workers"] | None = None
    if place == "model" and _are_shared((n, s.inputs) for n, b in batches for s in b.samples):
        repeated_by = "ranks"
    elif _are_shared((b.worker, s.inputs) for n, b in batches for s in b.samples if not n):
        repeated_by = "workers"
    return OwnSamples(
        batches[0][1].form,
        [each.inputs for each in samples],
        [each.labels for each in samples],
        [each.values for each in samples],
        {name: _unlinked(name, [each.figures[name] for each in samples]) for name in names},
        list(per_step.values()) if place == "model" else [],
        repeated_by,
    )


def _unlinked(name: str, figures: list[float]) -> str:
    """Sorts each few figures, so that stored results do not show which belong to one sample."""
    if name != "length":  # this one is needed beside the digests
        groups = (sorted(figures[at : at + FEWEST]) for at in range(0, len(figures), FEWEST))
        figures = [each for group in groups for each in group]
    return " ".join(f"{each:g}" for each in figures)


def _are_shared(samples: Iterable[tuple[Hashable, int]]) -> bool:
    """Whether readers see each other's samples far more often than their own again. Duplicates in
    the data, and drawing with replacement, make both equally likely."""
    readers: dict[int, set[Hashable]] = defaultdict(set)
    everyone, others, own = set[Hashable](), 0, 0
    for reader, digest in samples:
        everyone.add(reader)
        own += reader in readers[digest]
        others += bool(readers[digest]) and reader not in readers[digest]
        readers[digest].add(reader)
        if others >= FEWEST and stats.binom.cdf(own, own + others, 1 / len(everyone)) < CHANCE:
            return True
    return False


def shares_by_step(x: OwnSamples, y: OwnSamples) -> float:
    """Returns the share of the samples that both scripts have in the same step."""
    count = min(len(x.inputs), len(y.inputs))
    edges = [edge for edge in accumulate(x.per_step or [count], initial=0) if edge <= count]
    steps = [({*x.inputs[i:j]}, {*y.inputs[i:j]}) for i, j in pairwise(edges)]
    return sum(len(p & q) for p, q in steps) / (sum(max(map(len, both)) for both in steps) or 1)


def meetings(own: OwnSamples, other: OwnSamples) -> tuple[int, int]:
    """Counts the samples that only a script itself had seen before, and those that only the other
    had. A sample that comes again within two steps may be repeated on purpose, and is left out."""
    lag, first, theirs = 2 * max(own.per_step, default=FEWEST), dict[int, int](), set[int]()
    again, met = set[int](), set[int]()
    for place, (digest, of_other) in enumerate(zip(own.inputs, other.inputs, strict=False)):
        theirs.add(of_other)
        if digest in theirs and digest not in first:
            met.add(digest)
        elif digest not in theirs and first.get(digest, place) < place - lag:
            again.add(digest)
        first.setdefault(digest, place)
    return len(again), len(met)


def repeats_its_order(own: OwnSamples) -> bool | None:
    """Whether samples that come again are followed by the same ones. None if too few do."""
    lag = own.per_step[0] if own.per_step else 1
    pairs = list(zip(own.inputs, own.inputs[lag:], strict=False))
    again = len(pairs) - len({first for first, _ in pairs})
    return None if again < 2 * FEWEST else len(pairs) - len(set(pairs)) > again / 2


def follows(order: Sequence[int], inputs: Sequence[int]) -> float:
    """Returns how closely samples keep to an order, up to 1, or 0 if chance would explain it."""
    places = {digest: place for place, digest in reversed(list(enumerate(order)))}
    common = [places[each] for each in dict.fromkeys(inputs) if each in places]
    if len(common) < FEWEST / 2:
        return 0.0
    found = stats.kendalltau(common, range(len(common)))
    return float(found.statistic) if found.pvalue < 100 * CHANCE else 0.0


def differ(x: Sequence[float], y: Sequence[float], step: int) -> bool:
    """Whether two series of figures cannot be from one distribution.

    The samples of a step may be alike, as windows of one text are, and then count as fewer.
    """
    count = min(len(x), len(y))
    first, second = np.array(x[:count]), np.array(y[:count])
    # Figures have four digits, so two that were all but equal may have been rounded apart.
    is_whole = all((each == each.round()).all() for each in (first, second))
    slack = 0.0 if is_whole else 2e-3 * max(np.abs(first).max(), np.abs(second).max()) + 1e-6
    independent = count / max(_dependence(first, step), _dependence(second, step))
    if independent >= _ENOUGH_FOR_MEANS:
        error = math.sqrt((first.var() + second.var()) / independent)
        if abs(first.mean() - second.mean()) > _STANDARD_ERRORS * error + slack:
            return True
    for low, high in ((first + slack, second), (second + slack, first)):
        values = np.concatenate([low, high])
        below = [np.searchsorted(np.sort(each), values, "right") / count for each in (low, high)]
        by_shift = math.exp(-independent * (below[0] - below[1]).max() ** 2)  # Smirnov's test
        beyond = max((high > low.max()).mean(), (low < high.min()).mean())
        if min(by_shift, 0.5 ** (independent * beyond)) < CHANCE / 10:
            return True
    return False


def _dependence(values: np.ndarray, step: int) -> float:
    """Returns how many times more the means of neighbouring values vary than chance would."""
    size = max(1, min(max(step, FEWEST), len(values) // 6))
    ranks = stats.rankdata(values)[: len(values) // size * size]
    if not ranks.var():
        return 1.0
    return max(1.0, size * float(ranks.reshape(-1, size).mean(1).var(ddof=1) / ranks.var()))
