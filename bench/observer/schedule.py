"""Reads how long a script means to train, and which learning rates it will use."""

from __future__ import annotations

import sys
import warnings
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from bench.observer.weights import instances

_FURTHEST_STEP = 2**15
_FINISHED = 1e-3
"""Once the rate has fallen to this share of its peak, the schedule is taken to be over."""


class Schedule:
    """Create it at the first update, so that it can see how fast the scheduler moves."""

    def __init__(self) -> None:
        every = [each for each in instances(LRScheduler) if hasattr(each, "last_epoch")]
        inner = {id(part) for each in every for part in getattr(each, "_schedulers", ())}
        self._schedulers = {each: each.last_epoch for each in every if id(each) not in inner}

    def note_update(self) -> None:
        """Some stacks move the scheduler within the update, so its place is noted before that."""
        self._latest = {each: each.last_epoch for each in self._schedulers}

    def job_steps(self, steps_done: int) -> int | None:
        if module := sys.modules.get("transformers.trainer_callback"):
            for state in instances(module.TrainerState):
                if state.max_steps > 0:
                    return int(state.max_steps)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            for trainer in (
                instances(sys.modules[package].Trainer) if package in sys.modules else ()
            ):
                with suppress(OverflowError):  # it is infinite if only time limits the training
                    if trainer.training and (steps := int(trainer.estimated_stepping_batches)) > 0:
                        return steps
        for scheduler, pace in self._paces(steps_done).items():
            for function in getattr(scheduler, "lr_lambdas", ()):  # as transformers makes them
                if total := getattr(function, "keywords", {}).get("num_training_steps"):
                    return int(total // pace)
        return None

    def planned_rates(self, steps_done: int, job_steps: int | None) -> dict[str, float]:
        """Runs the scheduler ahead, so no step of the probe may follow."""
        paces, rates, peak = self._paces(steps_done), {}, 0.0
        if len(paces) != 1 or len(self._schedulers) != 1:
            return {}
        ((scheduler, pace),) = paces.items()
        ends = (getattr(scheduler, name, 0) // pace for name in ("T_max", "total_steps"))
        last = min(each for each in (job_steps, *ends, _FURTHEST_STEP) if each)
        with warnings.catch_warnings(), suppress(Exception):  # some refuse to go past their end
            warnings.simplefilter("ignore")
            for step in range(steps_done + 1, int(last) + 1):
                place = self._latest[scheduler] + pace * (step - steps_done)
                for _ in range(place - scheduler.last_epoch):
                    scheduler.step()
                peak = max(peak, rate := max(map(float, scheduler.get_last_lr())))
                if rate <= _FINISHED * peak:
                    break
                if step % 2 ** (step.bit_length() - 2) == 0:  # steps 6, 8, 12, 16, 24 and so on
                    rates[str(step)] = rate
        return rates

    def _paces(self, steps_done: int) -> dict[Any, int]:
        """How often each scheduler moves in a step. Accelerate moves it once for each rank."""
        moved = {each: self._latest[each] - first for each, first in self._schedulers.items()}
        steps = max(1, steps_done - 1)
        return {
            each: count // steps for each, count in moved.items() if count and not count % steps
        }
