"""Judges whether a script did the same work as another arm. docs/scripts.md gives the rules."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bench.analysis.causes import Cause, precision_cause, ranked, sides
from bench.analysis.levels import Difference, Parity, against, unknown
from bench.analysis.notes import Note
from bench.analysis.script_causes import Setups, own_faults
from bench.analysis.script_gradients import Gradients, batch_cause
from bench.analysis.summary import Result
from bench.wire.observed import LOSS_FACTORS, Observation

_CHANGE_THE_GRADIENT = {"model", "trainable_parameters", "gradient_sync", "global_batch"}
_CHANGE_LATER_STEPS = {"optimizer", "learning_rate", "stale_gradients"}


def script_alone(run: Result) -> Parity:
    seen = run.record.observed
    assert seen
    blind = [name for name in seen.obstacles if name in ("observer_fault", "model_parallel")]
    doubts = [Note.of("obstacle", label=run.record.label, name=name) for name in blind]
    return _parity([*own_faults(run, seen)], doubts, [])


def script_parity(a: Result, b: Result) -> Parity:
    x, y = a.record.observed, b.record.observed
    doubts = [
        Note.of("incomplete_run", label=run.record.label) for run in (a, b) if not run.completed
    ]
    doubts += [Note.of("resumed_script", label=run.record.label) for run in (a, b) if run.inherited]
    if not x or not y:
        return _against_a_runner(a, b, doubts)
    setups = Setups(a, b, x, y)
    causes = [*_faults(setups), *setups.causes(), *_lengths(a, b)]
    obstacles, gradients = [*_obstacles(setups)], None
    real = {cause.kind for cause in causes if not cause.harmless}
    if x.steps and y.steps and a.setup.global_batch != b.setup.global_batch and obstacles:
        causes.append(batch_cause(setups, 0))
    elif not real & _CHANGE_THE_GRADIENT and not (
        x.batch_norm != y.batch_norm and "train_mode" in real
    ):
        gradients = Gradients(setups, 1 if real & _CHANGE_LATER_STEPS else len(LOSS_FACTORS))
        found = gradients.cause
        if found and _is_safe_to_name(found, setups, obstacles):
            causes += [] if "precision" in real and found.kind == "unexplained" else [found]
        elif found:
            doubts += obstacles or [Note.of("cannot_align", problem=found.note)]
        elif gradients.compared < 2 and not real:
            doubts += obstacles or [Note.of("short_probe", steps=gradients.compared)]
        elif "sharded_rows" in (*x.obstacles, *y.obstacles):
            doubts += obstacles
    if {"global_batch", "repeated_samples"} & {c.kind for c in causes if not c.harmless}:
        # The length of an epoch has changed, and with it any schedule that is counted in epochs.
        causes = [cause for cause in causes if not _follows_from_length(cause, x)]
    parity = _parity(causes, doubts, [*_settings(a, b, x, y)])
    if not gradients or doubts:
        return parity
    deviation = {
        "probe_deviation" if x.exact and y.exact else "own_precision_deviation": gradients.deviation
    }
    return replace(parity, probed_steps=gradients.compared, **deviation)  # type: ignore[arg-type]


def _parity(causes: list[Cause], doubts: list[Note], settings: list[Difference]) -> Parity:
    shown = ranked(causes)
    found = [
        Difference("equivalent" if c.harmless else "different", "evidence", c.note) for c in shown
    ]
    return Parity((*found, *map(unknown, doubts), *settings), causes=shown)


def _faults(setups: Setups) -> Iterator[Cause]:
    """A fault that both scripts have is named, but they still do the same work. That is not so if
    the replicas drift apart, since then neither script trains one model."""
    ours, theirs = [*own_faults(setups.a, setups.x)], [*own_faults(setups.b, setups.y)]
    for own, other in ((theirs, ours), (ours, theirs)):
        for fault in own:
            shared = any(fault.note.kind == each.note.kind for each in other)
            yield replace(fault, harmless=shared and fault.kind != "gradient_sync")


def _lengths(a: Result, b: Result) -> Iterator[Cause]:
    for short, long in ((a, b), (b, a)):
        steps = short.training.steps or 0
        ended = short.completed and 0 < steps < (short.record.planned_steps or 0)
        if ended and steps < (long.training.steps or 0):
            yield Cause(
                "samples", Note.of("ends_sooner", **sides(short, long, steps, long.training.steps))
            )


def _follows_from_length(cause: Cause, seen: Observation) -> bool:
    if cause.kind != "learning_rate":
        return cause.note.kind == "ends_sooner"
    return bool(
        cause.note.figures["step"] > 1
        or len({*map(tuple, (s.learning_rates for s in seen.steps))}) > 1
    )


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
    if cause.kind == "global_batch":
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
        return {
            "workers": seen.workers,
            "micro_batch": seen.micro_batch,
            "device": seen.device,
            **seen.versions,
            "optimizer steps counted before the first gradient": seen.blank_steps,
            "skipped steps": run.training.skipped_steps or 0,
        }

    first, second = settings(a, x), settings(b, y)
    for key in (key for key in first if key in second and first[key] != second[key]):
        yield against("equivalent", key, first[key], second[key])


def _against_a_runner(a: Result, b: Result, doubts: list[Note]) -> Parity:
    """A runner's probe cannot be aligned with a script's, so only outright differences show."""
    causes = [c for run in (a, b) if (seen := run.record.observed) for c in own_faults(run, seen)]
    batches = a.setup.global_batch, b.setup.global_batch
    if None not in batches and batches[0] != batches[1]:
        causes.append(
            Cause("global_batch", Note.of("other_batch", **sides(a, b, *batches), layouts=None))
        )
    else:
        rates = [
            [step.learning_rate for p in run.record.probes[-1:] for step in p.steps]
            for run in (a, b)
        ]
        rates = [
            [*run.evidence["learning_rate"]] or own for run, own in zip((a, b), rates, strict=True)
        ]
        for step, (first, second) in enumerate(zip(*rates, strict=False), 1):
            if not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-12):
                figures = sides(a, b, float(first), float(second))
                causes.append(
                    Cause("learning_rate", Note.of("other_rate", **figures, step=step, name=None))
                )
                break
    probed = all(run.record.probes for run in (a, b))
    doubts = [*doubts, Note.of("script_and_runner") if probed else Note.of("no_probes")]
    return _parity([*causes, *precision_cause(a, b)], doubts, [])
