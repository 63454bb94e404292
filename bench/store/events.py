"""The events of a run, as they are read back."""

from dataclasses import dataclass, field

import numpy as np

from bench.store.schema import Status, Stored

STEP = np.dtype(
    [
        ("step", "i8"),
        ("turn", "i8"),
        ("data_seconds", "f8"),
        ("forward_backward_seconds", "f8"),
        ("optimizer_seconds", "f8"),
        ("other_seconds", "f8"),
        ("samples", "i8"),
        ("tokens", "i8"),
        ("padded_tokens", "i8"),
        ("digest", "i8"),
        ("loss", "f8"),
        ("learning_rate", "f8"),
        ("gradient_norm", "f8"),
        ("skipped", "?"),
        ("update_norm", "f8"),
        ("gpu_reserved_bytes", "f8"),
    ]
)
OPTIONAL_STEP_FIELDS = ("update_norm", "gpu_reserved_bytes")
"""NaN where the event does not have them."""


class Start(Stored):
    rank: int
    host: int
    pid: int
    gpu_uuid: str | None
    threads: int
    cores: list[int]
    weights_digest: str


class Trained(Stored):
    weights_digest: str


class Peaks(Stored):
    host_bytes: int | None
    gpu_reserved_bytes: int | None
    gpu_allocated_bytes: int | None


class Phase(Stored):
    name: str
    t: float
    """Seconds since launch, less pauses."""


class Quality(Stored):
    scores: dict[str, int | float]


class End(Stored):
    status: Status
    t: float
    error: str | None = None


class GpuSample(Stored):
    uuid: str
    device_memory_bytes: int | None
    process_memory_bytes: int | None
    utilisation_percent: float | None
    power_watts: float | None
    energy_joules: float | None
    """Used since training began, in this run's own turns."""
    throttled: bool | None
    foreign_processes: int | None


class Sample(Stored):
    t: float
    phase: str
    rank_memory_bytes: list[int | None]
    cpu_seconds: float | None
    """Used by all ranks since launch."""
    gpus: list[GpuSample]


@dataclass
class RankEvents:
    steps: np.ndarray = field(default_factory=lambda: np.empty(0, STEP))
    start: Start | None = None
    trained: Trained | None = None
    peaks: Peaks | None = None


@dataclass
class Events:
    ranks: list[RankEvents] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    quality: Quality | None = None
    end: End | None = None
    damage: list[str] = field(default_factory=list)
