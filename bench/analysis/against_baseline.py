"""Gives each run the figures that hold it against its experiment's baseline, for flat tables."""

from collections.abc import Sequence
from typing import Any

from bench.analysis.arms import experiments
from bench.analysis.pairing import compare_arms
from bench.analysis.parity import parity
from bench.analysis.summary import Result
from bench.analysis.verdicts import Rules

COLUMNS = ("baseline", "parity", "speed_ratio", "speed_ratio_low", "speed_ratio_high")


def columns(results: Sequence[Result], baseline: str | None = None) -> list[dict[str, Any]]:
    """Parity is the run's own, within its repeat. The speed ratio is that of its whole arm.
    An experiment that has no arm called `baseline` uses its first."""
    found = {run.path: dict[str, Any].fromkeys(COLUMNS) for run in results}
    for experiment in experiments(results):
        first = experiment.arms.get(baseline or "") or next(iter(experiment.arms.values()))
        baselines = {run.record.repeat: run for run in first.runs}
        for arm in (arm for arm in experiment.arms.values() if arm is not first and arm.runs):
            speed = compare_arms(first, arm, Rules()).speed if first.runs else None
            for run in (run for run in arm.runs if run.record.repeat in baselines):
                row = found[run.path]
                row.update(baseline=first.label)
                row.update(parity=parity(baselines[run.record.repeat], run).level)
                if speed:
                    row.update(speed_ratio=speed.estimate)
                    row.update(speed_ratio_low=speed.low, speed_ratio_high=speed.high)
    return [found[run.path] for run in results]
