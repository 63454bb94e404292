"""The core that all workflows share: create an experiment, probe each arm, and run a repeat."""

import shlex
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.cluster.coordinator import Coordinator
from bench.collect.nvml import Nvml
from bench.collect.progress import Display
from bench.errors import BenchError, ExperimentError
from bench.launch import interrupts
from bench.launch.arm import BASELINE_FOLDER, Plan, PlannedArm
from bench.launch.live_run import LiveRun
from bench.launch.script_arm import UNTIMED_STEPS
from bench.launch.turns import TimedTurns, balanced, drive
from bench.planning import budget, memory
from bench.store import write
from bench.store.read import Unfinished
from bench.store.schema import EXPERIMENT_FILE, TRIALS_FOLDER, ExperimentRecord, Probe
from bench.wire.ledger import ProfilePlan

_GPU_TURN_SECONDS = 2.0
"""This is long enough for the card's clocks to recover from the pause, and for NVML's averages."""
_SEQUENTIAL_TURN_SECONDS = 3.0
"""An interrupt may have to wait this long for the ranks to stand at one step."""
_BRIEF_SECONDS = 3.0
_MOST_WAITING = 0.02
"""Lockstep can hide no more than this share of an arm's time, which is below the 3% threshold."""
_CATCHING_UP = 1.25
"""To get as far as a scored repeat's first arm, an arm may take this many times as long."""


@contextmanager
def interruptible(folder: Path) -> Iterator[None]:
    """Turns Ctrl-C and a scheduler's signals into a KeyboardInterrupt that says how to go on."""
    try:
        with interrupts.handled():
            yield
    except KeyboardInterrupt:
        command = f"bench resume {shlex.quote(str(folder))}"
        hint = f"The experiment was interrupted. To finish it: {command}"
        raise KeyboardInterrupt(hint) from None
    except (OSError, BenchError):
        _require_in_place(folder)
        raise
    _require_in_place(folder)


def _require_in_place(folder: Path) -> None:
    if not any(folder.glob("*.json")):
        raise ExperimentError(
            f"{folder} was moved or deleted during the experiment. If it was moved, run `bench "
            "resume` on its new place."
        ) from None


