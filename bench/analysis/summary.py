"""Defines the figures that are kept of an analysed run. docs/metrics.md explains each one."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bench.analysis.curves import Curves
from bench.analysis.efficiency import Efficiency
from bench.analysis.notes import Note
from bench.analysis.pace import Pace
from bench.analysis.resources import Resources
from bench.job_keys import Recipe
from bench.parity.evidence import TIMED_STEP
from bench.store.schema import RunRecord
from bench.wire.events import Inherited

_DEFAULTS = Recipe.defaults()
# The keys of `bench show --json`. Their names and their order are public.
SUMMARY_KEYS = """
    id path label stack job synthetic source status error created experiment mode repeat seed
    fingerprint machine workers global_batch micro_batch precision padding steps job_steps
    untimed_steps skipped_steps shortened restarts train_seconds wall_seconds
    projected_train_seconds phase_seconds samples_per_second tokens_per_second padding_share
    data_seconds_per_step communication_seconds_per_step imbalance_seconds_per_step
    reduced_bytes_per_step flops_per_second peak_flops_share final_loss replicas_agree
    peak_gpu_memory_bytes peak_gpu_allocated_bytes peak_host_memory_bytes cpu_cores_used
    nvml_peak_device_memory_bytes nvml_peak_process_memory_bytes nvml_utilisation_percent
    nvml_power_watts nvml_energy_joules nvml_throttled_share nvml_foreign_processes quality warnings
    logged_rate logged_rate_unit log_file log_format given cost projected_cost host_count failure
    conduct checkpoint_seconds lost_seconds resumed_alone evaluations target_metric target_score
    seconds_to_target steps_to_target best_score best_step stopped_by model pretrained
    nvml_power_capped_share gathered_bytes_per_step steps_per_second
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Setup:
    """What was trained, on which machine, and with which settings."""

    stack: str
    job: str
    model: str | None = None
    pretrained: bool | None = None
    seed: int | None = None
    fingerprint: str | None = None
    machine: str | None = None
    host_count: int | None = None
    workers: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    precision: str | None = None
    padding: str | None = None
    conduct: dict[str, str] | None = None


@dataclass(frozen=True)
class Training:
    """How far training got, and how it ended."""

    steps: int | None = None
    job_steps: int | None = None
    untimed_steps: int | None = None
    skipped_steps: int | None = None
    shortened: bool = False
    restarts: int | None = None
    resumed_alone: bool | None = None
    stopped_by: str | None = None
    ended_by_itself: bool = False
    """Whether a script reached its own end before the steps that bench would have let it take."""
    final_loss: float | None = None
    replicas_agree: bool | None = None


@dataclass(frozen=True)
class Timing:
    """The run's speed, its durations, and what they cost."""

    samples_per_second: float | None = None
    steps_per_second: float | None = None
    tokens_per_second: float | None = None
    train_seconds: float | None = None
    wall_seconds: float | None = None
    projected_train_seconds: float | None = None
    phase_seconds: dict[str, float] = field(default_factory=dict)
    checkpoint_seconds: float | None = None
    lost_seconds: float | None = None
    cost: float | None = None
    projected_cost: float | None = None


@dataclass(frozen=True)
class Scores:
    """The final scores, the evaluations during training, and the time to the target."""

    quality: dict[str, float] | None = None
    evaluations: list[dict[str, Any]] | None = None
    target_metric: str | None = None
    target_score: float | None = None
    seconds_to_target: float | None = None
    steps_to_target: int | None = None
    best_score: float | None = None
    best_step: int | None = None


@dataclass(frozen=True)
class Log:
    """Describes the log of a run that is known only from its log."""

    logged_rate: float | None = None
    logged_rate_unit: str | None = None
    log_file: str | None = None
    log_format: str | None = None
    given: dict[str, Any] | None = None


