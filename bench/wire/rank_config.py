"""Everything that the launcher tells a rank before it starts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROBE_STEPS = 4
PROBE_CLIP_LIMIT = 256.0
"""The probe clips at no more than this, so that a gradient beyond the limit still fits in fp16."""
CHECKPOINT_FILES = ("model.safetensors", "optimizer.safetensors", "state.json")


@dataclass(frozen=True)
class RankConfig:
    runner: str
    options: dict[str, Any]
    workload: str
    job: dict[str, Any]
    """Every job key, resolved."""
    workers: int
    device: str
    initial_state: str
    train_folder: str | None
    schedule_steps: int
    """The length of the learning-rate schedule, however many steps are granted."""
    timeout_seconds: int
    eval_folder: str | None = None
    probe: bool = False
    is_trial: bool = False
    """Whether the launch only steers a search. Its runner was not yet asked for a refusal."""
    profile: dict[str, Any] | None = None
    """The fields of a ProfilePlan, in a launch that is made for a profile."""
    profile_folder: str = ""
    model_class: str = "AutoModelForQuestionAnswering"
    checkpoint: str | None = None
    """The folder to go on from, which was written after step `steps_done`."""
    steps_done: int = 0
    meeting: dict[str, Any] = field(default_factory=dict)
    """On several hosts, the fields of Place that say how to reach the other ranks."""

    @property
    def forkable(self) -> bool:
        """No interval rests on a forked rank. Only on a CPU, since CUDA may not survive a fork."""
        return (self.probe or self.is_trial) and self.device == "cpu"

    @property
    def ranks_per_host(self) -> int:
        return int(self.workers // self.meeting.get("hosts", 1))

    def memory_need(self) -> str:
        """Says how much memory the training state needs, for a rank that has run out of it."""
        weights = sum(
            file.stat().st_size for file in Path(self.initial_state).glob("*.safetensors")
        )
        # AdamW keeps two moments beside each gradient. LoRA trains next to nothing.
        copies = 1 if self.job.get("lora_rank") else 4 if self.job["optimizer"] == "adamw" else 2
        gib = weights * copies / 2**30
        return (
            f"Apart from activations, weights, gradients and optimizer state need {gib:.2f} GiB "
            f"on each rank, or {gib / self.workers:.2f} GiB under fsdp or deepspeed:stage=3."
        )

    def ranks_of(self, host: int) -> range:
        return range(host * self.ranks_per_host, (host + 1) * self.ranks_per_host)

    @property
    def micro_batches(self) -> int:
        """The number that one rank takes in one step. The last of them may be smaller."""
        return int(-(-self.job["global_batch"] // (self.workers * self.job["micro_batch"])))
