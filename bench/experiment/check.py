"""`bench check`: only the parity probes, which take seconds instead of minutes."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.analysis.comparison import Comparison
from bench.analysis.pairing import compare_probed
from bench.analysis.results import load_results
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.repeats import Experiment
from bench.launch import interrupts, process
from bench.launch.arm import Plan
from bench.planning.planner import make_plan
from bench.planning.request import RunOptions
from bench.store.schema import Probe

_KEEP = ".keep"


def check(options: RunOptions) -> list[Comparison]:
    """Compares each arm with the first, or a lone arm with itself."""
    plan = make_plan(replace(options.request(), mode="sequential", repeats=1))
    for arm in (arm for arm in plan.arms if not arm.is_paced):
        raise BenchError(f"bench cannot see inside a {arm.noun}. Give {arm.label} with --script.")
    with _scratch_folder() as scratch, Display() as display, interrupts.handled():
        for line in plan.notes:
            display.say(line)
        found = probe_arms(plan, scratch, display)
        if any(run and run.error for each in found for run in each.examples):
            (scratch / _KEEP).touch()  # the error names a log in this folder
    return found


def probe_arms(
    plan: Plan, folder: Path, display: Display, known: Mapping[str, list[Probe]] | None = None
) -> list[Comparison]:
    """Probes the arms whose probes are not `known`, in a new experiment below `folder`."""
    experiment = Experiment.create(plan, folder, "check", display, Coordinator())
    experiment.probes |= known or {}
    experiment.probe(experiment.record.labels)
    # A run without steps carries each arm's probes and settings to the usual analysis.
    for arm in (arm for arm in plan.arms if arm.label in experiment.probes):
        arm.open_run(experiment, repeat=1).end("interrupted")
    runs = {run.record.label: run for run in load_results([experiment.folder])}
    baseline, *others = (runs[arm.label] for arm in plan.arms)
    return [compare_probed(baseline, run) for run in others or [baseline]]


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="bench-check-"))
    process.delete_with_bench(folder)
    try:
        yield folder
    finally:
        process.delete_with_bench(folder, False)
        if not (folder / _KEEP).exists():
            shutil.rmtree(folder, ignore_errors=True)
