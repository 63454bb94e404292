"""What the launcher tells the observer inside a user's script, and what the observer's probe saw.

docs/parity.md gives the method. The records are stored with each run, so a field is never renamed.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from bench.wire.as_written import AsWritten, Place

SCRATCH_VARIABLE = "BENCH_OBSERVER"
"""Names the launch's private folder, and so also marks every process of that launch."""
COMMIT_COPY_VARIABLE = "BENCH_COMMIT_COPY"
"""Names the file that describes a commit's copy, if the launch must take its code from one."""
LOSS_FACTORS = (2.0**-10, 1.0, 1.0, 2.0**10)
"""The probe multiplies each step's loss by these. The first gradient is then too short to be
clipped, which shows its scale, and the last is so long that it shows the clipping limit."""
ALIGNED_STEPS = len(LOSS_FACTORS) + 2
"""Two more steps each go back to the initial weights, with noise on those that were constant. The
second runs in the script's own precision, and compares the scripts layer by layer."""
LOWEST_RATE = 3e-5
"""A warm-up that starts at 0 would leave the weights as they are, and so hide the optimizer."""
IGNORED_LABEL = -100
Settings = dict[str, bool | int | float | str]


@dataclass(frozen=True)
class Override:
    """A change that the observer makes to an unedited script, to see whether it is faster."""

    target: str
    """A name from `CALLEES` in observer/calls.py, or from `_SPECIAL` in observer/overrides.py."""
    arguments: dict[str, Any] = field(default_factory=dict)
    skips: bool = False
    """Whether the call is left out during training, where the user's own file makes it."""


@dataclass(frozen=True)
class ObserverConfig:
    folder: str
    """Where the ranks write their events."""
    moved_ports: dict[str, int] = field(default_factory=dict)
    """A free port for each one on which another arm is listening."""
    samples_per_pass: int | None = None
    """Set if a data loader's batches do not show what the model was given."""
    counts_samples: bool = True
    earlier_launches: tuple[float, float] | None = None
    """A file that was modified between these times was written by an earlier launch."""
    baseline: str | None = None
    """Set in a probe: the folder in which the first script leaves its weights and rows."""
    is_alone: bool = False
    """Whether no other script will be held against this one, so that nothing is left there."""
    replays_at: Place | None = None
    """Set if the script is to be given the baseline's samples."""
    count_factors: list[float] = field(default_factory=list)
    """For each step of a replay: corrects a loss that is divided by the script's own targets."""
    offloads_activations: bool = False
    keeps_autocast: bool = False
    compares_layers: bool = True
    as_written: bool = False
    """Whether to record each step's work, and override nothing."""
    checks_resuming: bool = False
    """Whether to record, in place of that, what a checkpoint must hold."""
    measures_waits: bool = False
    added_delay: float = 0.0
    """The share of its time by which each step is made longer, for `bench calibrate`."""
    profile: dict[str, Any] | None = None
    """The fields of a ProfilePlan, if each rank is to save its ledger and traces in `folder`."""
    overrides: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each Override that a remedy asks for."""


@dataclass
class Parameter:
    shape: list[int]
    dtype: str
    initial: list[float]
    """The mean and standard deviation of the script's own initial values, and a few of them."""
    frozen: bool
    group: int | None = None
    """Its index in `Observation.groups`, or None if no optimizer has it."""
    has_gradient: bool = False
    start: list[float] = field(default_factory=list)
    """The norm and projections of the values from which the probe really started."""


