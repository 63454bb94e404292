"""`bench explain`: go from one arm to another one setting at a time, and measure each change."""

from dataclasses import replace
from pathlib import Path

from bench.analysis.arms import experiments
from bench.analysis.explanation import Explanation, Factor
from bench.analysis.results import load_results
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.repeats import Experiment, interruptible
from bench.experiment.scheduling import Schedule
from bench.launch.arm import Plan
from bench.launch.runner_arm import RunnerArm
from bench.planning.ablation import Change, changes_between
from bench.planning.planner import make_plan
from bench.planning.request import RunOptions
from bench.report import explanation as explanation_files
from bench.store.write import new_experiment_folder


def plan_changes(options: RunOptions) -> tuple[Plan, list[Change]]:
    if len(options.stacks) != 2:
        raise BenchError("Give --stack exactly twice: the arm to start from, and the one to reach.")
    plan = make_plan(options.request(max_eval_examples=0, cpu_mode="lockstep"))
    for noun in (arm.noun for arm in plan.arms if not arm.trains_the_job):
        raise BenchError(f"bench cannot change a {noun}'s settings. Compare it with `bench run`.")
    a, b = RunnerArm.among(plan)
    if 0 in (a.job.recipe.max_steps, b.job.recipe.max_steps):
        raise BenchError("max_steps=0 trains nothing, so there is no speed to explain. Raise it.")
    return plan, changes_between(a, b)


def explain(options: RunOptions, steps: int) -> tuple[Explanation, Path]:
    plan, changes = plan_changes(options)
    a, b = changes[0].start, changes[-1].end
    for arm in (a, *(change.end for change in changes)):  # so that none is refused halfway
        plan.assets(arm.job)
    folder = new_experiment_folder(options.out, "explain")
    whole = [Change("total", a.label, b.label, a, b)] if len(changes) > 1 else []
    factors = _measure([*changes, *whole], plan, steps, folder)
    total = factors[-1] if whole else replace(factors[0], old=a.label, new=b.label)
    explanation = Explanation(factors[: len(changes)], total)
    explanation_files.write(explanation, folder)
    return explanation, folder


def _measure(changes: list[Change], plan: Plan, steps: int, folder: Path) -> list[Factor]:
    """Each change is an experiment of its own, so only two arms need to fit in memory at a time."""
    share = plan.budget_seconds and plan.budget_seconds / len(changes)
    factors, probed = [], list[Experiment]()
    with Display() as display:
        for line in [*plan.notes, f"Results go to {folder}"]:
            display.say(line)
        for number, change in enumerate(changes, 1):
            setting, old, new = change.setting, change.old, change.new
            display.say(f"{number} of {len(changes)}, {setting}: {old} to {new}")
            pair = replace(plan, arms=[change.start, change.end], budget_seconds=share)
            name = f"{number}-{setting}"
            experiment = Experiment.create(pair, folder, name, display, Coordinator())
            experiment.update(shortened_steps=steps)
            for earlier in probed:  # an arm with the very same settings needs no second probe
                same = {arm.label for arm in pair.arms if arm in earlier.plan.arms}
                experiment.probes |= {k: v for k, v in earlier.probes.items() if k in same}
            with interruptible(experiment.folder):
                Schedule(experiment).run()
            probed.append(experiment)
            (runs,) = experiments(load_results([experiment.folder]))
            changed = [each.setting for each in changes] if change is changes[-1] else []
            factors.append(Factor.of(setting, old, new, runs, changed))
    return factors
