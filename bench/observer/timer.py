"""Turns a script's steps into events, and holds it at a step boundary between its turns.

It changes nothing in the training, and within a turn it never waits for the device.
"""

import math
import multiprocessing.util
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from bench.observer.batches import Batches, Draw, total_samples
from bench.observer.calls import Calls
from bench.observer.link import Link
from bench.observer.patching import AfterImport, guarded, is_capturing, refuse
from bench.observer.side_work import SideWork
from bench.observer.traffic import StepTraffic, TrafficMeter
from bench.observer.updates import Update
from bench.observer.waits import WaitClock, has_helpers, has_streams
from bench.wire.events import (
    EventFile,
    Helped,
    Inherited,
    LeftInEval,
    OffClock,
    Peaks,
    Start,
    Waited,
)
from bench.wire.ledger import ProfilePlan
from bench.wire.observed import ObserverConfig
from bench.worker.clock import Clock, CudaClock, HostClock
from bench.worker.delay import added_delay, spin
from bench.worker.peak_memory import PeakMemory
from bench.worker.profiling.profile import Profile
from bench.worker.tensors import gpu_uuid, local

_GRAPHED_STEPS = (
    "it captures its {part} in a CUDA graph. Replaying a graph calls none of the functions by "
    "which bench knows a step, so its figures would be wrong. Switch the capture off, or let "
    'torch.compile(mode="reduce-overhead") make the graphs. To time the script as it is, use a '
    "`command` arm."
)


@dataclass
class _Step:
    number: int
    turn: int
    began: Any = None
    backward_ended: Any = None
    ended: Any = None
    earlier_seconds: float = 0.0
    """The first step's time before its first backward pass, which is when the device is known."""
    losses: list[float | torch.Tensor] = field(default_factory=list)
    passes: int = 0
    learning_rates: list[float | torch.Tensor] = field(default_factory=list)
    skipped: Any = False
    draws: list[Draw] = field(default_factory=list)
    off_clock: tuple[float, float] = (0.0, 0.0)
    waited_seconds: float = 0.0
    left_in_eval: bool = False
    traffic: StepTraffic | None = None
    figures: Sequence[Any] = ()
    """The loss, whether the update was skipped, and the rates. A GPU's are on their way here."""