@dataclass
class ObservedStep:
    learning_rates: list[float | None] = field(default_factory=list)
    """The script's own rate for each parameter group, or None if the group was not updated."""
    gradients: dict[str, list[float]] = field(default_factory=dict)
    """For each parameter, the norm and random projections of what its optimizer received."""
    updates: dict[str, float] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    """The parameters whose gradient of the step before was never cleared."""
    passes: int = 0
    cleared_early: bool = False
    """Whether the gradients were cleared between two of the step's backward passes."""
    inputs: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """The count, the sum of squares and a projection of what the first layer was given."""
    input_shapes: list[list[int]] = field(default_factory=list)
    """The shape of that input in each pass."""
    loss_terms: list[list[float]] = field(default_factory=list)
    """For each call of a loss function: the number of targets, the sum of their losses, the sum of
    the squared outputs, and the product of outputs and targets."""
    probe_seconds: float = 0.0
    shrinkage: dict[str, float] = field(default_factory=dict)
    """The share by which each parameter moved towards zero, from this forward pass to the next."""
    drops_without_gradient: bool = False
    """Whether a pass that no backward pass follows, such as a teacher's, had dropout on."""
    dropout_inputs: list[float] = field(default_factory=list)
    """The norm of each tensor to which the first pass applied dropout."""
    samples: list[int] = field(default_factory=list)
    """A digest of each sample that the model was given, which no padding or packing changes."""
    labels: int = 0
    """The sum of the digests of their labels."""


@dataclass
class Text:
    """A row of token ids, with whichever of the other fields the model was given."""

    ids: list[int]
    labels: list[int] | None = None
    attention_mask: list[int] | None = None
    position_ids: list[int] | None = None
    tokens: list[str] | None = None
    """Each id decoded, if the script has a tokenizer."""

    @property
    def is_packed(self) -> bool:
        """Whether the positions start again within the row."""
        return list(pairwise(self.position_ids or ())).count((0, 1)) > 1


@dataclass
class FreshStep:
    """A step from the initial weights, with noise on those that were constant."""

    step: ObservedStep
    loss: float = 0.0


@dataclass
class ByLayer(FreshStep):
    """The step in which each module was given what it was given in the first script."""

    reference: list[float] = field(default_factory=list)
    """A sketch of the first script's last output. Only equal references make gaps comparable."""
    compared: int = 0
    """The number of inputs and outputs that were compared."""
    is_whole: bool = False
    """Whether that covered all rows of all passes, so that no rounding error could add up."""
    gaps: dict[str, float] = field(default_factory=dict)
    """The relative distance from the first script's result, in order, wherever there is one."""
    texts: list[Text] = field(default_factory=list)
    """The first row that differs, as the first script has it and as this one does."""


@dataclass
class OwnRows:
    """The rows that the script's sampler chose, before the probe replaced them."""

    dataset_rows: int
    dataset_digest: str
    """Of the first few rows' contents."""
    indices: list[int]
    epoch_rows: int | None
    stored_order_differs: bool
    """Whether the baseline's rows were found at other indices of this data set."""
    search_gave_up: bool = False
    """Whether some of them were, before the search for the rest ran out of time."""
    second_epoch: list[int] | None = None
    with_replacement: bool = False
    first_round: list[int] = field(default_factory=list)
    """Once the ranks are joined: the rows of all their first batches together."""
    lowest: list[list[int]] = field(default_factory=list)
    """For the first epoch and the second: the lowest indices among all that the sampler chose."""
    variants: list[list[float]] = field(default_factory=list)
    """If loading draws random numbers: the norm and a projection of one row under many seeds."""
    weights: list[float] = field(default_factory=list)
    """If the sampler weighs the rows: the statistics of their probabilities."""
    draws: str = ""
    """A digest of the generators after those loads, which shows what was drawn from them."""


@dataclass
class Replayed:
    """How a script was given the baseline's samples."""

    place: Place
    changed_counts: bool = False
    """Whether some batch got other numbers of tokens or targets than its own."""
    own_samples: list[int] = field(default_factory=list)
    """The digests of the samples that the aligned steps have without that."""
    other_inputs: bool = False
    """Whether those steps had the first script's labels, but not its inputs."""


