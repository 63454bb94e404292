"""Gives every script the same rows in each step of its probe, whatever its sampler would choose."""

import hashlib
import heapq
import itertools
import json
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from bench.observer.batches import Epoch
from bench.observer.draws import generators_in, seeded, states
from bench.observer.patching import around
from bench.observer.sketch import sketch, statistics, tensors_in
from bench.observer.weight_files import draft_of
from bench.wire.observed import ALIGNED_STEPS, OwnRows

_RECORDED_ROWS = 2048
_HEAD_ROWS = 8
_SEARCH_SECONDS = 3.0
_LONGEST_EPOCH = 2**20
"""A sampler is read up to this many rows, to see which part of the data set it covers."""
_LOWEST_INDICES = 256
_VARIANTS = 128
_VARIANT_SECONDS = 1.0
_GENERATORS: dict[int, tuple[Any, list[Any]]] = {}
"""By the id of a data set or a collate function, which is kept so that no other gets its id."""


@dataclass
class _Replacement:
    dataset: Any
    batches: Iterator[Any]
    """What the script's own sampler yields."""
    own: list[int]
    epoch_rows: int | None
    order: Sequence[int]
    """The indices at which this data set has the baseline's first rows."""
    lowest: list[int]
    position: int = 0
    latest: tuple[list[int], list[slice]] | None = None
    """The sampler's latest batch, and what took its place."""


