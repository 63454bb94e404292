"""Says what an arm's step is spent on, from its profile and its timed launches together.

The profile says in which proportions, and the timed launches say how long: a profiler slows the
steps, and the machine's speed may have changed since. docs/slowdowns.md gives the method.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Literal, TypeVar

from bench.analysis.pace import SLOW_STEP, Pace, Rhythm
from bench.analysis.summary import Result
from bench.store import profiles
from bench.wire.ledger import (
    GARBAGE_COLLECTION,
    NAN_CHECK,
    Entry,
    Ledger,
    Operator,
    Setup,
    Site,
    Traffic,
)

Kind = Literal[
    "data",
    "communication",
    "recompilation",
    "host",
    "operator",
    "extra_work",
    "optimizer",
    "unexplained",
]
Topic = Literal[
    "line", "loader", "operator", "garbage", "reading", "launching", "thread", "stacks",
    "recomputing",
]  # fmt: skip
K = TypeVar("K")

_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::nonzero")
_BUCKET_VIEW = "aten::as_strided"
"""At the end of a backward pass, DDP takes each gradient out of its bucket with this."""
_SEEN_SHARE = 1 / 3
"""A profile has seen the slow steps if its own are slower by this share of as much."""
_LEAST_LEAD = 0.15
_ONE_RANK = 0.8


@dataclass(frozen=True)
class Item:
    """One thing that takes time. It has no line number, so that two scripts' items can be equal."""

    kind: Kind
    topic: Topic = "line"
    code: str | None = None
    operator: Operator | None = None
    """Without its type, so that the same operator in another precision is the same item."""


Seconds = dict[Item, float]
_LOADER, UNSEEN = Item("data", "loader"), Item("unexplained")


@dataclass
class Costs:
    """The time of a mean step."""

    seconds: Seconds
    calls: dict[Operator, float] = field(default_factory=dict)

    def of_kind(self, kind: Kind) -> float:
        return sum(seconds for item, seconds in self.seconds.items() if item.kind == kind)


@dataclass
class RecordedStep(Costs):
    """A step of the rank that worked longest in it, since the others only waited for that one."""

    number: int = 0
    rank: int = 0
    lead: dict[Kind, float] = field(default_factory=dict)
    """How much longer than the least busy rank it spent on each kind."""
    collectives: dict[str, Traffic] = field(default_factory=dict)
    idle_device_seconds: float = 0.0


