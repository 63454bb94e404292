"""Says what to use, in plain words. The terminal, the report and the JSON all lead with this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench import units
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.pick import Entry, Pick, Standing, pick
from bench.parity.findings import LEVELS
from bench.report import wording
from bench.report.sentences import statement

STANDINGS: dict[Standing, str] = {
    "pick": "use this",
    "tie": "ties",
    "undecided": "too early to tell",
    "slower": "slower",
    "unchecked": "work not checked",
    "different": "different work",
    "unfinished": "did not finish",
}
_NAME_WIDTH = 60
_NAME_WORDS = 3
_MULTIPLE = 2
"""From this ratio on, a change is a multiple: "90% slower" is hard to read as tenfold."""


@dataclass(frozen=True)
class Decision:
    pick: Pick
    headline: str
    """One sentence of at most 20 words."""
    details: list[str]
    price: float | None

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.details])

    def as_data(self) -> dict[str, Any]:
        chosen, saving = self.pick.chosen, self.pick.saving
        return {
            "label": chosen and chosen.label,
            "ties": self.pick.ties,
            "text": self.text,
            "instead_of": saving and saving.instead_of,
            "saved_seconds": saving and saving.seconds,
            "saved_cost": saving and saving.cost(self.price),
        }


def decide(group: Group, price: float | None = None) -> Decision:
    words = _Words(group, found := pick(group))
    details = [*words.sureness(), *words.others(), *words.saving(price)]
    details += [*words.drawbacks(), *words.doubts()]
    return Decision(found, words.headline(), details, price)


def change(ratio: float) -> str:
    """Gives the size of a change in speed, without its direction."""
    return units.percent(size := abs(ratio - 1), int(size < 0.0995))


def signed(ratio: Interval | None) -> str:
    if not ratio or not is_a_multiple(ratio.estimate):
        return wording.with_interval(ratio, lambda value: f"{value - 1:+.1%}")
    if ratio.low is None or ratio.high is None:
        return _faster(ratio.estimate)
    ends = [ratio.low, ratio.high] if ratio.estimate > 1 else [1 / ratio.high, 1 / ratio.low]
    return f"{_faster(ratio.estimate)} ({' to '.join(map(_factor, ends))})"


def is_a_multiple(ratio: float) -> bool:
    return max(ratio, 1 / ratio) >= _MULTIPLE


def standing(found: Pick, entry: Entry) -> str:
    if entry.standing == "pick" and found.is_undecided:
        return "keep for now"
    return STANDINGS[entry.standing]


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class _Words:
    def __init__(self, group: Group, found: Pick) -> None:
        self._group, self._pick = group, found
        self._names = units.short_names(list(group.arms), _NAME_WIDTH, _NAME_WORDS)
        self._baseline = self._names[group.baseline]

    def headline(self) -> str:
        group, found, old = self._group, self._pick, self._baseline
        if not found.chosen:
            return f"There is nothing to recommend, because {old} {self._ending(group.baseline)}."
        if not group.comparisons:
            return f"Only {old} ran, so there is nothing to choose between."
        if group.imported:
            return self._of_logs()
        if (new := found.chosen).comparison and new.ratio:
            parity = new.comparison.parity
            same = " and does the same work" * (parity.level in LEVELS[:2] and not parity.drift)
            return f"Use {self._name(new)}: it {_speed([new.ratio.estimate], old)}{same}."
        for entry in found.standing("unchecked"):
            if entry.ratio and (entry.ratio.low or 0) > 1:
                return (
                    f"Keep {old} for now: {self._name(entry)} {_speed([entry.ratio.estimate])}, "
                    "but may do different work."
                )
        return self._why_to_stay()

    def _why_to_stay(self) -> str:
        found, keep = self._pick, f"Keep {self._baseline}"
        if entries := found.standing("undecided"):
            if any(each.comparison and each.comparison.disturbances for each in entries):
                return f"{keep} for now: the race with {self._some(entries)} was not fair."
            others = f"{self._some(entries)} {_verb(entries, 'is', 'are')}"
            return f"{keep} for now: it is too early to tell whether {others} faster."
        slower = found.standing("slower")
        if entries := found.standing("tie"):
            rest = f", and {self._some(slower)} {_verb(slower, 'is', 'are')} slower" * bool(slower)
            return f"{keep}: {self._some(entries)} {_verb(entries, 'ties', 'tie')} with it{rest}."
        if slower:
            return f"{keep}: {self._some(slower)} {_losses(slower)}."
        if entries := found.standing("different"):
            its = _verb(entries, "its speed does", "their speeds do")
            return f"{keep}: {self._some(entries)} did different work, so {its} not count."
        if entries := found.standing("unchecked"):
            verb = _verb(entries, "is", "are")
            return f"{keep}: {self._some(entries)} {verb} not shown to be faster."
        entries = found.standing("unfinished")
        ending = self._ending(entries[0].label) if len(entries) == 1 else "did not finish"
        return f"{keep}: {self._some(entries)} {ending}."

    def _of_logs(self) -> str:
        rivals = [each for each in self._pick.entries if each.comparison and each.ratio]
        if not rivals or not (ratio := rivals[0].ratio):
            return "These logs give no speeds to compare."
        return (
            f"{self._name(rivals[0])} ran {ratio.estimate:.2f} times as fast as {self._baseline}, "
            "but logs cannot prove the same work."
        )

    def sureness(self) -> Iterator[str]:
        """Gives the interval on which the headline rests."""
        group, found = self._group, self._pick
        if not group.comparisons:
            yield wording.alone(group.arms[group.baseline])
        if not found.chosen:
            return
        rivals = found.standing("tie", "undecided", "slower", "unchecked")
        if found.chosen.comparison:
            rivals = [found.chosen, *found.standing("unchecked")]
        elif not group.imported:  # the one that could be the fastest stands for the others
            rivals = sorted(rivals, key=lambda e: -((e.ratio and e.ratio.high) or 0))[:1]
        for entry in rivals:
            yield self._measured(entry)

    def _measured(self, entry: Entry) -> str:
        comparison, ratio, new, old = (
            entry.comparison,
            entry.ratio,
            self._name(entry),
            self._baseline,
        )
        assert comparison
        times = wording.times(self._group, entry.label)
        if not ratio:
            return f"There is no speed by which to compare {new} with {old}{times}."
        if comparison.disturbances:
            return f"{statement(comparison.disturbances[0])}, so the speed of {new} says little."
        if ratio.low is None or ratio.high is None:
            return (
                f"{new} ran at {ratio.estimate:.2f} times the speed of {old}{times}, which may be "
                f"chance: {wording.why_no_interval(self._group, comparison)}."
            )
        if ratio.low > 1 or ratio.high < 1:
            span = _speed([ratio.low, ratio.high], old, is_large=is_a_multiple(ratio.estimate))
        else:
            span = f"is between {_percent(ratio.low)} and {_percent(ratio.high)} than {old}"
        runs = units.count(comparison.repeats, "run")
        return f"With 95% confidence, from {runs} of each, {new} {span}{times}."

    def others(self) -> Iterator[str]:
        """Places each arm that the headline does not name."""
        found = self._pick
        if not found.chosen or len(found.entries) < 3 or self._group.imported:
            return
        best = self._name(found.chosen)
        if entries := found.standing("tie"):
            yield f"{self._all(entries)} {_verb(entries, 'ties', 'tie')} with {best}."
        if entries := found.standing("undecided"):
            yield f"It takes more runs to tell {self._all(entries)} from {best}."
        slower = found.standing("slower")
        if entries := [each for each in slower if each.label != self._group.baseline]:
            yield f"{self._all(entries)} {_losses(entries, best)}."
        if entries := found.standing("different"):
            yield f"{self._all(entries)} did different work, and so cannot be chosen."
        if entries := found.standing("unchecked"):
            yield f"It is not known whether {self._all(entries)} did the same work."
        for entry in found.standing("unfinished"):
            yield f"{self._name(entry)} {self._ending(entry.label)}."

    def saving(self, price: float | None) -> Iterator[str]:
        saving = self._pick.saving
        if not (saving and self._pick.chosen and (whole := saving.job_seconds)):
            return
        saved = wording.with_interval(saving.share, lambda share: units.duration(share * whole))
        rival = self._names[saving.instead_of]
        job = f"the {units.duration(whole)} that {rival} takes to train the full job"
        money = ""
        if price is not None:
            cost = units.number(saving.share.estimate * whole / 3600 * price)
            money = f", which is worth {cost} at {price:g} an hour"
        yield f"{self._name(self._pick.chosen)} saves {saved} of {job}{money}."

    def drawbacks(self) -> Iterator[str]:
        """Names what speaks against a change, apart from speed."""
        if not (chosen := self._pick.chosen) or not (comparison := chosen.comparison):
            return
        new, old = self._name(chosen), self._baseline
        if comparison.parity.level == "unknown":
            yield f"It is not known whether {new} and {old} do the same work."
        if comparison.parity.level == "different":
            yield f"{new} does other work than {old}, in ways that --allow accepts."
        for each in (o for o in comparison.outcomes if o.gates and o.interval):
            assert each.interval
            if each.metric.name == "peak_memory" and each.verdict == "regression":
                yield f"{new} needs {change(each.interval.estimate)} more memory than {old}."
            elif (
                each.metric.unit == "points"
                and each.metric.judge(_sure(each.interval)) == "regression"
            ):
                lost = units.score(abs(each.interval.estimate))
                yield f"{new} scored {lost} worse than {old} in {each.metric.name}."

    def doubts(self) -> Iterator[str]:
        """Names the arms that began with the baseline's work, but may not have kept to it."""
        for each in (x for x in self._group.comparisons if x.parity.level in LEVELS[:2]):
            pair = f"{self._names[each.candidate]} and {self._baseline}"
            if drift := each.parity.drift:
                yield f"{pair} began alike, but their losses part from step {drift.step}."
            elif any(difference.key == "steps" for difference in each.parity.differences):
                yield f"{pair} did the same work until one stopped early."

    def _name(self, entry: Entry) -> str:
        return self._names[entry.label]

    def _all(self, entries: Sequence[Entry]) -> str:
        return listed([self._name(each) for each in entries])

    def _some(self, entries: Sequence[Entry]) -> str:
        """Counts the arms where their names would make the headline too long."""
        names = self._all(entries)
        return names if len(names.split()) <= _NAME_WORDS else f"{len(entries)} others"

    def _ending(self, label: str) -> str:
        runs = self._group.arms[label].runs
        if any(run.failure == "out_of_memory" for run in runs):
            return "did not fit in memory"
        failed = any(run.status == "failed" for run in runs)
        return "failed" if failed else "did not finish"


