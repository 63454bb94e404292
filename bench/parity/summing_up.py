"""Sums up the ranks' detailed records of a script that ran as it was written."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

from numpy.typing import NDArray

from bench.parity.joining import first_apart, leaders
from bench.parity.sketches import joined, relative_gap
from bench.wire.as_written import (
    AsWritten,
    AsWrittenStep,
    Departure,
    Draw,
    SharedDraws,
    Source,
    StepDetail,
)

_PARTS: tuple[Literal["activations", "gradients", "buffers"], ...]
_PARTS = ("activations", "gradients", "buffers")
_LEAST_JUMP = 1e-6
_GROWTH = 20
_MOST_DEPARTURES = 30


def sum_up(
    ranks: Sequence[Sequence[StepDetail]],
    data_ranks: Sequence[int],
    table: NDArray[Any],
    loader_draws: Sequence[Draw],
    first_script: Sequence[StepDetail],
) -> AsWritten:
    """`table` has the steps' events. `first_script` is rank 0 of the experiment's first script."""
    steps, known_rows = [], set[int]()
    of_all = list(zip(*ranks, strict=False))[: len(table)]
    first = leaders(data_ranks)
    details = [[step[rank] for rank in first] for step in of_all]
    for event, each in zip(table, details, strict=False):
        steps.append(_step(event, each, known_rows))
    own = [each[0] for each in details]
    datasets = {step.dataset for step in own}
    loader_draws = [
        each for each in loader_draws if each.dataset in datasets and each.rank in first
    ]
    counts = Counter(source for step in own for source in {each.source for each in step.draws})
    counts["loader"] = len(loader_draws)
    apart_at, apart_in = first_apart([[each.gradients for each in step] for step in of_all])
    is_a_stream, has_loader = any(step.is_a_stream for step in own), datasets != {None}
    return AsWritten(
        steps,
        compiled=any(step.compiled for step in own),
        draws_in=[source for source in get_args(Source) if counts[source] >= max(1, len(own) / 4)],
        shared_draws=[*_shared_in_loaders(loader_draws), *_shared_in_steps(details)],
        recomputed=next((step.recomputed for step in own if step.recomputed is not None), None),
        stale_cast=next((step.stale_cast for step in own if step.stale_cast), None),
        unseen_change=next((step.unseen_change for step in own if step.unseen_change), None),
        gradients_apart_at=apart_at,
        apart_in=apart_in,
        reads="stream" if is_a_stream else "rows" if has_loader else "no_loader",
        peers_get_other_rows=any(
            each.rows != step[data_ranks.index(data_rank)].rows
            for step in of_all
            for each, data_rank in zip(step, data_ranks, strict=True)
        ),
        departures=sorted(_departures(first_script, own), key=lambda d: d.step)[:_MOST_DEPARTURES],
    )


def _step(event: Any, ranks: Sequence[StepDetail], known_rows: set[int]) -> AsWrittenStep:
    first, rows = ranks[0], [row for rank in ranks for row in rank.rows]
    new_rows = set(rows) - known_rows
    known_rows |= new_rows
    draws = [each.state for rank in ranks for each in rank.draws]
    return AsWrittenStep(
        float(event["loss"]),
        int(event["samples"]),
        bool(event["skipped"]),
        first.passes,
        first.learning_rates[:1] + first.learning_rates[-1:],
        joined(first.gradients.values()),
        first.change,
        joined(first.buffers.values()),
        inputs=zlib.crc32(repr(sorted(rows)).encode()) if rows else None,
        rows=len(rows),
        new_rows=len(new_rows),
        draws=f"{zlib.crc32(repr(draws).encode()):x}" if draws else "",
        weights_replaced=first.weights_replaced,
        model_draws=any(each.source == "model" for each in first.draws),
        in_eval_mode=first.in_eval_mode,
        counter=first.counter,
        averages=first.averages,
        forgotten_buffer=first.forgotten_buffer,
    )


def _shared_in_loaders(draws: Sequence[Draw]) -> Iterator[SharedDraws]:
    by_state = defaultdict(list)
    for each in draws:
        by_state[each.state].append((each.rank, each.worker))
    repeats = [places for places in by_state.values() if len(places) > 1]
    if any(len({rank for rank, _ in places}) > 1 for places in repeats):
        yield SharedDraws("ranks", "loader")
    if any(len(set(places)) > len({rank for rank, _ in places}) for places in repeats):
        yield SharedDraws("workers", "loader")
    # One batch may be loaded twice by a script that looks at its data before it trains.
    elif sum(len(places) - len(set(places)) for places in repeats) > max(2, len(draws) / 10):
        yield SharedDraws("steps", "loader")


def _shared_in_steps(steps: Sequence[Sequence[StepDetail]]) -> Iterator[SharedDraws]:
    sources: tuple[Source, ...] = ("loop", "model")
    for source in sources:
        known, repeats, shared_by_ranks = set[str](), [], 0
        for number, ranks in enumerate(steps, 1):
            first, *others = ({d.state for d in rank.draws if d.source == source} for rank in ranks)
            shared_by_ranks += any(first & each for each in others)
            if first & known:
                repeats.append(number)
            known |= first
        if shared_by_ranks > len(steps) / 2:
            yield SharedDraws("ranks", source)
        if len(repeats) > max(2, len(steps) / 10):
            yield SharedDraws("steps", source, repeats[0])


def _departures(theirs: Sequence[StepDetail], own: Sequence[StepDetail]) -> Iterator[Departure]:
    """Finds the steps in which a gap opens suddenly, and the first place that shows it."""
    for part in _PARTS:
        worst = 0.0
        for number, (x, y) in enumerate(zip(theirs, own, strict=False), 1):
            gaps = _gaps(getattr(x, part), getattr(y, part))
            places = [name for name, gap in gaps.items() if gap > max(_LEAST_JUMP, _GROWTH * worst)]
            if places:  # the backward pass goes through the parameters in reverse
                yield Departure(number, part, places[-1 if part == "gradients" else 0])
            worst = max(worst, *gaps.values(), 0.0)


def _gaps(x: Mapping[str, Any], y: Mapping[str, Any]) -> dict[str, float]:
    def as_sketch(value: float | list[float]) -> list[float]:
        return value if isinstance(value, list) else [value]

    return {name: relative_gap(as_sketch(x[name]), as_sketch(y[name])) for name in y if name in x}