class Rows:
    """Batch m of rank r among W gets the b rows from (m * W + r) * b on. A step then has the same
    rows over all ranks, however a script divides it into ranks and micro-batches."""

    def __init__(
        self, baseline: Path, random_marker: Path, place: Callable[[], tuple[int, int]]
    ) -> None:
        """`place` gives r and W."""
        self._place = place
        self.winding_up = False
        """Once set, each epoch ends after one batch."""
        self._file, self._random_marker = baseline / "rows.json", random_marker
        self._replacements: dict[Epoch, _Replacement | None] = {}
        self._orders: dict[int, list[int] | None] = {}
        self._gave_up: set[int] = set()
        around(_MapDatasetFetcher, "fetch", self._fetch)

    def next_batch(self, epoch: Epoch, iterator: Any) -> Any:
        """Returns each row's index with its place in the order, which `_fetch` seeds it with.

        A slice holds the two, since it reaches a loader's workers and no sampler yields one.
        """
        if epoch not in self._replacements:
            self._replacements[epoch] = self._begin(epoch, iterator)
        if not (state := self._replacements[epoch]):
            return next(iterator._sampler_iter)
        if self.winding_up and state.position:
            raise StopIteration
        own, (rank, workers) = [*map(int, next(state.batches))], self._place()
        # A sampler may repeat a batch on purpose, as TRL's does for each micro-batch of a rollout.
        if not state.latest or state.latest[0] != own or len(own) == 1:
            first, order = state.position + rank * len(own), state.order
            state.position += workers * len(own)
            rows = range(first, first + len(own))
            state.latest = own, [slice(order[row % len(order)], row) for row in rows]
        return state.latest[1]

    def dataset_of(self, epoch: Epoch | None) -> Any:
        state = self._replacements.get(epoch) if epoch else None
        return state.dataset if state else None

    def are_repeatable(self, epoch: Epoch) -> bool:
        """Whether a row is the same each time, once all generators that were found are seeded."""
        dataset = self.dataset_of(epoch)
        head = range(min(len(dataset), _HEAD_ROWS))
        return all(_digest(dataset, row) == _digest(dataset, row) for row in head)

    def note_second_epoch(self, rows: OwnRows, epoch: Epoch, first: Epoch | None) -> bool:
        """Returns whether this epoch is over the same data set as `first`."""
        state = self._replacements.get(epoch)
        if not state or state.dataset is not self.dataset_of(first):
            return False
        rows.second_epoch, rows.lowest = state.own, [*rows.lowest[:1], state.lowest]
        return True

    def describe(self, epoch: Epoch, is_writer: bool) -> OwnRows:
        """Call this after the first step. The baseline also leaves digests of its rows."""
        state = self._replacements[epoch]
        assert state
        count = len(state.dataset)
        if is_writer and not self._file.exists():
            needed = min(len(state.order), _RECORDED_ROWS, ALIGNED_STEPS * state.position)
            digests = [_digest(state.dataset, row) for row in state.order[:needed]]
            draft_of(self._file).write_text(json.dumps(digests))
        head = "".join(_digest(state.dataset, row) for row in range(min(count, _HEAD_ROWS)))
        found = bool(self._orders.get(id(state.dataset))), id(state.dataset) in self._gave_up
        rows = OwnRows(count, _hashed(head.encode()), state.own, state.epoch_rows, *found)
        rows.lowest = [state.lowest] if state.lowest else []
        weights = getattr(getattr(epoch.loader, "sampler", None), "weights", None)
        if isinstance(weights, torch.Tensor):
            rows.weights = statistics(weights / weights.sum(), len(weights))
        rows.variants, rows.draws = _variants(state.dataset, state.order)
        return rows

    def _begin(self, epoch: Epoch, iterator: Any) -> _Replacement | None:
        dataset, sampler = iterator._dataset, iterator._sampler_iter
        first = list(itertools.islice(sampler, 1))
        is_plain = first and all(
            isinstance(row, numbers.Integral | torch.Tensor) for row in first[0]
        )
        if not is_plain or not hasattr(dataset, "__len__"):
            epoch.sampler = iterator._sampler_iter = itertools.chain(first, sampler)
            return None
        epoch_rows = None
        with suppress(TypeError):  # an endless sampler has no length
            epoch_rows = len(iterator._index_sampler) * len(first[0])
        is_read_whole = epoch_rows and epoch_rows <= _LONGEST_EPOCH
        wanted = _LONGEST_EPOCH if is_read_whole else _RECORDED_ROWS
        first += itertools.islice(sampler, wanted // len(first[0]))
        own = [int(row) for batch in first for row in batch]
        lowest = heapq.nsmallest(_LOWEST_INDICES, set(own)) if is_read_whole else []
        # A sampler over a part of the data set may be keeping the validation rows out.
        is_part = is_read_whole and len(set(own)) == len(own) <= len(dataset) - len(first[0])
        own_order = sorted(own) if is_part and self._place()[1] == 1 else range(len(dataset))
        if id(dataset) not in self._orders and not self.winding_up:
            self._orders[id(dataset)] = self._search(dataset, own_order)
        order = self._orders.get(id(dataset)) or own_order
        batches = itertools.chain(first, sampler)
        return _Replacement(dataset, batches, own[:_RECORDED_ROWS], epoch_rows, order, lowest)

    def _search(self, dataset: Any, own_order: Sequence[int]) -> list[int] | None:
        """A script may have shuffled its data set once, before giving it to the loader."""
        wanted = json.loads(self._file.read_text()) if self._file.exists() else []
        head = zip(own_order[:_HEAD_ROWS], wanted, strict=False)
        if all(_digest(dataset, row) == digest for row, digest in head):
            return None
        missing, found, deadline = set(wanted), {}, time.monotonic() + _SEARCH_SECONDS
        for row in range(len(dataset)):
            found[digest := _digest(dataset, row)] = row
            missing.discard(digest)
            if not missing:
                return [found[digest] for digest in wanted]
            if time.monotonic() > deadline:
                if len(missing) < len(set(wanted)):
                    self._gave_up.add(id(dataset))
                break
        return None

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """Each row gets the same random augmentation, whichever worker and batch it is in."""
        if not fetcher.auto_collation:
            return original(fetcher, indices)
        placed = [each if type(each) is slice else slice(each, 0) for each in indices]
        if _loads_whole_batches(fetcher.dataset):
            with seeded(placed[0].stop, _generators(fetcher.dataset)):
                return original(fetcher, [each.start for each in placed])
        rows = [_row(fetcher.dataset, each.start, seed=each.stop) for each in placed]
        with seeded(0, own := _generators(fetcher.collate_fn)):
            before, batch = states(own), fetcher.collate_fn(rows)
            if states(own) != before:
                self._random_marker.touch()
        return batch


def _row(dataset: Any, index: Any, seed: int = 0) -> Any:
    with seeded(seed, _generators(dataset)):
        return _loaded(dataset, index)


def _generators(owner: Any) -> list[Any]:
    if id(owner) not in _GENERATORS:
        _GENERATORS[id(owner)] = owner, generators_in(owner)
    return _GENERATORS[id(owner)][1]


def _loaded(dataset: Any, index: Any) -> Any:
    several = getattr(dataset, "__getitems__", None)
    if not several:
        return dataset[index]
    rows = several([index])
    return rows[0] if isinstance(rows, list) and len(rows) == 1 else rows


def _loads_whole_batches(dataset: Any) -> bool:
    """`__getitems__` may return a finished batch in place of a list of rows."""
    if not (several := getattr(dataset, "__getitems__", None)):
        return False
    with seeded(0, _generators(dataset)):
        rows = several([0])
    return not isinstance(rows, list) or len(rows) != 1


def _variants(dataset: Any, order: Sequence[int]) -> tuple[list[list[float]], str]:
    """Loads the first row under many seeds, to show what its augmentation can make of it."""
    found, used, deadline = [], [], time.monotonic() + _VARIANT_SECONDS
    for seed in range(_VARIANTS):
        with seeded(seed, own := _generators(dataset)):
            before, row = states(own), _loaded(dataset, order[0])
            if (after := states(own)) == before:
                return [], ""
        used.append(sorted(set(after.values()) - set(before.values())))
        if tensors := [tensor for _, tensor in tensors_in(row)]:
            found.append(sketch(max(tensors, key=torch.numel))[:2])
        if seed >= _HEAD_ROWS and time.monotonic() > deadline:
            break
    return found, _hashed(repr(used[:_HEAD_ROWS]).encode())


def _digest(dataset: Any, index: int) -> str:
    """Digests the row's largest part, so that a tuple and a dictionary of it are the same row."""
    parts = list(_parts(_row(dataset, index)))
    return _hashed(
        max(parts, key=lambda part: (len(part), len(set(part[:4096])), part), default=b"")
    )


def _parts(row: Any) -> Iterator[bytes]:
    if isinstance(row, str):
        yield row.encode(errors="replace")
    elif hasattr(row, "tolist") and hasattr(row, "flatten"):
        yield repr(row.flatten()[:: max(1, len(row.flatten()) // 512)].tolist()).encode()
    elif isinstance(row, list | tuple) and row and isinstance(row[0], numbers.Number):
        yield repr(list(row[:: max(1, len(row) // 512)])).encode()
    elif isinstance(row, Mapping | list | tuple):
        for part in row.values() if isinstance(row, Mapping) else row:
            yield from _parts(part)
    elif hasattr(row, "tobytes"):  # an image
        yield row.tobytes()


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
