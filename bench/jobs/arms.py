"""One `--stack` argument: NAME[:key=value,...]."""

import itertools
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.errors import BenchError
from bench.redaction import REDACTED, hide

JOB_PREFIX = "job."
"""Before a key on an arm, it means the job's key even if the runner has an option of that name."""

# Tuning switches of the libraries under test. Any other variable may hold a credential.
_SAFE_VARIABLE = re.compile(
    r"(NCCL|GLOO|HOROVOD|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN"
    r"|MALLOC|ATEN)_\w+|PYTHONHASHSEED|NVIDIA_TF32_OVERRIDE|LD_PRELOAD|LD_LIBRARY_PATH"
    r"|GLIBC_TUNABLES"
)
_SECRET_WORD = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH")
_OPTION = re.compile(
    r"""\s*([\w.-]+)\s*=\s*(?:"((?:[^"]|"")*)"|'([^']*)'|([^,"'][^,]*)?)\s*(?:,|\Z)"""
)
_NEXT_KEY = re.compile(r"\s([A-Za-z_][\w.]*)\s*=")
# A command line may have words of its own such as lr=0.1.
_NEXT_KEY_OF_A_COMMAND = re.compile(
    r"\s(label|log|cwd|workers|global_batch|micro_batch|precision|padding|pattern"
    r"|(?:env|column)\.\w+)\s*="
)


@dataclass(frozen=True)
class Arm:
    label: str
    stack: str
    python: str | None
    env: Mapping[str, str]
    settings: Mapping[str, object]
    """`workers`, the runner's options and job keys, as typed."""


@dataclass(frozen=True)
class NamedArm:
    """A name that stands for a stack with settings."""

    description: str
    stack: str
    settings: Mapping[str, object]


def is_safe_to_store(variable: str, value: str) -> bool:
    tuning = _SAFE_VARIABLE.fullmatch(variable) and not _SECRET_WORD.search(variable)
    return bool(tuning) and "://" not in value  # an address can carry a password


