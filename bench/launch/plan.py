"""What the user asked for, and the plan that it resolves to."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.job_keys import Job
from bench.jobs.arms import Arm, redacted
from bench.jobs.load import JobDraft
from bench.launch import command_arm
from bench.launch.command_arm import CommandArm
from bench.launch.environment import Environment
from bench.planning import auto
from bench.store.schema import Host, JobFile, Mode

NO_LOCKSTEP = "Lockstep cannot span hosts, so the repeats are sequential, in balanced order."


@dataclass(frozen=True)
class Request:
    arms: Sequence[Arm]
    job: JobDraft | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    workers: int | None = None
    repeats: int | None = None
    mode: Mode | None = None
    seeds: Sequence[int] = ()
    budget_seconds: float | None = None
    offline: bool = False
    hosts: int = 1


@dataclass(frozen=True)
class ArmPlan:
    label: str
    stack: str
    runner: str
    environment: Environment
    workers: int
    options: dict[str, Any]
    job: Job
    versions: dict[str, str]
    packages: dict[str, str]
    default_options: dict[str, Any]

    def with_seed(self, seed: int) -> "ArmPlan":
        recipe = self.job.recipe.model_copy(update={"seed": seed})
        return dataclasses.replace(self, job=dataclasses.replace(self.job, recipe=recipe))


@dataclass(frozen=True)
class Plan:
    arms: list[ArmPlan]
    host: Host
    mode: Mode
    repeats: int | None
    """None when the budget decides."""
    seeds: Sequence[int]
    budget_seconds: float | None
    notes: list[str]
    """Everything that is said before the experiment starts."""
    commands: Mapping[int, CommandArm] = field(default_factory=dict)
    """By their position among all arms."""
    hosts: int = 1
    job_file: JobFile | None = None
    warnings: list[str] = field(default_factory=list)
    """Those of the notes that are stored with every run."""

    @property
    def job_name(self) -> str:
        return self.arms[0].job.name if self.arms else command_arm.STACK

    @property
    def device(self) -> str:
        return "cuda" if self.host.gpus else "cpu"

    def hosts_of(self, arm: ArmPlan) -> int:
        return arm.workers // auto.per_host(arm.workers, self.hosts)

    def stored_env(self, arm: ArmPlan) -> dict[str, str]:
        everyone = [dict(each.environment.variables) for each in self.arms]
        return redacted(dict(arm.environment.variables), everyone)

    def arms_of(self, repeat: int) -> list[ArmPlan]:
        if not self.seeds:
            return self.arms
        return [arm.with_seed(self.seeds[(repeat - 1) % len(self.seeds)]) for arm in self.arms]
