"""Measures the communication of a stack that gathers and reduces all through a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench.worker.recorder import Recorder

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


def watch(recorder: Recorder, device: torch.device) -> None:
    """Counts the bytes of every collective call and, on a CPU, the time spent waiting for them.
    On a GPU the host does not wait, so only a profiler's trace shows that time."""

    def counted(method: Callable[..., Any], kind: str, position: int) -> Callable[..., Any]:
        def call(group: Any, *arguments: Any, **named: Any) -> Any:
            recorder.count(kind, _bytes(arguments[position : position + 1]) * (group.size() > 1))
            return method(group, *arguments, **named)

        return call

    def timed_wait(*arguments: Any, **named: Any) -> Any:
        with recorder.communicating():
            return wait(*arguments, **named)

    for name, (kind, position) in _METHODS.items():
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, counted(method, kind, position))
    if device.type == "cpu":
        wait, dist.Work.wait = dist.Work.wait, timed_wait  # type: ignore[method-assign]


def _bytes(tensors: Any) -> int:
    return tensors.nbytes if torch.is_tensor(tensors) else sum(map(_bytes, tensors))
