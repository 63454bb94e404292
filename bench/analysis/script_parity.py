"""Judges whether a script did the same work as another arm. docs/scripts.md gives the rules."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bench.analysis.causes import Cause, precision_cause, ranked, sides
from bench.analysis.levels import Difference, Parity, against, unknown
from bench.analysis.notes import Note
from bench.analysis.script_causes import BLIND_SPOTS, Setups, own_faults, same_rate
from bench.analysis.script_gradients import (
    Agreement,
    batch_cause,
    compare_gradients,
    step_size_cause,
)
from bench.analysis.summary import Result
from bench.wire.observed import Observation

_CHANGE_THE_GRADIENT = {"model", "trainable_parameters", "gradient_sync", "global_batch"}
_CHANGE_LATER_STEPS = {"optimizer", "learning_rate", "stale_gradients"}
_NEVER_HARMLESS = {"replicas_apart", "no_gradient", "not_finite"}


def script_alone(run: Result) -> Parity:
    seen = run.record.observed
    assert seen
    return _parity([*own_faults(run, seen)], _blind_spots(run), [])


def script_parity(a: Result, b: Result) -> Parity:
    x, y, runs = a.record.observed, b.record.observed, (a, b)
    doubts = [Note.of("incomplete_run", label=r.record.label) for r in runs if not r.completed]
    doubts += [Note.of("resumed_script", label=r.record.label) for r in runs if r.inherited]
    if not x or not y:
        return _against_a_runner(a, b, doubts)
    if blind := [*_blind_spots(a), *_blind_spots(b)]:
        return _parity([*own_faults(a, x), *own_faults(b, y), *_outright(a, b)], doubts + blind, [])
    setups = Setups(a, b, x, y)
    causes, agreement = [*_faults(setups), *setups.causes(), *_lengths(a, b)], None
    real = {cause.kind for cause in causes if not cause.harmless}
    if other_batch := _other_batch(setups):
        causes.append(other_batch)
        real.add("global_batch")
    # What follows from a cause that is already known would only bury it.
    if not real & _CHANGE_THE_GRADIENT and not (
        "train_mode" in real and x.batch_norm != y.batch_norm
    ):
        agreement = compare_gradients(setups, only_first_step=bool(real & _CHANGE_LATER_STEPS))
        if unsure := _doubts(setups, agreement, bool(real)):
            doubts += unsure
        elif agreement.cause and not _may_follow(agreement.cause, causes):
            causes.append(agreement.cause)
    if x.job_steps and y.job_steps and x.job_steps != y.job_steps and not real:
        lengths = setups.sides(x.job_steps, y.job_steps)
        causes.append(Cause("samples", Note.of("other_length", **lengths)))
    if any(map(_changes_the_epoch, causes)):
        causes = [cause for cause in causes if not _follows_from_epoch_length(cause, x)]
    parity = _parity(causes, doubts, [*_settings(a, b, x, y)])
    if not agreement or doubts:
        return parity
    planned = map(int, x.planned_rates.keys() & y.planned_rates.keys())
    rates = max(agreement.steps, min(len(a.evidence), len(b.evidence)), *planned)
    parity = replace(parity, probed_steps=agreement.steps, compared_rates=rates)
    if setups.exact:
        return replace(parity, probe_deviation=agreement.deviation)
    return replace(parity, own_precision_deviation=agreement.deviation)


def _may_follow(cause: Cause, known: list[Cause]) -> bool:
    real = [each for each in known if not each.harmless]
    if cause.kind == "unexplained" or any(
        c.note.kind in ("no_gradient", "not_finite") for c in real
    ):
        return bool(real)
    if cause.kind != "optimizer":
        return False
    step = cause.note.figures["step"]
    other_rates = [each for each in real if each.note.kind == "other_rate"]
    has_another_rate = any(each.note.figures["step"] <= step for each in other_rates)
    return has_another_rate or any(each.kind == "precision" for each in real)


def _doubts(setups: Setups, agreement: Agreement, differ_anyway: bool) -> list[Note]:
    """Says why the comparison of the gradients proves nothing, if that is so."""
    obstacles = [*_obstacles(setups)]
    if cause := agreement.cause:
        unaligned = obstacles or [Note.of("cannot_align", problem=cause.note)]
        return [] if _is_safe_to_name(cause, setups, obstacles) else unaligned
    if agreement.steps < 2 and not differ_anyway:
        return obstacles or [Note.of("short_probe", steps=agreement.steps)]
    return [note for note in obstacles if note.figures.get("name") in ("sharded_rows", "resumed")]


def _parity(causes: list[Cause], doubts: list[Note], settings: list[Difference]) -> Parity:
    shown = ranked(causes)
    found = [Difference("equivalent" if c.harmless else "different", c.kind, c.note) for c in shown]
    return Parity((*found, *map(unknown, doubts), *settings), causes=shown)


def _faults(setups: Setups) -> Iterator[Cause]:
    """A fault that both scripts have is named, but they still do the same work. That is not so
    for a fault with which neither script trains a model at all."""
    ours, theirs = [*own_faults(setups.a, setups.x)], [*own_faults(setups.b, setups.y)]
    for own, other in ((theirs, ours), (ours, theirs)):
        for fault in own:
            shared = any(fault.note.kind == each.note.kind for each in other)
            yield replace(fault, harmless=shared and fault.note.kind not in _NEVER_HARMLESS)


def _lengths(a: Result, b: Result) -> Iterator[Cause]:
    for short, long in ((a, b), (b, a)):
        steps = short.training.steps or 0
        ended = short.completed and steps > 0 and short.training.ended_by_itself
        if ended and steps < (long.training.steps or 0):
            yield Cause(
                "samples", Note.of("ends_sooner", **sides(short, long, steps, long.training.steps))
            )


def _changes_the_epoch(cause: Cause) -> bool:
    kinds = ("other_batch", "other_step_size", "ranks_share_rows", "other_row_count")
    return cause.note.kind in kinds


def _follows_from_epoch_length(cause: Cause, seen: Observation) -> bool:
    """Another number of steps in an epoch also changes a schedule that is counted in epochs."""
    if cause.kind != "learning_rate":
        return cause.note.kind == "ends_sooner"
    is_constant = all(step.learning_rates == seen.steps[0].learning_rates for step in seen.steps)
    return cause.note.figures["step"] > 1 or not is_constant


def _obstacles(setups: Setups) -> Iterator[Note]:
    """Says why the two probes may not have had the same rows or weights."""
    x, y = setups.x, setups.y
    for run, seen in ((setups.a, x), (setups.b, y)):
        yield from (Note.of("obstacle", label=run.record.label, name=n) for n in seen.obstacles)
    if odd := [*setups.unshared(x), *setups.unshared(y)]:
        yield Note.of("unmatched", names=odd)
    starts = [(p.start, q.start) for p, q in setups.shared.values() if p.start and q.start]
    tolerance = 1e-5 if x.exact and y.exact else 0.05
    if any(math.dist(p, q) > tolerance * p[0] for p, q in starts):
        yield Note.of("other_probe_start")
    if x.batch_norm == "training" == y.batch_norm and x.micro_batch != y.micro_batch:
        yield Note.of("batch_norm_sizes", **sides(setups.a, setups.b, x.micro_batch, y.micro_batch))


def _is_safe_to_name(cause: Cause, setups: Setups, obstacles: list[Note]) -> bool:
    """Whether a disagreement is the scripts' own, and not due to what the probe could not align."""
    x, y = setups.x, setups.y
    by_loader = all(s.counts_samples is not False and not s.samples_per_pass for s in (x, y))
    if cause.kind == "global_batch" and by_loader:
        return True
    if cause.kind == "samples" and any(each.rows and each.rows.search_gave_up for each in (x, y)):
        return False
    rows_only = all(note.figures.get("name") in ("no_loader", "iterable") for note in obstacles)
    same_inputs = all(
        p.inputs[0] and math.isclose(p.inputs[2], q.inputs[2], rel_tol=1e-6)
        for p, q in zip(x.steps, y.steps, strict=False)
    )
    if obstacles and not (rows_only and same_inputs):
        return False
    guessed = x.matched_by_order or y.matched_by_order
    if cause.kind in ("unexplained", "samples", "model") and x.random and y.random:
        return False
    return not (guessed and cause.kind in ("unexplained", "model"))


