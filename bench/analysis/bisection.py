"""What `bench bisect` finds out about one commit, and about the whole range."""

from dataclasses import dataclass
from typing import Literal

from bench.analysis.comparison import Comparison

Reason = Literal["speed", "work"]
State = Literal["good", "bad", "undecided", "broken"]


@dataclass(frozen=True)
class Measurement:
    commit: str
    against: str
    state: State
    reason: Reason | None = None
    """What makes a bad commit bad."""
    comparison: Comparison | None = None
    error: str | None = None


@dataclass(frozen=True)
class Bisection:
    ends: Measurement
    steps: list[Measurement]
    confirmation: Measurement | None
    """The suspect against its parent, in launches that had no part in finding it."""
    candidates: list[str]
    subjects: dict[str, str]

    @property
    def first_bad(self) -> str | None:
        last = self.confirmation
        return last.commit if last and last.state == "bad" else None

    @property
    def evidence(self) -> Measurement:
        """The measurement that the answer quotes."""
        return self.confirmation if self.confirmation and self.first_bad else self.ends

    @property
    def skipped(self) -> list[str]:
        return [step.commit for step in self.steps if step.state in ("broken", "undecided")]