class ArmCosts:
    def __init__(self, runs: Sequence[Result], ledgers: Sequence[Ledger], is_coarse: bool = False):
        """`is_coarse` treats the model as one item, for when an arm's operators are not known."""
        self.runs, self.label = runs, runs[0].record.label
        self.paces = [run.pace for run in runs if run.pace]
        self.rhythm = Rhythm.of(self.paces)
        self.setup = ledgers[0].setup if ledgers else Setup()
        self._examples: dict[Item, dict[Entry, float]] = defaultdict(lambda: defaultdict(float))
        self.steps = self._critical_path(ledgers, is_coarse)
        first_late = ledgers[0].first_late_step if ledgers else None
        early = [step for step in self.steps if not first_late or step.number < first_late]
        limit = SLOW_STEP * median([_total(step.seconds) for step in early] or [0])
        self.usual_steps = [
            step
            for step in early
            if _total(step.seconds) <= limit and step.number not in self.rhythm.slow_steps
        ] or early

    def example(self, item: Item) -> Entry:
        """Returns the entry that had most of an item's time. A forward pass knows its module."""
        if item.operator and item.operator.is_backward:
            forward = replace(item, operator=replace(item.operator, is_backward=False))
            item = forward if forward in self._examples else item
        entries = self._examples.get(item) or {Entry(Site("python")): 0.0}
        return max(entries, key=entries.__getitem__)

    @property
    def collectives(self) -> dict[str, Traffic]:
        steps = self.usual_steps
        counts = _mean([{k: v.count for k, v in step.collectives.items()} for step in steps])
        sizes = _mean([{k: v.bytes for k, v in step.collectives.items()} for step in steps])
        return {name: Traffic(count, sizes[name]) for name, count in counts.items()}

    @property
    def idle_device_share(self) -> float | None:
        if not self.setup.has_gpu or not self.steps:
            return None
        idle = sum(step.idle_device_seconds for step in self.steps)
        return idle / sum(_total(step.seconds) for step in self.steps)

    @property
    def step_seconds(self) -> float:
        return fmean(pace.mean_seconds for pace in self.paces)

    @property
    def is_data_occasional(self) -> bool:
        """Whether most of the wait for the loader is in slow steps."""
        if not self.steps:
            return False
        usual, everything = (
            [self._split(x, only)[0] for x in self.paces] for only in (True, False)
        )
        return 2 * sum(usual) < sum(everything)

    def lead(self, kind: Kind | None = None) -> dict[int, float]:
        """By rank: its share of the time for which, in a mean step, the least busy rank waits."""
        found: dict[int, float] = defaultdict(float)
        for step in self.steps:
            lead = step.lead.get(kind, 0.0) if kind else -step.lead.get("communication", 0.0)
            found[step.rank] += lead / len(self.steps)
        return found

    def late_rank(self, kind: Kind | None = None) -> int | None:
        """Returns the rank for which the others wait, if it is nearly always the same one."""
        leads = self.lead(kind)
        if not kind and _total(leads) <= _LEAST_LEAD * _total(self.usual.seconds):
            return None
        rank = max(leads, key=leads.__getitem__)
        return rank if leads[rank] >= _ONE_RANK * _total(leads) else None

    @cached_property
    def mean(self) -> Costs:
        return mean_costs([self.of_run(run) for run in self.runs])

    def of_run(self, run: Result) -> Costs:
        """Shares a launch's mean step among the items."""
        anchored, ordinary_seconds = self.anchored(run)
        ordinary = _scaled(self.ordinary(self.usual).seconds, ordinary_seconds, UNSEEN)
        calls = _added(self.usual.calls, anchored.calls)
        return Costs(_added(anchored.seconds, ordinary), calls)

    def anchored(self, run: Result) -> tuple[Costs, float]:
        """Returns what a timed launch itself measures, which is the wait for the loader and the
        extra time of its slow steps, and then the seconds of a mean step that are left."""
        pace = run.pace
        assert pace
        if not self.steps:
            return _without_a_profile(run, pace), 0.0
        usual_data, usual_rest = self._split(pace, only_usual=True)
        data, rest = self._split(pace, only_usual=False)
        waits, others = self._apart(self.usual.seconds)
        unusual_waits, unusual_others = self._apart(self._unusual.seconds)
        if not self._has_seen(unusual_others):
            unusual_others = {}
        seconds = _added(
            _scaled(waits, usual_data, _LOADER),
            _scaled(unusual_waits, data - usual_data, _LOADER),
            _scaled(unusual_others, rest - usual_rest, UNSEEN),
        )
        # The unusual steps' calls count as often as their time does.
        often = 0.0
        if unusual_others and usual_rest > 0:
            often = (rest / usual_rest - 1) * _total(others) / _total(unusual_others)
        calls = {operator: often * count for operator, count in self._unusual.calls.items()}
        return Costs(seconds, calls), usual_rest

    def ordinary(self, usual: Costs) -> Costs:
        """Returns the part of some usual steps that only the profile has measured."""
        return Costs(self._apart(usual.seconds)[1], usual.calls)

    @cached_property
    def usual(self) -> Costs:
        """As the profile has them, without any scaling."""
        return mean_costs(self.usual_steps)

    @cached_property
    def _unusual(self) -> Costs:
        """What the slow and the late steps have beyond the usual ones."""
        usual_numbers = {step.number for step in self.usual_steps}
        steps = [step for step in self.steps if step.number not in usual_numbers]
        if not self.rhythm.growth:  # another arm may have been the reason to record a late step
            least = _total(self.usual.seconds) + _SEEN_SHARE * self.rhythm.slow_step_seconds
            steps = [step for step in steps if _total(step.seconds) > least]
        found = mean_costs(steps)
        return Costs(
            _beyond(found.seconds, self.usual.seconds), _beyond(found.calls, self.usual.calls)
        )

    def _has_seen(self, unusual: Seconds) -> bool:
        """A stall of the loader is enough to make a step slow, and its other items then count."""
        growth = self.rhythm.growth
        return bool(unusual) and (not growth or _total(unusual) > 0.1 * (growth[1] - growth[0]))

    def _split(self, pace: Pace, only_usual: bool) -> tuple[float, float]:
        """Returns a mean step's wait for the loader, and its other time."""
        chosen = pace.numbers > 0
        if only_usual and self.rhythm.has_slow_steps:
            chosen = ~pace.is_slow
        early = chosen & (pace.numbers <= self.usual_steps[-1].number)
        if only_usual and self.rhythm.growth and early.any():
            chosen = early
        data = 0.0 if self.setup.has_gpu else float(pace.data_seconds[chosen].mean())
        return data, float(pace.seconds[chosen].mean()) - data

    def _apart(self, seconds: Seconds) -> tuple[Seconds, Seconds]:
        """Timed launches measure the wait for a loader, which a profiler's pauses would shorten.
        On a GPU that wait may cost nothing, and only the profile can tell."""
        is_timed = not self.setup.has_gpu
        waits = {k: v for k, v in seconds.items() if k.topic == "loader" and is_timed}
        return waits, {k: v for k, v in seconds.items() if k not in waits}

    def _critical_path(self, ledgers: Sequence[Ledger], is_coarse: bool) -> list[RecordedStep]:
        by_number: dict[int, list[RecordedStep]] = defaultdict(list)
        for rank, ledger in enumerate(ledgers):
            for step in self._steps_of(ledger, rank, is_coarse):
                by_number[step.number].append(step)
        path = []
        for steps in (each for each in by_number.values() if len(each) == len(ledgers)):
            steps.sort(key=lambda step: _total(step.seconds) - step.of_kind("communication"))
            idlest, busiest = steps[0], steps[-1]
            kinds = {item.kind for item in (*busiest.seconds, *idlest.seconds)}
            busiest.lead = {kind: busiest.of_kind(kind) - idlest.of_kind(kind) for kind in kinds}
            path.append(busiest)
        return path

    def _steps_of(self, ledger: Ledger, rank: int, is_coarse: bool) -> Iterable[RecordedStep]:
        trained = {replace(x, is_backward=False) for x in ledger.operators if x.is_backward}
        items = [_item(entry, trained, self.setup.has_gpu, is_coarse) for entry in ledger.entries]
        for step in ledger.steps:
            found = RecordedStep(defaultdict(float), defaultdict(float), step.number, rank)
            found.collectives = step.collectives
            for index, seconds in step.seconds.items():
                found.seconds[items[index]] += seconds
                self._examples[items[index]][ledger.entries[index]] += seconds
                if not ledger.entries[index].on_device:
                    found.idle_device_seconds += seconds
            for index, count in step.calls.items():
                found.calls[replace(ledger.operators[index], dtype="")] += count
            yield found


