"""The first code of every process that bench starts: `python boot.py CALL_JSON`.

It is run by path, so the interpreter needs no installed bench. It ties the process's life to
its parent's, makes just the packages named in the call importable, and calls one function.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
from typing import Any

PR_SET_PDEATHSIG = 1


class SuppliedPackages:
    """Finds top-level packages by file, without exposing the folders around them."""

    def __init__(self, origins: dict[str, str]) -> None:
        self._origins = origins

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._origins:
            return None
        return importlib.util.spec_from_file_location(name, self._origins[name])


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, even while it is stopped."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.kill(parent, 0)  # raises if it ended before the request was made


def execute(call: dict[str, Any]) -> None:
    die_with(call["parent"])
    faulthandler.register(signal.SIGUSR2)  # the launcher asks a hung rank for its stack this way
    if call["cores"]:
        # Threads inherit the mask, so it is set before any import starts one.
        os.sched_setaffinity(0, call["cores"])
    sys.meta_path.insert(0, SuppliedPackages(call["packages"]))
    module, function = call["function"].split(":")
    getattr(importlib.import_module(module), function)(*call["arguments"])


def main() -> None:
    gc.disable()  # it takes a fifth of the time to import torch; a rank turns it on to train
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    execute(json.loads(sys.argv[1]))


if __name__ == "__main__":
    main()
