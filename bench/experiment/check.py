"""`bench check`: only the parity probes, which take seconds instead of minutes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.pairing import compare_probed
from bench.analysis.results import load_results
from bench.analysis.summary import Result
from bench.cache import cache_dir
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.against import request_of
from bench.experiment.check_resume import check_resume
from bench.experiment.repeats import Experiment
from bench.launch import interrupts
from bench.launch.arm import Plan, Reach
from bench.launch.protection import Protection
from bench.launch.scratch import ScratchFolder
from bench.parity.findings import Difference
from bench.planning.planner import make_plan
from bench.planning.request import CheckOptions, Request
from bench.store import records
from bench.store.schema import Probe
from bench.store.write import new_run_folder

_REACH = Reach(seconds=8.0, steps=1000)
_MOST_STEPS = 20_000
_TOO_LITTLE = (
    "the record has no weights to start this script from, which `bench check --save FILE --full` "
    "would store"
)


def check(options: CheckOptions) -> list[Comparison]:
    """Compares each arm with the first, or a lone arm with itself or with a record."""
    options.require_one_mode()
    if options.save:
        records.require_free(options.save)
    scratch = ScratchFolder("bench-check-", _room_for_weights())
    with scratch as folder, Display() as display, interrupts.handled():
        if options.resume or options.resume_with is not None:
            found = check_resume(options, folder, display)
        else:
            with request_of(options) as request:
                found = _check(_planned(options, request), options, folder, display)
        if any(each.reasons for each in found):
            scratch.keep()  # the error names a log in this folder
    return found


def _planned(options: CheckOptions, request: Request) -> Plan:
    protection = Protection(options.writable)  # there is no results folder to put layers in
    untimed = replace(request, mode="sequential", repeats=1, budget_seconds=None)
    plan, reach = make_plan(replace(untimed, protection=protection)), _REACH
    if request.budget_seconds:
        reach = Reach(request.budget_seconds / len(plan.arms), _MOST_STEPS)
    for arm in (arm for arm in plan.arms if not arm.is_paced):
        raise BenchError(f"bench cannot see inside a {arm.noun}. Give {arm.label} with --script.")
    is_alone = len(plan.arms) == 1 and not (options.save or options.baseline)
    return replace(plan, reach=replace(reach, is_alone=is_alone))


def _check(plan: Plan, options: CheckOptions, folder: Path, display: Display) -> list[Comparison]:
    for line in plan.notes:
        display.say(line)
    if options.baseline:
        return [_against_a_record(plan, options.baseline, folder, display)]
    if not options.save:
        return probe_arms(plan, folder, display)
    experiment = Experiment.create(plan, folder, "check", display, Coordinator())
    (run,) = _probed(experiment, keeps_evidence=True)
    if not run.error:
        records.write(options.save, run.record, experiment.baseline_folder, options.full)
        display.say(f"Wrote {options.save} ({units.size(options.save.stat().st_size)}).")
    return [compare_probed(run, run)]


def _against_a_record(plan: Plan, file: Path, folder: Path, display: Display) -> Comparison:
    experiment = Experiment.create(plan, folder, "check", display, Coordinator())
    record = records.unpack(file, experiment.baseline_folder)
    is_full = (experiment.baseline_folder / "weights").exists()
    label = file.name if file.name != plan.arms[0].label else "the record"
    place = new_run_folder(folder / "record", record.model_copy(update={"label": label}))
    (old,), (new,) = load_results([place]), _probed(experiment)
    found = compare_probed(old, new)
    if found.parity.level != "unknown" or is_full or new.error:
        return found
    advice = Difference("unknown", "evidence", _TOO_LITTLE)
    parity = replace(found.parity, differences=(*found.parity.differences, advice))
    return replace(found, parity=parity)


def _room_for_weights() -> Path | None:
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
    baseline, *others = _probed(experiment)
    return [compare_probed(baseline, run) for run in others or [baseline]]


def _probed(experiment: Experiment, keeps_evidence: bool = False) -> list[Result]:
    arms = experiment.plan.arms
    experiment.probe(experiment.record.labels, keeps_evidence)
    # A run without steps carries each arm's probes and settings to the usual analysis.
    for arm in (arm for arm in arms if arm.label in experiment.probes):
        arm.open_run(experiment, repeat=1).end("interrupted")
    runs = {run.record.label: run for run in load_results([experiment.folder])}
    return [runs[arm.label] for arm in arms]
