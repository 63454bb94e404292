"""Words the evidence for a parity level."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.parity import phrases
from bench.parity.findings import LEVELS, Parity, worst_of


def differences(parity: Parity) -> list[str]:
    """Words each difference once, the worst first."""
    worst_first = sorted(parity.differences, key=lambda each: -LEVELS.index(each.level))
    distinct = dict.fromkeys((each.key, each.text) for each in worst_first)
    return [text for _, text in distinct]


def parity_line(comparison: Comparison) -> str:
    parity = comparison.parity
    explained = [cause.text for cause in parity.causes]  # those get lines of their own
    facts = [text for text in differences(parity) if text not in explained]
    if parity.level in ("identical", "equivalent"):
        facts += _drift(parity)
    line = f"{comparison.baseline} against {comparison.candidate}: {parity.level}"
    line += f" ({'; '.join(facts)})" if facts else ""
    return f"{line}. {compared(parity)}"


def compared(parity: Parity) -> str:
    """Says in one sentence what was compared, for how many steps, and what was not."""
    measured, parts = parity.measured, []
    if parity.level == "different":  # how closely they agreed until then would only mislead
        unsaid = ("probe_deviation", "own_precision_deviation", "as_written_deviation")
        measured = replace(measured, **dict.fromkeys(unsaid))
    if steps := measured.as_written_steps:
        deviation = measured.as_written_deviation
        if measured.loss_drift is not None:
            parts.append(f"the samples, learning rates and losses of {units.count(steps, 'step')}")
        else:
            parts.append(f"{units.count(steps, 'step')} as written{_agreement(deviation)}")
    if steps := measured.probed_steps:
        exact, own = measured.probe_deviation, measured.own_precision_deviation
        agreement = _agreement(exact)
        if own is not None:
            in_fp32 = "" if exact is None else f"{_within(exact)} in fp32, and "
            agreement = f" (agreeing {in_fp32}{_within(own)} in their own precision)"
        parts.append(f"{units.count(steps, 'step')} from the same weights and rows{agreement}")
    if (rates := measured.compared_rates or 0) > parity.compared_steps:
        parts.append(f"the learning rates up to step {rates:,}")
    missing = [each.text for each in parity.not_checked if not each.is_a_doubt]
    if not parts:
        return "bench compared their settings, but the gradients of no step."
    if parity.level == "different":
        missing = ["whether a second difference hides behind this one"]
    but = f", but not {_series(missing, 'or')}" if missing else ""
    if not parity.not_checked:
        but = ", and left out no step of the job"
    return f"bench compared {_series(parts, 'and')}{but}."


def causes_data(parity: Parity) -> list[dict[str, Any]]:
    keys = ("kind", "text", "where", "step")
    return [{key: getattr(cause, key) for key in keys} for cause in parity.causes]


def cause_lines(parities: Iterable[Parity], harmless: bool | None = None) -> list[str]:
    """Words each cause once, though several comparisons may have it. `harmless` selects a kind."""
    return list(
        dict.fromkeys(
            f"{'Remark' if cause.harmless else 'Cause'} ({cause.kind}): {cause.text}"
            for parity in parities
            for cause in parity.causes
            if harmless in (None, cause.harmless)
        )
    )


def parity_lines(group: Group) -> list[tuple[str, str]]:
    """Gives each level with the line that explains it. Many identical arms share one line."""
    same = [c for c in group.comparisons if c.parity.level == "identical" and not c.parity.drift]
    alone = group.comparisons
    if len(same) > 2:
        names = [each.candidate for each in same]
        joint = replace(
            same[0], candidate=", ".join(names), parity=worst_of([each.parity for each in same])
        )
        alone = [joint, *(each for each in alone if each.candidate not in names)]
    return [(each.parity.level, parity_line(each)) for each in alone]


def _drift(parity: Parity) -> list[str]:
    largest = parity.measured.loss_drift
    if parity.drift:
        return [
            f"but from step {parity.drift.step} the losses part, by up to {largest:.2g}, which is "
            "far more than between honest stacks: look at the loss chart"
        ]
    if largest is None:
        return []
    return [f"losses drift apart by at most {largest:.2g}" if largest else "every loss is equal"]


def _series(parts: Sequence[str], word: str) -> str:
    """The parts have commas and conjunctions of their own, so even two get a comma between them."""
    return f"{', '.join(parts[:-1])}, {word} {parts[-1]}" if len(parts) > 1 else parts[0]


def _agreement(deviation: float | None) -> str:
    return "" if deviation is None else f" (agreeing {_within(deviation)})"


def _within(deviation: float) -> str:
    return f"within {phrases.share(deviation)}" if deviation else "exactly"
