"""Explains why the gradients of a step disagree.

The gradient decides whether two scripts agree. The records of inputs, layers and losses only say
why not, since honest scripts differ in those: they pad otherwise, or use another loss function.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from bench.parity import phrases
from bench.parity.checks import clipping, layer, text
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause
from bench.parity.sketches import distance, gaps, length, relative_gap
from bench.wire.observed import ObservedStep

_SAME_FIGURE = 1e-5
_FUNCTIONS = re.compile(r".*Loss$|Dropout|Identity$|Flatten$")
"""A script may call a function in place of each of these modules."""


class _SameTerms(NamedTuple):
    """Which figures agree in the calls of the loss function. Without any, outputs are suspect."""

    targets: bool = True
    loss: bool = False
    outputs: bool = False
    labels: bool = True


class _Suspect(NamedTuple):
    arm: Evidence
    name: str
    number: int
    is_too_long: bool


@dataclass(frozen=True)
class Disagreement:
    pair: Pair
    number: int
    x: ObservedStep
    y: ObservedStep
    losses: tuple[float, float]
    tolerance: float
    is_by_layer: bool = False
    """Whether this is the step in which every module was given the first script's input."""

    def explain(self) -> Cause:
        pair, x, y = self.pair, self.x, self.y
        if x.cleared_early != y.cleared_early:
            return Cause(
                "global_batch",
                f"{(pair.a if x.cleared_early else pair.b).label} clears its gradients between the "
                "micro-batches of a step, so only the last one counts. Call zero_grad() once a "
                "step.",
                step=1,
            )
        ratio = length(y.gradients) / (length(x.gradients) or math.nan)
        is_scaled = ratio > 0 and distance(x.gradients, y.gradients, ratio) <= self.tolerance
        same_loss = math.isclose(*self.losses, rel_tol=self.tolerance / 10)
        if cause := layer.other_loss_setting(pair):
            return cause
        if self.number == 1:
            if clipping.limits_differ(pair) and (self.is_by_layer or clipping.is_constant(pair)):
                return clipping.other_limit(pair)
            if is_scaled:
                loss_ratio = self.losses[1] / (self.losses[0] or math.nan)
                return scaled_gradient(pair, ratio, (x.passes, y.passes), loss_ratio)
        if not is_scaled and (cause := self.in_the_forward_pass()):
            return cause
        # The first step agreed, and what sets it apart is that its gradient is too short to clip.
        if self.number > 1 and same_loss and (clipping.limit(pair.x) or clipping.limit(pair.y)):
            return clipping.other_limit(pair)
        if is_scaled and (_has_unequal_counts(x) or _has_unequal_counts(y)):
            return self._weighting()
        return self._by_elimination(same_loss)

    def in_the_forward_pass(self) -> Cause | None:
        pair, x, y = self.pair, self.x, self.y
        # After an update the weights differ a little, and so do the outputs.
        is_exact = pair.exact and self.number == 1 and not self.is_by_layer
        close = _SAME_FIGURE if is_exact else self.tolerance / 10
        first, second = ([*map(sum, zip(*step.loss_terms, strict=True))] for step in (x, y))
        both = zip(first, second, strict=False)
        same = _SameTerms(*(math.isclose(p, q, rel_tol=close, abs_tol=close) for p, q in both))
        if not same.outputs and inputs_differ(x, y, 1.0 if pair.exact else 30.0):
            return other_inputs(pair, x.inputs[0], y.inputs[0])
        if cause := text.packed_samples_meet(pair):
            return cause
        # A fused kernel computes the loss out of sight, but its labels go through the model.
        row = None if first or second or x.labels == y.labels else text.differing_row(pair)
        if row and row.key == "labels":
            return Cause("samples", row.text, row.key, self.number)
        same_loss = math.isclose(*self.losses, rel_tol=1e-6)
        if self.is_by_layer or not (same.outputs or same_loss):
            if found := layer.first_gap(pair):
                return layer.other_output(pair, *found)
            if self.number == 1 and layer.gaps(pair) is None and (cause := self._other_layers()):
                return cause
        if not same.targets or (same.outputs and not same.labels):
            return self._other_labels(first[0], second[0])
        unreduced = pair.x.unreduced_loss or pair.y.unreduced_loss
        weighs = unreduced or any(map(_is_mean_of_means, (x, y), self.losses))
        if same.loss and same.outputs and weighs and not math.isclose(*self.losses, rel_tol=1e-7):
            return self._weighting()
        return None

    def _by_elimination(self, same_loss: bool) -> Cause:
        pair, x, y = self.pair, self.x.gradients, self.y.gradients
        apart, each = phrases.apart(distance(x, y)), gaps(x, y)
        worst, arms = max(each, key=each.__getitem__), f"{pair.b.label} and {pair.a.label}"
        is_exactly_equal = math.isclose(*self.losses, rel_tol=_SAME_FIGURE)
        if pair.ran_as_written and (is_exactly_equal or (same_loss and not pair.exact)):
            name = self._first_wrong_gradient() or worst
            return Cause(
                "backward",
                f"{arms} have the same loss, but their gradients are {apart}, from {name} "
                "back. Check what comes after it: a custom backward(), a detach(), a hook, or a "
                "change to the gradients.",
                name,
                self.number,
            )
        if self.number == 1 and layer.gaps(pair) is not None and math.isfinite(sum(self.losses)):
            return Cause(
                "layer",
                f"Every module of {arms} gives the same output, but the loss is "
                f"{self.losses[1]:.6g} against {self.losses[0]:.6g}, and the gradients are "
                f"{apart}. Compare the labels, and how the loss is computed from them.",
                "loss",
                step=1,
            )
        outputs = [sum(terms[2] for terms in step.loss_terms) for step in (self.x, self.y)]
        has_other_outputs = all(outputs) and not math.isclose(*outputs, rel_tol=self.tolerance)
        if self.number == 1 and pair.is_replayed and has_other_outputs:
            return Cause(
                "layer",
                f"From the same weights and samples, the models of {arms} give other outputs, and "
                f"the gradients are {apart}. With the same ranks and micro-batches in both, bench "
                "can name the module.",
                step=1,
            )
        problem = (
            f"in probe step {self.number} the gradients are {apart}, most of all for {worst}, and "
            f"the loss is {self.losses[0]:.6g} against {self.losses[1]:.6g}"
        )
        return unexplained(pair, problem, self.number, worst)

    def _first_wrong_gradient(self) -> str | None:
        """The backward pass reaches the last parameter first. Clipping then stretches all alike, so
        a gradient that points elsewhere says more than one of another length."""
        x, y = self.x.gradients, self.y.gradients
        least = self.tolerance * length(x) / 100
        names = [name for name in reversed(x) if x[name][0] > least]
        turned = (
            name
            for name in names
            if not y.get(name, [0])[0]
            or relative_gap(x[name], y[name], y[name][0] / x[name][0]) > self.tolerance
        )
        stretched = (n for n in names if relative_gap(x[n], y[n]) > self.tolerance)
        return next(turned, None) or next(stretched, None)

    def _other_layers(self) -> Cause | None:
        pair = self.pair
        x, y = ({name for name in s.layers if not _FUNCTIONS.match(name)} for s in (pair.x, pair.y))
        parts = [sorted(y - x), sorted(x - y)]
        if x == y:
            parts = [[*pair.unshared(seen, trained_only=False)] for seen in (pair.y, pair.x)]
        own = zip((pair.b.label, pair.a.label), parts, strict=True)
        only = ", while ".join(f"only {arm} has {phrases.listed(n)}" for arm, n in own if n)
        sentence = f"The models give other outputs for the same inputs, and {only}."
        return Cause("model", sentence, step=1) if only else None

    def _other_labels(self, x: float, y: float) -> Cause:
        a, b = self.pair.a.label, self.pair.b.label
        finding = f"For the same inputs and outputs, {b} has other labels than {a}."
        hint = "Check how they are made."
        if x != y:
            finding = f"For the same inputs, {b}'s loss counts {y:,.0f} targets and {a}'s {x:,.0f}."
            hint = "Check which labels are masked, such as those of padding or of the prompt."
        row = text.differing_row(self.pair)
        return Cause("samples", f"{finding} {row.text if row else hint}", "labels", self.number)

    def _weighting(self) -> Cause:
        pair = self.pair
        hint = "Check how the targets are weighted, and what their sum is divided by."
        for arm, step, loss in zip(pair.arms, (self.x, self.y), self.losses, strict=True):
            if _is_mean_of_means(step, loss):
                counts = [int(terms[0]) for terms in step.loss_terms]
                hint = (
                    f"{arm.label} takes a mean of means over micro-batches that have {min(counts)} "
                    f"to {max(counts)} targets. Divide their summed loss by the whole step's count "
                    "instead."
                )
        return Cause(
            "loss_weighting",
            f"The same per-target losses add up to {self.losses[1]:.6g} in {pair.b.label} and "
            f"{self.losses[0]:.6g} in {pair.a.label}. {hint}",
            "loss",
            self.number,
        )


