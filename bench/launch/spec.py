"""Everything that is decided about a launch of ranks before it starts."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from bench.collect.machine import physical_cores
from bench.jobs.arms import is_safe_to_store
from bench.launch.environment import OFFLINE_ENV, Environment
from bench.wire.rank_config import RankConfig

# glibc then keeps freed memory, instead of faulting it in again by rules that differ per launch.
_FIXED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# glibc's per-thread cache holds on to the scraps beside freed tensors, so that their room cannot be
# used again. Horovod's memory on a CPU then grows with every step. See docs/stacks.md.
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"
# The profiler keeps a small record of each operator, which glibc would put into those very scraps.
# No freed tensor's room could then be used again, and each step would take hundreds of MB more.
_NO_FAST_BINS = "glibc.malloc.mxfast=0"
# Horovod's ranks are always waiting for each other, and would give up after a pause of 30 s.
_PATIENT_HOROVOD = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(7 * 86400)}


@dataclass(frozen=True)
class Controls:
    """What bench holds constant so that arms are measured alike. It is stored with each run."""

    variables: dict[str, str] = field(default_factory=dict)
    cores: list[list[int]] = field(default_factory=list)
    """The cores of each rank. The list is empty when ranks are not pinned."""

    @classmethod
    def sequential(cls, threads: int, device: str) -> "Controls":
        variables = OFFLINE_ENV | {"PYTHONHASHSEED": "0"}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        if device == "cpu":  # the last setting of a tunable wins, so the user's own come last
            tunables = filter(None, [_NO_THREAD_CACHE, os.environ.get("GLIBC_TUNABLES")])
            variables["GLIBC_TUNABLES"] = ":".join(tunables)
        return cls(variables)

    def in_lockstep(self, threads: int, workers: int, most_workers: int) -> "Controls":
        cores = physical_cores()
        # Every arm gets the same width, so that equal ranks sit on equal cores.
        width = max(threads, len(cores) // most_workers)
        pinned = [
            sorted({cpu for n in range(width) for cpu in cores[(rank * width + n) % len(cores)]})
            for rank in range(workers)
        ]
        return Controls(self.variables | _FIXED_ALLOCATOR, pinned)

    @classmethod
    def for_scripts(cls, lockstep: bool) -> "Controls":
        """A script chooses its own threads and cores, and they are part of what is compared."""
        return cls(_FIXED_ALLOCATOR | _PATIENT_HOROVOD if lockstep else {})

    def for_a_profile(self) -> "Controls":
        tunables = filter(None, [_NO_THREAD_CACHE, _NO_FAST_BINS, os.environ.get("GLIBC_TUNABLES")])
        return Controls(self.variables | {"GLIBC_TUNABLES": ":".join(tunables)}, self.cores)

    def recorded(self) -> dict[str, object]:
        return {
            "variables": self.variables,
            "pinned_cores": self.cores or None,
            "inherited_variables": inherited_variables(),
        }


@dataclass(frozen=True)
class LaunchSpec:
    title: str
    label: str
    config: RankConfig
    environment: Environment
    controls: Controls
    last_step: int
    untimed_steps: int
    hosts: int

    @property
    def variables(self) -> Mapping[str, str]:
        return self.controls.variables | dict(self.environment.variables)


def most_untimed(steps: int) -> int:
    """A short run has a short warm-up, but of two steps: DDP rebuilds its buckets in the second."""
    return min(max(2, math.ceil(steps / 4)), max(steps - 1, 0))


def inherited_variables() -> dict[str, str]:
    """The libraries' tuning switches in bench's own environment, which every rank inherits."""
    return {name: value for name, value in os.environ.items() if is_safe_to_store(name, value)}
