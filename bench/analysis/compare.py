"""The two forms of `bench compare`: arms of one experiment, and two sets of experiments."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from bench import units
from bench.analysis import intervals
from bench.analysis.arms import ArmRuns, ExperimentRuns, experiments, peak_memory_bytes
from bench.analysis.comparison import (
    WITHOUT_EARLY_STOPS,
    Comparison,
    Outcome,
    Rules,
    conclude,
    paired_outcome,
    quality_outcomes,
    unfinished,
)
from bench.analysis.parity import parity_of_pairs
from bench.analysis.summary import Result, Summary
from bench.analysis.verdicts import Metric
from bench.errors import BenchError, suggest

_FIGURES: dict[str, Callable[[Summary], float | None]] = {
    "speed": lambda summary: summary.samples_per_second,
    "peak_memory": peak_memory_bytes,
}


class _Kind(NamedTuple):
    """Only experiments that agree in all of this are pooled."""

    machine: str | None
    mode: str | None
    fingerprint: str | None
    settings: Sequence[object]


def compare_experiment(experiment: ExperimentRuns, baseline: str, rules: Rules) -> list[Comparison]:
    arms = experiment.arms
    if baseline not in arms:
        raise BenchError(f"{experiment.id} has no arm {baseline!r}. {suggest(baseline, arms)}")
    if len(arms) < 2:
        raise BenchError(
            f"{experiment.id} has only one arm. Run with two --stack arguments, or compare two "
            "experiments with `bench compare OLD NEW`."
        )
    return [
        compare_arms(arms[baseline], arm, rules) for arm in arms.values() if arm.label != baseline
    ]


def compare_arms(baseline: ArmRuns, candidate: ArmRuns, rules: Rules) -> Comparison:
    """Arms of one experiment pair up by repeat."""
    old, new = ({run.record.repeat: run for run in arm.runs} for arm in (baseline, candidate))
    faults = unfinished([*candidate.runs, *baseline.runs])
    for arm, own, other in ((candidate, new, old), (baseline, old, new)):
        if missing := ", ".join(map(str, sorted((other.keys() or {1}) - own.keys()))):
            faults.append(f"{arm.label} has no run for repeat {missing}. Run `bench resume`.")
    pairs = [(old[repeat], new[repeat]) for repeat in old if repeat in new]
    good = [(a, b) for a, b in pairs if a.completed and b.completed]
    stopped_apart = sum(a.outlasted(b) or b.outlasted(a) for a, b in good)
    outcomes = []
    for name, read in _FIGURES.items():
        fair = [(a, b) for a, b in good if name != "speed" or a.kept_step_with(b)]
        values = [(read(a.summary) or 0, read(b.summary) or 0) for a, b in fair]
        if not fair and stopped_apart:
            outcomes.append(Outcome(rules.metrics[name], None, "inconclusive", WITHOUT_EARLY_STOPS))
        elif good and not fair:
            advice = "no repeat took turns throughout: `bench resume PATH --add-repeats 3`"
            outcomes.append(Outcome(rules.metrics[name], None, "inconclusive", advice, 3))
        elif values and all(0 < value < math.inf for pair in values for value in pair):
            outcomes.append(paired_outcome(rules.metrics[name], values))
        else:
            outcomes.append(
                _unmeasured(rules.metrics[name], [run for pair in good for run in pair])
            )
    completed = [a for a, _ in good], [b for _, b in good]
    outcomes += quality_outcomes(*completed, rules)
    labels = (baseline.label, candidate.label)
    found = conclude(labels, *completed, parity_of_pairs(good or pairs), outcomes, faults, rules)
    if not (apart := sum(not a.kept_step_with(b) for a, b in good)):
        return found
    causes = ["after the other had stopped early"] if stopped_apart else []
    causes += ["after a resume"] if apart > stopped_apart else []
    note = (
        f"The speed ratio leaves out {units.count(apart, 'repeat')} in which an arm went on "
        f"alone, {' or '.join(causes)}."
    )
    return replace(found, reasons=[note, *found.reasons], left_out=note)


def compare_sets(old: Sequence[Result], new: Sequence[Result], rules: Rules) -> list[Comparison]:
    """Match arms by label. Runs that both sides hold count for the smaller side alone."""
    shared = {run.summary.id for run in old} & {run.summary.id for run in new}
    if len(shared) < len(old):
        old = [run for run in old if run.summary.id not in shared]
    elif len(shared) < len(new):
        new = [run for run in new if run.summary.id not in shared]
    before, after = _arms_by_label(old), _arms_by_label(new)
    comparisons = [
        _compare_label(label, before[label], after.get(label, []), rules) for label in before
    ]
    if extra := [label for label in after if label not in before]:
        note = f"Only NEW has {', '.join(extra)}, so nothing is compared with it."
        comparisons[0] = replace(comparisons[0], reasons=[*comparisons[0].reasons, note])
    return comparisons


def compare_unpaired(
    labels: tuple[str, str], old: Sequence[ArmRuns], new: Sequence[ArmRuns], rules: Rules
) -> Comparison:
    """Launches of one experiment share its drift, so for speed each experiment counts once."""
    before, after = ([run for arm in side for run in arm.completed] for side in (old, new))
    faults = unfinished([run for arm in new for run in arm.runs])
    if not new or not all(arm.runs for arm in new):
        faults.append(f"{labels[1]} is missing from the new runs.")
    if not before:
        faults.append(f"{labels[0]} has no completed run among the old ones.")
    outcomes = []
    for name, read in _FIGURES.items():
        metric = rules.metrics[name]
        if (
            not before
            or not after
            or not all(0 < (read(r.summary) or 0) < math.inf for r in before + after)
        ):
            outcomes.append(_unmeasured(metric, before + after))
            continue
        sides = [
            [[math.log(read(run.summary) or 0) for run in arm.completed] for arm in side]
            for side in (old, new)
        ]
        if name == "speed":
            units_ = [[fmean(logs) for logs in side if logs] for side in sides]
            advice = (
                f"{len(units_[0])} old and {len(units_[1])} new experiments cannot tell this from "
                "the machine's drift. Add experiments, or run old and new as arms of one"
            )
        else:
            units_ = [[value for logs in side for value in logs] for side in sides]
            advice = "it needs more launches on each side"
        interval = intervals.difference(*units_).exp()
        verdict = metric.judge(interval)
        outcomes.append(
            Outcome(metric, interval, verdict, advice if verdict == "inconclusive" else None)
        )
    outcomes += quality_outcomes(before, after, rules) if after else []
    by_seed = {run.summary.seed: run for run in before}
    pairs = [(by_seed[run.summary.seed], run) for run in after if run.summary.seed in by_seed]
    parity = parity_of_pairs(pairs or zip(before[-1:], after[-1:], strict=False))
    return conclude(labels, before, after, parity, outcomes, faults, rules)


def _unmeasured(metric: Metric, runs: Sequence[Result]) -> Outcome:
    if any(run.record.origin for run in runs):
        return Outcome(
            metric, None, "inconclusive", "a log does not give it", gates=metric.name == "speed"
        )
    if runs and not any(run.record.planned_steps for run in runs):
        return Outcome(metric, None, "inconclusive", "these runs trained no steps")
    return Outcome(metric, None, "invalid", "a figure is missing or NaN")


def _arms_by_label(results: Sequence[Result]) -> dict[str, list[ArmRuns]]:
    arms: dict[str, list[ArmRuns]] = {}
    for experiment in experiments(results):
        for label, arm in experiment.arms.items():
            arms.setdefault(label, []).append(arm)
    return arms


def _compare_label(label: str, old: list[ArmRuns], new: list[ArmRuns], rules: Rules) -> Comparison:
    def kind(arm: ArmRuns) -> _Kind:
        summary, record = arm.runs[0].summary, arm.runs[0].record
        settings = [record.stack, record.workers, record.execution, record.options, record.env]
        return _Kind(summary.machine, summary.mode, summary.fingerprint, settings)

    def like(model: ArmRuns, arms: list[ArmRuns]) -> list[ArmRuns]:
        return [arm for arm in arms if not arm.runs or kind(arm) == kind(model)]

    old = [arm for arm in old if arm.runs]
    started = [arm for arm in new if arm.runs]
    if not old or not started:
        return compare_unpaired((label, label), old, new, rules)
    # Each side is of one kind: that of the latest new experiment, and the old one nearest to it.
    wanted = kind(started[-1])
    nearest = max(reversed(old), key=lambda arm: list(map(operator.eq, kind(arm), wanted)))
    kept_old, kept_new = like(nearest, old), like(started[-1], new)
    (old_machine, old_mode, *_), (new_machine, new_mode, *_) = kind(nearest), wanted
    if old_mode != new_mode:
        raise BenchError(
            f"The old runs of {label} are {old_mode} and the new ones {new_mode}, and step times "
            f"of different modes cannot be compared. Run the new ones with --mode {old_mode}."
        )
    notes = []
    if old_machine != new_machine:
        notes.append(f"The machines differ: {old_machine}; against {new_machine}.")
        if "machine" not in rules.allowed:
            raise BenchError(f"{notes[0]} To compare them all the same, pass --allow machine.")
    if left_out := len(old) + len(new) - len(kept_old) - len(kept_new):
        notes.append(
            f"Left out {units.count(left_out, 'experiment')} of another machine, mode, recipe "
            "or settings."
        )
    comparison = compare_unpaired((label, label), kept_old, kept_new, rules)
    return replace(comparison, reasons=[*comparison.reasons, *notes])
