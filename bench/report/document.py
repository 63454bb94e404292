"""Assemble the report: its sections, their charts, and the files."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from bench import units
from bench.analysis.arms import experiments, unfinished_last_repeat
from bench.analysis.costs import ArmCosts, ledgers_of
from bench.analysis.groups import Group, groups
from bench.analysis.results import Skip, load_results
from bench.analysis.summary import Result
from bench.analysis.tuning import tuning_of
from bench.errors import explain_os_errors
from bench.report import (
    arm_charts,
    breakdown,
    history,
    plain,
    scaling,
    score_charts,
    slowdown_chart,
    slowdowns,
    style,
    tables,
    terminal,
    time_charts,
    tuning,
    wording,
)
from bench.report.decision import Decision, decide
from bench.report.parity import cause_lines, parity_lines

_CHARTS = {
    "headline": arm_charts.headline,
    "speed-quality": score_charts.speed_against_quality,
    "slowdowns": slowdown_chart.walk,
    "projection": arm_charts.projection,
    "scaling": scaling.chart,
    "throughput": time_charts.throughput,
    "loss": time_charts.loss,
    "scores": score_charts.scores_over_training,
    "memory": time_charts.memory,
    "eta": time_charts.eta,
    "wall-clock": arm_charts.wall_clock,
}
_CHARTED_GROUPS = 10
"""Only this many groups get charts, since each takes seconds and a folder can hold hundreds."""
_OUR_CHART = re.compile(rf"({'|'.join(_CHARTS)}|history-\d+)(-group\d+)?")


@dataclass(frozen=True)
class Chart:
    stem: Path
    title: str
    note: str
    wide: str
    narrow: str
    """The chart for a phone. Like `wide`, it is a data URI, so that the page stands alone."""


@dataclass(frozen=True)
class Section:
    title: str
    decision: Decision
    tuning: list[str]
    trials: tables.Table | None
    findings: list[str | tables.Table]
    """Where a lone arm's time goes, or the edits that tuning ends with."""
    causes: list[str]
    reasons: list[str]
    """The sentences on each gap in speed."""
    context: str
    parities: list[tuple[str, str]]
    """Each parity level, with the line that explains it."""
    projections: list[str]
    remarks: list[str]
    warnings: list[str]
    arms: tables.Table
    scaling: tables.Table
    efficiency: tables.Table
    details: tables.Table
    work_comes_first: bool
    """Whether the arms are scripts, of which the same work cannot be taken for granted."""
    losses: Chart | None
    """The chart that goes with that, and is then not among `charts`."""
    charts: list[Chart]
    charted: bool
    has_squad_scores: bool
    shifts: list[str]
    versions: dict[str, str]


def report_on(
    paths: Sequence[Path], baseline: str | None, out: Path, price: float | None, note: Skip
) -> str:
    """Writes the report and returns its decision. It names unreadable runs, also to `note`."""
    skipped: list[str] = []
    try:
        results = load_results(paths, skipped.append)
    finally:
        for message in skipped:
            note(message)
    if price is not None:
        results = [result.priced(price) for result in results]
    found = groups(_whole_repeats(results, skipped.append), baseline)
    with explain_os_errors(f"Cannot write the report to {out}", "Choose another --out."):
        out.mkdir(parents=True, exist_ok=True)
        _remove_old_charts(out)
        sections = [_section(group, n, out, price) for n, group in enumerate(found, 1)]
        context = {"sections": sections, "runs": tables.runs(results), "skipped": skipped}
        page = _templates(html=True).get_template("index.html.j2").render(context)
        for name, text in {
            "index.html": units.printable(page),
            "report.md": _templates(html=False).get_template("report.md.j2").render(context),
            "summary.json": plain.summaries_json(results),
            "summary.csv": plain.summaries_csv(results, baseline),
        }.items():
            (out / name).write_text(text, encoding="utf-8", newline="")
    return terminal.page(*terminal.lead(found[0], sections[0].decision, bool(sections[0].reasons)))


def _whole_repeats(results: Sequence[Result], note: Skip) -> list[Result]:
    """An interruption says nothing against the repeats before it. Only a gate must be strict."""
    left_out = set()
    for experiment in experiments(results):
        if runs := unfinished_last_repeat(experiment):
            left_out.add((experiment.id, repeat := runs[0].record.repeat))
            note(
                f"Repeat {repeat} of {experiment.id} is unfinished, and is left out. "
                "`bench resume` finishes it."
            )
    return [run for run in results if (run.experiment, run.record.repeat) not in left_out]


