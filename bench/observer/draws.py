"""Seeds random generators, and notes which of them a piece of a script draws from."""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

_MOST_PARTS = 16


def seed(value: int) -> None:
    random.seed(value)
    torch.default_generator.manual_seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


@contextmanager
def seeded(value: int) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = numpy.random.get_state() if numpy else None
    seed(value)
    try:
        yield
    finally:
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def states(own: Sequence[Any] = ()) -> dict[str, str]:
    """Digests the global generators, and those of a script's `own`."""
    found: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state()
    for number, each in enumerate(own):
        found[f"own {number}"] = each.get_state() if isinstance(each, torch.Generator) else each
    return {name: _digest(state) for name, state in found.items()}


def drawn_from(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Returns the earlier state of each generator that has moved."""
    return [state for name, state in before.items() if after.get(name) != state]


def generators_in(owner: Any, depth: int = 4) -> list[Any]:
    """Finds the generators that a data set keeps. Each loader worker gets a copy of those."""
    kind = type(owner)
    is_numpys = kind.__module__.startswith("numpy.random") and kind.__name__ != "SeedSequence"
    if is_numpys or kind in (random.Random, torch.Generator):
        return [owner]
    if not depth or isinstance(owner, torch.Tensor | type | type(sys)):
        return []
    parts = owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
    return [each for part in islice(parts, _MOST_PARTS) for each in generators_in(part, depth - 1)]


def _digest(state: Any) -> str:
    data = bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return hashlib.blake2b(data, digest_size=8).hexdigest()
