"""Compares the gradients and updates of two scripts' probes, and explains the first disagreement.

The gradient decides whether they agree. What was recorded about inputs and losses only says why not,
since honest scripts differ in those: they pad otherwise, or use another function for one loss.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from bench.analysis.causes import Cause, loss_scale_cause, sides
from bench.analysis.notes import Note
from bench.analysis.observations import distance, gaps, length
from bench.analysis.probes import FP32_TOLERANCE, OTHER_ROUNDING_TOLERANCE
from bench.analysis.script_causes import Setups
from bench.wire.observed import LOSS_FACTORS, Observation, ObservedStep

_LATER_TOLERANCE = 0.02
"""After an update, rounding has moved the weights apart, and an activation may flip."""
_GROWTH = 50
"""In a sensitive model, a deviation grows by up to this factor in a step without any fault."""
_UPDATE_TOLERANCE = 0.02
_SAME_FIGURE = 1e-5


class Gradients:
    def __init__(self, setups: Setups, steps: int) -> None:
        """Compares the first `steps` steps."""
        self._setups, self._a, self._b = setups, setups.a, setups.b
        self._x, self._y = setups.x, setups.y
        self._exact = self._x.exact and self._y.exact
        self.deviation: float | None = None
        """The largest relative distance between two gradients."""
        self.cause: Cause | None = None
        self.compared = 0
        figures = zip(
            self._a.record.probes[-1].steps, self._b.record.probes[-1].steps, strict=False
        )
        for index, (first, second) in enumerate([*figures][:steps]):
            if first.skipped or second.skipped:
                break
            self.compared, self._samples = index + 1, (first.samples, second.samples)
            self._losses = first.loss, second.loss
            if found := self._compare(index):
                self.cause = found
                break

    def _compare(self, index: int) -> Cause | None:
        x, y = self._x.steps[index], self._y.steps[index]
        tolerance = (
            max(_LATER_TOLERANCE, _GROWTH * (self.deviation or 0)) if index else FP32_TOLERANCE
        )
        self._tolerance = (
            min(tolerance, OTHER_ROUNDING_TOLERANCE) if self._exact else OTHER_ROUNDING_TOLERANCE
        )
        apart = distance(x.gradients, y.gradients)
        self.deviation = max(self.deviation or 0, apart) if math.isfinite(apart) else apart
        limits_differ = index + 1 == len(LOSS_FACTORS) and self._limits_differ()
        if not apart <= self._tolerance or limits_differ:
            return self._explain(index, x, y)
        # The first update is so short that it drowns in the rounding of the weights.
        first, second = math.hypot(*x.updates.values()), math.hypot(*y.updates.values())
        if index and not math.isclose(
            first, second, rel_tol=max(_UPDATE_TOLERANCE, self._tolerance)
        ):
            classes = [sorted({group["class"] for group in s.groups}) for s in (self._x, self._y)]
            figures = sides(self._a, self._b, first, second)
            other = classes if classes[0] != classes[1] else None
            return Cause(
                "optimizer", Note.of("other_update", **figures, step=index + 1, classes=other)
            )
        return None

    def _limits_differ(self) -> bool:
        first, second = _limit(self._x), _limit(self._y)
        if first is None or second is None:
            return (first is None) != (second is None)
        return not math.isclose(first, second, rel_tol=0.01 if self._exact else 0.05)

    def _explain(self, index: int, x: ObservedStep, y: ObservedStep) -> Cause:
        a, b, number = self._a, self._b, index + 1
        if self._samples[0] != self._samples[1]:
            return batch_cause(self._setups, index)
        for run, step in ((b, y), (a, x)):
            if step.cleared_early and x.cleared_early != y.cleared_early:
                return Cause("global_batch", Note.of("cleared_early", label=run.record.label))
        limits = _limit(self._x), _limit(self._y)
        clipping = Cause("clipping", Note.of("other_limit", **sides(a, b, *limits)))
        ratio = length(y.gradients) / (length(x.gradients) or math.nan)
        is_scaled = ratio > 0 and distance(x.gradients, y.gradients, ratio) <= self._tolerance
        if not index and any(map(_clips_every_step, (self._x, self._y))) and self._limits_differ():
            return clipping
        if is_scaled and not index:
            loss_ratio = self._losses[1] / (self._losses[0] or math.nan)
            return loss_scale_cause(a, b, ratio, (x.passes, y.passes), loss_ratio)
        if not is_scaled and (found := self._in_the_forward_pass(x, y, first_step=not index)):
            return found
        if index and any(limits) and (self._limits_differ() or number == len(LOSS_FACTORS)):
            return clipping
        if is_scaled and _unequal_counts(x, y):
            return self._weighting(x, y)
        apart = gaps(x.gradients, y.gradients)
        problem = Note.of(
            "gradients_apart",
            step=number,
            distance=distance(x.gradients, y.gradients),
            name=max(apart, key=apart.__getitem__),
            losses=self._losses,
        )
        return Cause(
            "unexplained",
            Note.of("unexplained", a=a.record.label, b=b.record.label, problem=problem),
        )

    def _in_the_forward_pass(
        self, x: ObservedStep, y: ObservedStep, first_step: bool
    ) -> Cause | None:
        a, b = self._a, self._b
        first, second = (
            [sum(column) for column in zip(*s.loss_terms, strict=True)] for s in (x, y)
        )
        # After an update the weights differ a little, and so do the outputs.
        close = _SAME_FIGURE if first_step and self._exact else self._tolerance / 10
        same = [
            math.isclose(p, q, rel_tol=close, abs_tol=close)
            for p, q in zip(first, second, strict=False)
        ]
        same_count, same_loss, same_outputs, same_labels = same or [True, False, False, True]
        if (
            not same_outputs
            and x.inputs[0]
            and y.inputs[0]
            and not _same_inputs(x.inputs, y.inputs)
        ):
            return Cause(
                "samples", Note.of("other_inputs", **sides(a, b, x.inputs[0], y.inputs[0]))
            )
        odd = [[*self._setups.unshared(seen, trained_only=False)] for seen in (self._x, self._y)]
        layers = [
            sorted({*p.layers} - {*q.layers}) for p, q in ((self._x, self._y), (self._y, self._x))
        ]
        layers = [[name for name in own if not _is_no_layer(name)] for own in layers]
        if first_step and not same_outputs and (any(layers) or any(odd)):
            return Cause(
                "model", Note.of("other_layers", **sides(a, b, *(layers if any(layers) else odd)))
            )
        if not same_count or (same_outputs and not same_labels):
            return Cause("samples", Note.of("other_labels", **sides(a, b, first[0], second[0])))
        by_means = any(map(_is_mean_of_means, (x, y), self._losses))
        unreduced = self._x.unreduced_loss or self._y.unreduced_loss
        losses_differ = not math.isclose(*self._losses, rel_tol=1e-6)
        if same_loss and same_outputs and losses_differ and (by_means or unreduced):
            return self._weighting(x, y)
        return None

    def _weighting(self, x: ObservedStep, y: ObservedStep) -> Cause:
        suspects = [
            (r, s)
            for r, s, loss in zip((self._a, self._b), (x, y), self._losses, strict=True)
            if _is_mean_of_means(s, loss)
        ]
        label = suspects[-1][0].record.label if suspects else None
        counts = [int(terms[0]) for terms in (suspects[-1][1] if suspects else y).loss_terms]
        figures = sides(self._a, self._b, *self._losses)
        return Cause(
            "loss_weighting", Note.of("mean_of_means", **figures, label=label, counts=counts)
        )


def batch_cause(setups: Setups, index: int) -> Cause:
    counts = [run.record.probes[-1].steps[index].samples for run in (setups.a, setups.b)]
    layouts = [(seen.workers, seen.steps[index].passes) for seen in (setups.x, setups.y)]
    return Cause(
        "global_batch",
        Note.of("other_batch", **sides(setups.a, setups.b, *counts), layouts=layouts),
    )


def _limit(seen: Observation) -> float | None:
    """Returns the norm to which the last step's enlarged gradient was cut, if it was cut."""
    if len(seen.steps) < len(LOSS_FACTORS):
        return None
    norms = [length(step.gradients) for step in seen.steps]
    expected = LOSS_FACTORS[-1] * max(n / f for n, f in zip(norms[:-1], LOSS_FACTORS, strict=False))
    return norms[-1] if norms[-1] < 0.05 * expected else None


