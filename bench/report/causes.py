"""Sentences on where the time went, and on how long the target took."""

from statistics import fmean

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.goal import Goal
from bench.analysis.groups import Group
from bench.report.wording import with_interval

_DOMINANT = 0.5
"""The share of a step from which communication is called out."""


def remarks(group: Group) -> list[str]:
    arms = [arm for arm in group.arms.values() if arm.completed]
    found = [_communication(arm) for arm in arms] + [_target(arm) for arm in arms]
    return [line for line in found if line]


def _communication(arm: ArmRuns) -> str | None:
    waited = arm.figure(lambda summary: summary.communication_seconds_per_step)
    summary, sent = arm.completed[0].summary, arm.figure(lambda s: s.reduced_bytes_per_step)
    if not waited or not sent or not arm.speed or not summary.global_batch:
        return None
    step = summary.global_batch / arm.speed.estimate
    if waited.estimate < _DOMINANT * step:
        return None
    return (
        f"{arm.label} loses most of its time to communication: {units.duration(waited.estimate)} "
        f"of a {units.duration(step)} step ({units.percent(waited.estimate / step, 0)}), to reduce "
        f"{units.size(sent.estimate)} per rank, which is "
        f"{units.prefixed(8 * sent.estimate / waited.estimate)}bit/s. A faster link, compression "
        "or a larger batch would help."
    )


def _target(arm: ArmRuns) -> str | None:
    runs = [run.summary for run in arm.completed if run.summary.quality]
    goal = Goal.of(arm.completed[0].record.course, arm.completed[0].record.scores)
    if goal.target is None or not runs:
        return None
    target = f"{goal.metric} {goal.target:g}"
    steps = [run.steps_to_target for run in runs if run.steps_to_target is not None]
    if len(steps) < len(runs):
        # A mean of the launches that got there would flatter the arm.
        return f"{arm.label} reached {target} in {len(steps)} of {units.count(len(runs), 'run')}."
    seconds = with_interval(arm.figure(lambda summary: summary.seconds_to_target), units.duration)
    if not any(steps):
        return f"{arm.label} is at {target} without training."
    return f"{arm.label} reached {target} after {seconds} of training, at step {fmean(steps):,.0f}."
