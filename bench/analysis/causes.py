"""The kinds of cause that a difference in work can have, and how they are found for runners."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from bench.analysis.drift import Drift
from bench.analysis.notes import Note
from bench.analysis.probes import FP32_TOLERANCE, RECEIVED_TOLERANCE, clipping_problem, quantities
from bench.analysis.summary import Result
from bench.store.schema import Probe, ProbeStep

# fmt: off
CauseKind = Literal[
    "model", "trainable_parameters", "global_batch", "repeated_samples", "samples", "sample_order",
    "gradient_sync", "stale_gradients", "precision", "initial_weights", "train_mode", "loss_scale",
    "loss_weighting", "clipping", "optimizer", "learning_rate", "unexplained",
]
"""An earlier kind can bring about a later one, so causes are listed in this order."""
# fmt: on

_RECIPE_KINDS: dict[CauseKind, Sequence[str]] = {
    "model": ["model", "task"],
    "global_batch": ["global_batch"],
    "sample_order": ["seed"],
    "initial_weights": ["pretrained"],
    "train_mode": ["dropout"],
    "clipping": ["max_grad_norm"],
    "optimizer": ["optimizer", "adam_", "weight_decay", "parameter_groups"],
    "learning_rate": ["learning_rate", "warmup_", "schedule"],
}
"""By the start of the key. Every other key of the recipe changes the samples."""


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    note: Note
    harmless: bool = False
    """Whether two runs can differ in this and still count as the same work, as with a seed."""


def ranked(causes: Iterable[Cause]) -> tuple[Cause, ...]:
    """Puts the root first. Harmless causes would only distract from a real one, and are dropped."""
    found = list(causes)
    distinct = [cause for n, cause in enumerate(found) if cause not in found[:n]]
    shown = [cause for cause in distinct if not cause.harmless] or distinct
    return tuple(sorted(shown, key=lambda cause: get_args(CauseKind).index(cause.kind)))


def recipe_cause(key: str, difference: Note, a: Result, b: Result) -> Cause:
    kinds = (kind for kind, starts in _RECIPE_KINDS.items() if key.startswith(tuple(starts)))
    labels = {"a": a.record.label, "b": b.record.label}
    return Cause(next(kinds, "samples"), Note.of("other_recipe", **labels, difference=difference))


def precision_cause(a: Result, b: Result) -> Iterator[Cause]:
    if None not in (pair := (a.setup.precision, b.setup.precision)) and pair[0] != pair[1]:
        yield Cause("precision", Note.of("other_precision", **sides(a, b, *pair)), harmless=True)


def runner_faults(run: Result) -> Iterator[Cause]:
    """Finds what is wrong with one runner, whatever it is compared with."""
    label, probes = run.record.label, run.record.probes
    if any(step.ranks_share_samples for probe in probes for step in probe.steps):
        yield Cause("repeated_samples", Note.of("ranks_share_rows", label=label, share=1.0))
    if run.training.replicas_agree is False or any(p.replicas_agree is False for p in probes):
        yield Cause("gradient_sync", Note.of("replicas_apart", label=label, step=None))
    elif problem := next(filter(None, (clipping_problem(p, label) for p in probes)), None):
        yield Cause("clipping", Note.of("misplaced_clipping", label=label, problem=problem))


def runner_cause(a: Result, b: Result, symptom: Note, drift: Drift | None) -> Cause:
    """Explains why two runners of one recipe disagree. `symptom` is the first disagreement."""
    labels = {"a": a.record.label, "b": b.record.label}
    if len(a.initial_weights | b.initial_weights) > 1:
        return Cause("initial_weights", Note.of("other_start", **labels))
    if a.record.probes and b.record.probes and (found := _in_probes(a, b, symptom)):
        return found
    for x, y in zip(a.evidence, b.evidence, strict=False):
        if found := _in_samples_or_rate(a, b, x, y, symptom):
            return found
    if drift and drift.step == 1 and a.record.recipe.get("dropout"):
        return Cause("train_mode", Note.of("dropout_differs", **labels))
    return unexplained(a, b, symptom)


def unexplained(a: Result, b: Result, symptom: Note) -> Cause:
    labels = {"a": a.record.label, "b": b.record.label}
    return Cause("unexplained", Note.of("unexplained", **labels, problem=symptom))


def loss_scale_cause(
    a: Result, b: Result, ratio: float, passes: Sequence[int], loss_ratio: float | None = None
) -> Cause:
    """`ratio` is b's gradient over a's, and `passes` are their backward passes in a step."""
    suspects = [
        (run.record.label, what, count, math.isclose(own, count, rel_tol=0.01))
        for run, own, micro_batches in ((b, ratio, passes[1]), (a, 1 / ratio, passes[0]))
        for what, count in (("accumulation", micro_batches), ("workers", run.record.workers or 1))
        if count > 1 and any(math.isclose(own, n, rel_tol=0.01) for n in (count, 1 / count))
    ]
    own = [each for each in suspects if each[0] == suspects[0][0]]
    # A sum over the ranks would have left the loss as it was.
    if len(own) > 1 and own[0][3] and loss_ratio:
        own = own[:1] if math.isclose(loss_ratio, ratio, rel_tol=0.01) else own[1:]
    labels = {"a": a.record.label, "b": b.record.label}
    return Cause("loss_scale", Note.of("scaled_gradient", **labels, ratio=ratio, suspects=own))


def sides(a: Result, b: Result, first: object, second: object) -> dict[str, Any]:
    """The figures of a note that holds a value `x` of the arm `a` against `y` of the arm `b`."""
    return {"a": a.record.label, "b": b.record.label, "x": first, "y": second}


def _in_probes(a: Result, b: Result, symptom: Note) -> Cause | None:
    first, second = a.record.probes[0], b.record.probes[0]
    for number, (x, y) in enumerate(zip(first.steps, second.steps, strict=False), 1):
        if found := _in_samples_or_rate(a, b, dict(x), dict(y), symptom):
            return found
        ours, theirs = quantities(x), quantities(y)
        close = partial(math.isclose, rel_tol=FP32_TOLERANCE)
        differing = {name for name in ours if not close(ours[name], theirs[name])}
        for arms, own, other in (((a, b), x, y), ((b, a), y, x)):
            if _trained(other) and _trained(own) > _trained(other):
                figures = sides(*arms, sorted(_trained(own) - _trained(other)), None)
                return Cause("trainable_parameters", Note.of("trains_more", **figures))
        if "gradient norm" in differing or _shapes_differ(x, y):
            return _gradient_cause(a, b, (first, second), number, "loss" in differing)
        if differing == {"update norm"}:
            updates = sides(a, b, x.update_norm, y.update_norm)
            return Cause("optimizer", Note.of("other_update", **updates, step=number, classes=None))
        if differing:
            return None
    return None


def _gradient_cause(
    a: Result, b: Result, probes: tuple[Probe, Probe], number: int, losses_differ: bool
) -> Cause | None:
    x, y = (probe.steps[number - 1] for probe in probes)
    if losses_differ:
        return None
    for run, step in ((b, y), (a, x)):
        if step.loss_weights and max(step.loss_weights) > 1.001 * min(step.loss_weights):
            spread = max(step.loss_weights) / (min(step.loss_weights) or math.nan)
            note = Note.of("unequal_weights", label=run.record.label, spread=spread)
            return Cause("loss_weighting", note)
    ratio = quantities(y)["gradient norm"] / (quantities(x)["gradient norm"] or math.nan)
    shorter, step, probe = (b, y, probes[1]) if ratio < 1 else (a, x, probes[0])
    passes = [len(s.loss_weights) // (run.record.workers or 1) for run, s in ((a, x), (b, y))]
    # A runner that clips before the sum over ranks reports a norm that is already below the limit.
    limit = probe.max_grad_norm or 0
    if step.gradient_norm <= limit < max(x.gradient_norm, y.gradient_norm) and _shapes_differ(x, y):
        return Cause("clipping", Note.of("early_clipping", label=shorter.record.label, step=number))
    if number == 1 and not _shapes_differ(x, y):
        return loss_scale_cause(a, b, ratio, passes)
    if number == 2:
        label = (a if shorter is b else b).record.label
        return Cause("stale_gradients", Note.of("likely_stale", label=label))
    return None


def _trained(step: ProbeStep) -> set[str]:
    return {name for name, norm in step.received_norms.items() if norm}


def _shapes_differ(x: ProbeStep, y: ProbeStep) -> bool:
    """Whether the parameters have other shares of the whole gradient."""
    names = sorted(x.received_norms.keys() & y.received_norms.keys())
    shares = ([s.received_norms[name] / (s.received_norm or 1) for name in names] for s in (x, y))
    return math.dist(*shares) > RECEIVED_TOLERANCE / 10


def _in_samples_or_rate(a: Result, b: Result, x: Any, y: Any, symptom: Note) -> Cause | None:
    if x["samples"] != y["samples"]:
        counts = sides(a, b, int(x["samples"]), int(y["samples"]))
        return Cause("global_batch", Note.of("other_batch", **counts, layouts=None))
    labels = {"a": a.record.label, "b": b.record.label}
    if x["digest"] != y["digest"]:
        return Cause("samples", Note.of("changed_samples", **labels, problem=symptom))
    if not math.isclose(x["learning_rate"], y["learning_rate"], rel_tol=1e-6):
        rates = sides(a, b, float(x["learning_rate"]), float(y["learning_rate"]))
        return Cause("learning_rate", Note.of("other_rate", **rates, step=None, name=None))
    return None
