"""Horovod, which does not use torch.distributed."""

import sys


def rank_and_workers() -> tuple[int, int] | None:
    horovod = sys.modules.get("horovod.torch")
    return (horovod.rank(), horovod.size()) if horovod and horovod.is_initialized() else None
