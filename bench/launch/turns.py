"""Gives live runs their turns, in an order that favours none of them."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bench.collect.progress import Display
from bench.launch import interrupts
from bench.launch.live_run import LiveRun

T = TypeVar("T")
_MOST_GROWTH = 8
"""A few steps can be misleadingly quick, as when their batches were ready before the turn."""


@dataclass(frozen=True)
class TimedTurns:
    """Turns that take the quickest run about `seconds`, by its pace in the turn before.

    A probe's pace is only a first guess: in fp32 and uncompiled, a script may be ten times slower.
    Each turn ends with a wait for the device, so turns that are too short slow the steps.
    """

    seconds: float
    guessed_step_seconds: float
    most_steps: float = math.inf

    def first(self) -> int:
        return self._steps_at(self.guessed_step_seconds)

    def after(self, steps: int, step_seconds: float) -> int:
        """One slow turn, in which a script compiles or evaluates, only halves the next."""
        return max(steps // 2, min(self._steps_at(step_seconds), _MOST_GROWTH * steps))

    def _steps_at(self, step_seconds: float) -> int:
        return max(1, round(min(self.seconds / step_seconds, self.most_steps)))


def balanced(items: Sequence[T], number: int) -> list[T]:
    """Returns the order of round `number`, from 0: AB BA, or ABC CBA BCA ACB CAB BAC.

    Each order is followed by its mirror, which cancels steady drift; the rotations then give
    every item every position, and the same mix of predecessors.
    """
    shift = (number // 2) % len(items)
    order = [*items[shift:], *items[:shift]]
    return order[::-1] if number % 2 else order


def _steps_until_timed(runs: Sequence[LiveRun]) -> int:
    """Returns the steps after which each run has a timed one, without which it has no speed."""
    return max([0, *(run.untimed_steps + 1 - run.steps_done for run in runs)])


def _take_turns(runs: Sequence[LiveRun], steps: int, tick: Callable[[], None]) -> float | None:
    """Returns the seconds that a step took the quickest run, if any run took one."""
    paces = []
    for run in runs:
        began, done = run.seconds, run.steps_done
        run.train(steps, tick)
        if run.status == "running" and run.steps_done > done:
            paces.append((run.seconds - began) / (run.steps_done - done))
    return min(paces, default=None)


def drive(
    runs: Sequence[LiveRun],
    turns: int | TimedTurns,
    display: Display,
    deadline: float | None = None,
    referee: Callable[[], None] = lambda: None,
) -> None:
    """Takes `runs` from launch to exit. Past `deadline` they all stop at the same step.

    A number for `turns` is the steps in each.
    `referee` is called during and after each turn, and may lower a run's `last_step`.
    """
    turn_steps = turns.first() if isinstance(turns, TimedTurns) else turns
    warned = False

    def tick() -> None:
        nonlocal warned
        for run in runs:
            run.watch()
        referee()
        if interrupts.pending() and not warned:
            warned = True
            display.say("Stopping after this turn and its checkpoints. Ctrl-C again stops at once.")
        if display.is_due():
            display.show([run.progress() for run in runs])

    def heed_interrupt() -> None:
        if interrupts.pending():
            for run in runs:
                run.save(tick)
            raise KeyboardInterrupt

    try:
        for run in runs:
            run.siblings = [other for other in runs if other is not run]
            run.start(tick)
        with interrupts.deferred(any(run.saves_checkpoints for run in runs)):
            for number in itertools.count():
                # Arms in lockstep need a checkpoint in common, so one that is due has all save.
                time_to_save = any(run.is_time_to_save() for run in runs)
                for run in runs:
                    run.between_turns(tick, time_to_save)
                heed_interrupt()
                unfinished = [run for run in runs if run.has_steps_left]
                steps = min((run.steps_until_due(turn_steps) for run in unfinished), default=0)
                if deadline and time.monotonic() > deadline:
                    steps = min(steps, _steps_until_timed(unfinished))
                if steps == 0:
                    break
                pace = _take_turns(balanced(runs, number), steps, tick)
                if pace and isinstance(turns, TimedTurns):
                    turn_steps = turns.after(turn_steps, pace)
            for run in unfinished:
                run.is_cut_short = True
            # All are scored before any ends, so that an interrupt leaves them at the same step.
            for run in runs:
                run.conclude(tick)
                if run is not runs[-1]:
                    heed_interrupt()
            for run in runs:
                run.finish(tick)
    finally:
        for run in runs:
            run.end("interrupted")
