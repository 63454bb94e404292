"""Format version 1 of run.json and experiment.json. docs/results.md describes the folder."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1
RUN_FILE = "run.json"
EXPERIMENT_FILE = "experiment.json"

Mode = Literal["sequential", "lockstep"]
Status = Literal["completed", "running", "failed", "interrupted"]


class Stored(BaseModel):
    # Later releases may add keys without a new version, so unknown ones are passed over.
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

    @property
    def hardware(self) -> str:
        """What makes two machines alike. CI runners of one kind differ in name, and by a few
        megabytes of memory."""
        parts = [self.cpu, f"{self.cores} cores", f"{round(self.memory_bytes / 2**30)} GiB"]
        names = [gpu.name for gpu in self.gpus]
        return ", ".join(parts + [f"{names.count(name)} x {name}" for name in sorted(set(names))])


class Owner(Stored):
    """The process that writes a run, to tell `running` from killed."""

    host: str
    pid: int
    started: float
    """Seconds after boot, which no change of the clock moves."""


class ProbeStep(Stored):
    digest: int
    samples: int
    learning_rate: float
    loss: float
    gradient_norm: float
    update_norm: float
    skipped: bool
    loss_factor: float = 1.0
    """What the loss was multiplied by to force clipping. `gradient_norm` includes it."""
    received_norm: float | None = None
    """The norm of the gradient that the optimizer received, if the runner shows its state."""
    received_norms: dict[str, float] = {}
    """The same for each parameter. Only the fp32 probe keeps them."""


class Probe(Stored):
    precision: str
    seed: int
    steps: list[ProbeStep]
    replicas_agree: bool | None
    max_grad_norm: float | None = None
    """The clipping limit, or None if there was none."""
    # What planning needs: whether arms fit together, and what a budget buys.
    step_seconds: float
    overhead_seconds: float
    host_memory_bytes: int
    """Summed over the ranks."""
    gpu_memory_bytes: int | None
    peak_flops_per_second: float | None = None
    """Of matrix products in this precision, summed over the ranks."""


class Origin(Stored):
    """Where the figures of a run come from, if not from bench's own ranks."""

    format: str
    file: str
    given: dict[str, Any] = {}
    """What the user said of it."""


class RunRecord(Stored):
    """What is known at launch. All that happens later is an event."""

    format_version: int = FORMAT_VERSION
    id: str
    created: str
    source: Literal["measured", "imported"] = "measured"
    label: str
    stack: str
    job: str
    synthetic: bool = False

    experiment: str | None = None
    arms: list[str] = []
    """The labels of all arms of the experiment, so that a missing one shows."""
    mode: Mode | None = None
    repeat: int = 1
    attempt: int = 1

    workers: int | None = None
    device: str | None = None
    recipe: dict[str, Any] = {}
    contents: dict[str, str | None] = {}
    """Digests of what the recipe's `model`, `data.train` and `data.eval` name."""
    execution: dict[str, Any] = {}
    course: dict[str, Any] = {}
    scores: dict[str, Literal["higher", "lower"]] = {}
    """The task's, with the way that is better. The first is the headline."""
    options: dict[str, Any] = {}
    env: dict[str, str] = {}
    controls: dict[str, Any] = {}

    job_steps: int | None = None
    planned_steps: int | None = None
    """Fewer than `job_steps` in a shortened run."""
    untimed_steps: int = 0

    hosts: list[Host] = []
    python: str | None = None
    versions: dict[str, str] = {}
    packages: dict[str, str] = {}
    probes: list[Probe] = []
    notes: list[str] = []
    owner: Owner | None = None
    origin: Origin | None = None


class StoredArm(Stored):
    label: str
    stack: str
    python: str | None
    env: dict[str, str]
    workers: int
    options: dict[str, Any]
    job: dict[str, Any]
    versions: dict[str, str]
    contents: dict[str, str | None]


class StoredCommand(Stored):
    label: str
    position: int
    """Among all arms, from 0."""
    settings: dict[str, Any]
    env: dict[str, str]


class JobFile(Stored):
    path: str
    recipe: dict[str, Any]
    """As the file gave it, before --set and the arms' keys."""


class ExperimentRecord(Stored):
    """Enough to add repeats later."""

    format_version: int = FORMAT_VERSION
    id: str
    created: str
    job: str
    mode: Mode
    repeats: int
    seeds: list[int] = []
    shortened_steps: int | None = None
    notes: list[str] = []
    host: Host
    other_hosts: list[Host] = []
    job_file: JobFile | None = None
    arms: list[StoredArm]
    commands: list[StoredCommand] = []

    @property
    def labels(self) -> list[str]:
        """Of all arms, as typed."""
        labels = [arm.label for arm in self.arms]
        for command in self.commands:
            labels.insert(command.position, command.label)
        return labels
