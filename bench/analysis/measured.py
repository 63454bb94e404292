"""The figures of a run that bench itself measured, derived from its events."""

import math
from dataclasses import asdict

import numpy as np

from bench import units
from bench.analysis.curves import measured_curves
from bench.analysis.efficiency import efficiency
from bench.analysis.load import Load, load
from bench.analysis.steps import PARTS, Steps, join_ranks, replicas_agree
from bench.analysis.summary import EVIDENCE, Result, Summary, fingerprint, lacks_nccl
from bench.store.events import Events
from bench.store.read import Run

_FEW_TIMED_STEPS = 10


def analyse(run: Run) -> Result:
    record, events = run.record, run.events
    steps = join_ranks(events.ranks, record.untimed_steps)
    evidence = np.empty(len(steps), EVIDENCE)
    for name in EVIDENCE.names or ():
        evidence[name] = steps.table[name]
    return Result(
        record,
        _summarise(run, steps),
        measured_curves(steps, events.samples, record.job_steps),
        evidence,
        frozenset(rank.start.weights_digest for rank in events.ranks if rank.start),
        events.damage,
    )


def _summarise(run: Run, steps: Steps) -> Summary:
    record, events, table = run.record, run.events, steps.table
    used = load(events)
    peak_flops = record.probes[-1].peak_flops_per_second if record.probes else None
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
        **asdict(efficiency(events.ranks, steps, peak_flops)),
        **asdict(used),
        quality=dict(events.quality.scores) if events.quality else None,
        warnings=_warnings(run, steps, used),
    )


def _phase_seconds(events: Events, steps: Steps) -> dict[str, float]:
    """Parts that add up to the wall clock."""
    if not events.end or not events.phases:
        return {}
    ends = [phase.t for phase in events.phases[1:]] + [events.end.t]
    phases = {p.name: end - p.t for p, end in zip(events.phases, ends, strict=True)}
    parts = {part: float(steps.table[f"{part}_seconds"].sum()) for part in PARTS[:-1]}
    if (waited := float(steps.table["communication_seconds"].sum())) > 0:
        parts |= {"forward_backward": parts["forward_backward"] - waited, "communication": waited}
    seconds = {"startup": phases.get("startup", 0.0), **parts}
    seconds["evaluation"] = phases.get("evaluation", 0.0)
    return seconds | {"other": max(0.0, events.end.t - sum(seconds.values()))}


def _warnings(run: Run, steps: Steps, used: Load) -> list[str]:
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
            f"The run stopped short of the job's {record.job_steps:,} steps, so there is no score. "
            "`bench run` without --budget gives one."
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
    if used.nvml_foreign_processes:
        warnings.append("Another process used the GPU during training. Run again on an idle card.")
    if (used.nvml_throttled_share or 0) > 0.1:
        warnings.append("The GPU was throttled during training. Check its power limit and cooling.")
    return warnings