def ledgers_of(run: Result) -> list[Ledger]:
    folder = profiles.folder_of(Path(run.path), run.record)
    return profiles.read_ledgers(folder, run.record.workers or 1) if folder else []


def mean_costs(each: Sequence[Costs]) -> Costs:
    return Costs(_mean([one.seconds for one in each]), _mean([one.calls for one in each]))


def _item(entry: Entry, trained: Collection[Operator], has_gpu: bool, is_coarse: bool) -> Item:
    """`trained` has the operators that a backward pass went through, such as the loss function."""
    site, operator = entry.site, entry.operator
    code = site.code or site.line
    match site.activity:
        case "compiling":
            return Item("recompilation")
        case "drawing":
            return Item("data", "loader", code)
        case _ if operator and operator.name == GARBAGE_COLLECTION:
            return Item("host", "garbage")
        case "loading":
            return Item("data", code=code)
        case _ if site.activity == "communicating" or (operator and operator.communicates):
            return Item("communication", code=code)
        case "backward" if operator and operator.name == _BUCKET_VIEW and not operator.is_backward:
            return Item("communication", code=code)
        case "updating":
            return Item("optimizer", code=code)
        case "other_thread":
            return Item("host", "thread", code)
        case _ if site.activity == "noting_stacks" or (operator and operator.name == NAN_CHECK):
            return Item("host", "stacks")
        case "forward" | "backward" | "recomputing" if is_coarse:
            return Item("host", "launching")
        case _ if operator and (operator.name in _READS or "Synchronize" in operator.name):
            return Item("host", "reading", code)
        case "recomputing":
            return Item("extra_work", "recomputing")
        case "backward" if not operator:
            operator = Operator("autograd's engine")
        case "python" if operator and not entry.on_device:
            is_own_function = operator.is_backward and "::" not in operator.name
            operator = operator if operator in trained or is_own_function else None
    if not operator:
        return Item("host", code=code)
    if has_gpu and not entry.on_device:
        return Item("host", "launching")
    return Item("operator", "operator", operator=replace(operator, dtype=""))


def _without_a_profile(run: Result, pace: Pace) -> Costs:
    data = float(pace.data_seconds.mean()) if run.record.device != "cuda" else 0.0
    communication = run.efficiency.communication_seconds_per_step or 0.0
    rest = pace.mean_seconds - data - communication
    return Costs({_LOADER: data, Item("communication"): communication, UNSEEN: rest})


def _total(seconds: Mapping[K, float]) -> float:
    return sum(seconds.values())


def _added(*parts: Mapping[K, float]) -> dict[K, float]:
    total: dict[K, float] = defaultdict(float)
    for part in parts:
        for key, value in part.items():
            total[key] += value
    return dict(total)


def _mean(parts: Sequence[Mapping[K, float]]) -> dict[K, float]:
    return {key: value / len(parts) for key, value in _added(*parts).items()}


def _beyond(more: Mapping[K, float], less: Mapping[K, float]) -> dict[K, float]:
    return {key: extra for key, value in more.items() if (extra := value - less.get(key, 0)) > 0}


def _scaled(seconds: Seconds, total: float, otherwise: Item) -> Seconds:
    if not (found := _total(seconds)):
        return {otherwise: total}
    return {item: value * total / found for item, value in seconds.items()}
