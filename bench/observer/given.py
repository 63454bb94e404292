"""What a training pass is given: the arguments of the model's call, and the loss's targets."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules import module as modules

from bench.observer.model import Model, is_training
from bench.observer.patching import Original, arguments_of, around, guarded, is_recording_a_graph
from bench.observer.samples import INPUT, TARGET, Batch, replace_values
from bench.observer.sketch import tensors_in
from bench.wire.observed import IGNORED_LABEL

LOSSES = ["cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss"]
LOSSES += ["binary_cross_entropy", "binary_cross_entropy_with_logits"]


class Given:
    """Its hooks must come after the one that finds the model."""

    def __init__(self) -> None:
        self.model: Model | None = None
        """Nothing is noted while this is None."""
        self.is_time_first = False
        """Known once a layer that takes time as its first axis has been called."""
        self.has_more = False
        """Whether any pass had inputs that are no part of its batch, as a second tower's are."""
        self.replace_call: Callable[[Batch], Batch | None] | None = None
        """Gives the call other samples, and returns them with their targets if those bypass it."""
        self.around_call: Callable[[], AbstractContextManager[None]] = nullcontext
        self.paused = False
        self._in_call = ExitStack()
        self._running: torch.nn.Module | None = None
        self.forget()

        def enter(module: Any, arguments: Any) -> None:
            if not is_recording_a_graph():  # only a module's own hooks are told the named arguments
                self._enter(module, arguments, sys._getframe(1).f_locals.get("kwargs", {}))

        def leave(module: Any, arguments: Any, output: Any) -> None:
            if not is_recording_a_graph() and module is self._running:
                self._leave()

        modules.register_module_forward_pre_hook(enter)
        modules.register_module_forward_hook(leave)
        for name in LOSSES:
            around(functional, name, self._loss)

    def take(self) -> Batch | None:
        """Call this as a backward pass begins."""
        if batch := self._batch:
            self.has_more |= not batch.is_whole
        self.forget()
        return batch

    def forget(self) -> None:
        self._batch: Batch | None = None
        self._replayed: Batch | None = None
        self._losses = 0
        self._leave()

    @guarded
    def _leave(self) -> None:
        self._running = None
        self._in_call.close()

    @guarded
    def _enter(self, module: Any, arguments: Any, named: dict[str, Any]) -> None:
        if self.paused or not self.model or module not in self.model.names:
            return
        if self._running is None and is_training(module):
            self._running = module
            self._in_call.enter_context(self.around_call())
            self._note_call(Batch.of((arguments, named), self.is_time_first), named)
        if self._batch and getattr(module, "batch_first", True) is False:
            # A model that takes the rows first has transposed them on their way here.
            given = next((tensor for _, tensor in tensors_in(arguments)), torch.empty(0))
            is_as_given = given.shape[:2] == self._batch.tensors[INPUT].shape[:2]
            if is_as_given and given.ndim == 3 and given.is_contiguous():
                self.is_time_first = self._batch.is_time_first = True

    def _note_call(self, call: Batch | None, named: dict[str, Any]) -> None:
        if call and self._batch:
            self.has_more = True
        elif call:
            self._replayed = self.replace_call(call) if self.replace_call else None
            self._batch = call.copy()
            masks = (value for key, value in named.items() if "mask" in key and value is not None)
            is_opaque = any(not isinstance(each, torch.Tensor) for each in masks)
            self.has_more |= is_opaque

    def _loss(self, original: Original, *arguments: Any, **named: Any) -> Any:
        if not is_recording_a_graph():
            self._note_target(original, arguments, named)
        return original(*arguments, **named)

    @guarded
    def _note_target(self, function: Original, arguments: Any, named: Any) -> None:
        if self.paused or not self._batch or not torch.is_grad_enabled():
            return
        call = arguments_of(function, arguments, named)
        target, ignored = call["target"], call.get("ignore_index", IGNORED_LABEL)
        if type(target) is not torch.Tensor or target.requires_grad or not target.ndim:
            return
        if target.is_complex() or not any(tensors_in(target)):  # sparse, empty or under vmap
            return
        key, self._losses = f"{TARGET} {self._losses}", self._losses + 1
        if self._replayed and key in self._replayed.tensors and not self._has_own_labels():
            _replace_target(target, call["input"], self._replayed.fields[key], self._batch, ignored)
        if (by_row := _by_row(target, self._batch)) is not None:
            by_row = by_row.detach().to("cpu", copy=True)
            if not by_row.is_floating_point():
                by_row[by_row == ignored] = IGNORED_LABEL
            is_per_token = self._batch.is_time_first and by_row.ndim > 1
            self._batch.tensors[key] = by_row.transpose(0, 1) if is_per_token else by_row

    def _has_own_labels(self) -> bool:
        """Whether the model computes this loss itself, from labels that were replaced with it."""
        assert self._batch
        assert self._replayed
        own = {key for key in self._batch.fields if not key.startswith(TARGET)}
        return self._running is not None and own <= self._replayed.tensors.keys()


def _by_row(target: torch.Tensor, batch: Batch) -> torch.Tensor | None:
    """Undoes any flattening. Returns None if the targets are a selection that has no rows."""
    inputs = batch.fields[INPUT]
    target = target if target.is_floating_point() else target.long()  # bytes cannot hold -100
    rows, width = len(inputs), inputs.shape[1] if inputs.ndim > 1 else 1
    if target.numel() == rows:
        return target.reshape(rows)
    has_one_per_token = batch.is_text and target.numel() in (rows * width, rows * (width - 1))
    if has_one_per_token and not target.is_floating_point():
        found = target.reshape(-1, rows).T if batch.is_time_first else target.reshape(rows, -1)
        return functional.pad(found, (0, width - found.shape[1]), value=IGNORED_LABEL)
    if batch.is_time_first:
        return target.transpose(0, 1) if target.shape[:2] == (width, rows) else None
    return target if target.ndim > 1 and len(target) == rows else None


def _replace_target(
    target: torch.Tensor, outputs: torch.Tensor, by_row: torch.Tensor, batch: Batch, ignored: int
) -> None:
    """The outputs already have the replayed samples' shape, and so say which the target needs."""
    has_classes = not target.is_floating_point() and outputs.ndim > target.ndim
    shape = torch.Size([outputs.shape[0], *outputs.shape[2:]]) if has_classes else outputs.shape
    if len(shape) != target.ndim:  # the loss broadcasts its target, and must go on doing so
        shape = target.shape
    if batch.is_text and by_row.ndim == 2 and shape.numel() == by_row[:, :-1].numel():
        by_row = by_row[:, :-1]  # the script has shifted its labels by leaving the last place out
    if batch.is_time_first and by_row.ndim > 1:
        by_row = by_row.transpose(0, 1)
    is_as_large = by_row.numel() == target.numel() and (not has_classes or target.ndim == 1)
    if by_row.numel() == shape.numel() or is_as_large:
        values = by_row.masked_fill(by_row == IGNORED_LABEL, ignored) if has_classes else by_row
        replace_values(target, values.reshape(target.shape if is_as_large else shape))
