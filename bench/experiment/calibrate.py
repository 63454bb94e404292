"""`bench calibrate`: measure an arm against its twin, and against a copy with a known delay."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench.analysis.arms import experiments
from bench.analysis.comparison import Comparison
from bench.analysis.pairing import compare_experiment
from bench.analysis.results import load_results
from bench.analysis.verdicts import Rules
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.run import run_plan
from bench.launch.kinds import kind_of
from bench.planning.planner import make_plan
from bench.planning.request import RunOptions


@dataclass(frozen=True)
class Calibration:
    folder: Path
    twin: Comparison
    slowed: Comparison


def calibrate(options: RunOptions, delay: float, rules: Rules) -> Calibration:
    (arm,) = options.request().arms
    kind = kind_of(arm.stack)
    request = options.request(**{"max_eval_examples": 0} if kind.trains_the_job else {})
    if not kind.is_paced:
        fix = "Run it as two arms with `bench run`."
        raise BenchError(f"bench cannot slow a {kind.noun} down. {fix}")
    arms = [
        replace(arm, label=label, settings={**arm.settings, "added_delay": added})
        for label, added in (("baseline", 0.0), ("twin", 0.0), ("slowed", delay))
    ]
    options = options.model_copy(update={"profile": False})  # the reason is known
    folder = run_plan(make_plan(replace(request, arms=arms)), options, Coordinator())
    (experiment,) = experiments(load_results([folder], Display().say))
    twin, slowed = compare_experiment(experiment, "baseline", rules)
    if len(twin.log_speed_ratios) < 2 and "invalid" not in (twin.verdict, slowed.verdict):
        raise BenchError("Only one repeat fitted, and calibration needs two. Raise --budget.")
    return Calibration(folder, twin, slowed)
