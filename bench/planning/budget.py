"""Choose steps and repeats that fit a time budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench import units
from bench.analysis.steps import join_ranks
from bench.analysis.verdicts import GATING_REPEATS
from bench.errors import BenchError
from bench.launch.live_run import LiveRun
from bench.store.replay import read_events

_FEWEST_STEPS = 4
_ENOUGH_STEPS = 20
_MARGIN = 0.95
_DEFAULT_SECONDS = 240.0
_MOST_DEFAULT_STEPS = 300
UNKNOWN_STEPS = 10**9
"""Stands for the length of a script that does not show how long it would train."""


@dataclass(frozen=True)
class Cost:
    """The time that one repeat takes, summed over its arms."""

    overhead_seconds: float
    step_seconds: float
    evaluation_seconds: float

    def whole(self, job_steps: int) -> float:
        return self.overhead_seconds + job_steps * self.step_seconds + self.evaluation_seconds

    def steps_within(self, seconds: float) -> int:
        return int((_MARGIN * seconds - self.overhead_seconds) / self.step_seconds)


def measured_cost(runs: Sequence[LiveRun]) -> Cost | None:
    """Returns what these finished runs cost. Any evaluation counts as overhead here."""
    overhead = step = 0.0
    for run in runs:
        workers = len([*run.folder.glob("events/rank-*.jsonl")])
        steps = join_ranks(read_events(run.folder, workers).ranks, run.untimed_steps)
        if not steps.mean_seconds:
            return None
        step += steps.mean_seconds
        overhead += max(0, run.seconds - len(steps) * steps.mean_seconds)
    return Cost(overhead, step, 0)


def first_fit(
    seconds: float, cost: Cost, job_steps: int, repeats: int | None
) -> tuple[int, int | None]:
    """Returns the number of repeats, and the step to stop at, or None if the whole job fits.

    Repeats come before steps: the interval rests on launches, not on the steps inside them.
    """
    whole_repeats = int(_MARGIN * seconds / cost.whole(job_steps))
    if whole_repeats >= (repeats or 3):
        return repeats or min(whole_repeats, GATING_REPEATS), None
    choices = [(count, _ENOUGH_STEPS) for count in range(GATING_REPEATS, 3, -1)]
    choices += [(3, _FEWEST_STEPS), (2, _FEWEST_STEPS)]
    for count, fewest in [(repeats, _FEWEST_STEPS)] if repeats else choices:
        steps = min(cost.steps_within(seconds / count), job_steps - 1)
        if steps >= fewest:
            return count, steps
    if whole_repeats >= 2 and not repeats:
        return whole_repeats, None
    short = least_seconds(cost, job_steps, repeats or 2) - seconds
    raise BenchError(
        f"The budget is too small for {units.count(repeats or 2, 'repeat')} after the parity "
        f"probes. Raise --budget by at least {units.duration(1.2 * short + 1)}."
    )


def least_seconds(cost: Cost, job_steps: int, repeats: int) -> float:
    shortest = cost.overhead_seconds + _FEWEST_STEPS * cost.step_seconds
    return repeats * min(cost.whole(job_steps), shortest) / _MARGIN


def steps_for_auto(seconds: float, cost: Cost, job_steps: int) -> int | None:
    """Returns the step to stop at, or None for the whole job. It leaves room for more repeats than
    `first_fit` does, since an interval that allows for stopping needs them."""
    if _MARGIN * seconds >= GATING_REPEATS * cost.whole(job_steps):
        return None
    for count in range(2 * GATING_REPEATS, 3, -1):
        if (steps := min(cost.steps_within(seconds / count), job_steps - 1)) >= _ENOUGH_STEPS:
            return steps
    return first_fit(seconds, cost, job_steps, 3)[1]


def a_few_minutes(cost: Cost, job_steps: int, repeats: int | None) -> tuple[int, int]:
    """Returns the repeats and steps for a user who named no length. Unlike a budget, this never
    refuses: a script that is slow to start gets three short repeats, however long they take."""
    if not repeats:
        fits = cost.steps_within(_DEFAULT_SECONDS / GATING_REPEATS) >= _ENOUGH_STEPS
        repeats = GATING_REPEATS if fits else 3
    steps = max(cost.steps_within(_DEFAULT_SECONDS / repeats), _ENOUGH_STEPS)
    return repeats, min(steps, _MOST_DEFAULT_STEPS, job_steps)


def next_steps(seconds: float, cost: Cost, job_steps: int, repeats_left: int) -> int | None:
    """Returns the steps of the next shortened repeat, or None when no more fits."""
    for count in range(repeats_left, 0, -1):
        if (steps := cost.steps_within(seconds / count)) >= _FEWEST_STEPS:
            return min(steps, job_steps - 1)
    return None
