"""Judge a candidate against a baseline, given how their measurements pair up."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from bench import units
from bench.analysis import intervals
from bench.analysis.arms import scores_by_seed
from bench.analysis.cautions import POWER_CAP_COUNTED, counts_power_cap, same_packages
from bench.analysis.intervals import Interval
from bench.analysis.memory import Memory
from bench.analysis.parity import Parity
from bench.analysis.summary import Result, lacks_nccl
from bench.analysis.verdicts import METRICS, MOST_REPEATS, Metric, Verdict, own_metric, worst

_THROTTLING_GAP = 0.1
WITHOUT_EARLY_STOPS = (
    "the arms stopped at different steps, so judge it from runs without stop_at_target and patience"
)


@dataclass(frozen=True)
class Rules:
    metrics: Mapping[str, Metric] = field(default_factory=lambda: METRICS)
    allowed: Collection[str] = ()
    """Recipe keys that may differ, and the words `unknown` and `machine`."""
    own_thresholds: Mapping[str, float] = field(default_factory=dict)
    """For the scores of other tasks than SQuAD."""


@dataclass(frozen=True)
class Outcome:
    metric: Metric
    interval: Interval | None
    verdict: Verdict
    reason: str | None = None
    repeats_needed: int | None = None
    """In all, to settle an inconclusive verdict or to confirm a narrow regression."""
    gates: bool = True
    differences: Sequence[float] = ()
    """What a paired interval was built from, one for each pair. For a ratio they are logarithms."""
    memory: Memory | None = None
    """For `peak_memory`, the kind that was compared."""


@dataclass(frozen=True)
class Comparison:
    baseline: str
    candidate: str
    verdict: Verdict
    parity: Parity
    outcomes: list[Outcome]
    reasons: list[str]
    """Why the verdict is not a pass, and whatever else the reader must know."""
    repeats: int
    changed_packages: dict[str, tuple[str | None, str | None]]
    disturbances: list[str]
    """What made the race unfair, so that the speed ratio is unsafe."""
    examples: tuple[Result | None, Result | None]
    """A run of the baseline and one of the candidate, where they have any."""
    warnings: list[str]
    """Those of the reasons that cast doubt on the measurement without changing the verdict."""
    left_out: str | None = None
    """Says which repeats are not in the speed ratio."""
    scope: str | None = None
    """The job and settings that tell it from other comparisons of the same label."""

    @property
    def example(self) -> Result | None:
        """A run that can speak for the job: the candidate's, unless only the other has a recipe."""
        runs = [run for run in reversed(self.examples) if run]
        return min(runs, key=lambda run: not run.record.recipe, default=None)

    @property
    def speed(self) -> Interval | None:
        return next((o.interval for o in self.outcomes if o.metric.name == "speed"), None)

    @property
    def valid_speed(self) -> Interval | None:
        """The speed ratio for histories and dashboards, which show no verdict beside it."""
        return None if self.verdict == "invalid" else self.speed

    @property
    def log_speed_ratios(self) -> Sequence[float]:
        """One for each repeat that counts in `speed`. Nothing else pairs up the arms' speeds."""
        return next((o.differences for o in self.outcomes if o.metric.name == "speed"), ())

    @property
    def repeats_needed(self) -> int | None:
        deciding = [o for o in self.outcomes if o.gates and o.verdict == self.verdict]
        needed = [o.repeats_needed for o in deciding if o.repeats_needed]
        if self.verdict == "regression" and len(needed) < len(deciding):
            return None  # one regression is beyond doubt already
        return max(needed, default=None)


def paired_outcome(metric: Metric, pairs: Sequence[tuple[float, float]]) -> Outcome:
    ratio = metric.unit == "ratio"
    differences = [math.log(new / old) if ratio else new - old for old, new in pairs]
    interval = intervals.mean(differences).exp() if ratio else intervals.mean(differences)
    verdict = metric.judge(interval)
    outcome = Outcome(metric, interval, verdict, differences=differences)
    if verdict == "regression" and ratio and not intervals.is_beyond_doubt(differences):
        advice = f"noise gives this now and then; {len(pairs)} more repeats would confirm it"
        return replace(outcome, reason=advice, repeats_needed=2 * len(pairs))
    if verdict != "inconclusive":
        return outcome
    needed = metric.repeats_to_settle(differences)
    if not ratio:
        return replace(outcome, reason=f"about {needed} seeds in all would settle it")
    command = f"`bench resume PATH --add-repeats {needed - len(pairs)}`"
    advice = f"about {needed} repeats in all would settle it: {command}"
    if len(pairs) == 1:
        advice = f"one repeat gives no interval, and gating takes {needed}: {command}"
    elif needed >= MOST_REPEATS:
        advice = f"it lies so near the limit that settling it may take over {MOST_REPEATS} repeats"
    return replace(outcome, reason=advice, repeats_needed=needed)


