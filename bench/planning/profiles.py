"""Chooses the steps that a profile records, by what the timed launches have shown."""

from collections.abc import Sequence

from bench.analysis.pace import Pace, Rhythm
from bench.wire.ledger import STEPS_BETWEEN, TRACED_STEPS, ProfilePlan, Stretch

_FIRST_STEP = 3
"""The first step creates the optimizer's state, and the second DDP's buckets."""
_RECORDED_SECONDS = 2.0
"""Of the quickest arm. Sorting the profiler's events takes up to four times as long again."""
_MOST_RECORDED_SECONDS = 10.0
_MOST_RECORDED_STEPS = 60
_REACH_SECONDS = 60.0
"""A launch goes on for no longer than this to get to a slow step."""


def plan_profile(arms: Sequence[Sequence[Pace]], untimed_steps: int) -> ProfilePlan:
    """Takes each arm's timed launches. All arms record the same steps, which then compare."""
    first = max(_FIRST_STEP, untimed_steps + 1)
    stretches: list[Stretch] = [(first, first + TRACED_STEPS - 1)]
    if not (arms := [paces for paces in arms if paces]):
        return ProfilePlan(stretches)
    seconds = [min(pace.mean_seconds for pace in paces) for paces in arms]
    last = min(max(int(pace.numbers[-1]) for pace in paces) for paces in arms)
    count = min(_RECORDED_SECONDS / min(seconds), _MOST_RECORDED_SECONDS / max(seconds))
    _add(stretches, 0, int(min(count, _MOST_RECORDED_STEPS)) - TRACED_STEPS, last)

    first_late, reach = stretches[-1][1] + 1, min(last, first + int(_REACH_SECONDS / max(seconds)))
    rhythms = [Rhythm.of(paces) for paces in arms]
    missed = [
        next((step for step in rhythm.slow_steps if step >= first_late + STEPS_BETWEEN), None)
        for rhythm in rhythms
        if not any(a <= step <= b for step in rhythm.slow_steps for a, b in stretches)
    ]
    for step in sorted(filter(None, missed)):
        _add(stretches, step, 1, reach)
    if any(rhythm.growth for rhythm in rhythms):
        _add(stretches, reach - TRACED_STEPS + 1, TRACED_STEPS, reach)
    return ProfilePlan(stretches, first_late)


def launch_seconds(overhead_seconds: float, step_seconds: float, untimed_steps: int) -> float:
    """Estimates the profiles of all arms together, from the cost of a repeat."""
    recorded = min(_MOST_RECORDED_STEPS * step_seconds, 2 * _RECORDED_SECONDS)
    recorded = max(recorded, (TRACED_STEPS + 1) * step_seconds)
    return overhead_seconds + untimed_steps * step_seconds + 2 * recorded


def _add(stretches: list[Stretch], first: int, count: int, last: int) -> None:
    """Adds as much of a stretch as lies behind the others, and not behind step `last`."""
    first = max(first, stretches[-1][1] + STEPS_BETWEEN + 1)
    if first <= (end := min(first + count - 1, last)):
        stretches.append((first, end))
