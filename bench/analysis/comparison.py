"""Judge a candidate against a baseline, given how their measurements pair up."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from bench.analysis import intervals
from bench.analysis.arms import scores_by_seed
from bench.analysis.cautions import counts_power_cap, same_packages
from bench.analysis.intervals import Interval
from bench.analysis.memory import Memory
from bench.analysis.notes import Note
from bench.analysis.parity import Parity
from bench.analysis.summary import Result, lacks_nccl
from bench.analysis.verdicts import METRICS, MOST_REPEATS, Metric, Verdict, own_metric, worst

_THROTTLING_GAP = 0.1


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
    advice: Note | None = None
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
    reasons: list[Note]
    """Why the verdict is not a pass, and whatever else the reader must know."""
    repeats: int
    changed_packages: dict[str, tuple[str | None, str | None]]
    disturbances: list[Note]
    """What made the race unfair, so that the speed ratio is unsafe."""
    examples: tuple[Result | None, Result | None]
    """A run of the baseline and one of the candidate, where they have any."""
    cautions: tuple[list[Note], list[Note]]
    """The cautions of the baseline's runs and of the candidate's. They change no verdict."""
    same_packages: list[Note]
    left_out: Note | None = None
    """The repeats that are not in the speed ratio."""
    matching_notes: Sequence[Note] = ()
    """What was found while old runs were matched with new ones."""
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
        advice = Note.of("narrow_regression", added=len(pairs))
        return replace(outcome, advice=advice, repeats_needed=2 * len(pairs))
    if verdict != "inconclusive":
        return outcome
    needed = metric.repeats_to_settle(differences)
    if not ratio:
        return replace(outcome, advice=Note.of("more_seeds", needed=needed))
    advice = Note.of("more_repeats", needed=needed, added=needed - len(pairs))
    if len(pairs) == 1:
        advice = replace(advice, kind="one_repeat")
    elif needed >= MOST_REPEATS:
        advice = Note.of("near_limit", most=MOST_REPEATS)
    return replace(outcome, advice=advice, repeats_needed=needed)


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
        # One seed proves nothing either way. It holds the gate only if its score fell too far.
        lost = interval.estimate * (-1 if metric.direction == "higher" else 1)
        gates = interval.low is not None or lost > metric.threshold
        advice = Note.of("few_seeds") if verdict == "inconclusive" else None
        outcomes.append(Outcome(metric, interval, verdict, advice, gates=gates))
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
    faults: Sequence[Note],
    rules: Rules,
    examples: tuple[Result | None, Result | None],
) -> Comparison:
    """`old` and `new` are the completed runs; `faults` say which ones failed or are missing."""
    faults = [*faults]
    if any(len(run.evidence) and run.summary.final_loss is None for run in new):
        faults.append(Note.of("loss_not_finite", label=labels[1]))
    different = [d.key for d in parity.differences if d.level == "different"]
    if refused := [key for key in different if key not in rules.allowed]:
        faults.append(Note.of("different_work", keys=[] if "evidence" in refused else refused))
    disturbances = _disturbances(old, new)
    doubts = [*disturbances]
    if any(d.level == "unknown" for d in parity.differences) and "unknown" not in rules.allowed:
        doubts.append(Note.of("unknown_parity"))

    def overruled(outcome: Outcome) -> Outcome:
        if faults:
            return replace(outcome, verdict="invalid", advice=None, repeats_needed=None, gates=True)
        # A busy card changes speed alone; without parity no figure can be judged.
        affected = doubts if outcome.metric.name == "speed" else doubts[len(disturbances) :]
        if affected and outcome.verdict != "invalid":
            return replace(outcome, verdict="inconclusive", repeats_needed=None, advice=None)
        return outcome

    unjudged = [
        Note.of("not_judged", metric=o.metric.name, advice=o.advice)
        for o in outcomes
        if not (o.gates or o.interval or faults)
    ]
    outcomes = [overruled(outcome) for outcome in outcomes]
    verdicts = [outcome.verdict for outcome in outcomes if outcome.gates]
    reasons = faults or doubts
    advised = [outcome for outcome in outcomes if outcome.advice and outcome.gates]
    reasons += [Note.of("advice", metric=o.metric.name, advice=o.advice) for o in advised]
    reasons += unjudged
    if len({run.peaks_include_startup for run in (*old, *new) if not run.record.origin}) > 1:
        reasons.append(Note.of("startup_in_peak"))
    return Comparison(
        *labels,
        verdict=worst(verdicts) if verdicts else "invalid",
        parity=parity,
        outcomes=outcomes,
        reasons=reasons,
        repeats=min(len(old), len(new)),
        changed_packages=changed_packages(old[-1], new[-1]) if old and new else {},
        disturbances=disturbances,
        examples=examples,
        cautions=([c for r in old for c in r.cautions], [c for r in new for c in r.cautions]),
        same_packages=unchanged_environments(old[-1], new[-1]) if old and new else [],
    )


def unfinished(runs: Sequence[Result]) -> list[Note]:
    def fault(run: Result) -> Note:
        status, which = run.summary.status, {"repeat": run.record.repeat, "label": run.record.label}
        if status == "failed":
            return Note.of("run_failed", **which, error=run.summary.error)
        if status == "completed":
            return Note.of("run_damaged", **which, damage=run.damage[0])
        imported = run.record.source == "imported"
        return Note.of("run_unfinished", **which, status=status, imported=imported)

    return [fault(run) for run in runs if not run.completed]


def changed_packages(old: Result, new: Result) -> dict[str, tuple[str | None, str | None]]:
    """Packages that only one side has are left out: an environment may hold anything."""
    before, after = (run.record.packages | run.record.versions for run in (old, new))
    names = sorted(before.keys() & after.keys(), key=lambda n: (n not in new.record.versions, n))
    return {name: (before[name], after[name]) for name in names if before[name] != after[name]}


def unchanged_environments(old: Result, new: Result) -> list[Note]:
    """The warning of `same_packages`, for two stored runs."""
    records = [run.record for run in (old, new)]
    if changed_packages(old, new):  # Python or a stack's build can differ where no package does
        return []
    return same_packages({each.python: each.packages for each in records if each.python})


def _disturbances(old: Sequence[Result], new: Sequence[Result]) -> list[Note]:
    found = []
    if any(run.summary.nvml_foreign_processes for run in (*old, *new)):
        found.append(Note.of("shared_gpu"))
    if any(lacks_nccl(run.record) for run in (*old, *new)):
        found.append(Note.of("gpu_without_nccl"))
    shares = [
        [share for run in side if (share := run.summary.nvml_throttled_share) is not None]
        for side in (old, new)
    ]
    if all(shares) and abs((a := fmean(shares[0])) - (b := fmean(shares[1]))) > _THROTTLING_GAP:
        capped = any(counts_power_cap(run.summary) for run in (*old, *new))
        found.append(Note.of("unequal_throttling", a=a, b=b, counts_power_cap=capped))
    return found
