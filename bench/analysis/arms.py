"""Groups runs by experiment and arm, and gives each arm's figures with intervals."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean, geometric_mean

from bench.analysis import intervals
from bench.analysis.intervals import Interval
from bench.analysis.notes import Note
from bench.analysis.summary import Result
from bench.store.schema import ExperimentRecord

_PERCENTAGES = dict.fromkeys(("exact", "f1", "best_exact", "best_f1"), (0, 100))
_RANGES = {"classification": {"accuracy": (0, 1), "f1": (0, 1), "matthews_correlation": (-1, 1)}}

FROM_OUTSIDE = ("killed", "hang", "host_lost", "disk_full")
"""The failures that resuming undoes, since they need not be the run's own fault."""


@dataclass(frozen=True)
class ArmRuns:
    label: str
    runs: tuple[Result, ...]
    """The latest attempt at each repeat, and each that failed by its own fault."""
    missing_repeats: tuple[int, ...] = ()
    """The repeats of its experiment in which it should have a run, and has none."""

    @property
    def completed(self) -> list[Result]:
        return [run for run in self.runs if run.completed]

    @property
    def whole(self) -> list[Result]:
        """The completed runs that no budget shortened."""
        return [run for run in self.completed if not run.training.shortened]

    @property
    def scored(self) -> list[Result]:
        """The runs that give the arm's scores: those of the whole job, or else the longest."""
        scored = [run for run in self.completed if run.scores.quality]
        if whole := [run for run in scored if not run.training.shortened]:
            return whole
        longest = max((run.training.steps or 0 for run in scored), default=0)
        return [run for run in scored if run.training.steps == longest]

    @property
    def for_totals(self) -> "ArmRuns":
        """Leaves out shortened runs beside whole ones, for figures that grow with the length."""
        return replace(self, runs=tuple(self.whole)) if self.whole else self

    @property
    def projected_seconds(self) -> Interval | None:
        """The whole job's training time, where no run has measured it."""
        return self.for_totals.figure(lambda run: run.timing.projected_train_seconds)

    @property
    def experiment(self) -> str | None:
        return self.runs[0].experiment if self.runs else None

    def figure(self, read: Callable[[Result], float | None]) -> Interval | None:
        """Gives the geometric mean of a positive figure over the completed runs."""
        values = [value for run in self.completed if (value := read(run))]
        return intervals.geometric_mean(values) if values else None

    @property
    def speed(self) -> Interval | None:
        return self.figure(lambda run: run.timing.samples_per_second)

    @property
    def unit(self) -> str:
        """What throughput is counted in. A language model's is in tokens, by custom."""
        if any(run.has_only_steps for run in self.completed):
            return "steps"
        is_language_model = any(run.record.recipe.get("task") == "causal_lm" for run in self.runs)
        return "tokens" if is_language_model else "samples"

    @property
    def throughput(self) -> Interval | None:
        return self.figure(attrgetter(f"timing.{self.unit}_per_second"))

    def score(self, name: str) -> Interval | None:
        """Repeats of one seed give one score, so only distinct seeds make an interval."""
        scores = list(scores_by_seed(self.scored, name).values())
        if not scores:
            return None
        found = intervals.mean(scores)
        limits = score_range(self.runs[0], name)
        if limits and found.low is not None and found.high is not None:
            return Interval(found.estimate, max(found.low, limits[0]), min(found.high, limits[1]))
        return found

    @property
    def seconds_to_target(self) -> Interval | None:
        """The interval is over seeds, since the seed decides when the target is met."""
        by_seed = _by_seed(self.whole, lambda run: run.scores.seconds_to_target or None)
        means = [geometric_mean(seconds) for seconds in by_seed.values()]
        return intervals.geometric_mean(means) if means else None


@dataclass(frozen=True)
class ExperimentRuns:
    id: str
    created: str
    arms: dict[str, ArmRuns]
    """The arms in the order that the user gave. An arm that never ran has no runs."""

    @property
    def runs(self) -> list[Result]:
        return [run for arm in self.arms.values() for run in arm.runs]


