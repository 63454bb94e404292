"""Finds an experiment's unfinished runs, and the checkpoint from which each goes on."""

from collections.abc import Mapping, Sequence

from bench.analysis.arms import FROM_OUTSIDE
from bench.analysis.steps import join_ranks
from bench.store import checkpoints
from bench.store.read import ResumePoint, Run, Unfinished
from bench.store.schema import ExperimentRecord, Mode


def is_unfinished(run: Run, retry_failed: bool) -> bool:
    """A run that failed by its own fault stays failed: trying until it works would hide that."""
    if run.status == "failed":
        return retry_failed or bool(run.events.end and run.events.end.cause in FROM_OUTSIDE)
    return run.status != "completed"


def unfinished_work(
    record: ExperimentRecord, runs: Sequence[Run], repeats: int, retry_failed: bool
) -> dict[int, Unfinished]:
    """Returns what is left to do, by repeat."""
    by_attempt = sorted(runs, key=lambda run: run.record.attempt)
    # An arm that failed its probe has that one run, and would fail again in every repeat.
    first = {run.record.label: run for run in by_attempt if run.record.repeat == 1}
    unfit = {
        label
        for label, run in first.items()
        if run.status == "failed" and not run.events.phases and not is_unfinished(run, retry_failed)
    }
    work = {}
    for repeat in range(1, repeats + 1):
        labels = [label for label in record.labels_of(repeat) if label not in unfit]
        latest = {run.record.label: run for run in by_attempt if run.record.repeat == repeat}
        left = {
            label: latest.get(label)
            for label in labels
            if label not in latest or is_unfinished(latest[label], retry_failed)
        }
        if left:
            work[repeat] = _work(record.mode, labels, left, latest)
    return work


def _work(
    mode: Mode, labels: Sequence[str], left: Mapping[str, Run | None], latest: Mapping[str, Run]
) -> Unfinished:
    # A command or a script keeps no checkpoint of ours, and starts anew.
    runs = {label: run for label, run in left.items() if run and run.record.recipe}
    faults = {label: _checkpoint_faults(run) for label, run in runs.items()}
    usable = {
        label: {step for step, fault in own.items() if not fault} for label, own in faults.items()
    }
    steps = {label: max(own, default=0) for label, own in usable.items()}
    work: Unfinished = dict.fromkeys(left)
    alone = False
    if mode == "lockstep" and not any(steps.values()):
        work = dict.fromkeys(labels)  # nothing is saved, so all can take turns again
    elif mode == "lockstep":
        common = set.intersection(*(usable.get(label, set()) for label in left))
        steps = dict.fromkeys(steps, max(common)) if common else steps
        rivals = {label for label, run in latest.items() if run.status == "completed"}
        alone = bool(rivals) or not common
    for label, run in runs.items():
        later = [fault for step, fault in faults[label].items() if fault and step > steps[label]]
        work[label] = ResumePoint(run, steps[label], alone, later)
    return work


def _checkpoint_faults(run: Run) -> dict[int, str | None]:
    """A checkpoint is of use only while the events of all steps before it are there."""
    recorded, faults = len(join_ranks(run.events.ranks)), dict[int, str | None]()
    for step in checkpoints.steps(run.path):
        why = f"the events of step {recorded + 1:,} are lost" if step > recorded else None
        if not why and step not in (each.step for each in run.events.checkpoints):
            why = "the launcher's events are cut off before it"
        if not why and not checkpoints.is_whole(run.path, step, run.record):
            why = "it is damaged"
        faults[step] = why and f"The checkpoint of step {step:,} was passed over, as {why}."
    return faults
