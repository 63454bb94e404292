"""Reads a call stack: what the thread is doing, and on which line of the user's files."""

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

from bench.wire.ledger import Activity, Site
from bench.wire.observed import SCRATCH_VARIABLE

Stack = tuple[tuple[CodeType, int], ...]
"""Each frame's code and line number, the innermost first."""
_Owner = Literal["user", "package", "torch", "python", "observer"]

_STARTED_IN = Path.cwd()
_BENCH = Path(__file__).parents[2]
_ALL_OF_BENCH = f"{_BENCH}/"
_INSTRUMENTS = (f"{_BENCH}/worker/profiling/", f"{_BENCH}/worker/collectives.py")
_LONGEST_CODE = 100
_DYNAMO_WRAPPERS = ("torch/_compile.py", "torch/_dynamo/eval_frame.py")
_STRING_OR_COMMENT = re.compile(r"""(["'])(?:\\.|(?!\1).)*(?:\1|$)|\s*#.*""")
_FETCHES = re.compile(r"^_?(get|next|load|read|fetch|sample)_?\w*(batch|data)|^__getitem__$")

# Each pattern is matched against FILE:FUNCTION. One of these decides wherever it is in the stack.
_ANYWHERE: list[tuple[Activity, str]] = [
    ("compiling", r"torch/_dynamo/convert_frame\.py|torch/_inductor/compile_fx\.py"),
    ("drawing", r"torch/utils/data/dataloader\.py:__next__|worker/stream\.py:(take|settle)"),
    ("loading", r"torch/utils/data/|accelerate/data_loader\.py|/datasets/\w+_dataset\.py"),
]
# Of these, the innermost frame that matches decides.
_INNERMOST: list[tuple[Activity, str]] = [
    ("noting_stacks", r"/traceback\.py"),
    ("python", r":_wrap_closure$|:closure_then_update$"),  # Lightning trains within `step`
    ("forward", r"torch/nn/modules/module\.py:_call_impl"),
    ("backward", r"torch/autograd/(graph|__init__)\.py:(_engine_run_backward|backward|grad)$"),
    ("recomputing", r"torch/utils/checkpoint\.py"),
    (
        "communicating",
        r"torch/distributed/(?!optim|tensor/(?!_redistribute)|algorithms/_checkpoint|checkpoint)"
        r"|torch/nn/parallel/distributed\.py|/horovod/|/deepspeed/comm/"
        r"|/deepspeed/runtime/.*:\w*(reduce|gather|fetch_sub_module)",
    ),
    (
        "updating",
        r"torch/optim/|torch/nn/utils/clip_grad\.py|/grad_scaler\.py|/deepspeed/runtime/.*:step$",
    ),
]


def stack_of(frame: FrameType | None) -> Stack:
    frames = []
    while frame:
        frames.append((frame.f_code, frame.f_lineno or _line_before(frame)))
        frame = frame.f_back
    return tuple(frames)


def _line_before(frame: FrameType) -> int:
    """Some instructions have no line, such as the jump back at the end of a loop."""
    lines = (line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti)
    return [frame.f_code.co_firstlineno, *lines][-1]


def site_of(stack: Stack, module: str | None = None) -> Site:
    owners = [_owner(code.co_filename) for code, _ in stack]
    # A program that is installed as a package has no files of the user's, so its own stand in.
    place = next((owners.index(each) for each in ("user", "package") if each in owners), None)
    activity = _activity(stack, owners)
    if place is None:
        return Site(activity, module=module)
    code, number = stack[place]
    line, text = f"{_short(code.co_filename)}:{number}", _text(code.co_filename, number)
    return Site(activity, line, text, _library(stack[:place], owners), module)


def place_of(code: CodeType) -> str | None:
    """Names a function and where it begins, if it is the user's."""
    if _owner(code.co_filename) != "user":
        return None
    return f"{code.co_name} ({_short(code.co_filename)}:{code.co_firstlineno})"