def unexplained(pair: Pair, problem: str, step: int | None, where: str | None = None) -> Cause:
    arms = f"{pair.a.label} and {pair.b.label}"
    sentence = f"{arms} differ in none of the ways that bench knows, but they disagree: {problem}."
    return Cause("unexplained", sentence, where, step)


def other_inputs(pair: Pair, x: float, y: float) -> Cause:
    a, b = pair.a.label, pair.b.label
    finding = f"From the same positions in their data sets, {b}'s model is given other values than "
    finding += f"{a}'s."
    hint = "Check the data, and how it is tokenized, normalised or augmented."
    if x != y:
        finding = (
            f"From the same rows, {b}'s model is given {y:,.0f} tokens or values and {a}'s is "
        )
        finding += f"given {x:,.0f}."
        hint = "Check the truncation, the tokenizer and any resizing."
    row = text.differing_row(pair)
    return Cause("samples", f"{finding} {row.text if row else hint}", row.key if row else None, 1)


def scaled_gradient(
    pair: Pair, ratio: float, passes: Sequence[int], loss_ratio: float | None = None
) -> Cause:
    """`ratio` is b's gradient over a's, and `passes` are their backward passes in a step."""
    finding = f"{pair.b.label}'s gradient is {ratio:#.3g} times {pair.a.label}'s"
    suspects = [
        _Suspect(arm, name, count, math.isclose(own, count, rel_tol=0.01))
        for arm, own, micro_batches in ((pair.b, ratio, passes[1]), (pair.a, 1 / ratio, passes[0]))
        for name, count in (("accumulation count", micro_batches), ("number of ranks", arm.workers))
        if count and count > 1
        if any(math.isclose(own, n, rel_tol=0.01) for n in (count, 1 / count))
    ]
    if not suspects:
        hint = "Check how the loss is reduced and what it is divided by."
        return Cause("loss_scale", f"{finding}, in the same direction. {hint}", "loss", step=1)
    first = suspects[0]
    names = [each.name for each in suspects if each.arm is first.arm]
    # A sum over the ranks would have left the loss as it was.
    if len(names) > 1 and first.is_too_long and loss_ratio:
        names = names[:1] if math.isclose(loss_ratio, ratio, rel_tol=0.01) else names[1:]
    fix = "the loss is probably divided by it once too often"
    if first.is_too_long:
        fixes = {
            "accumulation count": "the loss is probably not divided by it",
            "number of ranks": "the ranks' gradients are probably summed, not averaged",
        }
        fix = ", or else ".join(fixes[name] for name in names)
    what = f"{first.number} is {first.arm.label}'s {' and also its '.join(names)}"
    return Cause("loss_scale", f"{finding}, and {what}: {fix}.", "loss", step=1)


def inputs_differ(x: ObservedStep, y: ObservedStep, leeway: float = 1.0) -> bool:
    """`leeway` widens the limits for inputs that were rounded to 16 bits."""
    if x.samples and sorted(x.samples) == sorted(y.samples) and x.input_shapes != y.input_shapes:
        return False  # the figures below would differ for the same samples, packed or time-first
    (count, squares, projection), (other_count, other_squares, other_projection) = (
        x.inputs,
        y.inputs,
    )
    same_size = count == other_count and math.isclose(squares, other_squares, rel_tol=1e-4 * leeway)
    same_order = abs(projection - other_projection) <= 1e-3 * leeway * math.sqrt(squares)
    return bool(count and other_count) and not (same_size and same_order)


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
