"""Derives the figures of a run that bench itself measured from its events."""

import math

from bench.analysis import summary
from bench.analysis.cautions import cautions
from bench.analysis.curves import measured_curves
from bench.analysis.efficiency import efficiency
from bench.analysis.goal import Goal
from bench.analysis.notes import Note
from bench.analysis.pace import Pace
from bench.analysis.resources import Resources, resources
from bench.analysis.steps import PARTS, Steps, has_all_samples, join_ranks, replicas_agree
from bench.analysis.summary import Result, Scores, Setup, Timing, Training
from bench.parity.evidence import TIMED_STEP
from bench.store.events import Events
from bench.store.read import Run
from bench.store.restarts import LOST
from bench.wire.events import Inherited

_FEW_TIMED_STEPS = 10


def steps_of(run: Run) -> Steps:
    restarts = [restart.resumed.step for restart in run.events.restarts if restart.stepped]
    steps = join_ranks(run.events.ranks, run.record.untimed_steps, restarts)
    seen = run.record.observed
    if seen and seen.counts_samples and not has_all_samples(run.events.ranks):
        steps.table["samples"] = 0  # the probe could count them, but some later step could not
    return steps


def analyse(run: Run) -> Result:
    record, events, steps = run.record, run.events, steps_of(run)
    goal, used = Goal.of(record.course, record.scores), resources(events)
    training, scores = _training(run, steps, goal), _scores(events, steps, goal)
    peak_flops = record.probes[-1].peak_flops_per_second if record.probes else None
    return Result(
        record=record,
        path=str(run.path),
        status=run.status,
        error=events.end.error if events.end else None,
        failure=events.end.cause if events.end else None,
        setup=_setup(run),
        training=training,
        timing=_timing(run, steps, training.shortened),
        efficiency=efficiency(events.ranks, steps, peak_flops),
        resources=used,
        scores=scores,
        curves=measured_curves(steps, events.samples, record.job_steps, scores.evaluations or ()),
        evidence=steps.table[list(TIMED_STEP.names or ())].astype(TIMED_STEP),
        initial_weights=frozenset(rank.start.weights_digest for rank in events.ranks if rank.start),
        inherited=_inherited(events),
        left_in_eval_at=next((r.left_in_eval.step for r in events.ranks if r.left_in_eval), None),
        pace=Pace.of(steps, events.ranks),
        damage=events.damage,
        cautions=_cautions(run, steps, used),
        warnings=_warnings(run, steps, training),
    )


def _inherited(events: Events) -> Inherited | None:
    return next((rank.inherited for rank in events.ranks if rank.inherited), None)


def _setup(run: Run) -> Setup:
    record, ranks = run.record, run.events.ranks
    if seen := record.observed:
        return Setup(
            record.stack,
            record.job,
            machine=summary.machine(record),
            host_count=len(record.hosts),
            workers=record.workers,
            global_batch=next((step.samples or None for step in record.probes[-1].steps), None),
            micro_batch=None if seen.counts_samples is False else seen.micro_batch,
            precision=record.probes[-1].precision if seen.steps else None,
        )
    return Setup(
        stack=record.stack,
        job=record.job,
        model=record.recipe.get("model"),
        pretrained=summary.work(record).get("pretrained"),
        seed=record.recipe.get("seed"),
        fingerprint=summary.fingerprint(record),
        machine=summary.machine(record),
        host_count=len(record.hosts),
        workers=record.workers,
        global_batch=record.recipe.get("global_batch"),
        **{key: record.execution.get(key) for key in ("micro_batch", "precision", "padding")},
        conduct=next((rank.trained.conduct for rank in ranks if rank.trained), None) or None,
    )


def _training(run: Run, steps: Steps, goal: Goal) -> Training:
    record, events = run.record, run.events
    final_loss = float(steps.table["loss"][-1]) if len(steps) else math.nan
    early = run.status == "completed" and len(steps) < (record.planned_steps or 0)
    ended_by_itself = early and record.observed is not None and not events.cut_short
    job_steps = len(steps) if ended_by_itself else record.job_steps
    stopped_by = goal.stop(events.evaluations) if early else None
    cut_by_deadline = early and not (stopped_by or ended_by_itself or events.damage)
    return Training(
        steps=len(steps),
        job_steps=job_steps,
        untimed_steps=len(steps) - int(steps.timed.sum()),
        skipped_steps=int(steps.table["skipped"].sum()),
        shortened=(record.planned_steps or 0) < (job_steps or 0) or cut_by_deadline,
        restarts=record.attempt - 1 + len(events.restarts),
        resumed_alone=any(each.resumed.alone and each.stepped for each in events.restarts),
        stopped_by=stopped_by,
        ended_by_itself=ended_by_itself,
        final_loss=final_loss if math.isfinite(final_loss) else None,
        replicas_agree=replicas_agree(events.ranks),
    )


