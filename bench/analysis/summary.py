"""What is kept of a run once it is read. docs/metrics.md defines each figure."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.analysis.curves import Curves
from bench.analysis.notes import Note
from bench.job_keys import Recipe
from bench.store.schema import RunRecord

_DEFAULTS = Recipe.defaults()
EVIDENCE = np.dtype(
    [
        ("digest", "i8"),
        ("samples", "i4"),
        ("tokens", "i4"),
        ("learning_rate", "f8"),
        ("loss", "f8"),
        ("gradient_norm", "f4"),
    ]
)


@dataclass(frozen=True)
class Summary:
    """One element of `bench show --json`. The field names are public."""

    id: str
    path: str
    label: str
    stack: str
    job: str
    synthetic: bool
    source: str
    status: str
    error: str | None
    created: str
    experiment: str | None
    mode: str | None
    repeat: int
    seed: int | None
    fingerprint: str | None
    machine: str | None
    workers: int | None
    global_batch: int | None
    micro_batch: int | None
    precision: str | None
    padding: str | None
    steps: int | None
    job_steps: int | None
    untimed_steps: int | None
    skipped_steps: int | None
    shortened: bool
    restarts: int | None
    train_seconds: float | None
    wall_seconds: float | None
    projected_train_seconds: float | None
    phase_seconds: dict[str, float]
    samples_per_second: float | None
    tokens_per_second: float | None
    padding_share: float | None
    data_seconds_per_step: float | None
    communication_seconds_per_step: float | None
    imbalance_seconds_per_step: float | None
    reduced_bytes_per_step: float | None
    flops_per_second: float | None
    peak_flops_share: float | None
    final_loss: float | None
    replicas_agree: bool | None
    peak_gpu_memory_bytes: int | None
    peak_gpu_allocated_bytes: int | None
    peak_host_memory_bytes: int | None
    cpu_cores_used: float | None
    nvml_peak_device_memory_bytes: int | None
    nvml_peak_process_memory_bytes: int | None
    nvml_utilisation_percent: float | None
    nvml_power_watts: float | None
    nvml_energy_joules: float | None
    nvml_throttled_share: float | None
    nvml_foreign_processes: int | None
    quality: dict[str, float] | None
    warnings: list[Note]
    logged_rate: float | None = None
    logged_rate_unit: str | None = None
    log_file: str | None = None
    log_format: str | None = None
    given: dict[str, Any] | None = None
    cost: float | None = None
    projected_cost: float | None = None
    host_count: int | None = None
    failure: str | None = None
    conduct: dict[str, str] | None = None
    checkpoint_seconds: float | None = None
    lost_seconds: float | None = None
    resumed_alone: bool | None = None
    evaluations: list[dict[str, Any]] | None = None
    target_metric: str | None = None
    target_score: float | None = None
    seconds_to_target: float | None = None
    steps_to_target: int | None = None
    best_score: float | None = None
    best_step: int | None = None
    stopped_by: str | None = None
    model: str | None = None
    pretrained: bool | None = None
    nvml_power_capped_share: float | None = None

    def priced(self, per_hour: float) -> "Summary":
        """At the price of an hour of the whole machine."""
        cost, projected = (
            None if seconds is None else seconds / 3600 * per_hour
            for seconds in (self.wall_seconds, self.projected_train_seconds)
        )
        return replace(self, cost=cost, projected_cost=projected)


@dataclass(frozen=True)
class Result:
    """Small enough that a report can hold thousands."""

    record: RunRecord
    summary: Summary
    curves: Curves
    evidence: NDArray[Any]
    """What parity compares of each step."""
    initial_weights: frozenset[str]
    """The ranks' digests of them."""
    damage: list[str]
    cautions: list[Note]
    """What casts doubt on the measurement. A verdict repeats these, but not the other warnings."""

    @property
    def completed(self) -> bool:
        """And whole: damaged events would give figures for only a part of the run."""
        return self.summary.status == "completed" and not self.damage

    def stopped_apart_from(self, other: "Result") -> bool:
        """They ended at different steps, by a target or by patience."""
        early = bool(self.summary.stopped_by or other.summary.stopped_by)
        return early and self.summary.steps != other.summary.steps

    def outlasted(self, other: "Result") -> bool:
        """It went on alone in lockstep, after the other had met its target or lost patience."""
        stopped = self.record.mode == "lockstep" and other.summary.stopped_by is not None
        return stopped and (self.summary.steps or 0) > (other.summary.steps or 0)

    def kept_step_with(self, other: "Result") -> bool:
        """Or both ran in sequence. If not, the machine's drift stays in their speed ratio."""
        resumed_alone = self.summary.resumed_alone or other.summary.resumed_alone
        return not (resumed_alone or self.outlasted(other) or other.outlasted(self))

    @property
    def peaks_include_startup(self) -> bool:
        """As they do in the releases that did not yet store a task's scores."""
        return not self.record.scores

    @property
    def own_scores(self) -> Mapping[str, str]:
        """Of another task than SQuAD, whose scores have fixed titles and thresholds."""
        return {} if self.record.recipe.get("task") == "squad" else self.record.scores


def work(record: RunRecord) -> dict[str, Any]:
    """The recipe as it decides what can be compared: by content, not by name or path."""
    values = (_DEFAULTS if record.recipe else {}) | record.recipe | record.contents
    if values.get("max_steps") is not None:
        values.pop("epochs", None)
    return values


def fingerprint(record: RunRecord) -> str | None:
    """The seed is left out: runs over several seeds are runs of one recipe.

    So is a key at its default, which the runs of an earlier release do not have.
    """
    values = {key: value for key, value in work(record).items() if key != "seed"}
    values = {key: v for key, v in values.items() if key not in _DEFAULTS or v != _DEFAULTS[key]}
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12] if values else None


def lacks_nccl(record: RunRecord) -> bool:
    return record.device == "cuda" and record.versions.get("horovod_nccl") == "none"
