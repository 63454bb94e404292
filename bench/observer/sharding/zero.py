"""DeepSpeed's ZeRO-3, which empties each parameter and gives every rank an equal part of it."""

from typing import Any

import torch
import torch.distributed as dist

from bench.observer.sharding.shard import Shard


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def shard(parameter: Any, part: torch.Tensor) -> Shard:
    """`part` is this rank's of the weight or the gradient. The last ranks' parts are padded."""
    group, size = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    offset = dist.get_rank(group) * size
    return Shard(part.detach().flatten()[: max(0, parameter.ds_numel - offset)], offset, (group,))


def refresh(parameter: Any) -> None:
    """Small parameters stay gathered between steps, and would not see a change to their parts."""
    if parameter.ds_status.name == "AVAILABLE":
        parameter.partition()
        parameter.all_gather()
