"""Choose steps and repeats that fit a time budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench import units
from bench.analysis.steps import join_ranks
from bench.analysis.verdicts import GATING_REPEATS
from bench.errors import BenchError
from bench.launch.live_run import LiveRun
from bench.store.replay import read_events

ENOUGH_STEPS = 20
"""Shorter repeats give a noisy speed, and are planned only where nothing else fits."""
_FEWEST_STEPS = 4
_SCORED_SHARES = ((1 / 3, ENOUGH_STEPS), (1 / 2, _FEWEST_STEPS), (1, _FEWEST_STEPS))
"""A shortened scored repeat gets the first of these shares of the time that buys so many steps."""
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
    """All the evaluations of the whole job."""
    scoring_seconds: float = 0
    """One evaluation, which is all that a shortened run gets."""

    def whole(self, job_steps: int) -> float:
        return self.overhead_seconds + job_steps * self.step_seconds + self.evaluation_seconds

    def unscored(self, steps: int) -> float:
        return self.overhead_seconds + steps * self.step_seconds

    def steps_within(self, seconds: float) -> int:
        return int((_MARGIN * seconds - self.overhead_seconds) / self.step_seconds)


def measured_cost(runs: Sequence[LiveRun], estimate: Cost) -> Cost:
    """Returns what these finished runs cost. The estimate stands for whatever they did not show."""
    overhead = step = scoring = 0.0
    for run in runs:
        events = read_events(run.folder, len([*run.folder.glob("events/rank-*.jsonl")]))
        steps = join_ranks(events.ranks, run.untimed_steps)
        if not steps.mean_seconds:
            return estimate
        evaluating = events.seconds_by_phase.get("evaluation", 0.0)
        step += steps.mean_seconds
        overhead += max(0, run.seconds - len(steps) * steps.mean_seconds - evaluating)
        scoring += evaluating / max(1, len(events.evaluations))
    if not step:
        return estimate
    if not (scoring and estimate.scoring_seconds):
        return replace(estimate, overhead_seconds=overhead, step_seconds=step)
    evaluations = estimate.evaluation_seconds / estimate.scoring_seconds
    return Cost(overhead, step, evaluations * scoring, scoring)


def whole_job_fits(seconds: float, cost: Cost, job_steps: int, later_repeats: int) -> bool:
    """Whether the whole job fits once, before `later_repeats` of the least length."""
    left = seconds - least_seconds(cost, job_steps, later_repeats)
    return cost.whole(job_steps) <= _MARGIN * left


def scored_steps(seconds: float, cost: Cost, job_steps: int, later_repeats: int) -> int | None:
    """Returns the step at which the scored repeat stops, or None if the whole job fits."""
    if whole_job_fits(seconds, cost, job_steps, later_repeats):
        return None
    unscored = seconds - cost.scoring_seconds / _MARGIN
    most = unscored - least_seconds(cost, job_steps, later_repeats)
    for share, fewest in _SCORED_SHARES:
        steps = min(cost.steps_within(min(share * unscored, most)), job_steps - 1)
        if steps >= fewest:
            return steps
    short = cost.unscored(min(_FEWEST_STEPS, job_steps)) / _MARGIN - most
    raise BenchError(
        f"The budget is too small for {units.count(1 + later_repeats, 'repeat')} after the parity "
        f"probes, with about {units.duration(cost.scoring_seconds)} for scoring. Raise --budget by "
        f"at least {units.duration(1.2 * short + 1)}, or score less with --set max_eval_examples=N."
    )


def first_fit(
    seconds: float, cost: Cost, job_steps: int, repeats: int | None, done: int = 0
) -> tuple[int, int | None]:
    """Returns the number of repeats with the `done` ones, and the step at which the others stop,
    or None if they train the whole job.

    Repeats come before steps: the interval rests on launches, not on the steps inside them.
    """
    whole_repeats = done + int(_MARGIN * seconds / cost.whole(job_steps))
    if whole_repeats >= (repeats or 3):
        return repeats or min(whole_repeats, GATING_REPEATS), None
    choices = [(count, ENOUGH_STEPS) for count in range(GATING_REPEATS, 3, -1)]
    choices += [(3, _FEWEST_STEPS), (2, _FEWEST_STEPS)]
    if repeats:  # once the experiment has begun, fewer repeats are better than a refusal
        counts = range(repeats, done, -1) if done else [repeats]
        choices = [(count, _FEWEST_STEPS) for count in counts]
    for count, fewest in (choice for choice in choices if choice[0] > done):
        steps = min(cost.steps_within(seconds / (count - done)), job_steps - 1)
        if steps >= fewest:
            return count, steps
    if whole_repeats > done and (done or (whole_repeats >= 2 and not repeats)):
        return whole_repeats, None
    if done:
        return done, ENOUGH_STEPS  # the length of any repeats that `bench resume` adds
    short = least_seconds(cost, job_steps, repeats or 2) - seconds
    raise BenchError(
        f"The budget is too small for {units.count(repeats or 2, 'repeat')} after the parity "
        f"probes. Raise --budget by at least {units.duration(1.2 * short + 1)}."
    )


def least_seconds(cost: Cost, job_steps: int, repeats: int) -> float:
    # A job of so few steps is not shortened, and so each of its repeats is scored.
    each = cost.unscored(_FEWEST_STEPS) if job_steps > _FEWEST_STEPS else cost.whole(job_steps)
    return repeats * each / _MARGIN


def steps_for_auto(seconds: float, cost: Cost, job_steps: int, done: int = 0) -> int | None:
    """Returns the step to stop at, or None for the whole job. It leaves room for more repeats than
    `first_fit` does, since an interval that allows for stopping needs them."""
    if _MARGIN * seconds >= (GATING_REPEATS - done) * cost.whole(job_steps):
        return None
    for count in range(2 * GATING_REPEATS - done, 3 - done, -1):
        if (steps := min(cost.steps_within(seconds / count), job_steps - 1)) >= ENOUGH_STEPS:
            return steps
    return first_fit(seconds, cost, job_steps, 3, done)[1]


def a_few_minutes(cost: Cost, job_steps: int, repeats: int | None) -> tuple[int, int]:
    """Returns the repeats and steps for a user who named no length. Unlike a budget, this never
    refuses: a script that is slow to start gets three short repeats, however long they take."""
    if not repeats:
        fits = cost.steps_within(_DEFAULT_SECONDS / GATING_REPEATS) >= ENOUGH_STEPS
        repeats = GATING_REPEATS if fits else 3
    steps = max(cost.steps_within(_DEFAULT_SECONDS / repeats), ENOUGH_STEPS)
    return repeats, min(steps, _MOST_DEFAULT_STEPS, job_steps)


def next_steps(seconds: float, cost: Cost, job_steps: int, repeats_left: int) -> int | None:
    """Returns the steps of the next shortened repeat, or None when no more fits."""
    for count in range(repeats_left, 0, -1):
        if (steps := cost.steps_within(seconds / count)) >= _FEWEST_STEPS:
            return min(steps, job_steps - 1)
    return None
