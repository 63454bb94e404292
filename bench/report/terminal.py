"""Lays out an experiment's findings as plain text."""

from collections.abc import Sequence
from pathlib import Path

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.report import parity, tables, wording
from bench.report.sentences import sentence

_LIMITS = (
    "This check saw each script's first steps and the start of its second epoch. It cannot see how "
    "long a hand-written loop trains, or what it changes later."
)
_ANSWERS = {
    "identical": "do the same work.",
    "equivalent": "do the same work, apart from the harmless differences above.",
    "unknown": "may or may not do the same work.",
    "different": "do different work.",
}


def findings(group: Group, folder: Path) -> str:
    lines = ["", *units.aligned(*tables.arms(group)), ""]
    lines += [f"Note: {line}" for line in tables.warnings(group)]
    if (sweep := tables.scaling(group)).rows:
        lines += units.aligned(*sweep)
    lines += [f"Parity of {line}" for _, line in parity.parity_lines(group)]
    lines += parity.cause_lines(each.parity for each in group.comparisons)
    lines += [f"Projection: {line}." for line in wording.projections(group)]
    lines += [*wording.remarks(group), wording.finding(group)]
    lines.append(f"For charts: bench report {folder}")
    return "\n".join(map(units.printable, lines))


def check_findings(comparisons: Sequence[Comparison]) -> str:
    lines: list[str] = []
    for each in comparisons:
        if each.reasons:  # an arm failed, and its output has already been shown
            lines += [line for line in map(sentence, each.reasons) if line not in lines]
        elif each.candidate == each.baseline:
            lines += [*parity.cause_lines([each.parity]), _alone(each)]
        else:
            lines += [f"Parity of {parity.parity_line(each)}", *parity.cause_lines([each.parity])]
            lines.append(f"{each.baseline} and {each.candidate} {_ANSWERS[each.parity.level]}")
    if any(each.parity.probed_steps and each.verdict == "pass" for each in comparisons):
        lines.append(_LIMITS)
    return "\n".join(map(units.printable, ["", *lines]))


def _alone(check: Comparison) -> str:
    if check.parity.level == "unknown":
        return (
            f"{check.candidate} could not be checked: "
            f"{'; '.join(parity.differences(check.parity))}."
        )
    if causes := check.parity.causes:
        return f"{check.candidate} has {units.count(len(causes), 'fault')}."
    return (
        f"{check.candidate} shows none of the faults that need no second arm, such as ranks that "
        "see the same rows or gradients that are never cleared. Give a second arm to check the "
        "rest."
    )
