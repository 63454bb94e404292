"""Deal a step's samples to ranks and micro-batches. The step's gradient is the same either way."""

import heapq

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def in_order(samples: int, ranks: int, micro_batches: int) -> list[list[Indices]]:
    """Returns each rank's micro-batches, as positions among the step's samples."""
    return [np.array_split(own, micro_batches) for own in np.split(np.arange(samples), ranks)]


def by_total_length(lengths: Indices, ranks: int, micro_batches: int) -> list[list[Indices]]:
    """Makes micro-batches with as many samples as `in_order`'s, and nearly equal token counts."""
    room = [len(part) for own in in_order(len(lengths), ranks, micro_batches) for part in own]
    parts: list[list[int]] = [[] for _ in room]
    lightest = [(0, number) for number in range(len(room))]
    for sample in np.argsort(-lengths, kind="stable").tolist():
        total, number = heapq.heappop(lightest)
        parts[number].append(sample)
        if len(parts[number]) < room[number]:
            heapq.heappush(lightest, (total + int(lengths[sample]), number))
    arrays = [np.array(part) for part in parts]
    return [arrays[rank * micro_batches : (rank + 1) * micro_batches] for rank in range(ranks)]


def by_length(lengths: Indices, ranks: int, micro_batches: int) -> list[list[Indices]]:
    """Makes micro-batches of nearly equal padded size, with few long samples or many short ones.

    None is larger than the largest that `in_order` could make of these samples.
    """
    order = np.argsort(-lengths, kind="stable")
    widths: list[int] = lengths[order].tolist()
    spans = _cut(widths, ranks * micro_batches)
    shares: list[list[Indices]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for first, end in sorted(spans, key=lambda span: -_size(widths, *span)):
        free = (rank for rank in range(ranks) if len(shares[rank]) < micro_batches)
        rank = min(free, key=loads.__getitem__)
        shares[rank].append(order[first:end])
        loads[rank] += _size(widths, first, end)
    return shares


def _size(widths: list[int], first: int, end: int) -> int:
    return widths[first] * (end - first)


def _cut(widths: list[int], count: int) -> list[tuple[int, int]]:
    """Cuts the falling `widths` into `count` spans, so that the largest is as small as can be."""
    low, high = widths[0], widths[0] * len(widths)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_fill(widths, middle)) <= count else (middle + 1, high)
    spans = _fill(widths, low)
    while len(spans) < count:
        # The spare cuts go where they save the most padding.
        _, first, at, end = max(
            ((widths[first] - widths[at]) * (end - at), first, at, end)
            for first, end in spans
            for at in range(first + 1, end)
        )
        spans.remove((first, end))
        spans += [(first, at), (at, end)]
    return spans


def _fill(widths: list[int], limit: int) -> list[tuple[int, int]]:
    spans, first = [], 0
    while first < len(widths):
        end = min(first + limit // widths[first], len(widths))
        spans.append((first, end))
        first = end
    return spans
