"""Finds the draws, backward passes, updates and step boundaries of any training loop."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench.observer.batches import Draw, Epoch
from bench.observer.by_hand import UpdatesByHand
from bench.observer.frameworks import deepspeed
from bench.observer.instrument import Instrument
from bench.observer.link import rank_and_workers
from bench.observer.patching import AfterImport, Original, around, guarded
from bench.observer.timer import Timer
from bench.observer.updates import Update

_END = object()


class Loop:
    """A step ends when every parameter's optimizer has stepped. If some optimizer does not step
    each time, it ends at the next draw, or when one that has stepped does so again."""

    def __init__(self, timer: Timer, instrument: Instrument, after_import: AfterImport) -> None:
        self._timer, self._instrument = timer, instrument
        self._members: weakref.WeakKeyDictionary[Any, list[list[Any]]] = weakref.WeakKeyDictionary()
        """Each optimizer's parameters by group, as they were when it was made."""
        self._stepped: set[int] = set()
        self._whole_step: set[int] | None = None
        self._update: Update | None = None
        self._step_depth = self._backward_depth = self._updates = 0
        self._has_gradient, self._by_hand = False, UpdatesByHand()
        self._scaled: tuple[int, Any] | None = None

        around(_BaseDataLoaderIter, "__next__", self._draw)
        around(_BaseDataLoaderIter, "_next_index", self._next_index)
        around(torch.autograd, "backward", self._backward)
        around(torch.autograd, "grad", self._grad)
        around(torch.optim.Optimizer, "__init__", self._new_optimizer)
        optimizers.register_optimizer_step_pre_hook(self._enter_step)
        optimizers.register_optimizer_step_post_hook(self._leave_step)
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        around(scaler, "scale", self._scale)
        around(scaler, "step", self._scaler_step)
        hooks = self._members, instrument.prepare, self._whole_update, self._scale
        after_import("deepspeed", lambda module: deepspeed.watch(module, *hooks))

    def _draw(self, original: Original, iterator: Any) -> Any:
        epoch, began = self._before_draw(iterator), time.perf_counter()
        try:
            batch = original(iterator)
        except StopIteration:
            self._after_draw(epoch, began, _END)
            raise
        self._after_draw(epoch, began, batch)
        return batch

    @guarded
    def _before_draw(self, iterator: Any) -> Epoch:
        if self._stepped and not self._step_depth:
            self._end_step()
        self._instrument.before_draw()
        return Epoch.of(iterator)

    @guarded
    def _after_draw(self, epoch: Epoch, began: float, batch: Any) -> None:
        epoch.last_used = time.perf_counter()
        seconds = epoch.last_used - began
        draw = Draw(epoch, seconds) if batch is _END else Draw.of(epoch, seconds, batch)
        if (peers := self._instrument.peers).size > 1:
            rank = rank_and_workers()[0]
            draw = replace(draw, is_a_copy=peers.first(rank) != rank)
        self._timer.drew(draw)
        epoch.draws += 1
        if torch.utils.data.get_worker_info() is None:  # a stream may read a loader of its own
            self._instrument.after_draw(epoch, None if batch is _END else batch)

    def _next_index(self, original: Original, iterator: Any) -> Any:
        epoch = Epoch.of(iterator)
        if not iterator._auto_collation or isinstance(iterator._dataset, IterableDataset):
            return original(iterator)
        if (indices := self._instrument.next_rows(epoch, iterator)) is None:
            indices = original(iterator)
        if hasattr(indices, "__len__"):
            epoch.sizes.append(len(indices))
        return indices

    def _backward(self, original: Original, tensors: Any, *arguments: Any, **named: Any) -> Any:
        if self._backward_depth:  # activation checkpointing calls it from within itself
            return original(tensors, *arguments, **named)
        tensors = self._before_backward(tensors)
        self._backward_depth += 1
        try:
            original(tensors, *arguments, **named)
        finally:
            self._backward_depth -= 1
        self._after_backward()

    @guarded
    def _before_backward(self, tensors: Any) -> Any:
        loss = tensors[0] if isinstance(tensors, list | tuple) else tensors
        if self._scaled and self._scaled[0] == id(loss):
            loss = self._scaled[1]
        self._has_gradient, self._scaled = True, None
        if not self._members:
            self._by_hand.note_backward(loss)
        self._timer.before_backward(loss)
        return self._instrument.before_backward(tensors, self._timer.batches.latest)

    @guarded
    def _after_backward(self) -> None:
        self._timer.after_backward()
        self._instrument.after_backward()

    def _grad(self, original: Original, outputs: Any, *arguments: Any, **named: Any) -> Any:
        """A script may compute its gradients without ever calling `backward`. torch.compile calls
        this too, but on stand-ins for tensors."""
        is_loss = type(outputs) is torch.Tensor and outputs.numel() == 1
        if is_loss and self._members and not self._backward_depth:
            self._has_gradient = True
            self._timer.differentiated(outputs)
        if is_loss and not self._members and not self._backward_depth:
            self._by_hand.note_backward(outputs)
        return original(outputs, *arguments, **named)

    def _scale(self, original: Original, scaler: Any, *arguments: Any, **named: Any) -> Any:
        scaled, loss = original(scaler, *arguments, **named), (*arguments, *named.values())[0]
        self._scaled = id(scaled), loss
        return scaled

    def _new_optimizer(self, original: Original, optimizer: Any, *more: Any, **named: Any) -> None:
        original(optimizer, *more, **named)
        self._whole_step = None  # it may replace another, as when each epoch makes its own
        self._members[optimizer] = [list(group["params"]) for group in optimizer.param_groups]
        self._instrument.optimizers[optimizer] = None

    @guarded
    def _enter_step(self, optimizer: Any, arguments: Any, named: Any) -> Any:
        """Horovod's `step` reduces the gradient and then calls its parent's, so these calls nest.
        Lightning's last backward pass runs inside `step`, as its closure."""
        self._step_depth += 1
        if self._step_depth == 1:
            self._update = Update(optimizer)
        if not self._update or self._update.manages_gradients:
            return None
        closure = named.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return self._before_update()

        def closure_then_update() -> Any:
            loss = closure()
            self._before_update()
            return loss

        if "closure" in named:
            return arguments, named | {"closure": closure_then_update}
        return (arguments[0], closure_then_update, *arguments[2:]), named

    @guarded
    def _leave_step(self, optimizer: Any, *_: Any) -> None:
        self._step_depth -= 1
        if not self._step_depth:
            self._after_update(skipped=getattr(optimizer, "found_inf", False))

    def _scaler_step(
        self, original: Original, scaler: Any, optimizer: Any, *more: Any, **named: Any
    ) -> Any:
        """After an overflow, a loss scaler does not call the optimizer at all."""
        updates = self._updates
        result = original(scaler, optimizer, *more, **named)
        if self._updates == updates and not self._step_depth:
            self._update = Update(optimizer)
            self._before_update()
            self._after_update(skipped=True)
        return result

    def _whole_update(self, update: Update, apply: Callable[[], bool]) -> None:
        """Takes an update that a framework makes in its own way. `apply` says if it was skipped."""
        self._update = update
        self._before_update()
        self._step_depth += 1
        skipped = apply()
        self._step_depth -= 1
        self._after_update(skipped)

    @guarded
    def _before_update(self) -> None:
        """Steps before any gradient only make an optimizer create its state, as Horovod does."""
        assert self._update
        if not self._has_gradient:
            return
        if id(self._update.optimizer) in self._stepped:
            self._end_step()
        self._timer.before_update(self._update)
        self._instrument.before_update(self._update)

    @guarded
    def _after_update(self, skipped: Any) -> None:
        assert self._update
        self._updates += 1
        if not self._has_gradient:
            return
        self._stepped.add(id(self._update.optimizer))
        self._timer.after_update(skipped)
        self._instrument.after_update(self._update)
        if self._stepped >= self._whole_step if self._whole_step else self._all_have_stepped():
            self._end_step()

    def _all_have_stepped(self) -> bool:
        """Wrappers such as Horovod's leave behind a second optimizer for the same parameters."""
        held: dict[bool, set[int]] = {True: set(), False: set()}
        for optimizer, groups in self._members.items():
            held[id(optimizer) in self._stepped] |= {id(p) for group in groups for p in group}
        return held[False] <= held[True]

    def _end_step(self) -> None:
        self._whole_step, self._stepped = self._whole_step or self._stepped, set()
        self._instrument.end_step(self._timer.batches.latest)
        self._timer.end_step()
