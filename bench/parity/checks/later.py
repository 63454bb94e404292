"""What happens when the scripts run as they were written, with nothing switched off."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from bench.parity import phrases
from bench.parity.checks import data, layer, update
from bench.parity.checks.explanations import unexplained
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Difference, Finding, Measured, doubt, real_causes
from bench.parity.in_step import Parting, follow, have_one_start, is_all_fp32
from bench.parity.sketches import relative_gap
from bench.wire.as_written import BETWEEN

_FAR_ON_THE_SAME_ROWS = 0.25
_FAR = 0.6
"""Another seed moves the last quarter's mean loss by less than this share of the whole mean."""
_STANDARD_ERRORS = 6
_FEWEST_LOSSES = 20


def step_by_step(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    in_step = follow(pair)
    parting = in_step.parting
    if in_step.steps:
        yield Measured(as_written_steps=in_step.steps, as_written_deviation=in_step.worst.gradient)
    if real_causes(found):
        return
    compiles = [arm.label for arm in pair.arms if arm.as_written.compiled]
    if parting and (reason := _harmless_reason(pair, parting)):
        text = f"as written, they have {reason} from step {parting.step.number}"
        yield Difference("equivalent", "as_written", text)
    elif parting and (in_step.steps or (compiles and not parting.step.x.model_draws)):
        yield _explained(pair, parting)
        return
    elif parting and _should_agree(pair, parting):
        apart = phrases.apart(parting.gaps.gradient)
        yield doubt("as_written", f"as written, their first gradients are {apart}")
    elif parting:
        yield Difference("equivalent", "as_written", "as written, they draw or round otherwise")
    if len(compiles) == 1 and in_step.steps:
        text = f"torch.compile changes no gradient of {compiles[0]}"
        if effect := in_step.worst.gradient:
            text = f"torch.compile moves the gradients of {compiles[0]} by up to "
            text += f"{phrases.share(effect)}, as rounding explains"
        yield Difference("equivalent" if effect else "identical", "compile", text)
    elif len(compiles) == 1:
        yield doubt(
            "compile",
            f"only {compiles[0]} is compiled, and compiled code can only be compared between "
            "scripts that are seeded alike and split their batches alike",
        )


def losses(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    """Unequal losses are never overruled by steps that agreed before."""
    if real_causes(found):
        return
    in_step, (first, second) = follow(pair), map(_losses, pair.arms)
    count = min(len(first), len(second))
    first, second = first[:count], second[:count]
    if count <= in_step.steps:
        return
    gaps = np.abs(first - second) / (np.abs(first).mean() or 1)
    if in_step.is_exact and in_step.steps == len(pair.steps) and not gaps[: in_step.steps].any():
        # Only the timed launches got this far, and they record too little to say why.
        jumps = np.flatnonzero(gaps > (1e-3 if is_all_fp32(pair) else 0.02))
        if len(jumps) and jumps[0] == np.flatnonzero(gaps)[0]:
            step = f"from step {jumps[0] + 1} the loss differs, too suddenly to be rounding"
            yield doubt("later_steps", f"{step}; `bench check --budget` can look that far")
    elif count >= _FEWEST_LOSSES and (means := _far_apart(pair, first, second)):
        yield doubt(
            "later_steps",
            f"by step {count} the mean loss is {means[0]:.3g} against {means[1]:.3g}, which is "
            "more than rounding or another seed explains",
        )


def _losses(arm: Evidence) -> np.ndarray:
    own = np.array([step.loss for step in arm.as_written.steps])
    return arm.timed["loss"] if len(arm.timed) > len(own) else own


def _far_apart(pair: Pair, first: np.ndarray, second: np.ndarray) -> tuple[float, float] | None:
    # A stack may report a sum where another reports a mean, and the aligned steps show that.
    x, y = (arm.probes[-1].steps[0].loss for arm in pair.arms)
    if x and y and not math.isclose(x, y, rel_tol=0.2):
        second = second * x / y
    last = slice(-max(_FEWEST_LOSSES // 2, len(first) // 4), None)
    has_same_rows = have_one_start(pair) and all(s.x.inputs == s.y.inputs for s in pair.steps)
    # Only the probes are seeded by bench, so a timed launch may have had another start.
    has_same_rows &= all(
        math.isclose(_losses(arm)[0], arm.as_written.steps[0].loss, rel_tol=1e-3)
        for arm in pair.arms
        if arm.as_written.steps
    )
    level = max(np.abs(first).mean(), np.abs(second).mean())
    noise = math.hypot(first[last].std(), second[last].std()) / math.sqrt(len(first[last]))
    limit = max(
        (_FAR_ON_THE_SAME_ROWS if has_same_rows else _FAR) * level, _STANDARD_ERRORS * noise
    )
    means = float(first[last].mean()), float(second[last].mean())
    return means if abs(means[0] - means[1]) > limit else None


def _harmless_reason(pair: Pair, parting: Parting) -> str | None:
    number, x, y = parting.step
    if number == 1 and not have_one_start(pair):
        return "other initial weights"
    if parting.part != "gradient":
        return None
    if x.inputs != y.inputs and None not in (x.inputs, y.inputs):
        return (
            None
            if _had_to_be_the_same_rows(pair, number)
            else "other rows, padding or augmentations"
        )
    if None in (x.inputs, y.inputs) and not _have_one_order(pair, number):
        return "other rows"
    if x.draws != y.draws and (pair.has_one_layout or number == 1):
        return "other random draws"
    return None


def _had_to_be_the_same_rows(pair: Pair, number: int) -> bool:
    """Within the first epoch, scripts that began with one order and draw nothing keep to it."""
    draws = {source for arm in pair.arms for source in arm.as_written.draws_in} - {"model"}
    agreed = all(step.x.inputs == step.y.inputs for step in pair.steps[: number - 1])
    return agreed and not draws and 2 < number < data.epoch_steps(pair.x)


def _have_one_order(pair: Pair, number: int) -> bool:
    x, y = pair.x.rows, pair.y.rows
    is_first_epoch = number == 1 or number < data.epoch_steps(pair.x)
    augments = "loader" in pair.a.as_written.draws_in
    return bool(x and y and x.indices == y.indices) and is_first_epoch and not augments


def _should_agree(pair: Pair, parting: Parting) -> bool:
    """Equal draws give other masks in another layout, and rows may be grouped otherwise."""
    x, y = parting.step.x, parting.step.y
    is_one_batch = pair.x.workers == pair.y.workers == x.passes == y.passes == 1
    return is_one_batch and is_all_fp32(pair) and not x.draws and not pair.a.as_written.draws_in


def _explained(pair: Pair, parting: Parting) -> Cause:
    (number, x, y), a, b = parting.step, pair.a.label, pair.b.label
    if parting.part == "change":
        return update.other_update(pair, x.change[0], y.change[0], number - 1)
    until = f"{b} and {a} agree until step {number}"
    if number == 1:
        until = f"{b} and {a} agree without torch.compile, but not as they are written, in step 1"
    if parting.part == "buffers":
        name = _departure(pair, number, "buffers")
        return Cause(
            "state",
            f"{until}, in which their buffers are {phrases.apart(parting.gaps.buffers)}"
            f"{f', first of all {name}' if name else ''}. Check for an evaluation or another "
            "forward pass in training mode.",
            name,
            number,
        )
    if x.inputs != y.inputs and None not in (x.inputs, y.inputs):
        text = f"{until}, in which their models are given other inputs from the same order of rows."
        return Cause("samples", f"{text} Check what changes or skips a batch.", step=number)
    return _in_the_gradient(pair, parting, until)


def _in_the_gradient(pair: Pair, parting: Parting, until: str) -> Cause:
    number, x, y = parting.step
    apart, tolerance = phrases.apart(parting.gaps.gradient), parting.gaps.gradient / 20
    same_loss = parting.gaps.loss < 1e-6 and (
        number > 1 or math.isclose(x.loss, y.loss, rel_tol=1e-5)
    )
    ratio = y.gradient[0] / (x.gradient[0] or math.nan)
    if place := _departure(pair, number, "activations"):
        name, is_between, part = place.partition(BETWEEN)
        what = (
            f"what {phrases.module(name)} gives {part}"
            if is_between
            else f"the output of {phrases.module(name)}"
        )
        hint = layer.settings_of(pair, name, bool(is_between))
        text = (
            f"{until}, in which {what} is the first thing to differ, and the gradients are {apart}."
        )
        return Cause("layer", f"{text} {hint}", name or part or None, number)
    if ratio > 0 and relative_gap(x.gradient, y.gradient, ratio) < tolerance:
        text = (
            f"{until}, in which the gradient of {pair.b.label} is {ratio:#.3g} times the other's."
        )
        if same_loss:
            return Cause("clipping", f"{text} Check how it is clipped or scaled.", step=number)
        hint = "Check what the loss is divided by, above all if the step has fewer micro-batches."
        return Cause("loss_scale", f"{text} {hint}", "loss", number)
    name = _departure(pair, number, "gradients") or ""
    if same_loss:
        return Cause(
            "backward",
            f"{until}, in which the losses are equal and the gradients are {apart}"
            f"{f', from {name} back' if name else ''}. Check the backward pass, and whether the "
            "gradients were cleared or changed.",
            name or None,
            number,
        )
    losses = f"the loss is {y.loss:.6g} against {x.loss:.6g}, and the gradients are {apart}"
    if number == 1:
        return Cause("layer", f"{until}: {losses}. Try another backend or version.", step=1)
    if name and not any(arm.as_written.compiled for arm in pair.arms):
        text = f"{until}, in which every module gives the same output, but {losses}."
        return Cause("layer", f"{text} Compare how the loss is computed.", "loss", number)
    return unexplained(pair, f"in step {number} {losses}", number, name or None)


def _departure(pair: Pair, step: int, part: str) -> str | None:
    """Each script was held against the experiment's first, which may be neither of these."""
    departures = [*pair.b.as_written.departures, *pair.a.as_written.departures]
    return next((each.where for each in departures if (each.step, each.part) == (step, part)), None)
