"""The model: its parameters, their precision and initial values, and its training mode."""

import math
from collections.abc import Iterator, Mapping, Sequence

from bench import units
from bench.parity import phrases
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, real_causes
from bench.parity.in_step import follow
from bench.parity.obstacles import obstacles
from bench.parity.sketches import same_values
from bench.wire.observed import Parameter

_SIGMAS = 6
"""Among hundreds of parameters, another seed moves no statistic by this many standard errors."""
_RELATED = 0.95
"""The cosine from which sixteen sampled values are a changed copy, and not a new random draw."""
_CALL_TRAIN = "Call model.train() after evaluating."


def left_in_eval(arm: Evidence) -> Cause | None:
    seen, steps = arm.seen, arm.as_written.steps
    if not (seen.dropout or seen.batch_norm == "training"):
        return None
    # A script that freezes a few layers on purpose has the others go on drawing their masks.
    for number, step in enumerate(steps, 1):
        if steps[0].in_eval_mode is None and step.in_eval_mode and not step.model_draws:
            name = phrases.module(step.in_eval_mode)
            text = f"From step {number}, {arm.label} trains with {name} in evaluation mode."
            return Cause("train_mode", f"{text} {_CALL_TRAIN}", step.in_eval_mode, number)
    if number := arm.left_in_eval_at or 0:
        text = f"From step {number}, {arm.label} trains in evaluation mode. {_CALL_TRAIN}"
        return Cause("train_mode", text, step=number)
    if seen.left_in_eval:
        text = f"{arm.label} is still in evaluation mode when its second epoch begins."
        return Cause("train_mode", f"{text} {_CALL_TRAIN}")
    return None


def stale_autocast(arm: Evidence) -> Cause | None:
    if not (name := arm.as_written.stale_cast):
        return None
    return Cause(
        "precision",
        f"{arm.label} updates its weights inside an autocast region, whose cache goes on serving "
        f"the old copy of {name} and of the other weights. Enter autocast for each forward "
        "pass, or give it cache_enabled=False.",
        name,
        step=2,
    )


