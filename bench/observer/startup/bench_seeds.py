"""Gives the random generators of a probe the same first state in every script.

Left alone they start from the system's entropy, and two scripts that never seed them could not be
compared step by step. A script's own seed still wins, and no two processes get the same state.
"""

import fcntl
import os
import pickle
import sys
import zlib
from pathlib import Path
from typing import Any

_STATE_GETTERS = {"random": "getstate", "numpy.random": "get_state"}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def install(after_import: Any, scratch: Path) -> None:
    """Seeding waits for torch, since a process that was spawned has no name before that."""
    first_states = {}

    def remember(module: Any) -> None:
        first_states[module.__name__] = _state(module)

    def seed_all(torch: Any) -> None:
        seed = _own_seed(scratch)

        def seed_if_untouched(module: Any) -> None:
            if _state(module) == first_states[module.__name__]:
                module.seed(seed)

        if seed is not None:
            torch.manual_seed(seed)
            for name in _STATE_GETTERS:
                after_import(name, seed_if_untouched)

    for name in _STATE_GETTERS:
        after_import(name, remember)
    after_import("torch", seed_all)


def _state(module: Any) -> bytes:
    return pickle.dumps(getattr(module, _STATE_GETTERS[module.__name__])())


def _own_seed(scratch: Path) -> Any:
    """Returns None if a living process that cannot be told from this one has that seed."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), None)
    multiprocessing = sys.modules.get("multiprocessing")
    process = multiprocessing.current_process().name if multiprocessing else "MainProcess"
    # A launcher has no rank, and so does not take the lock of its first rank.
    lock = scratch / f"seed-{zlib.crc32(f'{rank} {process}'.encode())}"
    try:
        fcntl.flock(os.open(lock, os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return None
    return zlib.crc32(f"{rank or 0} {process}".encode())
