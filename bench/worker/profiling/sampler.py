"""Takes the training thread's call stack about once a millisecond.

torch's profiler can trace Python too, but it knows only functions and not their lines, and it
makes Python several times slower, which would hide the operators' share.

A second thread notes the time, and has the training thread note its own stack as soon as that
runs Python again, which is still on the line that it was on. Reading the stack from outside
can deadlock Python 3.11, and a real signal would interrupt the script's own calls.
"""

import _thread
import functools
import gc
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from bench.wire.ledger import GARBAGE_COLLECTION, Operator, Site
from bench.worker.profiling.sites import Stack, site_of, stack_of
from bench.worker.profiling.timeline import Sample, Span

_INTERVAL_SECONDS = 0.001
_SWITCH_SECONDS = 0.0001
"""By default the sampler would wait 5 ms for Python's lock, and so miss any shorter Python."""
_BUSY_SHARE = 0.1
_SIGNAL = signal.SIGRTMIN + 7
"""It is never sent. Python only calls its handler."""
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class _View(NamedTuple):
    stack: Stack
    inner_module: int
    """The identity of the innermost module that is being called, or 0."""
    outer_module: int


class Sampler:
    """Create it on the training thread, some steps before the first `start`."""

    def __init__(self) -> None:
        self._target = threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._target)
        self._created, self._cpu_at_creation = time.process_time(), _cpu_seconds_by_thread()
        self._on_collection = torch.compiler.disable(self._note_collection)
        self._is_running = False

    def start(self) -> None:
        # Numbers and known views are all that is kept, since new objects would make Python
        # collect garbage more often.
        self._times: list[int] = []
        self._cpu_times: list[int] = []
        self._seen: list[_View] = []
        self._views: dict[_View, _View] = {}
        self._modules: dict[int, Any] = {}
        self._collections: list[Span] = []
        self._collecting_since = time.time_ns()
        self._rival, self._switch_seconds = self._busiest_other_thread(), sys.getswitchinterval()
        if not self._rival:  # a shorter wait for the lock would cure what a rival costs
            sys.setswitchinterval(_SWITCH_SECONDS)
        gc.callbacks.append(self._on_collection)
        # Python runs handlers only on its main thread. On another, there are only the operators.
        self._is_running = threading.current_thread() is threading.main_thread()
        if self._is_running:
            signal.signal(_SIGNAL, torch.compiler.disable(self._note_stack))
        self._thread = threading.Thread(target=self._tick, name="bench-sampler", daemon=True)
        self._thread.start()

    def stop(self) -> tuple[list[Sample], list[Span]]:
        """Returns the samples, and the times at which Python collected garbage."""
        self._is_running = False
        self._thread.join()
        gc.callbacks.remove(self._on_collection)
        sys.setswitchinterval(self._switch_seconds)
        samples = list(self._samples())
        self._modules.clear()
        return samples, self._collections

    def _tick(self) -> None:
        while self._is_running:
            time.sleep(_INTERVAL_SECONDS)
            self._cpu_times.append(time.clock_gettime_ns(self._cpu_clock))
            self._times.append(time.time_ns())
            _thread.interrupt_main(_SIGNAL)  # type: ignore[arg-type, unused-ignore]

    def _note_stack(self, _: int, frame: FrameType | None) -> None:
        ticks = len(self._times)
        # A function that has only just been entered did not take the time. Its caller did.
        if frame and (frame.f_lineno or 0) <= frame.f_code.co_firstlineno and frame.f_lasti <= 8:
            frame = frame.f_back
        view = _View(stack_of(frame), *self._called_modules(frame))
        self._seen += [self._views.setdefault(view, view)] * (ticks - len(self._seen))

    def _called_modules(self, frame: FrameType | None) -> tuple[int, int]:
        calls = []
        while frame:
            if frame.f_code is _MODULE_CALL:
                calls.append(frame)
            frame = frame.f_back
        if not calls:
            return 0, 0
        inner, outer = calls[0].f_locals["self"], calls[-1].f_locals["self"]
        self._modules |= {id(inner): inner, id(outer): outer}
        return id(inner), id(outer)

    def _note_collection(self, phase: str, _: dict[str, int]) -> None:
        if phase == "start":
            self._collecting_since = time.time_ns()
        else:
            span = Span(self._collecting_since, time.time_ns(), Operator(GARBAGE_COLLECTION))
            self._collections.append(span)

    def _samples(self) -> Iterator[Sample]:
        @functools.cache
        def names_within(outer: int) -> dict[int, str]:
            return {id(module): name for name, module in self._modules[outer].named_modules()}

        @functools.cache
        def site(view: _View) -> Site:
            if not view.inner_module:
                return site_of(view.stack)
            name = _unwrapped(names_within(view.outer_module).get(view.inner_module, ""))
            kind = type(self._modules[view.inner_module]).__name__
            return site_of(view.stack, f"{name} ({kind})" if name else kind)

        ticks = zip(pairwise(self._times), pairwise(self._cpu_times), self._seen[1:], strict=False)
        for (before, now), (cpu_before, cpu), view in ticks:
            nanoseconds = max(1, now - before)
            blocked = max(0.0, 1 - (cpu - cpu_before) / nanoseconds)
            yield Sample(now, nanoseconds, site(view), blocked, self._rival)

    def _busiest_other_thread(self) -> Site | None:
        """Returns where a Python thread is that competes with the training thread."""
        used = {
            thread: seconds - self._cpu_at_creation.get(thread, 0.0)
            for thread, seconds in _cpu_seconds_by_thread().items()
            if thread != self._target
        }
        busiest = max(used, key=used.__getitem__, default=0)
        if used.get(busiest, 0) <= _BUSY_SHARE * (time.process_time() - self._created):
            return None
        stack = stack_of(sys._current_frames().get(busiest))
        return replace(site_of(stack), activity="other_thread")


def _cpu_seconds_by_thread() -> dict[int, float]:
    found = {}
    for thread in threading.enumerate():
        # A library's own thread, such as autograd's, is a dummy to Python.
        if thread.ident and type(thread).__name__ != "_DummyThread":
            with suppress(OSError):
                figures = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text()
                found[thread.ident] = int(figures.split()[0]) / 1e9
    return found


def _unwrapped(name: str) -> str:
    """Leaves out what DDP, torch.compile and the other wrappers add to a module's name."""
    return ".".join(part for part in name.split(".") if part != "module" and part[:1] != "_")