def _clips_every_step(seen: Observation) -> bool:
    """Whether even the first step's tiny gradient was cut, as it is if the loss is still scaled."""
    return bool(limit := _limit(seen)) and length(seen.steps[0].gradients) > 0.5 * (limit or 0)


def _same_inputs(a: Sequence[float], b: Sequence[float]) -> bool:
    same_size = a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=1e-4)
    return same_size and abs(a[2] - b[2]) <= 1e-3 * math.sqrt(a[1])


def _is_no_layer(name: str) -> bool:
    """A script may call a function in place of each of these modules."""
    return name.endswith("Loss") or name.startswith("Dropout") or name in ("Identity", "Flatten")


def _unequal_counts(*steps: ObservedStep) -> bool:
    return any(len({terms[0] for terms in step.loss_terms}) > 1 for step in steps)


def _is_mean_of_means(step: ObservedStep, loss: float) -> bool:
    """Whether the step's loss is the mean of its micro-batches' means, and not that of all targets."""
    terms = [(count, total) for count, total, *_ in step.loss_terms if count]
    if not _unequal_counts(step) or not terms:
        return False
    pooled = sum(total for _, total in terms) / sum(count for count, _ in terms)
    means = fmean(total / count for count, total in terms)
    return abs(loss - means) < abs(loss - pooled) and math.isclose(loss, means, rel_tol=1e-4)
