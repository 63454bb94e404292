"""Which samples each step has, and this rank's batches of them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from bench.wire.rank_config import RankConfig
from bench.worker import packing, sharing
from bench.worker.place import Place
from bench.worker.protocol import Batch, Workload
from bench.worker.sharing import Indices

_SURVEYED_STEPS = 1000
_SIZE_QUANTILES = (0.06, 0.17, 0.3, 0.43, 0.56, 0.68, 0.79, 0.88, 0.95, 0.99, 1)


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
        rounds = config.job["padding"] == "packed" and config.job["compile"]
        self._sizes = self._packed_sizes() if rounds else []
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
        workload, indices = self._workload, self._samples.step(number)
        own = self._shares(indices)[self._place.rank]
        batches = [collate(workload, indices[part], self._config, self._sizes) for part in own]
        return batches, workload.weight(indices)

    def _shares(self, indices: Indices) -> list[list[Indices]]:
        job, counts = self._config.job, (self._place.size, self._config.micro_batches)
        if not job["sort_by_length"] or job["padding"] == "max_length":
            return sharing.in_order(len(indices), *counts)
        share = sharing.by_total_length if job["padding"] == "packed" else sharing.by_length
        return share(self._workload.lengths(indices), *counts)

    def _packed_sizes(self) -> list[int]:
        """Chooses the few lengths to round to, from those that the first steps have."""
        job, lengths = self._config.job, self._workload.lengths
        steps = map(self._samples.step, range(1, _SURVEYED_STEPS + 1))
        totals = [lengths(s[part]).sum() for s in steps for own in self._shares(s) for part in own]
        usual = np.quantile(totals, _SIZE_QUANTILES)
        rounded = {int(-(-size // 8) * 8) for size in usual}  # tensor cores work in eights
        return sorted({*rounded, job["micro_batch"] * job["max_length"]})


def collate(
    workload: Workload,
    indices: Indices,
    config: RankConfig,
    packed_sizes: Sequence[int] = (),
    width: int | None = None,
) -> Batch:
    padding, lengths = config.job["padding"], workload.lengths(indices)
    width = width or (config.job["max_length"] if padding == "max_length" else int(lengths.max()))
    batch = workload.collate(indices, width)
    if padding == "packed":
        batch.inputs.update(packing.inputs(lengths, width, packed_sizes))
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
