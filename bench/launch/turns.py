"""Whose turn it is: drive live runs side by side, in an order that favours none."""

import itertools
import time
from collections.abc import Sequence
from typing import TypeVar

from bench.collect.progress import Display
from bench.launch import interrupts
from bench.launch.live_run import LiveRun
from bench.launch.timed_run import TimedRun

T = TypeVar("T")


def balanced(items: Sequence[T], number: int) -> list[T]:
    """The order of round `number`, counted from 0: AB BA, or ABC CBA BCA ACB CAB BAC.

    Each order is followed by its mirror, which cancels steady drift; the rotations then give
    every item every position, and the same mix of predecessors.
    """
    shift = (number // 2) % len(items)
    order = [*items[shift:], *items[:shift]]
    return order[::-1] if number % 2 else order


def drive(
    runs: Sequence[LiveRun],
    turn_steps: int,
    display: Display,
    upkeeps: Sequence[TimedRun] = (),
    deadline: float | None = None,
) -> None:
    """Take `runs` from launch to exit. Past `deadline` they all stop at the same step.

    Timed runs have an upkeep each, and an interrupt waits for their checkpoints.
    """
    warned = False

    def siblings(run: LiveRun) -> list[LiveRun]:
        return [other for other in runs if other is not run]

    def tick() -> None:
        nonlocal warned
        for run in runs:
            run.check()
            run.sample(siblings(run))
        if interrupts.pending() and not warned:
            warned = True
            display.say("Stopping after this turn, with a checkpoint. Ctrl-C again stops at once.")
        if display.is_due():
            display.show([run.progress() for run in runs])

    def heed_interrupt() -> None:
        if interrupts.pending():
            for upkeep in upkeeps:
                upkeep.save(tick)
            raise KeyboardInterrupt

    try:
        for run in runs:
            run.start(tick)
        with interrupts.deferred(bool(upkeeps)):
            for number in itertools.count():
                time_to_save = any(upkeep.is_time_to_save for upkeep in upkeeps)
                for upkeep in upkeeps:
                    upkeep.between_turns(tick, time_to_save)
                heed_interrupt()
                unfinished = [run for run in runs if run.has_steps_left]
                timed = all(run.steps_done > run.launch.untimed_steps for run in unfinished)
                if not unfinished or (deadline and timed and time.monotonic() > deadline):
                    break
                due = (u.steps_until_due(turn_steps) for u in upkeeps if u.run.has_steps_left)
                steps = min(due, default=turn_steps)
                for run in balanced(runs, number):
                    run.train(steps, tick)
            # All are scored before any ends, so that an interrupt leaves them in step.
            for upkeep in upkeeps:
                upkeep.conclude(tick)
                if upkeep is not upkeeps[-1]:
                    heed_interrupt()
            for run in runs:
                run.finish(tick, siblings(run))
    finally:
        for run in runs:
            run.end("interrupted")
        for upkeep in upkeeps:
            upkeep.tidy()
