"""Presents the answer of `bench explain` as a table, sentences, data and a chart."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from bench.analysis.explanation import Explanation, Factor
from bench.analysis.intervals import Interval
from bench.report import plain, style, wording
from bench.report.parity import differences
from bench.report.sentences import distinct_sentences
from bench.report.tables import Table

ORDER_MATTERS = (
    "Factors depend on the order: each is measured with the settings above it already changed, and "
    "those below it not yet. Swap the arms to walk the other way."
)
_times = "{:.3f}".format


def table(explanation: Explanation) -> Table:
    def row(factor: Factor, name: str) -> list[str]:
        comparison = factor.comparison
        parity = comparison.parity.level + (" (invalid)" if comparison.verdict == "invalid" else "")
        return [name, factor.old, factor.new, wording.with_interval(factor.ratio, _times), parity]

    rows = [row(factor, factor.setting) for factor in explanation.factors]
    if len(rows) > 1:
        rows.append(["product", "", "", wording.with_interval(explanation.product, _times), ""])
        rows.append(row(explanation.total, "total, measured apart"))
    return Table(["Setting", "From", "To", "Speed factor (95% interval)", "Parity"], rows)


def finding(explanation: Explanation) -> str:
    total, factors = explanation.total, explanation.factors
    if explanation.invalid or not total.ratio:
        return f"The gap from {total.old} to {total.new} is not explained: a hop is invalid."
    job = wording.comparison_title(total.comparison)
    sentence = (
        f"{f'On {job}, ' if job else ''}{total.new} runs at "
        f"{wording.with_interval(total.ratio, '{:.2f}'.format)} times the speed of {total.old}"
    )
    resolved = [(f.ratio.estimate, f.setting) for f in factors if f.ratio and _moves(f.ratio)]
    if not resolved:
        return f"{sentence}; no single factor is resolved."
    size, setting = max(resolved, key=lambda pair: abs(math.log(pair[0])))
    return f"{sentence}; the largest resolved factor is {setting}, at {size:.2f}."


def notes(explanation: Explanation) -> list[str]:
    lines = []
    for factor in explanation.invalid:
        reasons = wording.reasons(factor.comparison) + differences(factor.comparison.parity)[:1]
        lines += [f"{factor.setting}: {reason}" for reason in reasons]
    everything = (*explanation.factors, explanation.total)
    lines += distinct_sentences(n for each in everything for n in each.comparison.disturbances)
    lines += wording.warnings(explanation.total.comparison)
    if explanation.adds_up is not None:
        lines.append(
            "The factors multiply to the total, within the intervals."
            if explanation.adds_up
            else "The factors do not multiply to the total. One time in twenty that is chance; "
            "otherwise the machine changed between the hops. Run again with more repeats."
        )
    return [*lines, ORDER_MATTERS] if len(explanation.factors) > 1 else lines


def as_data(explanation: Explanation) -> dict[str, Any]:
    def factor(each: Factor) -> dict[str, Any]:
        return {
            **{"setting": each.setting, "from": each.old, "to": each.new},
            **plain.bounds(each.ratio, "speed_ratio"),
            "parity": each.comparison.parity.level,
            "valid": each.comparison.verdict != "invalid",
            "repeats": len(each.comparison.log_speed_ratios),
            "experiment": each.experiment,
        }

    example = explanation.total.comparison.example
    return {
        "job": example and example.setup.job,
        "model": example and example.setup.model,
        "factors": [factor(each) for each in explanation.factors],
        "product": plain.bounds(explanation.product, "speed_ratio"),
        "total": factor(explanation.total),
        "adds_up": explanation.adds_up,
        "notes": notes(explanation),
    }


def write(explanation: Explanation, folder: Path) -> None:
    with style.styled():
        style.save(_chart(explanation), folder / "explanation")
    paragraphs = [
        f"# {plain.markdown(finding(explanation))}",
        "![A speed factor for each setting](explanation.png)",
        plain.markdown_table(*table(explanation)).rstrip(),
        *map(plain.markdown, notes(explanation)),
    ]
    (folder / "explanation.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    (folder / "explanation.json").write_text(plain.to_json(as_data(explanation)), encoding="utf-8")


def _moves(ratio: Interval) -> bool:
    return ratio.low is not None and ratio.high is not None and not ratio.low <= 1 <= ratio.high


def _chart(explanation: Explanation) -> Figure:
    rows = [
        (f"{each.setting}: {each.old} to {each.new}", each.ratio, style.colour(0))
        for each in explanation.factors
    ]
    if len(rows) > 1:
        rows.append(("product of the factors", explanation.product, style.GREY))
        rows.append(("total, measured apart", explanation.total.ratio, style.colour(1)))
    note = " ".join(["Whiskers are 95% intervals over launches.", *notes(explanation)])
    figure = style.new_figure(finding(explanation), 2 + 0.5 * len(rows), note)
    axes = figure.subplots()
    axes.axvline(1, color=style.GREY, lw=1)
    for number, (_, ratio, colour) in enumerate(rows):
        if not ratio:
            axes.text(1, number, " no figure", va="center", color=style.GREY)
            continue
        axes.barh(number, ratio.estimate - 1, 0.55, 1, color=colour)
        style.end_of_bar(axes, number, ratio, f"{ratio.estimate:.2f}", start=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    style.label_rows(axes, [style.wrapped(name, 30) for name, _, _ in rows])
    axes.set_xlabel("speed factor, on a log scale so that the bars add up")
    return figure
