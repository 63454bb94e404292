"""What is held still so that arms are measured alike. All of it is recorded with each run."""

import os
from dataclasses import dataclass

from bench.collect.machine import physical_cores
from bench.jobs.arms import is_safe_to_store
from bench.launch.environment import OFFLINE_ENV
from bench.launch.plan import ArmPlan, Plan

# glibc then keeps freed memory, instead of faulting it in again by rules that differ per launch.
_FIXED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True)
class Controls:
    variables: dict[str, str]
    cores: list[list[int]]
    """Per rank; empty when ranks are not pinned."""
    timeout_seconds: int

    def recorded(self) -> dict[str, object]:
        return {
            "variables": self.variables,
            "pinned_cores": self.cores or None,
            "inherited_variables": inherited_variables(),
        }


def inherited_variables() -> dict[str, str]:
    """The libraries' tuning switches in bench's own environment, which every rank inherits."""
    return {name: value for name, value in os.environ.items() if is_safe_to_store(name, value)}


def controls_for(arm: ArmPlan, plan: Plan) -> Controls:
    threads = arm.job.execution.threads or 1
    variables = OFFLINE_ENV | {
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }
    if plan.mode == "sequential":
        # Longer than bench's own patience, so that a hang is named by bench.
        return Controls(variables, [], max(3600, int(2 * arm.job.measurement.hang_seconds)))
    cores = physical_cores()
    # The same width for every arm, so that equal ranks sit on equal cores.
    width = max(threads, len(cores) // max(other.workers for other in plan.arms))
    pinned = [
        sorted({cpu for n in range(width) for cpu in cores[(rank * width + n) % len(cores)]})
        for rank in range(arm.workers)
    ]
    # A stopped arm must outlast the others' turns, of which evaluation is the longest.
    return Controls(variables | _FIXED_ALLOCATOR, pinned, timeout_seconds=7 * 86400)
