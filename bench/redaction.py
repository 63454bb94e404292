"""Keeps secrets out of results, reports and messages. docs/results.md says which are found."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

REDACTED = "<redacted>"
_SHORTEST = 6
"""A shorter value is hidden only where it is named, or ordinary words would go with it."""
_WORDS = r"token|secret|passw(?:or)?d|passphrase|credentials?"
_WORDS += r"|(?:api|access|secret|private|wandb)[-_]?key"
_OF_A_MODEL = r"pad|eos|bos|unk|sep|cls|mask|special|start|end|per|max|min"
_NOT_SECRET = rf"(?![\w.-]{{0,60}}(?<![a-z])(?:{_OF_A_MODEL})[-_]?token)"
_NAME = rf"{_NOT_SECRET}(?:[\w.-]{{0,60}}?(?:{_WORDS})|(?:(?:db|proxy|basic)[-_]?)?(?:pass|auth))"
_VALUE = r"""(?P<secret>(?<=")[^"]+|(?<=')[^']+|[^\s"',&<-][^\s"',&]*)"""
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""(?<![\w-])--?{_NAME}(?:=|\s+)["']?{_VALUE}""",
        rf"""(?<![\w.-])(?:{_NAME}|sig|signature|x-amz-signature)=["']?{_VALUE}""",
        rf"""["']{_NAME}["']\s*:\s*["']{_VALUE}""",
        rf"""\b(?:authorization:\s*\w+|x-{_NAME}:)\s+{_VALUE}""",
        r"""://[^\s/:@]*:(?!\d+/)(?P<secret>[^\s/<][^\s@]{0,500}(?:@[^\s/]{0,500})?)@""",
        r"""://(?P<secret>[\w-]{20,})@""",
        r"""\bBearer\s+(?P<secret>[\w.~+/=-]{8,})""",
        r"""(?-i:\b(?P<secret>(?:hf|ghp|gho|github_pat)_[A-Za-z0-9]{20,}\w*))""",
    )
]
_SWITCHES = ("true", "false", "none", "yes", "no")
_known: set[str] = set()


def remember(command: str, variables: Mapping[str, str]) -> None:
    """Notes the secrets that a program is given, so that they are hidden if it prints them."""
    for name, value in variables.items():
        if re.fullmatch(rf"(?i)(?:\w*(?:{_WORDS})|(?:\w*_)?(?:key|pass|pwd|auth))(?:_\w*)?", name):
            _known.update([value] * (len(value) >= _SHORTEST and not value.startswith("/")))
    for text in (command, *variables.values()):
        found = (match["secret"] for pattern in _PATTERNS for match in pattern.finditer(text))
        _known.update(secret for secret in found if len(secret) >= _SHORTEST)


def hide(text: str) -> str:
    """Replaces the values that were remembered, and whatever else looks like a secret."""

    def replaced(match: re.Match[str]) -> str:
        start, end = (position - match.start() for position in match.span("secret"))
        is_switch = match["secret"].lower() in _SWITCHES
        return match[0] if is_switch else match[0][:start] + REDACTED + match[0][end:]

    known = sorted(_known, key=len, reverse=True)
    for secret in (each for each in known if " " in each):  # a pattern would take only one word
        text = text.replace(secret, REDACTED)
    for pattern in _PATTERNS:
        text = pattern.sub(replaced, text)
    for secret in known:
        text = text.replace(secret, REDACTED)
    return text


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


def scrub(log: Path) -> None:
    """Replaces the remembered values in a file."""
    if not _known:
        return
    secrets = sorted(map(os.fsencode, _known), key=len, reverse=True)
    pattern, draft = re.compile(b"|".join(map(re.escape, secrets))), log.with_suffix(".draft")
    with log.open("rb") as lines:
        if any(map(pattern.search, lines)):
            lines.seek(0)
            with draft.open("wb") as file:
                file.writelines(pattern.sub(REDACTED.encode(), line) for line in lines)
            draft.replace(log)