def score_range(run: Result, name: str) -> tuple[int, int] | None:
    """The least and the most that a score can be, where that is known."""
    return _RANGES.get(run.record.recipe.get("task", ""), _PERCENTAGES).get(name)


def scores_by_seed(runs: Iterable[Result], name: str) -> dict[int | None, float]:
    scores = _by_seed(runs, lambda run: (run.scores.quality or {}).get(name))
    return {seed: fmean(values) for seed, values in scores.items()}


def _by_seed(
    runs: Iterable[Result], read: Callable[[Result], float | None]
) -> dict[int | None, list[float]]:
    values = defaultdict(list)
    for run in runs:
        if (value := read(run)) is not None:
            values[run.setup.seed].append(value)
    return values


def experiments(results: Iterable[Result]) -> list[ExperimentRuns]:
    """Groups the runs by experiment, oldest first."""
    grouped = defaultdict(list)
    for result in results:
        grouped[result.experiment].append(result)
    found = []
    for name, runs in grouped.items():
        labels = dict.fromkeys([*runs[0].record.arms, *(run.record.label for run in runs)])
        arms = {label: _arm(label, runs) for label in labels}
        found.append(ExperimentRuns(name, min(run.record.created for run in runs), arms))
    return sorted(found, key=lambda experiment: experiment.created)


def unfinished_last_repeat(experiment: ExperimentRuns) -> list[Result]:
    """Returns its runs if it was interrupted or still goes on, and there are repeats before it."""
    repeats = {run.record.repeat for run in experiment.runs}
    last = [run for run in experiment.runs if run.record.repeat == max(repeats)]
    has_a_fault = any(run.status == "failed" for run in last)
    has_a_fault |= any(note.kind == "damaged" for run in last for note in run.warnings)
    if len(repeats) < 2 or has_a_fault or last[0].record.origin:
        return []
    expected = experiment.arms.keys() - set(last[0].record.stopped)
    return last if expected - {run.record.label for run in last if run.completed} else []


def latest_experiment(
    results: Iterable[Result], records: Iterable[ExperimentRecord]
) -> ExperimentRuns:
    """An experiment killed before its first run counts too, or an older one would be judged."""
    started = experiments(results)
    empty = [
        ExperimentRuns(r.id, r.created, {label: ArmRuns(label, ()) for label in r.labels})
        for r in records
        if r.id not in {experiment.id for experiment in started}
    ]
    return max(started + empty, key=lambda experiment: experiment.created)


def _arm(label: str, runs: list[Result]) -> ArmRuns:
    own = [run for run in runs if run.record.label == label]
    own.sort(key=lambda run: (run.record.repeat, run.record.attempt))
    if own and own[0].record.source == "imported":
        # One file can hold several trainings that the user gave one label.
        return ArmRuns(label, tuple([run for run in own if run.completed] or own[-1:]))
    latest = {run.record.repeat: run for run in own}
    kept, survived = [], list[Note]()
    for run in own:
        if run is latest[run.record.repeat]:
            kept.append(replace(run, warnings=[*survived, *run.warnings]) if survived else run)
            survived = []
        elif run.failure in FROM_OUTSIDE:
            error = (run.error or run.failure).splitlines()[0]
            survived.append(Note.of("resumed_after_failure", step=0, error=error))
        elif run.status == "failed":
            kept.append(run)
    # Runs that were picked out of an experiment by their paths have no gaps worth a word.
    last = max(run.record.repeat for run in runs) if len(own) and len(runs) > 2 else 0
    settled = min(
        (run.record.repeat for run in runs if label in run.record.stopped), default=last + 1
    )
    gaps = (repeat for repeat in range(1, min(last + 1, settled)) if repeat not in latest)
    return ArmRuns(label, tuple(kept), tuple(gaps))
