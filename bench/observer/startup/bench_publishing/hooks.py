"""What the file of each service uses to change its library."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRATCH = Path(os.environ.get("BENCH_OBSERVER", ""))
AFTER_IMPORT: list[tuple[str, Callable[[Any], None]]] = []
"""The names of modules, each with a function to call on that module once it has been imported."""


def after_import(*names: str) -> Callable[[Callable[[Any], None]], None]:
    return lambda function: AFTER_IMPORT.extend((name, function) for name in names)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper`, which gets the original before the other arguments.

    A version of the library that has no such function has nothing to hold back there.
    """
    if not hasattr(owner, name):
        return
    original = getattr(owner, name)
    is_bound = isinstance(owner, type) and getattr(original, "__self__", None) is owner

    @functools.wraps(original)
    def patched(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, staticmethod(patched) if is_bound else patched)


def skip(owner: Any, names: str, service: str) -> None:
    """Makes each of these functions do nothing. `names` are separated by spaces."""
    for name in names.split():
        around(owner, name, lambda *_, **__: note_held_back(service))


def by_name(function: Callable[..., Any], arguments: Any, named: Any) -> dict[str, Any]:
    """Gives a call's arguments by name, however they were passed."""
    import inspect  # it is slow to import, and most launches never need it

    names = inspect.signature(function).parameters
    return {**dict(zip(names, arguments)), **named}  # noqa: B905 - this may be Python 3.9


@functools.lru_cache(None)
def note_held_back(service: str) -> None:
    """The launcher reads this file, and tells the user."""
    with (SCRATCH / "held-back").open("a") as file:
        file.write(f"{service}\n")