def _sure(interval: Interval) -> Interval:
    """Takes an estimate at its word. A score that fell far is worth a word, even with one seed."""
    return Interval(interval.estimate, interval.estimate, interval.estimate)


def _verb(entries: Sequence[Entry], one: str, several: str) -> str:
    return one if len(entries) == 1 else several


def _percent(ratio: float) -> str:
    return f"{change(ratio)} {'faster' if ratio >= 1 else 'slower'}"


def _factor(value: float) -> str:
    return f"{value:.1f}" if value < 9.95 else f"{value:,.0f}"


def _faster(ratio: float) -> str:
    if ratio > 1:
        return f"{_factor(ratio)} times as fast"
    return f"{_factor(1 / ratio)} times as long"


def _speed(
    ratios: Sequence[float], rival: str = "", is_large: bool | None = None, several: bool = False
) -> str:
    """Words a ratio, or a range of them on one side of 1, from the verb on."""
    sizes = sorted(max(ratio, 1 / ratio) for ratio in ratios)
    is_faster, verb = ratios[0] >= 1, "are" if several else "is"
    if is_a_multiple(sizes[-1]) if is_large is None else is_large:
        span = " to ".join(dict.fromkeys(map(_factor, (sizes[0], sizes[-1]))))
        words = f"{verb} {span} times as fast"
        if not is_faster:
            words = f"{'take' if several else 'takes'} {span} times as long"
        return f"{words} as {rival}" if rival else words
    ends = (size if is_faster else 1 / size for size in (sizes[0], sizes[-1]))
    span = " to ".join(dict.fromkeys(map(change, ends)))
    words = f"{verb} {span} {'faster' if is_faster else 'slower'}"
    return f"{words} than {rival}" if rival else words


def _losses(entries: Sequence[Entry], rival: str = "") -> str:
    ratios = [each.against_pick.estimate for each in entries if each.against_pick]
    return _speed(ratios, rival, several=len(entries) > 1)
