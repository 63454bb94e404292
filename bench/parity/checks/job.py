"""What the arms declare: their recipes and their settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bench.parity.checks import data, update
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, CauseKind, Difference, Finding, against, doubt

_KINDS: dict[CauseKind, tuple[str, ...]] = {
    "model": ("model", "task", "lora_"),
    "global_batch": ("global_batch",),
    "sample_order": ("seed",),
    "initial_weights": ("pretrained",),
    "train_mode": ("dropout",),
    "clipping": ("max_grad_norm",),
    "optimizer": ("optimizer", "adam_", "weight_decay", "parameter_groups"),
    "learning_rate": ("learning_rate", "warmup_", "schedule"),
}
"""By the start of the key. Every other key of the recipe changes the samples."""
_LOGGED = ("job", "global_batch", "steps", "workers", "precision", "padding", "machine")


def recipe(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    for each in recipe_differences(pair):
        kinds = (kind for kind, starts in _KINDS.items() if each.key.startswith(starts))
        text = f"{pair.a.label} and {pair.b.label} were given different jobs ({each.text})."
        yield each
        yield Cause(next(kinds, "samples"), text, only_explains=True)


def recipe_differences(pair: Pair) -> Iterator[Difference]:
    for key in _changed(pair.a.recipe, pair.b.recipe):
        first, second = (arm.recipe_as_typed.get(key, arm.recipe[key]) for arm in pair.arms)
        if first != second:
            yield against("different", key, first, second)
        elif not _is_read_otherwise(pair, key):
            yield Difference("different", key, f"{key}: the contents of {first} differ")


def settings(pair: Pair, found: Sequence[Finding]) -> Iterator[Difference]:
    if pair.has_recipes or pair.shows_parameters:
        yield from setting_differences(pair)
    steps = len(pair.a.timed), len(pair.b.timed)
    if pair.has_recipes and (pair.a.stopped_early or pair.b.stopped_early) and len(set(steps)) > 1:
        text = f"stopped early, at step {steps[0]} against {steps[1]}"
        yield Difference("equivalent", "steps", text)


def setting_differences(pair: Pair) -> Iterator[Difference]:
    unset = {
        key: "unset" for key in {**pair.a.settings, **pair.b.settings} if key.startswith("env.")
    }
    first, second = ({**unset, **arm.settings} for arm in pair.arms)
    for key in _changed(first, second):
        yield against("equivalent", key, first[key], second[key])


def batch_and_rate(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Finds the differences that show even if the arms' probes cannot be compared."""
    if not (pair.a.probes and pair.b.probes):
        return
    first, second = pair.a.global_batch, pair.b.global_batch
    if first and second and first != second:
        yield data.other_batch(pair, first, second)
        return
    for step, (x, y) in enumerate(zip(*map(_rates, pair.arms), strict=False), 1):
        if not update.same_rate(x, y):
            yield update.other_rate(pair, x, y, step)
            return


def logs(pair: Pair) -> Iterator[Finding]:
    yield doubt("gradients", "a log holds no evidence of the samples or gradients")
    for key in _LOGGED:
        first, second = pair.a.summary.get(key), pair.b.summary.get(key)
        if first != second and None not in (first, second):
            yield against("unknown", key, first, second)


def _changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [key for key in a if key in b and a[key] != b[key]]


def _is_read_otherwise(pair: Pair, key: str) -> bool:
    """Whether data differs only because another setting cuts it short or leaves it unread."""
    limit = {"data.train": "max_train_examples", "data.eval": "max_eval_examples"}.get(key)
    is_cut = limit in _changed(pair.a.recipe_as_typed, pair.b.recipe_as_typed)
    return is_cut or not (pair.a.recipe[key] and pair.b.recipe[key])


def _rates(arm: Evidence) -> list[float]:
    """bench's own loop takes its probe without a warm-up, so only observed rates are real."""
    timed: list[float] = arm.timed["learning_rate"].tolist()
    return timed or [max(filter(None, step.learning_rates), default=0.0) for step in arm.seen.steps]
