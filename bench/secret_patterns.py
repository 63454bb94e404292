"""Recognises a secret by the name that it is given under, or by its shape.

Whole logs pass through here. So every pattern begins with plain letters, which `re` finds fast, and
runs only on text that has those letters.
"""

import re
import string
from collections.abc import Iterator

REDACTED = "<redacted>"
Span = tuple[int, int]

_OF_A_SERVICE = re.compile(
    r"(api|access|account|app|auth|basic|bearer|client|db|encryption|license|private|proxy|refresh"
    r"|secret|session|signing|subscription|anthropic|aws|azure|clearml|comet(_?ml)?|github|hf|hub"
    r"|kaggle|mlflow|neptune|ngc|openai|slack|wandb)_?(token|key|pass|auth)$"
)
_OF_A_MODEL = re.compile(
    r"(^|_)(pad|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|per|max|min|first|last|next"
    r"|image|audio|video|placeholder|initializer|class|blank)_?token$"
    r"|(^|_)(text|label|input|output|target|image|prompt|sort|group|metric|cache|public)_?key$"
)
_NO_SECRET = re.compile(r"(?i)true|false|none|null|yes|no|<[^<>]*>\d*|\[\w*\]?|\*+|")
_FIGURE = re.compile(r"(?i)[-+]?(\d{1,9}([.,]\d+)*(e[-+]?\d+)?|\.\d+|nan|inf)(?![\d.])\D{0,6}")
_WORD = re.compile(r"\d{0,4}(?:[A-Z]{0,4}[a-z]{2,}+){0,4}[A-Za-z]?\d{0,4}|[A-Z]{1,12}\d{0,4}")

# In turn: a quote inside a shell's quotes, one inside an arm's, and a plain or escaped one.
_QUOTE = r"""'"'"'|""(?=\w)|\\{0,3}["']"""
_QUOTED = r"""(?<=["'])(?!(?P=quote))(?>'"'"'|\\.|[^\\\r\n]){1,2000}?(?=(?P=quote)(?!\w|"'"'))"""
# A comma or the like ends a value only where a space, a quote or the next name=value follows.
_BARE = r"""(?:[^\s"',;&)\]}]{1,200}+|[,;&)\]}]++(?![\s"']|[\w.-]+=|$)){1,40}"""
_SEPARATOR = r"""(?:\\{0,3}["'])?[ \t]{0,40}[:=][ \t]{0,40}|["'], (?=["'])|[ \t]+(?!-)"""
_VALUE = rf"(?P<separator>{_SEPARATOR})(?P<quote>{_QUOTE})?(?P<secret>{_QUOTED}|{_BARE})"
_NAME_CHARACTERS = (string.ascii_letters + string.digits + "_.-").encode()

# Each key is the plain start of what is looked for, and its value a pattern for the rest.
_ENDS_OF_NAMES = {
    "token": r"(?![:=] ?\d+\.\d+[\s,\]])",  # a figure that is logged at every step is passed over
    "secret": "",
    "pass": "(?:word|wd|phrase)?",
    "pwd": "",
    "credential": "s?",
    "key": "",
    "auth": "",
    "sig": "(?:nature)?",
}
_AFTER_A_MARK = {
    "://": r"(?:[^\s/:@]*:(?!\d+/)|(?=[\w-]{20,}@))"
    r"(?P<secret>[^\s/<][^\s@]{0,500}(?:@[^\s/]{0,500})?)@",
    "dsn": r"""["']?[ :=]+["']?[\w.-]+[:/](?!/)(?P<secret>\S{1,500})@""",
    "authorization": r"""["']?: *["']?\w+ +(?P<secret>[^\s"',<]+)""",
    "bearer": r" +(?P<secret>[\w.~+/=-]{8,})",
    "private key-----": r"(?:\s|\\n)*(?P<secret>(?:[\w+/=]{16,}+(?:\s|\\n)*)+[\w+/=]*)",
}
_TOKENS = {
    "hf_": r"(?:oauth_)?[A-Za-z0-9]{20,}\w*",
    "api_org_": r"[A-Za-z0-9]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}\w*",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{20,}",
    "wandb_v1_": r"\w{20,}",
    "sk-": r"(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,})",
    "nvapi-": r"[\w-]{20,}",
    "dapi": r"[0-9a-f]{32}",
    "pypi-AgE": r"[\w-]{20,}",
    "xox": r"[abeprs]-[\w-]{10,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35}",
    "ya29.": r"[\w.-]{20,}",
    "eyJ": r"(?:[\w-]{8,2000}+\.[\w-]{8,}\.[\w-]{8,}|hcGlfYWRkcmVzcy[\w+/=]+)",  # a JWT; Neptune
}
_NOT_IN_A_CLUE = bytes(set(range(256)) - set(f"{string.ascii_letters}/".encode()))


