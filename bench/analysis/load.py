"""Memory, processor and GPU figures, from the ranks' peaks and the samples taken beside them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.store.events import Events


@dataclass(frozen=True)
class Load:
    peak_gpu_memory_bytes: int | None
    peak_gpu_allocated_bytes: int | None
    peak_host_memory_bytes: int | None
    cpu_cores_used: float | None
    nvml_peak_device_memory_bytes: int | None
    nvml_peak_process_memory_bytes: int | None
    nvml_utilisation_percent: float | None
    nvml_power_watts: float | None
    nvml_energy_joules: float | None
    nvml_throttled_share: float | None
    nvml_foreign_processes: int | None


def load(events: Events) -> Load:
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    gpus, busy = events.gpus, events.gpus[events.gpus["training"]]
    reserved = [rank.steps["gpu_reserved_bytes"] for rank in events.ranks]
    samples = events.samples
    if peaks:  # the ranks' own leave out the copies that loading and checkpoints take
        samples = samples[samples["training"]]
    return Load(
        peak_gpu_memory_bytes=_largest([peak.gpu_reserved_bytes for peak in peaks], *reserved),
        peak_gpu_allocated_bytes=_largest([peak.gpu_allocated_bytes for peak in peaks]),
        peak_host_memory_bytes=_largest(
            [peak.host_bytes for peak in peaks], samples["largest_memory_bytes"]
        ),
        cpu_cores_used=_cores_used(events),
        nvml_peak_device_memory_bytes=_largest(gpus["device_memory_bytes"]),
        nvml_peak_process_memory_bytes=_largest(gpus["process_memory_bytes"]),
        nvml_utilisation_percent=_mean(busy["utilisation_percent"]),
        nvml_power_watts=_mean(busy["power_watts"]),
        nvml_energy_joules=_energy(gpus),
        nvml_throttled_share=_mean(busy["throttled"]),
        nvml_foreign_processes=_largest(busy["foreign_processes"]),
    )


def _cores_used(events: Events) -> float | None:
    """Summed over the hosts, between samples that follow each other in training."""
    cores = []
    for samples in events.hosts.values():
        known = samples["training"] & (samples["cpu_seconds"] > 0)
        used, seconds = (np.diff(samples[name]) for name in ("cpu_seconds", "t"))
        both = known[1:] & known[:-1] & (used >= 0)
        if not seconds[both].sum() > 0:
            return None
        cores.append(used[both].sum() / seconds[both].sum())
    return float(sum(cores)) if cores else None


def _energy(gpus: NDArray[Any]) -> float | None:
    """Each card's latest total. One unknown card makes the sum unknown."""
    _, latest = np.unique(gpus["card"][::-1], return_index=True)
    joules = float(gpus["energy_joules"][::-1][latest].sum())
    return joules if joules > 0 else None


def _finite(*columns: ArrayLike | list[int | None]) -> NDArray[np.float64]:
    values: NDArray[np.float64] = np.concatenate([np.asarray(column, float) for column in columns])
    return values[np.isfinite(values)]


def _largest(*columns: ArrayLike | list[int | None]) -> int | None:
    values = _finite(*columns)
    return int(values.max()) if len(values) else None


def _mean(column: NDArray[Any]) -> float | None:
    values = _finite(column)
    return float(values.mean()) if len(values) else None
