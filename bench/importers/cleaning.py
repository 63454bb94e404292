"""Streams a log's text without what terminals, launchers, CI and web pages have added to it."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError
from bench.textfile import as_text, open_bytes

MAX_LINE_LENGTH = 16 * 2**20
_CHUNK = 2**20

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+\x07?|[()][A-Z0-9])")
_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d++)?(?:Z|[-+]\d\d:\d\d)"
_PREFIXES = (
    rf"(?:[^\t\n]{{1,99}}+\t[^\t\n]{{1,99}}+\t)?{_ISO_TIME} ",  # GitHub Actions, kubectl, `gh run`
    rf"\[{_ISO_TIME}\] ",  # Jenkins
    r"\[(?:rank|default|worker|node) ?\d++\]:? ?",  # torchrun
    r"\[\d++(?:,\d++)?\](?:<std(?:out|err)>)?: ?",  # mpirun, horovodrun
    r" *+\d++: ",  # srun --label
    r"\([\w.]++ pid=\d++[^)\n]{0,60}+\) ",  # Ray
    r"[\w.]++(?:-[\w.]++)*?-\d++ ++\| ",  # docker compose
)
_PREFIX = re.compile(rf"\n(?:{'|'.join(_PREFIXES)})++")
# Matches a row of a copied table: `| text | |`, perhaps after an empty or numbered cell.
_BARRED = re.compile(r"\n\|(?: *+\|| *+\d++ *+\|(?=[^|\n]*+\| *+\n))? ?([^\n]*\|) *+(?=\n|\Z)")
_BLANKS = {"\xa0": " ", "\ufeff": "", "\x00": "", "\x08": ""}


def clean_text(path: Path) -> Iterator[str]:
    """Yield the file's cleaned text in chunks of whole lines."""
    with open_bytes(path) as raw:
        # A log can hold any program's output, so a stray byte must not make it unreadable.
        file = as_text(raw, errors="replace")
        while text := file.read(_CHUNK):
            rest = file.readline(MAX_LINE_LENGTH)
            if len(rest) == MAX_LINE_LENGTH:
                raise BenchError(
                    f"It has a line of more than {MAX_LINE_LENGTH >> 20} Mi characters, which no "
                    "known log has. Check that it is the right file."
                )
            yield clean(text + rest)


def clean(text: str) -> str:
    for odd, plain in _BLANKS.items():
        text = text.replace(odd, plain)
    text = _BARRED.sub(lambda row: "\n" + row[1].rstrip("| "), "\n" + _ESCAPE.sub("", text))
    return _PREFIX.sub("\n", text)[1:]
