"""Which samples each step has, and this rank's batches of them."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from bench.wire.rank_config import RankConfig
from bench.worker import sharing
from bench.worker.place import Place
from bench.worker.protocol import Batch, Workload
from bench.worker.sharing import Indices


class SampleStream:
    """Shuffled epochs laid end to end, so that every step has exactly the global batch."""

    def __init__(self, samples: int, global_batch: int, seed: int) -> None:
        self._samples, self._global_batch, self._seed = samples, global_batch, seed
        self._epoch, self._shuffle = -1, np.empty(0, np.int64)

    def step(self, number: int) -> Indices:
        position, end = (number - 1) * self._global_batch, number * self._global_batch
        parts = []
        while position < end:
            epoch, offset = divmod(position, self._samples)
            parts.append(self._shuffled(epoch)[offset : offset + end - position])
            position += len(parts[-1])
        return np.concatenate(parts)

    def _shuffled(self, epoch: int) -> Indices:
        if epoch != self._epoch:
            # RandomState's streams are frozen; Generator's may change between numpy releases.
            rng = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._epoch, self._shuffle = epoch, rng.permutation(self._samples)
        return self._shuffle


class Feed:
    """This rank's micro-batches of each step, and the weight of the whole step."""

    def __init__(self, workload: Workload, config: RankConfig, place: Place) -> None:
        self._workload, self._config, self._place = workload, config, place
        self._samples = SampleStream(len(workload), config.job["global_batch"], config.job["seed"])
        self._thread = ThreadPoolExecutor(1) if config.job["prefetch"] else None
        self._next: Future[tuple[list[Batch], float]] | None = None

    def take(self, number: int) -> tuple[list[Batch], float]:
        """Steps must be taken in order, since the next one may have been prefetched."""
        batches, weight = self._next.result() if self._next else self._build(number)
        batches = [to_device(batch, self._place.device) for batch in batches]
        if self._thread:
            self._next = self._thread.submit(self._build, number + 1)
        return batches, weight

    def settle(self) -> None:
        """Finish prefetching, so that it is paid for by this arm's turn and no other."""
        if self._next:
            self._next.result()

    def _build(self, number: int) -> tuple[list[Batch], float]:
        config, place, indices = self._config, self._place, self._samples.step(number)
        if config.job["sort_by_length"] and config.job["padding"] == "longest":
            lengths = self._workload.lengths(indices)
            shares = sharing.by_length(lengths, place.size, config.micro_batches)
        else:
            shares = sharing.in_order(len(indices), place.size, config.micro_batches)
        batches = [collate(self._workload, indices[part], config) for part in shares[place.rank]]
        return batches, self._workload.weight(indices)


def collate(workload: Workload, indices: Indices, config: RankConfig) -> Batch:
    fixed = config.job["padding"] == "max_length"
    width = config.job["max_length"] if fixed else int(workload.lengths(indices).max())
    return workload.collate(indices, width)


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
