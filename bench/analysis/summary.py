"""A run's figures, derived from its events. docs/metrics.md defines each one."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from bench import units
from bench.analysis.steps import PARTS, Steps, join_ranks, replicas_agree
from bench.store.events import Events, GpuSample
from bench.store.read import Run
from bench.store.schema import RunRecord

_FEW_TIMED_STEPS = 10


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
    steps: int
    job_steps: int | None
    untimed_steps: int
    skipped_steps: int
    shortened: bool
    restarts: int
    train_seconds: float | None
    wall_seconds: float | None
    projected_train_seconds: float | None
    phase_seconds: dict[str, float]
    samples_per_second: float | None
    tokens_per_second: float | None
    padding_share: float | None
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
    warnings: list[str]


@dataclass(frozen=True)
class Result:
    """A run with its joined steps and its summary."""

    record: RunRecord
    events: Events
    steps: Steps
    summary: Summary

    @property
    def completed(self) -> bool:
        """And whole: damaged events would give figures for only a part of the run."""
        return self.summary.status == "completed" and not self.events.damage


def analyse(run: Run) -> Result:
    steps = join_ranks(run.events.ranks, run.record.untimed_steps)
    return Result(run.record, run.events, steps, _summarise(run, steps))


def work(record: RunRecord) -> dict[str, Any]:
    """The recipe as it decides what can be compared: by content, not by name or path."""
    values = record.recipe | record.contents
    if values.get("max_steps") is not None:
        values.pop("epochs", None)
    return values


def fingerprint(record: RunRecord) -> str | None:
    """The seed is left out: runs over several seeds are runs of one recipe."""
    values = {key: value for key, value in work(record).items() if key != "seed"}
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12] if values else None


def lacks_nccl(record: RunRecord) -> bool:
    return record.device == "cuda" and record.versions.get("horovod_nccl") == "none"


def _summarise(run: Run, steps: Steps) -> Summary:
    record, events, table = run.record, run.events, steps.table
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    sampled_memory = [size for sample in events.samples for size in sample.rank_memory_bytes]
    gpus = [gpu for sample in events.samples for gpu in sample.gpus]
    busy = [gpu for sample in events.samples if sample.phase == "training" for gpu in sample.gpus]
    shortened = (record.planned_steps or 0) < (record.job_steps or 0)
    whole = not events.damage
    projection = None
    if shortened and whole and steps.mean_seconds and record.job_steps:
        warmup = float(steps.seconds[: steps.untimed].sum())
        projection = warmup + steps.mean_seconds * (record.job_steps - steps.untimed)
    final_loss = float(table["loss"][-1]) if len(steps) else math.nan
    return Summary(
        id=record.id,
        path=str(run.path),
        label=record.label,
        stack=record.stack,
        job=record.job,
        synthetic=record.synthetic,
        source=record.source,
        status=run.status,
        error=events.end.error if events.end else None,
        created=record.created,
        experiment=record.experiment,
        mode=record.mode,
        repeat=record.repeat,
        seed=record.recipe.get("seed"),
        fingerprint=fingerprint(record),
        machine="; ".join(host.hardware for host in record.hosts) or None,
        workers=record.workers,
        global_batch=record.recipe.get("global_batch"),
        micro_batch=record.execution.get("micro_batch"),
        precision=record.execution.get("precision"),
        padding=record.execution.get("padding"),
        steps=len(steps),
        job_steps=record.job_steps,
        untimed_steps=min(record.untimed_steps, len(steps)),
        skipped_steps=int(table["skipped"].sum()),
        shortened=shortened,
        restarts=record.attempt - 1,
        train_seconds=float(steps.seconds.sum()) if len(steps) and whole else None,
        wall_seconds=events.end.t if events.end and events.phases else None,
        projected_train_seconds=projection,
        phase_seconds=_phase_seconds(events, steps) if whole else {},
        samples_per_second=steps.rate("samples"),
        tokens_per_second=steps.rate("tokens"),
        padding_share=(
            float(1 - table["tokens"].sum() / table["padded_tokens"].sum()) if len(steps) else None
        ),
        final_loss=final_loss if math.isfinite(final_loss) else None,
        replicas_agree=replicas_agree(events.ranks),
        peak_gpu_memory_bytes=_largest(
            [peak.gpu_reserved_bytes for peak in peaks] + list(table["gpu_reserved_bytes"])
        ),
        peak_gpu_allocated_bytes=_largest(peak.gpu_allocated_bytes for peak in peaks),
        peak_host_memory_bytes=_largest([peak.host_bytes for peak in peaks] + sampled_memory),
        cpu_cores_used=_cores_used(events),
        nvml_peak_device_memory_bytes=_largest(gpu.device_memory_bytes for gpu in gpus),
        nvml_peak_process_memory_bytes=_largest(gpu.process_memory_bytes for gpu in gpus),
        nvml_utilisation_percent=_mean(gpu.utilisation_percent for gpu in busy),
        nvml_power_watts=_mean(gpu.power_watts for gpu in busy),
        nvml_energy_joules=_energy(events),
        nvml_throttled_share=_mean(gpu.throttled for gpu in busy),
        nvml_foreign_processes=_largest(gpu.foreign_processes for gpu in busy),
        quality=dict(events.quality.scores) if events.quality else None,
        warnings=_warnings(run, steps, busy),
    )


def _phase_seconds(events: Events, steps: Steps) -> dict[str, float]:
    """Parts that add up to the wall clock."""
    if not events.end or not events.phases:
        return {}
    ends = [phase.t for phase in events.phases[1:]] + [events.end.t]
    phases = {p.name: end - p.t for p, end in zip(events.phases, ends, strict=True)}
    parts = {part: float(steps.table[f"{part}_seconds"].sum()) for part in PARTS[:-1]}
    seconds = {"startup": phases.get("startup", 0.0), **parts}
    seconds["evaluation"] = phases.get("evaluation", 0.0)
    return seconds | {"other": max(0.0, events.end.t - sum(seconds.values()))}


def _cores_used(events: Events) -> float | None:
    known = [
        (s.t, s.cpu_seconds) for s in events.samples if s.phase == "training" and s.cpu_seconds
    ]
    if len(known) < 2 or known[-1][0] <= known[0][0]:
        return None
    return (known[-1][1] - known[0][1]) / (known[-1][0] - known[0][0])


def _energy(events: Events) -> float | None:
    latest = {gpu.uuid: gpu.energy_joules for sample in events.samples for gpu in sample.gpus}
    known = [joules for joules in latest.values() if joules is not None]
    return (sum(known) or None) if len(known) == len(latest) else None


def _largest(values: Iterable[float | None]) -> int | None:
    return max((int(v) for v in values if v is not None and math.isfinite(v)), default=None)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [float(value) for value in values if value is not None]
    return fmean(known) if known else None


def _warnings(run: Run, steps: Steps, gpus: list[GpuSample]) -> list[str]:
    record, table = run.record, steps.table
    warnings = list(record.notes)
    warnings += [f"{damage}. Restore it from a copy, or run again." for damage in run.events.damage]
    if run.status == "interrupted":
        warnings.append("The run was interrupted. `bench resume` runs it again.")
    if record.synthetic:
        warnings.append(
            "The data is synthetic, so the scores only show that training works. For real "
            "questions use --job squad2-quick or squad2-roberta-large."
        )
    if (record.planned_steps or 0) < (record.job_steps or 0):
        warnings.append(
            f"The budget shortened the job's {record.job_steps:,} steps, so there is no score. "
            "Run without --budget to get one."
        )
    if run.status == "completed" and 0 < (timed := len(steps) - steps.untimed) < _FEW_TIMED_STEPS:
        warnings.append(
            f"Speed rests on {units.count(timed, 'step')} after warm-up. Run more before "
            "relying on it."
        )
    if (wrong := table["samples"] != record.recipe.get("global_batch")).any():
        warnings.append(
            f"Step {table['step'][wrong][0]} consumed {table['samples'][wrong][0]} samples, not "
            "the global batch. Correct the runner."
        )
    if replicas_agree(run.events.ranks) is False:
        warnings.append("The ranks ended with different weights. Check the runner's all-reduce.")
    if skipped := int(table["skipped"].sum()):
        warnings.append(
            f"Loss scaling skipped the update of {units.count(skipped, 'step')}. A few at the "
            "start are normal; if there are many, use bf16."
        )
    if lacks_nccl(record):
        warnings.append(
            "This Horovod has no NCCL, so gradients went through the CPU: an unfair race. "
            "Rebuild it with `bench setup horovod --force`."
        )
    if any(gpu.foreign_processes for gpu in gpus):
        warnings.append("Another process used the GPU during training. Run again on an idle card.")
    if (_mean(gpu.throttled for gpu in gpus) or 0) > 0.1:
        warnings.append("The GPU was throttled during training. Check its power limit and cooling.")
    return warnings
