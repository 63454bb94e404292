"""Runners, tasks and importers are found by entry point, built-in ones like anyone's."""

import functools
from importlib.metadata import entry_points

from bench.errors import BenchError, suggest

_GROUPS = {"stack": "bench.runners", "task": "bench.tasks", "importer": "bench.importers"}
_OWN_PACKAGES = ("bench.", "bench_runners.")


@functools.cache
def references(kind: str) -> dict[str, str]:
    """Each installed plugin's name and `module:Class`. Nothing is imported.

    Another package's plugin keeps its name when bench gains one of the same.
    """
    points = sorted(
        (point.name, not point.value.startswith(_OWN_PACKAGES), point.value)
        for point in entry_points(group=_GROUPS[kind])
    )
    return {name: value for name, _, value in points}


def reference(kind: str, name: str) -> str:
    known = references(kind)
    if name not in known:
        raise BenchError(f"There is no {kind} named {name!r}. {suggest(name, known)}")
    return known[name]
