"""Derives memory, CPU and GPU figures from the ranks' peaks and the host's samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.store.events import Events
from bench.store.restarts import LOST

_SHORTEST_ENERGY_CHECK_SECONDS = 5
"""NVML averages power over as much as a second, which distorts a shorter training."""


@dataclass(frozen=True)
class Resources:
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
    nvml_power_capped_share: float | None
    nvml_foreign_processes: int | None

    @property
    def counts_power_cap(self) -> bool:
        """Whether it was throttled according to a release that counted the power cap as such."""
        return bool(self.nvml_throttled_share) and self.nvml_power_capped_share is None


def resources(events: Events) -> Resources:
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    gpus, busy = events.gpus, events.gpus[events.gpus["training"]]
    reserved = [rank.steps["gpu_reserved_bytes"] for rank in events.ranks]
    # The ranks' own peaks leave out the copies made by loading and checkpoints, as must samples.
    samples = events.samples[events.samples["training"]] if peaks else events.samples
    sampled = samples["largest_memory_bytes"]
    return Resources(
        peak_gpu_memory_bytes=_largest([peak.gpu_reserved_bytes for peak in peaks], *reserved),
        peak_gpu_allocated_bytes=_largest([peak.gpu_allocated_bytes for peak in peaks]),
        peak_host_memory_bytes=_largest([peak.host_bytes for peak in peaks], sampled),
        cpu_cores_used=_cores_used(events),
        nvml_peak_device_memory_bytes=_largest(gpus["device_memory_bytes"]),
        nvml_peak_process_memory_bytes=_largest(gpus["process_memory_bytes"]),
        nvml_utilisation_percent=_mean(busy["utilisation_percent"]),
        nvml_power_watts=_mean(busy["power_watts"]),
        nvml_energy_joules=_energy(gpus),
        nvml_throttled_share=_mean(busy["throttled"]),
        nvml_power_capped_share=_mean(busy["power_capped"]),
        nvml_foreign_processes=_largest(busy["foreign_processes"]),
    )


def energy_over_power(events: Events) -> float | None:
    """Divides the cards' energy counters by power times time, in training. It should give 1."""
    gpus, phases = events.gpus, events.seconds_by_phase
    seconds = phases.get("training", 0) + phases.get(LOST, 0)
    samples_per_host = events.samples["training"].sum() / max(len(events.hosts), 1)
    if seconds < _SHORTEST_ENERGY_CHECK_SECONDS or not samples_per_host:
        return None
    cards = (gpus[gpus["card"] == card] for card in np.unique(gpus["card"]))
    counted = sum(np.diff(c["energy_joules"], prepend=0)[c["training"]].sum() for c in cards)
    expected = gpus["power_watts"][gpus["training"]].sum() * seconds / samples_per_host
    return float(counted / expected) if counted > 0 and expected > 0 else None


def _cores_used(events: Events) -> float | None:
    """Sums the cores in use over the hosts, between consecutive samples in training."""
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
    """Sums the latest total of each card. One unknown card makes the sum unknown."""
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
