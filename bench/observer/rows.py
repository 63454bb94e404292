"""Gives every script the same rows in each step of its probe, whatever its sampler would choose."""

import hashlib
import itertools
import json
import numbers
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from bench.observer.batches import Epoch
from bench.observer.link import rank_and_workers
from bench.observer.patching import around
from bench.wire.observed import LOSS_FACTORS, OwnRows

_RECORDED_ROWS = 2048
_HEAD_ROWS = 8
_SEARCH_SECONDS = 3.0


@dataclass
class _Replacement:
    dataset: Any
    batches: Iterator[Any]
    """What the script's own sampler yields."""
    own: list[int]
    epoch_rows: int | None
    order: list[int] | None
    """The indices at which this data set has the baseline's first rows, if not at its start."""
    position: int = 0


class Rows:
    """Batch m of rank r among W gets the b rows from (m * W + r) * b on. A step then has the same
    rows over all ranks, however a script divides it into ranks and micro-batches."""

    def __init__(self, baseline: Path, random_marker: Path) -> None:
        self.winding_up = False
        """Once set, each epoch ends after one batch."""
        self._file, self._random_marker = baseline / "rows.json", random_marker
        self._replacements: dict[Epoch, _Replacement | None] = {}
        self._orders: dict[int, list[int] | None] = {}
        self._gave_up: set[int] = set()
        around(_MapDatasetFetcher, "fetch", self._fetch)

    def next_batch(self, epoch: Epoch, iterator: Any) -> Any:
        if epoch not in self._replacements:
            self._replacements[epoch] = self._begin(epoch, iterator)
        if not (state := self._replacements[epoch]):
            return next(iterator._sampler_iter)
        if self.winding_up and state.position:
            raise StopIteration
        size, (rank, workers) = len(next(state.batches)), rank_and_workers()
        first, order = state.position + rank * size, state.order or range(len(state.dataset))
        state.position += workers * size
        return [order[row % len(order)] for row in range(first, first + size)]

    def dataset_of(self, epoch: Epoch | None) -> Any:
        state = self._replacements.get(epoch) if epoch else None
        return state.dataset if state else None

    def own_indices(self, epoch: Epoch, like: Epoch | None) -> list[int] | None:
        """Returns what the sampler chose, if this epoch is over the same data set as `like`."""
        state = self._replacements.get(epoch)
        return state.own if state and state.dataset is self.dataset_of(like) else None

    def describe(self, epoch: Epoch, is_writer: bool) -> OwnRows:
        """Call this after the first step. The baseline also leaves digests of its rows."""
        state = self._replacements[epoch]
        assert state
        count = len(state.dataset)
        if is_writer and not self._file.exists():
            needed = min(count, _RECORDED_ROWS, len(LOSS_FACTORS) * state.position)
            digests = [_digest(state.dataset, row) for row in range(needed)]
            self._file.with_suffix(".draft").write_text(json.dumps(digests))
        head = "".join(_digest(state.dataset, row) for row in range(min(count, _HEAD_ROWS)))
        found = bool(state.order), id(state.dataset) in self._gave_up
        return OwnRows(count, _hashed(head.encode()), state.own, state.epoch_rows, *found)

    def _begin(self, epoch: Epoch, iterator: Any) -> _Replacement | None:
        dataset, sampler = iterator._dataset, iterator._sampler_iter
        first = list(itertools.islice(sampler, 1))
        is_plain = first and all(
            isinstance(row, numbers.Integral | torch.Tensor) for row in first[0]
        )
        if not is_plain or not hasattr(dataset, "__len__"):
            epoch.sampler = iterator._sampler_iter = itertools.chain(first, sampler)
            return None
        first += itertools.islice(sampler, _RECORDED_ROWS // len(first[0]))
        own, epoch_rows = [int(row) for batch in first for row in batch], None
        with suppress(TypeError):  # an endless sampler has no length
            epoch_rows = len(iterator._index_sampler) * len(first[0])
        if id(dataset) not in self._orders and not self.winding_up:
            self._orders[id(dataset)] = self._search(dataset)
        order = self._orders.get(id(dataset))
        return _Replacement(dataset, itertools.chain(first, sampler), own, epoch_rows, order)

    def _search(self, dataset: Any) -> list[int] | None:
        """A script may have shuffled its data set once, before giving it to the loader."""
        wanted = json.loads(self._file.read_text()) if self._file.exists() else []
        head = range(min(len(dataset), len(wanted), _HEAD_ROWS))
        if all(_digest(dataset, row) == wanted[row] for row in head):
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
        rows = [_row(fetcher.dataset, index) for index in indices]
        with _seeded():
            before, batch = random_state(), fetcher.collate_fn(rows)
            if random_state() != before:
                self._random_marker.touch()
        return batch


def seed(value: int) -> None:
    random.seed(value)
    torch.default_generator.manual_seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


def random_state() -> Any:
    numpy = sys.modules.get("numpy")
    own = repr(numpy.random.get_state()[2:]) if numpy else None
    return random.getstate(), bytes(torch.get_rng_state().untyped_storage()[:64].tolist()), own


@contextmanager
def _seeded() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = numpy.random.get_state() if numpy else None
    seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _row(dataset: Any, index: Any) -> Any:
    with _seeded():
        several = getattr(dataset, "__getitems__", None)
        return several([index])[0] if several else dataset[index]


def _digest(dataset: Any, index: int) -> str:
    """Digests the row's largest part, so that a tuple and a dictionary of it are the same row."""
    parts = list(_parts(_row(dataset, index)))
    return _hashed(
        max(parts, key=lambda part: (len(part), len(set(part[:4096])), part), default=b"")
    )


def _parts(row: Any) -> Iterator[bytes]:
    if isinstance(row, str):
        yield row.encode(errors="replace")
    elif hasattr(row, "tolist"):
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
