"""Sort runs into groups that may share a chart. Nothing is averaged across groups."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bench.analysis.arms import ArmRuns, ExperimentRuns, experiments
from bench.analysis.compare import compare_arms, compare_unpaired
from bench.analysis.comparison import Comparison, Rules
from bench.analysis.summary import Result
from bench.errors import BenchError, suggest


@dataclass(frozen=True)
class Group:
    """Experiments with the same recipe, machine, mode and arms.

    Experiments of a single arm share a group whatever their label, so that stacks which were run
    one at a time still meet in a chart.
    """

    experiments: list[ExperimentRuns]
    """Oldest first."""
    arms: dict[str, ArmRuns]
    """Each label's latest runs."""
    baseline: str
    comparisons: list[Comparison]

    @property
    def example(self) -> Result:
        return self.experiments[-1].runs[0]


def groups(results: Iterable[Result], baseline: str | None = None) -> list[Group]:
    """Latest first. A group without the `baseline` label is compared with its own first arm."""
    alike = defaultdict(list)
    for experiment in experiments(results):
        first = experiment.runs[0].summary
        recipes = tuple(
            dict.fromkeys(sorted(str(run.summary.fingerprint) for run in experiment.runs))
        )
        labels = tuple(sorted(experiment.arms)) if len(experiment.arms) > 1 else ()
        alike[recipes, first.machine, first.mode, first.shortened, labels].append(experiment)
    found = [_group(members, baseline) for members in alike.values()]
    known = {label for group in found for label in group.arms}
    if baseline is not None and baseline not in known:
        raise BenchError(f"No run has the label {baseline!r}. {suggest(baseline, known)}")
    return sorted(
        found, key=lambda g: (g.baseline == baseline, g.experiments[-1].created), reverse=True
    )


def _group(members: list[ExperimentRuns], wanted: str | None) -> Group:
    arms = members[-1].arms
    if len(arms) == 1:
        arms = {label: arm for experiment in members for label, arm in experiment.arms.items()}
    baseline = arms[wanted if wanted in arms else next(iter(arms))]
    comparisons = [
        compare_arms(baseline, arm, Rules())
        if len(members[-1].arms) > 1
        else compare_unpaired((baseline.label, arm.label), [baseline], [arm], Rules())
        for arm in arms.values()
        if arm is not baseline
    ]
    return Group(members, arms, baseline.label, comparisons)