class Timer:
    def __init__(self, config: ObserverConfig, scratch: Path, after_import: AfterImport) -> None:
        self.batches = Batches()
        self._config, self._scratch = config, scratch
        self._side_work = SideWork(config.earlier_launches, after_import)
        self._device = torch.device("cpu")
        self._clock: Clock = HostClock()
        self._step, self._ended = _Step(1, 0), deque[_Step]()
        self._granted = 1
        self._resumed: bool | None = None
        self._link: Link | None = None
        self._waits = WaitClock(config.measures_waits)
        """It stands still in backward passes and updates, where ranks wait for each other."""
        self._has_helpers = self._was_left_in_eval = self._has_captured_gradient = False
        self._traffic = TrafficMeter(self._stamp)
        self._calls = Calls() if config.profile else None
        self._profile: Profile | None = None
        self._delay: float | None = None

    def drew(self, draw: Draw) -> None:
        self._beat()
        self.batches.add(draw)

    def before_backward(self, loss: Any) -> None:
        if is_capturing():
            refuse(_GRAPHED_STEPS.format(part="backward pass"))
        step = self._step
        self._waits.stop()
        self._note_gradient(loss)
        if self._calls:
            self._calls.note_backward()
        step.losses = step.losses if step.passes else []
        step.passes += 1
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            step.losses.append(self._kept(loss))

    @guarded
    def differentiated(self, outputs: torch.Tensor) -> None:
        """Notes a call of `torch.autograd.grad`, which stands in for a missing backward pass."""
        if is_capturing():  # make_graphed_callables does this, and its steps stay visible
            self._has_captured_gradient = True
            return
        self._note_gradient(outputs)
        if not self._step.passes:
            self._step.losses.append(self._kept(outputs))

    def after_backward(self) -> None:
        self._step.backward_ended = self._stamp()
        self._traffic.after_backward(self._step.backward_ended)
        self._waits.start()

    def before_update(self, update: Update) -> None:
        if is_capturing():
            refuse(_GRAPHED_STEPS.format(part="optimizer's step"))
        if self._has_captured_gradient and not (self._step.passes or self._step.losses):
            refuse(_GRAPHED_STEPS.format(part="backward pass"))
        self._waits.stop()
        if self._step.number == 1:
            self._side_work.note_trained(p for _, members in update.groups() for p in members)
        if self._resumed is None:
            self._resumed = any(bool(moment.any()) for moment in update.moments())
        for group in update.optimizer.param_groups:
            rate = group.get("lr")
            kept = self._kept(rate) if isinstance(rate, torch.Tensor) else float(rate or 0)
            self._step.learning_rates.append(kept)

    def after_update(self, skipped: Any) -> None:
        """`skipped` is a tensor if a fused optimizer decides that on the device."""
        self._step.skipped = self._step.skipped + skipped
        self._waits.start()

    def end_step(self) -> None:
        step = self._step
        step.draws, step.waited_seconds = self.batches.end_step(), self._waits.take()
        if step.number > 1:  # what came before the first step is start-up
            step.off_clock = self._side_work.end_step(step.draws)
        else:
            self._side_work.end_step([])
        step.figures = [
            each.to("cpu", non_blocking=True) if isinstance(each, torch.Tensor) else each
            for each in (sum(step.losses), step.skipped, *step.learning_rates)
        ]
        if self._config.added_delay:
            self._add_delay()
        step.traffic, step.ended = self._traffic.end_step(), self._stamp()
        self._ended.append(step)
        self._step = _Step(step.number + 1, step.turn, began=step.ended)
        self._granted -= 1
        if self._profile:
            self._profile.end_step(step.number)
        if self._calls:
            reducing_passes = step.traffic.reducing_passes if step.traffic else 0
            self._calls.note_step(step.draws, step.passes, reducing_passes)
        if self._granted:
            self._write_finished()
        else:
            self._wait_for_turn()
        if self._profile:
            self._profile.begin_step(self._step.number)
        self._side_work.begin_step()
        self._waits.start()

    def _add_delay(self) -> None:
        now = self._stamp()
        self._drain()
        seconds = self._clock.seconds(self._step.began, now) - sum(self._step.off_clock)
        self._delay = added_delay(self._config.added_delay, max(0.0, seconds), self._delay)
        spin(self._delay)

    def _kept(self, number: torch.Tensor) -> float | torch.Tensor:
        """Copies a number that the script may change in place. Reading it would stall a GPU."""
        own = local(number.detach())
        return float(own) if own.is_cpu else own.sum(dtype=torch.float32).to(self._device)

    def _note_gradient(self, loss: Any) -> None:
        self._beat()
        self.batches.backward()
        self._side_work.backward()
        self._step.left_in_eval = self._side_work.is_left_in_eval
        if self._step.began is None:
            (self._scratch / "backward").touch()
            if getattr(loss, "is_cuda", False):
                self._device, self._clock = loss.device, CudaClock()
            if epoch := self.batches.latest:
                self._step.earlier_seconds = time.perf_counter() - epoch.began
            self._step.began = self._stamp()

    def _wait_for_turn(self) -> None:
        self._drain()
        link = self._link or self._become_a_rank()
        self._note_helpers(has_helpers())
        # The first step's samples are only known once the second has shown how far the loop draws
        # ahead.
        if self._step.number > 2:
            self._write_finished()
        self._granted = link.wait_for_steps()
        if not self._granted:
            self._write_last()
            self._granted = link.settle(is_probe=bool(self._config.baseline))
        self._step.turn += 1
        self._step.began = self._stamp()

    def _become_a_rank(self) -> Link:
        reads_a_stream = has_streams()  # the link will be one too
        self._link = link = Link(self._scratch)
        self._events = EventFile(Path(self._config.folder, f"events/rank-{link.rank}.jsonl"))
        uuid, cores = gpu_uuid(self._device), sorted(os.sched_getaffinity(0))
        self._events.record(
            Start(link.rank, 0, os.getpid(), uuid, torch.get_num_threads(), cores, "")
        )
        if self._resumed or self._side_work.inherited_file:
            self._events.record(Inherited(self._side_work.inherited_file))
        self._note_helpers(reads_a_stream)
        is_probe = self._config.baseline or self._config.as_written
        if link.workers > 1 and not is_probe:
            self._traffic.start(self._device)
        if self._config.profile and self._calls:
            plan = ProfilePlan.of(self._config.profile)
            self._profile = Profile(self._config.folder, link.rank, plan, self._calls.found)
        # Unlike atexit, this also runs at the end of a process that `mp.spawn` has started.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        return link

    def _note_helpers(self, found: bool) -> None:
        if found and not self._has_helpers:
            self._has_helpers = True
            self._events.record(Helped(self._step.number - 1))

    def _at_exit(self) -> None:
        assert self._link
        try:
            self._write_last()
        finally:
            self._link.say_ended()

    def _write_last(self) -> None:
        self._drain()
        self._write_finished()
        if self._profile:
            self._profile.stop()
        peaks: Any = PeakMemory(self._device).read()
        self._events.record(Peaks(**peaks))

    def _write_finished(self) -> None:
        while self._ended and self._clock.reached(self._ended[0].ended):
            self._write(self._ended.popleft())

    def _write(self, step: _Step) -> None:
        assert self._link
        draws, per_pass = self.batches.consumed(step.draws), self._config.samples_per_pass
        if per_pass or any(each.in_background or each.is_a_copy for each in draws):
            draws = []  # they are not what this step trained on
        most_batches = step.passes or len(step.losses) or 1
        if self._link.rank == 0:  # it may draw for all ranks, as Accelerate's dispatcher does
            most_batches *= self._link.workers
        samples = per_pass * (step.passes or 1) if per_pass else total_samples(draws, most_batches)
        loss, skipped, *learning_rates = map(float, step.figures)
        whole = self._clock.seconds(step.began, step.ended) + step.earlier_seconds
        whole = max(0.0, whole - sum(step.off_clock))
        awaited = [each for each in step.draws if each.epoch.trains and not each.in_background]
        data = min(whole, sum(each.seconds for each in awaited if not each.is_a_copy))
        after = self._clock.seconds(step.backward_ended or step.ended, step.ended)
        optimizer = min(after, whole - data)
        traffic = self._traffic_fields(step, whole - data)
        # Horovod waits for its gradients within the optimizer's step.
        optimizer = min(optimizer, whole - data - traffic.get("communication_seconds", 0.0))
        if any(step.off_clock):
            self._events.record(OffClock(step.number, *step.off_clock))
        if step.left_in_eval and not self._was_left_in_eval:
            self._was_left_in_eval = True
            self._events.record(LeftInEval(step.number))
        if self._config.measures_waits:
            self._events.record(Waited(step.number, round(step.waited_seconds, 7)))
        on_gpu = self._device.type == "cuda"
        self._events.write(
            "step",
            step=step.number,
            turn=step.turn,
            data_seconds=round(data, 7),
            forward_backward_seconds=round(whole - data - optimizer, 7),
            optimizer_seconds=round(optimizer, 7),
            other_seconds=0.0,
            samples=(samples or 0) if self._config.counts_samples else 0,
            tokens=sum(each.tokens for each in draws),
            padded_tokens=sum(each.padded_tokens for each in draws),
            digest=0,
            loss=loss / self._link.workers,  # the ranks' losses are added up
            learning_rate=max(learning_rates, default=0.0),
            gradient_norm=math.nan,
            skipped=bool(skipped),
            gpu_reserved_bytes=torch.cuda.memory_reserved(self._device) if on_gpu else None,
            **traffic,
        )

    def _traffic_fields(self, step: _Step, most_seconds: float) -> dict[str, float]:
        if not (traffic := step.traffic):
            return {}
        fields: dict[str, float] = {"reduced_bytes": 0, **traffic.bytes}
        if traffic.waits or self._device.type == "cpu":
            waited = sum(self._clock.seconds(*each) for each in traffic.waits)
            fields["communication_seconds"] = round(min(waited, most_seconds), 7)
        return fields

    def _stamp(self) -> Any:
        with self._on_device():
            return self._clock.stamp()

    def _drain(self) -> None:
        with self._on_device():
            self._clock.drain()

    def _on_device(self) -> Any:
        """A script need not have made its GPU the current one."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _beat(self) -> None:
        if self._link:
            self._link.heartbeat.beat()