def later_mode(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    if any(cause.kind in ("train_mode", "model") for cause in real_causes(found)):
        return
    start = pair.steps[:3]
    both_draw = all(step.x.model_draws and step.y.model_draws for step in start)
    for number, x, y in pair.steps:
        changed = (
            x.in_eval_mode != start[0].x.in_eval_mode,
            y.in_eval_mode != start[0].y.in_eval_mode,
        )
        if changed[0] != changed[1]:
            arm, step, first = (pair.a, x, start[0].x) if changed[0] else (pair.b, y, start[0].y)
            name = first.in_eval_mode or step.in_eval_mode or ""
            mode = "evaluation" if step.in_eval_mode and not first.in_eval_mode else "another"
            text = (
                f"In step {number}, only {arm.label} has put {phrases.module(name)} in {mode} mode."
            )
            yield Cause(
                "train_mode", f"{text} Check its calls of train() and eval().", name, number
            )
            return
        if both_draw and pair.x.dropout and x.model_draws != y.model_draws:
            arm = pair.b if x.model_draws else pair.a
            text = f"From step {number}, {arm.label} draws no dropout masks. {_CALL_TRAIN}"
            yield Cause("train_mode", text, step=number)
            return


def dropout_places(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Dropout is off in the aligned steps, but what it would have been applied to is known."""
    x, y = pair.x.steps[0], pair.y.steps[0]
    is_comparable = x.input_shapes == y.input_shapes and x.inputs == y.inputs
    is_comparable &= pair.x.tensor_parallel == pair.y.tensor_parallel
    is_comparable &= not any(each.name == "other_start" for each in obstacles(pair))
    if real_causes(found) or not is_comparable or len(x.dropout_inputs) != len(y.dropout_inputs):
        return
    for first, second in zip(x.dropout_inputs, y.dropout_inputs, strict=True):
        if pair.x.dropout and not math.isclose(first, second, rel_tol=0.01 if pair.exact else 0.1):
            yield Cause(
                "train_mode",
                f"{pair.b.label} applies dropout to a tensor of norm {second:.3g}, and "
                f"{pair.a.label} to one of {first:.3g}. Check where in the model it is applied.",
                step=1,
            )
            return


def structure(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    if cause := _other_shapes(pair):
        yield cause
        return
    for side, arms in enumerate((pair.arms, pair.arms[::-1])):
        # One that has a gradient but no optimizer is that script's own fault.
        names = [
            name
            for name, both in pair.shared.items()
            if both[side].has_gradient and both[side].group is not None and both[1 - side].frozen
        ]
        if names:
            yield trains_more(*arms, names)
    yield from _initial_weights(pair)
    yield from _first_mode(pair)


def trains_more(more: Evidence, less: Evidence, names: Sequence[str]) -> Cause:
    return Cause(
        "trainable_parameters",
        f"{more.label} trains {phrases.parameters(names)} that {less.label} does not. Check "
        "requires_grad, and what the optimizer is given.",
        names[0],
    )


def precision(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    a, b = pair.arms
    trained = [both for both in pair.shared.values() if both[0].has_gradient]
    kinds: dict[str, Sequence[str | None]] = {
        "weights": ["+".join(sorted({both[side].dtype for both in trained})) for side in (0, 1)],
        "optimizer's state": [pair.x.state_dtype, pair.y.state_dtype],
    }
    for what, (first, second) in kinds.items() if pair.shows_parameters else ():
        if first and second and first != second:
            advice = "Keep both in float32."
            if "16" in first + second:
                advice = (
                    "Small updates are lost in 16 bits, so keep both in float32 and use autocast."
                )
            yield Cause(
                "precision",
                f"{b.label} keeps its {what} in {second}, and {a.label} in {first}. {advice}",
                # A candidate that only rounds less than its baseline drops none of the work.
                harmless=second == "float32" and pair.ran_as_written,
            )
            return
    if a.precision and b.precision and a.precision != b.precision:
        text = f"{b.label} computes in {b.precision}, and {a.label} in {a.precision}."
        yield Cause("precision", text, harmless=True, only_explains=pair.has_recipes)


def _other_shapes(pair: Pair) -> Cause | None:
    """Equal counts of values may be one model in two layouts, such as a fused projection."""
    a, b, both = pair.a.label, pair.b.label, (pair.x, pair.y)
    odd = [pair.unshared(seen) for seen in both]
    if not all(seen.parameters for seen in both) or _values(odd[0]) == _values(odd[1]):
        return None
    name = next(iter(odd[1] or odd[0]))
    first, second = (seen.parameters.get(name) for seen in both)
    where = f"only {a if first else b} has {name}"
    if first and second:
        where = f"{name} has the shape {second.shape} against {first.shape}"
    return Cause(
        "model",
        f"{b}'s model has {_values(pair.y.parameters):,} values and {a}'s has "
        f"{_values(pair.x.parameters):,}: {where}. Compare their configurations.",
        name,
    )


def _values(parameters: Mapping[str, Parameter]) -> int:
    return sum(math.prod(each.shape) for each in parameters.values())


def _initial_weights(pair: Pair) -> Iterator[Cause]:
    a, b = pair.a.label, pair.b.label
    changed = {name: both for name, both in pair.shared.items() if not same_values(*both)}
    if (names := pair.rearranged) and not follow(pair).steps and pair.steps:
        _, x, y = pair.steps[0]
        if (x.inputs, x.draws) == (y.inputs, y.draws) and len(names) == len(changed):
            yield Cause(
                "initial_weights",
                f"{b} starts from the values of {a} in another order, in "
                f"{phrases.parameters(names)}, and computes something else from them. Check how "
                "the checkpoint is converted.",
                names[0],
            )
    changed = {name: both for name, both in changed.items() if name not in names}
    if unlike := [name for name, both in changed.items() if not _is_another_draw(*both)]:
        (mean_a, spread_a), (mean_b, spread_b) = (p.initial[:2] for p in changed[unlike[0]])
        yield Cause(
            "initial_weights",
            f"{b} starts from other values than {a} in {phrases.parameters(unlike)}, and another "
            f"seed does not explain them. The first has a mean of {mean_b:.3g} and a standard "
            f"deviation of {spread_b:.3g}, against {mean_a:.3g} and {spread_a:.3g}. Check the "
            "checkpoint and the initialisation.",
            unlike[0],
        )
    elif changed:
        yield Cause(
            "initial_weights",
            f"{b} draws other initial values than {a} for {len(changed)} of {len(pair.shared)} "
            f"parameters ({phrases.listed([*changed])}), as another seed would.",
            harmless=True,
        )


def _first_mode(pair: Pair) -> Iterator[Cause]:
    def applied(rates: Mapping[str, int]) -> str:
        each = (f"{rate} in {units.count(places, 'place')}" for rate, places in rates.items())
        return f"dropout of {' and '.join(each)}" if rates else "no dropout"

    a, b, x, y = pair.a.label, pair.b.label, pair.x, pair.y
    fix = "Check that model.train() is called after loading or evaluating the model."
    idle = [{step.drops_without_gradient for step in seen.steps} for seen in (x, y)]
    if pair.ran_as_written and idle in ([{True}, {False}], [{False}, {True}]):
        text = f"In each step, only {a if True in idle[0] else b} has dropout on in a pass without "
        text += "gradients. Call eval() on a teacher or a reference model."
        yield Cause("train_mode", text, step=1)
    elif x.dropout != y.dropout and x.layers and y.layers and not _drop_alike(pair):
        fix = "Check the model's configuration." if x.dropout and y.dropout else fix
        text = f"{b} trains with {applied(y.dropout)}, and {a} with {applied(x.dropout)}."
        yield Cause("train_mode", f"{text} {fix}", step=1)
    elif x.batch_norm and y.batch_norm and x.batch_norm != y.batch_norm:
        text = f"Batch norm is in {y.batch_norm} mode in {b}, and in {x.batch_norm} mode in {a}."
        yield Cause("train_mode", f"{text} {fix}", step=1)


def _drop_alike(pair: Pair) -> bool:
    """One dropout module may be called where another script has two."""
    first, second = (len(seen.steps[0].dropout_inputs) for seen in (pair.x, pair.y))
    in_attention = {
        seen.settings.get("attention", {}).get("dropout_p") for seen in (pair.x, pair.y)
    }
    same_rates = pair.x.dropout.keys() == pair.y.dropout.keys() and len(in_attention) == 1
    same_calls = same_rates and first == second > 0
    return same_calls or follow(pair).is_proof


def _is_another_draw(a: Parameter, b: Parameter) -> bool:
    """Whether both look like independent draws from one distribution."""
    (mean_a, spread_a, *first), (mean_b, spread_b, *second) = a.initial, b.initial
    count = math.prod(a.shape)
    if count == 1:
        return True
    if not spread_a or not spread_b:
        return False
    error = _SIGMAS / math.sqrt(count)
    centred = [x - mean_a for x in first], [y - mean_b for y in second]
    lengths = math.hypot(*centred[0]) * math.hypot(*centred[1])
    cosine = sum(x * y for x, y in zip(*centred, strict=True)) / (lengths or 1)
    return (
        abs(math.log(spread_a / spread_b)) <= error * (1 if count >= 16 else 3)
        and (count < 16 or abs(mean_a - mean_b) <= 1.5 * error * max(spread_a, spread_b))
        and (count < 16 or cosine < _RELATED)
    )
