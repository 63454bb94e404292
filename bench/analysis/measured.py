"""The figures of a run that bench itself measured, derived from its events."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from bench.analysis.cautions import cautions
from bench.analysis.curves import measured_curves
from bench.analysis.efficiency import efficiency
from bench.analysis.goal import Goal
from bench.analysis.notes import Note
from bench.analysis.resources import Load, load
from bench.analysis.steps import PARTS, Steps, join_ranks, replicas_agree
from bench.analysis.summary import EVIDENCE, Result, Summary, fingerprint, lacks_nccl, work
from bench.store.events import Events
from bench.store.read import Run
from bench.store.restarts import LOST

_FEW_TIMED_STEPS = 10


def steps_of(run: Run) -> Steps:
    restarts = [restart.resumed.step for restart in run.events.restarts if restart.stepped]
    return join_ranks(run.events.ranks, run.record.untimed_steps, restarts)


def analyse(run: Run) -> Result:
    record, events = run.record, run.events
    steps = steps_of(run)
    used = load(events)
    doubts = _cautions(run, steps, used)
    summary = _summarise(run, steps, used, _warnings(run, steps))
    evidence = np.empty(len(steps), EVIDENCE)
    for name in EVIDENCE.names or ():
        evidence[name] = steps.table[name]
    return Result(
        record,
        summary,
        measured_curves(steps, events.samples, record.job_steps, summary.evaluations or ()),
        evidence,
        frozenset(rank.start.weights_digest for rank in events.ranks if rank.start),
        events.damage,
        doubts,
    )


def _summarise(run: Run, steps: Steps, used: Load, warnings: list[Note]) -> Summary:
    record, events, table = run.record, run.events, steps.table
    phases = events.seconds_by_phase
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
        model=record.recipe.get("model"),
        pretrained=work(record).get("pretrained"),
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
        untimed_steps=len(steps) - int(steps.timed.sum()),
        skipped_steps=int(table["skipped"].sum()),
        shortened=shortened,
        restarts=record.attempt - 1 + len(events.restarts),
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
        warnings=warnings,
        host_count=len(record.hosts),
        failure=events.end.cause if events.end else None,
        conduct=next((rank.trained.conduct for rank in events.ranks if rank.trained), None) or None,
        checkpoint_seconds=phases.get("checkpoint", 0.0) if events.end else None,
        lost_seconds=phases.get(LOST, 0.0) if events.phases else None,
        resumed_alone=_resumed_alone(events),
        **_course(run, steps),
    )


def _course(run: Run, steps: Steps) -> dict[str, Any]:
    """The figures of time to quality."""
    record, evaluations = run.record, run.events.evaluations
    goal, elapsed = Goal.of(record.course, record.scores), np.append(0, steps.seconds.cumsum())

    def seconds(step: int) -> float | None:
        return float(elapsed[step]) if step < len(elapsed) else None

    reached, best = goal.reached(evaluations), goal.best(evaluations)
    early = run.status == "completed" and len(steps) < (record.planned_steps or 0)
    return {
        "evaluations": [
            {"step": each.step, "train_seconds": seconds(each.step), "scores": dict(each.scores)}
            for each in evaluations
        ],
        "target_metric": goal.metric,
        "target_score": goal.target,
        "seconds_to_target": reached and seconds(reached.step),
        "steps_to_target": reached and reached.step,
        "best_score": best and best.scores[goal.metric],
        "best_step": best and best.step,
        "stopped_by": goal.stop(evaluations) if early else None,
    }


def _resumed_alone(events: Events) -> bool:
    return any(restart.resumed.alone and restart.stepped for restart in events.restarts)


def _phase_seconds(events: Events, steps: Steps) -> dict[str, float]:
    """Parts that add up to the wall clock."""
    if not events.end or not events.phases:
        return {}
    phases = events.seconds_by_phase
    parts = {part: float(steps.table[f"{part}_seconds"].sum()) for part in PARTS[:-1]}
    if (waited := float(steps.table["communication_seconds"].sum())) > 0:
        parts |= {"forward_backward": parts["forward_backward"] - waited, "communication": waited}
    seconds = {"startup": phases.get("startup", 0.0), **parts}
    seconds["evaluation"] = phases.get("evaluation", 0.0)
    seconds |= {name: phases[name] for name in ("checkpoint", LOST) if name in phases}
    return seconds | {"other": max(0.0, events.end.t - sum(seconds.values()))}


def _cautions(run: Run, steps: Steps, used: Load) -> list[Note]:
    found = cautions(run, used)
    if run.status == "completed" and 0 < (timed := int(steps.timed.sum())) < _FEW_TIMED_STEPS:
        found.append(Note.of("few_timed_steps", steps=timed))
    return found


def _warnings(run: Run, steps: Steps) -> list[Note]:
    """A verdict does not repeat these: it has its own reason for each one that matters to it."""
    record, events, table = run.record, run.events, steps.table
    found = [
        Note.of("resumed_after_failure", step=each.resumed.step, error=error.splitlines()[0])
        for each in events.restarts
        if each.after and (error := each.after.error)
    ]
    if _resumed_alone(events):
        found.append(Note.of("resumed_alone"))
    found += [Note.of("damaged", damage=damage) for damage in events.damage]
    if run.status == "interrupted":
        found.append(Note.of("interrupted"))
    if record.synthetic:
        found.append(Note.of("synthetic"))
    if (record.planned_steps or 0) < (record.job_steps or 0):
        found.append(Note.of("shortened", steps=record.job_steps))
    for row in table[table["samples"] != record.recipe.get("global_batch")][:1]:
        found.append(Note.of("wrong_batch", step=int(row["step"]), samples=int(row["samples"])))
    if replicas_agree(events.ranks) is False:
        found.append(Note.of("replicas_ended_apart"))
    if skipped := int(table["skipped"].sum()):
        found.append(Note.of("skipped_steps", steps=skipped))
    if lacks_nccl(record):
        found.append(Note.of("no_nccl"))
    return found
