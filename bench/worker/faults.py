"""Finds the cause of a rank's error, and says what to do about it."""

from bench.errors import is_disk_full
from bench.wire.messages import Failed
from bench.wire.rank_config import RankConfig

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")


class TaskError(Exception):
    """The job's task breaks its contract, which is no fault of the stack that noticed."""


def describe(error: Exception, config: RankConfig | None) -> Failed:
    if isinstance(error, TaskError):
        return Failed(str(error), "task")
    message = f"{type(error).__name__}: {error}"
    if is_out_of_memory(error):
        need = f" {config.memory_need()}" if config else ""
        return Failed(f"{message.splitlines()[0]} {_less_memory(config)}{need}", "out_of_memory")
    if is_disk_full(error):
        fix = "Free some room, then run `bench resume`"
        return Failed(f"the disk is full ({error}). {fix}", "disk_full")
    return Failed(message, "error")


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(word in text for word in _OUT_OF_MEMORY)


def _less_memory(config: RankConfig | None) -> str:
    if not config:
        return "It is out of memory."
    size = config.job.get("timed_micro_batch", config.job["micro_batch"])  # a probe may halve it
    share = config.job["global_batch"] // config.workers
    if size == 1:
        return (
            "It is out of memory at micro_batch=1. Set gradient_checkpointing=true or a smaller "
            "max_length, or use a smaller model."
        )
    smaller = max(n for n in range(1, size // 2 + 1) if share % n == 0)
    return (
        f"It is out of memory at micro_batch={size}. Set micro_batch={smaller}; the global batch "
        "stays the same."
    )
