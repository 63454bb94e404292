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
from bench.experiment.locking import exclusive
from bench.experiment.repeats import Experiment
from bench.launch.live_run import LiveRun
from bench.planning import budget
from bench.store.schema import ExperimentRecord

_SLACK = 1.1
"""A repeat may take this many times as long as the one before it."""


class Schedule:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._deadline = math.inf
        self._repeat_seconds: float | None = None
        """The time that the latest repeat took."""

    def run(self, must_fit: bool = True) -> None:
        """Runs a new experiment, from its probes to its last repeat. Unless it `must_fit`, a budget
        that is too small is overrun by the shortest experiment that gives an interval."""
        experiment, plan = self._experiment, self._experiment.plan
        self._deadline = time.monotonic() + (plan.budget_seconds or math.inf)
        with exclusive(experiment.folder):
            experiment.display.forecast = Forecast("Checking that the arms do the same work")
            experiment.probe(experiment.record.labels)
            if not experiment.probes:
                return
            experiment.fall_back_if_too_large()
            if plan.budget_seconds and not plan.auto:
                return self._run_within_budget(must_fit)
            if plan.budget_seconds:
                self._fit_auto_to_budget()
            elif any(arm.is_open_ended and arm.label in experiment.probes for arm in plan.arms):
                self._limit_to_minutes()
            self.run_repeats(range(1, max(experiment.record.repeats, 1) + 1))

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
            steps = min(job_steps, experiment.record.shortened_steps or job_steps)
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

    def _fit_auto_to_budget(self) -> None:
        """All repeats get one length, since the interval takes them for draws of one kind."""
        (cost, job_steps), auto = self._experiment.cost(), self._experiment.plan.auto
        seconds = self._deadline - time.monotonic()
        if auto and auto.extra_seconds:  # the budget is then only for the first repeats
            steps = budget.first_fit(seconds, cost, job_steps, auto.least)[1]
        else:
            steps = budget.steps_for_auto(seconds, cost, job_steps)
        self._experiment.display.say(f"The budget buys repeats of {_length(steps, job_steps)}.")
        self._experiment.update(seconds_left=seconds)
        self._plan_repeat(1, steps, job_steps)

    def _run_within_budget(self, must_fit: bool) -> None:
        experiment, deadline = self._experiment, self._deadline
        cost, job_steps = experiment.cost()
        seconds = deadline - time.monotonic()
        if not must_fit and (short := budget.least_seconds(cost, job_steps, 2) - seconds + 1) > 0:
            deadline, seconds = deadline + short, seconds + short
        repeats, steps = budget.first_fit(seconds, cost, job_steps, experiment.plan.repeats)
        count = units.count(repeats, "repeat")
        experiment.display.say(f"The budget buys {count} of {_length(steps, job_steps)}.")
        for repeat in range(1, repeats + 1):
            self._plan_repeat(repeat, steps, job_steps)
            runs = self._run(repeat, repeats - repeat, deadline if steps else None)
            # Probes are a rough guide, and machines drift, so each repeat sizes the next.
            cost, seconds = budget.measured_cost(runs) or cost, deadline - time.monotonic()
            if steps:
                steps = budget.next_steps(seconds, cost, job_steps, repeats - repeat)
                if not steps:
                    return
            elif cost.whole(job_steps) > seconds:
                return

    def _plan_repeat(self, repeat: int, steps: int | None, job_steps: int) -> None:
        open_ended = any(arm.is_open_ended for arm in self._experiment.plan.arms)
        length = steps or (job_steps if open_ended else None)
        self._experiment.update(repeats=repeat, shortened_steps=length)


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
