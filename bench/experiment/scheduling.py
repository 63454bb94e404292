"""Decides how many repeats an experiment gets: a given number, a budget's worth, or `auto`."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import units
from bench.analysis.arms import experiments
from bench.analysis.pairing import compare_experiment
from bench.analysis.results import load_results
from bench.analysis.verdicts import GATING_REPEATS, parse_rules
from bench.collect.progress import Forecast
from bench.experiment import profiling
from bench.experiment.locking import exclusive
from bench.experiment.repeats import Experiment
from bench.launch.live_run import LiveRun
from bench.planning import budget
from bench.store.schema import AutoRepeat, ExperimentRecord

_SLACK = 1.1
"""A repeat may take this many times as long as the one before it."""
_MOST_FOR_PROFILES = 0.25
"""A budget that would lose a larger share to the profiles is spent on the verdict alone."""


class Schedule:
    def __init__(self, experiment: Experiment, profile: bool | None = False) -> None:
        """With `profile` None, arms are profiled if they differ in speed and time allows."""
        self._experiment, self._profile = experiment, profile
        self._has_kept_time = False
        """Whether the deadline was brought forward to leave room for the profiles."""
        self._deadline = math.inf
        self._repeat_seconds: float | None = None
        """The time that the latest repeat took."""

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, speed_only: bool = False) -> None:
        """Runs a new experiment, from its probes to its last repeat. With `speed_only`, a budget
        keeps no time for scores, and one that is too small is overrun by the shortest experiment
        that gives an interval."""
        experiment, plan = self._experiment, self._experiment.plan
        self._deadline = time.monotonic() + (plan.budget_seconds or math.inf)
        with exclusive(experiment.folder):
            experiment.display.forecast = Forecast("Checking that the arms do the same work")
            experiment.probe(experiment.record.labels)
            if not experiment.probes:
                return
            experiment.fall_back_if_too_large()
            self._keep_time_for_profiles()
            if plan.budget_seconds and plan.auto:
                self._run_auto_within_budget(plan.auto)
            elif plan.budget_seconds:
                self._run_within_budget(speed_only)
            else:
                if any(arm.is_open_ended and arm.label in experiment.probes for arm in plan.arms):
                    self._limit_to_minutes()
                self.run_repeats(range(1, max(experiment.record.repeats, 1) + 1))
            self.run_profiles()

    def run_profiles(self) -> None:
        """Profiling slows a step down, so it has launches of its own, after the timed ones."""
        if self._profile is False:
            return
        has_time = self._seconds_left >= profiling.seconds_needed(self._experiment)
        if self._profile or self._has_kept_time or has_time:
            profiling.profile(self._experiment, every_arm=bool(self._profile))

    def _keep_time_for_profiles(self) -> None:
        may_differ = self._profile is None and len(self._experiment.probes) > 1
        needed = profiling.seconds_needed(self._experiment)
        if self._profile or (may_differ and needed <= _MOST_FOR_PROFILES * self._seconds_left):
            self._deadline, self._has_kept_time = self._deadline - needed, True

    def run_repeats(self, repeats: Sequence[int], extend: bool = True) -> None:
        """Runs these repeats, and then any more that the experiment's `auto` asks for."""
        experiment, auto = self._experiment, self._experiment.record.auto if extend else None
        if (left := experiment.record.seconds_left) is not None and math.isinf(self._deadline):
            self._deadline = time.monotonic() + left
        for number, repeat in enumerate(repeats, 1):
            self._run(repeat, auto.most - repeat if auto else len(repeats) - number)
        while auto and (arms := unsettled(experiment.record, experiment.folder)):
            record, now = experiment.record, time.monotonic()
            if record.repeats == auto.least and auto.extra_seconds:
                self._deadline = now + auto.extra_seconds
            needed = _SLACK * (self._repeat_seconds or 0)
            if record.repeats >= auto.least and now + needed > self._deadline:
                experiment.update(seconds_left=0.0)
                spent = f"The time is spent before the verdict on {', '.join(arms[1:])} is settled."
                return experiment.display.say(spent)
            repeat, stopped = record.repeats + 1, [x for x in record.labels if x not in arms]
            for label in (x for x in stopped if x in record.labels_of(record.repeats)):
                experiment.display.say(f"{label} is settled, and takes no more turns.")
            experiment.update(
                repeats=repeat,
                stopped=record.stopped | {repeat: stopped},
                seconds_left=None if math.isinf(self._deadline) else max(self._deadline - now, 1),
            )
            experiment.probe(arms)
            self._run(repeat, auto.most - repeat)

    def _run(self, repeat: int, later: int, deadline: float | None = None) -> list[LiveRun]:
        experiment, began = self._experiment, time.monotonic()
        is_auto, seconds = experiment.record.auto is not None, self._repeat_seconds
        if not seconds:
            cost, job_steps = experiment.cost()
            steps = min(job_steps, experiment.record.steps_of(repeat) or job_steps)
            seconds = cost.whole(steps) if steps < budget.UNKNOWN_STEPS else None
        stage = f"Repeat {repeat} of {'at most ' * is_auto}{repeat + later}"
        experiment.display.forecast = Forecast(
            stage, seconds and began + seconds, later * (seconds or 0), self._deadline, is_auto
        )
        runs = experiment.run_repeat(repeat, deadline)
        self._repeat_seconds = time.monotonic() - began
        return runs

    def _limit_to_minutes(self) -> None:
        """A script would otherwise run to its own end, which may be hours away."""
        experiment, auto = self._experiment, self._experiment.plan.auto
        cost, job_steps = experiment.cost()
        wanted = 2 * GATING_REPEATS if auto else experiment.plan.repeats
        repeats, steps = budget.a_few_minutes(cost, job_steps, wanted)
        experiment.update(repeats=1 if auto else repeats, shortened_steps=steps)
        count, length = units.count(repeats, "repeat"), units.count(steps, "step")
        seconds = units.duration(cost.whole(steps) * (1 if auto else repeats))
        experiment.display.say(
            f"bench will time {'repeats' if auto else count} of up to {length}, in about "
            f"{seconds}{' each' * bool(auto)}. To choose another length, give --set max_steps=N "
            "or --budget."
        )

    def _score_the_job(self, repeats: int) -> budget.Cost:
        """Runs the repeat that gives the scores, and keeps time for `repeats` in all. Returns the
        cost of a repeat, as it is known by then."""
        cost, job_steps = self._experiment.cost()
        if not cost.scoring_seconds:
            return cost
        steps = budget.scored_steps(self._seconds_left, cost, job_steps, repeats - 1)
        cost = self._run_scored(1, steps, cost, repeats - 1)
        # The probes may have been slow, so that the whole job fits after all.
        may_go_on, later = self._experiment.plan.repeats != 1, max(0, repeats - 2)
        if (
            steps
            and may_go_on
            and budget.whole_job_fits(self._seconds_left, cost, job_steps, later)
        ):
            cost = self._run_scored(2, None, cost, later)
        return cost

    def _run_scored(
        self, repeat: int, steps: int | None, cost: budget.Cost, later: int
    ) -> budget.Cost:
        experiment, job_steps = self._experiment, self._experiment.cost()[1]
        experiment.display.say(f"Repeat {repeat} trains {_length(steps, job_steps)}, for scores.")
        experiment.update(
            repeats=repeat,
            scored_steps=experiment.record.scored_steps | {repeat: self._cap(steps, job_steps)},
            # Until it is known better, this is what `bench resume` goes on with.
            shortened_steps=budget.ENOUGH_STEPS,
            seconds_left=self._seconds_left if experiment.plan.auto else None,
        )
        kept = cost.scoring_seconds + budget.least_seconds(cost, job_steps, later)
        experiment.display.forecast = Forecast(f"Repeat {repeat}", deadline=self._deadline)
        return budget.measured_cost(experiment.run_repeat(repeat, self._deadline - kept), cost)

    def _run_auto_within_budget(self, auto: AutoRepeat) -> None:
        """The length of the repeats is chosen once, so that no result has a say in it."""
        experiment = self._experiment
        cost, job_steps = experiment.cost()
        if auto.extra_seconds:  # the nightly gate's budget is only for timing its first repeats
            steps = budget.first_fit(self._seconds_left, cost, job_steps, auto.least)[1]
        else:
            cost = self._score_the_job(auto.least)
            seconds, done = max(0, self._seconds_left) / _SLACK, len(experiment.record.scored_steps)
            steps = budget.steps_for_auto(seconds, cost, job_steps, done)
        self._repeat_seconds = cost.unscored(steps) if steps else cost.whole(job_steps)
        done = len(experiment.record.scored_steps)
        if _SLACK * self._repeat_seconds <= self._seconds_left or not done:
            experiment.display.say(f"The budget buys repeats of {_length(steps, job_steps)}.")
        experiment.update(seconds_left=max(self._seconds_left, 1))
        self._plan_repeat(done or 1, steps, job_steps)
        self.run_repeats([] if done else [1])

    def _run_within_budget(self, speed_only: bool) -> None:
        experiment, wanted = self._experiment, self._experiment.plan.repeats
        cost, job_steps = experiment.cost()
        if speed_only:
            least = budget.least_seconds(cost, job_steps, 2) + 1
            self._deadline = max(self._deadline, time.monotonic() + least)
        else:
            cost = self._score_the_job(wanted or 1)
        done = len(experiment.record.scored_steps)
        repeats, steps = budget.first_fit(max(0, self._seconds_left), cost, job_steps, wanted, done)
        if repeats > done:
            count = units.count(repeats - done, "more repeat" if done else "repeat")
            experiment.display.say(f"The budget buys {count} of {_length(steps, job_steps)}.")
        for repeat in range(done + 1, repeats + 1):
            self._plan_repeat(repeat, steps, job_steps)
            runs = self._run(repeat, repeats - repeat, self._deadline if steps else None)
            # Probes are a rough guide, and machines drift, so each repeat sizes the next.
            cost = budget.measured_cost(runs, cost)
            if steps or cost.whole(job_steps) > self._seconds_left:
                steps = budget.next_steps(self._seconds_left, cost, job_steps, repeats - repeat)
                if not steps:
                    return

    def _plan_repeat(self, repeat: int, steps: int | None, job_steps: int) -> None:
        self._experiment.update(repeats=repeat, shortened_steps=self._cap(steps, job_steps))

    def _cap(self, steps: int | None, job_steps: int) -> int | None:
        """A script needs to be told where to stop, even in a repeat of the whole job."""
        open_ended = any(arm.is_open_ended for arm in self._experiment.plan.arms)
        return steps or (job_steps if open_ended else None)


def unsettled(record: ExperimentRecord, folder: Path) -> list[str]:
    """Returns the arms of the next repeat that `auto` asks for, with the baseline first."""
    auto, baseline = record.auto, record.labels[0]
    if not auto or record.repeats >= auto.most or record.seconds_left == 0:
        return []
    results = load_results([folder], lambda _: None)
    scores = {name for run in results for name in run.record.scores}
    rules = parse_rules(auto.thresholds, auto.allowed, scores)
    rules = replace(rules, allowed=[*auto.allowed, "unknown"])  # no repeat would make it known
    open_ = [
        each.candidate
        for each in compare_experiment(experiments(results)[0], baseline, rules)
        if not each.is_settled or (record.repeats < auto.least and each.verdict != "invalid")
    ]
    return [baseline, *open_] if open_ else []


def _length(steps: int | None, job_steps: int) -> str:
    whole = f" of the job's {job_steps:,}" * (job_steps != budget.UNKNOWN_STEPS)
    return f"about {steps:,}{whole} steps" if steps else "the whole job"
