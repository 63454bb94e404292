"""Finds out which rank this process is, and waits for the launcher to grant it steps."""

import multiprocessing
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from bench.observer.frameworks import horovod
from bench.wire.channel import Channel, Heartbeat
from bench.wire.messages import Ended, FirstStep, Train

_SAVE_SECONDS = 60.0


def rank_and_workers() -> tuple[int, int]:
    if found := horovod.rank_and_workers():
        return found
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Link:
    def __init__(self, scratch: Path) -> None:
        self.rank, self.workers = rank_and_workers()
        (counter := scratch / f"heartbeat-{self.rank}").write_bytes(bytes(8))
        self.heartbeat = Heartbeat(counter)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(scratch / "socket"))
        self._channel, self._greeted = Channel(connection.detach()), False

    def wait_for_steps(self) -> int:
        """Returns how many steps are granted, or 0 if the script is to end here."""
        if self._greeted:
            request = self._channel.wait()
        else:
            self._greeted = True
            request = self._channel.exchange(FirstStep(self.rank, self.workers, os.getpid()))
        return request.steps if isinstance(request, Train) else 0

    def settle(self, is_probe: bool) -> int:
        """Waits for the launcher to kill this process, or to let a probe go on to its next epoch.

        Leaving by an exception would run the script's own handlers, which often save a checkpoint.
        """
        if not is_probe:
            finishing = threading.Thread(target=_finish_background_work, daemon=True)
            finishing.start()
            finishing.join(_SAVE_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
        return self.wait_for_steps()

    def say_ended(self) -> None:
        self._channel.send(Ended(crashed=hasattr(sys, "last_value")))


def _finish_background_work() -> None:
    """Waits for what Python would wait for at exit, such as a checkpoint that a thread writes."""
    for shut_down_pool in reversed(vars(threading)["_threading_atexits"]):
        shut_down_pool()
    others: list[Any] = [each for each in threading.enumerate() if each != threading.main_thread()]
    for worker in others + multiprocessing.active_children():
        if not worker.daemon:
            worker.join()
