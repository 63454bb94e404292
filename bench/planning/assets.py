"""The model and data that a job needs: list, download and prepare them."""

import math
import re
from collections.abc import Iterable

from bench.cache import cache_dir
from bench.errors import BenchError, suggest
from bench.job_keys import Job
from bench.jobs.assets import Assets
from bench.planning import models
from bench.tasks.load import load_task


def missing(jobs: Iterable[Job]) -> list[str]:
    needed = (
        item
        for job in jobs
        for item in models.missing(job.recipe.model, job.recipe.pretrained)
        + load_task(job.recipe.task).missing(job)
    )
    return list(dict.fromkeys(needed))


def require_cached(jobs: Iterable[Job], why: str = "--offline") -> None:
    for job in (jobs := list(jobs)):
        models.take_from_hub_cache(job.recipe.model, job.recipe.pretrained)
    if absent := missing(jobs):
        raise BenchError(
            f"{why}, but the cache at {cache_dir()} lacks:\n"
            + "".join(f"  - {item}\n" for item in absent)
            + "Run `bench fetch` with the same --job and --set where there is a network, copy "
            "the cache here, and point BENCH_CACHE at it."
        )


def prepare(job: Job) -> Assets:
    recipe, task = job.recipe, load_task(job.recipe.task)
    task.fetch(job)
    state = models.initial_state(recipe.model, task.head(job), recipe.seed, recipe.pretrained)
    if state.max_length is not None and recipe.max_length > state.max_length:
        raise BenchError(
            f"max_length is {recipe.max_length}, but {recipe.model} has only {state.max_length} "
            f"positions. Set max_length={state.max_length} or less."
        )
    _check_groups(job, _trained_names(job, state.parameters))
    train, evaluation = task.prepare(job, state.folder)
    steps = recipe.max_steps
    if steps is None:
        assert train
        steps = math.ceil(round(recipe.epochs * train.samples / recipe.global_batch, 9)) or 1
    return Assets(state, train, evaluation, steps, task.code_digest)


class Prepared(dict[str, Assets]):
    """Stands in for `prepare`, and reads each job's files only once."""

    def __call__(self, job: Job) -> Assets:
        if (key := repr((job.recipe, job.task_settings))) not in self:
            self[key] = prepare(job)
        return self[key]


def _trained_names(job: Job, names: list[str]) -> list[str]:
    """Adds the names that LoRA's adapters may get, and refuses a target that the model lacks."""
    if not job.recipe.lora_rank:
        return names
    layers = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    for target in job.recipe.lora_targets.split(","):
        if target != "all-linear" and not any(layer.endswith(f".{target}") for layer in layers):
            kinds = {layer.rpartition(".")[2] for layer in layers}
            known = sorted(k for k in kinds if not re.search(r"(?i)norm|embed|^ln_|^w[tp]e$", k))
            raise BenchError(
                f"lora_targets: the model has no layer {target!r}. {suggest(target, known)}"
            )
    return [*names, *(f"{layer}.lora_{side}.default.weight" for layer in layers for side in "AB")]


def _check_groups(job: Job, names: list[str]) -> None:
    """A group that takes no parameter is a mistake that would otherwise never show."""
    left = names
    for group in job.recipe.parameter_groups:
        others = [name for name in left if not re.search(group.pattern, name)]
        if others == left:
            raise BenchError(
                f"parameter_groups: {group.pattern!r} matches no parameter that an earlier group "
                f"has left. Names are like {names[0]}, {names[len(names) // 2]} and {names[-1]}."
            )
        left = others
