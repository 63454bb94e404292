"""Counts the samples and tokens of each step, from the batches that data loaders hand out."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import default_collate


@dataclass(eq=False)
class Epoch:
    """One pass over one data loader."""

    sampler: Any
    loader: Any = None
    """The loader's index sampler, which is the same object in all of its epochs."""
    dataset: Any = None
    began: float = field(default_factory=time.perf_counter)
    last_used: float = 0.0
    sizes: deque[int] = field(default_factory=deque)
    """The sizes of the batches that have been ordered from the loader's workers."""
    batch_size: int | None = None
    """Set if the loader itself puts rows together. An epoch's last batch may be smaller."""
    stacks_rows: bool = False
    """Whether the rows are known to lie along the first axis."""
    iterator: Callable[[], Any] = lambda: None
    """A weak reference, since the loader's workers live as long as its iterator does."""
    workers: int = 0
    draws: int = 0
    latest_samples: int | None = None
    trains: bool = False

    @classmethod
    def of(cls, iterator: Any) -> Epoch:
        """A loader with persistent workers uses the same iterator for all of its epochs."""
        epoch: Epoch | None = vars(iterator).get("_bench_epoch")
        if epoch is None or epoch.sampler is not iterator._sampler_iter:
            epoch = cls(iterator._sampler_iter, iterator._index_sampler, iterator._dataset)
            iterator._bench_epoch, epoch.workers = epoch, iterator._num_workers
            epoch.iterator = weakref.ref(iterator)
            if iterator._auto_collation:
                epoch.batch_size = getattr(iterator._index_sampler, "batch_size", None)
                epoch.stacks_rows = iterator._collate_fn is default_collate
        return epoch


@dataclass(frozen=True)
class Draw:
    """One request for a batch. The request that finds the epoch at its end has no samples."""

    epoch: Epoch
    seconds: float
    samples: int | None = 0
    """None if they cannot be counted for sure."""
    tokens: int = 0
    padded_tokens: int = 0
    ended: float = field(default_factory=time.perf_counter)
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    in_background: bool = field(
        default_factory=lambda: threading.current_thread() is not threading.main_thread()
    )
    """A thread draws at its own pace, so its batches need not be those of the present step."""
    is_a_copy: bool = False
    """Whether another rank counts this batch, because the two share each layer of the model."""

    @classmethod
    def of(cls, epoch: Epoch, seconds: float, batch: Any) -> Draw:
        samples = epoch.sizes.popleft() if epoch.sizes else _rows_of_stream(epoch, batch)
        if samples and not _holds(batch, samples):
            samples = None
        epoch.latest_samples = samples
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.is_cpu:
            return cls(epoch, seconds, samples, int(mask.count_nonzero()), mask.numel())
        return cls(epoch, seconds, samples)


class Batches:
    """Assigns draws to the steps that train on them.

    Some loops draw ahead: Accelerate's is always one batch early. Such a loop draws more before its
    first backward pass than it does between steps, and the difference is how far it is ahead.
    """

    def __init__(self) -> None:
        self.latest: Epoch | None = None
        """The epoch from which the latest backward pass took its batch."""
        self._candidate: Epoch | None = None
        self._draws: list[Draw] = []
        self._before_backward: list[int] = []
        self._passed = False
        self._queue: deque[Draw] = deque()

    def add(self, draw: Draw) -> None:
        self._draws.append(draw)
        if draw.with_gradients:
            self._candidate = draw.epoch

    def backward(self) -> None:
        if self._candidate:
            self.latest, self._candidate.trains = self._candidate, True
        if not self._passed and len(self._before_backward) < 2:
            self._before_backward.append(sum(each.epoch.trains for each in self._draws))
        self._passed = True

    def end_step(self) -> list[Draw]:
        """Returns all draws since the last call, including those of an evaluation."""
        draws, self._draws, self._passed = self._draws, [], False
        return draws

    def consumed(self, draws: list[Draw]) -> list[Draw]:
        """Takes each step's draws in turn, and returns those that the step trained on."""
        counts = self._before_backward
        # A script that draws nothing after its first step has put all of its batches in a list.
        ahead = max(0, counts[0] - counts[1]) if len(counts) == 2 and counts[1] else 0
        self._queue.extend(each for each in draws if each.epoch.trains)
        return [self._queue.popleft() for _ in range(len(self._queue) - ahead)]


def total_samples(draws: list[Draw], most_batches: int) -> int | None:
    """A step that drew more batches than its backward passes explain may have skipped some."""
    sizes = [each.samples for each in draws if each.samples != 0]
    return None if None in sizes or len(sizes) > most_batches else sum(filter(None, sizes))


def _holds(batch: Any, samples: int) -> bool:
    """A `collate_fn` may have dropped rows, and rows may have been packed beforehand."""
    sequences, lengths = _sequences(batch), set[int]()
    for part in _parts(batch):
        shape = part.shape if isinstance(part, torch.Tensor) else [len(part)]
        # The rows may be on the second axis, but a short first one may be what is left of them.
        lengths.update(length for length in shape[:2] if length <= shape[0])
    return sequences <= samples and (not lengths or samples in lengths | {sequences})


def _rows_of_stream(epoch: Epoch, batch: Any) -> int | None:
    """A batch that was not made from a list of indices may have its rows on any axis, or none."""
    lengths = {len(each) for each in _parts(batch) if isinstance(each, torch.Tensor) and each.ndim}
    if len(lengths) == 1 and (epoch.stacks_rows or epoch.batch_size in lengths):
        return lengths.pop()
    return None


def _sequences(batch: Any) -> int:
    """Counts the places at which `position_ids` start again."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2 or not positions.is_cpu:
        return 0
    return int(((positions[:, :-1] == 0) & (positions[:, 1:] == 1)).sum())


def _parts(batch: Any) -> Iterator[Any]:
    """Yields the tensors and lists in a batch."""
    if isinstance(batch, torch.Tensor | list | tuple):
        yield batch
    if isinstance(batch, list) and {*map(type, batch[:16])} == {int}:
        return  # token ids are too many to go through in every step
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _parts(part)