def _timing(run: Run, steps: Steps, shortened: bool) -> Timing:
    events, job_steps = run.events, run.record.job_steps
    phases, whole, projection = events.seconds_by_phase, not events.damage, None
    if shortened and whole and steps.mean_seconds and job_steps:
        warmup = float(steps.seconds[: steps.untimed].sum())
        projection = warmup + steps.mean_seconds * (job_steps - steps.untimed)
    parts = _phase_seconds(run, steps)
    return Timing(
        samples_per_second=steps.rate("samples"),
        steps_per_second=1 / steps.mean_seconds if steps.mean_seconds else None,
        tokens_per_second=steps.rate("tokens"),
        train_seconds=float(steps.seconds.sum()) if len(steps) and whole else None,
        wall_seconds=events.end.t if events.end and events.phases else None,
        projected_train_seconds=projection,
        phase_seconds=parts if whole else {},
        checkpoint_seconds=parts.get("checkpoint", 0.0) if events.end else None,
        lost_seconds=phases.get(LOST, 0.0) if events.phases else None,
    )


def _scores(events: Events, steps: Steps, goal: Goal) -> Scores:
    elapsed = dict(enumerate([0.0, *steps.seconds.cumsum().tolist()]))
    reached, best = goal.reached(events.evaluations), goal.best(events.evaluations)
    return Scores(
        quality=dict(events.quality.scores) if events.quality else None,
        evaluations=[
            {"step": e.step, "train_seconds": elapsed.get(e.step), "scores": dict(e.scores)}
            for e in events.evaluations
        ],
        target_metric=goal.metric,
        target_score=goal.target,
        seconds_to_target=elapsed.get(reached.step) if reached else None,
        steps_to_target=reached.step if reached else None,
        best_score=best.scores[goal.metric] if best else None,
        best_step=best.step if best else None,
    )


def _phase_seconds(run: Run, steps: Steps) -> dict[str, float]:
    """Splits the wall clock into parts that add up to it."""
    events = run.events
    if not events.end or not events.phases:
        return {}
    phases = events.seconds_by_phase
    parts = {part: float(steps.table[f"{part}_seconds"].sum()) for part in PARTS[:-1]}
    if (waited := float(steps.table["communication_seconds"].sum())) > 0:
        parts |= {"forward_backward": parts["forward_backward"] - waited, "communication": waited}
    seconds = {"startup": phases.get("startup", 0.0), **parts}
    seconds["evaluation"] = phases.get("evaluation", 0.0)
    seconds |= {name: phases[name] for name in ("checkpoint", LOST) if name in phases}
    for name in ("evaluation", "checkpoint"):  # a script does these within its steps
        own = (sum(getattr(e, f"{name}_seconds") for e in rank.off_clock) for rank in events.ranks)
        if longest := max(own, default=0):
            seconds[name] = longest
    if run.record.observed and len(steps):
        # The launcher only hears of a script after its first step.
        seconds["startup"] = max(0.0, seconds["startup"] - float(steps.seconds[0]))
    return seconds | {"other": max(0.0, events.end.t - sum(seconds.values()))}


def _cautions(run: Run, steps: Steps, used: Resources) -> list[Note]:
    found = cautions(run, used)
    if inherited := _inherited(run.events):
        found.append(Note.of("script_resumed", file=inherited.file))
    if run.status == "completed" and 0 < (timed := int(steps.timed.sum())) < _FEW_TIMED_STEPS:
        found.append(Note.of("few_timed_steps", steps=timed))
    seen = run.record.observed
    if seen and len(steps) and not steps.table["samples"].any():
        found.append(Note.of("samples_unknown"))
    elif seen and seen.samples_per_pass and "no_loader" in seen.obstacles:
        found.append(Note.of("samples_from_model", samples=seen.samples_per_pass))
    return found


def _warnings(run: Run, steps: Steps, training: Training) -> list[Note]:
    """A verdict does not repeat these: it has its own reason for each one that matters to it."""
    record, events, table = run.record, run.events, steps.table
    found = [
        Note.of("resumed_after_failure", step=each.resumed.step, error=error.splitlines()[0])
        for each in events.restarts
        if each.after and (error := each.after.error)
    ]
    if training.resumed_alone:
        found.append(Note.of("resumed_alone"))
    found += [Note.of("damaged", damage=damage) for damage in events.damage]
    if run.status == "interrupted":
        found.append(Note.of("interrupted"))
    if record.synthetic:
        found.append(Note.of("synthetic"))
    if record.recipe and training.shortened and events.quality:
        found.append(Note.of("scored_early", done=len(steps), steps=record.job_steps))
    elif record.recipe and training.shortened:
        found.append(Note.of("shortened", steps=record.job_steps))
    if training.ended_by_itself:
        found.append(Note.of("script_ended", steps=len(steps), planned=record.planned_steps))
    if steps.interrupted:
        found.append(Note.of("side_work"))
    for row in (
        table[table["samples"] != record.recipe["global_batch"]][:1] if record.recipe else ()
    ):
        found.append(Note.of("wrong_batch", step=int(row["step"]), samples=int(row["samples"])))
    if training.replicas_agree is False:
        found.append(Note.of("replicas_ended_apart"))
    if training.skipped_steps:
        found.append(Note.of("skipped_steps", steps=training.skipped_steps))
    if summary.lacks_nccl(record):
        found.append(Note.of("no_nccl"))
    return found
