"""The story of an experiment: prepare, probe each arm, then run the repeats."""

import dataclasses
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bench import units
from bench.collect.nvml import Nvml
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.launch import assets, budget, launches, memory
from bench.launch.command import run_command
from bench.launch.live import LiveRun
from bench.launch.plan import ArmPlan, Plan
from bench.launch.turns import balanced, drive
from bench.store import write
from bench.store.replay import read_events
from bench.store.schema import EXPERIMENT_FILE, ExperimentRecord, Probe

_GPU_TURN_SECONDS = 2.0
"""Long enough for the card's clocks to recover from the pause, and for NVML's averages."""


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Only one process adds runs to an experiment."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise BenchError(f"{folder} is still running. Wait for it, or interrupt it.") from None
    except OSError as error:
        raise BenchError(f"Cannot lock {folder}: {error.strerror}. Use a writable one.") from None
    try:
        yield
    finally:
        lock.release()


class Experiment:
    def __init__(
        self, plan: Plan, folder: Path, record: ExperimentRecord, display: Display
    ) -> None:
        self.plan, self.folder, self.record = plan, folder, record
        self._display = display
        self._nvml = Nvml.open() if plan.host.gpus else None
        self._probes: dict[str, list[Probe]] = {}
        """Of the arms that have passed theirs."""
        self._assets: dict[tuple[str, int], assets.Assets] = {}

    @classmethod
    def create(cls, plan: Plan, results: Path, name: str | None, display: Display) -> "Experiment":
        job = plan.job_name
        arms = [launches.stored_arm(arm, plan, assets.prepare(arm.job)) for arm in plan.arms]
        folder = write.new_experiment_folder(results, name or job)
        record = ExperimentRecord(
            id=folder.name,
            created=write.now(),
            job=job,
            mode=plan.mode,
            repeats=plan.repeats or 0,
            seeds=list(plan.seeds),
            host=plan.host,
            arms=arms,
            commands=launches.stored_commands(plan),
        )
        write.write_record(folder / EXPERIMENT_FILE, record)
        return cls(plan, folder, record, display)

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

    def probe(self) -> None:
        """Each probe is a launch of its own, so that it leaves nothing behind in a timed run."""
        for arm in (arm for arm in self.plan.arms_of(1) if arm.label not in self._probes):
            precisions = launches.probe_precisions(arm) if self._assets_of(arm).train else []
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
                launch = launches.trace_launch(arm, self.plan, self._assets_of(arm), folder)
                run = LiveRun(launch, folder, self._nvml, lockstep=False)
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

    def run_repeat(
        self, repeat: int, only: Collection[str] | None = None, deadline: float | None = None
    ) -> list[LiveRun]:
        order = [
            label
            for label in balanced(self.record.labels, repeat - 1)
            if only is None or label in only
        ]
        probed = {arm.label: arm for arm in self.plan.arms_of(repeat) if arm.label in self._probes}
        arms = [probed[label] for label in order if label in probed]
        for arm in arms:  # another seed's initial state must not be made beside living ranks
            self._assets_of(arm)
        if self.plan.mode == "lockstep":
            runs = [self._new_run(arm, repeat) for arm in arms]
            return self._drive(runs, self._turn_steps(runs), deadline) if runs else []
        finished: list[LiveRun] = []
        commands = {arm.label: arm for arm in self.plan.commands.values()}
        for label in order:
            if label in commands:
                run_command(
                    commands[label], self.record, self.folder, repeat, self._nvml, self._display
                )
            if label not in probed:
                continue
            number, run = len(finished), self._new_run(probed[label], repeat)
            steps, own_deadline = run.launch.steps, None
            if deadline:
                # The arm gets its share of the time, and is asked ten times whether to stop.
                costs = [self._probes[each.label][-1].step_seconds for each in arms[number:]]
                now = time.monotonic()
                own_deadline = now + (deadline - now) * costs[0] / sum(costs)
                steps = max(1, steps // 10)
            finished += self._drive([run], steps, own_deadline)
        return finished

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        write.write_record(self.folder / EXPERIMENT_FILE, self.record)

    def _drive(self, runs: list[LiveRun], turn_steps: int, deadline: float | None) -> list[LiveRun]:
        drive(runs, turn_steps, self._display, deadline)
        for run in runs:
            self._announce(run)
        return runs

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
        return split.samples / arm.job.recipe.global_batch / 3 if split else 0

    def _folder_name(self, arm: ArmPlan) -> str:
        return f"{self.record.labels.index(arm.label) + 1}-{write.slug(arm.label)}"

    def _probe(self, arm: ArmPlan, precision: str) -> Probe | None:
        folder = self.folder / "probes" / f"{self._folder_name(arm)}-{precision}"
        end = read_events(folder, 0).end
        if not end or end.status != "completed":
            shutil.rmtree(folder, ignore_errors=True)
            launch = launches.probe_launch(arm, self.plan, self._assets_of(arm), precision)
            run = LiveRun(launch, folder, self._nvml, lockstep=False)
            try:
                drive([run], launch.steps, self._display)
            finally:
                if run.status != "completed":
                    # An arm that ends here still gets a run, so that no report can overlook it.
                    stand_in = self._new_run(arm, repeat=1)
                    stand_in.end(run.status, run.error and f"in the parity probe, {run.error}")
                    self._announce(stand_in)
            if run.status != "completed":
                return None
        return launches.read_probe(folder, arm, precision)

    def _new_run(self, arm: ArmPlan, repeat: int) -> LiveRun:
        prepared = self._assets_of(arm)
        title = f"{arm.label} (repeat {repeat})"
        launch = launches.timed_launch(title, arm, self.plan, prepared, self.record.shortened_steps)
        probes, attempt = self._probes.get(arm.label, []), 0
        while True:
            attempt += 1
            record = launches.run_record(
                self.record, self.plan, arm, prepared, launch, probes, repeat, attempt
            )
            folder = self.folder / Path(record.id).name
            if not folder.exists():
                write.new_run_folder(folder, record)
                return LiveRun(launch, folder, self._nvml, self.plan.mode == "lockstep")

    def _assets_of(self, arm: ArmPlan) -> assets.Assets:
        key = (arm.label, arm.job.recipe.seed)
        if key not in self._assets:
            self._assets[key] = assets.prepare(arm.job)
        return self._assets[key]

    def _turn_steps(self, runs: Sequence[LiveRun]) -> int:
        probes = [probes[-1] for probes in self._probes.values() if probes]
        if not self.plan.host.gpus or not probes:
            return 1
        steps = round(_GPU_TURN_SECONDS / min(probe.step_seconds for probe in probes))
        return max(1, min(steps, min(run.launch.steps for run in runs) // 4))

    def _announce(self, run: LiveRun) -> None:
        rate = run.progress().samples_per_second
        detail = f": {run.error}" if run.error else f" after {units.duration(run.seconds)}"
        if rate and not run.error:
            detail += f", {units.number(rate)} samples/s"
        self._display.say(f"{run.launch.title} {run.status}{detail}")
