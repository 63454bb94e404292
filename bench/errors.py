"""The errors that users see without a traceback."""

import difflib
import errno
from collections.abc import Iterable


class BenchError(Exception):
    """Bad usage or input. The message names the cause and the fix; the exit code is 2."""

    exit_code = 2


class ExperimentError(BenchError):
    """An experiment that began well cannot go on."""

    exit_code = 1


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, and all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."
