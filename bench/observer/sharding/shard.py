"""The stretch of a tensor that one rank holds, so that nothing has to be gathered to measure it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Shard:
    """Consecutive values of a flattened tensor. A tensor that is not split is one shard."""

    values: torch.Tensor
    offset: int = 0
    groups: tuple[Any, ...] = ()
    """The process groups whose other ranks hold the rest."""

    def total(self, figures: torch.Tensor) -> torch.Tensor:
        """Adds up what each rank has found in its own shard. They all call this together."""
        for group in self.groups:
            on_gpus = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
            figures = figures.cuda() if on_gpus else figures.cpu()
            dist.all_reduce(figures, group=group)
        return figures

    def moved(self, by: int) -> Shard:
        return replace(self, offset=self.offset + by)

    def within(self, start: int, end: int) -> Shard:
        """Returns what it holds of the values from `start` to `end`, as a shard of those."""
        first, last = (max(0, each - self.offset) for each in (start, end))
        return Shard(self.values.flatten()[first:last], max(0, self.offset - start), self.groups)
