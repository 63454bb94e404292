"""The known slowdown with which `bench calibrate` tests a machine."""

import time


def added_delay(fraction: float, seconds: float, previous: float | None) -> float:
    """Returns how long to wait after a step that took `seconds` on this rank.

    Those include any wait for another rank's delay, which would make the delays grow from step to
    step. The time since the previous step's work ended is the same on all ranks, and limits them.
    """
    shared = seconds if previous is None else (seconds + previous) / (1 + fraction)
    return fraction * min(seconds, shared)


def spin(seconds: float) -> None:
    """Sleeping would overshoot, and would let the core cool down for the next step."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
