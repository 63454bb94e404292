"""Records some stretches of a rank's steps, and writes their ledger and traces."""

import gc
import gzip
import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bench.wire.ledger import (
    LEDGER_FILE,
    TRACED_STEPS,
    Call,
    Entry,
    Ledger,
    LedgerStep,
    Operator,
    ProfilePlan,
    Setup,
)
from bench.worker import collectives
from bench.worker.profiling.heap import Heap
from bench.worker.profiling.operators import timeline_of
from bench.worker.profiling.sampler import Sampler
from bench.worker.profiling.shapes import Shapes
from bench.worker.profiling.timeline import Collective, Timeline, Window, account

_MOST_GUARDS = 3
_COMPARED_TEXT = re.compile(r"""(== )(["']).*""")


class Profile:
    """Create it on the training thread, and tell it of each step's beginning and end."""

    def __init__(
        self,
        folder: str,
        rank: int,
        plan: ProfilePlan,
        calls: Callable[[], dict[str, Call]] = dict,
    ) -> None:
        self._folder, self._rank, self._plan, self._calls = Path(folder), rank, plan, calls
        self._sampler, self._horovod = Sampler(), _HorovodCalls()
        self._profiler: torch.profiler.profile | None = None
        self._shapes, self._heap = Shapes(), Heap()
        self._is_recording = self._has_own_profiler = self._is_detailed = False
        self._windows: dict[int, Window] = {}
        self._entries: dict[Entry, int] = {}
        self._operators: dict[Operator, int] = {}
        self._steps: list[LedgerStep] = []
        self._began = 0
        self._label: Any = None

    def begin_step(self, number: int) -> None:
        # A stretch is recorded from the step before it, in which the ranks fall into step again.
        for first, last in self._plan.stretches:
            if first - 1 <= number <= last and not self._is_recording:
                self._is_detailed = last - first < TRACED_STEPS
                self._heap.prepare(last - first + 2)
                self._start()
        if self._profiler:
            self._label = torch.profiler.record_function(f"step {number}").__enter__()
        self._began = time.time_ns()

    def end_step(self, number: int) -> None:
        ended, stretches = time.time_ns(), self._plan.stretches
        if self._is_recording and any(first <= number <= last for first, last in stretches):
            self._windows[number] = self._began, ended
        self._end_label()
        if any(number == last for _, last in stretches):
            self.stop()

    def stop(self) -> None:
        """Ends the stretch that is being recorded, if any, and writes all that is known."""
        if not self._is_recording:
            return
        self._is_recording = False
        self._end_label()
        self._heap.note_growth()
        samples, collections = self._sampler.stop()
        timeline = self._stop_profiler()
        timeline.samples = samples
        timeline.spans += collections
        timeline.collectives += self._horovod.take()
        windows, self._windows = self._windows, {}
        for number, step in zip(windows, account(timeline, [*windows.values()]), strict=True):
            seconds = {_index(self._entries, k): round(v, 7) for k, v in step.seconds.items()}
            calls = {_index(self._operators, k): count for k, count in step.calls.items()}
            self._steps.append(LedgerStep(number, seconds, calls, step.collectives))
        self._write()

    def _start(self) -> None:
        self._is_recording = True
        # Only one profiler can run at a time. The samples still tell the larger parts apart.
        self._has_own_profiler |= torch._C._autograd._profiler_enabled()
        if not self._has_own_profiler:
            self._profiler = torch.profiler.profile(record_shapes=self._is_detailed)
            self._profiler.start()
        self._horovod.take()
        self._sampler.start()

    def _end_label(self) -> None:
        if self._label:
            self._label.__exit__(None, None, None)
            self._label = None

    def _stop_profiler(self) -> Timeline:
        profiler, self._profiler = self._profiler, None
        if not profiler:
            return Timeline()
        profiler.stop()
        windows = [*self._windows.values()]
        if windows and self._is_detailed:
            step = f".step-{min(self._windows)}" if self._steps else ""
            profiler.export_chrome_trace(f"{self._folder}/rank-{self._rank}{step}.trace.json.gz")
        inner: Any = profiler.profiler
        timeline = timeline_of(inner.kineto_results.events())
        if self._is_detailed:
            self._shapes.learn(timeline, windows)
        else:
            self._shapes.lend(timeline, windows)
        return timeline

    def _write(self) -> None:
        has_gpu = any(entry.on_device for entry in self._entries)
        threads, switches = torch.get_num_threads(), _switches(self._has_own_profiler)
        setup = Setup(threads, has_gpu, switches, _failed_guards(), self._calls())
        entries, operators, plan = list(self._entries), list(self._operators), self._plan
        ledger = Ledger(setup, entries, operators, self._steps, plan.first_late_step)
        file = self._folder / LEDGER_FILE.format(rank=self._rank)
        file.write_bytes(gzip.compress(json.dumps(asdict(ledger)).encode(), compresslevel=3))


def _index(known: dict[Any, int], key: Any) -> int:
    return known.setdefault(key, len(known))


def _switches(has_own_profiler: bool) -> list[str]:
    is_on = {
        "anomaly detection on": torch.is_anomaly_enabled(),
        "deterministic algorithms on": torch.are_deterministic_algorithms_enabled(),
        "oneDNN (mkldnn) off": not torch.backends.mkldnn.enabled,
        "cuDNN off": not torch.backends.cudnn.enabled,
        "cuDNN's benchmark mode on": torch.backends.cudnn.benchmark,
        "gc.freeze()": gc.get_freeze_count() > 0,
        "gc.disable()": not gc.isenabled(),
        "a profiler of its own on": has_own_profiler,
    }
    return [phrase for phrase, value in is_on.items() if value]


def _failed_guards() -> list[str]:
    """A guard may compare a string, which may be a secret."""
    failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
    reasons = [
        _COMPARED_TEXT.sub(
            r"\1'...'", re.split(r"\s+# |\n", str(getattr(each, "reason", each)).strip())[0]
        )
        for own in failures.values()
        for each in own
    ]
    reasons = [re.sub(r"^\d+/\d+: ", "", reason) for reason in reasons if reason]
    return list(dict.fromkeys(reasons))[-_MOST_GUARDS:]


class _HorovodCalls:
    """Horovod communicates on a thread of its own, which torch's profiler does not see."""

    def __init__(self) -> None:
        self._pending: dict[int, tuple[int, int]] = {}
        self._finished: list[Collective] = []
        if horovod := sys.modules.get("horovod.torch"):
            collectives.watch_horovod(horovod, self._began, self._wait)

    def take(self) -> list[Collective]:
        finished, self._finished = self._finished, []
        return finished

    def _began(self, handle: int, size: int) -> None:
        self._pending[handle] = time.time_ns(), size

    def _wait(self, handle: int, wait: Callable[[], Any]) -> Any:
        result = wait()
        if handle in self._pending:
            start, size = self._pending.pop(handle)
            self._finished.append(Collective(start, time.time_ns(), "all_reduce", size))
        return result
