"""Everything that the launcher tells a rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

SKIPPED_STEPS = 2
"""Before a trace. The first makes the optimizer's state, and the second DDP's buckets."""
TRACED_STEPS = 3


@dataclass(frozen=True)
class Order:
    runner: str
    options: dict[str, Any]
    workload: str
    job: dict[str, Any]
    """Every job key, resolved."""
    workers: int
    device: str
    initial_state: str
    train_folder: str | None
    eval_folder: str | None
    schedule_steps: int
    """The length of the learning-rate schedule, however many steps are granted."""
    probe: bool
    timeout_seconds: int
    trace_folder: str | None = None
    """Where a profiler trace goes, in a launch that is made for one."""

    @property
    def micro_batches(self) -> int:
        """Per rank and step, rounded up: the last one may be smaller."""
        return int(-(-self.job["global_batch"] // (self.workers * self.job["micro_batch"])))
