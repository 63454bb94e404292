"""Whether the process that was writing a run still lives."""

import os
import socket

import psutil

from bench.store.schema import Owner


def current_owner() -> Owner:
    return Owner(host=socket.gethostname(), pid=os.getpid(), started=_started(psutil.Process()))


def is_gone(owner: Owner) -> bool:
    """False where it cannot be known, as for a run that another host is writing."""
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


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()
