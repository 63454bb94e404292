"""Finds a format's messages anywhere in a stream of text, so lost line breaks do not matter."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from typing import TypeVar

from bench.importers.protocol import Importer

Match = re.Match[str]
F = TypeVar("F", bound=Callable[..., None])

INT = r"\d{1,15}+"
NUM = r"[-+]?(?:\d{1,30}+(?:\.\d*+)?(?:[eE][-+]?\d{1,3}+)?|(?i:nan|inf(?:inity)?))"
CLOCK = r"(?:\d{1,5}+\sdays?,\s)?(?:\d{1,5}+:)?\d{1,2}+:\d\d(?:\.\d++)?"
_INNER = r"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
TABLE = rf"\{{(?:[^{{}}\[]++|\[(?!\s*+\{{)|{_INNER})*+\}}"
"""Matches a JSON object or Python dictionary up to three levels deep, with no list of objects."""
NAMESPACE = r"Namespace\(((?:[^()]++|\([^()]*+\))*+)\)"

_MAX_MESSAGE_LENGTH = 2**16
_LOOK_BACK = 160
_STAMP = re.compile(
    r"(?:(?P<y>\d{4})[-/](?P<m>\d\d)[-/](?P<d>\d\d)[ T]|(?P<m2>\d\d)/(?P<d2>\d\d)/(?P<y2>\d{4}) "
    r"|INFO:[\w.]++:)(?P<h>\d\d):(?P<min>\d\d):(?P<s>\d\d)(?:[.,](?P<f>\d{1,6}))?"
)


def on(*patterns: str) -> Callable[[F], F]:
    """Make a Scanner call the method with each match. A space stands for any white space.

    Begin each pattern with literal text, which makes the search fast.
    """

    def mark(method: F) -> F:
        vars(method)["patterns"] = [re.compile(each.replace(" ", r"\s++")) for each in patterns]
        return method

    return mark


class Scanner(Importer):
    """Calls its `@on` methods in the order of the text. A match inside another one is ignored."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        members = (getattr(type(self), name) for name in dir(type(self)))
        self._handlers = [(each, m) for m in members for each in getattr(m, "patterns", ())]
        self._text, self._position, self._dropped = "", 0, 0
        self._last_time_of_day = 0.0
        self._line, self._counted_to = 1, 0
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Set up the format's own state."""

    def end_launch(self) -> None:
        """Complete the run of the current launch. This is called at the end of the file too."""

    def feed(self, text: str) -> None:
        self._text += text
        self._scan(len(self._text) - _MAX_MESSAGE_LENGTH)

    def finish(self) -> None:
        self._scan(len(self._text))
        self.end_launch()

    def offset(self, match: Match) -> int:
        """Return the position of the match in the whole text."""
        return self._dropped + match.start()

    def line_number(self, match: Match) -> int:
        self._count_lines(match.start())
        return self._line

    def _count_lines(self, position: int) -> None:
        self._line += self._text.count("\n", self._counted_to, position)
        self._counted_to = max(self._counted_to, position)

    def timestamp(self, match: Match) -> float | None:
        """Return the time, in seconds, that the logger printed before this message."""
        before = self._text[max(0, match.start() - _LOOK_BACK) : match.start()]
        if not (stamps := list(_STAMP.finditer(before.rpartition("\n")[2]))):
            return None
        found = stamps[-1]
        seconds = 3600 * float(found["h"]) + 60 * int(found["min"])
        seconds += float(f"{found['s']}.{found['f'] or 0}")
        if found["y"] or found["y2"]:
            year, month, day = (int(found[part] or found[f"{part}2"]) for part in "ymd")
            try:
                return datetime(year, month, day, tzinfo=timezone.utc).timestamp() + seconds
            except ValueError:
                return None
        # Without a date, count on across midnight, but let ranks be up to 10 minutes out of order.
        self._last_time_of_day += (seconds - self._last_time_of_day + 600) % 86400 - 600
        return self._last_time_of_day

    def _scan(self, limit: int) -> None:
        if limit <= self._position:
            return
        found = []
        for number, (pattern, _) in enumerate(self._handlers):
            for match in pattern.finditer(self._text, self._position):
                if match.start() >= limit:
                    break
                found.append((match.start(), -match.end(), number, match))
        for start, _, number, match in sorted(found):
            if start >= self._position and match.end() - start <= _MAX_MESSAGE_LENGTH:
                self._position = match.end()
                self._handlers[number][1](self, match)
        dropped = max(0, limit - _LOOK_BACK)
        self._count_lines(dropped)
        self._counted_to -= dropped
        self._position = max(self._position, limit) - dropped
        self._text, self._dropped = self._text[dropped:], self._dropped + dropped
