"""The tables and notes that the terminal, the Markdown and the HTML share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.comparison import unchanged_environments
from bench.analysis.groups import Group
from bench.analysis.memory import shown_memories
from bench.analysis.scaling import sweeps
from bench.analysis.summary import Result, Summary
from bench.report.plain import warnings_of
from bench.report.sentences import sentence
from bench.report.wording import SCORE_NAMES, job_title, score_names, with_interval

_points = "{:.2f}".format
_MOST_SCORE_COLUMNS = 4


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def arms(group: Group) -> Table:
    def score(name: str) -> Callable[[ArmRuns], str]:
        squad = score_names(group.runs) == SCORE_NAMES
        return lambda arm: with_interval(arm.score(name), _points if squad else units.score)

    def tuned(arm: ArmRuns) -> str:
        scores = [arm.score(f"best_{name}") for name in SCORE_NAMES]
        return "/".join(_points(score.estimate) for score in scores if score) or units.UNKNOWN

    columns: dict[str, Callable[[ArmRuns], str]] = {
        "Arm": lambda arm: arm.label,
        "Completed": lambda arm: f"{len(arm.completed)} of {len(arm.runs)}",
        "Samples/s (95% interval)": lambda arm: with_interval(arm.speed),
        "Training": _typical(lambda summary: summary.train_seconds, units.duration),
    }
    for kind in shown_memories([run.summary for run in group.runs if run.completed]):
        columns[f"Peak {kind.name}"] = _typical(kind.read, units.size)
    for name, title in list(score_names(group.runs).items())[:_MOST_SCORE_COLUMNS]:
        columns.setdefault(title, score(name))
    columns["Tuned EM/F1"] = tuned
    for goal in dict.fromkeys(_goal(run.summary) for run in group.runs):
        if goal:
            columns[f"Training to {goal}"] = partial(_time_to_target, goal)
    return _table(columns, group)


def _goal(summary: Summary) -> str | None:
    known = summary.target_score is not None and summary.quality
    return f"{summary.target_metric} {summary.target_score:g}" if known else None


def _time_to_target(goal: str, arm: ArmRuns) -> str:
    runs = [run.summary for run in arm.completed if _goal(run.summary) == goal]
    if (reached := sum(run.steps_to_target is not None for run in runs)) < len(runs):
        return f"reached in {reached} of {len(runs)}"  # a mean of those would flatter the arm
    return with_interval(arm.seconds_to_target if runs else None, units.duration)


def details(group: Group) -> Table:
    def setting(read: Callable[[Summary], object]) -> Callable[[ArmRuns], str]:
        return lambda arm: str((arm.runs and read(arm.runs[-1].summary)) or units.UNKNOWN)

    several = any((run.summary.host_count or 0) > 1 for run in group.runs)
    several_models = len({run.summary.model for run in group.runs} - {None}) > 1
    columns: dict[str, Callable[[ArmRuns], str]] = {
        "Arm": lambda arm: arm.label,
        "Model": setting(lambda summary: several_models and summary.model),
        "Workers": setting(lambda summary: summary.workers),
        "Hosts": setting(lambda summary: several and summary.host_count),
        "Global batch": setting(lambda summary: summary.global_batch),
        "Micro-batch": setting(lambda summary: summary.micro_batch),
        "Precision": setting(lambda summary: summary.precision),
        "Padding": setting(lambda summary: summary.padding),
        "Tokens/s": _typical(lambda summary: summary.tokens_per_second, units.number),
        "Wall clock": _typical(lambda summary: summary.wall_seconds, units.duration),
        "CPU cores used": _typical(lambda summary: summary.cpu_cores_used, units.number),
        "GPU use (%)": _typical(lambda summary: summary.nvml_utilisation_percent, units.number),
        "Power per GPU (W)": _typical(lambda summary: summary.nvml_power_watts, units.number),
        "Logged rate": setting(
            lambda s: s.logged_rate and f"{units.number(s.logged_rate)} {s.logged_rate_unit}"
        ),
        "Log": setting(lambda summary: summary.log_file),
    }
    return _table(columns, group)


def efficiency(group: Group) -> Table:
    """A row per figure, since there are more of them than arms. An unknown one stays, as a dash."""
    rows: dict[str, Callable[[ArmRuns], str]] = {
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
        "Share of the matrix-product peak": partial(_share_of_peak, group),
        "GPU energy per run (J)": _typical(lambda s: s.nvml_energy_joules, units.prefixed),
        "Cost per run (give --price)": _typical(lambda s: s.cost, units.number),
    }
    if any(run.summary.checkpoint_seconds for run in group.runs):
        rows["Checkpoints, per run"] = _typical(lambda s: s.checkpoint_seconds, units.duration)
    if any(run.summary.restarts for run in group.runs):
        rows["Restarts, in all"] = lambda arm: str(sum(r.summary.restarts or 0 for r in arm.runs))
        rows["Lost to restarts, per run"] = _typical(lambda s: s.lost_seconds, units.duration)
    if any(run.summary.projected_cost is not None for run in group.runs):
        rows["Projected cost of the full job"] = _typical(lambda s: s.projected_cost, units.number)
    priced = any(run.summary.cost is not None for run in group.runs)
    if group.imported:  # a log has none of the others
        rows = {name: read for name, read in rows.items() if priced and name.startswith("Cost")}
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


def _share_of_peak(group: Group, arm: ArmRuns) -> str:
    """Arms with the same means share one peak, or the noise in their probes would rank them."""

    def means(run: Result) -> tuple[object, ...]:
        summary, execution = run.summary, run.record.execution
        settings = (execution.get(key) for key in ("precision", "threads", "tf32"))
        return (summary.machine, summary.workers, run.record.device, *settings)

    own = {means(run) for run in arm.completed}
    probes = [p for run in group.runs if means(run) in own for p in run.record.probes[-1:]]
    peak = max((probe.peak_flops_per_second or 0 for probe in probes), default=0)
    if not peak:
        return units.UNKNOWN
    return _typical(lambda s: s.flops_per_second and s.flops_per_second / peak, units.percent)(arm)


def scaling(group: Group) -> Table:
    rows = []
    for sweep in sweeps(group.arms.values()):
        for number, point in enumerate(sweep.points):
            workers = f"{point.workers}{' (oversubscribed)' if point.oversubscribed else ''}"
            figures = [
                with_interval(point.speed_up, _points),
                with_interval(point.efficiency, lambda share: units.percent(share, 0)),
            ]
            rows.append([sweep.name, workers, *(figures if number else ["1", "100%"])])
    return Table(["Stack", "Workers", "Speed-up", "Efficiency"], rows)


def _step_seconds(summary: Summary) -> float | None:
    batch, rate = summary.global_batch, summary.samples_per_second
    return batch / rate if batch and rate else None


def runs(results: Sequence[Result]) -> Table:
    def scores(summary: Summary, prefix: str) -> str:
        values = [(summary.quality or {}).get(prefix + name) for name in SCORE_NAMES]
        return units.UNKNOWN if None in values else "/".join(map(_points, values))

    memories = shown_memories([result.summary for result in results])
    squad = not all(result.own_scores for result in results)
    header = ["Run", "Label", "Job", "Status", "Steps", "Samples/s", "Training", "Wall"]
    header += [f"Peak {kind.name}" for kind in memories] + ["EM/F1", "Tuned EM/F1"] * squad
    rows = [
        [
            summary.id,
            summary.label,
            job_title(result),
            summary.status,
            units.UNKNOWN if summary.steps is None else str(summary.steps),
            units.number(summary.samples_per_second),
            units.duration(summary.train_seconds),
            units.duration(summary.wall_seconds),
            *(units.size(kind.read(summary)) for kind in memories),
            *(scores(summary, prefix) for prefix in ("", "best_") if squad),
        ]
        for result in results
        for summary in [result.summary]
    ]
    if any(result.own_scores for result in results):
        header.append("Score")
        for row, result in zip(rows, results, strict=True):
            name, quality = next(iter(result.own_scores), ""), result.summary.quality or {}
            row.append(f"{name} {units.score(quality[name])}" if name in quality else units.UNKNOWN)
    return Table(header, rows)


def warnings(group: Group) -> list[str]:
    arms = group.arms.items()
    lines = _labelled_warnings([(label, run) for label, arm in arms for run in arm.runs])
    for old, new in (each.examples for each in group.comparisons):
        lines += map(sentence, unchanged_environments(old, new) if old and new else ())
    lines += [f"{c.candidate}: {sentence(c.left_out)}" for c in group.comparisons if c.left_out]
    return list(dict.fromkeys(lines + _tuning_warnings(group)))


def _tuning_warnings(group: Group) -> list[str]:
    """A tool that prints a tuned score makes it the one that people quote."""
    gains = {
        label: (tuned.estimate, fixed.estimate)
        for label, arm in group.arms.items()
        if (fixed := arm.score("f1")) and (tuned := arm.score("best_f1") or fixed)
    }
    untuned = [label for label, (tuned, fixed) in gains.items() if tuned - fixed < 0.005]
    if not untuned or not any(run.record.origin for run in group.runs):
        return []
    return [
        f"A tuned score stands against an untuned one: {label} has F1 {tuned:.2f} with its "
        f"no-answer threshold tuned on the evaluation set, and {fixed:.2f} without, while that of "
        f"{', '.join(untuned)} is at a fixed threshold. Do not rank them by these scores."
        for label, (tuned, fixed) in gains.items()
        if label not in untuned
    ]


def run_warnings(results: Sequence[Result]) -> list[str]:
    return _labelled_warnings([(result.record.label, result) for result in results])


def _labelled_warnings(runs: Sequence[tuple[str, Result]]) -> list[str]:
    """Words each warning once, with the arms that it concerns unless that is all of them."""
    concerned: dict[str, dict[str, None]] = {}
    # An abandoned launch of a log is skipped, since the launch that follows it has a warning.
    followed = {(r.record.experiment, r.record.label, r.record.attempt - 1) for _, r in runs}
    for label, result in runs:
        record, error = result.record, result.summary.error
        abandoned = (record.experiment, record.label, record.attempt) in followed
        if not (abandoned and record.source == "imported"):
            errors = [f"Repeat {record.repeat} failed: {error}"] if error else []
            for text in errors + warnings_of(result):
                concerned.setdefault(text, {})[label] = None
    everyone = {label for label, _ in runs}
    return [
        text if labels.keys() == everyone else f"{', '.join(labels)}: {text}"
        for text, labels in concerned.items()
    ]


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
