"""The story of an experiment: prepare, probe each arm, then run the repeats."""

import dataclasses
import shutil
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from bench import units
from bench.cluster.coordinator import Coordinator
from bench.collect.nvml import Nvml
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.locking import exclusive
from bench.experiment.unfinished import Restart, Work
from bench.launch import interrupts, opening, runner_arm
from bench.launch.command_run import run_command
from bench.launch.live_run import LiveRun
from bench.launch.plan import ArmPlan, Plan
from bench.launch.spec import LaunchSpec
from bench.launch.timed_run import TimedRun
from bench.launch.turns import balanced, drive
from bench.planning import assets, budget, memory
from bench.store import checkpoints, owner, write
from bench.store.replay import read_events
from bench.store.schema import EXPERIMENT_FILE, ExperimentRecord, Probe

_GPU_TURN_SECONDS = 2.0
"""Long enough for the card's clocks to recover from the pause, and for NVML's averages."""
_SEQUENTIAL_TURN_SECONDS = 3.0
"""How long an interrupt may have to wait for the ranks to stand at one step."""


class Experiment:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        record: ExperimentRecord,
        display: Display,
        team: Coordinator,
    ) -> None:
        self.plan, self.folder, self.record = plan, folder, record
        self._display, self._team = display, team
        self.restarts: dict[int, Work] = {}
        """By repeat: the unfinished runs that are to go on in their own folders."""
        self._nvml = Nvml.open() if plan.host.gpus else None
        self._probes: dict[str, list[Probe]] = {}
        """Of the arms that have passed theirs."""
        self._assets: dict[tuple[str, int], assets.Assets] = {}

    @classmethod
    def create(
        cls,
        plan: Plan,
        results: Path,
        name: str | None,
        display: Display,
        team: Coordinator | None = None,
    ) -> "Experiment":
        job, team = plan.job_name, team or Coordinator()
        arms = [runner_arm.stored_arm(arm, plan, assets.prepare(arm.job)) for arm in plan.arms]
        team.agree(plan)
        folder = write.new_experiment_folder(results, name or job)
        record = ExperimentRecord(
            id=folder.name,
            created=write.now(),
            job=job,
            mode=plan.mode,
            repeats=plan.repeats or 0,
            seeds=list(plan.seeds),
            notes=plan.warnings,
            host=plan.host,
            other_hosts=team.others,
            job_file=plan.job_file,
            arms=arms,
            commands=runner_arm.stored_commands(plan),
        )
        write.write_record(folder / EXPERIMENT_FILE, record)
        return cls(plan, folder, record, display, team)

    def run(self) -> None:
        began = time.monotonic()
        with exclusive(self.folder):
            self.probe()
            if not self._probes and not self.plan.commands:
                return
            self.fall_back_if_too_large()
            if self.plan.budget_seconds:
                self._run_within(began + self.plan.budget_seconds)
            else:
                for repeat in range(1, self.record.repeats + 1):
                    self.run_repeat(repeat)

    def probe(self, only: Collection[str] | None = None) -> None:
        """Each probe is a launch of its own, so that it leaves nothing behind in a timed run."""
        for arm in self.plan.arms_of(1):
            if arm.label in self._probes or (only is not None and arm.label not in only):
                continue
            precisions = runner_arm.probe_precisions(arm) if self._assets_of(arm).train else []
            probes = []
            for precision in precisions:
                if not (probe := self._probe(arm, precision)):
                    break
                probes.append(probe)
            else:
                self._probes[arm.label] = probes

    def adopt_probes(self, earlier: "Experiment") -> None:
        """Spare the probes of arms that an experiment has just run with the very same settings."""
        same = {arm.label for arm in self.plan.arms if arm in earlier.plan.arms}
        self._probes |= {label: p for label, p in earlier._probes.items() if label in same}

    def profile(self) -> None:
        """A launch of its own for each arm, after the timed ones: tracing slows a step down."""
        for arm in self.plan.arms_of(1):
            if self._probes.get(arm.label):
                folder = self.folder / "profiles" / self._folder_name(arm)
                launch = runner_arm.trace_launch(arm, self.plan, self._assets_of(arm), folder)
                run = self._untimed(launch, folder)
                drive([run], launch.steps, self._display)
                self._display.say(f"{launch.title} {run.status}: {run.error or folder}")

    def fall_back_if_too_large(self) -> None:
        probes = [probes[-1] for probes in self._probes.values() if probes]
        if self.plan.mode != "lockstep" or len(probes) < 2:
            return
        if lacking := memory.shortfall(probes, self.plan.host):
            note = (
                f"{lacking}, so repeats are sequential, not in lockstep. Expect wider intervals, "
                "and add repeats to narrow them."
            )
            self._display.say(note)
            self.plan = dataclasses.replace(self.plan, mode="sequential")
            self.update(mode="sequential", notes=[*self.record.notes, note])

    def run_repeat(self, repeat: int, deadline: float | None = None) -> list[LiveRun]:
        wanted = self.restarts.get(repeat, self.record.labels)
        order = [label for label in balanced(self.record.labels, repeat - 1) if label in wanted]
        probed = {arm.label: arm for arm in self.plan.arms_of(repeat) if arm.label in self._probes}
        arms = [probed[label] for label in order if label in probed]
        for arm in arms:  # another seed's initial state must not be made beside living ranks
            self._assets_of(arm)
        if self.plan.mode == "lockstep":
            runs = [self._open(arm, repeat) for arm in arms]
            return self._drive(runs, self._turn_steps(runs), deadline) if runs else []
        finished: list[LiveRun] = []
        commands = {arm.label: arm for arm in self.plan.commands.values()}
        for label in order:
            if label in commands:
                interrupts.raise_if_requested()
                run_command(
                    commands[label], self.record, self.folder, repeat, self._nvml, self._display
                )
            if label not in probed:
                continue
            number, timed = len(finished), self._open(probed[label], repeat)
            steps, own_deadline = self._turn_steps([timed]), None
            if deadline:
                # The arm gets its share of the time, and ten or more chances to stop.
                costs = [self._probes[each.label][-1].step_seconds for each in arms[number:]]
                now = time.monotonic()
                own_deadline = now + (deadline - now) * costs[0] / sum(costs)
                steps = max(1, min(steps, timed.run.launch.steps // 10))
            finished += self._drive([timed], steps, own_deadline)
        return finished

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        write.write_record(self.folder / EXPERIMENT_FILE, self.record)

    def _drive(
        self, timed: list[TimedRun], turn_steps: int, deadline: float | None
    ) -> list[LiveRun]:
        runs = [each.run for each in timed]
        drive(runs, turn_steps, self._display, timed, deadline)
        for run in runs:
            self._announce(run)
        return runs

    def _untimed(self, launch: LaunchSpec, folder: Path) -> LiveRun:
        interrupts.raise_if_requested()
        self._team.require_all()
        return LiveRun(launch, folder, self._nvml, False, self._team)

    def _run_within(self, deadline: float) -> None:
        arms = [arm for arm in self.plan.arms_of(1) if arm.label in self._probes]
        job_steps = min(self._assets_of(arm).job_steps for arm in arms)
        probes = [self._probes[arm.label][-1] for arm in arms]
        cost = budget.Cost(
            sum(probe.overhead_seconds for probe in probes),
            sum(probe.step_seconds for probe in probes),
            sum(
                self._evaluation_steps(a) * p.step_seconds
                for a, p in zip(arms, probes, strict=True)
            ),
        )
        seconds = deadline - time.monotonic()
        repeats, steps = budget.first_fit(seconds, cost, job_steps, self.plan.repeats)
        length = f"about {steps:,} of the job's {job_steps:,} steps" if steps else "the whole job"
        self._display.say(f"The budget buys {units.count(repeats, 'repeat')} of {length}.")
        for repeat in range(1, repeats + 1):
            self.update(repeats=repeat, shortened_steps=steps)
            runs = self.run_repeat(repeat, deadline=deadline if steps else None)
            # Probes are a rough guide, and machines drift: each repeat sizes the next.
            cost, seconds = budget.measured_cost(runs) or cost, deadline - time.monotonic()
            if steps:
                steps = budget.next_steps(seconds, cost, job_steps, repeats - repeat)
                if not steps:
                    return
            elif cost.whole(job_steps) > seconds:
                return

    def _evaluation_steps(self, arm: ArmPlan) -> float:
        """A forward pass is about a third of a step."""
        split = self._assets_of(arm).eval
        if not split:
            return 0
        prepared = self._assets_of(arm)
        launch = runner_arm.timed_launch("", arm, self.plan, prepared, None)
        count = runner_arm.duties(arm, prepared, launch).calendar.evaluations(prepared.job_steps)
        return count * split.samples / arm.job.recipe.global_batch / 3

    def _folder_name(self, arm: ArmPlan) -> str:
        return f"{self.record.labels.index(arm.label) + 1}-{write.slug(arm.label)}"

    def _probe(self, arm: ArmPlan, precision: str) -> Probe | None:
        folder = self.folder / "probes" / f"{self._folder_name(arm)}-{precision}"
        end = read_events(folder, 0).end
        if not end or end.status != "completed":
            shutil.rmtree(folder, ignore_errors=True)
            launch = runner_arm.probe_launch(arm, self.plan, self._assets_of(arm), precision)
            run = self._untimed(launch, folder)
            try:
                # One step a turn: otherwise the other ranks would begin a step, and time it,
                # while rank 0 is still copying the weights after the step before.
                drive([run], 1, self._display)
            finally:
                if run.status != "completed":
                    # An arm that ends here still gets a run, so that no report can overlook it.
                    stand_in = self._opened(arm, repeat=1).run
                    error = run.error and f"in the parity probe, {run.error}"
                    stand_in.end(run.status, error, run.cause)
                    self._announce(stand_in)
            if run.cause == "task":
                raise BenchError(run.error)
            if run.status != "completed":
                return None
        return runner_arm.read_probe(folder, arm, precision)

    def _open(self, arm: ArmPlan, repeat: int) -> TimedRun:
        interrupts.raise_if_requested()  # during the last moments of the launch before
        self._team.require_all()
        return self._opened(arm, repeat)

    def _opened(self, arm: ArmPlan, repeat: int) -> TimedRun:
        prepared, cap = self._assets_of(arm), self.record.shortened_steps
        restart: Restart | None = self.restarts.get(repeat, {}).get(arm.label)
        if restart and restart.step:
            cap = restart.run.record.planned_steps
        launch = runner_arm.timed_launch(
            f"{arm.label} (repeat {repeat})", arm, self.plan, prepared, cap
        )
        probes = self._probes.get(arm.label, [])
        record_of = partial(
            runner_arm.run_record, self.record, self.plan, arm, prepared, launch, probes, repeat
        )
        if restart:
            home, launch = restart.run.path, opening.from_checkpoint(launch, restart)
            folder, record = opening.reopened(restart, record_of(1))
        else:
            folder, record = opening.new_run(self.folder, record_of)
            home = folder
        lock = owner.hold(home)
        run = LiveRun(launch, folder, self._nvml, self.plan.mode == "lockstep", self._team)
        run.held.enter_context(lock)
        earlier = []
        if restart:
            run.events.write("resumed", step=restart.step, alone=restart.alone)
            for text in restart.passed_over:
                self._display.say(f"{launch.title}: {text}")
                run.events.write("note", text=text)
            earlier = [each for each in restart.run.events.evaluations if each.step <= restart.step]
        duties, job = runner_arm.duties(arm, prepared, launch), checkpoints.job_digest(record)
        return TimedRun(run, duties, home, job, self._display.say, earlier)

    def _assets_of(self, arm: ArmPlan) -> assets.Assets:
        key = (arm.label, arm.job.recipe.seed)
        if key not in self._assets:
            self._assets[key] = assets.prepare(arm.job)
        return self._assets[key]

    def _turn_steps(self, timed: Sequence[TimedRun]) -> int:
        launched = [each.run.launch for each in timed]
        paces = [p.step_seconds for each in launched for p in self._probes[each.label][-1:]]
        if self.plan.mode == "sequential" and paces:
            return max(1, round(_SEQUENTIAL_TURN_SECONDS / paces[0]))
        if not self.plan.host.gpus or not paces:
            return 1
        steps = round(_GPU_TURN_SECONDS / min(paces))
        return max(1, min(steps, min(each.steps for each in launched) // 4))

    def _announce(self, run: LiveRun) -> None:
        rate = run.progress().samples_per_second
        detail = f": {run.error}" if run.error else f" after {units.duration(run.seconds)}"
        if rate and not run.error:
            detail += f", {units.number(rate)} samples/s"
        self._display.say(f"{run.launch.title} {run.status}{detail}")
