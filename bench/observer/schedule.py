"""Reads how long a script means to train, and which learning rates it will use."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from bench.observer.frameworks import lightning, transformers
from bench.observer.patching import instances

_FURTHEST_STEP = 2**15
_FURTHEST_EPOCH = 128
_FINISHED = 1e-3
"""Once the rate has fallen to this share of its peak, the schedule is taken to be over."""


class Schedule:
    """Create it at the first update, so that it can see how fast the scheduler moves.

    The methods that give rates run the scheduler ahead, so no step of the probe may follow them.
    """

    def __init__(self) -> None:
        every = [each for each in instances(LRScheduler) if hasattr(each, "last_epoch")]
        inner = {id(part) for each in every for part in getattr(each, "_schedulers", ())}
        self._first = {each: each.last_epoch for each in every if id(each) not in inner}
        self._latest = self._first

    def note_update(self) -> None:
        """Some stacks move the scheduler within the update, so its place is noted before that."""
        self._latest = {each: each.last_epoch for each in self._first}

    @property
    def is_adaptive(self) -> bool:
        return any(hasattr(each, "patience") for each in self._first)

    def job_steps(self, steps_done: int) -> int | None:
        if steps := transformers.job_steps() or lightning.job_steps():
            return steps
        for scheduler in self._first:
            length = transformers.schedule_length(scheduler)
            if length and (pace := self._pace(scheduler, steps_done)):
                return int(length // pace)
        return None

    def rates_by_step(self, steps_done: int, job_steps: int | None, epoch: int) -> dict[str, float]:
        """Plans a scheduler that moves in every step. `epoch` is the length of one, in steps."""
        if len(self._first) != 1:
            return {}
        (scheduler,) = self._first
        if not (pace := self._pace(scheduler, steps_done)):
            return {}
        steps = range(steps_done + 1, min(job_steps or _FURTHEST_STEP, _FURTHEST_STEP) + 1)
        place = self._latest[scheduler]
        return _run_ahead(scheduler, steps, lambda step: place + pace * (step - steps_done), epoch)

    def rates_by_epoch(self, rate: float, job_steps: int | None, epoch: int) -> dict[str, float]:
        """Call this as the second epoch begins at `rate`, if the rate stood still in the first."""
        moved = [each for each in self._first if each.last_epoch != self._latest[each]]
        if len(moved) != 1:
            return {str(epoch + 1): rate}
        (scheduler,) = moved
        place, pace = self._latest[scheduler], scheduler.last_epoch - self._latest[scheduler]
        last = min(job_steps or _FURTHEST_STEP, _FURTHEST_STEP, _FURTHEST_EPOCH * epoch)
        steps = range(epoch + 1, last + 1)
        later = _run_ahead(scheduler, steps, lambda n: place + pace * ((n - 1) // epoch), epoch)
        return later | {str(epoch + 1): rate}

    def _pace(self, scheduler: Any, steps_done: int) -> int:
        """How often it moves in a step. Accelerate moves it once for each rank."""
        pace, rest = divmod(self._latest[scheduler] - self._first[scheduler], steps_done - 1)
        return 0 if rest else int(pace)


def _run_ahead(
    scheduler: Any, steps: range, place_at: Callable[[int], int], epoch: int
) -> dict[str, float]:
    """Returns the highest rate at steps 6, 8, 12, 16, 24 and so on, and as epoch 2 begins."""
    end = getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
    rates, peak = {}, 0.0
    with warnings.catch_warnings(), suppress(Exception):  # some need a score, or refuse to go on
        warnings.simplefilter("ignore")
        for step in steps:
            for _ in range(place_at(step) - scheduler.last_epoch):
                scheduler.step()
            peak = max(peak, rate := max(map(float, scheduler.get_last_lr())))
            if rate <= _FINISHED * peak or (end and place_at(step) >= end):
                break
            if step == epoch + 1 or step % 2 ** max(0, step.bit_length() - 2) == 0:
                rates[str(step)] = rate
    return rates