@dataclass(frozen=True)
class Result:
    """An analysed run. It keeps no events, so that a report can hold thousands."""

    record: RunRecord
    path: str
    status: str
    error: str | None
    setup: Setup
    training: Training
    timing: Timing
    resources: Resources
    scores: Scores
    curves: Curves
    damage: list[str]
    cautions: list[Note]
    """These cast doubt on the measurement, so a verdict repeats them."""
    warnings: Sequence[Note] = ()
    failure: str | None = None
    efficiency: Efficiency = field(default_factory=Efficiency)
    log: Log = field(default_factory=Log)
    evidence: NDArray[Any] = field(default_factory=lambda: np.empty(0, TIMED_STEP))
    """The figures of each step that parity compares."""
    initial_weights: frozenset[str] = frozenset()
    """The ranks' digests of their initial weights."""
    inherited: Inherited | None = None
    left_in_eval_at: int | None = None
    pace: Pace | None = None

    def summary(self) -> dict[str, Any]:
        """Flattens the parts into the public keys. A part's value overrides the record's."""
        figures = vars(self.record) | vars(self) | vars(self.setup) | vars(self.training)
        for part in (self.timing, self.efficiency, self.resources, self.scores, self.log):
            figures |= vars(part)
        return {key: figures[key] for key in SUMMARY_KEYS}

    def priced(self, per_hour: float) -> "Result":
        """Adds the costs, given the price of an hour of the whole machine."""
        cost, projected = (
            None if seconds is None else seconds / 3600 * per_hour
            for seconds in (self.timing.wall_seconds, self.timing.projected_train_seconds)
        )
        return replace(self, timing=replace(self.timing, cost=cost, projected_cost=projected))

    @property
    def experiment(self) -> str:
        return self.record.experiment or self.record.id

    @property
    def completed(self) -> bool:
        """Whether it completed undamaged. Damaged events give figures for only part of a run."""
        return self.status == "completed" and not self.damage

    @property
    def has_only_steps(self) -> bool:
        """Whether it was timed, but its samples could not be counted."""
        return bool(self.timing.steps_per_second) and not self.timing.samples_per_second

    def stopped_apart_from(self, other: "Result") -> bool:
        """Whether a target or patience made the two runs end at different steps."""
        early = bool(self.training.stopped_by or other.training.stopped_by)
        return early and self.training.steps != other.training.steps

    def outlasted(self, other: "Result") -> bool:
        """Whether this run went on alone in lockstep after the other had stopped early."""
        stopped = self.record.mode == "lockstep" and other.training.stopped_by is not None
        return stopped and (self.training.steps or 0) > (other.training.steps or 0)

    def kept_step_with(self, other: "Result") -> bool:
        """Whether both took turns throughout, or ran in sequence. Otherwise the machine's changes
        in speed stay in their ratio."""
        resumed_alone = self.training.resumed_alone or other.training.resumed_alone
        return not (resumed_alone or self.outlasted(other) or other.outlasted(self))

    @property
    def peaks_include_startup(self) -> bool:
        """Peak memory includes start-up in the releases that did not store a task's scores."""
        return not self.record.scores

    @property
    def own_scores(self) -> Mapping[str, Literal["higher", "lower"]]:
        """The task's scores, or none for SQuAD, whose scores have fixed titles and thresholds."""
        return {} if self.record.recipe.get("task") == "squad" else self.record.scores


def work(record: RunRecord) -> dict[str, Any]:
    """Gives the recipe with digests in place of names and paths, as comparisons need it."""
    values = (_DEFAULTS if record.recipe else {}) | record.recipe | record.contents
    if values.get("max_steps") is not None:
        values.pop("epochs", None)
    return values


def fingerprint(record: RunRecord) -> str | None:
    """Hashes the recipe. The seed is left out, so that runs over several seeds share a hash. So is
    any key at its default, since the runs of an earlier release may lack it."""
    values = {key: value for key, value in work(record).items() if key != "seed"}
    values = {key: v for key, v in values.items() if key not in _DEFAULTS or v != _DEFAULTS[key]}
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12] if values else None


def machine(record: RunRecord) -> str | None:
    return "; ".join(host.hardware for host in record.hosts) or None


def lacks_nccl(record: RunRecord) -> bool:
    return record.device == "cuda" and record.versions.get("horovod_nccl") == "none"
