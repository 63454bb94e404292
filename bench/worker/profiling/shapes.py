"""Lends the shapes of a few steps to the operators of the others.

With shapes on, torch's profiler keeps a small record of each tensor in the room that freed tensors
leave. New tensors then need fresh pages, and a step on a CPU may take twice as long.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from bench.worker.profiling.timeline import Collective, Span, Timeline, Window


class Shapes:
    def __init__(self) -> None:
        self._steps: list[dict[Hashable, Any]] = []
        """For each step with shapes: the operator or the bytes of each call."""

    def learn(self, timeline: Timeline, windows: Sequence[Window]) -> None:
        """Only the first stretch counts, since the later ones are recorded for being unusual."""
        if not self._steps:
            self._steps = [
                {key: span.operator for key, _, span in _calls(timeline.spans, window)}
                | {key: each.bytes for key, _, each in _calls(timeline.collectives, window)}
                for window in windows
            ]

    def lend(self, timeline: Timeline, windows: Sequence[Window]) -> None:
        """A step's fifth call of an operator gets the shapes of an earlier step's fifth."""
        for number, window in enumerate(windows if self._steps else ()):
            known = self._steps[number % len(self._steps)]
            for key, index, span in _calls(timeline.spans, window):
                timeline.spans[index] = span._replace(operator=known.get(key, span.operator))
            for key, index, each in _calls(timeline.collectives, window):
                timeline.collectives[index] = each._replace(bytes=known.get(key, each.bytes))


def _calls(
    things: Sequence[Span] | Sequence[Collective], window: Window
) -> Iterator[tuple[Hashable, int, Any]]:
    """Yields each call of a step, with a key that the same call of another step has too.

    `things` are in the order of their starts.
    """
    counts: Counter[Hashable] = Counter()
    first, end = (bisect_left(things, time, key=attrgetter("start")) for time in window)
    for index in range(first, end):
        each = things[index]
        name: Hashable = each.name if isinstance(each, Collective) else _name_of(each)
        counts[name] += 1
        yield (name, counts[name]), index, each


def _name_of(span: Span) -> Hashable:
    return span.operator.name, span.operator.is_backward, span.is_a_call
