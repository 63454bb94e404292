"""Holds each winner of a search against its starting point, on the fresh launches alone."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.verdicts import Rules
from bench.store.read import read_record
from bench.store.tuning import TUNING_FILE, StackSearch, TuningRecord


@dataclass(frozen=True)
class TunedStack:
    search: StackSearch
    comparison: Comparison | None
    """The search's winner against the starting point, if the search had a winner."""
    is_confirmed: bool

    @property
    def label(self) -> str:
        return (self.is_confirmed and self.search.winner_label) or self.search.label

    @property
    def arm(self) -> str:
        return (self.is_confirmed and self.search.winner_arm) or self.search.start_arm

    @property
    def ratio(self) -> Interval:
        """The speed of `arm` over the starting point's, which it may itself be."""
        gain = self.comparison and self.is_confirmed and self.comparison.speed
        return gain or Interval(1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Tuning:
    stacks: list[TunedStack]
    group: Group
    """The final experiment, without the winners that it did not confirm."""

    @property
    def between_stacks(self) -> list[Comparison]:
        first, *others = (stack.label for stack in self.stacks)
        return [self.group.compare(first, label) for label in others]


def tuning_of(group: Group) -> Tuning | None:
    """Returns None unless the group's latest experiment is the final one of `bench tune`."""
    experiment = Path(group.example.path).parent
    if not (file := experiment.parent / TUNING_FILE).is_file():
        return None
    if (record := read_record(file, TuningRecord)).final != experiment.name:
        return None
    group = replace(group, rules=Rules(allowed=record.allowed))
    stacks = [_judged(search, group) for search in record.searches]
    rejected = {each.search.winner_label for each in stacks if not each.is_confirmed}
    arms = {x: arm for x, arm in group.arms.items() if x not in rejected or x == group.baseline}
    return Tuning(stacks, replace(group, arms=arms).under(group.rules))


def _judged(search: StackSearch, group: Group) -> TunedStack:
    if not search.winner_label:
        return TunedStack(search, None, False)
    found = group.compare(search.label, search.winner_label)
    same_work = found.parity.level_without(group.rules.allowed) in ("identical", "equivalent")
    faster = (speed := found.valid_speed) and (speed.low or 0) > 1 and not found.disturbances
    return TunedStack(search, found, bool(same_work and faster))
