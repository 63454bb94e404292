"""Reads stored runs and analyses them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from bench.analysis import logged, measured
from bench.analysis.summary import Result
from bench.store.read import Run, read_runs

Skip = Callable[[str], None]


def analyse(run: Run) -> Result:
    return logged.analyse(run) if run.record.origin else measured.analyse(run)


def load_results(paths: Iterable[Path], skip: Skip | None = None) -> list[Result]:
    """Gives the oldest run first. An unreadable run goes to `skip`, or is an error without it."""
    results = map(analyse, read_runs(paths, skip))
    return sorted(results, key=lambda result: (result.record.created, result.record.id))
