"""Seeds random generators, and notes which of them a piece of a script draws from."""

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

_MOST_PARTS = 16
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


def generators_in(owner: Any, depth: int = 5) -> list[Any]:
    """Finds the generators that a data set uses. Each loader worker gets a copy of those."""
    kind = type(owner)
    is_numpys = kind.__module__.startswith("numpy") and kind.__name__ in _NUMPY_GENERATORS
    if is_numpys or kind in (random.Random, torch.Generator):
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
