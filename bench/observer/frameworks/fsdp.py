"""torch's sharded models."""

from collections.abc import Iterable
from typing import Any

from bench.worker.tensors import is_sharded


def hides(modules: Iterable[Any], parameters: Iterable[Any]) -> bool:
    """Whether the model is split in any other way than FSDP2's, whose weights can be gathered."""
    classes = {each.__name__ for module in modules for each in type(module).__mro__}
    if "FullyShardedDataParallel" in classes:
        return True
    sharded = filter(is_sharded, parameters)
    split_axes = [sum(not each.is_replicate() for each in p.placements) for p in sharded]
    return bool(split_axes) and ("FSDPModule" not in classes or max(split_axes) > 1)
