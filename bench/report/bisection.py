"""Says what `bench bisect` found, for the terminal and as JSON."""

from typing import Any

from bench import units
from bench.analysis.bisection import Bisection, Measurement
from bench.report import decision, plain, slowdowns, terminal
from bench.report.parity import causes_data

_LISTED = 20


def step_line(step: Measurement) -> str:
    return f"{step.commit[:10]} against {step.against[:10]} is {step.state}: {_why(step)}"


def _why(step: Measurement) -> str:
    if step.error or not step.comparison:
        return (step.error or "").splitlines()[0]
    if step.reason == "work":
        return "it does different work."
    if speed := step.comparison.valid_speed:
        return f"its speed is {decision.signed(speed)}."
    return "it does the same work." if step.state == "good" else "its work could not be checked."


def _causes(step: Measurement) -> list[dict[str, Any]]:
    return causes_data(step.comparison.parity) if step.comparison else []


def _headline(found: Bisection) -> str:
    evidence = found.evidence
    speed = evidence.comparison and evidence.comparison.speed
    if found.ends.state == "good":
        return "There is nothing to find: --bad is no slower than --good, and shows no other work."
    if found.ends.state == "undecided":
        return "Noise hides whether --bad is slower than --good, so no commit can be named."
    harm = (
        f"made the script {decision.change(speed.estimate)} slower" if speed else "changed the work"
    )
    if found.first_bad:
        return f"Commit {found.first_bad[:10]} {harm}."
    if found.confirmation:
        return f"No single commit is confirmed, but these {len(found.candidates)} together {harm}."
    return f"One of {len(found.candidates)} commits {harm}, and they cannot be told apart."


def findings(found: Bisection) -> str:
    shown = found.candidates[:_LISTED]
    lines = ["", _headline(found), *(f"  {commit} {found.subjects[commit]}" for commit in shown)]
    if rest := len(found.candidates) - len(shown):
        lines.append(f"--json lists the other {units.count(rest, 'commit')}.")
    lines += [cause["text"] for cause in _causes(found.evidence)]
    evidence = found.evidence.comparison
    if evidence and found.first_bad:
        lines += slowdowns.paragraphs([evidence])
    if evidence and evidence.speed:
        pair = "It against its parent" if found.first_bad else "--bad against --good"
        runs = units.count(evidence.repeats, "run")
        lines.append(
            f"{pair}, with a 95% interval from {runs} of each: {decision.signed(evidence.speed)}."
        )
    if evidence and evidence.parity.level == "unknown":
        lines.append("It is not known whether the two do the same work.")
    if found.confirmation and not found.first_bad:
        lines.append(
            f"The search led to a commit that was not confirmed. {step_line(found.confirmation)} "
            "The slowdown may have come in small steps, or noise misled the search: try a lower "
            "--threshold, or a larger --set max_steps."
        )
    skipped = [step for step in found.steps if step.commit in found.skipped]
    return terminal.page(*lines, *(f"{x.commit[:10]} was skipped: {_why(x)}" for x in skipped))


def as_data(found: Bisection) -> dict[str, Any]:
    measured = [found.ends, *found.steps, *filter(None, [found.confirmation])]
    return {
        "first_bad": found.first_bad,
        "candidates": found.candidates,
        "reason": found.ends.reason,
        **_figures(found.evidence),
        "causes": _causes(found.evidence),
        **slowdowns.as_data(found.evidence.comparison if found.first_bad else None),
        "skipped": found.skipped,
        "text": _headline(found),
        "measurements": [
            {"commit": each.commit, "against": each.against, "state": each.state}
            | _figures(each)
            | {"error": each.error}
            for each in measured
        ],
    }


def _figures(step: Measurement) -> dict[str, Any]:
    found = step.comparison
    ratio = plain.bounds(found.valid_speed if found else None, "speed_ratio")
    return ratio | {"parity": found.parity.level if found and not step.error else None}
