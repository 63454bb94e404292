"""`bench check`: only the parity probes, which take seconds instead of minutes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench.analysis.comparison import Comparison
from bench.analysis.pairing import compare_probed
from bench.analysis.results import load_results
from bench.cache import cache_dir
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.against import request_of
from bench.experiment.repeats import Experiment
from bench.launch import interrupts
from bench.launch.arm import Plan, Reach
from bench.launch.protection import Protection
from bench.launch.scratch import ScratchFolder
from bench.planning.planner import make_plan
from bench.planning.request import Request, RunOptions
from bench.store.schema import Probe

_REACH = Reach(seconds=8.0, steps=1000)
_MOST_STEPS = 20_000


def check(options: RunOptions) -> list[Comparison]:
    """Compares each arm with the first, or a lone arm with itself."""
    protection = Protection(options.writable)  # there is no results folder to put layers in
    with interrupts.handled(), request_of(options) as request:
        return _check(replace(request, mode="sequential", repeats=1, protection=protection))


def _check(request: Request) -> list[Comparison]:
    plan = make_plan(replace(request, budget_seconds=None))
    reach = _REACH
    if request.budget_seconds:
        reach = Reach(request.budget_seconds / len(plan.arms), _MOST_STEPS)
    plan = replace(plan, reach=replace(reach, is_alone=len(plan.arms) == 1))
    for arm in (arm for arm in plan.arms if not arm.is_paced):
        raise BenchError(f"bench cannot see inside a {arm.noun}. Give {arm.label} with --script.")
    scratch = ScratchFolder("bench-check-", room_for_weights())
    with scratch as folder, Display() as display:
        for line in plan.notes:
            display.say(line)
        found = probe_arms(plan, folder, display)
        if any(run and run.error for each in found for run in each.examples):
            scratch.keep()  # the error names a log in this folder
    return found


def room_for_weights() -> Path | None:
    """A check has no results to put them beside, and /tmp is often small or in memory."""
    folder = cache_dir() / "checks"
    with suppress(OSError):
        if not os.environ.get("TMPDIR"):
            folder.mkdir(parents=True, exist_ok=True)
            return folder if os.access(folder, os.W_OK) else None
    return None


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