def _settings(a: Result, b: Result, x: Observation, y: Observation) -> Iterator[Difference]:
    def settings(run: Result, seen: Observation) -> dict[str, object]:
        micro_batch = seen.micro_batch or "unknown"
        counted = {} if seen.counts_samples is False else {"micro_batch": micro_batch}
        return {
            "workers": seen.workers,
            **counted,
            "device": seen.device,
            **seen.versions,
            "optimizer steps counted before the first gradient": seen.blank_steps,
            "skipped steps": run.training.skipped_steps or 0,
        }

    first, second = settings(a, x), settings(b, y)
    for key in (key for key in first if key in second and first[key] != second[key]):
        yield against("equivalent", key, first[key], second[key])


def _blind_spots(run: Result) -> list[Note]:
    """Says why the probe saw nothing of the script's parameters, if that is so."""
    obstacles = run.record.observed.obstacles if run.record.observed else []
    names = [name for name in obstacles if name in BLIND_SPOTS]
    return [Note.of("obstacle", label=run.record.label, name=name) for name in names]


def _against_a_runner(a: Result, b: Result, doubts: list[Note]) -> Parity:
    if not (a.record.probes and b.record.probes):
        return _parity([], [*doubts, Note.of("no_probes")], [])
    faults = [c for run in (a, b) if (seen := run.record.observed) for c in own_faults(run, seen)]
    return _parity([*faults, *_outright(a, b)], [*doubts, Note.of("script_and_runner")], [])


def _outright(a: Result, b: Result) -> Iterator[Cause]:
    """Finds the differences that show even if the probes cannot be aligned."""
    yield from precision_cause(a, b)
    batches = a.setup.global_batch, b.setup.global_batch
    if all(batches) and batches[0] != batches[1]:
        yield Cause("global_batch", Note.of("other_batch", **sides(a, b, *batches), layouts=None))
        return
    for step, (first, second) in enumerate(zip(_rates(a), _rates(b), strict=False), 1):
        if not same_rate(first, second):
            figures = sides(a, b, first, second)
            yield Cause("learning_rate", Note.of("other_rate", **figures, step=step, name=None))
            return


def _rates(run: Result) -> list[float]:
    """A runner's probe has no warm-up, so only a script's probe shows the real rates."""
    timed: list[float] = run.evidence["learning_rate"].tolist()
    steps = run.record.observed.steps if run.record.observed else []
    return timed or [max(filter(None, step.learning_rates), default=0.0) for step in steps]


def _other_batch(setups: Setups) -> Cause | None:
    """If one script's samples were counted at its model, so are the other's."""
    both = setups.x, setups.y
    if any(seen.counts_samples is False for seen in both):
        return step_size_cause(setups)
    at_model = {seen.workers * seen.steps[0].passes * (seen.micro_batch or 0) for seen in both}
    alike = any(seen.samples_per_pass for seen in both) and len(at_model) == 1
    if alike or setups.a.setup.global_batch == setups.b.setup.global_batch:
        return None
    return batch_cause(setups, 0)
