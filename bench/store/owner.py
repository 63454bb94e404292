"""Finds out whether the process that was writing a run is still alive."""

import os
import socket
import sys
from pathlib import Path
from typing import IO

import psutil

from bench.drafts import draft_of
from bench.store.schema import Owner

if sys.platform != "win32":
    import fcntl

_LOCK = ".owner"


def current_owner() -> Owner:
    return Owner(host=socket.gethostname(), pid=os.getpid(), started=_started(psutil.Process()))


def hold(folder: Path) -> IO[bytes]:
    """Lock the run until the file is closed or this process ends. Other hosts see the lock too."""
    with draft_of(folder / _LOCK) as draft:
        file = draft.open("wb")
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_gone(owner: Owner, folder: Path) -> bool:
    """Return whether the owner has ended. If unknown, as on another host with no lock, say no."""
    if (locked := _is_locked(folder / _LOCK)) is not None:
        return not locked
    if owner.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(owner.pid)
        reused = abs(_started(process) - owner.started) > 2
        return reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


def _is_locked(path: Path) -> bool | None:
    if sys.platform == "win32":
        return None
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()
