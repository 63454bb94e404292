"""Searches one stack's settings: race some changes, adopt the best that keeps the work, repeat."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench import units
from bench.analysis.comparison import Comparison
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display, Forecast
from bench.errors import BenchError
from bench.experiment.check import probe_arms
from bench.experiment.race import Finish, Race
from bench.experiment.repeats import Experiment
from bench.launch.arm import Plan, PlannedArm
from bench.launch.turns import TimedTurns
from bench.planning import memory
from bench.planning.candidates import Candidates
from bench.planning.moves import Move, changes_the_loader, next_heat
from bench.report import tuning as words
from bench.store.schema import Probe
from bench.store.tuning import Changes, StackSearch, Trial, TrialOutcome, is_leaving_out

_LARGEST_HEAT = 4
_TURN_SECONDS = 0.5
"""On a GPU. A shorter turn would keep the host from running ahead of the card."""
_TURNS = 40
_HEATS = 5
"""No heat takes more than one such share of the stack's time, unless its launches alone do."""
_REMEDY_HEATS = 3


class Proof(NamedTuple):
    """A script's latest adopted settings, and the two probes that showed the same work."""

    settings: Changes
    start: list[Probe]
    winner: list[Probe]


class Search:
    def __init__(
        self, candidates: Candidates, probes: list[Probe], folder: Path, display: Display
    ) -> None:
        """`probes` are those of the starting point."""
        self._candidates, self._folder, self._display = candidates, folder, display
        self._plan = replace(candidates.plan, is_trial=True, budget_seconds=None, repeats=1)
        self._probe, self._probes = probes[-1], {candidates.start.label: probes}
        self._waiting: list[Changes] = []
        """The settings with which a script waits for work in the background."""
        self._start_probes = self._best_probes = probes
        self.proof: Proof | None = None

    def heats(self, state: StackSearch, seconds: float, end: float) -> Iterator[StackSearch]:
        """Yields the state after each heat. `end` is the end of the whole command's budget."""
        deadline, moves = (
            time.monotonic() + seconds,
            self._candidates.moves(state.suggestions or ()),
        )
        size, shortest = self._heat_size(), 0.0
        heats = _REMEDY_HEATS if self._candidates.takes_remedies else _HEATS
        while (left := deadline - (began := time.monotonic())) > 2 * shortest:
            origin = self._candidates.origin
            current = origin | state.best
            fitting = int(min(size, left / shortest - 1)) if shortest else size
            if not (chosen := next_heat(moves, state.trials, current, fitting, origin)):
                yield state.model_copy(update={"is_exhausted": True})
                return
            number = 1 + max((trial.heat for trial in state.trials), default=0)
            stage = f"Tuning {state.label}, heat {number}"
            self._display.forecast = Forecast(stage, deadline=end)
            trials = self._heat(number, state.best, chosen, seconds / heats, deadline)
            for trial in trials:
                self._display.say(f"{state.label}: {words.trial_line(trial)}")
            spent = time.monotonic() - began
            shortest = min(shortest or math.inf, spent / (len(chosen) + 1))
            changes = {"trials": [*state.trials, *trials], "seconds": state.seconds + spent}
            yield (state := state.model_copy(update=changes))

    def _heat_size(self) -> int:
        """Leaves each candidate room for twice the starting point's memory."""
        if self._plan.mode == "lockstep":
            for size in range(_LARGEST_HEAT, 0, -1):
                if not memory.shortfall([self._probe] * (1 + 2 * size), self._plan.host):
                    return size
            self._plan = replace(self._plan, mode="sequential")
        return _LARGEST_HEAT

    def _heat(
        self, number: int, best: Changes, moves: Sequence[Move], seconds: float, deadline: float
    ) -> list[Trial]:
        origin, trials, arms = self._candidates.origin, dict[str, Trial](), list[PlannedArm]()

        def end(label: str, outcome: TrialOutcome, **fields: object) -> None:
            trials[label] = trials[label].model_copy(update={"outcome": outcome, **fields})

        for move in moves:
            settings = {k: v for k, v in (best | move.changes).items() if origin.get(k) != v}
            label = words.listed(
                {k: v for k, v in move.changes.items() if (origin | best).get(k) != v}
            )
            trials[label] = Trial(
                heat=number, move=move.changes, settings=settings, outcome="refused"
            )
            try:
                arms.append(self._candidates.planned(settings, label))
            except BenchError as error:
                end(label, "refused", detail=str(error).partition(f"{label}: ")[2] or str(error))

        # bench knows which of its own settings and remedies should keep the work. Of a script's it
        # knows nothing, and one that does less work would win every race. So those come first.
        start = self._candidates.start
        checks_first = not (start.trains_the_job or self._candidates.takes_remedies)
        if checks_first and arms:
            for arm, check in zip(list(arms), self._checked(arms), strict=True):
                if obstacle := self._obstacle(check):
                    end(arm.label, obstacle[0], detail=obstacle[1])
                    arms.remove(arm)
        # In lockstep, a loader's workers would do their waiting during the other arms' turns.
        is_apart = any(changes_the_loader(move.changes) for move in moves)
        finishes = self._race(best, arms, is_apart, seconds, deadline) if arms else {}
        for label, finish in finishes.items():
            outcome, detail = _outcome(finish)
            ratio = finish.ratio and finish.ratio.estimate
            end(label, outcome, detail=detail, speed_ratio=ratio, steps=finish.steps)
        # Leaving a remedy out only measures it. `StackSearch.winner` then decides whether it stays.
        gainers = [arm for arm in arms if finishes[arm.label].gains]
        gainers = [arm for arm in gainers if not is_leaving_out(trials[arm.label].move)]
        for arm in sorted(gainers, key=lambda arm: -(trials[arm.label].speed_ratio or 0)):
            if checks_first or not (obstacle := self._obstacle(*self._checked([arm]))):
                end(arm.label, "adopted")
                if not start.trains_the_job:
                    self._best_probes = self._probes[arm.label]
                    self.proof = Proof(
                        trials[arm.label].settings, self._start_probes, self._best_probes
                    )
                break
            end(arm.label, obstacle[0], detail=obstacle[1])
        return list(trials.values())

    def _race(
        self,
        best: Changes,
        arms: Sequence[PlannedArm],
        is_apart: bool,
        seconds: float,
        deadline: float,
    ) -> dict[str, Finish]:
        start = self._candidates.start
        first = self._candidates.planned(best, start.label) if best else start
        plan = self._with_arms([first, *arms])
        if is_apart or best in self._waiting:
            plan = replace(plan, mode="sequential")
        experiment = Experiment.create(plan, self._folder, "race", self._display, Coordinator())
        experiment.probes |= self._probes
        long_turns = TimedTurns(_TURN_SECONDS, self._probe.step_seconds)
        turns: int | TimedTurns = long_turns if plan.host.gpus else 1
        if start.trains_the_job:
            experiment.update(
                shortened_steps=_TURNS * (long_turns.first() if plan.host.gpus else 1)
            )
        else:
            experiment.probes[first.label] = self._best_probes
            helped = experiment.arms_with_helpers()
            for arm in arms:  # a remedy is only probed once it has won
                experiment.probes.setdefault(arm.label, self._best_probes)
            experiment.keep_launches_brief()
            if experiment.fall_back_if_waiting(helped, deadline):
                self._waiting.append(best)
            if experiment.plan.mode == "sequential":
                turns = long_turns
        finishes = Race(experiment, deadline).run(turns, seconds)
        del finishes[first.label]
        return finishes

    def _checked(self, arms: Sequence[PlannedArm]) -> list[Comparison]:
        """Compares each arm's work with the starting point's. A script's probe takes its weights
        from the first arm's probe, which therefore has to run again."""
        start = self._candidates.start
        known = {start.label: self._probes[start.label]} if start.trains_the_job else {}
        checks = probe_arms(self._with_arms([start, *arms]), self._folder, self._display, known)
        if not start.trains_the_job:
            self._probes |= {
                x.candidate: x.examples[1].record.probes for x in checks if x.examples[1]
            }
            self._start_probes = first.record.probes if (first := checks[0].examples[0]) else []
        return checks

    def _obstacle(self, check: Comparison) -> tuple[TrialOutcome, str | None] | None:
        if (run := check.examples[1]) and run.error:
            return "out_of_memory" if "out of memory" in run.error.lower() else "failed", run.error
        level = check.parity.level_without(self._candidates.allowed)
        cause = next((cause.text for cause in check.parity.causes), None)
        if level == "unknown":
            return "unchecked", "To accept that, give --allow unknown."
        return ("different_work", cause) if level == "different" else None

    def _with_arms(self, arms: Sequence[PlannedArm]) -> Plan:
        return replace(self._plan, arms=arms)


def _outcome(finish: Finish) -> tuple[TrialOutcome, str | None]:
    if finish.run and finish.run.status == "failed":
        if finish.run.cause in ("out_of_memory", "killed"):  # the kernel kills for lack of memory
            return "out_of_memory", None
        return "failed", finish.run.error
    if not finish.ratio:
        return "out_of_time", f"It took {units.count(finish.steps, 'step')}."
    return "faster" if finish.gains else "no_gain", None
