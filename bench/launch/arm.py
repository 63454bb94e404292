"""The interface of every kind of arm, and the plan that holds an experiment's arms."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from bench.collect.nvml import Nvml
from bench.collect.progress import Display
from bench.job_keys import Job
from bench.jobs.arms import Arm, redacted
from bench.jobs.assets import Assets
from bench.launch.live_run import LiveRun
from bench.launch.protection import Protection
from bench.launch.rank_group import OtherHosts
from bench.store.profiles import PROFILES_FOLDER
from bench.store.read import Unfinished
from bench.store.schema import (
    AutoRepeat,
    ExperimentRecord,
    Host,
    JobFile,
    Mode,
    Probe,
    StoredArm,
    StoredCommand,
)
from bench.store.write import folder_name
from bench.wire.ledger import ProfilePlan

BASELINE_FOLDER = "baseline"
"""Below `probes`, it holds the first script's weights and outputs until all arms are probed."""


@dataclass(frozen=True)
class Reach:
    """How far each script is followed as it was written, before any is timed."""

    seconds: float = 4.0
    steps: int = 400
    is_alone: bool = False
    """Whether the only script is checked for its own faults, and its evidence is not stored."""


@dataclass(frozen=True)
class Plan:
    arms: Sequence["PlannedArm"]
    job_name: str
    host: Host
    mode: Mode
    repeats: int | None
    """None means that the budget decides."""
    assets: Callable[[Job], Assets]
    """Downloads and prepares a job's model and data, the first time that it is called."""
    seeds: Sequence[int] = ()
    budget_seconds: float | None = None
    hosts: int = 1
    job_file: JobFile | None = None
    notes: list[str] = field(default_factory=list)
    """Everything that is said before the experiment starts."""
    warnings: list[str] = field(default_factory=list)
    """Those of the notes that are stored with every run."""
    auto: AutoRepeat | None = None
    is_trial: bool = False
    """A trial only steers a search. No interval rests on it, so its ranks may be forked."""
    protection: Protection = field(default_factory=Protection)
    reach: Reach = Reach()

    @property
    def device(self) -> str:
        return "cuda" if self.host.gpus else "cpu"

    def stored_env(self, arm: "PlannedArm") -> dict[str, str]:
        return redacted(arm.variables, [each.variables for each in self.arms])

    def arms_of(self, repeat: int) -> Sequence["PlannedArm"]:
        if not self.seeds:
            return self.arms
        return [arm.with_seed(self.seeds[(repeat - 1) % len(self.seeds)]) for arm in self.arms]


class ExperimentState(Protocol):
    """What an arm sees of the experiment that it is part of."""

    plan: Plan
    folder: Path
    record: ExperimentRecord
    display: Display
    nvml: Nvml | None
    probes: dict[str, list[Probe]]
    """The probes of each arm that has passed them, by label."""
    unfinished: dict[int, Unfinished]
    """What `bench resume` has left to do, by repeat."""

    @property
    def hosts(self) -> OtherHosts: ...

    def before_launch(self) -> None:
        """Raises if the user has interrupted the experiment, or a host is lost."""


class PlannedArm(ABC):
    """An arm that is ready to launch. Other code asks what an arm can do, never for its kind."""

    noun: ClassVar[str]
    trains_the_job: ClassVar[bool]
    """Whether it trains bench's job. Otherwise it brings its own job and its own launcher."""
    is_paced: ClassVar[bool]
    """Whether bench grants it steps, which lockstep and budgets need."""
    shared_keys: ClassVar[Sequence[str]] = ()
    """The job keys that --set passes on to an arm that brings its own job."""
    description: ClassVar[str] = ""
    keys: ClassVar[Sequence[str]] = ()

    label: str

    @classmethod
    def from_typed(cls, arm: Arm) -> Self:
        """Plans an arm that brings its own job. The others are planned together, with the job."""
        raise NotImplementedError

    @classmethod
    def as_typed(cls, stored: Any, env: Mapping[str, str], keep_seed: bool) -> Arm:
        """Turns what `stored` returned back into an arm, for `bench resume`."""
        return Arm(stored.label, stored.stack, None, env, stored.settings)

    @property
    @abstractmethod
    def variables(self) -> Mapping[str, str]: ...

    @abstractmethod
    def stored(self, plan: Plan) -> StoredArm | StoredCommand: ...

    @abstractmethod
    def describe(self, plan: Plan) -> dict[str, Any] | str:
        """Returns what --dry-run shows: a column of settings, or a line of text."""

    @abstractmethod
    def open_run(self, experiment: ExperimentState, repeat: int) -> LiveRun:
        """Creates or reopens the run's folder. No process starts yet."""

    @property
    def protected_folder(self) -> Path | None:
        """Where the arm starts, if the user's files have to be protected from its launches."""
        return None

    @property
    def is_open_ended(self) -> bool:
        """Whether nothing but its own end, perhaps hours away, limits a launch."""
        return False

    def with_seed(self, seed: int) -> Self:
        return self

    def job_steps(self, plan: Plan) -> int:
        """Prepares what the arm needs, and returns the length of its job, or 0 if not known."""
        return 0

    def step_seconds(self, probe: Probe) -> float:
        """Estimates the time of a timed step."""
        return probe.step_seconds

    def evaluations(self, plan: Plan) -> int:
        """Counts the evaluations in a run of the whole job."""
        return 0

    def evaluation_steps(self, plan: Plan) -> float:
        """Estimates the time of one evaluation, as a number of the probe's steps."""
        return 0

    def probe(self, experiment: ExperimentState) -> list[Probe] | None:
        """Runs the arm's parity probes, if it has any. Returns None if the arm fails in them."""
        return []

    def fail_in_probe(self, experiment: ExperimentState, probe: LiveRun) -> None:
        """An arm that ends in its probe still gets a run, so that no report can overlook it."""
        failed = self.open_run(experiment, repeat=1)
        error = probe.error and f"in the parity probe, {probe.error}"
        failed.end(probe.status, error, probe.cause)
        experiment.display.say(failed.outcome())

    def waiting_share(self, experiment: ExperimentState, deadline: float | None) -> float | None:
        """Returns the share of its time for which it waits for its own background work, or None if
        the deadline came too soon to tell."""
        return 0.0

    def open_profile(self, experiment: ExperimentState, plan: ProfilePlan) -> LiveRun:
        """Prepares a launch under the profiler. Only an arm that is paced can have one."""
        raise NotImplementedError

    def new_profile_folder(self, experiment: ExperimentState) -> Path:
        folder = experiment.folder / PROFILES_FOLDER / folder_name(experiment.record, self.label)
        shutil.rmtree(folder, ignore_errors=True)
        return folder
