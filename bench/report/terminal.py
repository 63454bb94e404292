"""Lays out an experiment's findings as plain text."""

import math
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.tuning import Tuning
from bench.parity.findings import real_causes
from bench.report import decision, parity, slowdowns, tables, tuning, wording
from bench.report.sentences import sentence
from bench.store.schema import StoredArm

_NAME_WIDTH = 30
_SEED_ALIKE = (
    "That rests on the gradients of {:,} steps. Scripts that are seeded and batched alike, and "
    "round alike, are compared in the later steps too."
)
_ANSWERS = {
    "identical": "do the same work.",
    "equivalent": "do the same work, apart from the harmless differences above.",
    "unknown": "may or may not do the same work.",
    "different": "do different work.",
}


def width() -> float:
    """Only a terminal has a width. In a file or a pipe, a line stays whole for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf


def page(*parts: str | tables.Table) -> str:
    """Fits paragraphs and tables to the terminal. A command to paste is marked by its indent."""
    lines, columns = [], width()
    for part in parts:
        if not isinstance(part, str):
            lines += units.aligned(*part, columns)
        elif len(part) <= columns or part.startswith("  "):
            lines.append(part)
        else:
            wrap = textwrap.TextWrapper(
                int(columns), break_long_words=False, break_on_hyphens=False
            )
            lines += map(wrap.fill, part.splitlines())
    return "\n".join(map(units.printable, lines))


def lead(group: Group, decided: decision.Decision, with_reasons: bool = True) -> list[str]:
    """The headline, then why any arm's work or speed differs, and then how sure it is."""
    causes = parity.cause_lines((each.parity for each in group.comparisons), harmless=False)
    reasons = slowdowns.paragraphs(group.comparisons) if with_reasons else []
    return [decided.headline, *causes, *reasons, *filter(None, [" ".join(decided.details)])]


def findings(group: Group, folder: Path, price: float | None = None) -> str:
    decided = decision.decide(group, price)
    parts: list[str | tables.Table] = ["", *lead(group, decided), ""]
    parts += [tables.arms(group, decided.pick, _NAME_WIDTH if width() < 120 else None), ""]
    latest = [arm.runs[-1] for arm in group.arms.values() if arm.runs]
    named = [run for run in latest if wording.is_numbered(run) and run.record.observed]
    parts += [f"{run.record.label} is {wording.what_ran(run)}." for run in named]
    if (sweep := tables.scaling(group)).rows:
        parts += [sweep, ""]
    parts += [wording.context(group), *(f"Parity of {x}" for _, x in parity.parity_lines(group))]
    parts += parity.cause_lines((each.parity for each in group.comparisons), harmless=True)
    parts += [f"Projection: {line}." for line in wording.projections(group)]
    parts += [*wording.remarks(group), *(f"Note: {line}" for line in tables.warnings(group))]
    return page(*parts, "For charts:", f"  bench report {shlex.quote(str(folder))}")


def tuning_findings(found: Tuning, folder: Path, price: float | None) -> str:
    arms = [f"  --stack {shlex.quote(stack.arm)}" for stack in found.stacks]
    edits = list(tuning.edit_lines(found))
    has_job = any(isinstance(stack.search.start, StoredArm) for stack in found.stacks)
    pasting = "Each stack at its best, to paste after the same --job and --set:"
    if not has_job:
        pasting = "Each script at its best, as an arm for `bench run` or `bench check`:"
    return page(
        *["", *lead(found.group, tuning.decide(found, price), with_reasons=False)],
        *["", *tuning.findings(found), ""],
        *[pasting, *arms],
        *(f"Note: {line}" for line in tables.warnings(found.group)),
        *["For charts, and all that was tried:", f"  bench report {shlex.quote(str(folder))}"],
        *(["", *edits] if edits else []),
    )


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
            unseen = {gap.kind for gap in each.parity.not_checked}
            if each.verdict == "pass" and "as_written" in unseen:
                lines.append(_SEED_ALIKE.format(each.parity.compared_steps))
    return page("", *lines)


def _alone(check: Comparison) -> str:
    if check.parity.level == "unknown":
        return (
            f"{check.candidate} could not be checked: "
            f"{'; '.join(parity.differences(check.parity))}."
        )
    found = "shows none of the faults that need no second arm"
    if faults := real_causes(check.parity.causes):
        found = f"has {units.count(len(faults), 'fault')}"
    return f"{check.candidate} {found}. {parity.compared(check.parity)}"
