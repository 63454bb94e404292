"""Builds the tables and notes that the terminal, the Markdown and the HTML share."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.comparison import unchanged_environments
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.memory import shown_memories
from bench.analysis.pick import Pick
from bench.analysis.scaling import sweeps
from bench.analysis.summary import Log, Result
from bench.report.decision import signed, standing
from bench.report.plain import warnings_of
from bench.report.sentences import sentence
from bench.report.wording import (
    SCORE_NAMES,
    if_telling,
    job_title,
    score_names,
    scored_after,
    scored_unequally,
    with_interval,
)

_points = "{:.2f}".format
_MOST_SCORE_COLUMNS = 4
_Cell = Callable[[ArmRuns], str]


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def arms(group: Group, found: Pick, name_width: int | None = None) -> Table:
    """Has a row for each arm, the fastest first."""
    names, entries = score_names(group.runs), {each.label: each for each in found.entries}
    labels = units.short_names(list(entries), name_width) if name_width else {}

    by_steps = any(arm.unit == "steps" for arm in group.arms.values())

    def speed(arm: ArmRuns) -> str:
        return signed(entries[arm.label].ratio) if arm.label != group.baseline else "baseline"

    def rate(figure: Interval | None) -> str:
        """Beside a ratio, an absolute interval would only show the machine's drift."""
        if figure and group.comparisons:
            return units.number(figure.estimate)
        return with_interval(if_telling(figure))

    def score(name: str, arm: ArmRuns) -> str:
        return with_interval(arm.score(name), _points if names == SCORE_NAMES else units.score)

    def tuned(arm: ArmRuns) -> str:
        scores = [arm.score(f"best_{name}") for name in SCORE_NAMES]
        return "/".join(_points(score.estimate) for score in scores if score) or units.UNKNOWN

    columns: dict[str, _Cell] = {
        "Arm": lambda arm: labels.get(arm.label, arm.label),
        "Result": lambda arm: standing(found, entries[arm.label]),
        "Speed (95% interval)": speed,
        "Completed": lambda arm: f"{len(arm.completed)} of {len(arm.runs)}",
        "Tokens/s": lambda arm: rate(arm.throughput if arm.unit == "tokens" else None),
        "Samples/s": lambda arm: rate(arm.throughput if arm.unit == "samples" else None),
        "Steps/s": lambda arm: rate(
            arm.figure(lambda run: run.timing.steps_per_second) if by_steps else None
        ),
        "Training": _total("timing.train_seconds", units.duration),
    }
    for kind in shown_memories([run for run in group.runs if run.completed]):
        columns[f"Peak {kind.name}"] = _typical(kind.read, units.size)
    for name, title in list(names.items())[:_MOST_SCORE_COLUMNS]:
        columns.setdefault(title, partial(score, name))
    columns["Tuned EM/F1"] = tuned
    if any(map(scored_after, group.arms.values())):
        columns["Shortened: scored after"] = _scored_after
    for goal in filter(None, map(_goal, group.runs)):
        columns[f"Training to {goal}"] = partial(_time_to_target, goal)
    if group.imported or not group.comparisons:
        del columns["Result"]
    if not group.comparisons:
        del columns["Speed (95% interval)"]
    return _table(columns, [group.arms[label] for label in entries])


def _scored_after(arm: ArmRuns) -> str:
    return (scored_after(arm) or "the whole job") if arm.scored else units.UNKNOWN


def _goal(run: Result) -> str | None:
    known = (
        run.scores.target_score is not None and run.scores.quality and not run.training.shortened
    )
    return f"{run.scores.target_metric} {run.scores.target_score:g}" if known else None


def _time_to_target(goal: str, arm: ArmRuns) -> str:
    runs = [run.scores for run in arm.completed if _goal(run) == goal]
    if (reached := sum(run.steps_to_target is not None for run in runs)) < len(runs):
        return f"reached in {reached} of {len(runs)}"  # a mean would hide the misses
    return with_interval(arm.seconds_to_target if runs else None, units.duration)


