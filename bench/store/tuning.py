"""Defines tuning.json, which holds what `bench tune` was asked and what it has tried."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from bench.store.schema import FORMAT_VERSION, Stored, StoredArm, StoredCommand

TUNING_FILE = "tuning.json"
REMEDY_PREFIX, REMEDY_OFF = "remedy.", "off"
LEAST_GAIN = 1.02
"""Two launches of the same settings differ by about this much."""
_SURPRISE = 1.05
"""If leaving a remedy out gains more than this, one of the two launches was probably disturbed."""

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


class Suggestion(Stored):
    """A remedy that a script's profile speaks for."""

    key: str
    edits: dict[str, str]
    """For each value to try, what to write in the script."""
    where: str | None
    most_seconds: float
    is_a_guess: bool


def is_leaving_out(move: Changes) -> bool:
    return list(move.values()) == [REMEDY_OFF] and next(iter(move)).startswith(REMEDY_PREFIX)


def is_doubtful(trials: Sequence[Trial]) -> bool:
    """Takes the trials that left one remedy out. A surprise counts only once it is repeated."""
    return len(trials) == 1 and (trials[0].speed_ratio or 0) > _SURPRISE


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
    suggestions: list[Suggestion] | None = None
    """None until the script has been profiled, and for an arm whose settings are searched."""

    @property
    def best(self) -> Changes:
        return next((t.settings for t in reversed(self.trials) if t.outcome == "adopted"), {})

    @property
    def winner(self) -> Changes:
        """The best settings, without the remedies that turned out to add nothing."""
        return {k: v for k, v in self.best.items() if (self.gain_of(k) or math.inf) >= LEAST_GAIN}

    def gain_of(self, key: str) -> float | None:
        """Returns the speed with a remedy over that without it, if a heat has measured that."""
        without = [x for x in self.trials if x.speed_ratio and x.move == {key: REMEDY_OFF}]
        for trial in reversed(self.trials) if key.startswith(REMEDY_PREFIX) else ():
            if trial.speed_ratio and trial in without:
                return None if is_doubtful(without) else 1 / trial.speed_ratio
            if trial.speed_ratio and trial.outcome == "adopted" and list(trial.move) == [key]:
                return trial.speed_ratio * (self._before(trial).gain_of(key) or 1)
        return None

    def _before(self, trial: Trial) -> "StackSearch":
        return self.model_copy(update={"trials": [x for x in self.trials if x.heat < trial.heat]})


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
