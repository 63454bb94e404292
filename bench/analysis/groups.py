"""Sort runs into groups that may share a chart. Nothing is averaged across groups."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bench.analysis.arms import ArmRuns, ExperimentRuns, experiments
from bench.analysis.comparison import Comparison
from bench.analysis.pairing import compare_arms, compare_unpaired
from bench.analysis.summary import Result
from bench.analysis.verdicts import Rules
from bench.errors import BenchError, suggest


@dataclass(frozen=True)
class Group:
    """Experiments with the same recipe, machine, mode and arms. Single-arm experiments share a
    group whatever their label, so that stacks which were run one at a time share a chart."""

    experiments: list[ExperimentRuns]
    """The oldest comes first."""
    arms: dict[str, ArmRuns]
    """Each label's latest runs."""
    baseline: str
    comparisons: list[Comparison]
    rules: Rules = field(default_factory=Rules)

    def under(self, rules: Rules) -> "Group":
        group = replace(self, rules=rules)
        others = [label for label in self.arms if label != self.baseline]
        return replace(group, comparisons=[group.compare(self.baseline, x) for x in others])

    def compare(self, baseline: str, candidate: str) -> Comparison:
        old, new = self.arms[baseline], self.arms[candidate]
        if len(self.experiments[-1].arms) > 1 and not self.imported:
            return compare_arms(old, new, self.rules)
        return compare_unpaired((baseline, candidate), [old], [new], self.rules)

    @property
    def example(self) -> Result:
        return _example(self.experiments[-1])

    @property
    def runs(self) -> list[Result]:
        return [run for arm in self.arms.values() for run in arm.runs]

    @property
    def imported(self) -> bool:
        return self.example.record.source == "imported"


def groups(results: Iterable[Result], baseline: str | None = None) -> list[Group]:
    """Gives the latest group first. A group without `baseline` uses its own first arm."""
    alike, measured = defaultdict(list), list[Result]()
    logs: dict[str, list[Result]] = defaultdict(list)
    for run in results:
        (logs[run.record.job] if run.record.source == "imported" else measured).append(run)
    for experiment in experiments(measured):
        first = _example(experiment)
        recipes = frozenset(run.setup.fingerprint for run in experiment.runs)
        labels = tuple(sorted(experiment.arms)) if len(experiment.arms) > 1 else ()
        place = first.setup.machine, first.record.mode
        alike[recipes, place, first.training.shortened, labels].append(experiment)
    found = [_group(members, baseline) for members in alike.values()]
    found += [_imported_group(experiments(runs), baseline) for runs in logs.values()]
    known = {label for group in found for label in group.arms}
    if baseline is not None and baseline not in known:
        raise BenchError(f"No run has the label {baseline!r}. {suggest(baseline, known)}")
    found.sort(key=lambda g: (g.baseline == baseline, g.experiments[-1].created), reverse=True)
    return found


def _example(experiment: ExperimentRuns) -> Result:
    """Prefers a run of bench's own loop, on the most hosts: a sweep's first arm uses only one.
    An experiment counts as shortened only if it has no run of the whole job."""
    return min(
        experiment.runs,
        key=lambda run: (
            bool(run.record.origin),
            not run.record.recipe,
            -len(run.record.hosts),
            run.training.shortened,
        ),
    )


def _group(members: list[ExperimentRuns], wanted: str | None) -> Group:
    arms = members[-1].arms
    if len(arms) == 1:
        arms = {label: arm for experiment in members for label, arm in experiment.arms.items()}
    return Group(members, arms, wanted if wanted in arms else next(iter(arms)), []).under(Rules())


def _imported_group(members: list[ExperimentRuns], wanted: str | None) -> Group:
    """Groups the logs of one job, whichever files they came from. Logs to which the user gave one
    label are repeats of an arm. Others that share a label get their file's name added."""
    each = [arm for experiment in members for arm in experiment.arms.values()]
    logs: dict[str, list[ArmRuns]] = {}
    for arm in each:
        origin, label = arm.runs[0].record.origin, arm.label
        assert origin
        if "label" not in origin.given and sum(other.label == label for other in each) > 1:
            label += f" ({origin.file})"
            while label in logs:
                label += "'"
        logs.setdefault(label, []).append(arm)
    arms = {
        label: ArmRuns(label, tuple(run for arm in repeats for run in arm.runs))
        for label, repeats in logs.items()
    }
    # The default baseline is the slowest arm, so that ratios read as gains.
    speeds = {label: arm.speed.estimate for label, arm in arms.items() if arm.speed}
    slowest = min(speeds, key=speeds.__getitem__, default=next(iter(arms)))
    baseline = wanted if wanted in arms else slowest
    comparisons = [
        compare_unpaired((baseline, label), logs[baseline], logs[label], Rules())
        for label in arms
        if label != baseline
    ]
    return Group(members, arms, baseline, comparisons)
