"""Arms that differ only in their number of workers, and what the added workers bought."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bench.analysis import intervals
from bench.analysis.arms import ArmRuns
from bench.analysis.compare import compare_arms
from bench.analysis.comparison import Rules
from bench.analysis.intervals import Interval
from bench.analysis.summary import fingerprint
from bench.store.schema import RunRecord


@dataclass(frozen=True)
class Point:
    workers: int
    speed_up: Interval
    """Over the sweep's fewest workers, from launches of the same repeat."""
    efficiency: Interval
    """The speed-up over the factor by which the workers grew."""
    oversubscribed: bool


@dataclass(frozen=True)
class Sweep:
    name: str
    points: list[Point]


def sweeps(arms: Iterable[ArmRuns]) -> list[Sweep]:
    families: dict[str, dict[int, ArmRuns]] = defaultdict(dict)
    for arm in arms:
        if arm.speed and not (record := arm.completed[0].record).origin and record.workers:
            same = [record.experiment, record.stack, record.python, fingerprint(record)]
            key = json.dumps([*same, record.execution, record.options, record.env], sort_keys=True)
            families[key].setdefault(record.workers, arm)
    found = (
        _sweep(dict(sorted(family.items()))) for family in families.values() if len(family) > 1
    )
    return [sweep for sweep in found if len(sweep.points) > 1]


def is_oversubscribed(record: RunRecord) -> bool:
    """More threads than a host has cores. Beside GPUs the cores only feed them."""
    per_host = (record.workers or 0) // max(len(record.hosts), 1)
    threads = 1 if record.device == "cuda" else record.execution.get("threads") or 1
    return any(per_host * threads > host.cores for host in record.hosts)


def _sweep(family: dict[int, ArmRuns]) -> Sweep:
    fewest, base = next(iter(family.items()))
    points = []
    for workers, arm in family.items():
        comparison = compare_arms(base, arm, Rules())
        if (logs := comparison.log_speed_ratios) and comparison.parity.level != "different":
            shares = [value - math.log(workers / fewest) for value in logs]
            crowded = is_oversubscribed(arm.completed[0].record)
            points.append(
                Point(workers, intervals.mean(logs).exp(), intervals.mean(shares).exp(), crowded)
            )
    return Sweep(re.sub(r"[:,]workers=\d+$|workers=\d+,", "", base.label), points)
