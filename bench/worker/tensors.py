"""Whole tensors from sharded ones, and the names of their types and devices."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class OnDemand(Mapping[str, Any]):
    """Makes each value when it is asked for and keeps none, so that they need not fit together."""

    def __init__(self, names: Collection[str], make: Callable[[str], Any]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def is_sharded(value: object) -> bool:
    return hasattr(value, "full_tensor")


def gathered(tensor: Any) -> torch.Tensor:
    """All ranks call this together."""
    whole: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor that may be sharded."""
    part: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(value: Any) -> Any:
    """Gathers a sharded tensor onto the host, where it never counts as the stack's GPU memory."""
    return gathered(value.detach()).cpu() if is_sharded(value) else value


def sharded_like(parameter: Any, value: Any) -> Any:
    if not is_sharded(parameter) or getattr(value, "shape", None) != parameter.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_names(tensors: Iterable[torch.Tensor]) -> str:
    return "+".join(sorted({dtype_name(tensor.dtype) for tensor in tensors}))


def gpu_uuid(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return None if uuid is None else str(uuid)
