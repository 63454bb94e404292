"""Gives arms one more short launch, under the profiler, after their timed ones."""

from bench.analysis.groups import groups
from bench.analysis.results import load_results
from bench.collect.progress import Forecast
from bench.experiment.repeats import Experiment
from bench.launch.script_arm import UNTIMED_STEPS
from bench.planning import profiles


def seconds_needed(experiment: Experiment) -> float:
    cost, _ = experiment.cost()
    return profiles.launch_seconds(cost.overhead_seconds, cost.step_seconds, UNTIMED_STEPS)


def profile(experiment: Experiment, every_arm: bool = False) -> None:
    """Unless `every_arm` is set, only the arms with a gap between them are profiled."""
    if not any(experiment.probes.values()):
        return
    (group,) = groups(load_results([experiment.folder], lambda _: None))
    pairs = [{x.baseline, x.candidate} for x in group.comparisons if x.has_gap]
    able = {label for label, probes in experiment.probes.items() if probes}
    labels = able if every_arm else {label for pair in pairs if pair <= able for label in pair}
    arms = [arm for arm in experiment.plan.arms_of(1) if arm.label in labels]
    if not arms:
        return
    runs = [group.arms[arm.label].completed for arm in arms]
    untimed = max((run.record.untimed_steps for own in runs for run in own), default=0)
    plan = profiles.plan_profile([[x.pace for x in own if x.pace] for own in runs], untimed)
    experiment.display.forecast = Forecast("Finding out where the time goes")
    for run in experiment.run_profiles(arms, plan):
        if run.error:
            experiment.display.say(run.outcome())
        elif any(run.folder.glob("*.trace.json.gz")):
            experiment.display.say(f"{run.title} has its traces in {run.folder}")
        else:
            experiment.display.say(f"{run.title} has no trace: it ends before step 3.")
