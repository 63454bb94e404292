"""Defines the errors that users see as a message, without a traceback."""

import difflib
import errno
import os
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
    """A limit on the size of files counts too. Libraries written in Rust give only the text."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    said = any(os.strerror(code) in str(error) for code in codes)
    return said or (isinstance(error, OSError) and error.errno in codes)


def require_utf8(text: str) -> None:
    """Results are JSON, which cannot hold the stray bytes that a file's name may have."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BenchError(f"{text!a} is not UTF-8. Rename it, or choose another.") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown name with the closest known name and a list of all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."