@dataclass
class Observation:
    """One rank's probe. Once the ranks are joined, it describes the whole script."""

    workers: int = 1
    micro_batch: int | None = None
    parameters: dict[str, Parameter] = field(default_factory=dict)
    """By the baseline's name, where a parameter has a counterpart there."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    """The class and the settings of each parameter group of each optimizer."""
    steps: list[ObservedStep] = field(default_factory=list)
    matched_by_order: bool = False
    broadcasts_weights: bool = False
    """Whether the stack gives all ranks the first one's weights after they were recorded."""
    rows: OwnRows | None = None
    layers: list[str] = field(default_factory=list)
    """The classes of the innermost modules that took part in training."""
    dropout: dict[str, int] = field(default_factory=dict)
    """The number of places that apply each rate."""
    batch_norm: Literal["training", "evaluation"] | None = None
    left_in_eval: bool = False
    """Whether the second epoch began in evaluation mode, although the first did not."""
    compute_dtype: str = "float32"
    calls_other_models: bool = False
    """Whether it uses a model that no optimizer trains, which keeps its own weights."""
    tf32: bool = False
    state_dtype: str | None = None
    exact: bool = True
    """Whether the probe itself computed in full precision."""
    random: bool = False
    """Whether batches or forward passes drew random numbers, apart from dropout."""
    unreduced_loss: bool = False
    blank_steps: int = 0
    """The steps that the optimizer had counted without a gradient, which the probe took back."""
    obstacles: list[str] = field(default_factory=list)
    """Why it may not have been given the baseline's rows or weights. See parity/obstacles.py."""
    planned_rates: dict[str, float] = field(default_factory=dict)
    """The highest learning rate that the scheduler will set at some later steps."""
    job_steps: int | None = None
    adaptive_rate: bool = False
    """Whether a scheduler sets the rate by a score, so that another seed changes it."""
    device: str = "cpu"
    python: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Settings] = field(default_factory=dict)
    """The class and the plain attributes of each module, and the arguments of some functions."""
    buffers: dict[str, Parameter] = field(default_factory=dict)
    buffer_changes: dict[str, list[float]] = field(default_factory=dict)
    """A sketch of what the first step added to each buffer."""
    gradient_dtype: str | None = None
    """The 16-bit type through which gradients of fp32 weights went on their way to other ranks."""
    stirred: FreshStep | None = None
    by_layer: ByLayer | None = None
    replayed: Replayed | None = None
    stream_samples: list[int] | None = None
    """If its stream could be read to the end: the numbers of distinct samples and of all."""
    is_packed: bool = False
    """Whether some row that the model was given held several samples."""
    has_more_inputs: bool = False
    """Whether a pass was given anything that a replay at the model leaves as it is."""
    tensor_parallel: int = 1
    """The number of ranks among which each layer is split."""
    data_rank: int = 0
    """Ranks that need the same rows have the same."""
    # The fields below are set when the ranks are joined.
    data_ranks: list[int] = field(default_factory=list)
    samples_per_pass: int | None = None
    """See ObserverConfig."""
    counts_samples: bool | None = None
    """Whether a step's samples are known for sure. Older probes, which guessed, have None."""
    repeated_share: float = 0.0
    """The share of rank 0's rows that rank 1 also trains on."""
    starts_apart: bool = False
    gradients_apart_at: int | None = None
    apart_in: str | None = None
    """The parameter whose gradients were furthest apart in that step."""
    as_written: AsWritten | None = None
    """The record of a second launch. Probes that earlier releases stored have none."""

    @property
    def data_workers(self) -> int:
        """The number of ranks that train on rows of their own."""
        return self.workers // self.tensor_parallel

    @property
    def has_packed_rows(self) -> bool:
        """Whether the samples were packed before the loader, which then cannot count them."""
        return self.is_packed and self.counts_samples is False

    @property
    def is_rounded(self) -> bool:
        """Whether it computes in 16 bits or TF32, as a GPU's convolutions do by default."""
        uses_tf32 = self.device == "cuda" and (self.tf32 or any("Conv" in x for x in self.layers))
        return self.compute_dtype != "float32" or uses_tf32