def short_name_if_users(file: str) -> str | None:
    return _short(file) if _owner(file) == "user" else None


def is_called_by_user(frame: FrameType) -> bool:
    """Whether the function that the observer has wrapped was called from a file of the user's."""
    owners = (_owner(code.co_filename) for code, _ in stack_of(frame))
    return next((each for each in owners if each != "observer"), None) == "user"


def _activity(stack: Stack, owners: Sequence[_Owner]) -> Activity:
    marks = [_mark(code) for code, _ in stack]
    if decisive := next((activity for activity, _ in _ANYWHERE if activity in marks), None):
        return decisive
    found = [(depth, mark) for depth, mark in enumerate(marks) if mark]
    if not found:
        return "loading" if _waits_for_data(stack, owners) else "python"
    depth, activity = found[0]
    if activity == "forward" and {"backward", "recomputing"} <= {*marks[depth:]}:
        return "recomputing"
    if activity == "recomputing" and "backward" not in marks and "user" in owners[:depth]:
        return "forward"  # the first pass through a checkpointed function
    if activity == "backward" and "user" in owners[:depth]:
        return "python"  # a hook
    return activity


def _waits_for_data(stack: Stack, owners: Sequence[_Owner]) -> bool:
    """Without a DataLoader, batches come from a queue or from a function that is named for it."""
    return any(
        _FETCHES.search(code.co_name)
        if owner == "user"
        else code.co_name == "get" and Path(code.co_filename).stem in ("queue", "queues")
        for (code, _), owner in zip(stack, owners, strict=True)
    )


@functools.cache
def _mark(code: CodeType) -> Activity | None:
    if _owner(code.co_filename) == "user" and not code.co_filename.startswith(str(_BENCH)):
        return None
    name = f"{code.co_filename}:{code.co_name}"
    return next(
        (each for each, pattern in _ANYWHERE + _INNERMOST if re.search(pattern, name)), None
    )


@functools.cache
def _owner(file: str) -> _Owner:
    is_a_script = SCRATCH_VARIABLE in os.environ
    if file.startswith(_ALL_OF_BENCH if is_a_script else _INSTRUMENTS):
        return "observer"
    if "/bench_runners/" in file or file.startswith(str(_BENCH / "worker")):
        return "user"  # for a runner, these are the training script
    if re.search(r"-packages/torch/|/torchinductor|^<eval_with_key|/[a-z0-9]{52}\.py$", file):
        return "torch"
    if "-packages/" in file:
        return "package"
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<"))
    return "python" if is_standard else "user"


def _library(deeper: Stack, owners: Sequence[_Owner]) -> str | None:
    """Names a package's innermost function, or else the function that the line itself calls."""
    frames = list(zip((code for code, _ in deeper), owners, strict=False))
    of_packages = [code for code, owner in frames if owner == "package"]
    called = [code for code, owner in reversed(frames) if owner != "observer"]
    called = [code for code in called if not code.co_filename.endswith(_DYNAMO_WRAPPERS)]
    code = next(iter(of_packages or called), None)
    return code and f"{_short(code.co_filename)}:{code.co_name}"


def _short(file: str) -> str:
    if _owner(file) == "python":
        return os.path.relpath(file, sysconfig.get_path("stdlib")) if "/" in file else file
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    path = _STARTED_IN / file
    if path.is_relative_to(_STARTED_IN):
        return str(path.relative_to(_STARTED_IN))
    return str(Path(*path.parts[-2:]))


def _text(file: str, number: int) -> str | None:
    """A string or a comment may hold a secret, and the line is stored with the results."""
    line = linecache.getline(file, number).strip()
    line = _STRING_OR_COMMENT.sub(lambda found: '"..."' if found[1] else "", line)
    return (line if len(line) <= _LONGEST_CODE else f"{line[: _LONGEST_CODE - 3]}...") or None
