"""A log's text as a stream, without what terminals, launchers, CI and web pages added to it."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError
from bench.textfile import as_text, open_bytes

LONGEST_LINE = 16 * 2**20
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
# A copied table: `| text | |`, or with an empty or numbered cell first.
_BARRED = re.compile(r"\n\|(?: *+\|| *+\d++ *+\|(?=[^|\n]*+\| *+\n))? ?([^\n]*\|) *+(?=\n|\Z)")
_BLANKS = {"\xa0": " ", "\ufeff": "", "\x00": "", "\x08": ""}


def clean_text(path: Path) -> Iterator[str]:
    """In pieces of whole lines."""
    with open_bytes(path) as raw:
        # Logs mix in the output of anything, so a stray byte must not cost the whole file.
        file = as_text(raw, errors="replace")
        while text := file.read(_CHUNK):
            rest = file.readline(LONGEST_LINE)
            if len(rest) == LONGEST_LINE:
                raise BenchError(
                    f"It has a line of more than {LONGEST_LINE >> 20} Mi characters, which no "
                    "known log has. Check that it is the right file."
                )
            yield clean(text + rest)


def clean(text: str) -> str:
    for odd, plain in _BLANKS.items():
        text = text.replace(odd, plain)
    text = _BARRED.sub(lambda row: "\n" + row[1].rstrip("| "), "\n" + _ESCAPE.sub("", text))
    return _PREFIX.sub("\n", text)[1:]
