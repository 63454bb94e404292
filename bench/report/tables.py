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
        "Tokens/s": _typical(lambda summary: summary.tokens_per_second, units.number),
        "Wall clock": _typical(lambda summary: summary.wall_seconds, units.duration),
        "CPU cores used": _typical(lambda summary: summary.cpu_cores_used, units.number),
        "GPU use (%)": _typical(lambda summary: summary.nvml_utilisation_percent, units.number),
        "Power per GPU (W)": _typical(lambda summary: summary.nvml_power_watts, units.number),
    }
    return _table(columns, group)


def efficiency(group: Group) -> Table:
    """A row per figure, since there are more of them than arms. An unknown one stays, as a dash."""
    rows = {
        "Padding share": _typical(lambda s: s.padding_share, units.percent),
        "Step time": _typical(_step_seconds, units.duration),
        "Waiting for data, per step": _typical(lambda s: s.data_seconds_per_step, units.duration),
        "Exposed communication, per step": _typical(
            lambda s: s.communication_seconds_per_step, units.duration
        ),
        "Imbalance between ranks, per step": _typical(
            lambda s: s.imbalance_seconds_per_step, units.duration
        ),
        "Reduced per rank and step": _typical(lambda s: s.reduced_bytes_per_step, units.size),
        "Achieved FLOP/s": _typical(lambda s: s.flops_per_second, units.prefixed),
        "Share of the matrix-product peak": _typical(lambda s: s.peak_flops_share, units.percent),
        "GPU energy per run (J)": _typical(lambda s: s.nvml_energy_joules, units.prefixed),
        "Cost per run (give --price)": _typical(lambda s: s.cost, units.number),
    }
    if any(run.summary.projected_cost is not None for run in _latest(group)):
        rows["Projected cost of the full job"] = _typical(lambda s: s.projected_cost, units.number)
    priced = any(run.summary.cost is not None for run in _latest(group))
    return Table(
        ["", *group.arms],
        [
            [
                name.removesuffix(" (give --price)") if priced else name,
                *map(read, group.arms.values()),
            ]
            for name, read in rows.items()
        ],
    )


def _step_seconds(summary: Summary) -> float | None:
    batch, rate = summary.global_batch, summary.samples_per_second
    return batch / rate if batch and rate else None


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
