"""The events of a run, as they are read back."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from bench.store.schema import Stored
from bench.wire.events import (
    Checkpoint,
    End,
    Evaluation,
    Helped,
    Inherited,
    LeftInEval,
    OffClock,
    Peaks,
    Phase,
    Probed,
    Quality,
    Resumed,
    Start,
    Trained,
    Waited,
)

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
        ("gathered_bytes", "f8"),
    ]
)
OPTIONAL_STEP_FIELDS = (
    "update_norm",
    "gpu_reserved_bytes",
    "communication_seconds",
    "reduced_bytes",
    "flops",
    "gathered_bytes",
)
"""These columns are NaN where the event does not have them."""

# An unknown figure is NaN in the tables of samples too.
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


@dataclass(frozen=True)
class Restart:
    resumed: Resumed
    after: End | None
    """The end of the launch before this one, or None if that launch was killed."""
    stepped: bool
    """Whether any of the run's steps come from this launch."""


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
    timed_to_step: int | None = field(default=None, kw_only=True)
    """Set this if `timed_seconds` ends before `steps`."""
    stated_speed: float | None = field(default=None, kw_only=True)
    """The log's own mean samples per second of all ranks, for use if it lacks a batch or times."""
    logged_rate_range: tuple[float, float] | None = field(default=None, kw_only=True)
    """The lowest and highest logged samples per second, which a speed must roughly agree with."""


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
    probed: list[Probed] = field(default_factory=list)
    off_clock: list[OffClock] = field(default_factory=list)
    helped: Helped | None = None
    left_in_eval: LeftInEval | None = None
    waited: list[Waited] = field(default_factory=list)
    inherited: Inherited | None = None


@dataclass
class Events:
    ranks: list[RankEvents] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    hosts: dict[str, np.ndarray] = field(default_factory=dict)
    """The samples of each host."""
    gpus: np.ndarray = field(default_factory=lambda: np.empty(0, GPU_SAMPLE))
    quality: Quality | None = None
    end: End | None = None
    totals: Totals | None = None
    series: dict[str, Points] = field(default_factory=dict)
    scores: dict[str, Points] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    resumed: Resumed | None = None
    cut_short: bool = False
    """Whether bench ended a script before its planned steps."""
    restarts: list[Restart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)

    @property
    def samples(self) -> np.ndarray:
        """The samples of all hosts, ordered by each host's own seconds since launch."""
        samples = np.concatenate([np.empty(0, SAMPLE), *self.hosts.values()])
        return samples[np.argsort(samples["t"], kind="stable")]

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """The time spent in each phase, leaving out the one that an unfinished run is in."""
        ends = [phase.t for phase in self.phases[1:]] + ([self.end.t] if self.end else [])
        seconds: dict[str, float] = {}
        for phase, end in zip(self.phases, ends, strict=False):
            seconds[phase.name] = seconds.get(phase.name, 0.0) + end - phase.t
        return seconds

    def add_gpus(self, gpus: np.ndarray) -> None:
        """Adds another host's or launch's samples as new cards, whose energy counts apart."""
        renumbered = gpus.copy()
        renumbered["card"] += self.gpus["card"].max(initial=-1) + 1
        self.gpus = np.concatenate([self.gpus, renumbered])
