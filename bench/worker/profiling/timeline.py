"""Gives each moment of a step to one entry, from the operators' times and the stack samples.

Operators say exactly when something ran, and samples say on whose behalf. All times here are
nanoseconds since 1970, which is what torch's profiler gives.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bench.wire.ledger import Entry, Operator, Site, Traffic

_DISPATCH_NANOSECONDS = 150_000
"""A shorter pause before an operator is the cost of calling it."""
_COMPUTING = ("forward", "backward", "recomputing", "updating")
Window = tuple[int, int]


class Span(NamedTuple):
    start: int
    end: int
    operator: Operator
    is_a_call: bool = True
    """False for a recomputation, which the ledger shows by its activity."""


class Sample(NamedTuple):
    at: int
    nanoseconds: int
    """The time since the sample before."""
    site: Site
    blocked: float = 0.0
    """The share of that time in which the thread had no core."""
    rival: Site | None = None
    """Where a Python thread was that competes with it."""


class Kernel(NamedTuple):
    start: int
    end: int
    launched_at: int
    communicates: bool = False


class Collective(NamedTuple):
    start: int
    end: int
    name: str
    bytes: int


@dataclass
class Timeline:
    spans: list[Span] = field(default_factory=list)
    """They may lie within each other, and the innermost counts."""
    samples: list[Sample] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)


class StepAccount(NamedTuple):
    seconds: dict[Entry, float]
    calls: Counter[Operator]
    collectives: dict[str, Traffic]


class _Piece(NamedTuple):
    """The time in one operator, or between two."""

    start: int
    end: int
    operator: Operator | None
    before: str
    after: Operator | None
    called_at: int
    """An operator's piece begins with the pause before it, which may be another module's."""

    @property
    def signature(self) -> tuple[object, ...]:
        """Pieces with the same signature very likely come from the same line."""
        return self.operator, self.before, self.after and self.after.name


def account(timeline: Timeline, windows: Sequence[Window]) -> list[StepAccount]:
    """Takes the start and the end of each step, in order."""
    pieces = [_pieces(spans, window) for spans, window in _by_window(timeline.spans, windows)]
    everything = [piece for own in pieces for piece in own]
    sites, starts = _Sites(timeline, everything), [piece.start for piece in everything]
    # While a GPU computes, communication costs nothing. While it works at all, nor does the host.
    computing = _without_overlaps(each for each in timeline.kernels if not each.communicates)
    busy = _Cover(timeline.kernels)
    sending, computes = _Cover(x for x in timeline.kernels if x.communicates), _Cover(computing)
    accounts = []
    for (start, end), own in zip(windows, pieces, strict=True):
        seconds: dict[Entry, float] = defaultdict(float)
        for piece in own:
            idle = piece.end - piece.start - busy.within(piece.start, piece.end)
            for entry, share in sites.entries(piece) if idle > 0 else ():
                seconds[entry] += share * idle / 1e9
        for kernel in (each for each in computing if each.end > start and each.start < end):
            launcher = everything[max(0, bisect_right(starts, kernel.launched_at) - 1)]
            length = min(kernel.end, end) - max(kernel.start, start)
            for entry, share in sites.entries(launcher):
                seconds[replace(entry, on_device=True)] += share * length / 1e9
        if sending.within(start, end):
            exposed = busy.within(start, end) - computes.within(start, end)
            seconds[Entry(Site("communicating"), on_device=True)] += exposed / 1e9
        called = (s.operator for s in timeline.spans if start <= s.start < end and s.is_a_call)
        sent = _traffic(each for each in timeline.collectives if start <= each.start < end)
        accounts.append(StepAccount(dict(seconds), Counter(called), sent))
    return accounts


def _traffic(collectives: Iterable[Collective]) -> dict[str, Traffic]:
    found: dict[str, Traffic] = {}
    for each in collectives:
        so_far = found.get(each.name, Traffic())
        found[each.name] = Traffic(so_far.count + 1, so_far.bytes + each.bytes)
    return found


def _by_window(spans: list[Span], windows: Sequence[Window]) -> Iterator[tuple[list[Span], Window]]:
    ordered = sorted(spans, key=lambda span: (span.start, -span.end))
    starts = [span.start for span in ordered]
    for start, end in windows:
        yield ordered[bisect_left(starts, start) : bisect_left(starts, end)], (start, end)


def _pieces(spans: list[Span], window: Window) -> list[_Piece]:
    cuts: list[tuple[int, int, Operator | None]] = []
    now, enclosing = window[0], list[Span]()

    def advance(until: int) -> None:
        nonlocal now
        while now < until:
            while enclosing and enclosing[-1].end <= now:
                enclosing.pop()
            end = min(until, enclosing[-1].end) if enclosing else until
            cuts.append((now, end, enclosing[-1].operator if enclosing else None))
            now = end

    for span in spans:
        advance(span.start)
        enclosing.append(span)
    advance(window[1])

    pieces, before, begun = [], "", None
    following = [operator for _, _, operator in cuts[1:]] + [None]
    for (start, end, operator), after in zip(cuts, following, strict=False):
        if not operator and after and end - start < _DISPATCH_NANOSECONDS:
            begun = start
            continue
        first, begun = start if begun is None else begun, None
        pieces.append(_Piece(first, end, operator, before, None if operator else after, start))
        before = operator.name if operator else before
    return pieces


class _Sites:
    """Most pieces are too short for a sample, and borrow those of pieces with their signature."""

    def __init__(self, timeline: Timeline, pieces: Sequence[_Piece]) -> None:
        self._samples = timeline.samples or [Sample(0, 1, Site("python"))]
        self._times = [sample.at for sample in self._samples]
        self._in_flight = _Cover(timeline.collectives)
        self._pooled: dict[object, dict[Site, float]] = defaultdict(lambda: defaultdict(float))
        for piece in pieces:
            for sample in self._within(piece):
                self._pooled[piece.signature][sample.site] += 1

    def entries(self, piece: _Piece) -> Iterator[tuple[Entry, float]]:
        """Yields the entries to which a piece goes, each with its share."""
        weights = self._own_weights(piece) or self._pooled.get(piece.signature)
        if not weights:
            nearest = min(bisect_left(self._times, piece.start), len(self._times) - 1)
            weights = {replace(self._samples[nearest].site, module=None): 1.0}
        total = sum(weights.values())
        for site, weight in weights.items():
            # Between two backward operators, autograd's engine prepares the second.
            operator = piece.operator or (piece.after if site.activity == "backward" else None)
            yield Entry(site, operator), weight / total

    def _within(self, piece: _Piece) -> list[Sample]:
        times = self._times
        return self._samples[bisect_right(times, piece.called_at) : bisect_right(times, piece.end)]

    def _own_weights(self, piece: _Piece) -> dict[Site, float]:
        weights: dict[Site, float] = defaultdict(float)
        for sample in self._within(piece):
            weight: float = min(sample.nanoseconds, sample.at - piece.called_at)
            if culprit := self._culprit(sample, piece):
                weights[culprit] += weight * sample.blocked
                weight *= 1 - sample.blocked
            weights[sample.site] += weight
        return weights

    def _culprit(self, sample: Sample, piece: _Piece) -> Site | None:
        """Names what has kept the thread from its work, if it had no core."""
        is_computing = sample.site.activity in _COMPUTING
        if is_computing and self._in_flight.within(sample.at - sample.nanoseconds, sample.at):
            return replace(sample.site, activity="communicating", module=None)
        is_working = is_computing or (sample.site.activity == "python" and piece.operator)
        return sample.rival if is_working else None


def _without_overlaps(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Kernels on several streams run at once. The time goes to the one that began first."""
    found: list[Kernel] = []
    for kernel in sorted(kernels):
        start = max(kernel.start, found[-1].end) if found else kernel.start
        if start < kernel.end:
            found.append(kernel._replace(start=start))
    return found


class _Cover:
    """The time in which at least one of some things went on."""

    def __init__(self, things: Iterable[Kernel | Collective]) -> None:
        self._parts = _without_overlaps(Kernel(each.start, each.end, 0) for each in things)
        self._ends = [part.end for part in self._parts]

    def within(self, start: int, end: int) -> int:
        covered, index = 0, bisect_right(self._ends, start)
        while index < len(self._parts) and (part := self._parts[index]).start < end:
            covered += min(part.end, end) - max(part.start, start)
            index += 1
        return covered