def details(group: Group) -> Table:
    def setting(read: Callable[[Result], object]) -> _Cell:
        return lambda arm: str((arm.runs and read(arm.runs[-1])) or units.UNKNOWN)

    several = any((run.setup.host_count or 0) > 1 for run in group.runs)
    several_models = len({run.setup.model for run in group.runs} - {None}) > 1
    columns: dict[str, _Cell] = {
        "Arm": lambda arm: arm.label,
        "Model": setting(lambda run: several_models and run.setup.model),
        "Workers": setting(lambda run: run.setup.workers),
        "Hosts": setting(lambda run: several and run.setup.host_count),
        "Global batch": setting(lambda run: run.setup.global_batch),
        "Micro-batch": setting(lambda run: run.setup.micro_batch),
        "Precision": setting(lambda run: run.setup.precision),
        "Padding": setting(lambda run: run.setup.padding),
        "Tokens/s": _typical("timing.tokens_per_second"),
        "Wall clock": _total("timing.wall_seconds", units.duration),
        "CPU cores used": _typical("resources.cpu_cores_used"),
        "GPU use (%)": _typical("resources.nvml_utilisation_percent"),
        "Power per GPU (W)": _typical("resources.nvml_power_watts"),
        "Logged rate": setting(lambda run: _logged_rate(run.log)),
        "Log": setting(lambda run: run.log.log_file),
    }
    return _table(columns, list(group.arms.values()))


def _logged_rate(log: Log) -> str:
    return f"{units.number(log.logged_rate)} {log.logged_rate_unit}" if log.logged_rate else ""


def efficiency(group: Group) -> Table:
    """Has a row for each figure, since they outnumber the arms, unless no arm has it."""
    priced = any(run.timing.cost is not None for run in group.runs)
    cost = {"Cost per run": _total("timing.cost")}
    duration = partial(_typical, show=units.duration)
    rows: dict[str, _Cell] = {
        "Padding share": _typical("efficiency.padding_share", units.percent),
        "Step time": duration(_step_seconds),
        "Waiting for data, per step": duration("efficiency.data_seconds_per_step"),
        "Exposed communication, per step": duration("efficiency.communication_seconds_per_step"),
        "Imbalance between ranks, per step": duration("efficiency.imbalance_seconds_per_step"),
        "Reduced per rank and step": _typical("efficiency.reduced_bytes_per_step", units.size),
        "Gathered per rank and step": _typical("efficiency.gathered_bytes_per_step", units.size),
        "Achieved FLOP/s": _typical("efficiency.flops_per_second", units.prefixed),
        "Share of the matrix-product peak": partial(_share_of_peak, group),
        "GPU energy per run (J)": _total("resources.nvml_energy_joules", units.prefixed),
        **cost,
    }
    if any(run.timing.checkpoint_seconds for run in group.runs):
        rows["Checkpoints, per run"] = _total("timing.checkpoint_seconds", units.duration)
    if any(run.training.restarts for run in group.runs):
        rows["Restarts, in all"] = lambda arm: str(sum(r.training.restarts or 0 for r in arm.runs))
        rows["Lost to restarts, per run"] = duration("timing.lost_seconds")
    if priced and any(arm.projected_seconds for arm in group.arms.values()):
        rows["Projected cost of the full job"] = _total("timing.projected_cost")
    if group.imported:  # a log gives none of the other figures
        rows = cost
    cells = [[name, *map(read, group.arms.values())] for name, read in rows.items()]
    return Table(["", *group.arms], [row for row in cells if set(row[1:]) != {units.UNKNOWN}])


def _share_of_peak(group: Group, arm: ArmRuns) -> str:
    """Arms with the same setup share one peak, or the noise in their probes would rank them."""

    def setup(run: Result) -> tuple[object, ...]:
        execution = run.record.execution
        settings = (execution.get(key) for key in ("precision", "threads", "tf32"))
        return (run.setup.machine, run.setup.workers, run.record.device, *settings)

    own = {setup(run) for run in arm.completed}
    probes = [p for run in group.runs if setup(run) in own for p in run.record.probes[-1:]]
    peak = max((probe.peak_flops_per_second or 0 for probe in probes), default=0)
    flops = _mean(arm, attrgetter("efficiency.flops_per_second"))
    return units.percent(flops / peak if flops is not None and peak else None)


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


