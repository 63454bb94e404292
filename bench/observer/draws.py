"""Seeds random generators, and notes which of them a piece of a script draws from."""

import gc
import hashlib
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import torch

from bench.observer.patching import AfterImport, Original, around

_MOST_PARTS = 16
_MOST_OBJECTS = 20_000
_NUMPY_GENERATORS = ("Generator", "RandomState")
_LOADING_METHODS = ("__getitem__", "__iter__", "__call__")


def seed(value: int) -> None:
    random.seed(value)
    torch.default_generator.manual_seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


@contextmanager
def seeded(value: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Seeds the global generators and a script's `own`, and afterwards puts them back."""
    numpy = sys.modules.get("numpy")
    every = [random, torch.default_generator, *([numpy.random] if numpy else ()), *own]
    before = [_state(each) for each in every]
    seed(value)
    for each in own:
        if hasattr(each, "bit_generator"):
            _restore(each, type(each.bit_generator)(value).state)
        else:
            (each.manual_seed if isinstance(each, torch.Generator) else each.seed)(value)
    try:
        yield
    finally:
        for each, state in zip(every, before, strict=True):
            _restore(each, state)


def states(own: Sequence[Any] = ()) -> dict[str, str]:
    """Digests the global generators, and those of a script's `own`."""
    found: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state()
    found |= {f"own {number}": _state(each) for number, each in enumerate(own)}
    return {name: _digest(state) for name, state in found.items()}


def drawn_from(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Returns the earlier state of each generator that has moved."""
    return [state for name, state in before.items() if after.get(name) != state]


class GeneratorsUsed:
    """Counts the calls by which a short-lived generator is usually made or used."""

    def __init__(self, after_import: AfterImport) -> None:
        self.count = 0
        around(random.Random, "shuffle", self._note)
        around(random.Random, "sample", self._note)
        after_import("numpy.random", lambda module: around(module, "default_rng", self._note))

    def _note(self, original: Original, *arguments: Any, **named: Any) -> Any:
        self.count += 1
        return original(*arguments, **named)


def holds_generator(iterator: Any) -> bool:
    """Looks through a running iterator, its local variables and whatever it reads from."""
    objects, known = [iterator], {id(iterator)}
    for each in islice(objects, _MOST_OBJECTS):
        if _is_generator(each):
            return True
        is_shared = issubclass(type(each), type | ModuleType | FunctionType | torch.Tensor)
        if not is_shared and not (type(each) is dict and "__builtins__" in each):
            parts = [part for part in gc.get_referents(each)[:64] if id(part) not in known]
            known.update(map(id, parts))
            objects += parts
    return False


def generators_in(owner: Any, depth: int = 5) -> list[Any]:
    """Finds the generators that a data set uses. Each loader worker gets a copy of those."""
    kind = type(owner)
    if _is_generator(owner):
        return [owner]
    if not depth or isinstance(owner, torch.Tensor | type | ModuleType):
        return []
    if isinstance(owner, FunctionType):
        parts = [owner.__globals__.get(name) for name in owner.__code__.co_names]
        return [each for part in parts for each in generators_in(part, min(depth - 1, 1))]
    own = owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
    parts = [*islice(own, _MOST_PARTS), *(vars(kind).get(name) for name in _LOADING_METHODS)]
    found = (each for part in parts if part is not None for each in generators_in(part, depth - 1))
    return list({id(each): each for each in found}.values())


def _is_generator(value: Any) -> bool:
    kind = type(value)
    is_numpys = kind.__name__ in _NUMPY_GENERATORS and kind.__module__.startswith("numpy")
    return is_numpys or kind in (random.Random, torch.Generator)


def _state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _digest(state: Any) -> str:
    data = bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return hashlib.blake2b(data, digest_size=8).hexdigest()
