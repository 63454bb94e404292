"""Presents the results of analysis as sentences, tables, charts, documents and exports."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    """Keeps the function `bench.report` callable, although importing this package hides it."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return importlib.import_module("bench.api").report(*arguments, **named)


sys.modules[__name__].__class__ = _Callable
