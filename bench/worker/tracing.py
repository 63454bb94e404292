"""A torch profiler trace of a few steps, in a launch that is never timed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import profiler

from bench.wire.rank_config import SKIPPED_STEPS, TRACED_STEPS
from bench.worker.protocol import Step


def traced(steps: Iterable[Step], path: str) -> Iterator[Step]:
    schedule = profiler.schedule(wait=SKIPPED_STEPS - 1, warmup=1, active=TRACED_STEPS, repeat=1)
    with profiler.profile(
        schedule=schedule,
        record_shapes=True,
        on_trace_ready=lambda trace: trace.export_chrome_trace(path),
    ) as trace:
        for step in steps:
            yield step
            trace.step()
