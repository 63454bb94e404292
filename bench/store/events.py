"""The events of a run, as they are read back."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import Field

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
        ("communication_seconds", "f8"),
        ("reduced_bytes", "f8"),
        ("flops", "f8"),
    ]
)
OPTIONAL_STEP_FIELDS = (
    "update_norm",
    "gpu_reserved_bytes",
    "communication_seconds",
    "reduced_bytes",
    "flops",
)
"""NaN where the event does not have them."""

# In these two, too, what is unknown is NaN.
SAMPLE = np.dtype(
    [
        ("t", "f8"),
        ("training", "?"),
        ("largest_memory_bytes", "f8"),
        ("cpu_seconds", "f8"),  # used by all ranks since launch
    ]
)
GPU_FIGURES = (
    "device_memory_bytes",
    "process_memory_bytes",
    "utilisation_percent",
    "power_watts",
    "energy_joules",  # used since training began, in this run's own turns
    "throttled",
    "foreign_processes",
    "power_capped",
)
GPU_SAMPLE = np.dtype([("card", "i8"), ("training", "?"), *((name, "f8") for name in GPU_FIGURES)])


Cause = Literal["error", "task", "out_of_memory", "killed", "hang", "host_lost", "disk_full"]
"""Of a failure. The first three would happen again; the others came from outside the job."""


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
    conduct: dict[str, str] = Field(default_factory=dict)


class Probed(Stored):
    """What the parity probe did and saw in one step, beyond that step's own event."""

    step: int
    loss_factor: float
    received_norms: dict[str, float] | None = None


class Peaks(Stored):
    host_bytes: int | None
    gpu_reserved_bytes: int | None
    gpu_allocated_bytes: int | None
    flops_per_second: float | None = None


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
    cause: str | None = None


class Evaluation(Quality):
    step: int


class Checkpoint(Stored):
    step: int
    t: float


class Resumed(Stored):
    step: int
    """That of the checkpoint, or 0."""
    alone: bool = False
    """In lockstep: without the other arms at the same step."""


@dataclass(frozen=True)
class Restart:
    resumed: Resumed
    after: End | None
    """Of the launch before; None if that was killed."""
    stepped: bool
    """Whether any of the run's steps come from it."""


@dataclass
class LoggedFigures:
    """The figures that another tool's log gives for a run. One that it does not give is None."""

    workers: int | None = None
    global_batch: int | None = None
    samples_per_step: float | None = None
    """Counts all ranks. Set it if it is not the global batch, or if the log gives only this."""
    samples_per_rank_step: float | None = None
    """Set this if the log gives nothing better. It is multiplied by the user's `workers`."""
    steps: int | None = None
    """The optimizer steps done, including those before a resume."""
    planned_steps: int | None = None
    timed_from_step: int = 0
    timed_seconds: float | None = None
    """The training time from `timed_from_step`, which is above 0 after a resume, to `steps`."""
    wall_seconds: float | None = None
    resumed: bool = False
    shows_launches: bool = True
    """Whether earlier, abandoned launches would be in the same log."""
    logged_rate: float | None = None
    logged_rate_unit: str = "samples/s"
    final_loss: float | None = None
    """The last loss that was logged."""
    peak_gpu_allocated_bytes: int | None = None


class Totals(Stored, LoggedFigures):
    """The event that stores an importer's `LoggedRun`, apart from its series and scores."""

    scores_by: str = "step"
    warnings: list[str] = Field(default_factory=list)


class Points(Stored):
    name: str
    x: list[float]
    y: list[float]


@dataclass
class RankEvents:
    steps: np.ndarray = field(default_factory=lambda: np.empty(0, STEP))
    start: Start | None = None
    trained: Trained | None = None
    peaks: Peaks | None = None
    peaks_so_far: Peaks | None = None
    """At the latest checkpoint."""
    probed: list[Probed] = field(default_factory=list)


@dataclass
class Events:
    ranks: list[RankEvents] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    hosts: dict[str, np.ndarray] = field(default_factory=dict)
    """Each one's samples."""
    gpus: np.ndarray = field(default_factory=lambda: np.empty(0, GPU_SAMPLE))
    quality: Quality | None = None
    end: End | None = None
    totals: Totals | None = None
    series: dict[str, Points] = field(default_factory=dict)
    scores: dict[str, Points] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    resumed: Resumed | None = None
    restarts: list[Restart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)

    @property
    def samples(self) -> np.ndarray:
        """Of all hosts, each by its own seconds since launch."""
        samples = np.concatenate([np.empty(0, SAMPLE), *self.hosts.values()])
        return samples[np.argsort(samples["t"], kind="stable")]

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """The time in each, but for the one that an unfinished run is in."""
        ends = [phase.t for phase in self.phases[1:]] + ([self.end.t] if self.end else [])
        seconds: dict[str, float] = {}
        for phase, end in zip(self.phases, ends, strict=False):
            seconds[phase.name] = seconds.get(phase.name, 0.0) + end - phase.t
        return seconds

    def add_gpus(self, gpus: np.ndarray) -> None:
        """Of another host or launch, whose energy counts apart."""
        renumbered = gpus.copy()
        renumbered["card"] += self.gpus["card"].max(initial=-1) + 1
        self.gpus = np.concatenate([self.gpus, renumbered])
