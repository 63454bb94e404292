"""Defines tuning.json, which holds what `bench tune` was asked and what it has tried."""

from typing import Any, Literal

from pydantic import Field

from bench.store.schema import FORMAT_VERSION, Stored, StoredArm, StoredCommand

TUNING_FILE = "tuning.json"

Changes = dict[str, str]
"""Settings as they are written on an arm, or the values for a script's placeholders."""
TrialOutcome = Literal[
    "adopted",
    "faster",
    "no_gain",
    "out_of_memory",
    "failed",
    "refused",
    "different_work",
    "unchecked",
    "out_of_time",
]


class Trial(Stored):
    heat: int
    move: Changes
    """What this candidate changes in the best settings that were known at the time."""
    settings: Changes
    """Everything in which it differs from the starting point."""
    outcome: TrialOutcome
    speed_ratio: float | None = None
    """Its speed over that of those best settings. It comes from one launch, and is no claim."""
    steps: int = 0
    detail: str | None = None


class StackSearch(Stored):
    label: str
    arm: str
    """The arm as it was typed, without secrets."""
    start: StoredArm | StoredCommand
    trials: list[Trial] = Field(default_factory=list)
    seconds: float = 0.0
    is_exhausted: bool = False
    """Whether the search ended because nothing was left to try."""
    start_arm: str = ""
    winner_label: str | None = None
    winner_arm: str | None = None

    @property
    def best(self) -> Changes:
        return next((t.settings for t in reversed(self.trials) if t.outcome == "adopted"), {})


class TuningRecord(Stored):
    format_version: int = FORMAT_VERSION
    created: str
    cwd: str
    options: dict[str, Any]
    """The command's options, apart from the arms."""
    vary: list[str]
    allowed: list[str]
    searches: list[StackSearch]
    seconds: float = 0.0
    """How much of the budget has been spent, apart from an unfinished final experiment."""
    final: str | None = None
    """The folder of the experiment that measured the winners afresh, once it has ended."""
