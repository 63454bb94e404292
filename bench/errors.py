"""Defines the errors that users see as a message, without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BenchError(Exception):
    """Reports bad usage or input. The message names the cause and the fix."""

    exit_code = 2


class ExperimentError(BenchError):
    """Reports that an experiment failed after it had started."""

    exit_code = 1


@contextmanager
def explain_os_errors(failure: str, fix: str) -> Iterator[None]:
    """Turn an OSError into a BenchError that says what failed, why, and how to fix it."""
    try:
        yield
    except OSError as error:
        raise BenchError(f"{failure}: {error.strerror or error}. {fix}") from error


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown name with the closest known name and a list of all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."
