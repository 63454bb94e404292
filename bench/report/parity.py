"""The sentences that give the evidence for a parity level."""

from dataclasses import replace

from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.parity import Parity


def parity_line(comparison: Comparison) -> str:
    parity = comparison.parity
    facts = parity.texts
    if parity.level in ("identical", "equivalent") and parity.probe_deviation is not None:
        agreement = f"within {parity.probe_deviation:.1e}" if parity.probe_deviation else "exactly"
        facts.append(f"same samples and learning rates at every step; the probe agrees {agreement}")
        if drift := parity.loss_drift:
            facts.append(f"losses drift apart by at most {drift:.2g}")
        elif drift == 0:
            facts.append("every loss is equal")
    return (
        f"{comparison.baseline} against {comparison.candidate}: {parity.level} ({'; '.join(facts)})"
    )


def parity_lines(group: Group) -> list[tuple[str, str]]:
    """The level, and the line that explains it. Many identical arms share one."""
    same = [each for each in group.comparisons if each.parity.level == "identical"]
    alone = group.comparisons
    if len(same) > 2:
        deviation = max(each.parity.probe_deviation or 0 for each in same)
        drift = max(each.parity.loss_drift or 0 for each in same)
        names = ", ".join(each.candidate for each in same)
        joint = replace(same[0], candidate=names, parity=Parity((), deviation, drift))
        alone = [joint, *(each for each in alone if each.parity.level != "identical")]
    return [(each.parity.level, parity_line(each)) for each in alone]
