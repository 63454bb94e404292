"""A parameter, in whichever way a stack stores it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bench.observer.sharding import dtensor, zero
from bench.observer.sharding.shard import Shard
from bench.worker.tensors import is_sharded, local


class Held:
    """A plain tensor, a DTensor or one of ZeRO-3's. FSDP1 has a subclass.

    All ranks ask for a weight or a gradient together, since it may have to be gathered.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        """What an optimizer is given."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))

    def weight(self) -> Shard:
        if zero.is_partitioned(self.tensor):
            return zero.shard(self.tensor, self.tensor.ds_tensor)
        return shard_of(self.tensor)

    def gradient(self) -> Shard | None:
        return None if self.tensor.grad is None else shard_of(self.tensor.grad)

    def has_gradient(self) -> bool:
        """Whether this rank holds any gradient other than zero. It waits for no other rank."""
        gradient = self.tensor.grad
        return gradient is not None and (gradient.is_sparse or any_nonzero(local(gradient)))

    @contextmanager
    def writable(self) -> Iterator[Shard]:
        """Whatever is written into the shard's values becomes the weight."""
        yield (shard := self.weight())
        if zero.is_partitioned(self.tensor):
            zero.refresh(self.tensor)
        elif is_sharded(self.tensor):
            dtensor.write_back(self.tensor, shard)


def shard_of(tensor: Any) -> Shard:
    if is_sharded(tensor):
        return dtensor.shard(tensor.detach())
    return Shard(tensor.detach().to_dense() if tensor.is_sparse else tensor.detach())


def any_nonzero(tensor: torch.Tensor) -> bool:
    """The first values usually settle it."""
    flat = tensor.flatten()
    return bool(flat[:1024].any()) or bool(flat.count_nonzero())
