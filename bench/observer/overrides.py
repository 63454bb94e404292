"""Applies a remedy to an unedited script. analysis/remedies.py has the remedies themselves."""

import gc
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from bench.observer.calls import CALLEES
from bench.observer.patching import Original, arguments_of, around, guarded, refuse
from bench.observer.stale_workers import StaleWorkers, later_assignment, state_of
from bench.wire.observed import Override
from bench.worker.profiling.sites import is_called_by_user


def apply(override: Override, is_aligned: bool = False) -> None:
    """In the aligned steps the observer loads rows itself, which may change a data set."""
    if special := _SPECIAL.get(override.target):
        special(**override.arguments)
        return
    callee = CALLEES[override.target]
    wrapper = _skipping() if override.skips else partial(_with_arguments, override.arguments)
    for owner in callee.owners:
        around(owner, callee.function, wrapper)
    if override.target == "loader" and not is_aligned:
        _refuse_stale_workers(override.arguments)


def _refuse_stale_workers(changes: dict[str, Any]) -> None:
    """Workers that a remedy adds or keeps must not miss what the script changes in its data."""
    without_workers: set[int] = set()
    kept: set[int] = set()

    def note(original: Original, *arguments: Any, **named: Any) -> None:
        original(*arguments, **named)
        given = arguments_of(original, arguments, named)
        dataset, collate = arguments[0].dataset, arguments[0].collate_fn
        if changes.get("num_workers") and not given.get("num_workers"):
            without_workers.add(id(dataset))
        if changes.get("persistent_workers") and not given.get("persistent_workers"):
            kept.add(id(dataset))
            if arguments[0].num_workers and (line := later_assignment(state_of(dataset, collate))):
                refuse(f"{line} may change its data set, which persistent workers would not see.")

    def on_change(name: str) -> None:
        if without_workers or kept:
            refuse(f"it changes {name} during training, which the remedy's workers would not see.")

    around(DataLoader, "__init__", note)
    StaleWorkers(on_change, lambda dataset: id(dataset) in without_workers)


def _with_arguments(
    changes: dict[str, Any], original: Original, *arguments: Any, **named: Any
) -> Any:
    call = inspect.signature(original).bind(*arguments, **named)
    call.apply_defaults()
    call.arguments.update(changes)
    if call.arguments.get("num_workers") == 0:  # a loader refuses these without workers
        call.arguments.update(persistent_workers=False, prefetch_factor=None)
    return original(*call.args, **call.kwargs)


def _skipping() -> Callable[..., Any]:
    is_training = False

    def begin() -> None:
        nonlocal is_training
        is_training = True

    def call(original: Original, *arguments: Any, **named: Any) -> Any:
        if is_training and is_called_by_user(sys._getframe()):
            return 0  # as many objects as gc.collect() has freed
        return original(*arguments, **named)

    _after_first_update(begin)
    return call


def _after_first_update(action: Callable[[], None]) -> None:
    pending = [action]

    @guarded
    def hook(*_: Any) -> None:
        while pending:
            pending.pop()()

    register_optimizer_step_post_hook(hook)


def _on_the_model(change: Callable[[torch.nn.Module], None]) -> None:
    """The model is the first module with trained weights that is called with gradients on.

    torch has already looked `forward` up by then, so the change holds from the next call.
    """

    @guarded
    def hook(module: torch.nn.Module, _: Any) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()):
            handle.remove()
            change(module)

    handle = register_module_forward_pre_hook(hook)


def _freeze_garbage() -> None:
    _after_first_update(gc.freeze)


def _set_threads(count: int) -> None:
    torch.set_num_threads(count)
    around(torch, "set_num_threads", lambda original, _: original(count))


def _compile_model() -> None:
    _on_the_model(lambda model: model.compile())


def _allow_tf32() -> None:
    _on_the_model(lambda _: torch.set_float32_matmul_precision("high"))


def _autocast_model() -> None:
    def forward(device: str, original: Original, *arguments: Any, **named: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            outputs = original(*arguments, **named)
        return tree_map_only(torch.Tensor, lambda x: x.float() if _is_bf16(x) else x, outputs)

    def change(model: torch.nn.Module) -> None:
        around(model, "forward", partial(forward, next(model.parameters()).device.type))

    _on_the_model(change)


def _is_bf16(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.bfloat16


class _NoSync:
    """Has DDP reduce only in a step's last pass, as `with model.no_sync():` would."""

    def __init__(self, passes: int) -> None:
        self._passes, self._done = passes, 0
        self._unreduced: DistributedDataParallel | None = None
        around(DistributedDataParallel, "_pre_forward", self._before_forward)
        register_optimizer_step_pre_hook(self._before_update)

    @guarded
    def _choose(self, wrapper: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            self._done += 1
            wrapper.require_backward_grad_sync = self._done >= self._passes
            self._unreduced = None if wrapper.require_backward_grad_sync else wrapper

    def _before_forward(self, original: Original, wrapper: Any, *more: Any, **named: Any) -> Any:
        self._choose(wrapper)
        return original(wrapper, *more, **named)

    @guarded
    def _before_update(self, *_: Any) -> None:
        """An epoch's last step may be shorter, which cannot be known in advance from outside."""
        wrapper, self._unreduced, self._done = self._unreduced, None, 0
        for parameter in wrapper.parameters() if wrapper else ():
            if wrapper and parameter.grad is not None:
                parameter.grad /= wrapper.process_group.size()
                torch.distributed.all_reduce(parameter.grad, group=wrapper.process_group)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "no_sync": _NoSync,
    "freeze_garbage": _freeze_garbage,
    "set_threads": _set_threads,
    "compile_model": _compile_model,
    "autocast_model": _autocast_model,
    "allow_tf32": _allow_tf32,
}
