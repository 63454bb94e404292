"""torch's DTensor, on which FSDP2 and tensor parallelism are built."""

import math
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist

from bench.observer.patching import instances
from bench.observer.sharding.shard import Shard
from bench.worker.tensors import gathered, is_sharded, local

_SPLITS_THE_BATCH = re.compile(r"dp|data|batch|^ep$|expert")
"""The usual names of a mesh's axes along which the ranks are given different rows."""


class Peers(NamedTuple):
    """The ranks among which tensor parallelism splits each layer. They all need the same rows."""

    size: int = 1
    stride: int = 1
    """How far apart their ranks are."""

    def first(self, rank: int) -> int:
        """Returns the lowest rank that needs this one's rows."""
        return rank - rank // self.stride % self.size * self.stride

    def data_rank(self, rank: int) -> int:
        return rank // (self.stride * self.size) * self.stride + rank % self.stride


def shard(tensor: Any) -> Shard:
    """A tensor that is split by anything but rows is gathered, one tensor at a time."""
    axes = _axes_of_rows(tensor)
    if axes is None:
        return Shard(gathered(tensor))
    mesh, first, rows = tensor.device_mesh, 0, tensor.shape[0] if axes else 0
    for axis in axes:  # each cuts the rows as torch.chunk does
        size = math.ceil(rows / mesh.size(axis))
        skipped = min(rows, size * mesh.get_local_rank(axis))
        first, rows = first + skipped, min(size, rows - skipped)
    offset = first * math.prod(tensor.shape[1:])
    return Shard(local(tensor), offset, tuple(mesh.get_group(axis) for axis in axes))


def write_back(tensor: Any, changed: Shard) -> None:
    """Keeps this rank's part of a shard that had to be gathered."""
    if _axes_of_rows(tensor) is None:
        whole = type(tensor.data).from_local(changed.values, tensor.device_mesh, run_check=False)
        local(tensor).copy_(local(whole.redistribute(placements=tensor.placements)))


def peers(parameters: Iterable[Any]) -> Peers:
    """An axis that splits parameters, and is not FSDP's, belongs to tensor parallelism."""
    splits = {
        (p.device_mesh, axis)
        for p in filter(is_sharded, parameters)
        for axis, placement in enumerate(p.placements)
        if not placement.is_replicate()
    }
    of_fsdp = _ranks_of_fsdp() if splits else []
    for mesh, axis in splits:
        name = mesh.mesh_dim_names[axis] if mesh.mesh_dim_names else ""
        ranks = _ranks(mesh, axis)
        if len(ranks) > 1 and ranks not in of_fsdp and not _SPLITS_THE_BATCH.search(name):
            return Peers(len(ranks), ranks[1] - ranks[0])
    return Peers()


def _axes_of_rows(tensor: Any) -> list[int] | None:
    """Returns the mesh's axes that split the tensor, or None if some split is not by rows."""
    splits = {at: each for at, each in enumerate(tensor.placements) if not each.is_replicate()}
    is_by_rows = all(type(each).__name__ == "Shard" and each.dim == 0 for each in splits.values())
    return list(splits) if is_by_rows else None


def _ranks_of_fsdp() -> list[list[int]]:
    # The class has moved between modules, and is only there if the script uses FSDP2.
    modules = [each for name, each in sys.modules.items() if name.endswith("._fsdp_param_group")]
    groups = [each for module in modules for each in instances(module.FSDPParamGroup)]
    meshes = {each.mesh_info.mesh for each in groups}
    return [_ranks(mesh, axis) for mesh in meshes for axis in range(mesh.ndim)]


def _ranks(mesh: Any, axis: int) -> list[int]:
    ranks: list[int] = dist.get_process_group_ranks(mesh.get_group(axis))
    return ranks
