"""Compares two arms repeat by repeat within an experiment, or else experiment by experiment."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from bench.analysis import intervals
from bench.analysis.arms import ArmRuns, ExperimentRuns, scores_by_seed
from bench.analysis.comparison import Comparison, Outcome, conclude
from bench.analysis.memory import best_memory, shared_memory
from bench.analysis.notes import Note
from bench.analysis.parity import own_faults, parity, parity_of_pairs
from bench.analysis.summary import Result
from bench.analysis.verdicts import MOST_REPEATS, Metric, Rules, Verdict
from bench.errors import BenchError, suggest
from bench.parity.findings import Parity

_Read = Callable[[Result], float | None]
_VERDICTS: dict[str, Verdict] = {"different": "invalid", "unknown": "inconclusive"}


def compare_experiment(experiment: ExperimentRuns, baseline: str, rules: Rules) -> list[Comparison]:
    arms = experiment.arms
    if baseline not in arms:
        raise BenchError(f"{experiment.id} has no arm {baseline!r}. {suggest(baseline, arms)}")
    if len(arms) < 2:
        raise BenchError(
            f"{experiment.id} has only one arm. Run with two --stack arguments, or compare two "
            "experiments with `bench compare OLD NEW`."
        )
    candidates = [arm for arm in arms.values() if arm.label != baseline]
    return [compare_arms(arms[baseline], arm, rules) for arm in candidates]


def compare_arms(baseline: ArmRuns, candidate: ArmRuns, rules: Rules) -> Comparison:
    """Compares two arms of one experiment, pairing their runs by repeat."""
    old, new = ({run.record.repeat: run for run in arm.runs} for arm in (baseline, candidate))
    faults = _unfinished([*candidate.runs, *baseline.runs])
    for arm, own, other in ((candidate, new, old), (baseline, old, new)):
        excused = {repeat for repeat, run in other.items() if arm.label in run.record.stopped}
        if missing := sorted((other.keys() or {1}) - own.keys() - excused):
            faults.append(Note.of("missing_repeats", label=arm.label, repeats=missing))
    pairs = [(old[repeat], new[repeat]) for repeat in old if repeat in new]
    good = [(a, b) for a, b in pairs if a.completed and b.completed]
    stopped_apart = sum(a.outlasted(b) or b.outlasted(a) for a, b in good)
    outcomes, runs = [], [run for pair in good for run in pair]
    looked_before = any(run.record.auto_repeat or run.record.added for run in runs)
    method = intervals.anytime if looked_before else intervals.fixed
    for name, read, what in _figures(runs):
        fair = [(a, b) for a, b in good if name != "speed" or a.kept_step_with(b)]
        values = [(read(a) or 0, read(b) or 0) for a, b in fair]
        if not fair and stopped_apart:
            outcomes.append(
                Outcome(rules.metrics[name], None, "inconclusive", Note.of("early_stops"))
            )
        elif good and not fair:
            advice = Note.of("never_in_turns", added=3)
            outcomes.append(Outcome(rules.metrics[name], None, "inconclusive", advice, 3))
        elif values and all(0 < value < math.inf for pair in values for value in pair):
            outcome = paired_outcome(rules.metrics[name], values, method)
            outcomes.append(replace(outcome, **what))
        else:
            outcomes.append(_unmeasured(rules.metrics[name], runs))
    completed = [a for a, _ in good], [b for _, b in good]
    outcomes += _quality_outcomes(*completed, rules)
    labels = (baseline.label, candidate.label)
    examples = _example([baseline]), _example([candidate])
    found = conclude(
        labels, *completed, parity_of_pairs(good or pairs), outcomes, faults, rules, examples
    )
    found = replace(found, timed_pairs=[(a, b) for a, b in good if a.kept_step_with(b)])
    if not (apart := sum(not a.kept_step_with(b) for a, b in good)):
        return found
    left_out = Note.of("repeats_left_out", stopped=stopped_apart, resumed=apart - stopped_apart)
    return replace(found, reasons=[left_out, *found.reasons], left_out=left_out)


def compare_probed(a: Result, b: Result) -> Comparison:
    """Judges two runs that have only their probes, or one such run by itself, on parity alone."""
    failures = _unfinished([run for run in ((a,) if a is b else (a, b)) if run.status == "failed"])
    first, second = (replace(r, status="completed") if not r.error else r for r in (a, b))
    found = own_faults(first) if a is b else parity(first, second)
    labels = a.record.label, b.record.label
    comparison = conclude(labels, [first], [second], found, [], failures, Rules(), (a, b))
    verdict = "invalid" if failures else _VERDICTS.get(found.level, "pass")
    return replace(comparison, verdict=verdict, reasons=failures, cautions=([], []))


def of_parity(labels: tuple[str, str], found: Parity, failure: str | None = None) -> Comparison:
    """For a check that leaves no runs."""
    faults = [Note.of("stored_text", text=failure)] if failure else []
    comparison = conclude(labels, [], [], found, [], faults, Rules(), (None, None))
    verdict = "invalid" if failure else _VERDICTS.get(found.level, "pass")
    return replace(comparison, verdict=verdict, reasons=faults)


def compare_unpaired(
    labels: tuple[str, str], old: Sequence[ArmRuns], new: Sequence[ArmRuns], rules: Rules
) -> Comparison:
    """Launches of one experiment share its drift, so for speed each experiment counts once."""
    before, after = ([run for arm in side for run in arm.completed] for side in (old, new))
    faults = _unfinished([run for arm in new for run in arm.runs])
    if not new or not all(arm.runs for arm in new):
        faults.append(Note.of("missing_from_new", label=labels[1]))
    if not before:
        faults.append(Note.of("no_old_run", label=labels[0]))
    outcomes = []
    for name, read, what in _figures(before + after):
        metric = rules.metrics[name]
        values = [read(run) or 0 for run in before + after]
        if not (before and after and all(0 < value < math.inf for value in values)):
            outcomes.append(_unmeasured(metric, before + after))
            continue
        sides = [
            [[math.log(read(run) or 0) for run in arm.completed] for arm in side]
            for side in (old, new)
        ]
        if name == "speed":
            samples = [[fmean(logs) for logs in side if logs] for side in sides]
            advice = Note.of("few_experiments", old=len(samples[0]), new=len(samples[1]))
        else:
            samples = [[value for logs in side for value in logs] for side in sides]
            advice = Note.of("few_launches")
        interval = intervals.difference(*samples).exp()
        verdict = metric.judge(interval)
        reason = advice if verdict == "inconclusive" else None
        outcomes.append(Outcome(metric, interval, verdict, reason, **what))
    outcomes += _quality_outcomes(before, after, rules) if after else []
    by_seed = {run.setup.seed: run for run in before}
    pairs = [(by_seed[run.setup.seed], run) for run in after if run.setup.seed in by_seed]
    found = parity_of_pairs(pairs or zip(before[-1:], after[-1:], strict=False))
    examples = (_example(old), _example(new))
    comparison = conclude(labels, before, after, found, outcomes, faults, rules, examples)
    return replace(comparison, timed_pairs=list(zip(before[::-1], after[::-1], strict=False))[::-1])


def paired_outcome(
    metric: Metric, pairs: Sequence[tuple[float, float]], method: intervals.Method = intervals.fixed
) -> Outcome:
    ratio = metric.unit == "ratio"
    differences = [math.log(new / old) if ratio else new - old for old, new in pairs]
    interval = intervals.mean(differences, method)
    interval = interval.exp() if ratio else interval
    verdict = metric.judge(interval)
    outcome = Outcome(metric, interval, verdict, differences=differences)
    may_be_noise = verdict == "regression" and ratio and method is intervals.fixed
    if may_be_noise and not intervals.is_beyond_doubt(differences):
        needed = max(2 * len(pairs), metric.repeats_to_settle(differences, intervals.anytime))
        advice = Note.of("narrow_regression", added=needed - len(pairs))
        return replace(outcome, advice=advice, repeats_needed=needed)
    if verdict != "inconclusive":
        return outcome
    # Repeats that are added after this look are judged by the confidence sequence.
    needed = metric.repeats_to_settle(differences, intervals.anytime if ratio else method)
    if not ratio:
        return replace(outcome, advice=Note.of("more_seeds", needed=needed))
    advice = Note.of("more_repeats", needed=needed, added=needed - len(pairs))
    if len(pairs) == 1:
        advice = replace(advice, kind="one_repeat")
    elif needed >= MOST_REPEATS:
        advice = Note.of("near_limit", most=MOST_REPEATS)
    return replace(outcome, advice=advice, repeats_needed=needed)


def _quality_outcomes(old: Sequence[Result], new: Sequence[Result], rules: Rules) -> list[Outcome]:
    """Only the whole job's scores are judged. A shortened run's depends on where it stopped."""
    old, new = ([run for run in runs if not run.training.shortened] for runs in (old, new))
    outcomes, stopped_apart = [], _stopped_apart(old, new)
    for metric in _score_metrics(old, rules):
        before, after = (scores_by_seed(runs, metric.name) for runs in (old, new))
        scored = [run.scores.quality or {} for run in new]
        unlogged = any(run.record.origin for run in new) and not after
        if not before or not scored or unlogged:
            continue
        scores = [*before.values(), *(quality.get(metric.name, math.nan) for quality in scored)]
        if not all(map(math.isfinite, scores)):
            outcomes.append(Outcome(metric, None, "invalid", Note.of("missing_score")))
            continue
        if stopped_apart:  # the slower learner may overshoot a target further
            outcomes.append(Outcome(metric, None, "inconclusive", Note.of("early_stops")))
            continue
        pairs = [(score, after[seed]) for seed, score in before.items() if seed in after]
        if len(pairs) > 1:
            outcomes.append(paired_outcome(metric, pairs))
            continue
        interval = intervals.difference(list(before.values()), list(after.values()))
        verdict = metric.judge(interval)
        # One seed proves nothing either way. It affects the verdict only if the score fell far.
        lost = interval.estimate * (-1 if metric.direction == "higher" else 1)
        gates = interval.low is not None or lost > metric.threshold
        advice = Note.of("few_seeds") if verdict == "inconclusive" else None
        outcomes.append(Outcome(metric, interval, verdict, advice, gates=gates))
    return outcomes


def _stopped_apart(old: Sequence[Result], new: Sequence[Result]) -> bool:
    pairs = [(a, b) for a in old for b in new]
    of_one_seed = [(a, b) for a, b in pairs if a.setup.seed == b.setup.seed]
    return any(a.stopped_apart_from(b) for a, b in of_one_seed or pairs)


def _score_metrics(old: Sequence[Result], rules: Rules) -> list[Metric]:
    if not old or not old[0].own_scores:
        return [metric for metric in rules.metrics.values() if metric.unit == "points"]
    return [
        rules.own_metric(name, way, fmean(before.values()))
        for name, way in old[0].own_scores.items()
        if (before := scores_by_seed(old, name))
    ]


def _unfinished(runs: Sequence[Result]) -> list[Note]:
    def fault(run: Result) -> Note:
        status, which = run.status, {"repeat": run.record.repeat, "label": run.record.label}
        if status == "failed":
            return Note.of("run_failed", **which, error=run.error)
        if status == "completed":
            return Note.of("run_damaged", **which, damage=run.damage[0])
        imported = run.record.source == "imported"
        return Note.of("run_unfinished", **which, status=status, imported=imported)

    return [fault(run) for run in runs if not run.completed]


def _figures(runs: Sequence[Result]) -> Iterator[tuple[str, _Read, dict[str, Any]]]:
    """Yields each ratio's name, the function that reads it, and the fields that describe it."""
    if any(run.has_only_steps for run in runs):
        yield "speed", lambda run: run.timing.steps_per_second, {"counted": "steps"}
    else:
        yield "speed", lambda run: run.timing.samples_per_second, {"counted": "samples"}
    memory = shared_memory(runs)
    yield "peak_memory", memory.read if memory else lambda _: None, {"memory": memory}


def _unmeasured(metric: Metric, runs: Sequence[Result]) -> Outcome:
    kinds = {best_memory(run) for run in runs}
    if metric.name == "peak_memory" and len(kinds) > 1 and None not in kinds:
        advice = Note.of("unlike_memory", names=sorted(kind.name for kind in kinds if kind))
        return Outcome(metric, None, "inconclusive", advice, gates=False)
    if any(run.record.origin for run in runs):
        gates = metric.name == "speed"
        return Outcome(metric, None, "inconclusive", Note.of("not_logged"), gates=gates)
    if runs and not any(run.record.planned_steps for run in runs):
        return Outcome(metric, None, "inconclusive", Note.of("no_steps"))
    return Outcome(metric, None, "invalid", Note.of("missing_figure"))


def _example(arms: Sequence[ArmRuns]) -> Result | None:
    return next((arm.for_totals.runs[-1] for arm in reversed(arms) if arm.runs), None)
