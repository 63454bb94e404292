"""A torch profiler trace of a few steps, in a launch that is never timed."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import profiler

from bench.wire.rank_config import SKIPPED_STEPS, TRACED_STEPS

Step = TypeVar("Step")


def tracer(folder: str, rank: int, steps_done: int = 0) -> profiler.profile:
    wait = SKIPPED_STEPS - steps_done - 1
    path = f"{folder}/rank-{rank}.trace.json.gz"
    return profiler.profile(
        schedule=profiler.schedule(wait=wait, warmup=1, active=TRACED_STEPS, repeat=1),
        record_shapes=True,
        on_trace_ready=lambda trace: trace.export_chrome_trace(path),
    )


def traced(steps: Iterable[Step], folder: str, rank: int) -> Iterator[Step]:
    with tracer(folder, rank) as trace:
        for step in steps:
            yield step
            trace.step()
