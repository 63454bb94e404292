"""Finds which of the changed packages makes the nightly gate fail."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Outcome = Literal["fails", "passes", "unclear", "out_of_time"]
Trial = Callable[[Sequence[str]], Outcome]
"""Upgrades only these packages, and says whether the gate then fails as it did with all."""


@dataclass(frozen=True)
class Narrowed:
    suspects: list[str]
    is_sure: bool
    """Whether a trial has confirmed the only suspect."""
    is_out_of_time: bool = False


def narrow(changed: Sequence[str], trial: Trial) -> Narrowed:
    """Halves the suspects. One half may not run without the other, and then the other decides."""
    suspects, is_sure = list(changed), True
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        outcome = trial(first)
        if outcome == "unclear":
            first, second = second, first
            outcome = trial(first)
        if outcome not in ("fails", "passes"):
            return Narrowed(suspects, False, outcome == "out_of_time")
        suspects, is_sure = (first, True) if outcome == "fails" else (second, False)
    if is_sure:
        return Narrowed(suspects, True)
    # So far it is only what is left. It may need another upgrade to run, or to do harm.
    outcome = trial(suspects)
    if outcome in ("fails", "out_of_time"):
        return Narrowed(suspects, outcome == "fails", outcome == "out_of_time")
    outcome = trial([name for name in changed if name not in suspects])
    if outcome == "passes":
        return Narrowed(suspects, True)
    return Narrowed(list(changed), False, outcome == "out_of_time")


def changed_between(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(name for name in old.keys() & new if old[name] != new[name])


def changes(names: Sequence[str], old: dict[str, str], new: dict[str, str]) -> str:
    return ", ".join(f"{name} ({_version(old[name])} to {_version(new[name])})" for name in names)


def finding(found: Narrowed, old: dict[str, str], new: dict[str, str]) -> str:
    suspects = changes(found.suspects, old, new)
    if found.is_sure:
        return f"The cause is the change of {suspects}."
    why = "The time ran out: raise --extra." if found.is_out_of_time else "Trials could not tell."
    return f"The cause is probably among these changes: {suspects}. {why}"


def _version(requirement: str) -> str:
    """An address may hold a password, so only its last part is shown."""
    return re.split(r"==|/", requirement.partition("#")[0])[-1]
