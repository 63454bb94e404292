"""Measures a script's communication in each step, as bench's own loop does for a runner."""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from bench.observer.patching import Original, around, guarded
from bench.worker import collectives


@dataclass
class StepTraffic:
    waits: list[tuple[Any, Any]] = field(default_factory=list)
    """The clock's stamps before and after each wait."""
    bytes: Counter[str] = field(default_factory=Counter)
    reducing_passes: int = 0
    """The backward passes after which DDP reduced the gradients."""


class TrafficMeter:
    def __init__(self, stamp: Callable[[], Any]) -> None:
        self._stamp, self._step = stamp, StepTraffic()
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._last_gradient: Any = None
        self._has_seen_any = False
        around(DistributedDataParallel, "__init__", self._new_wrapper)

    def start(self, device: torch.device) -> None:
        """Call this once the process is known to be one of several ranks."""
        if horovod := sys.modules.get("horovod.torch"):
            collectives.watch_horovod(horovod, self._horovod_began, self._horovod_wait)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            collectives.watch(self, device)
        for wrapper in self._wrappers:
            self._watch(wrapper)

    def after_backward(self, stamp: Any) -> None:
        if self._last_gradient is not None:
            self._step.waits.append((self._last_gradient, stamp))
            self._last_gradient = None

    def end_step(self) -> StepTraffic | None:
        """Returns None until the script has communicated in a way that can be seen."""
        step, self._step = self._step, StepTraffic()
        self._has_seen_any |= bool(step.bytes)
        return step if self._has_seen_any else None

    def count(self, name: str, amount: int) -> None:
        self._step.bytes[name] += amount

    @contextmanager
    def communicating(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # training does not wait for this
            return
        began = self._stamp()
        yield
        if self._last_gradient is None:  # or else this lies within DDP's wait
            self._step.waits.append((began, self._stamp()))

    def _new_wrapper(self, original: Original, wrapper: Any, *more: Any, **named: Any) -> None:
        original(wrapper, *more, **named)
        self._wrappers.add(wrapper)

    def _watch(self, wrapper: DistributedDataParallel) -> None:
        """DDP reduces in C++, where no call can be counted, and waits at the end of the pass."""
        trained = [each for each in wrapper.parameters() if each.requires_grad]
        # A communication hook calls its collectives from Python, where they are counted.
        size = 0 if wrapper._comm_hooks else sum(each.nbytes for each in trained)
        reference = weakref.ref(wrapper)

        @guarded
        def note_gradient(_: torch.Tensor) -> None:
            if (alive := reference()) and alive.require_forward_param_sync:  # not under no_sync
                self.count("reduced_bytes", size)
                self._step.reducing_passes += 1
                # This runs after the pass's last gradient, and before DDP's own callback.
                torch.autograd.Variable._execution_engine.queue_callback(self._note_last_gradient)

        trained[0].register_post_accumulate_grad_hook(note_gradient)

    @guarded
    def _note_last_gradient(self) -> None:
        self._last_gradient = self._stamp()

    def _horovod_began(self, handle: int, size: int) -> None:
        self.count("reduced_bytes", size)

    def _horovod_wait(self, handle: int, wait: Callable[[], Any]) -> Any:
        with self.communicating():
            return wait()
