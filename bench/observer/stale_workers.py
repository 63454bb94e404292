"""Notices changes to a data set that a loader's workers cannot see, since each has its own copy."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench.observer.patching import Original, around, guarded
from bench.worker.profiling.sites import short_name_if_users

_LOADING = ("__getitem__", "__getitems__", "__iter__", "__call__")
_DEPTH, _MOST_PARTS = 4, 8
_EVERY_DRAWS = 8
State = dict[str, Any]
"""What loading a row reads, by a name such as `Rows.noise`."""


class StaleWorkers:
    """`on_change` gets the name of what has changed. `watches_epochs` says of a data set whether
    changes within an epoch count too, and not only those that persistent workers miss."""

    def __init__(
        self, on_change: Callable[[str], None], watches_epochs: Callable[[Any], bool]
    ) -> None:
        self._on_change, self._watches_epochs = on_change, watches_epochs
        around(DataLoader, "__iter__", self._begin_epoch)
        around(_BaseDataLoaderIter, "__next__", self._draw)

    def _begin_epoch(self, original: Original, loader: Any) -> Any:
        iterator = original(loader)
        if loader.num_workers:
            self._compare(iterator)
        return iterator

    def _draw(self, original: Original, iterator: Any) -> Any:
        is_due = iterator._num_workers and iterator._num_yielded % _EVERY_DRAWS == 2
        if is_due and self._watches_epochs(iterator._dataset):
            self._compare(iterator)
        return original(iterator)

    @guarded
    def _compare(self, iterator: Any) -> None:
        """An iterator lives as long as its workers do."""
        now = state_of(iterator._dataset, iterator._collate_fn)
        first = vars(iterator).setdefault("_bench_state", now)
        if name := next((key for key in first if repr(first[key]) != repr(now.get(key))), None):
            self._on_change(name)


def state_of(*owners: Any) -> State:
    return dict(each for owner in owners for each in _state(owner, type(owner).__name__, _DEPTH))


def _state(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if value is None or isinstance(value, bool | int | float | str):
        yield name, value
    elif isinstance(value, torch.Tensor):
        # Workers do see what is changed in shared memory.
        is_private = value.is_cpu and not (value.is_shared() or value.is_inference())
        yield name, (id(value), is_private and value._version)
    elif type(value).__name__ == "ndarray":
        yield name, (id(value), value.flags.owndata and value.flat[:64].tobytes())
    elif isinstance(value, list | tuple | dict):
        if not isinstance(value, dict):  # a dictionary that grows is usually a cache
            yield name, len(value)
        parts = value.values() if isinstance(value, dict) else value
        for number, part in enumerate(islice(parts, _MOST_PARTS if depth else 0)):
            yield from _state(part, f"{name}[{number}]", depth - 1)
    elif depth and not isinstance(value, type | ModuleType):
        for function in _loading_functions(value):
            for key in function.__code__.co_names:
                if key in getattr(value, "__dict__", {}):
                    yield from _state(vars(value)[key], f"{type(value).__name__}.{key}", depth - 1)
                elif key in function.__globals__ and short_name_if_users(
                    function.__code__.co_filename
                ):
                    yield from _state(function.__globals__[key], key, min(depth - 1, 1))


def _loading_functions(owner: Any) -> list[FunctionType]:
    """Returns the methods by which an object loads rows, and those that they call."""
    if isinstance(owner, FunctionType):
        return [owner]
    names, found = [*_LOADING, "forward"], []
    for name in names:
        method = inspect.getattr_static(type(owner), name, None)
        method = method.fget if isinstance(method, property) else method
        if isinstance(method, FunctionType):
            found.append(method)
            names += [each for each in method.__code__.co_names if each not in names]
    return found


def later_assignment(state: State) -> str | None:
    """Finds a line of the user's that may change this state during training, perhaps only after
    more epochs than bench can follow. Returns it as FILE:NUMBER."""
    names = {name.partition("[")[0] for name in state}
    files = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
    for file in sorted(each for each in files if isinstance(each, str) and each.endswith(".py")):
        if short := short_name_if_users(file):
            with suppress(OSError, SyntaxError, ValueError):
                for line in _assignments(ast.parse(Path(file).read_bytes()), names):
                    return f"{short}:{line}"
    return None


def _assignments(
    node: ast.AST, names: set[str], owner: str = "", function: Any = None, repeats: bool = False
) -> Iterator[int]:
    """`owner` is the class around `node`, and `repeats` says whether it can run more than once."""
    if isinstance(node, ast.ClassDef):
        owner = node.name
    elif isinstance(node, ast.FunctionDef):
        if node.name in ("__init__", "__post_init__", *_LOADING):
            return
        function, repeats = node, node.name != "main"
    repeats |= isinstance(node, ast.For | ast.While)
    if isinstance(node, ast.Global):
        yield from (node.lineno for name in node.names if name in names)
    elif repeats and isinstance(getattr(node, "ctx", None), ast.Store):
        target = node.value if isinstance(node, ast.Subscript) else node
        if isinstance(target, ast.Name) and target.id in names and not function:
            yield target.lineno
        elif isinstance(target, ast.Attribute):
            is_own = isinstance(target.value, ast.Name) and target.value.id == "self"
            ending = f"{owner if is_own else ''}.{target.attr}"
            yield from (target.lineno for name in names if name.endswith(ending))
    for child in ast.iter_child_nodes(node):
        yield from _assignments(child, names, owner, function, repeats)
