"""The kinds of peak memory that a run may have. Only figures of one kind are ever compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.analysis.summary import Result


@dataclass(frozen=True)
class Memory:
    key: str
    """The field of `Resources` that holds this kind."""
    name: str

    def read(self, run: Result) -> int | None:
        # A log gives only what tensors held, and that figure is repeated as its GPU memory.
        if self is RESERVED and run.log.log_format:
            return None
        size: int | None = getattr(run.resources, self.key)
        return size


RESERVED = Memory("peak_gpu_memory_bytes", "GPU memory")
HOST = Memory("peak_host_memory_bytes", "host memory")
_ON_GPU = (
    RESERVED,
    Memory("nvml_peak_process_memory_bytes", "GPU process memory"),
    Memory("peak_gpu_allocated_bytes", "GPU tensor memory"),
)


def best_memory(run: Result) -> Memory | None:
    return next((kind for kind in (*_ON_GPU, HOST) if kind.read(run)), None)


def shared_memory(runs: Sequence[Result]) -> Memory | None:
    """Picks the best kind that all these runs have. If any of them has GPU memory, host memory is
    no substitute for it."""
    on_gpu = any(kind.read(run) for kind in _ON_GPU for run in runs)
    kinds = _ON_GPU if on_gpu else (HOST,)
    return next((kind for kind in kinds if runs and all(map(kind.read, runs))), None)


def shown_memories(runs: Sequence[Result]) -> list[Memory]:
    """Chooses a table's memory columns: the kind that the runs share, or else each run's best."""
    known = [run for run in runs if best_memory(run)]
    best = {shared} if (shared := shared_memory(known)) else set(map(best_memory, known))
    return [kind for kind in (*_ON_GPU, HOST) if kind in best] or [HOST]
