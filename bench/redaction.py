"""Keeps secrets out of logs, results and messages. docs/results.md says which are found."""

import bisect
import functools
import html
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from urllib import parse

from bench import secret_patterns
from bench.secret_patterns import REDACTED as REDACTED
from bench.secret_patterns import Span, is_ordinary, is_secret, looks_random

_SHORTEST = 6
"""A shorter value is hidden only where it is named, or ordinary words would go with it."""
_PIECE = 8
"""A token that was wrapped or cut short is found by a piece of this length."""
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_SECRET_VARIABLE = re.compile(
    r"(?i)(\w*(token|secret|passw(or)?d|passphrase|credentials?|apikey)|(\w*_)?(key|pass|pwd|auth))"
    r"(_\w*)?"
)
known: set[bytes] = set()
"""The secrets that programs were given, in each spelling that they may be printed in."""


def remember(command: str, variables: Mapping[str, str]) -> None:
    """Notes the secrets that a program is given, so that they are hidden if it prints them."""
    words = [command]
    with suppress(ValueError):
        words = shlex.split(command)
    values = list(_secret_arguments(words))
    for name, value in variables.items():
        if _SECRET_VARIABLE.fullmatch(name) and not is_ordinary(name) and value[:1] != "/":
            values.append(value)
    for text in map(os.fsencode, (*words, *variables.values())):
        values += (os.fsdecode(text[start:end]) for start, end in secret_patterns.find(text))
    for value in values:
        # A log is redacted line by line, and a password in a URL is used without its % escapes.
        for part in {value, *value.splitlines(), parse.unquote(value)}:
            if len(part.strip()) >= _SHORTEST:
                twice = (again for once in _spellings(part.strip()) for again in _spellings(once))
                known.update(map(os.fsencode, twice))


def _secret_arguments(words: Sequence[str]) -> Iterator[str]:
    """Only here is it certain where a value with spaces, quotes or commas ends."""
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        is_an_option = name.startswith("-")
        if not equals and (is_an_option or "." in name) and not following.startswith("-"):
            value = following
        may_be_prose = not (equals or is_an_option)  # as in --opts WANDB.API_KEY x
        if re.fullmatch(r"\+*[\w.-]+", name) and is_secret(name, value, may_be_prose):
            yield value


def _spellings(value: str) -> set[str]:
    """Returns the value as it is, and as Python, JSON, URLs, HTML and shells quote it."""
    raw = os.fsencode(value)
    return {
        value,
        repr(value)[1:-1],
        repr(f'{value}"')[1:-2],  # inside a text with both kinds of quotes
        ascii(value)[1:-1],
        repr(raw)[2:-1],
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        parse.quote(raw),
        parse.quote(raw, safe=""),
        parse.quote_plus(raw),
        html.escape(value),
        value.replace("'", """'"'"'"""),
        value.replace("'", r"'\''"),
        re.sub(r"[^\w@%+=:./-]", r"\\\g<0>", value),
    }


def hide(text: str) -> str:
    """Replaces the values that were remembered, and whatever else looks like a secret."""
    return hide_bytes(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


def hide_bytes(text: bytes) -> bytes:
    pieces: list[bytes] = []
    done = 0
    for start, end in sorted(_find(text)):
        if start > done or not pieces:
            pieces += [text[done:start], REDACTED.encode()]
        done = max(done, end)
    return b"".join([*pieces, text[done:]])


def _find(text: bytes) -> Iterator[Span]:
    """Searches the text without its colours, and yields places in the text as it is."""
    parts = _COLOUR.split(text) if b"\x1b" in text else [text]
    plain = b"".join(parts)
    if spans := [*secret_patterns.find(plain), *_find_known(plain), *_find_pieces(plain)]:
        places = list(itertools.accumulate(map(len, parts)))
        shifts = [0, *itertools.accumulate(map(len, _COLOUR.findall(text)))]
        for start, end in spans:
            first, last = bisect.bisect(places, start), bisect.bisect(places, end - 1)
            yield start + shifts[first], end + shifts[last]


def _find_pieces(text: bytes) -> Iterator[Span]:
    for secret in known:
        for offset, piece in (each for each in _pieces(secret) if each[1] in text):
            for match in re.finditer(re.escape(piece), text):
                at = match.start()
                before, after = text[max(0, at - offset) : at], text[at : at + len(secret)]
                start = at - _common_length(before[::-1], secret[:offset][::-1])
                end = at + _common_length(after, secret[offset:])
                if looks_random(text[start:end].decode()):
                    yield start, end


def _common_length(one: bytes, other: bytes) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


@functools.cache
def _pieces(secret: bytes) -> list[tuple[int, bytes]]:
    if not looks_random(os.fsdecode(secret)):
        return []
    last = len(secret) - _PIECE
    return [(at, secret[at : at + _PIECE]) for at in (*range(0, last, _PIECE), last)]


def _find_known(text: bytes) -> Iterator[Span]:
    for secret in (each for each in known if each in text):
        pattern = re.escape(secret)
        if secret.isdigit():  # the same digits in a loss or a time are no secret
            pattern = rb"(?<![\d.])%b(?!\.?\d)" % pattern
        yield from (match.span() for match in re.finditer(pattern, text))


def is_hidden_form(hidden: str, command: str) -> bool:
    """Whether the two command lines differ only in quoting and in what was hidden."""

    def unquoted(text: str) -> str:
        return " ".join(re.sub(r"""["'\\]""", "", text).split())

    pattern = r"(\S+(?: [^\s-]\S*)*?)".join(map(re.escape, unquoted(hidden).split(REDACTED)))
    try:
        words = [unquoted(word) for word in shlex.split(command)]
    except ValueError:
        return False
    match = re.fullmatch(pattern, unquoted(command))
    # A secret may hold spaces, but one that runs into the next argument would hide a new argument.
    return match is not None and all(any(each in word for word in words) for each in match.groups())