class Experiment:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        record: ExperimentRecord,
        display: Display,
        hosts: Coordinator,
    ) -> None:
        self.plan, self.folder, self.record = plan, folder, record
        self.display, self.hosts = display, hosts
        self.nvml = Nvml.open() if plan.host.gpus else None
        self.probes: dict[str, list[Probe]] = {}
        self.unfinished: dict[int, Unfinished] = {}

    @classmethod
    def create(
        cls, plan: Plan, results: Path, name: str | None, display: Display, hosts: Coordinator
    ) -> "Experiment":
        arms = [arm.stored(plan) for arm in plan.arms]
        other_hosts = hosts.agree(plan)
        folder = write.new_experiment_folder(results, name or plan.job_name)
        record = ExperimentRecord.with_arms(
            arms,
            id=folder.name,
            created=write.now(),
            job=plan.job_name,
            mode=plan.mode,
            repeats=plan.repeats or 0,
            seeds=list(plan.seeds),
            notes=plan.warnings,
            host=plan.host,
            other_hosts=other_hosts,
            job_file=plan.job_file,
            auto=plan.auto,
            writable=list(map(str, plan.protection.writable)),
        )
        write.write_record(folder / EXPERIMENT_FILE, record)
        return cls(plan, folder, record, display, hosts)

    @property
    def baseline_folder(self) -> Path:
        """Where the first script leaves its weights and rows for the others."""
        return self.folder / "probes" / BASELINE_FOLDER

    def probe(self, labels: Collection[str], keeps_evidence: bool = False) -> None:
        """Each probe is a launch of its own, so that it leaves nothing behind in a timed run."""
        for arm in self.plan.arms_of(1):
            wanted = arm.label in labels and arm.label not in self.probes
            if wanted and (probes := arm.probe(self)) is not None:
                self.probes[arm.label] = probes
        if not (keeps_evidence and self.probes):
            shutil.rmtree(self.baseline_folder, ignore_errors=True)

    def fall_back_if_too_large(self) -> None:
        probes = [probes[-1] for probes in self.probes.values() if probes]
        if self.plan.mode != "lockstep" or len(probes) < 2:
            return
        if lacking := memory.shortfall(probes, self.plan.host, self.plan.hosts):
            self._go_sequential(
                f"{lacking}, so repeats are sequential, not in lockstep. Expect wider intervals, "
                "and add repeats to narrow them."
            )

    def fall_back_if_waiting(
        self, arms: Sequence[PlannedArm], deadline: float | None = None
    ) -> bool:
        """Launches these arms alone to see whether they wait, and returns whether one does."""
        if self.plan.mode != "lockstep" or len(self.probes) < 2:
            return False
        for arm in arms:
            own_deadline = None
            if deadline:  # at least two thirds of the time are left for the repeats
                now = time.monotonic()
                own_deadline = now + (deadline - now) / (3 * len(arms))
            share = arm.waiting_share(self, own_deadline)
            if share is None or share > _MOST_WAITING:
                waits = "may wait" if share is None else f"waits for {share:.0%} of its time"
                self._go_sequential(
                    f"{arm.label} {waits} and has work in the background, which would get ahead "
                    "between turns, so repeats are sequential, not in lockstep."
                )
                return True
        return False

    def arms_with_helpers(self) -> list[PlannedArm]:
        return [
            arm
            for arm in self.plan.arms
            if any(probe.has_helpers for probe in self.probes.get(arm.label, ()))
        ]

    def _go_sequential(self, note: str) -> None:
        self.display.say(note)
        self.plan = replace(self.plan, mode="sequential")
        self.update(mode="sequential", notes=[*self.record.notes, note])

    def run_repeat(self, repeat: int, deadline: float | None = None) -> list[LiveRun]:
        """The first repeat also decides whether the arms can take turns."""
        if repeat > 1 or len(self.unfinished.get(1, self.record.labels)) < len(self.probes):
            return self._run_arms(repeat, deadline)
        helped = self.arms_with_helpers()
        self.fall_back_if_waiting(helped, deadline)
        runs = self._run_arms(repeat, deadline)
        # Some scripts start their helpers only after the steps of a probe.
        later = [arm for arm, run in zip(self._arms_in(1), runs, strict=True) if run.had_helpers]
        if not self.fall_back_if_waiting([arm for arm in later if arm not in helped], deadline):
            return runs
        (self.folder / TRIALS_FOLDER).mkdir(exist_ok=True)
        for folder in {self.folder / run.folder.relative_to(self.folder).parts[0] for run in runs}:
            folder.rename(self.folder / TRIALS_FOLDER / folder.name)
        self.unfinished.pop(1, None)
        return self._run_arms(repeat, deadline)

    def _arms_in(self, repeat: int) -> list[PlannedArm]:
        wanted = self.unfinished.get(repeat, self.record.labels_of(repeat))
        arms = balanced(self.plan.arms_of(repeat), repeat - 1)
        return [arm for arm in arms if arm.label in wanted and arm.label in self.probes]

    def _run_arms(self, repeat: int, deadline: float | None) -> list[LiveRun]:
        arms = self._arms_in(repeat)
        for arm in arms:  # another seed's initial weights must not be made beside living ranks
            arm.job_steps(self.plan)
        if self.plan.mode == "lockstep":
            return self._run_together(arms, repeat, deadline) if arms else []
        return self._run_in_sequence(arms, repeat, deadline)

    def _run_in_sequence(
        self, arms: Sequence[PlannedArm], repeat: int, deadline: float | None
    ) -> list[LiveRun]:
        if not deadline:
            return [run for arm in arms for run in self._run_together([arm], repeat, None)]
        steps = self.record.steps_of(repeat) or self.cost()[1]
        costs = [self._cost_of([arm]).unscored(steps) for arm in arms]
        finished: list[LiveRun] = []
        for number, arm in enumerate(arms):
            now, last_step = time.monotonic(), None
            own_deadline = now + (deadline - now) * costs[number] / sum(costs[number:])
            if finished and repeat in self.record.scored_steps:
                # Scores can be set side by side only if the arms stop at the same step.
                first = finished[0]
                expected = first.seconds * costs[number] / costs[0]
                own_deadline = max(deadline, now + _CATCHING_UP * expected)
                last_step = first.steps_done if first.is_cut_short else None
            finished += self._run_together([arm], repeat, own_deadline, last_step)
        return finished

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        write.write_record(self.folder / EXPERIMENT_FILE, self.record)

    def before_launch(self) -> None:
        interrupts.raise_if_requested()  # a signal may have come as the launch before was ending
        _require_in_place(self.folder)
        self.hosts.require_all()

    def _run_together(
        self,
        arms: Sequence[PlannedArm],
        repeat: int,
        deadline: float | None,
        last_step: int | None = None,
    ) -> list[LiveRun]:
        runs = []
        for arm in arms:
            self.before_launch()
            runs.append(arm.open_run(self, repeat))
        turns = self._turns(arms, min(run.last_step for run in runs), bool(deadline))
        for run in runs:
            run.last_step = min(run.last_step, last_step or run.last_step)
        drive(runs, turns, self.display, deadline)
        for run in runs:
            self.display.say(run.outcome())
        return runs

    def run_profiles(self, arms: Sequence[PlannedArm], plan: ProfilePlan) -> list[LiveRun]:
        """They take turns as the timed launches did, so that they too share the machine's drift."""
        finished: list[LiveRun] = []
        for together in [arms] if self.plan.mode == "lockstep" else [[arm] for arm in arms]:
            self.before_launch()
            runs = [arm.open_profile(self, plan) for arm in together]
            drive(runs, self._turns(together, plan.last_step, has_deadline=False), self.display)
            finished += runs
        return finished

    def _turns(
        self, arms: Sequence[PlannedArm], length: int, has_deadline: bool
    ) -> int | TimedTurns:
        paces = self._step_seconds(arms)
        # A lone script has nobody to take turns with, and each pause would let its helpers gain.
        is_lone_script = len(arms) == 1 and not arms[0].trains_the_job
        if paces and (self.plan.mode == "sequential" or is_lone_script):
            # With a deadline, the run gets ten or more chances to stop.
            most = length // 10 if has_deadline else length
            return TimedTurns(_SEQUENTIAL_TURN_SECONDS, paces[0], most)
        if paces and self.plan.host.gpus:
            return TimedTurns(_GPU_TURN_SECONDS, min(paces), length // 4)
        return 1

    def _step_seconds(self, arms: Sequence[PlannedArm]) -> list[float]:
        return [arm.step_seconds(probe) for arm in arms for probe in self.probes[arm.label][-1:]]

    def keep_launches_brief(self) -> None:
        """Gives scripts a few seconds' worth of steps, for a workflow that needs many launches.

        After the warm-up that is a multiple of twenty, so that whatever a script does every 5, 10
        or 20 steps has its true share of the time.
        """
        pace = max(self._step_seconds(self.plan.arms[:1])[0], 1e-3)
        twenties = min(max(round(_BRIEF_SECONDS / pace / 20), 2), 14)
        self.update(shortened_steps=UNTIMED_STEPS + 20 * twenties)

    def cost(self) -> tuple[budget.Cost, int]:
        """Returns the cost of a repeat by the probes, and the shortest job that an arm has."""
        arms = [arm for arm in self.plan.arms_of(1) if self.probes.get(arm.label)]
        probes = [self.probes[arm.label][-1] for arm in arms]
        lengths = [arm.job_steps(self.plan) for arm in arms]
        lengths += [probe.observed.job_steps or 0 for probe in probes if probe.observed]
        return self._cost_of(arms), min(filter(None, lengths), default=budget.UNKNOWN_STEPS)

    def _cost_of(self, arms: Sequence[PlannedArm]) -> budget.Cost:
        overhead = evaluation = scoring = 0.0
        for arm in arms:
            probe = self.probes[arm.label][-1]
            one_evaluation = arm.evaluation_steps(self.plan) * probe.step_seconds
            overhead += probe.overhead_seconds
            evaluation += arm.evaluations(self.plan) * one_evaluation
            scoring += one_evaluation
        return budget.Cost(overhead, sum(self._step_seconds(arms)), evaluation, scoring)
