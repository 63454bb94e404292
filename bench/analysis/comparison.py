"""Combines the metrics' outcomes, the parity and any faults into the verdict on a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Literal

from bench.analysis import slowdowns
from bench.analysis.cautions import same_packages
from bench.analysis.intervals import Interval
from bench.analysis.memory import Memory
from bench.analysis.notes import Note
from bench.analysis.summary import Result, lacks_nccl
from bench.analysis.verdicts import Metric, Rules, Verdict, worst
from bench.parity.findings import Parity

_THROTTLING_GAP = 0.1


@dataclass(frozen=True)
class Outcome:
    metric: Metric
    interval: Interval | None
    verdict: Verdict
    advice: Note | None = None
    repeats_needed: int | None = None
    """The total that would settle an inconclusive verdict or confirm a narrow regression."""
    gates: bool = True
    differences: Sequence[float] = ()
    """The difference within each pair, from which the interval came. A ratio uses logarithms."""
    memory: Memory | None = None
    """The kind of memory that was compared, if the metric is `peak_memory`."""
    counted: Literal["samples", "steps"] | None = None
    """What was counted in each second, if the metric is `speed`."""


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
    """What affected the arms unequally, so that the speed ratio cannot be trusted."""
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
    """The job and settings that distinguish this from other comparisons of the same label."""
    timed_pairs: Sequence[tuple[Result, Result]] = ()
    """The baseline's run and the candidate's, of each repeat that `speed` rests on."""

    @property
    def has_gap(self) -> bool:
        """Whether one arm is slower, and bench has timed the steps of both. That holds for
        different work too: whoever meant to change it still wants to know what it costs."""
        is_timed = bool(self.timed_pairs) and all(a.pace and b.pace for a, b in self.timed_pairs)
        return is_timed and slowdowns.differ(self.speed, self.log_speed_ratios)

    @cached_property
    def gap(self) -> slowdowns.Gap | None:
        """Why the slower arm is slower. This reads the arms' profiles, where they have any."""
        if not (self.has_gap and self.speed):
            return None
        is_candidate_slower = self.speed.estimate < 1
        return slowdowns.explain(
            [(b, a) if is_candidate_slower else (a, b) for a, b in self.timed_pairs]
        )

    @property
    def example(self) -> Result | None:
        """A run that describes the job: the candidate's, unless only the baseline has a recipe."""
        runs = [run for run in reversed(self.examples) if run]
        return min(runs, key=lambda run: not run.record.recipe, default=None)

    @property
    def speed(self) -> Interval | None:
        return next((o.interval for o in self.outcomes if o.metric.name == "speed"), None)

    @property
    def speed_unit(self) -> str | None:
        return next((o.counted for o in self.outcomes if o.counted), None)

    @property
    def valid_speed(self) -> Interval | None:
        """The speed ratio unless the verdict is invalid, for charts that show no verdict."""
        return None if self.verdict == "invalid" else self.speed

    @property
    def log_speed_ratios(self) -> Sequence[float]:
        """The log ratio of each repeat in `speed`. All code takes paired speeds from here."""
        return next((o.differences for o in self.outcomes if o.metric.name == "speed"), ())

    @property
    def is_settled(self) -> bool:
        """Whether more repeats would change neither the verdict nor what is said about speed."""
        if self.verdict == "invalid" or self.disturbances or not (speed := self.speed):
            return True
        ratios = {o.metric.name: o for o in self.outcomes if o.metric.unit == "ratio" and o.gates}
        # A pass only says "not slower". An arm that looks much faster goes on until that is shown.
        looks_faster = speed.estimate > 1 + ratios["speed"].metric.threshold
        if ratios["speed"].verdict == "inconclusive" or (looks_faster and (speed.low or 0) <= 1):
            return False
        return self.verdict == "regression" or not any(o.repeats_needed for o in ratios.values())

    @property
    def repeats_needed(self) -> int | None:
        deciding = [o for o in self.outcomes if o.gates and o.verdict == self.verdict]
        needed = [o.repeats_needed for o in deciding if o.repeats_needed]
        if self.verdict == "regression" and len(needed) < len(deciding):
            return None  # one regression is beyond doubt already
        return max(needed, default=None)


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
    if any(len(run.evidence) and run.training.final_loss is None for run in new):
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


def changed_packages(old: Result, new: Result) -> dict[str, tuple[str | None, str | None]]:
    """Packages that only one side has are left out: an environment may hold anything."""
    before, after = (run.record.packages | run.record.versions for run in (old, new))
    names = sorted(before.keys() & after.keys(), key=lambda n: (n not in new.record.versions, n))
    return {name: (before[name], after[name]) for name in names if before[name] != after[name]}


def unchanged_environments(old: Result, new: Result) -> list[Note]:
    """Applies `same_packages` to two stored runs."""
    records = [run.record for run in (old, new)]
    if changed_packages(old, new):  # Python or a stack's build can differ where no package does
        return []
    return same_packages(
        {each.python: each.packages for each in records if each.python and each.packages}
    )


def _disturbances(old: Sequence[Result], new: Sequence[Result]) -> list[Note]:
    found = []
    if any(run.resources.nvml_foreign_processes for run in (*old, *new)):
        found.append(Note.of("shared_gpu"))
    if any(lacks_nccl(run.record) for run in (*old, *new)):
        found.append(Note.of("gpu_without_nccl"))
    shares = [
        [share for run in side if (share := run.resources.nvml_throttled_share) is not None]
        for side in (old, new)
    ]
    if all(shares) and abs((a := fmean(shares[0])) - (b := fmean(shares[1]))) > _THROTTLING_GAP:
        capped = any(run.resources.counts_power_cap for run in (*old, *new))
        found.append(Note.of("unequal_throttling", a=a, b=b, counts_power_cap=capped))
    return found
