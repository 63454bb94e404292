"""Words the causes of different work, and the reasons why scripts could not be compared.

A cause says what differs, by how much, and where to look. In its figures, `x` is the value of the
arm `a`, and `y` that of the arm `b`.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from bench import units
from bench.analysis.notes import Kind

_NAMED = 3
_OBSTACLES = {
    "no_loader": "{} takes its batches from no DataLoader, so bench could not choose its rows",
    "iterable": "{} reads an iterable or ready-batched data set, so bench could not choose its "
    "rows",
    "sharded_rows": "each rank of {} has a data set of its own, so bench could not choose its rows",
    "sliced_batch": "each rank of {} takes a slice of a shared batch, so bench could not choose "
    "its rows",
    "model_parallel": "{} splits its model in a way that the probe cannot follow (FSDP1, "
    "zero.Init, tensor or pipeline parallelism)",
    "no_backward": "{} computes its gradients without backward(), which the probe needs",
    "refused_step": "{} skips steps whose gradient is large, so its clipping was not tested",
    "resumed": "{} resumed from a checkpoint, so it did not start from its first step",
    "observer_fault": "bench's own observer failed in the probe of {}",
}


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return ", ".join(names[:_NAMED]) + more


def _apart(distance: float) -> str:
    return f"{distance:.1%} apart" if math.isfinite(distance) else "not both finite"


def _parameters(names: Sequence[str]) -> str:
    return f"{units.count(len(names), 'parameter')} ({_listed(names)})"


def _other_shapes(
    a: str, b: str, x: int, y: int, name: str, shapes: Sequence[list[int] | None]
) -> str:
    where = f"only {a if shapes[0] else b} has {name}"
    if shapes[0] and shapes[1]:
        where = f"{name} has the shape {shapes[1]} against {shapes[0]}"
    return (
        f"{b}'s model has {y:,} values and {a}'s has {x:,}: {where}. Compare their configurations."
    )


def _other_layers(a: str, b: str, x: Sequence[str], y: Sequence[str]) -> str:
    own = [f"only {label} has {_listed(names)}" for label, names in ((b, y), (a, x)) if names]
    return f"The models give other outputs for the same inputs, and {', while '.join(own)}."


def _other_batch(a: str, b: str, x: int, y: int, layouts: Sequence[tuple[int, int]] | None) -> str:
    def layout(samples: int, side: int) -> str:
        if not layouts or not math.prod(layouts[side]):
            return ""
        workers, passes = layouts[side]
        counts = units.count(workers, "rank"), f"{passes} micro-batch{'es' * (passes > 1)}"
        return f" ({' x '.join(counts)} of {samples / workers / passes:g})"

    return (
        f"A step of {b} has {y} samples{layout(y, 1)}, and one of {a} has {x}{layout(x, 0)}. Check "
        "the batch size per rank, the accumulation count and the number of ranks."
    )


def _other_step_size(a: str, b: str, x: Sequence[list[int]], y: Sequence[list[int]]) -> str:
    return (
        f"In a step, {b}'s model is given {units.count(len(y), 'input')} of shape {y[0]}, and "
        f"{a}'s {units.count(len(x), 'input')} of shape {x[0]}. Check the batch size, the sequence "
        "length, the accumulation count and the number of ranks."
    )


def _other_inputs(a: str, b: str, x: float | None, y: float | None) -> str:
    if x != y:
        return (
            f"From the same rows, {b}'s model is given {y:,.0f} tokens or values and {a}'s is "
            f"given {x:,.0f}. Check the truncation, the tokenizer and any resizing."
        )
    return (
        f"From the same positions in their data sets, {b}'s model is given other values than "
        f"{a}'s. Check the data, and how it is tokenized, normalised or augmented."
    )


def _other_labels(a: str, b: str, x: float, y: float) -> str:
    if x != y:
        return (
            f"For the same inputs, {b}'s loss counts {y:,.0f} targets and {a}'s counts {x:,.0f}. "
            f"Check which labels are masked, such as those of padding or of the prompt."
        )
    return (
        f"For the same inputs and outputs, {b} has other labels than {a}. Check how they are made."
    )


def _other_weights(
    a: str, b: str, x: Sequence[float], y: Sequence[float], names: Sequence[str]
) -> str:
    return (
        f"{b} starts from other values than {a} in {_parameters(names)}, and another seed does not "
        f"explain them. The first has a mean of {y[0]:.3g} and a standard deviation of {y[1]:.3g}, "
        f"against {x[0]:.3g} and {x[1]:.3g}. Check the checkpoint and the initialisation."
    )


def _other_dropout(a: str, b: str, x: Mapping[str, int], y: Mapping[str, int]) -> str:
    def applied(rates: Mapping[str, int]) -> str:
        each = (f"{rate} in {units.count(places, 'place')}" for rate, places in rates.items())
        return f"dropout of {' and '.join(each)}" if rates else "no dropout"

    fix = "Check the model's configuration."
    if not x or not y:
        fix = "Check that model.train() is called after loading or evaluating the model."
    return f"{b} trains with {applied(y)}, and {a} with {applied(x)}. {fix}"


def _scaled_gradient(
    a: str, b: str, ratio: float, suspects: Sequence[tuple[str, str, int, bool]]
) -> str:
    text = f"{b}'s gradient is {ratio:#.3g} times {a}'s"
    if not suspects:
        return (
            f"{text}, in the same direction. Check how the loss is reduced and what it is "
            f"divided by."
        )
    label, _, count, too_long = suspects[0]
    names = {"accumulation": "accumulation count", "workers": "number of ranks"}
    what = " and also its ".join(names[each[1]] for each in suspects)
    fix = "the loss is probably divided by it once too often"
    if too_long:
        fixes = {
            "accumulation": "the loss is probably not divided by it",
            "workers": "the ranks' gradients are probably summed, not averaged",
        }
        fix = ", or else ".join(fixes[each[1]] for each in suspects)
    return f"{text}, and {count} is {label}'s {what}: {fix}."


def _mean_of_means(
    a: str, b: str, x: float, y: float, label: str | None, counts: Sequence[int]
) -> str:
    text = f"The same per-target losses add up to {y:.6g} in {b} and {x:.6g} in {a}."
    if not label:
        return f"{text} Check how the targets are weighted, and what their sum is divided by."
    return (
        f"{text} {label} takes a mean of means over micro-batches that have {min(counts)} to "
        f"{max(counts)} targets. Divide their summed loss by the whole step's count instead."
    )


def _other_limit(a: str, b: str, x: float | None, y: float | None) -> str:
    def cut(limit: float | None) -> str:
        return "is not clipped" if limit is None else f"is cut to a norm of {limit:.3g}"

    fix = (
        "Check the limit, whether it is on the norm or on each value, and that clipping comes "
        "after the last backward pass, the all-reduce "
        "and unscale_."
    )
    if x and y and math.isclose(x, y, rel_tol=0.01):
        return f"Both clip a large gradient to a norm of {x:.3g}, but in other directions. {fix}"
    return f"A large gradient {cut(y)} in {b}, and {cut(x)} in {a}. {fix}"


def _other_update(
    a: str, b: str, x: float, y: float, step: int, classes: Sequence[Sequence[str]] | None
) -> str:
    fix = "Check the optimizer's settings, and anything else that changes the weights."
    if classes:
        fix = f"{b} uses {' and '.join(classes[1])}, and {a} uses {' and '.join(classes[0])}."
    return (
        f"For the same gradient, step {step} moves the weights by {y:.3g} in {b} and by "
        f"{x:.3g} in {a}. {fix}"
    )


def _other_rate(a: str, b: str, x: float, y: float, step: int | None, name: str | None) -> str:
    digits = 3 if abs(x - y) > 0.01 * max(x, y) else 7
    return (
        f"{f'At step {step:,}' if step else 'At some step'}, {b}'s learning "
        f"rate{f' for {name}' if name else ''} is {y:.{digits}g} "
        f"and {a}'s is {x:.{digits}g}. Check the rate, the warm-up, the schedule's length, and how "
        "often the scheduler steps."
    )


WORDING: dict[Kind, str | Callable[..., str]] = {
    # Why two probes could not be compared. These are clauses within the line that gives the parity.
    "obstacle": lambda label, name: _OBSTACLES[name].format(label),
    "unmatched": lambda names: f"no counterpart was found for {_parameters(names)}",
    "other_probe_start": "the probes did not start from the same weights; run both scripts in one "
    "experiment, or seed them",
    "batch_norm_sizes": "batch norm sees micro-batches of {x} in {a} and of {y} in {b}, so their "
    "gradients cannot agree",
    "cannot_align": "the gradients differ, but perhaps only because the scripts draw random "
    "numbers, store their rows or name their parameters differently. {problem}",
    "short_probe": lambda steps: f"the probe could compare only {units.count(steps, 'step')}",
    "resumed_script": "a launch of {label} resumed from a checkpoint",
    "script_and_runner": "a script and a runner can only be compared in their batch size, learning "
    "rate and precision",
    "gradients_apart": lambda step, distance, name, losses: (
        f"in probe step {step} the gradients are {_apart(distance)}, most of all for {name}, and "
        f"the loss is {losses[0]:.6g} against {losses[1]:.6g}"
    ),
    # Causes
    "other_recipe": "{a} and {b} were given different jobs ({difference}).",
    "other_shapes": _other_shapes,
    "other_layers": _other_layers,
    "trains_more": lambda a, b, x, y: (
        f"{a} trains {_parameters(x)} that {b} does not. Check requires_grad, and what the "
        f"optimizer is given."
    ),
    "no_optimizer": lambda label, names: (
        f"{label} computes gradients for {_parameters(names)} that no optimizer has. Add them to "
        f"the optimizer, or freeze them."
    ),
    "other_batch": _other_batch,
    "other_step_size": _other_step_size,
    "cleared_early": "{label} clears its gradients between the micro-batches of a step, so only "
    "the last one counts. Call zero_grad() once a step.",
    "ranks_share_rows": lambda label, share: (
        f"The ranks of {label} train on "
        f"{'the same rows' if share == 1 else f'{share:.0%} of the same rows'}. "
        "Give the loader a DistributedSampler, with the same seed on every rank."
    ),
    "epochs_share_order": "{label} sees its rows in the same order in every epoch. Call "
    "sampler.set_epoch(epoch) before each one.",
    "changed_samples": "{b} gives its model other samples than {a} ({problem}). Check what the "
    "runner does with step.batches.",
    "other_inputs": _other_inputs,
    "other_labels": _other_labels,
    "other_row_count": "An epoch of {b} has {y:,} rows, and one of {a} has {x:,}. Check the "
    "split, any filter, and the sampler.",
    "ends_sooner": "{a} ends after {x:,} steps, while {b} takes at least {y:,}. Check the number "
    "of epochs, and drop_last.",
    "no_shuffle": lambda a, b, x, y: (
        f"{b} reads its rows in their stored order, while {a} shuffles them. Check the sampler's "
        f"shuffle setting."
    ),
    "other_shuffle": lambda a, b, x, y: (
        f"{b} shuffles the same rows in another order than {a}, as another seed would."
    ),
    "replicas_apart": lambda label, step: (
        f"The ranks of {label} step on different "
        f"gradients{f' from step {step} on' if step else ''}, so "
        "their weights drift apart. Check that the wrapped model is the one that is called, and "
        "that the last micro-batch of a step is not under no_sync()."
    ),
    "stale": lambda label, names: (
        f"{label} does not clear the gradients of {_parameters(names)} between steps, so they "
        f"add up. Call zero_grad() after each step."
    ),
    "likely_stale": "The first step agrees, but in the second {label} has the same loss and a "
    "longer gradient. It probably does not clear its gradients between steps.",
    "other_precision": "{b} computes in {y}, and {a} in {x}.",
    "other_dtype": "{b} keeps its {what} in {y}, and {a} in {x}. Small updates are lost in 16 "
    "bits, so keep both in float32 and use autocast.",
    "other_start": "{a} and {b} start from different weights. Check what the runner does to the "
    "model in prepare.",
    "other_weights": _other_weights,
    "other_seed": lambda a, b, x, y: (
        f"{b} draws other initial values than {a} for {len(x)} of {y} parameters ({_listed(x)}), "
        f"as another seed would."
    ),
    "replicas_start_apart": "The ranks of {label} start from different weights. Seed them alike, "
    "or broadcast the first rank's.",
    "other_dropout": _other_dropout,
    "other_norm_mode": "Batch norm is in {y} mode in {b}, and in {x} mode in {a}. Check that "
    "model.train() is called after evaluating the model.",
    "dropout_differs": "{a} and {b} agree without dropout, and differ from their first step with "
    "it. One of them probably leaves the model in eval mode.",
    "scaled_gradient": _scaled_gradient,
    "mean_of_means": _mean_of_means,
    "unequal_weights": "{label} weighs some micro-batches' losses {spread:.3g} times as much as "
    "others, as a mean of means does. step.loss is already divided by the whole step's count.",
    "other_limit": _other_limit,
    "misplaced_clipping": "{label} does not clip the whole gradient as the job says ({problem}).",
    "early_clipping": "At probe step {step}, the gradient of {label} is already below the limit "
    "when it is measured. It is probably clipped before the all-reduce, or for each micro-batch.",
    "other_setting": lambda a, b, x, y, key, names: (
        f"{b}'s optimizer has {key}={y} and {a}'s has "
        f"{key}={x}{f', for {_parameters(names)}' if names else ''}."
    ),
    "other_update": _other_update,
    "other_rate": _other_rate,
    "not_finite": "The loss or the gradient of {label} is not finite in probe step {step}. Look "
    "for a division by zero or an overflow.",
    "no_gradient": "The optimizer of {label} receives no gradient, so it learns nothing. Check "
    "that zero_grad() does not come between backward() and step().",
    "left_in_eval": "{label} is still in evaluation mode when its second epoch begins. Call "
    "model.train() after evaluating.",
    "with_replacement": "Only {label} draws rows with replacement, so an epoch of it repeats "
    "some rows and misses others.",
    "other_length": "{b} is set to train for {y:,} steps, and {a} for {x:,}. Check the number of "
    "epochs or steps, and drop_last.",
    "unexplained": "{a} and {b} differ in none of the ways that bench knows, but they disagree: "
    "{problem}.",
}
