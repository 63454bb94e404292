"""Recognises a secret by the name that it is given under, or by its shape.

Whole logs pass through here. So every pattern begins with plain letters, which `re` finds fast, and
runs only on text that has those letters.
"""

import re
import string
from collections.abc import Iterator

REDACTED = "<redacted>"
Span = tuple[int, int]

_ONLY_FOR_SECRETS = (
    r"(secret|passw(or)?d|passphrase|credentials?|"
    r"(api|access|account|app|auth|basic|bearer|client|db|encryption|license|private|proxy|refresh"
    r"|secret|session|signing|subscription|anthropic|aws|azure|clearml|comet(_?ml)?|github|hf|hub"
    r"|kaggle|mlflow|neptune|ngc|openai|slack|wandb)_?(token|key|pass|auth))"
)
_CERTAIN = re.compile(rf"{_ONLY_FOR_SECRETS}$")
_ONE_OF_SEVERAL = re.compile(rf"{_ONLY_FOR_SECRETS}(s|_?\d+|_(read|write|ro|rw|prod|dev))$")
_QUALIFIED = re.compile(rf"{_ONLY_FOR_SECRETS}(_(?!file|path|dir|name|id)\w+)?$")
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
_QUOTED = (
    r"""(?<=["'])(?!(?P=quote))(?>'"'"'|\\.|["']|[^\\\r\n"']{1,2000}){1,100}?"""
    r"""(?=(?P=quote)(?!\w|"'"'))"""
)
_ITEMS = r"[^\]\r\n]{1,2000}(?=(?P=quote))(?<!\\)"
# A comma or the like ends a value only where a space, a quote or the next name=value follows.
_BARE = r"""(?:[^\s"',;&)\]}]{1,200}+|[,;&)\]}]++(?![\s"']|[\w.-]+=|$)){1,40}"""
_VALUE = re.compile(
    rf"(?:(?P<list>\[)?b?(?P<quote>{_QUOTE}))?(?P<secret>(?(list){_ITEMS}|{_QUOTED})|{_BARE})".encode()
)
_GLANCE = 100
"""A value is judged by this many bytes, or each name in key=key=... would read all the rest."""
_QUALIFIER = r"(?:(?:s|\d{1,3}|[_-]\w{1,20}+)(?!\W{1,4}\d{1,9}[.,\s]))?"  # but not before a figure
_SEPARATOR = (
    r"""(?P<assignment>(?:\\{0,3}["'])?[ \t]{0,40}+[:=][ \t]{0,40})"""
    r"|(?P<column> {0,200}+(?:\.{2,200}+ |\||│|┃|\t)[ \t]{0,200})"
    r"""|["'], (?=b?["'])| ++(?!-)"""
)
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
    "wandb": "",
    "comet": "(?:[_-]?ml)?",
}
_AFTER_A_MARK = {
    "://": r"(?:[^\s/:@]*:(?!\d+/)|(?=[\w-]{20,}@))"
    r"(?P<secret>[^\s/<][^\s@]{0,500}+(?:@[^\s/]{0,500})?)@",
    "dsn": r"""["']?[ :=]+["']?[\w.-]+[:/](?!/)(?P<secret>\S{1,500})@""",
    "authorization": r"""["']?: *["']?\w+ +(?P<secret>[^\s"',<]+)""",
    "bearer": r" +(?P<secret>[\w.~+/=-]{8,})",
    "hooks.slack.com/": r"\w+/(?P<secret>[\w/-]{8,})",
    "wandb login": r"""(?: --?[\w-]+| ?=?http\S{1,200}){0,5} ["']?(?P<secret>\w[\w-]{15,})""",
    "curl ": r"""(?:\S{1,500}+ +){0,20}?(?:-[a-z]{0,5}u ?|--user )(?P<quote>["'])?[^\s:]{0,99}:"""
    r"""(?P<secret>(?(quote)[^\r\n"']|[^\s"'])+)""",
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


_NAMED = _compiled(_ENDS_OF_NAMES, f"{_QUALIFIER}(?P<separator>{_SEPARATOR})")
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
            position = found.end()  # a value may hold further names
            glance = _VALUE.match(lowered, position, position + _GLANCE)
            if glance and _names_a_secret(text, found, glance):
                start, position = (_VALUE.match(lowered, position) or glance).span("secret")
                yield start, position


def _names_a_secret(text: bytes, match: re.Match[bytes], glance: re.Match[bytes]) -> bool:
    before = text[max(0, match.start() - 80) : match.start("separator")]
    opening = before.rstrip(_NAME_CHARACTERS)
    name = before[len(opening) :].decode()
    value = text[glance.start("secret") : glance.end("secret")].decode(errors="replace")
    if match["column"] or glance["list"]:
        return is_secret(name, value.removesuffix("…"), may_be_prose=True)
    if sign := match["assignment"]:
        return is_secret(name, value, may_be_prose=sign != b"=" and sign[0] not in b"\\\"'")
    if name.startswith("-"):
        return is_secret(name, value)
    is_a_pair = opening.endswith((b"('", b'("')) and b"," in match["separator"]
    is_a_yacs_option = name.isupper() and "." in name
    if is_a_pair or is_a_yacs_option:
        return is_secret(name, value, may_be_prose=True)
    return looks_random(value) and bool(_QUALIFIED.search(_snake_case(name)))


def is_secret(name: str, value: str, may_be_prose: bool = False) -> bool:
    """Training uses `token`, `key` and `pass` for other things, so there the value counts too."""
    name = _snake_case(name)
    if _NO_SECRET.fullmatch(value) or value.startswith(REDACTED) or is_ordinary(name):
        return False
    if _CERTAIN.search(name):
        return True
    if _FIGURE.fullmatch(value) or value.startswith("/"):
        return False
    if _ONE_OF_SEVERAL.search(name):
        return True
    if re.fullmatch(r"wandb|comet(_?ml)?", name):  # more often it takes a mode or a run's name
        return len(value) >= 25 and value.isalnum() and looks_random(value)
    if re.search(r"token$|(^|_)pwd$|^(pass|auth|sig|(x_\w+_)?signature)$", name):
        return not may_be_prose or looks_random(value)
    may_be_secret = re.search(r"(^|_)(key|pass|auth)$", name) or _QUALIFIED.search(name)
    return bool(may_be_secret) and looks_random(value)


def is_ordinary(name: str) -> bool:
    """Whether this is a name such as pad_token or text_key."""
    return bool(_OF_A_MODEL.search(_snake_case(name)))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name.lstrip("-")).lower()


def looks_random(value: str) -> bool:
    """Unlike eval/rougeL or model.layers.0.fc1, which are made of words and short numbers."""
    if not 12 <= len(value) <= 1000 or not re.fullmatch(r"[\w+/=.:-]+", value, re.ASCII):
        return False
    return not all(len(part) < 24 and _WORD.fullmatch(part) for part in re.split(r"[\W_]", value))
