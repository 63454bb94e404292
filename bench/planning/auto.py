"""Resolve `auto` settings, once for all arms, so that no arm gets an advantage from them."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.collect.machine import allows_batch_scheduling
from bench.job_keys import Job
from bench.jobs.arms import per_host
from bench.store.schema import Host

_GPU_THREADS = 4


def resolve(
    jobs: Sequence[Job], workers: Sequence[int], host: Host, cores: int, hosts: int = 1
) -> list[Job]:
    """Resolves all but the micro-batch, whose memory depends on these settings."""
    precision = "fp32"
    if host.gpus:
        precision = "bf16" if all(gpu.bf16 for gpu in host.gpus) else "fp16"
    threads = max(1, cores // max(per_host(count, hosts) for count in workers))
    chosen = {
        "precision": precision,
        "threads": min(threads, _GPU_THREADS) if host.gpus else threads,
        "scheduling": "batch" if not host.gpus and allows_batch_scheduling() else "normal",
    }
    return [filled(job, chosen) for job in jobs]


def filled(job: Job, chosen: Mapping[str, Any]) -> Job:
    """The job with the `chosen` values for those execution settings that are still `auto`."""
    unset = {key: value for key, value in chosen.items() if getattr(job.execution, key) is None}
    return job.changed("execution", **unset)
