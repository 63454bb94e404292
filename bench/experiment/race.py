"""Races candidates against the best settings so far, and stops each once its place is clear.

A race only steers a search. Its intervals are over the steps of one launch, so it proves nothing.
"""

import time
from contextlib import suppress
from dataclasses import dataclass

from bench.analysis import intervals
from bench.analysis.steps import Steps
from bench.experiment.repeats import Experiment
from bench.launch.live_run import LiveRun
from bench.launch.turns import TimedTurns, drive
from bench.store.tuning import LEAST_GAIN

_FEWEST_STEPS = 5
_FEWEST_SCRIPT_STEPS = 40
"""Unlike bench's own loop, a script may have a slow step only now and then."""
_PLAIN_GAIN = 1.25
"""A gain that comes from a few slow steps has a wide interval, however large it is."""
_HOPELESS = 0.6
"""A candidate as slow as this is dropped early."""


@dataclass(frozen=True)
class Finish:
    run: LiveRun | None
    """There is none if the time ran out before its launch."""
    steps: int
    ratio: intervals.Interval | None
    """Its speed over the first arm's."""

    @property
    def gains(self) -> bool:
        if not self.ratio or not self.run or self.run.status == "failed":
            return False
        if self.ratio.estimate > _PLAIN_GAIN and self.steps >= _FEWEST_SCRIPT_STEPS:
            return True
        return self.ratio.estimate > LEAST_GAIN and (self.ratio.low or 0) > 1


class _OutOfTime(Exception):
    pass


class Race:
    def __init__(self, experiment: Experiment, deadline: float) -> None:
        """The experiment's first arm is the one to beat. Nothing runs past `deadline`."""
        self._experiment, self._deadline = experiment, deadline
        self._first = experiment.plan.arms[0].label
        self._runs: dict[str, LiveRun] = {}
        self._steps: dict[str, Steps] = {}
        self._granted = 0
        is_runner = experiment.plan.arms[0].trains_the_job
        self._fewest = _FEWEST_STEPS if is_runner else _FEWEST_SCRIPT_STEPS
        self._fewest_if_hopeless = 2 if is_runner else _FEWEST_SCRIPT_STEPS // 2

    def run(self, turns: int | TimedTurns, seconds: float) -> dict[str, Finish]:
        """Arms that are still close after `seconds` stop there."""
        experiment, arms = self._experiment, self._experiment.plan.arms
        together = [arms] if experiment.plan.mode == "lockstep" else [[arm] for arm in arms]
        with suppress(_OutOfTime):
            for some in together:
                experiment.before_launch()
                runs = {arm.label: arm.open_run(experiment, repeat=1) for arm in some}
                self._runs |= runs
                end = time.monotonic() + seconds / len(together)
                end = min(end, (time.monotonic() + 3 * self._deadline) / 4)
                drive(list(runs.values()), turns, experiment.display, end, self._referee)
        return {arm.label: self._finish(arm.label) for arm in arms}

    def _finish(self, label: str) -> Finish:
        steps = len(self._steps.get(label, ()))
        return Finish(self._runs.get(label), steps, self._ratio(label, self._first, 2))

    def _referee(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        if (granted := sum(run.steps_done for run in self._runs.values())) == self._granted:
            return  # within a turn, where working anything out would take time from the ranks
        self._granted = granted
        running = {label: run for label, run in self._runs.items() if run.status == "running"}
        self._steps |= {label: run.follower.steps() for label, run in running.items()}
        racing = [x for x, run in running.items() if run.has_steps_left and x != self._first]
        decided = [label for label in racing if self._is_decided(label, racing)]
        if decided == racing and len(self._runs) > 1:
            decided.append(self._first)
        for label in decided:
            self._runs[label].last_step = self._runs[label].steps_done

    def _is_decided(self, label: str, racing: list[str]) -> bool:
        early = self._ratio(label, self._first, self._fewest_if_hopeless)
        ratio = self._ratio(label, self._first, self._fewest)
        if not ratio or ratio.low is None or ratio.high is None:
            return bool(early and early.estimate < _HOPELESS)
        if ratio.high < LEAST_GAIN:
            return True
        rivals = [self._ratio(label, other, self._fewest) for other in racing if other != label]
        if any(each and each.high and each.high < 1 for each in rivals):
            return True
        return ratio.low > LEAST_GAIN and not rivals

    def _ratio(self, label: str, other: str, fewest: int) -> intervals.Interval | None:
        """Arms that do the same work have the same samples in each step, so steps pair up."""
        if label not in self._steps or other not in self._steps:
            return None
        ours, theirs = self._steps[label], self._steps[other]
        both = slice(min(len(ours), len(theirs)))
        timed = ours.timed[both] & theirs.timed[both]
        if timed.sum() < fewest:
            return None
        return intervals.ratio_of_sums(
            theirs.seconds[both][timed].tolist(), ours.seconds[both][timed].tolist()
        )
