"""Measures the collectives that a stack or a script calls from Python."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

# Each method of a process group, with its kind of traffic and the position of the whole tensor
# among its arguments. torch has renamed some, so not all exist in one release.
_METHODS = {
    "allreduce": ("reduced_bytes", 0),
    "allreduce_coalesced": ("reduced_bytes", 0),
    "reduce": ("reduced_bytes", 0),
    "reduce_scatter": ("reduced_bytes", 1),
    "reduce_scatter_single": ("reduced_bytes", 1),
    "_reduce_scatter_base": ("reduced_bytes", 1),
    "allgather": ("gathered_bytes", 0),
    "all_gather_single": ("gathered_bytes", 0),
    "_allgather_base": ("gathered_bytes", 0),
}
_not_compiled = torch._compile._disable_dynamo


class Meter(Protocol):
    def count(self, name: str, amount: int) -> None: ...

    def communicating(self) -> AbstractContextManager[None]: ...


def watch(meter: Meter, device: torch.device) -> None:
    """Counts the bytes of every collective call and, on a CPU, the time spent waiting for them.
    On a GPU the host does not wait, so only a profile shows that time."""

    def counted(method: Callable[..., Any], kind: str, position: int) -> Any:
        def call(group: Any, *arguments: Any, **named: Any) -> Any:
            if group.size() > 1:
                meter.count(kind, _bytes(arguments[position : position + 1]))
            return method(group, *arguments, **named)

        return _not_compiled(call)

    def timed_wait(*arguments: Any, **named: Any) -> Any:
        with meter.communicating():
            return wait(*arguments, **named)

    for name, (kind, position) in _METHODS.items():
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, counted(method, kind, position))
    if device.type == "cpu":
        wait, dist.Work.wait = dist.Work.wait, _not_compiled(timed_wait)  # type: ignore[method-assign]


def watch_horovod(
    horovod: Any,
    began: Callable[[int, int], None],
    wait: Callable[[int, Callable[[], Any]], Any],
) -> None:
    """`began` gets each all-reduce's handle and bytes. `wait` gets a handle, and the function
    that waits for it."""
    operations = horovod.mpi_ops

    def begin(original: Callable[..., int], tensors: Any, *arguments: Any) -> int:
        began(handle := original(tensors, *arguments), _bytes(tensors))
        return handle

    for name in ("_allreduce_async", "_grouped_allreduce_async"):
        setattr(operations, name, partial(begin, getattr(operations, name)))
    finish = operations.mpi_lib.horovod_torch_wait_and_clear
    operations.mpi_lib.horovod_torch_wait_and_clear = lambda x: wait(x, partial(finish, x))


def _bytes(tensors: Any) -> int:
    if torch.is_tensor(tensors):
        return tensors.nbytes if tensors.layout == torch.strided else 0
    return sum(map(_bytes, tensors))
