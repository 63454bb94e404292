"""Resolve `auto` settings, once for all arms, so that no arm gets an advantage from them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from bench.collect.machine import allows_batch_scheduling
from bench.jobs.model import Job
from bench.launch.models import read_config
from bench.store.schema import Host

_LARGEST_MICRO_BATCH = 12
"""Beyond this, padding to the longest window costs more than the larger batch gains."""
_LARGEST_FOR_A_WIDE_MODEL_ON_A_CPU = 4
"""A core is busy enough with that, and smaller micro-batches pad less."""
_GPU_THREADS = 4


def per_host(workers: int, hosts: int) -> int:
    """Ranks are spread evenly, over as many of the hosts as that allows."""
    return workers // max(count for count in range(1, hosts + 1) if workers % count == 0)


def resolve(
    jobs: Sequence[Job], workers: Sequence[int], host: Host, cores: int, hosts: int = 1
) -> list[Job]:
    precision = "fp32"
    if host.gpus:
        precision = "bf16" if all(gpu.bf16 for gpu in host.gpus) else "fp16"
    threads = max(1, cores // max(per_host(count, hosts) for count in workers))
    chosen: dict[str, Any] = {
        "precision": precision,
        "threads": min(threads, _GPU_THREADS) if host.gpus else threads,
        "scheduling": "batch" if not host.gpus and allows_batch_scheduling() else "normal",
    }
    undecided = [(j, n) for j, n in zip(jobs, workers, strict=True) if not j.execution.micro_batch]
    if undecided:
        shares = math.gcd(*(job.recipe.global_batch // count for job, count in undecided))
        fits = min(_fitting_samples(job, per_host(count, hosts), host) for job, count in undecided)
        chosen["micro_batch"] = max(n for n in range(1, fits + 1) if shares % n == 0)

    def resolved(job: Job) -> Job:
        unset = {key: chosen[key] for key, value in job.execution if value is None}
        return dataclasses.replace(job, execution=job.execution.model_copy(update=unset))

    return [resolved(job) for job in jobs]


def _fitting_samples(job: Job, workers: int, host: Host) -> int:
    """A cautious estimate, for fp32 and full-length windows."""
    config = read_config(job.recipe.model)
    layers = _size(config, "num_hidden_layers", "n_layers", "n_layer", default=24)
    width = _size(config, "hidden_size", "dim", "n_embd", default=1024)
    heads = _size(config, "num_attention_heads", "n_heads", "n_head", default=16)
    parameters = 12 * layers * width**2 + _size(config, "vocab_size", default=50_000) * width
    length = job.recipe.max_length
    sample_bytes = 4 * layers * length * (20 * width + 3 * heads * length)
    memory = min((gpu.memory_bytes for gpu in host.gpus), default=host.memory_bytes // workers)
    # Weights, gradients, two Adam moments and a stack's buffers: five fp32 copies.
    room = 0.85 * memory - 20 * parameters
    wide = width >= 512 and not host.gpus
    largest = _LARGEST_FOR_A_WIDE_MODEL_ON_A_CPU if wide else _LARGEST_MICRO_BATCH
    return max(1, min(largest, int(room // sample_bytes)))


def _size(config: Mapping[str, Any], *keys: str, default: int) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), default) or default
