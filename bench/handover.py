"""Hands arguments to another bench in its environment, since they may hold secrets.

Every user of a machine can list a process's arguments, and only its owner can read its environment.
"""

import os
import shlex
from collections.abc import Sequence

_VARIABLE = "BENCH_ARGUMENTS"


def split(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the first two words, a module and its command, and variables that hold the rest."""
    return list(words[:2]), {_VARIABLE: shlex.join(words[2:])}


def received() -> list[str]:
    """Returns the arguments that were handed to this process. Its children do not inherit them."""
    return shlex.split(os.environ.pop(_VARIABLE, ""))