def _remove_old_charts(out: Path) -> None:
    """Removes the last report's charts, which could be mistaken for the new one's. Only those that
    it lists are removed, since the folder may hold anything."""
    listing = out / "report.md"
    if listing.is_file():
        for name in re.findall(r"\]\(([\w-]+)\.png\)", listing.read_text(errors="replace")):
            if _OUR_CHART.fullmatch(name):
                for suffix in ("png", "svg"):
                    (out / f"{name}.{suffix}").unlink(missing_ok=True)


def _section(group: Group, number: int, out: Path, price: float | None) -> Section:
    suffix, tuned = f"-group{number}" * (number > 1), tuning_of(group)
    group = tuned.group if tuned else group
    decided = tuning.decide(tuned, price) if tuned else decide(group, price)
    drawings = _drawings(group) if number <= _CHARTED_GROUPS else {}
    if tuned:  # its final experiment has no profiles, and its edits say what was slow
        drawings.pop("slowdowns", None)
    words = " ".join([*group.arms, wording.context(group), *wording.score_names(group.runs)])
    charts = {name: _chart(draw, out / f"{name}{suffix}", words) for name, draw in drawings.items()}
    work_comes_first = bool(group.comparisons) and any(run.record.observed for run in group.runs)
    gaps = [each.gap for each in group.comparisons if each.gap]
    parities = [each.parity for each in group.comparisons]
    latest = {label: arm.runs[-1] for label, arm in group.arms.items() if arm.runs}
    return Section(
        title=wording.title(group),
        decision=decided,
        tuning=[*tuning.findings(tuned)] if tuned else [],
        findings=[*tuning.edit_lines(tuned)] if tuned else _breakdown(group),
        trials=tuning.trials(tuned) if tuned else None,
        causes=cause_lines(parities, harmless=False),
        reasons=[] if tuned else [line for gap in gaps for line in slowdowns.lines(gap)],
        context=wording.context(group),
        parities=parity_lines(group),
        remarks=[*cause_lines(parities, harmless=True), *wording.remarks(group)],
        scaling=tables.scaling(group),
        projections=wording.projections(group),
        warnings=tables.warnings(group),
        arms=tables.arms(group, decided.pick),
        efficiency=tables.efficiency(group),
        details=tables.details(group),
        work_comes_first=work_comes_first,
        losses=charts.pop("loss", None) if work_comes_first else None,
        charts=list(filter(None, charts.values())),
        charted=number <= _CHARTED_GROUPS,
        has_squad_scores=wording.score_names(group.runs) == wording.SCORE_NAMES,
        shifts=history.shift_notes(group),
        versions={label: text for label, run in latest.items() if (text := _what_ran(run))},
    )


def _breakdown(group: Group) -> list[str | tables.Table]:
    runs = [run for run in group.arms[group.baseline].completed if run.pace]
    is_alone = all(run.record.label == group.baseline for run in group.runs)
    if not is_alone or not runs or not (ledgers := ledgers_of(runs[-1])):
        return []
    return list(filter(None, breakdown.findings(ArmCosts(runs, ledgers), with_advice=True)))


def _what_ran(run: Result) -> str:
    facts = run.record.versions | (run.setup.conduct or {})
    versions = ", ".join(f"{name} {value}" for name, value in facts.items())
    return "; ".join(filter(None, [wording.what_ran(run), versions]))


def _drawings(group: Group) -> dict[str, Callable[[], Figure | None]]:
    histories = enumerate((partial(history.chart, group, label) for label in group.arms), 1)
    charts = {name: partial(draw, group) for name, draw in _CHARTS.items()}
    return {**charts, **{f"history-{number}": draw for number, draw in histories}}


def _chart(draw: Callable[[], Figure | None], stem: Path, words: str) -> Chart | None:
    with style.styled(text=words):
        if not (figure := draw()):
            return None
        style.save(figure, stem)
    if missing := style.without_a_font(words):
        with style.styled(style.Medium(escaped=missing), words):
            (draw() or figure).savefig(stem.with_suffix(".png"), metadata={"Software": None})
    with style.styled(style.Medium(narrow=True), words):
        pictures = stem.with_suffix(".svg").read_bytes(), style.svg(draw() or figure)
    title, note = (
        text.replace("\n", " ") for text in (figure.get_suptitle(), figure.get_supxlabel())
    )
    uris = (f"data:image/svg+xml;base64,{base64.b64encode(each).decode()}" for each in pictures)
    return Chart(stem, title, note, *uris)


def _templates(html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["md"] = plain.markdown
    environment.filters["md_with_code"] = plain.markdown_with_code
    environment.filters["split_at_code"] = plain.split_at_code
    environment.filters["table"] = lambda table: plain.markdown_table(*table)
    return environment
