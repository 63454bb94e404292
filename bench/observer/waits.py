"""Finds out whether a rank waits for work that is done in the background.

A sleep or a read goes on while lockstep has the rank stopped, so it would cost the rank nothing.
"""

import os
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_SCHEDULER_FIGURES = Path("/proc/thread-self/schedstat")


def has_helpers() -> bool:
    """Whether another thread or a child process could be working for the training thread."""
    idle = sum(type(each).__name__ == "TMonitor" for each in threading.enumerate())  # tqdm's
    if len(sys._current_frames()) > 1 + idle:
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # this reaps no child
    except ChildProcessError:
        return False
    return True


def has_streams() -> bool:
    """Whether a pipe or a socket is open, which another program could fill in the meantime."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False  # the ranks' own sockets cannot be told from any others
    for descriptor in {int(each.name) for each in Path("/proc/self/fd").iterdir()} - {1, 2}:
        with suppress(OSError):  # the listing's own descriptor is closed by now
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                return True
    return False


class WaitClock:
    """Adds up the time in which the calling thread neither runs nor queues for a core.

    Unlike the length of a step, that does not depend on how busy the machine is.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._since: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._enabled:
            self._since = _blocked_seconds()

    def stop(self) -> None:
        if self._since is not None:
            self._seconds += _blocked_seconds() - self._since
            self._since = None

    def take(self) -> float:
        """Stops the clock, and returns its seconds since the last call."""
        self.stop()
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def _blocked_seconds() -> float:
    queued_nanoseconds = 0
    with suppress(FileNotFoundError):  # without this file, queueing counts as waiting
        queued_nanoseconds = int(_SCHEDULER_FIGURES.read_text().split()[1])
    return time.perf_counter() - time.thread_time() - queued_nanoseconds / 1e9
