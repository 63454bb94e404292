"""The one error that users see without a traceback."""

import difflib
from collections.abc import Iterable


class BenchError(Exception):
    """Bad usage or input. The message names the cause and the fix; the exit code is 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, and all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."
