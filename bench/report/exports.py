"""Exports the latest figures in the formats of other tools' dashboards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench.analysis.arms import ArmRuns
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.memory import HOST, shown_memories
from bench.errors import BenchError
from bench.report import plain, wording

DASHBOARDS = ("github-action-benchmark", "bencher", "bencher-v1")


@dataclass(frozen=True)
class Figure:
    benchmark: str
    measure: str
    unit: str
    direction: str
    interval: Interval
    context: str


def as_text(groups: Sequence[Group], dashboard: str, direction: str = "higher") -> str:
    if dashboard == "github-action-benchmark":
        return plain.to_json(github_action_benchmark(groups, direction))
    return plain.to_json(bencher(groups) if dashboard == "bencher" else bencher_v1(groups))


def github_action_benchmark(groups: Sequence[Group], direction: str) -> list[dict[str, Any]]:
    """Exports the figures of one direction, since that tool takes only one in a file."""
    entries = []
    for figure in _figures(groups):
        if figure.direction == direction:
            interval = figure.interval
            name = f"{figure.benchmark} {figure.measure}"
            entry = {"name": name, "unit": figure.unit, "value": interval.estimate}
            if interval.low is not None and interval.high is not None:
                entry["range"] = f"± {(interval.high - interval.low) / 2:.4g}"
            entries.append(entry | {"extra": figure.context})
    return entries


def bencher(groups: Sequence[Group]) -> dict[str, dict[str, dict[str, float]]]:
    benchmarks: dict[str, dict[str, dict[str, float]]] = {}
    for figure in _figures(groups):
        interval = figure.interval
        metric = {"value": interval.estimate}
        if interval.low is not None and interval.high is not None:
            metric |= {"lower_value": interval.low, "upper_value": interval.high}
        benchmarks.setdefault(figure.benchmark, {})[figure.measure] = metric
    return benchmarks


def bencher_v1(groups: Sequence[Group]) -> dict[str, list[dict[str, Any]]]:
    """Version 1 of Bencher's format has a list of variants for each benchmark."""
    return {name: [{"measures": measures}] for name, measures in bencher(groups).items()}


def _figures(groups: Sequence[Group]) -> list[Figure]:
    """Keeps the latest figures under each name. The latest group comes first."""
    latest: dict[str, list[Figure]] = {}
    for group in groups:
        for label, arm in group.arms.items():
            own = next((run for run in arm.runs if run.setup.model), group.example)
            name = f"{wording.series_title(group.example, own)} / {label}"
            latest.setdefault(name, list(_arm_figures(name, group, label)))
    if not (figures := [figure for each in latest.values() for figure in each]):
        raise BenchError("There is no completed run to export. See why with `bench show`.")
    return figures


def _arm_figures(name: str, group: Group, label: str) -> Iterator[Figure]:
    arm = group.arms[label]
    ratio = next((c.valid_speed for c in group.comparisons if c.candidate == label), None)
    scores = (arm.runs and arm.runs[0].own_scores) or dict.fromkeys(wording.SCORE_NAMES, "higher")
    if wording.scored_after(arm):  # a dashboard would compare it with scores of other lengths
        scores = {}
    for measure, unit, direction, interval in (
        ("throughput", "samples/s", "higher", arm.speed),
        ("step-rate", "steps/s", "higher", arm.throughput if arm.unit == "steps" else None),
        ("speed-ratio", f"times {group.baseline}", "higher", ratio),
        _memory(group, arm),
        *((score, "points", way, arm.score(score)) for score, way in scores.items()),
    ):
        if interval:
            context = wording.setting(group) + ", shortened" * group.example.training.shortened
            yield Figure(name, measure, unit, direction, interval, context)


def _memory(group: Group, arm: ArmRuns) -> tuple[str, str, str, Interval | None]:
    """Where there are GPUs, `peak-memory` means theirs, so host memory gets another name."""
    kind = shown_memories(arm.completed)[0]
    has_gpus = any(host.gpus for host in group.example.record.hosts)
    has_gpus |= shown_memories(group.runs) != [HOST]
    measure = "peak-host-memory" if kind is HOST and has_gpus else "peak-memory"
    return measure, "bytes", "lower", arm.figure(kind.read)