def redacted(env: Mapping[str, str], all_envs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Hidden values are numbered across the arms, so that parity still sees which ones differ."""

    def hidden(name: str) -> str:
        values = list(dict.fromkeys(each[name] for each in all_envs if name in each))
        return f"{REDACTED}{values.index(env[name]) + 1}"

    return {n: value if is_safe_to_store(n, value) else hidden(n) for n, value in env.items()}


def resupply_name(arm_number: int, variable: str) -> str:
    """Where `bench resume` finds a hidden value. Under its own name it would reach every arm."""
    return f"BENCH_ARM{arm_number}_{variable}"


def without_secrets(word: str) -> str:
    """Hides the secrets in one word of a command line, so that it can be shown."""

    def shown(option: re.Match[str]) -> str:
        value = option[2] or option[3] or option[4] or ""
        secret = option[1].startswith("env.") and not is_safe_to_store(option[1][4:], value)
        return f"{option[1]}={REDACTED}{',' * option[0].endswith(',')}" if secret else option[0]

    stack, colon, rest = word.partition(":")
    return hide(stack + colon + _OPTION.sub(shown, rest) if word.startswith("--stack=") else word)


def per_host(workers: int, hosts: int) -> int:
    """Ranks are spread evenly, over as many of the hosts as that allows."""
    return workers // max(count for count in range(1, hosts + 1) if workers % count == 0)


def refuse_if_empty(stack: str, options: Mapping[str, str], *keys: str) -> None:
    """An empty value for one of these keys would silently mean its default."""
    for key in (key for key in keys if not options.get(key, "absent").strip()):
        raise BenchError(
            f"--stack {stack}: {key}= is empty, perhaps from a shell variable that is not set. "
            f"Give it a value, or leave {key} out to use the default."
        )


def parse_arms(texts: Iterable[str]) -> list[Arm]:
    """A script without a label is named after its file, with a number if that name is taken."""
    arms = [parse_arm(text) for text in texts]
    scripts = {
        n: str(a.settings.get("run", "")).split() for n, a in enumerate(arms) if _is_unnamed(a)
    }
    files = {n: _file_name(words) for n, words in scripts.items()}
    taken = {arm.label for n, arm in enumerate(arms) if n not in scripts}
    for n, file in files.items():
        numbered = (f"{file}#{count}" for count in itertools.count(2))
        taken.add(label := next(x for x in itertools.chain([file], numbered) if x not in taken))
        arms[n] = replace(arms[n], label=label)
    return require_distinct(arms)


def script_arm(command: str) -> str:
    """Writes --script COMMAND as the --stack argument that it stands for."""
    return 'script:run="{}"'.format(command.replace('"', '""'))


def _is_unnamed(arm: Arm) -> bool:
    return arm.stack == "script" and arm.label.startswith("script:")


def _file_name(words: Sequence[str]) -> str:
    names = [Path(word.strip("'\"")).name for word in words if "=" not in word]
    modules = [name for flag, name in itertools.pairwise(names) if flag == "-m"]
    files = [name for name in names if name.endswith((".py", ".sh"))]
    return next(
        filter(str.isprintable, filter(None, [*files[:1], *modules[::-1], *names])), "script"
    )


def require_distinct(arms: list[Arm]) -> list[Arm]:
    for label, count in Counter(arm.label for arm in arms).items():
        if count > 1:
            raise BenchError(
                f"{count} arms have the label {label!r}. Give each its own with label=NAME."
            )
    return arms


def parse_arm(text: str) -> Arm:
    stack, colon, rest = text.strip().partition(":")
    shown = stack + colon
    options: dict[str, str] = {}
    while rest:
        match = _OPTION.match(rest)
        if not match:
            raise BenchError(
                f"--stack {shown}...: expected key=value next. Write NAME:key=value,key=value, "
                'and quote a value with commas: key="a,b".'
            )
        key = match[1]
        if key in options:
            raise BenchError(f"--stack {stack}: {key} is given twice. Keep one.")
        _check_separator(stack, match)
        options[key] = (match[2] or "").replace('""', '"') or match[3] or (match[4] or "").strip()
        # The default label is stored, so it must not hold what `redacted` would hide.
        secret = key.startswith("env.") and not is_safe_to_store(key[4:], options[key])
        rest = rest[match.end() :]
        shown += f"{key}={REDACTED}{',' if rest else ''}" if secret else match[0]
    refuse_if_empty(stack, options, "python")
    label = options.pop("label", hide(shown).replace("\n", " "))
    if not label.strip() or not label.isprintable():
        raise BenchError(f"--stack {stack}: the label must be printable text. Set label=NAME.")
    python = options.pop("python", None)
    env = {key[4:]: options.pop(key) for key in list(options) if key.startswith("env.")}
    if "" in env:
        raise BenchError(f"--stack {stack}: `env.` needs a name, as in env.NCCL_DEBUG=INFO.")
    if named := named_arms().get(stack):
        return Arm(label, named.stack, python, env, {**named.settings, **options})
    return Arm(label, stack, python, env, options)


def _check_separator(stack: str, option: re.Match[str]) -> None:
    """A space typed for the comma would make the next key part of this key's value."""
    key, start = option[1], option.start(4)
    if start < 0 or option[4].startswith("["):  # quoted, empty, or a list in TOML
        return
    pattern = _NEXT_KEY_OF_A_COMMAND if key == "run" else _NEXT_KEY
    if swallowed := pattern.search(option.string, start - 1, option.end(4)):
        raise BenchError(
            f"--stack {stack}: there is a space between {key}= and {swallowed[1]}=. Separate keys "
            f'with a comma, or quote a value that is meant to hold both: {key}="...".'
        )


def named_arms() -> dict[str, NamedArm]:
    table = tomllib.loads((Path(__file__).parent / "named_arms.toml").read_text())
    return {name: NamedArm(**fields) for name, fields in table.items()}
