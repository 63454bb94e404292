"""The tables and notes that the terminal, the Markdown and the HTML share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bench import units
from bench.analysis.arms import ArmRuns, peak_memory_bytes
from bench.analysis.groups import Group
from bench.analysis.summary import Result, Summary
from bench.report.wording import SCORE_NAMES, job_title, with_interval

_points = "{:.2f}".format


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def memory_name(results: Sequence[Result]) -> str:
    return "GPU" if any(run.summary.peak_gpu_memory_bytes for run in results) else "host"


def arms(group: Group) -> Table:
    def score(name: str) -> Callable[[ArmRuns], str]:
        return lambda arm: with_interval(arm.score(name), _points)

    def tuned(arm: ArmRuns) -> str:
        scores = [arm.score(f"best_{name}") for name in SCORE_NAMES]
        return "/".join(_points(score.estimate) for score in scores if score) or units.UNKNOWN

    columns: dict[str, Callable[[ArmRuns], str]] = {
        "Arm": lambda arm: arm.label,
        "Completed": lambda arm: f"{len(arm.completed)} of {len(arm.runs)}",
        "Samples/s (95% interval)": lambda arm: with_interval(arm.speed),
        "Training": _typical(lambda summary: summary.train_seconds, units.duration),
        f"Peak {memory_name(_latest(group))} memory": _typical(peak_memory_bytes, units.size),
        **{title: score(name) for name, title in SCORE_NAMES.items()},
        "Tuned EM/F1": tuned,
    }
    return _table(columns, group)


def details(group: Group) -> Table:
    def setting(read: Callable[[Summary], object]) -> Callable[[ArmRuns], str]:
        return lambda arm: str(read(arm.runs[-1].summary)) if arm.runs else units.UNKNOWN

    columns: dict[str, Callable[[ArmRuns], str]] = {
        "Arm": lambda arm: arm.label,
        "Workers": setting(lambda summary: summary.workers),
        "Micro-batch": setting(lambda summary: summary.micro_batch),
        "Precision": setting(lambda summary: summary.precision),
        "Padding": setting(lambda summary: summary.padding),
        "Padding share": _typical(lambda summary: summary.padding_share, units.percent),
        "Tokens/s": _typical(lambda summary: summary.tokens_per_second, units.number),
        "Wall clock": _typical(lambda summary: summary.wall_seconds, units.duration),
        "CPU cores used": _typical(lambda summary: summary.cpu_cores_used, units.number),
        "GPU use (%)": _typical(lambda summary: summary.nvml_utilisation_percent, units.number),
        "Power per GPU (W)": _typical(lambda summary: summary.nvml_power_watts, units.number),
        "Energy (J)": _typical(lambda summary: summary.nvml_energy_joules, units.number),
    }
    return _table(columns, group)


def runs(results: Sequence[Result]) -> Table:
    def scores(summary: Summary, prefix: str) -> str:
        values = [(summary.quality or {}).get(prefix + name) for name in SCORE_NAMES]
        return "/".join(_points(v) for v in values if v is not None) or units.UNKNOWN

    header = ["Run", "Label", "Job", "Status", "Steps", "Samples/s", "Training", "Wall"]
    header += [f"Peak {memory_name(results)} memory", "EM/F1", "Tuned EM/F1"]
    rows = [
        [
            summary.id,
            summary.label,
            job_title(result),
            summary.status,
            str(summary.steps),
            units.number(summary.samples_per_second),
            units.duration(summary.train_seconds),
            units.duration(summary.wall_seconds),
            units.size(peak_memory_bytes(summary)),
            scores(summary, ""),
            scores(summary, "best_"),
        ]
        for result in results
        for summary in [result.summary]
    ]
    if memory_name(results) == "GPU":
        for row, result in zip(rows, results, strict=True):
            row[8] += "" if result.summary.peak_gpu_memory_bytes else " (host)"
    return Table(header, rows)


def warnings(group: Group) -> list[str]:
    return run_warnings(_latest(group))


def run_warnings(results: Sequence[Result]) -> list[str]:
    """Each once, with the arms that it concerns unless that is all of them."""
    concerned: dict[str, dict[str, None]] = {}
    for summary in (result.summary for result in results):
        errors = [f"Repeat {summary.repeat} failed: {summary.error}"] if summary.error else []
        for text in errors + summary.warnings:
            concerned.setdefault(text, {})[summary.label] = None
    everyone = {result.summary.label for result in results}
    return [
        text if labels.keys() == everyone else f"{', '.join(labels)}: {text}"
        for text, labels in concerned.items()
    ]


def _latest(group: Group) -> list[Result]:
    return [run for arm in group.arms.values() for run in arm.runs]


def _typical(
    read: Callable[[Summary], float | None], show: Callable[[float | None], str]
) -> Callable[[ArmRuns], str]:
    def cell(arm: ArmRuns) -> str:
        values = [v for run in arm.completed if (v := read(run.summary)) is not None]
        return show(sum(values) / len(values) if values else None)

    return cell


def _table(columns: dict[str, Callable[[ArmRuns], str]], group: Group) -> Table:
    """Columns that are unknown for every arm are left out."""
    cells = {name: [read(arm) for arm in group.arms.values()] for name, read in columns.items()}
    known = {name: column for name, column in cells.items() if set(column) != {units.UNKNOWN}}
    return Table(list(known), [list(row) for row in zip(*known.values(), strict=True)])
