"""Compares the gradients and updates of two scripts' probes, and explains the first disagreement.

The gradient decides whether they agree. The records of inputs and losses only say why not, since
honest scripts differ in those: they pad otherwise, or use another function for the same loss.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from bench.analysis.causes import Cause, loss_scale_cause, unexplained
from bench.analysis.notes import Note
from bench.analysis.observations import distance, gaps, length
from bench.analysis.probes import FP32_TOLERANCE, OTHER_ROUNDING_TOLERANCE
from bench.analysis.script_causes import Setups
from bench.wire.observed import LOSS_FACTORS, Observation, ObservedStep

_LATER_TOLERANCE = 0.02
"""After an update, rounding has moved the weights apart, and an activation may flip."""
_GROWTH = 50
"""In a sensitive model, a deviation grows by up to this factor in a step without any fault."""
_WEIGHT_ROUNDING = 2e-7
_SAME_FIGURE = 1e-5


class Agreement(NamedTuple):
    steps: int
    """How many steps were compared."""
    deviation: float
    """The largest relative distance between two gradients."""
    cause: Cause | None


def compare_gradients(setups: Setups, only_first_step: bool) -> Agreement:
    """`only_first_step` is for scripts that are known to update their weights differently."""
    figures = (run.record.probes[-1].steps for run in (setups.a, setups.b))
    compared, deviation = 0, 0.0
    for index, (first, second) in enumerate(zip(*figures, strict=False)):
        if first.skipped or second.skipped or (index and only_first_step):
            break
        tolerance = max(_LATER_TOLERANCE, _GROWTH * deviation) if index else FP32_TOLERANCE
        tolerance = min(tolerance if setups.exact else 1, OTHER_ROUNDING_TOLERANCE)
        x, y = setups.x.steps[index], setups.y.steps[index]
        step = _Step(setups, index, x, y, (first.loss, second.loss), tolerance)
        apart = distance(x.gradients, y.gradients)
        compared, deviation = index + 1, max(apart, deviation)
        if not apart <= tolerance:
            same_size = first.samples == second.samples or not (first.samples and second.samples)
            cause = step.explain() if same_size else batch_cause(setups, index)
            return Agreement(compared, deviation, cause)
        if found := step.other_update():
            return Agreement(compared, deviation, found)
    last = _clipping(setups) if _limits_differ(setups) else _other_values(setups)
    return Agreement(compared, deviation, last)


def _other_values(setups: Setups) -> Cause | None:
    """A normalisation layer can hide inputs of another scale from the gradient."""
    pairs = [*zip(setups.x.steps, setups.y.steps, strict=False)]
    if (
        pairs
        and setups.exact
        and all(x.inputs[0] == y.inputs[0] and _inputs_differ(x, y) for x, y in pairs)
    ):
        return Cause("samples", Note.of("other_inputs", **setups.sides(None, None)))
    return None


def step_size_cause(setups: Setups) -> Cause | None:
    """Compares the steps of scripts whose samples cannot be counted, by their inputs' shapes.

    Other padding changes the shapes too, but neither the gradient nor the number of targets.
    """
    first, second = _fixed_size(setups.x), _fixed_size(setups.y)
    if not first or not second or first.free_axes != second.free_axes:
        return None
    x, y = setups.x.steps, setups.y.steps
    if first.values == second.values or distance(x[0].gradients, y[0].gradients) <= FP32_TOLERANCE:
        return None
    steps = min(len(x), len(y))
    work = [sum(terms[0] for step in own[:steps] for terms in step.loss_terms) for own in (x, y)]
    if not all(work):
        work = [sum(step.inputs[0] for step in own[:steps]) for own in (x, y)]
    if not all(work) or math.log(work[1] / work[0]) / math.log(second.values / first.values) < 0.5:
        return None
    shapes = [own[0].input_shapes for own in (x, y)]
    return Cause("global_batch", Note.of("other_step_size", **setups.sides(*shapes)))


class _Size(NamedTuple):
    values: int
    """The product of the axes that never change, times a step's passes on all ranks."""
    free_axes: int


def _fixed_size(seen: Observation) -> _Size | None:
    shapes = [shape for step in seen.steps for shape in step.input_shapes]
    if len(set(map(len, shapes))) != 1 or not seen.steps[0].input_shapes:
        return None
    fixed = [axis[0] for axis in zip(*shapes, strict=True) if len(set(axis)) == 1]
    return _Size(math.prod(fixed) * len(seen.steps[0].input_shapes), len(shapes[0]) - len(fixed))


def batch_cause(setups: Setups, index: int) -> Cause:
    counts = [run.record.probes[-1].steps[index].samples for run in (setups.a, setups.b)]
    layouts = [(seen.workers, seen.steps[index].passes) for seen in (setups.x, setups.y)]
    return Cause("global_batch", Note.of("other_batch", **setups.sides(*counts), layouts=layouts))


