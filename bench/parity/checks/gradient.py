"""The gradients that the optimizers received, in one script and in two aligned ones."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench import units
from bench.parity import phrases
from bench.parity.checks import clipping, data, randomness, rounding, update
from bench.parity.checks.explanations import Disagreement, inputs_differ, other_inputs
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import (
    Cause,
    Difference,
    Finding,
    Measured,
    NotChecked,
    doubt,
    real_causes,
)
from bench.parity.in_step import follow, is_all_fp32
from bench.parity.norms import FP32_TOLERANCE, OTHER_ROUNDING_TOLERANCE
from bench.parity.obstacles import Obstacle, obstacles
from bench.parity.sketches import distance, length

_CHANGE_THE_GRADIENT = {"model", "trainable_parameters", "gradient_sync", "global_batch"}
_CHANGE_LATER_STEPS = {"optimizer", "learning_rate", "stale_gradients"}
_LATER_TOLERANCE = 0.02
"""After an update, rounding has moved the weights apart, and an activation may flip."""
_GROWTH = 50
"""In a sensitive model, a deviation grows by up to this factor in a step without any fault."""


class _Agreement(NamedTuple):
    steps: int
    deviation: float
    """The largest relative distance between two gradients."""
    cause: Cause | None


def not_finite(arm: Evidence) -> Cause | None:
    # The last aligned step's loss was enlarged, so an overflow there is the probe's doing.
    aligned = arm.probes[-1].steps[:-1] if arm.seen.steps else []
    series = (
        [(each.loss + each.gradient_norm, each.skipped) for each in aligned],
        [(each.loss + each.gradient[0], each.skipped) for each in arm.as_written.steps],
    )
    for steps in series:
        for number, (total, is_skipped) in enumerate(steps, 1):
            if not math.isfinite(total) and not is_skipped:
                text = f"The loss or the gradient of {arm.label} is not finite in step {number}."
                text += " Look for a division by zero or an overflow."
                return Cause("unexplained", text, step=number, is_fatal=True)
    return None


def none_received(arm: Evidence) -> Cause | None:
    if not arm.seen.steps or any(length(step.gradients) for step in arm.seen.steps):
        return None
    return Cause(
        "optimizer",
        f"The optimizer of {arm.label} receives no gradient, so it learns nothing. Check that "
        "zero_grad() does not come between backward() and step().",
        step=1,
        is_fatal=True,
    )


def replicas_apart(arm: Evidence) -> Cause | None:
    step = arm.seen.gradients_apart_at or arm.as_written.gradients_apart_at
    name = arm.seen.apart_in or arm.as_written.apart_in
    if step or False in (arm.replicas_agree, *(probe.replicas_agree for probe in arm.probes)):
        return Cause(
            "gradient_sync",
            f"The ranks of {arm.label} step on different gradients"
            f"{f' from step {step} on' if step else ''}{f', as for {name}' if name else ''}, so "
            "their weights drift apart. Check that the wrapped model is the one that is called, "
            "that the wrapper leaves out no parameter, and that the last micro-batch of a step is "
            "not under no_sync().",
            name,
            step=step,
            is_fatal=True,
            only_explains=not step,
        )
    if arm.seen.starts_apart:
        return Cause(
            "initial_weights",
            f"The ranks of {arm.label} start from different weights. Seed them alike, or broadcast "
            "the first rank's.",
        )
    return None


def never_cleared(arm: Evidence) -> Cause | None:
    for number, step in enumerate(arm.seen.steps, 1):
        if step.stale:
            text = f"{arm.label} does not clear the gradients of {phrases.parameters(step.stale)} "
            text += "between steps, so they add up. Call zero_grad() after each step."
            return Cause("stale_gradients", text, step.stale[0], number)
    return None


def aligned_steps(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    known = real_causes(found)
    kinds = {cause.kind for cause in known}
    if kinds & _CHANGE_THE_GRADIENT or (
        "train_mode" in kinds and pair.x.batch_norm != pair.y.batch_norm
    ):
        return
    is_rounded = pair.ran_as_written and not is_all_fp32(pair)
    rounded = [*rounding.own_precision(pair)] if is_rounded else []
    fault_by_layer = next(iter(real_causes(rounded)), None)
    # In 16 bits only that step can judge the gradients' directions.
    is_judged = not pair.exact and any(isinstance(each, Cause | Measured) for each in rounded)
    agreement = _compare(pair, bool(kinds & _CHANGE_LATER_STEPS), is_judged)
    if fault_by_layer and not (agreement.cause and pair.exact):
        agreement = agreement._replace(cause=fault_by_layer)
    doubts = _doubts(pair, agreement, bool(known))
    if not doubts and not agreement.cause:
        doubts = [each for each in rounded if isinstance(each, NotChecked) and each.is_a_doubt]
    if doubts:
        if not (pair.ran_as_written and follow(pair).is_proof):
            yield from doubts
        return
    if agreement.cause and not _may_follow(agreement.cause, known):
        yield agreement.cause
    if not agreement.cause:  # beside a real cause, a gap may be more than rounding
        yield from (each for each in rounded if not (known and isinstance(each, Difference)))
    if pair.exact:
        yield Measured(agreement.steps, agreement.deviation)
    else:
        yield Measured(agreement.steps, None, None if is_judged else agreement.deviation)


def _compare(pair: Pair, only_first_step: bool, skips_directions: bool) -> _Agreement:
    """`only_first_step` is for scripts that are known to update their weights differently."""
    figures = (arm.probes[-1].steps for arm in pair.arms)
    compared, deviation = 0, 0.0
    for index, (first, second) in enumerate(zip(*figures, strict=False)):
        if first.skipped or second.skipped or (index and only_first_step):
            break
        tolerance = OTHER_ROUNDING_TOLERANCE
        if pair.exact:
            later = min(max(_LATER_TOLERANCE, _GROWTH * deviation), tolerance)
            tolerance = later if index else FP32_TOLERANCE
        x, y = pair.x.steps[index], pair.y.steps[index]
        apart = distance(x.gradients, y.gradients)
        compared, deviation = index + 1, max(apart, deviation)
        if not apart <= tolerance:
            if first.samples and second.samples and first.samples != second.samples:
                return _Agreement(compared, deviation, data.other_aligned_batch(pair, index))
            if skips_directions:
                continue
            step = Disagreement(pair, compared, x, y, (first.loss, second.loss), tolerance)
            return _Agreement(compared, deviation, step.explain())
        is_blurred = skips_directions and not index and rounding.can_underflow(pair)
        tolerance = max(_LATER_TOLERANCE, tolerance)
        if not is_blurred and (cause := update.in_aligned_step(pair, index, tolerance)):
            return _Agreement(compared, deviation, cause)
    last = clipping.other_limit(pair) if clipping.limits_differ(pair) else _other_values(pair)
    if not last and not only_first_step and pair.exact:
        last = _with_stirred_weights(pair)
    return _Agreement(compared, deviation, last)


def _with_stirred_weights(pair: Pair) -> Cause | None:
    x, y = pair.x.stirred, pair.y.stirred
    if not x or not y or not distance(x.step.gradients, y.step.gradients) > FP32_TOLERANCE:
        return None
    return Disagreement(pair, 1, x.step, y.step, (x.loss, y.loss), FP32_TOLERANCE).explain()


def _other_values(pair: Pair) -> Cause | None:
    """A normalisation layer can hide inputs of another scale from the gradient."""
    steps = [*zip(pair.x.steps, pair.y.steps, strict=False)]
    if pair.is_replayed:  # its inputs can only differ in their layout
        return None
    if pair.exact and all(x.inputs[0] == y.inputs[0] and inputs_differ(x, y) for x, y in steps):
        return other_inputs(pair, 0, 0)
    return None


def _may_follow(cause: Cause, known: list[Cause]) -> bool:
    if cause.kind == "unexplained" or any(each.is_fatal for each in known):
        return bool(known)
    if cause.kind in ("layer", "backward", "precision"):
        is_later = (cause.step or 1) > 1
        return any(is_later or each.kind == "precision" for each in known)
    if cause.kind not in ("optimizer", "learning_rate"):
        return False
    rates = (each.step or 0 for each in known if each.kind == "learning_rate")
    has_another_rate = any(step <= (cause.step or 0) for step in rates)
    return has_another_rate or any(each.kind == "precision" for each in known)


def _doubts(pair: Pair, agreement: _Agreement, differ_anyway: bool) -> list[NotChecked]:
    """Says why the comparison of the gradients proves nothing, if that is so."""
    found = [*obstacles(pair)]
    reasons = [each.text for each in found]
    if cause := agreement.cause:
        unaligned = (
            "the gradients differ, but perhaps only because the scripts draw random numbers, store "
            f"their rows or name their parameters differently. {cause.text}"
        )
        if not _survives_the_replay(cause, pair):
            unaligned = (
                "the gradients differ, but perhaps only because a script uses more of its batch "
                "than bench could replay: the model's arguments, and the targets of torch's loss "
                "functions"
            )
        reasons = [] if _is_safe_to_name(cause, pair, found) else reasons or [unaligned]
    elif agreement.steps < 2 and not differ_anyway:
        reasons = reasons or [
            f"the probe could compare only {units.count(agreement.steps, 'step')}"
        ]
    else:
        hide_a_fault = ["resumed", "rearranged", "peers"]
        if not all(arm.as_written.samples for arm in pair.arms):
            hide_a_fault.append("sharded_rows")
        reasons = [each.text for each in found if each.name in hide_a_fault]
    return [doubt("gradients", each) for each in reasons]


def _is_safe_to_name(cause: Cause, pair: Pair, found: list[Obstacle]) -> bool:
    """Whether a disagreement is the scripts' own, and not due to what the probe could not align."""
    x, y = both = pair.x, pair.y
    by_loader = all(seen.counts_samples is not False and not seen.samples_per_pass for seen in both)
    if cause.kind == "global_batch" and by_loader:
        return True
    if cause.kind == "samples" and any(each.rows and each.rows.search_gave_up for each in both):
        return False
    if not _survives_the_replay(cause, pair):
        return False
    rows_only = all(each.name in ("no_loader", "iterable", "unrepeatable") for each in found)
    same_inputs = all(
        p.inputs[0] and math.isclose(p.inputs[2], q.inputs[2], rel_tol=1e-6)
        for p, q in zip(x.steps, y.steps, strict=False)
    )
    # A row keeps its fingerprint if only the special tokens at its ends are others.
    same_rows = [s.x.inputs and s.x.inputs == s.y.inputs and not s.x.draws for s in pair.steps[:3]]
    is_undrawn = not any(arm.as_written.draws_in for arm in pair.arms)
    same_inputs |= bool(same_rows) and all(same_rows) and is_undrawn and cause.kind == "samples"
    if found and not (rows_only and same_inputs):
        return False
    if cause.kind in ("unexplained", "samples", "model", "layer") and randomness.may_explain(pair):
        return False
    guessed = x.matched_by_order or y.matched_by_order
    return not (guessed and cause.kind in ("unexplained", "model", "layer", "backward"))


def _survives_the_replay(cause: Cause, pair: Pair) -> bool:
    """A replay at the model misses masks, weights and counts that the script applies around it."""
    replays = [s.replayed for s in (pair.x, pair.y) if s.replayed and s.replayed.place == "model"]
    if not replays or cause.kind in ("backward", "clipping", "optimizer", "learning_rate"):
        return True
    if pair.x.has_more_inputs or pair.y.has_more_inputs:
        return False
    if cause.kind in ("loss_scale", "loss_weighting"):
        is_weighed_by_hand = pair.x.unreduced_loss or pair.y.unreduced_loss
        return not is_weighed_by_hand and not any(each.changed_counts for each in replays)
    is_in_the_model = cause.kind in ("layer", "model", "precision") and cause.where != "loss"
    # A further term of the loss may use data that was not replaced, but these terms do not.
    x, y = (sum(terms[1] for terms in seen.steps[0].loss_terms) for seen in (pair.x, pair.y))
    has_same_labels = pair.x.steps[0].labels == pair.y.steps[0].labels
    has_other_terms = bool(x and y) and has_same_labels and not math.isclose(x, y, rel_tol=1e-5)
    return is_in_the_model or has_other_terms
