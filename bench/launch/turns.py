"""Whose turn it is: drive live runs side by side, in an order that favours none."""

import itertools
import time
from collections.abc import Sequence
from typing import TypeVar

from bench.collect.progress import Display
from bench.launch.live import LiveRun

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
    runs: Sequence[LiveRun], turn_steps: int, display: Display, deadline: float | None = None
) -> None:
    """Take `runs` from launch to exit. Past `deadline` they all stop at the same step."""

    def siblings(run: LiveRun) -> list[LiveRun]:
        return [other for other in runs if other is not run]

    def tick() -> None:
        for run in runs:
            run.check()
            run.sample(siblings(run))
        if display.is_due():
            display.show([run.progress() for run in runs])

    try:
        for run in runs:
            run.start(tick)
        for number in itertools.count():
            unfinished = [
                run for run in runs if run.status == "running" and run.steps_done < run.launch.steps
            ]
            timed = all(run.steps_done > run.launch.untimed_steps for run in unfinished)
            if not unfinished or (deadline and timed and time.monotonic() > deadline):
                break
            for run in balanced(runs, number):
                run.train(turn_steps, tick)
        for run in runs:
            run.finish(tick, siblings(run))
    finally:
        for run in runs:
            run.end("interrupted")
