"""Defines format version 1 of run.json and experiment.json. See docs/results.md."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from bench.wire.observed import Observation

Name = Annotated[str, Field(max_length=2**17)]
"""No command line can hold a longer one."""

FORMAT_VERSION = 1
RUN_FILE = "run.json"
EXPERIMENT_FILE = "experiment.json"
TRIALS_FOLDER = ".trials"
"""It holds the launches of a search. They were cut short by their results, so they are no runs."""

Mode = Literal["sequential", "lockstep"]
_MOST_WORKERS = 2**16
_MOST_REPEATS = 10**5


class Stored(BaseModel):
    # Later releases may add keys without a new format version, so unknown keys are ignored.
    model_config = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="constants")


class Gpu(Stored):
    name: str
    memory_bytes: int
    bf16: bool


class Host(Stored):
    name: str
    system: str
    cpu: str
    cores: int
    """Logical cores that bench may use."""
    memory_bytes: int
    gpus: list[Gpu] = []
    gpu_driver: str | None = None
    cpu_quota: float | None = None
    """The CPUs' worth of time that a container allows."""
    memory_limit_bytes: int | None = None
    """What a cgroup or Slurm allows."""

    @property
    def usable_cores(self) -> int:
        return max(1, min(self.cores, int(self.cpu_quota or self.cores)))

    @property
    def usable_memory_bytes(self) -> int:
        return min(self.memory_bytes, self.memory_limit_bytes or self.memory_bytes)

    @property
    def hardware(self) -> str:
        """Describe the hardware, so that equal machines compare equal. It omits the name and rounds
        the memory, since CI runners of one kind differ in name and by a few megabytes."""
        parts = [self.cpu, f"{self.cores} cores", f"{round(self.memory_bytes / 2**30)} GiB"]
        names = [gpu.name for gpu in self.gpus]
        return ", ".join(parts + [f"{names.count(name)} x {name}" for name in sorted(set(names))])


class Owner(Stored):
    """Identifies the process that writes a run, to tell a running run from a killed one."""

    host: str
    pid: int
    started: float
    """The start time in seconds after boot, which does not move when the clock is set."""


class ProbeStep(Stored):
    digest: int
    samples: int
    learning_rate: float
    loss: float
    gradient_norm: float
    update_norm: float
    skipped: bool
    loss_factor: float = 1.0
    """The loss was multiplied by this factor to force clipping. `gradient_norm` includes it."""
    received_norm: float | None = None
    """The norm of the gradient that the optimizer received, if the runner shows its state."""
    received_norms: dict[str, float] = {}
    """That norm for each parameter. Only the fp32 probe stores these."""
    loss_weights: list[float] = []
    """The factor with which each micro-batch's loss went into the backward pass, on all ranks."""
    ranks_share_samples: bool = False


class Probe(Stored):
    precision: str
    seed: int
    steps: list[ProbeStep]
    replicas_agree: bool | None
    max_grad_norm: float | None = None
    """The clipping limit, or None if there was none."""
    # Planning uses the fields below to see whether arms fit together and what a budget allows.
    step_seconds: float
    overhead_seconds: float
    host_memory_bytes: int
    """The host memory of all ranks together."""
    gpu_memory_bytes: int | None
    peak_flops_per_second: float | None = None
    """The peak rate of matrix products in this precision, summed over the ranks."""
    observed: Observation | None = None
    """What the probe of a script saw, beyond the figures of `steps`."""
    as_script: "Probe | None" = None
    """A runner's probe by the observer, which it takes if it is to be compared with a script."""
    has_helpers: bool = False
    """Whether a script had work in the background, for which it may have to wait."""


class Origin(Stored):
    """Names the log that a run's figures come from, if bench's own ranks did not measure them."""

    format: str
    file: str
    given: dict[str, Any] = {}
    """The facts about the run that the user supplied."""


class Revision(Stored):
    """The state of the git checkout in which a script starts."""

    commit: str
    has_uncommitted_changes: bool


