"""Clocks that stamp a point in the device's queue of work, and are read later."""

import time

import torch


class HostClock:
    def stamp(self) -> float:
        return time.perf_counter()

    def reached(self, stamp: float) -> bool:
        return True

    def seconds(self, earlier: float, later: float) -> float:
        return later - earlier

    def drain(self) -> None:
        """Work on a CPU is done when its call returns."""


class CudaClock:
    """Records CUDA events, since synchronising within a step would stall the launch queue."""

    def stamp(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def reached(self, stamp: torch.cuda.Event) -> bool:
        return bool(stamp.query())

    def seconds(self, earlier: torch.cuda.Event, later: torch.cuda.Event) -> float:
        return float(earlier.elapsed_time(later)) / 1000

    def drain(self) -> None:
        """Wait until the device is idle."""
        torch.cuda.synchronize()


Clock = HostClock | CudaClock
