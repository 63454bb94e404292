"""Writes the outcome of `bench compare` as JSON, Markdown and JUnit XML."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.verdicts import Verdict, worst
from bench.parity.findings import LEVELS
from bench.report import slowdowns, wording
from bench.report.decision import Decision
from bench.report.parity import cause_lines, causes_data, compared, differences, parity_line
from bench.report.plain import bounds, markdown, markdown_table, markdown_with_code

OUTCOME_HEADER = ("Metric", "Candidate against baseline (95% interval)", "Limit", "Verdict")


def overall(comparisons: Sequence[Comparison]) -> Verdict:
    return worst(comparison.verdict for comparison in comparisons)


def heading(comparison: Comparison) -> str:
    if comparison.candidate == comparison.baseline:
        return f"{comparison.candidate}{_scope(comparison)}, new against old: {comparison.verdict}"
    return f"{_name(comparison)}: {comparison.verdict}"


def _name(comparison: Comparison) -> str:
    """Gives a name that no other comparison of the same verdict has."""
    return f"{comparison.candidate} against {comparison.baseline}{_scope(comparison)}"


def _scope(comparison: Comparison) -> str:
    return f" on {comparison.scope}" if comparison.scope else ""


def remarks(comparison: Comparison, with_gap: bool = True) -> list[str]:
    lines = slowdowns.lines(comparison.gap) if with_gap and comparison.gap else []
    lines += [f"Parity of {parity_line(comparison)}", *cause_lines([comparison.parity])]
    lines += wording.reasons(comparison)
    lines += [
        f"{run.record.label} is {wording.what_ran(run)}."
        for run in comparison.examples
        if run and (run.record.revision or (wording.is_numbered(run) and run.record.observed))
    ]
    if job := wording.comparison_title(comparison):
        lines.insert(0, f"Job: {job}")
    if changes := wording.package_changes(comparison.changed_packages):
        lines.append(f"Changed packages: {', '.join(changes)}.")
    return lines


def as_data(comparisons: Sequence[Comparison], decided: Decision | None = None) -> dict[str, Any]:
    return {
        "pick": decided and decided.as_data(),
        "verdict": overall(comparisons),
        "comparisons": [comparison_data(each) for each in comparisons],
    }


def check_data(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """What `bench check --json` prints, which is the same without anything about speed."""
    timed = (
        "speed_ratio",
        "speed_unit",
        "low",
        "high",
        "repeats",
        "repeats_needed",
        "metrics",
        "shortened",
        "auto_repeat",
        *slowdowns.as_data(None),
    )
    each = [
        {k: v for k, v in comparison_data(one).items() if k not in timed} for one in comparisons
    ]
    level = max((one.parity.level for one in comparisons), key=LEVELS.index)
    return {"verdict": overall(comparisons), "parity": level, "comparisons": each}


def as_markdown(comparisons: Sequence[Comparison], decided: Decision | None) -> str:
    parts = [f"## bench: {overall(comparisons)}\n"] if comparisons else []
    parts += [f"{markdown(decided.text)}\n"] if decided else []
    for comparison in comparisons:
        rows = map(wording.outcome_cells, comparison.outcomes)
        parts += [f"### {markdown(heading(comparison))}\n", markdown_table(OUTCOME_HEADER, rows)]
        parts.append("".join(f"- {markdown_with_code(line)}\n" for line in remarks(comparison)))
    return "\n".join(parts)


def as_junit(comparisons: Sequence[Comparison]) -> str:
    """Each metric is a test: `regression` fails, `invalid` errs and `inconclusive` is skipped."""
    tags = {"regression": "failure", "invalid": "error", "inconclusive": "skipped"}
    root = ElementTree.Element("testsuites", name="bench")
    for comparison in comparisons:
        name = _name(comparison)
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for outcome in comparison.outcomes:
            metric = outcome.metric.name
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=metric)
            if tag := tags.get(outcome.verdict):
                message = ", ".join(wording.outcome_cells(outcome))
                detail = ElementTree.SubElement(case, tag, message=message)
                detail.text = "\n".join(remarks(comparison))
    counts = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        for attribute, tag in counts.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # Jenkins' schema does not allow it there
    for element in (root, *root, *root.iter("testcase")):
        element.set("time", "0")  # some readers need it
    ElementTree.indent(root)
    return units.printable(ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    example, baseline, parity = comparison.example, comparison.examples[0], comparison.parity
    changed = comparison.changed_packages.items()
    return {
        "name": _name(comparison),
        "baseline": comparison.baseline,
        "candidate": comparison.candidate,
        "revisions": {
            side: run and run.record.revision and run.record.revision.model_dump()
            for side, run in zip(("baseline", "candidate"), comparison.examples, strict=True)
        },
        "job": example and example.setup.job,
        "model": example and example.setup.model,
        "baseline_model": baseline and baseline.setup.model,
        "synthetic": example and example.record.synthetic,
        "shortened": example and example.training.shortened,
        **bounds(comparison.speed, "speed_ratio"),
        "speed_unit": comparison.speed_unit,
        **slowdowns.as_data(comparison),
        "verdict": comparison.verdict,
        "parity": parity.level,
        "differences": differences(comparison.parity),
        "causes": causes_data(parity),
        "compared": compared(parity),
        "compared_steps": parity.compared_steps,
        "not_checked": [{"kind": each.kind, "text": each.text} for each in parity.not_checked],
        "probe_deviation": parity.measured.probe_deviation,
        "own_precision_deviation": parity.measured.own_precision_deviation,
        "loss_drift": parity.measured.loss_drift,
        "drift_from_step": parity.drift and parity.drift.step,
        "repeats": comparison.repeats,
        "auto_repeat": example and example.record.auto_repeat,
        "repeats_needed": comparison.repeats_needed,
        "reasons": wording.reasons(comparison),
        "warnings": wording.warnings(comparison),
        "changed_packages": {name: {"baseline": a, "candidate": b} for name, (a, b) in changed},
        "metrics": [
            {
                **asdict(outcome.metric),
                **bounds(outcome.interval),
                "verdict": outcome.verdict,
                "gates": outcome.gates,
                "memory": outcome.memory and outcome.memory.key,
            }
            for outcome in comparison.outcomes
        ],
    }
