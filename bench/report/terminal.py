"""Lays out an experiment's findings as plain text."""

from pathlib import Path

from bench import units
from bench.analysis.groups import Group
from bench.report import parity, tables, wording


def findings(group: Group, folder: Path) -> str:
    lines = ["", *units.aligned(*tables.arms(group)), ""]
    lines += [f"Note: {line}" for line in tables.warnings(group)]
    if (sweep := tables.scaling(group)).rows:
        lines += units.aligned(*sweep)
    lines += [f"Parity of {line}" for _, line in parity.parity_lines(group)]
    lines += [f"Projection: {line}." for line in wording.projections(group)]
    lines += [*wording.remarks(group), wording.finding(group)]
    lines.append(f"For charts: bench report {folder}")
    return "\n".join(map(units.printable, lines))
