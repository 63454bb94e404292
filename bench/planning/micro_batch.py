"""Choose the micro-batch for `micro_batch=auto`: measured on a GPU, and estimated on a CPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.errors import BenchError
from bench.job_keys import Job
from bench.launch.environment import Environment
from bench.planning.memory import GPU_CONTEXT_BYTES, LOCKSTEP_MARGIN
from bench.planning.models import read_config
from bench.store.schema import Host
from bench.tasks.load import load_task

_USABLE_SHARE = 0.85
"""The rest is left for fragmentation, which batches of changing length cause."""
_LARGEST_ON_A_CPU = 12
"""Beyond this, padding to the longest window costs more than the larger batch gains."""
_LARGEST_FOR_A_WIDE_MODEL_ON_A_CPU = 4
"""A core is busy enough with that, and smaller micro-batches pad less."""
_MOST_SORTED_POSITIONS = 24 * 512
"""A GPU's limit, since sorting by length saves padding only among several micro-batches."""


@dataclass(frozen=True)
class Demand:
    """An arm whose micro-batch is still to be chosen. Its other settings are resolved."""

    label: str
    job: Job
    environment: Environment
    workers: int
    ranks_per_host: int
    sharded_parts: Collection[str] = ()

    @property
    def sizes(self) -> list[int]:
        """Those that divide the samples of one rank in one step."""
        share = self.job.recipe.global_batch // self.workers
        return [size for size in range(1, min(share, 4096) + 1) if share % size == 0]


@dataclass(frozen=True)
class Trial:
    """What a job's model takes in fp32, on any stack."""

    pass_bytes: Sequence[int]
    """A forward and backward pass at each size, without the weights and their gradients."""
    weights_bytes: int
    trained_bytes: int
    layer_bytes: int
    """About one layer and the embeddings, with their gradients."""

    def state_bytes(self, demand: Demand) -> int:
        """Returns what one of the arm's ranks holds, whatever the micro-batch."""
        # Adam's two moments, the stack's copy of the gradients, and an unfused update's temporary.
        optimizer_copies = 3 if demand.job.values()["fused_optimizer"] else 4
        parts = {
            "weights": self.weights_bytes,
            "gradients": self.trained_bytes,
            "optimizer": optimizer_copies * self.trained_bytes,
        }
        sharded = sum(size for part, size in parts.items() if part in demand.sharded_parts)
        # A rank gathers the layer that it computes, and the next one.
        gathered = 2 * self.layer_bytes if "weights" in demand.sharded_parts else 0
        return sum(parts.values()) - sharded + min(sharded, sharded // demand.workers + gathered)


def choose(
    demands: Sequence[Demand], host: Host, arms_at_once: int, warn: Callable[[str], None]
) -> list[int]:
    """Gives each arm the largest size that divides its own share and fits every arm.

    Arms with equal shares thus get equal sizes, and no point of a sweep holds the others back.
    """
    sizes = sorted({size for demand in demands for size in demand.sizes})
    if host.gpus:
        limits = _limits_on_a_gpu(demands, sizes, host, arms_at_once, warn)
    else:
        limits = [_limit_on_a_cpu(demand, sizes, host) for demand in demands]
    if too_large := [each.label for each, limit in zip(demands, limits, strict=True) if not limit]:
        warn(
            f"Even one sample may not fit in memory for {', '.join(too_large)}, so "
            "micro_batch=auto gives every arm 1. Shard the model over more workers, as with "
            "deepspeed:stage=3, set gradient_checkpointing or lora_rank, or set micro_batch."
        )
    largest = max(1, min(limits))
    return [max(size for size in each.sizes if size <= largest) for each in demands]


def _limits_on_a_gpu(
    demands: Sequence[Demand],
    sizes: list[int],
    host: Host,
    arms_at_once: int,
    warn: Callable[[str], None],
) -> list[int]:
    card = min(gpu.memory_bytes for gpu in host.gpus)
    alone = int(_USABLE_SHARE * card) - GPU_CONTEXT_BYTES
    together = int(card / LOCKSTEP_MARGIN / arms_at_once) - GPU_CONTEXT_BYTES
    trials: dict[tuple[str, str], Trial] = {}
    limits = []
    for demand in demands:
        job, own = demand.job, sizes
        if job.execution.padding == "longest" and job.execution.sort_by_length:
            most = max(1, _MOST_SORTED_POSITIONS // job.recipe.max_length)
            own = [size for size in sizes if size <= most]
        # Stacks and worker counts differ in their state, and little in what a pass takes.
        if (key := (demand.environment.python, str(job.values()))) not in trials:
            trials[key] = _measured(demand, own, alone, warn)
        limit = _largest(trials[key], demand, own, alone)
        if arms_at_once > 1:
            # Where the arms cannot share the card at any size, they will run one after another.
            limit = _largest(trials[key], demand, own, together) or limit
        limits.append(limit)
    return limits


def _limit_on_a_cpu(demand: Demand, sizes: list[int], host: Host) -> int:
    wide = _width(read_config(demand.job.recipe.model)) >= 512
    most = _LARGEST_FOR_A_WIDE_MODEL_ON_A_CPU if wide else _LARGEST_ON_A_CPU
    room = int(_USABLE_SHARE * host.usable_memory_bytes / demand.ranks_per_host)
    return min(most, _largest(_estimated(demand.job, sizes), demand, sizes, room))


def _largest(trial: Trial, demand: Demand, sizes: list[int], room_bytes: int) -> int:
    """Returns 0 if no size fits."""
    left = room_bytes - trial.state_bytes(demand)
    passes = zip(sizes, trial.pass_bytes, strict=False)
    return max((size for size, needed in passes if needed <= left), default=0)


def _measured(
    demand: Demand, sizes: list[int], limit_bytes: int, warn: Callable[[str], None]
) -> Trial:
    job = demand.job
    arguments: list[Any] = [read_config(job.recipe.model), load_task(job.recipe.task).model_class]
    arguments += [job.values(), sizes, limit_bytes, "cuda"]
    try:
        return Trial(**demand.environment.ask("bench.worker.memory_trial:measure", arguments))
    except BenchError as error:
        warn(
            f"bench could not measure which micro-batch fits the GPU ({error}), so it made a "
            "cautious estimate. A larger micro_batch may be faster."
        )
        return _estimated(job, sizes)


def _estimated(job: Job, sizes: list[int]) -> Trial:
    """A cautious estimate, for fp32, full-length windows and attention that keeps its matrices."""
    config = read_config(job.recipe.model)
    layers = _size(config, "num_hidden_layers", "n_layers", "n_layer", default=24)
    heads = _size(config, "num_attention_heads", "n_heads", "n_head", default=16)
    width, length = _width(config), job.recipe.max_length
    layer, embeddings = 4 * 12 * width**2, 4 * _size(config, "vocab_size", default=50_000) * width
    sample_bytes = 4 * layers * length * (20 * width + 3 * heads * length)
    weights = layers * layer + embeddings
    trained = 0 if job.recipe.lora_rank else weights  # adapters are too small to count
    passes = [size * sample_bytes for size in sizes]
    return Trial(passes, weights, trained, layer_bytes=2 * (layer + embeddings))


def _width(config: Mapping[str, Any]) -> int:
    return _size(config, "hidden_size", "dim", "n_embd", default=1024)


def _size(config: Mapping[str, Any], *keys: str, default: int) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), default) or default
