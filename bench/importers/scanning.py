"""Find a format's messages anywhere in a stream of text, so that lost line breaks do not matter."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from typing import Any, TypeVar

from bench.importers.protocol import Importer

Match = re.Match[str]
F = TypeVar("F", bound=Callable[..., None])

INT = r"\d{1,15}+"
NUM = r"[-+]?(?:\d{1,30}+(?:\.\d*+)?(?:[eE][-+]?\d{1,3}+)?|(?i:nan|inf(?:inity)?))"
CLOCK = r"(?:\d{1,5}+\sdays?,\s)?(?:\d{1,5}+:)?\d{1,2}+:\d\d(?:\.\d++)?"
_INNER = r"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
TABLE = rf"\{{(?:[^{{}}\[]++|\[(?!\s*+\{{)|{_INNER})*+\}}"
"""A JSON object or Python dictionary, three levels deep at most, with no list of tables in it."""
NAMESPACE = r"Namespace\(((?:[^()]++|\([^()]*+\))*+)\)"

LONGEST_MESSAGE = 2**16
_LOOK_BACK = 160
_STAMP = re.compile(
    r"(?:(?P<y>\d{4})[-/](?P<m>\d\d)[-/](?P<d>\d\d)[ T]|(?P<m2>\d\d)/(?P<d2>\d\d)/(?P<y2>\d{4}) "
    r"|INFO:[\w.]++:)(?P<h>\d\d):(?P<min>\d\d):(?P<s>\d\d)(?:[.,](?P<f>\d{1,6}))?"
)


def on(pattern: str) -> Callable[[F], F]:
    """Have a method called with each match. A space stands for any white space.

    Begin the pattern with literal text, which is what makes the search quick.
    """

    def mark(method: F) -> F:
        method.pattern = re.compile(pattern.replace(" ", r"\s++"))  # type: ignore[attr-defined]
        return method

    return mark


class Scanner(Importer):
    """Calls its `@on` methods in the order of the text. A match inside another is passed over."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        members = (getattr(type(self), name) for name in dir(type(self)))
        self._handlers: list[Any] = [member for member in members if hasattr(member, "pattern")]
        self._text, self._position, self._dropped = "", 0, 0
        self._last_time_of_day = 0.0

    def feed(self, text: str) -> None:
        self._text += text
        self._scan(len(self._text) - LONGEST_MESSAGE)

    def finish(self) -> None:
        self._scan(len(self._text))

    def offset(self, match: Match) -> int:
        """In the whole text."""
        return self._dropped + match.start()

    def stamp(self, match: Match) -> float | None:
        """The time that the logger put before this message, in seconds."""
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
        # With no date, time only goes on: across midnight too. Ranks may be a little out of order.
        self._last_time_of_day += (seconds - self._last_time_of_day + 600) % 86400 - 600
        return self._last_time_of_day

    def _scan(self, limit: int) -> None:
        if limit <= self._position:
            return
        found = []
        for number, handler in enumerate(self._handlers):
            for match in handler.pattern.finditer(self._text, self._position):
                if match.start() >= limit:
                    break
                found.append((match.start(), -match.end(), number, match))
        for start, _, number, match in sorted(found):
            if start >= self._position and match.end() - start <= LONGEST_MESSAGE:
                self._position = match.end()
                self._handlers[number](self, match)
        dropped = max(0, limit - _LOOK_BACK)
        self._position = max(self._position, limit) - dropped
        self._text, self._dropped = self._text[dropped:], self._dropped + dropped
