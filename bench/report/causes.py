"""Sentences on where the time went."""

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.groups import Group

_DOMINANT = 0.5
"""The share of a step from which communication is called out."""


def remarks(group: Group) -> list[str]:
    arms = [arm for arm in group.arms.values() if arm.completed]
    return [line for arm in arms if (line := _communication(arm))]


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