def quality_outcomes(old: Sequence[Result], new: Sequence[Result], rules: Rules) -> list[Outcome]:
    outcomes, stopped_apart = [], _stopped_apart(old, new)
    for metric in _score_metrics(old, rules):
        before, after = (scores_by_seed(runs, metric.name) for runs in (old, new))
        scored = [run.summary.quality or {} for run in new if not run.summary.shortened]
        unlogged = any(run.record.origin for run in new) and not after
        if not before or not scored or unlogged:
            continue
        scores = [*before.values(), *(quality.get(metric.name, math.nan) for quality in scored)]
        if not all(map(math.isfinite, scores)):
            outcomes.append(Outcome(metric, None, "invalid", "a score is missing or NaN"))
            continue
        if stopped_apart:  # the slower learner may overshoot a target further
            outcomes.append(Outcome(metric, None, "inconclusive", WITHOUT_EARLY_STOPS))
            continue
        pairs = [(score, after[seed]) for seed, score in before.items() if seed in after]
        if len(pairs) > 1:
            outcomes.append(paired_outcome(metric, pairs))
            continue
        interval = intervals.difference(list(before.values()), list(after.values()))
        verdict = metric.judge(interval)
        # One seed proves nothing either way. It holds the gate only if its score fell too far.
        lost = interval.estimate * (-1 if metric.direction == "higher" else 1)
        gates = interval.low is not None or lost > metric.threshold
        advice = "it takes more seeds to judge a score: run with --seeds 1,2,3"
        reason = advice if verdict == "inconclusive" else None
        outcomes.append(Outcome(metric, interval, verdict, reason, gates=gates))
    return outcomes


def _stopped_apart(old: Sequence[Result], new: Sequence[Result]) -> bool:
    pairs = [(a, b) for a in old for b in new]
    of_one_seed = [(a, b) for a, b in pairs if a.summary.seed == b.summary.seed]
    return any(a.stopped_apart_from(b) for a, b in of_one_seed or pairs)


def _score_metrics(old: Sequence[Result], rules: Rules) -> list[Metric]:
    if not old or not old[0].own_scores:
        return [metric for metric in rules.metrics.values() if metric.unit == "points"]
    return [
        own_metric(name, way, fmean(before.values()), rules.own_thresholds.get(name))
        for name, way in old[0].own_scores.items()
        if (before := scores_by_seed(old, name))
    ]


def conclude(
    labels: tuple[str, str],
    old: Sequence[Result],
    new: Sequence[Result],
    parity: Parity,
    outcomes: Sequence[Outcome],
    faults: Sequence[str],
    rules: Rules,
    examples: tuple[Result | None, Result | None],
) -> Comparison:
    """`old` and `new` are the completed runs; `faults` say which ones failed or are missing."""
    faults = [*faults]
    if any(len(run.evidence) and run.summary.final_loss is None for run in new):
        faults.append(f"The loss of {labels[1]} is not finite.")
    refused = [d for d in parity.differences if d.level == "different"]
    refused = [d for d in refused if d.key not in rules.allowed]
    if refused:
        keys = [f"--allow {d.key}" for d in refused if d.key != "evidence"]
        fix = f" If that is meant, pass {' '.join(keys)}." if len(keys) == len(refused) else ""
        faults.append(f"The arms did different work.{fix}")
    disturbances = _disturbances(old, new)
    doubts = [*disturbances]
    if any(d.level == "unknown" for d in parity.differences) and "unknown" not in rules.allowed:
        doubts.append("Parity is unknown. To judge without it, pass --allow unknown.")

    def overruled(outcome: Outcome) -> Outcome:
        if faults:
            return replace(outcome, verdict="invalid", reason=None, repeats_needed=None, gates=True)
        # A busy card changes speed alone; without parity no figure can be judged.
        affected = doubts if outcome.metric.name == "speed" else doubts[len(disturbances) :]
        if affected and outcome.verdict != "invalid":
            return replace(outcome, verdict="inconclusive", repeats_needed=None, reason=None)
        return outcome

    unjudged = [
        f"{o.metric.name} is not judged: {o.reason}."
        for o in outcomes
        if not (o.gates or o.interval or faults)
    ]
    outcomes = [overruled(outcome) for outcome in outcomes]
    verdicts = [outcome.verdict for outcome in outcomes if outcome.gates]
    reasons = faults or doubts
    reasons += [f"{o.metric.name}: {o.reason}." for o in outcomes if o.reason and o.gates]
    reasons += unjudged
    if len({run.peaks_include_startup for run in (*old, *new) if not run.record.origin}) > 1:
        reasons.append(
            "peak_memory: the runs of an earlier bench count start-up in it, and later ones do "
            "not, so a rise may be hidden. Run the baseline again."
        )
    warnings = _warnings(labels, old, new)
    return Comparison(
        *labels,
        verdict=worst(verdicts) if verdicts else "invalid",
        parity=parity,
        outcomes=outcomes,
        reasons=reasons + warnings,
        repeats=min(len(old), len(new)),
        changed_packages=changed_packages(old[-1], new[-1]) if old and new else {},
        disturbances=disturbances,
        examples=examples,
        warnings=warnings,
    )


