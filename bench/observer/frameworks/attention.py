"""Attention kernels from outside torch, which take their dropout rate as an argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from bench.observer.patching import AfterImport, Original, around

_RATE_ARGUMENTS = {
    "flash_attn.flash_attn_interface": "dropout_p",
    "transformers.modeling_flash_attention_utils": "dropout",  # also for kernels from a hub
    "xformers.ops.fmha": "p",
}


def replace_dropout(after_import: AfterImport, replaced: Callable[[float], float]) -> None:
    """Each kernel is called with the rate that `replaced` gives for the script's own."""

    def call(argument: str, kernel: Original, *arguments: Any, **named: Any) -> Any:
        bound = inspect.signature(kernel).bind(*arguments, **named)
        if bound.arguments.get(argument):
            bound.arguments[argument] = replaced(bound.arguments[argument])
        return kernel(*bound.args, **bound.kwargs)

    def wrap(argument: str, module: Any) -> None:
        for name, each in list(vars(module).items()):
            is_own = inspect.isfunction(each) and each.__module__ == module.__name__
            if is_own and argument in inspect.signature(each).parameters:
                around(module, name, functools.partial(call, argument))

    for name, argument in _RATE_ARGUMENTS.items():
        after_import(name, functools.partial(wrap, argument))
