"""Compare distributed training stacks. The public surface is listed in docs/architecture.md."""

import importlib
from typing import Any

__all__ = ["BenchError", "assert_same_work", "check", "compare", "load", "report", "run"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"Any", "importlib"})


def __getattr__(name: str) -> Any:
    # Only on use: every rank imports this package, perhaps where none of its dependencies are.
    if name not in __all__:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(importlib.import_module("bench.api"), name)
