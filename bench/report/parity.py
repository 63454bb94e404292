"""Words the evidence for a parity level."""

from collections.abc import Iterable
from dataclasses import replace

from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.levels import LEVELS, Parity, worst_of
from bench.report.sentences import sentence


def differences(parity: Parity) -> list[str]:
    """Words each difference once, the worst first."""
    worst_first = sorted(parity.differences, key=lambda each: -LEVELS.index(each.level))
    distinct = dict.fromkeys((each.key, sentence(each.note)) for each in worst_first)
    return [text for _, text in distinct]


def parity_line(comparison: Comparison) -> str:
    parity = comparison.parity
    explained = [sentence(cause.note) for cause in parity.causes]  # those get lines of their own
    facts = [text for text in differences(parity) if text not in explained]
    if parity.level in ("identical", "equivalent"):
        if parity.probed_steps:
            facts.append(_script_evidence(parity))
        elif parity.probe_deviation is not None:
            facts += _evidence(parity)
    line = f"{comparison.baseline} against {comparison.candidate}: {parity.level}"
    return f"{line} ({'; '.join(facts)})" if facts else line


def cause_lines(parities: Iterable[Parity], harmless: bool | None = None) -> list[str]:
    """Words each cause once, though several comparisons may have it. `harmless` selects a kind."""
    return list(
        dict.fromkeys(
            f"{'Remark' if cause.harmless else 'Cause'} ({cause.kind}): {sentence(cause.note)}"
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


def _script_evidence(parity: Parity) -> str:
    exact, own = parity.probe_deviation, parity.own_precision_deviation
    return (
        f"from the same weights and rows, the gradients of {parity.probed_steps} steps agree "
        + (f"{_agreement(own)} in low precision" if own is not None else _agreement(exact or 0))
        + f", and the learning rates agree as far as step {parity.compared_rates or 0:,}"
    )


def _evidence(parity: Parity) -> list[str]:
    facts = ["same samples and learning rates at every step"] * (parity.loss_drift is not None)
    exact = _agreement(parity.probe_deviation or 0)
    if (own := parity.own_precision_deviation) is None:
        facts.append(f"the probe agrees {exact}")
    else:
        facts.append(f"in their own precision the probe agrees {_agreement(own)}")
        facts.append(f"with both arms put in fp32 it agrees {exact}")
    if parity.clipping_unchecked:
        facts.append(f"the clipping of {' and '.join(parity.clipping_unchecked)} was not seen")
    if parity.drift:
        facts.append(
            f"but from step {parity.drift.step} the losses part, by up to {parity.loss_drift:.2g}, "
            "which is far more than between honest stacks: look at the loss chart"
        )
    elif parity.loss_drift:
        facts.append(f"losses drift apart by at most {parity.loss_drift:.2g}")
    elif parity.loss_drift == 0:
        facts.append("every loss is equal")
    return facts


def _agreement(deviation: float) -> str:
    if not deviation:
        return "exactly"
    return f"within {deviation:.1e}" if deviation < 1e-3 else f"within {deviation:.1%}"
