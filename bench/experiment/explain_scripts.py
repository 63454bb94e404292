"""`bench explain` for scripts: time them, profile them, and say where the time goes."""

from dataclasses import dataclass

from bench.analysis.costs import ArmCosts, ledgers_of
from bench.cluster.coordinator import Coordinator
from bench.errors import BenchError
from bench.experiment.run import Outcome, run_plan
from bench.planning.planner import make_plan
from bench.planning.request import RunOptions
from bench.report import slowdown_chart, style

CHART = "slowdowns"


@dataclass(frozen=True)
class Explained:
    outcome: Outcome
    arms: list[ArmCosts]
    """Those that took a timed step."""


def explain(options: RunOptions) -> Explained:
    if len(options.stacks) > 2:
        raise BenchError("Explain one script, or the gap between two. For more, use `bench run`.")
    plan = make_plan(options.request())
    for arm in (arm for arm in plan.arms if not arm.is_paced):
        raise BenchError(f"bench cannot see inside a {arm.noun}. Give {arm.label} with --script.")
    options = options.model_copy(update={"profile": True, "name": "explain"})
    outcome = Outcome.read(run_plan(plan, options, Coordinator()))
    with style.styled(text=" ".join(outcome.group.arms)):
        if figure := slowdown_chart.walk(outcome.group):
            style.save(figure, outcome.folder / CHART)
    timed = [[run for run in arm.completed if run.pace] for arm in outcome.group.arms.values()]
    return Explained(outcome, [ArmCosts(runs, ledgers_of(runs[-1])) for runs in timed if runs])
