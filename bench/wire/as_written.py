"""What the observer notes of a script that runs as it was written. docs/parity.md has the method.

`AsWritten` and its parts are stored with each run, so a field of theirs is never renamed.
"""

from dataclasses import dataclass, field
from typing import Literal

Source = Literal["loader", "loop", "model", "backward"]
"""Where random numbers were drawn: for a batch, between that and the model, or in either pass."""
Place = Literal["loader", "model"]
"""Where a batch is looked at or replaced: as a loader hands it out, or as the model is called."""
KEPT_SAMPLES = 1024
PATTERN = "pattern"
"""Begins the name of each figure of a sample that is a random projection of its values."""
BETWEEN = " before "
"""Joins a module to the next part that it calls, to name what it computes between its parts."""


@dataclass
class Draw:
    source: Source
    state: str
    """A digest of the generator before the draw. Equal digests give equal numbers."""
    rank: int = 0
    worker: int | None = None
    dataset: str | None = None


@dataclass
class SampleSummary:
    inputs: int
    """A digest that neither padding nor packing changes, like that of the `labels`."""
    labels: int
    values: int
    """A digest of the inputs that the order of their values does not change."""
    figures: dict[str, float]


@dataclass
class OwnBatch:
    """One line of a rank's file. `OwnSamples` sums these up."""

    place: Place
    form: str
    """Equal samples only have equal digests in batches of one form."""
    samples: list[SampleSummary]
    step: int = 0
    worker: int | None = None


@dataclass
class OwnSamples:
    """The first samples that a script chose, over all of its ranks and in order."""

    form: str
    inputs: list[int]
    labels: list[int]
    values: list[int]
    figures: dict[str, str]
    """Each figure of all samples, between spaces. A list would take a line for each on disk."""
    per_step: list[int]
    repeated_by: Literal["ranks", "workers"] | None = None


@dataclass
class StepDetail:
    """One line of a rank's file. It is too large to store, so `AsWrittenStep` sums it up."""

    passes: int = 0
    rows: list[int] = field(default_factory=list)
    """A fingerprint of each row that the model was given."""
    dataset: str | None = None
    is_a_stream: bool = False
    draws: list[Draw] = field(default_factory=list)
    in_eval_mode: str | None = None
    """The first module that has a training mode of its own, and is not in it."""
    learning_rates: list[float] = field(default_factory=list)
    counter: int | None = None
    """How many steps the optimizer had counted before this one."""
    activations: dict[str, float] = field(default_factory=dict)
    """The norm of each module's input and output, in the order in which they were computed."""
    gradients: dict[str, list[float]] = field(default_factory=dict)
    change: list[float] = field(default_factory=list)
    """A sketch of how the weights have changed since the step before."""
    weights_replaced: bool = False
    """Whether most of that change came after the optimizer's own."""
    buffers: dict[str, list[float]] = field(default_factory=dict)
    """Sketches of how the buffers have changed since the start, for those that have."""
    averages: list[float] | None = None
    """How far each running average of the weights has come, as a share of the weights' own way."""
    forgotten_buffer: str | None = None
    """A buffer that training has changed, and that an averaged model has as it was at first."""
    recomputed: str | None = None
    """The first module that the backward pass called again."""
    stale_cast: str | None = None
    """A parameter of which autocast served an outdated copy."""
    compiled: bool = False
    unseen_change: str | None = None
    """What the script has changed in its data set since its persistent workers copied that."""


@dataclass
class AsWrittenStep:
    """One step of all ranks. The fields that `StepDetail` has too mean the same."""

    loss: float
    samples: int
    skipped: bool
    passes: int
    learning_rates: list[float]
    gradient: list[float]
    change: list[float]
    buffers: list[float]
    inputs: int | None = None
    """A digest of the rows that does not depend on their order. None if they were not seen."""
    rows: int = 0
    new_rows: int = 0
    """How many of the rows no earlier step had."""
    draws: str = ""
    """A digest of the random draws, or nothing if the step made none."""
    weights_replaced: bool = False
    model_draws: bool = False
    in_eval_mode: str | None = None
    counter: int | None = None
    averages: list[float] | None = None
    forgotten_buffer: str | None = None


@dataclass
class SharedDraws:
    among: Literal["ranks", "workers", "steps"]
    source: Source
    step: int | None = None


@dataclass
class Departure:
    """A place at which a step is no longer the first script's."""

    step: int
    part: Literal["activations", "gradients", "buffers"]
    where: str


@dataclass
class AsWritten:
    steps: list[AsWrittenStep]
    ended_by_itself: bool = False
    compiled: bool = False
    draws_in: list[Source] = field(default_factory=list)
    """The sources that drew random numbers in most steps."""
    shared_draws: list[SharedDraws] = field(default_factory=list)
    recomputed: str | None = None
    stale_cast: str | None = None
    gradients_apart_at: int | None = None
    """The first step in which the ranks' optimizers received different gradients."""
    departures: list[Departure] = field(default_factory=list)
    apart_in: str | None = None
    """The parameter whose gradients were furthest apart in that step."""
    samples: dict[Place, OwnSamples] = field(default_factory=dict)
    reads: Literal["rows", "stream", "no_loader"] | None = None
    """A loader over rows that have an index, a loader over a stream, or neither."""
    stream_draws: bool = False
    """Whether its stream has a random generator, or its ready batches are not read in order."""
    peers_get_other_rows: bool = False
    """Whether ranks that share each layer, by tensor parallelism, were given different rows."""
    unseen_change: str | None = None