def _step_seconds(run: Result) -> float | None:
    batch, rate = run.setup.global_batch, run.timing.samples_per_second
    if run.has_only_steps and run.timing.steps_per_second:
        return 1 / run.timing.steps_per_second
    return batch / rate if batch and rate else None


def runs(results: Sequence[Result]) -> Table:
    def scores(run: Result, prefix: str) -> str:
        values = [(run.scores.quality or {}).get(prefix + name) for name in SCORE_NAMES]
        return units.UNKNOWN if None in values else "/".join(map(_points, values))

    memories = shown_memories(results)
    squad = not all(result.own_scores for result in results)
    header = ["Run", "Label", "Job", "Status", "Steps", "Samples/s", "Training", "Wall"]
    header += [f"Peak {kind.name}" for kind in memories] + ["EM/F1", "Tuned EM/F1"] * squad
    rows = [
        [
            run.record.id,
            run.record.label,
            job_title(run),
            run.status,
            units.UNKNOWN if run.training.steps is None else str(run.training.steps),
            units.number(run.timing.samples_per_second),
            units.duration(run.timing.train_seconds),
            units.duration(run.timing.wall_seconds),
            *(units.size(kind.read(run)) for kind in memories),
            *(scores(run, prefix) for prefix in ("", "best_") if squad),
        ]
        for run in results
    ]
    if any(result.has_only_steps for result in results):
        header.append("Steps/s")
        for row, result in zip(rows, results, strict=True):
            row.append(units.number(result.timing.steps_per_second))
    if any(result.own_scores for result in results):
        header.append("Score")
        for row, result in zip(rows, results, strict=True):
            name, quality = next(iter(result.own_scores), ""), result.scores.quality or {}
            row.append(f"{name} {units.score(quality[name])}" if name in quality else units.UNKNOWN)
    return _without_empty_columns(Table(header, rows))


def warnings(group: Group) -> list[str]:
    arms = group.arms.items()
    lines = _labelled_warnings([(label, run) for label, arm in arms for run in arm.runs])
    for arm in (arm for arm in group.arms.values() if arm.missing_repeats):
        numbers = ", ".join(map(str, arm.missing_repeats[:10]))
        lines.append(
            f"{arm.label} has no run in repeat {numbers}. `bench resume` runs what is missing."
        )
    for old, new in (each.examples for each in group.comparisons):
        lines += map(sentence, unchanged_environments(old, new) if old and new else ())
    lines += [f"{c.candidate}: {sentence(c.left_out)}" for c in group.comparisons if c.left_out]
    return list(dict.fromkeys(lines + scored_unequally(group) + _tuning_warnings(group)))


def _tuning_warnings(group: Group) -> list[str]:
    """Warns where a tuned score meets an untuned one, since people quote what a tool prints."""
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
        record, error = result.record, result.error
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
    figure: str | Callable[[Result], float | None],
    show: Callable[[float | None], str] = units.number,
) -> _Cell:
    """Makes a cell that shows the mean of a figure, which may be named by its attribute path."""
    return lambda arm: show(_mean(arm, attrgetter(figure) if isinstance(figure, str) else figure))


def _total(figure: str, show: Callable[[float | None], str] = units.number) -> _Cell:
    """Like `_typical`, for a figure that grows with the length of a run."""
    return lambda arm: _typical(figure, show)(arm.for_totals)


def _mean(arm: ArmRuns, read: Callable[[Result], float | None]) -> float | None:
    values = [value for run in arm.completed if (value := read(run)) is not None]
    return sum(values) / len(values) if values else None


def _table(columns: dict[str, _Cell], arms: Sequence[ArmRuns]) -> Table:
    """Builds a row for each arm, leaving out the columns that are unknown for every arm."""
    rows = [[read(arm) for read in columns.values()] for arm in arms]
    return _without_empty_columns(Table(list(columns), rows))


def _without_empty_columns(table: Table) -> Table:
    kept = [
        n for n in range(len(table.header)) if {row[n] for row in table.rows} != {units.UNKNOWN}
    ]
    return Table([table.header[n] for n in kept], [[row[n] for n in kept] for row in table.rows])
