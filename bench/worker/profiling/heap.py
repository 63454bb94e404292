"""Keeps the profiler's use of memory out of the operators' times.

Its small records settle between freed tensors, so that the heap grows in each step. The operator
that first writes to a new page pays for it, and may seem several times as slow as it is.
"""

import os
import resource

import torch

_MOST_BYTES = 2**29


class Heap:
    def __init__(self) -> None:
        self._faults_before, self._steps, self._bytes_per_step = 0, 1, 0.0

    def prepare(self, steps: int) -> None:
        """Touches as many pages as the steps to come will need, by the stretch before them."""
        # Only an allocator that keeps what is freed, as it does in lockstep, can use them again.
        if "MALLOC_TRIM_THRESHOLD_" in os.environ:
            size = int(min(steps * self._bytes_per_step, _MOST_BYTES))
            torch.ones(size, dtype=torch.uint8, device="cpu")
        self._faults_before, self._steps = _page_faults(), steps

    def note_growth(self) -> None:
        faults = _page_faults() - self._faults_before
        self._bytes_per_step = faults * resource.getpagesize() / self._steps


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