def _letters(text: bytes) -> bytes:
    """Little is left of a progress bar, so this is much faster to search than the text."""
    return text.translate(None, _NOT_IN_A_CLUE).lower()


def _compiled(table: dict[str, str], suffix: str = "") -> dict[re.Pattern[bytes], bytes]:
    """Gives each pattern with its clue: letters without which it cannot match."""
    return {
        re.compile(f"{re.escape(start)}{rest}{suffix}".encode()): _letters(start.encode())
        for start, rest in table.items()
    }


_NAMED = _compiled(_ENDS_OF_NAMES, _VALUE)
_MARKED = _compiled(_AFTER_A_MARK)
_SHAPED = _compiled(_TOKENS)


def find(text: bytes) -> Iterator[Span]:
    """Yields where each secret starts and ends. The spans have no order, and may overlap."""
    letters, lowered = _letters(text), text.lower()
    for pattern in (pattern for pattern, clue in _SHAPED.items() if clue in letters):
        for match in pattern.finditer(text):
            before = text[max(0, match.start() - 5) : match.start()]
            if not before[-1:].isalnum() or re.search(rb"(\\[nrt]|%\w\w|[\[;]\d*m)$", before):
                yield match.span()
    for pattern in (pattern for pattern, clue in _MARKED.items() if clue in letters):
        yield from (match.span("secret") for match in pattern.finditer(lowered))
    for pattern in (pattern for pattern, clue in _NAMED.items() if clue in letters):
        position = 0
        while found := pattern.search(lowered, position):
            position = found.start("secret")  # a value may hold further names
            if _names_a_secret(text, found):
                position = found.end()
                yield found.span("secret")


def _names_a_secret(text: bytes, match: re.Match[bytes]) -> bool:
    before = text[max(0, match.start() - 80) : match.start("separator")]
    name = before[len(before.rstrip(_NAME_CHARACTERS)) :].decode()
    separator = match["separator"].decode()
    is_an_argument = not {":", "="} & set(separator)
    if is_an_argument and not name.startswith("-"):
        return False
    value = text[match.start("secret") : match.end("secret")].decode(errors="replace")
    may_be_prose = not (is_an_argument or separator == "=" or separator[0] in "\\\"'")
    return is_secret(name, value, may_be_prose)


def is_secret(name: str, value: str, may_be_prose: bool = False) -> bool:
    """Training uses `token`, `key` and `pass` for other things, so there the value counts too."""
    name = _snake_case(name)
    if _NO_SECRET.fullmatch(value) or value.startswith(REDACTED) or is_ordinary(name):
        return False
    if re.search(r"(secret|passw(or)?d|passphrase|credentials?)$", name):
        return True
    if _OF_A_SERVICE.search(name):
        return True
    if _FIGURE.fullmatch(value) or value.startswith("/"):
        return False
    if re.search(r"token$|(^|_)pwd$|^(pass|auth|sig|(x_\w+_)?signature)$", name):
        return not may_be_prose or _looks_random(value)
    return bool(re.search(r"(^|_)(key|pass|auth)$", name)) and _looks_random(value)


def is_ordinary(name: str) -> bool:
    """Whether this is a name such as pad_token or text_key."""
    return bool(_OF_A_MODEL.search(_snake_case(name)))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name.lstrip("-")).lower()


def _looks_random(value: str) -> bool:
    """Unlike eval/rougeL or model.layers.0.fc1, which are made of words and short numbers."""
    if not 12 <= len(value) <= 1000 or not re.fullmatch(r"[\w+/=.:-]+", value, re.ASCII):
        return False
    return not all(len(part) < 24 and _WORD.fullmatch(part) for part in re.split(r"[\W_]", value))
