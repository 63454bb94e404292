"""Finds runners, tasks and importers by entry point. The built-in ones are found the same way."""

import functools
from importlib.metadata import entry_points

from bench.errors import BenchError, suggest

_GROUPS = {"stack": "bench.runners", "task": "bench.tasks", "importer": "bench.importers"}
_OWN_PACKAGES = ("bench.", "bench_runners.")


@functools.cache
def references(kind: str) -> dict[str, str]:
    """Map each installed plugin's name to its `module:Class`, without importing anything.

    If bench has a plugin with the same name as another package's, the other package's wins.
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
