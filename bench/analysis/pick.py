"""Chooses the arm to use, and says where each of the others stands."""

from dataclasses import dataclass
from typing import Literal

from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result

Standing = Literal["pick", "tie", "undecided", "slower", "unchecked", "different", "unfinished"]
_WIDEST_TIE = 0.1
"""An arm whose interval reaches further than this from the pick is undecided, and not a tie."""


@dataclass(frozen=True)
class Entry:
    label: str
    standing: Standing
    comparison: Comparison | None
    """The comparison with the baseline, which the baseline itself lacks."""
    against_pick: Interval | None = None

    @property
    def ratio(self) -> Interval | None:
        """The speed over the baseline's."""
        return self.comparison.speed if self.comparison else Interval(1.0)


@dataclass(frozen=True)
class Saving:
    instead_of: str
    share: Interval
    """The share of that arm's training time which the pick saves."""
    job_seconds: float | None
    """That arm's training time for the full job, if the job's length is known."""

    @property
    def seconds(self) -> float | None:
        return self.job_seconds and self.job_seconds * self.share.estimate

    def cost(self, per_hour: float | None) -> float | None:
        return None if per_hour is None or not self.seconds else self.seconds / 3600 * per_hour


@dataclass(frozen=True)
class Pick:
    chosen: Entry | None
    """There is none if the baseline did not complete."""
    entries: list[Entry]
    """All arms, the fastest first."""
    saving: Saving | None

    def standing(self, *wanted: Standing) -> list[Entry]:
        return [entry for entry in self.entries if entry.standing in wanted]

    @property
    def is_undecided(self) -> bool:
        """Whether the baseline stays only because too little is known of another arm."""
        rivals = [x for x in self.standing("unchecked") if not x.ratio or (x.ratio.high or 2) > 1]
        stays = self.chosen is not None and self.chosen.comparison is None
        return stays and bool(rivals or self.standing("undecided"))

    @property
    def ties(self) -> list[str]:
        """The arms that did the same work, and that are not shown to be slower than the pick."""
        return [entry.label for entry in self.standing("tie", "undecided")]


def pick(group: Group) -> Pick:
    """The fastest arm that did the baseline's work, or the baseline if none is surely faster."""
    comparisons = {each.candidate: each for each in group.comparisons}
    barred = {label: _obstacle(group, label, comparisons.get(label)) for label in group.arms}
    gains = {
        label: speed.estimate
        for label, each in comparisons.items()
        if not barred[label] and not each.disturbances
        if (speed := each.speed) and (speed.low or 0) > 1
    }
    best = max(gains, key=gains.__getitem__, default=group.baseline)

    def entry(label: str) -> Entry:
        if standing := barred[label] or ("pick" if label == best else None):
            return Entry(label, standing, comparisons.get(label))
        direct = comparisons[label] if best == group.baseline else group.compare(best, label)
        return Entry(label, _against_pick(direct), comparisons.get(label), direct.speed)

    entries = sorted(map(entry, group.arms), key=lambda e: -(e.ratio.estimate if e.ratio else 0))
    chosen = next((each for each in entries if each.standing == "pick"), None)
    slower = [each for each in entries if each.standing == "slower"]
    # A change saves against the baseline. Staying saves against the best of the slower arms.
    rivals = [each for each in slower if best == group.baseline or each.label == group.baseline]
    return Pick(chosen, entries, _saving(group, rivals[0]) if chosen and rivals else None)


def _obstacle(group: Group, label: str, comparison: Comparison | None) -> Standing | None:
    runs = group.arms[label].runs
    if not runs or not all(run.completed for run in runs):
        return "unfinished"
    if not comparison:
        return None
    if (level := comparison.parity.level_without(group.rules.allowed)) == "different":
        return "different"
    if comparison.verdict == "invalid":
        return "unfinished"
    return "unchecked" if level == "unknown" else None


def _against_pick(direct: Comparison) -> Standing:
    speed = direct.speed
    if direct.disturbances or not speed or speed.low is None or speed.high is None:
        return "undecided"
    if speed.high < 1:
        return "slower"
    return "tie" if max(1 - speed.low, speed.high - 1) <= _WIDEST_TIE else "undecided"


def _saving(group: Group, rival: Entry) -> Saving:
    """The ratio is free of the machine's drift, which the difference of two times would hold."""
    speed = rival.against_pick
    assert speed and speed.low is not None and speed.high is not None
    seconds = group.arms[rival.label].for_totals.figure(_full_job_seconds)
    share = Interval(1 - speed.estimate, 1 - speed.high, 1 - speed.low)
    return Saving(rival.label, share, seconds.estimate if seconds else None)


def _full_job_seconds(run: Result) -> float | None:
    if run.training.shortened:
        return run.timing.projected_train_seconds
    cut_short = run.record.observed and run.training.steps != run.training.job_steps
    return None if cut_short else run.timing.train_seconds