@dataclass(frozen=True)
class _Step:
    """One step of both probes."""

    setups: Setups
    index: int
    x: ObservedStep
    y: ObservedStep
    losses: tuple[float, float]
    tolerance: float

    def other_update(self) -> Cause | None:
        setups = self.setups
        first, second = (math.hypot(*step.updates.values()) for step in (self.x, self.y))
        weights = math.hypot(*(p.start[0] for p in setups.x.parameters.values() if p.start))
        allowed = max(_LATER_TOLERANCE, self.tolerance) * max(first, second)
        if abs(first - second) <= allowed + _WEIGHT_ROUNDING * weights:
            return None
        classes = [sorted({group["class"] for group in s.groups}) for s in (setups.x, setups.y)]
        figures = {"step": self.index + 1, "classes": classes if classes[0] != classes[1] else None}
        return Cause("optimizer", Note.of("other_update", **setups.sides(first, second), **figures))

    def explain(self) -> Cause:
        setups, x, y = self.setups, self.x, self.y
        if x.cleared_early != y.cleared_early:
            label = (setups.a if x.cleared_early else setups.b).record.label
            return Cause("global_batch", Note.of("cleared_early", label=label))
        ratio = length(y.gradients) / (length(x.gradients) or math.nan)
        is_scaled = ratio > 0 and distance(x.gradients, y.gradients, ratio) <= self.tolerance
        if not self.index:
            if _limits_differ(setups) and any(map(_clips_every_step, (setups.x, setups.y))):
                return _clipping(setups)
            if is_scaled:
                loss_ratio = self.losses[1] / (self.losses[0] or math.nan)
                return loss_scale_cause(setups.a, setups.b, ratio, (x.passes, y.passes), loss_ratio)
        if not is_scaled and (found := self._in_the_forward_pass()):
            return found
        # The first step agreed, and what sets it apart is that its gradient is too short to clip.
        same_loss = math.isclose(*self.losses, rel_tol=self.tolerance / 10)
        if self.index and same_loss and (_limit(setups.x) or _limit(setups.y)):
            return _clipping(setups)
        if is_scaled and (_has_unequal_counts(x) or _has_unequal_counts(y)):
            return self._weighting()
        apart = gaps(x.gradients, y.gradients)
        problem = Note.of(
            "gradients_apart",
            step=self.index + 1,
            distance=distance(x.gradients, y.gradients),
            name=max(apart, key=apart.__getitem__),
            losses=self.losses,
        )
        return unexplained(setups.a, setups.b, problem)

    def _in_the_forward_pass(self) -> Cause | None:
        setups, x, y = self.setups, self.x, self.y
        # After an update the weights differ a little, and so do the outputs.
        close = _SAME_FIGURE if setups.exact and not self.index else self.tolerance / 10
        first, second = ([*map(sum, zip(*step.loss_terms, strict=True))] for step in (x, y))
        pairs = zip(first, second, strict=False)
        same = [math.isclose(p, q, rel_tol=close, abs_tol=close) for p, q in pairs]
        same_count, same_loss, same_outputs, same_labels = same or [True, False, False, True]
        if not same_outputs and _inputs_differ(x, y):
            return Cause(
                "samples", Note.of("other_inputs", **setups.sides(x.inputs[0], y.inputs[0]))
            )
        if not same_outputs and not self.index and any(parts := setups.own_parts()):
            return Cause("model", Note.of("other_layers", **setups.sides(*parts)))
        if not same_count or (same_outputs and not same_labels):
            return Cause("samples", Note.of("other_labels", **setups.sides(first[0], second[0])))
        unreduced = setups.x.unreduced_loss or setups.y.unreduced_loss
        weighs = unreduced or any(map(_is_mean_of_means, (x, y), self.losses))
        if same_loss and same_outputs and weighs and not math.isclose(*self.losses, rel_tol=1e-7):
            return self._weighting()
        return None

    def _weighting(self) -> Cause:
        label, counts = None, []
        runs, steps = (self.setups.a, self.setups.b), (self.x, self.y)
        for run, step, loss in zip(runs, steps, self.losses, strict=True):
            if _is_mean_of_means(step, loss):
                label, counts = run.record.label, [int(terms[0]) for terms in step.loss_terms]
        figures = self.setups.sides(*self.losses)
        return Cause(
            "loss_weighting", Note.of("mean_of_means", **figures, label=label, counts=counts)
        )


def _limit(seen: Observation) -> float | None:
    """Returns the norm to which the last step's enlarged gradient was cut, if it was cut."""
    if not _tested_clipping(seen):
        return None
    first, *_, last = (length(step.gradients) for step in seen.steps)
    return last if last / LOSS_FACTORS[-1] < 0.05 * first / LOSS_FACTORS[0] else None


def _tested_clipping(seen: Observation) -> bool:
    whole = len(seen.steps) == len(LOSS_FACTORS) and math.isfinite(length(seen.steps[-1].gradients))
    return whole and "refused_step" not in seen.obstacles


def _limits_differ(setups: Setups) -> bool:
    first, second = _limit(setups.x), _limit(setups.y)
    if first is None or second is None:
        return first != second and _tested_clipping(setups.x) and _tested_clipping(setups.y)
    return not math.isclose(first, second, rel_tol=0.01 if setups.exact else 0.05)


def _clipping(setups: Setups) -> Cause:
    limits = setups.sides(_limit(setups.x), _limit(setups.y))
    return Cause("clipping", Note.of("other_limit", **limits))


def _clips_every_step(seen: Observation) -> bool:
    """Whether even the first step's tiny gradient was cut, as it is if the loss is still scaled."""
    return length(seen.steps[0].gradients) > 0.5 * (_limit(seen) or math.inf)


def _inputs_differ(x: ObservedStep, y: ObservedStep) -> bool:
    a, b = x.inputs, y.inputs
    same_size = a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=1e-4)
    return bool(a[0] and b[0]) and not (same_size and abs(a[2] - b[2]) <= 1e-3 * math.sqrt(a[1]))


def _has_unequal_counts(step: ObservedStep) -> bool:
    return len({terms[0] for terms in step.loss_terms}) > 1


def _is_mean_of_means(step: ObservedStep, loss: float) -> bool:
    """Whether the loss is the mean of its micro-batches' means, and not that of all targets."""
    terms = [(count, total) for count, total, *_ in step.loss_terms if count]
    if not _has_unequal_counts(step):
        return False
    pooled = sum(total for _, total in terms) / sum(count for count, _ in terms)
    means = fmean(total / count for count, total in terms)
    return abs(loss - means) < abs(loss - pooled) and math.isclose(loss, means, rel_tol=1e-4)
