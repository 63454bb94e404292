"""Wraps other libraries' functions, and keeps the observer's own errors out of the script."""

import functools
import gc
import inspect
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch

from bench.wire.observed import SCRATCH_VARIABLE

F = TypeVar("F", bound=Callable[..., Any])
Original = Callable[..., Any]
"""The function that a wrapper replaces."""
AfterImport = Callable[[str, Callable[[Any], None]], None]
"""Takes a module's name, and a function to call with that module if the script imports it."""
_SCRATCH = Path(os.environ.get(SCRATCH_VARIABLE, ""))


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper`, which gets the original before the other arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    vars(patched).setdefault("__prepare_scriptable__", lambda: original)  # for TorchScript
    setattr(owner, name, patched)


_signature = functools.cache(inspect.signature)


def arguments_of(function: Original, arguments: Any, named: Any) -> dict[str, Any]:
    """Returns all of a call's arguments by name, with the defaults filled in."""
    call = _signature(function).bind(*arguments, **named)
    call.apply_defaults()
    return dict(call.arguments)


def guarded(function: F) -> F:
    """Marks the observer's own code, which torch.compile must not trace.

    An error in it ends the process at once and is reported as bench's. If it were raised, the
    script might catch it and go on with a step that was only half done.
    """

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except StopIteration:
            raise
        except Exception:
            (_SCRATCH / "fault").write_text(traceback.format_exc())
            os._exit(70)

    return cast(F, torch._compile._disable_dynamo(functools.wraps(function)(call)))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_recording_a_graph() -> bool:
    """A compiled graph or a CUDA graph must not change, so hooks do nothing meanwhile."""
    return torch.compiler.is_compiling() or is_capturing()


def refuse(reason: str) -> NoReturn:
    """Ends the launch. The launcher shows the reason after "bench stopped the script: "."""
    (_SCRATCH / "refusal").write_text(reason)
    os._exit(70)


def instances(kind: type) -> list[Any]:
    objects = gc.get_objects()
    if not any(each is torch.nn.Module for each in objects):  # the script has called gc.freeze()
        gc.unfreeze()
        gc.collect()  # or the garbage of this moment would be frozen too
        objects = gc.get_objects()
        gc.freeze()
    # isinstance would wake lazy proxy objects, which some libraries leave lying around.
    return [each for each in objects if issubclass(type(each), kind)]
