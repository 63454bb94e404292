"""Finds arms that differ only in their number of workers, and measures how they scale."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bench.analysis import intervals
from bench.analysis.arms import ArmRuns
from bench.analysis.intervals import Interval
from bench.analysis.pairing import compare_arms
from bench.analysis.summary import fingerprint
from bench.analysis.verdicts import Rules
from bench.store.schema import RunRecord


@dataclass(frozen=True)
class Point:
    workers: int
    speed_up: Interval
    """The speed over that of the fewest workers, from launches of the same repeat."""
    efficiency: Interval
    """The speed-up divided by the factor by which the workers grew."""
    oversubscribed: bool


@dataclass(frozen=True)
class Sweep:
    name: str
    points: list[Point]


def sweeps(arms: Iterable[ArmRuns]) -> list[Sweep]:
    alike: dict[str, list[ArmRuns]] = defaultdict(list)
    for arm in arms:
        if arm.speed and not (record := arm.completed[0].record).origin and record.workers:
            same = [record.experiment, record.stack, record.python, fingerprint(record)]
            # More workers leave each a smaller share, which may need a smaller micro-batch.
            settings = [record.execution | {"micro_batch": None}, record.options, record.env]
            alike[json.dumps([*same, *settings], sort_keys=True)].append(arm)
    found = (_sweep(family) for each in alike.values() for family in _families(each))
    return [sweep for sweep in found if len(sweep.points) > 1]


def _families(arms: list[ArmRuns]) -> list[dict[int, ArmRuns]]:
    """Groups the arms by worker count. If a count comes twice, the labels tell sweeps apart."""
    counts = [arm.completed[0].record.workers or 0 for arm in arms]
    families: dict[str, dict[int, ArmRuns]] = defaultdict(dict)
    for workers, arm in sorted(zip(counts, arms, strict=True), key=lambda pair: pair[0]):
        families[_name(arm) if len(set(counts)) < len(counts) else ""].setdefault(workers, arm)
    return [family for family in families.values() if len(family) > 1]


def _name(arm: ArmRuns) -> str:
    return re.sub(r"[:,]workers=\d+$|workers=\d+,", "", arm.label)


def is_oversubscribed(record: RunRecord) -> bool:
    """Whether a host has more threads than cores. A rank on a GPU counts as one thread."""
    per_host = (record.workers or 0) // max(len(record.hosts), 1)
    threads = 1 if record.device == "cuda" else record.execution.get("threads") or 1
    return any(per_host * threads > host.cores for host in record.hosts)


def _sweep(family: dict[int, ArmRuns]) -> Sweep:
    fewest, base = next(iter(family.items()))
    points = []
    for workers, arm in family.items():
        comparison = compare_arms(base, arm, Rules())
        if (logs := comparison.log_speed_ratios) and comparison.parity.level != "different":
            share = intervals.mean([value - math.log(workers / fewest) for value in logs]).exp()
            crowded = is_oversubscribed(arm.completed[0].record)
            points.append(Point(workers, intervals.mean(logs).exp(), share, crowded))
    return Sweep(_name(base), points)