def unfinished(runs: Sequence[Result]) -> list[str]:
    def sentence(run: Result) -> str:
        what = f"Repeat {run.record.repeat} of {run.record.label}"
        if run.summary.status == "failed":
            return (
                f"{what} failed: {(run.summary.error or 'no cause was recorded').splitlines()[0]}"
            )
        if run.summary.status == "completed":
            return f"{what} is damaged: {run.damage[0]}."
        fix = "Wait for it." if run.summary.status == "running" else "Run `bench resume`."
        if run.record.source == "imported":
            fix = "Import its whole log."
        return f"{what} is {run.summary.status}. {fix}"

    return [sentence(run) for run in runs if not run.completed]


def changed_packages(old: Result, new: Result) -> dict[str, tuple[str | None, str | None]]:
    """Packages that only one side has are left out: an environment may hold anything."""
    before, after = (run.record.packages | run.record.versions for run in (old, new))
    names = sorted(before.keys() & after.keys(), key=lambda n: (n not in new.record.versions, n))
    return {name: (before[name], after[name]) for name in names if before[name] != after[name]}


def unchanged_environments(old: Result, new: Result) -> list[str]:
    """The warning of `same_packages`, for two stored runs."""
    records = [run.record for run in (old, new)]
    if changed_packages(old, new):  # Python or a stack's build can differ where no package does
        return []
    return same_packages({each.python: each.packages for each in records if each.python})


def _warnings(labels: tuple[str, str], old: Sequence[Result], new: Sequence[Result]) -> list[str]:
    """Each once, with the name of its side unless it concerns both."""
    names = labels if labels[0] != labels[1] else ("OLD", "NEW")
    sides = [dict.fromkeys(text for run in side for text in run.cautions) for side in (old, new)]
    warnings = [
        text if all(text in side for side in sides) else f"{name}: {text}"
        for name, own in zip(names, sides, strict=True)
        for text in own
    ]
    if old and new:
        warnings += unchanged_environments(old[-1], new[-1])
    return list(dict.fromkeys(warnings))


def _disturbances(old: Sequence[Result], new: Sequence[Result]) -> list[str]:
    found = []
    if any(run.summary.nvml_foreign_processes for run in (*old, *new)):
        found.append("Another process used the GPU. Run again on an idle card.")
    if any(lacks_nccl(run.record) for run in (*old, *new)):
        found.append("Horovod had no NCCL on the GPU. Run `bench setup horovod --force`.")
    shares = [
        [share for run in side if (share := run.summary.nvml_throttled_share) is not None]
        for side in (old, new)
    ]
    if all(shares) and abs(fmean(shares[0]) - fmean(shares[1])) > _THROTTLING_GAP:
        advice = "Check its cooling or lock its clocks, and run again."
        if any(counts_power_cap(run.summary) for run in (*old, *new)):
            advice = f"{POWER_CAP_COUNTED} Run those arms again."
        found.append(
            f"The GPU was throttled unequally: {units.percent(fmean(shares[0]), 0)} against "
            f"{units.percent(fmean(shares[1]), 0)} of the time. {advice}"
        )
    return found
