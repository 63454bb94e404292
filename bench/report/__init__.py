"""Charts, HTML, Markdown and exports."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    """`bench.report` is also a function of bench.api, which importing this package would hide."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return importlib.import_module("bench.api").report(*arguments, **named)


sys.modules[__name__].__class__ = _Callable
