"""Says what `bench tune` tried and found, for the terminal, the report and the JSON."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench import units
from bench.analysis.tuning import TunedStack, Tuning
from bench.report import decision, plain
from bench.report.tables import Table
from bench.store.tuning import (
    LEAST_GAIN,
    REMEDY_PREFIX,
    Changes,
    Trial,
    TrialOutcome,
    is_leaving_out,
)

_OUTCOMES: dict[TrialOutcome, str] = {
    "adopted": "adopted",
    "faster": "faster, but not the fastest",
    "no_gain": "no gain beyond the noise",
    "out_of_memory": "out of memory",
    "failed": "failed",
    "refused": "cannot run",
    "different_work": "different work",
    "unchecked": "its work could not be checked",
    "out_of_time": "out of time",
}


def listed(changes: Changes) -> str:
    if is_leaving_out(changes):
        return f"without {next(iter(changes)).removeprefix(REMEDY_PREFIX)}"
    return ",".join(f"{key.removeprefix(REMEDY_PREFIX)}={value}" for key, value in changes.items())


def trial_line(trial: Trial) -> str:
    speed = f"{trial.speed_ratio - 1:+.0%}, " if trial.speed_ratio else ""
    return f"{listed(trial.move)}: {speed}{_result(trial)}"


def _result(trial: Trial) -> str:
    if is_leaving_out(trial.move) and trial.speed_ratio and not trial.detail:
        helps = 1 / trial.speed_ratio >= LEAST_GAIN
        return "so that remedy helps" if helps else "so that remedy may add nothing"
    detail = trial.detail and trial.detail.splitlines()[0]
    return ". ".join(filter(None, [_OUTCOMES[trial.outcome], detail]))


def decide(tuning: Tuning, price: float | None) -> decision.Decision:
    decided = decision.decide(tuning.group, price)
    if len(tuning.group.arms) > 1 or not decided.pick.chosen:
        return decided
    name = units.short_names([label := tuning.group.baseline], 60, 3)[label]
    return replace(decided, headline=f"Keep {name} as it is: no other settings proved faster.")


def findings(tuning: Tuning) -> Iterator[str]:
    yield from map(_finding, tuning.stacks)
    first = tuning.stacks[0].search.label
    for stack, each in zip(tuning.stacks[1:], tuning.between_stacks, strict=True):
        speed = decision.signed(each.valid_speed)
        yield f"With the best settings found, {stack.search.label} against {first} is {speed}."


def _finding(stack: TunedStack) -> str:
    search, found = stack.search, stack.comparison
    tried = f"after {units.count(len(search.trials), 'trial')}"
    more = "" if search.is_exhausted else " The time ran out before everything was tried."
    if not found:
        return f"{search.label} stays as it is, {tried}.{more}"
    speed = (
        f"{decision.signed(found.valid_speed)} in {units.count(found.repeats, 'fresh run')} each"
    )
    if stack.is_confirmed:
        return f"{search.label} is tuned, {tried}: {speed}. Parity is {found.parity.level}.{more}"
    why = speed if found.valid_speed else "it failed, or did different work"
    return (
        f"{search.label} stays as it is, {tried}. {listed(search.winner)} won the search, but was "
        f"not confirmed: {why}.{more}"
    )


def edits(stack: TunedStack) -> list[dict[str, Any]]:
    """The edits that give a script its confirmed gain without bench, the largest first."""
    search = stack.search
    found: list[dict[str, Any]] = [
        {
            "remedy": each.key,
            "where": each.where,
            "text": each.edits[value],
            "speed_ratio": search.gain_of(each.key),
        }
        for each in search.suggestions or ()
        if stack.is_confirmed and (value := search.winner.get(each.key))
    ]
    return sorted(found, key=lambda edit: -(edit["speed_ratio"] or 0))


def edit_lines(tuning: Tuning) -> Iterator[str]:
    for stack in (stack for stack in tuning.stacks if edits(stack)):
        yield f"To get that speed without bench, make these edits to {stack.search.label}:"
        for edit in edits(stack):
            gain = "A larger --budget would measure its own gain."
            if ratio := edit["speed_ratio"]:
                gain = f"That makes it {ratio:.2f} times as fast."
            yield f"- {edit['where'] or stack.search.label}: {edit['text']}. {gain}"


def trials(tuning: Tuning) -> Table:
    rows = [
        [
            stack.search.label,
            str(trial.heat),
            listed(trial.move).replace(",", ", "),
            f"{trial.speed_ratio - 1:+.0%}" if trial.speed_ratio else units.UNKNOWN,
            str(trial.steps),
            _result(trial),
        ]
        for stack in tuning.stacks
        for trial in stack.search.trials
    ]
    return Table(["Stack", "Heat", "Change", "Against the best so far", "Steps", "Result"], rows)


def as_data(tuning: Tuning, price: float | None) -> dict[str, Any]:
    between = [
        {"baseline": each.baseline, "candidate": each.candidate, "parity": each.parity.level}
        | plain.bounds(each.valid_speed, "speed_ratio")
        for each in tuning.between_stacks
    ]
    stacks = [_stack_data(stack) for stack in tuning.stacks]
    return {"pick": decide(tuning, price).as_data(), "stacks": stacks, "between_stacks": between}


def _stack_data(stack: TunedStack) -> dict[str, Any]:
    search, found = stack.search, stack.comparison
    rejected: dict[str, Any] | None = None
    if found and not stack.is_confirmed:
        rejected = {"arm": search.winner_arm, "parity": found.parity.level}
        rejected |= plain.bounds(found.valid_speed, "speed_ratio")
    return {
        "start": search.start_arm,
        "label": stack.label,
        "arm": stack.arm,
        **plain.bounds(stack.ratio, "speed_ratio"),
        "parity": found.parity.level if found and stack.is_confirmed else "identical",
        "edits": edits(stack),
        "rejected": rejected,
        "exhausted": search.is_exhausted,
        "trials": [trial.model_dump() for trial in search.trials],
    }