class RunRecord(Stored):
    """Holds what is known about a run at launch. Everything that happens later is an event."""

    format_version: int = FORMAT_VERSION
    id: str
    created: str
    source: Literal["measured", "imported"] = "measured"
    label: Name
    stack: Name
    job: Name
    synthetic: bool = False

    experiment: str | None = None
    arms: list[str] = []
    """The labels of all the experiment's arms, so that a missing arm can be noticed."""
    mode: Mode | None = None
    repeat: int = Field(default=1, le=_MOST_REPEATS)
    attempt: int = 1
    auto_repeat: bool = False
    """Whether the results decide the number of repeats, so that intervals must allow for that."""
    added: bool = False
    """Whether this repeat was added after the results were seen, which has the same effect."""
    stopped: list[str] = []
    """The arms that were settled before this repeat, and so take no part in it."""

    workers: int | None = Field(default=None, le=_MOST_WORKERS)
    device: str | None = None
    recipe: dict[str, Any] = {}
    contents: dict[str, str | None] = {}
    """Digests of the files that the recipe's `model`, `data.train` and `data.eval` name."""
    execution: dict[str, Any] = {}
    course: dict[str, Any] = {}
    """The job's monitoring keys: when to evaluate, save a checkpoint and stop."""
    scores: dict[str, Literal["higher", "lower"]] = {}
    """The task's scores, each with the direction that is better. The first is the main one."""
    options: dict[str, Any] = {}
    env: dict[str, str] = {}
    controls: dict[str, Any] = {}

    job_steps: int | None = None
    planned_steps: int | None = None
    """This is less than `job_steps` in a shortened run."""
    untimed_steps: int = 0

    hosts: list[Host] = []
    python: str | None = None
    versions: dict[str, str] = {}
    packages: dict[str, str] = {}
    revision: Revision | None = None
    probes: list[Probe] = []
    notes: list[str] = []
    owner: Owner | None = None
    origin: Origin | None = None

    @property
    def observed(self) -> Observation | None:
        """What is known of a script's training. Runs of bench's own loop have a recipe instead."""
        return self.probes[-1].observed if self.probes else None


class StoredArm(Stored):
    label: str
    stack: str
    python: str | None
    env: dict[str, str]
    workers: int = Field(le=_MOST_WORKERS)
    options: dict[str, Any]
    job: dict[str, Any]
    versions: dict[str, str]
    contents: dict[str, str | None]


class StoredCommand(Stored):
    """An arm that brings its own job: a command or a script."""

    stack: str = "command"
    label: str
    position: int
    """The arm's index among all arms, from 0."""
    settings: dict[str, Any]
    env: dict[str, str]


class JobFile(Stored):
    path: str
    recipe: dict[str, Any]
    """The recipe as the file gave it, before --set and the arms' keys were applied."""


class AutoRepeat(Stored):
    """The rule by which `--repeat auto` stops."""

    least: int = 1
    most: int = 24
    thresholds: list[str] = []
    allowed: list[str] = []
    extra_seconds: float | None = None
    """The time for the repeats after the first `least`, in place of what a budget has left."""


class ExperimentRecord(Stored):
    """Holds enough about an experiment to add repeats to it later."""

    format_version: int = FORMAT_VERSION
    id: str
    created: str
    job: str
    mode: Mode
    repeats: int
    first_added: int | None = None
    """The first repeat that `bench resume --add-repeats` asked for."""
    seeds: list[int] = []
    shortened_steps: int | None = None
    scored_steps: dict[int, int | None] = {}
    """The repeats that a budget scores however early they stop, each with its own last step, or
    None for the whole job."""
    auto: AutoRepeat | None = None
    stopped: dict[int, list[str]] = {}
    """For each repeat, the arms that were settled before it."""
    seconds_left: float | None = None
    """The time that `auto` had left at the latest repeat, if it has a limit."""
    notes: list[str] = []
    host: Host
    other_hosts: list[Host] = []
    job_file: JobFile | None = None
    writable: list[str] = []
    """The paths that scripts may really change. `--allow writes` makes it the root folder."""
    arms: list[StoredArm]
    commands: list[StoredCommand] = []

    @classmethod
    def with_arms(cls, all_arms: list[Any], **fields: Any) -> "ExperimentRecord":
        """The format keeps each kind of arm in a list of its own."""
        commands = [arm for arm in all_arms if isinstance(arm, StoredCommand)]
        return cls(arms=[a for a in all_arms if a not in commands], commands=commands, **fields)

    @property
    def all_arms(self) -> list[StoredArm | StoredCommand]:
        """The arms of every kind, in the order in which they were typed."""
        found: list[StoredArm | StoredCommand] = [*self.arms]
        for command in self.commands:
            found.insert(command.position, command)
        return found

    def steps_of(self, repeat: int) -> int | None:
        """The step at which the runs of a repeat stop, or None if they train the whole job."""
        return self.scored_steps.get(repeat, self.shortened_steps)

    def labels_of(self, repeat: int) -> list[str]:
        return [label for label in self.labels if label not in self.stopped.get(repeat, ())]

    @property
    def labels(self) -> list[str]:
        return [arm.label for arm in self.all_arms]
