"""Which samples each step has, and which of them go to which rank."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from bench.worker.order import Order
from bench.worker.place import Place
from bench.worker.protocol import Batch, Workload

Indices = NDArray[np.int64]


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


def share(indices: Indices, place: Place, order: Order) -> list[Indices]:
    """This rank's micro-batches of a step."""
    return np.array_split(np.split(indices, place.size)[place.rank], order.micro_batches)


def load(workload: Workload, indices: Indices, order: Order, device: torch.device) -> Batch:
    fixed = order.job["padding"] == "max_length"
    width = order.job["max_length"] if fixed else int(workload.lengths(indices).max())
    batch = workload.collate(indices, width)
    if device.type == "cpu":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
