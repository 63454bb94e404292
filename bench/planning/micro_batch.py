"""Choose the micro-batch for `micro_batch=auto`: measured on a GPU, and estimated on a CPU."""

from collections.abc import Callable, Mapping, Sequence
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

    job: Job
    environment: Environment
    share: int
    """The samples of one rank in one step."""
    ranks_per_host: int


def choose(
    demands: Sequence[Demand], host: Host, arms_at_once: int, warn: Callable[[str], None]
) -> list[int]:
    """Gives each arm the largest size that divides its own share and fits every arm.

    Arms with equal shares thus get equal sizes, and no point of a sweep holds the others back.
    """
    sizes = sorted({size for demand in demands for size in _divisors(demand.share)})
    if not host.gpus:
        largest = min(_estimated_on_a_cpu(demand, host) for demand in demands)
    else:
        # Stacks and worker counts differ little in what a micro-batch takes.
        alike = {(each.environment.python, str(each.job.values())): each for each in demands}
        largest = min(_measured(each, sizes, host, arms_at_once, warn) for each in alike.values())
    return [max(size for size in _divisors(each.share) if size <= largest) for each in demands]


def _divisors(share: int) -> list[int]:
    return [size for size in range(1, min(share, 4096) + 1) if share % size == 0]


def _measured(
    demand: Demand, sizes: list[int], host: Host, arms_at_once: int, warn: Callable[[str], None]
) -> int:
    job, card = demand.job, min(gpu.memory_bytes for gpu in host.gpus)
    if job.execution.padding == "longest" and job.execution.sort_by_length:
        sizes = [size for size in sizes if size * job.recipe.max_length <= _MOST_SORTED_POSITIONS]
    arguments: list[Any] = [read_config(job.recipe.model), load_task(job.recipe.task).model_class]
    arguments += [job.values(), sizes, int(_USABLE_SHARE * card) - GPU_CONTEXT_BYTES, "cuda"]
    try:
        peaks = demand.environment.ask("bench.worker.memory_trial:peak_bytes", arguments)
    except BenchError as error:
        warn(
            f"bench could not measure which micro-batch fits the GPU ({error}), so it made a "
            "cautious estimate. A larger micro_batch may be faster."
        )
        return min(_estimated(job, card), sizes[-1] if sizes else 1)
    fitting = dict(zip(sizes, peaks, strict=False))
    if arms_at_once == 1:
        return max(fitting, default=1)
    room = card / LOCKSTEP_MARGIN / arms_at_once - GPU_CONTEXT_BYTES
    # Where the arms cannot share the card at any size, they will run one after another.
    return max([size for size, peak in fitting.items() if peak <= room] or fitting, default=1)


def _estimated_on_a_cpu(demand: Demand, host: Host) -> int:
    wide = _width(read_config(demand.job.recipe.model)) >= 512
    largest = _LARGEST_FOR_A_WIDE_MODEL_ON_A_CPU if wide else _LARGEST_ON_A_CPU
    return min(largest, _estimated(demand.job, host.usable_memory_bytes // demand.ranks_per_host))


def _estimated(job: Job, memory_bytes: int) -> int:
    """A cautious estimate, for fp32, full-length windows and attention that keeps its matrices."""
    config = read_config(job.recipe.model)
    layers = _size(config, "num_hidden_layers", "n_layers", "n_layer", default=24)
    heads = _size(config, "num_attention_heads", "n_heads", "n_head", default=16)
    width, length = _width(config), job.recipe.max_length
    parameters = 12 * layers * width**2 + _size(config, "vocab_size", default=50_000) * width
    sample_bytes = 4 * layers * length * (20 * width + 3 * heads * length)
    # Weights, gradients, two Adam moments and a stack's buffers make five fp32 copies.
    return max(1, int((_USABLE_SHARE * memory_bytes - 20 * parameters) // sample_bytes))


def _width(config: Mapping[str, Any]) -> int:
    return _size(config, "hidden_size", "dim", "n_embd", default=1024)


def _size(config: Mapping[str, Any], *keys: str, default: int) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), default) or default
