"""Gives a script's model the baseline's weights, however the two name and store them."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.observer.sketch import statistics
from bench.wire.observed import Observation, Parameter
from bench.worker.tensors import dtype_name, gathered, sharded_like

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Counterpart:
    """A parameter of the baseline: one of the script's own, some rows of one, or several joined."""

    parameters: list[Any]
    rows: slice | None = None

    @property
    def is_one_parameter(self) -> bool:
        return len(self.parameters) == 1 and self.rows is None

    def read(self, tensor_of: Callable[[Any], torch.Tensor | None]) -> torch.Tensor | None:
        parts = [tensor_of(each) for each in self.parameters]
        present = [each for each in parts if each is not None]
        if len(present) < len(parts):
            return None
        whole = torch.cat(present) if len(present) > 1 else present[0]
        return whole if self.rows is None else whole[self.rows]

    def weight(self) -> torch.Tensor:
        found = self.read(lambda parameter: gathered(parameter.detach()))
        assert found is not None
        return found

    @torch.no_grad()
    def write(self, value: torch.Tensor) -> None:
        parts = [value]
        if len(self.parameters) > 1:
            parts = list(value.split([len(each) for each in self.parameters]))
        for parameter, part in zip(self.parameters, parts, strict=True):
            whole = part.to(parameter.device, parameter.dtype)
            if self.rows is not None:
                whole = gathered(parameter.detach()).clone()
                whole[self.rows] = part.to(whole)
            parameter.copy_(sharded_like(parameter, whole))


def share(
    own: dict[str, Any], file: Path, is_writer: bool, seen: Observation
) -> dict[str, Counterpart]:
    """Records the script's own weights, and replaces them with those in `file`, if it exists.

    Otherwise this script is the baseline, and its weights are saved. Returns the parameters by the
    baseline's names.
    """
    theirs = _load(file)
    shapes = [{name: tuple(p.shape) for name, p in each.items()} for each in (own, theirs)]
    pairs, seen.matched_by_order = match(*shapes)
    named = {pairs[name]: Counterpart([p]) for name, p in own.items() if name in pairs}
    left = {name: shape for name, shape in shapes[0].items() if name not in pairs}
    free = {name: shape for name, shape in shapes[1].items() if name not in named}
    for fused, parts in fusions(free, left):
        named[fused] = Counterpart([own[name] for name in parts])
        seen.matched_by_order = True
    for fused, parts in fusions(left, free):
        edges = [0, *itertools.accumulate(free[name][0] for name in parts)]
        for name, (first, end) in zip(parts, itertools.pairwise(edges), strict=True):
            named[name] = Counterpart([own[fused]], slice(first, end))
        seen.matched_by_order = True
    matched = {id(p) for each in named.values() for p in each.parameters}
    for name, parameter in own.items():
        if id(parameter) not in matched:
            named[f"{name}'" if name in named else name] = Counterpart([parameter])
    saved = {}
    for name, counterpart in named.items():
        whole, frozen = counterpart.weight(), not counterpart.parameters[0].requires_grad
        seen.parameters[name] = described(whole, frozen)
        if is_writer and not theirs:
            saved[name] = whole.cpu()
    if saved:
        torch.save(saved, draft_of(file))
    load(named, file)
    return named


def load(named: Mapping[str, Counterpart], file: Path, stirs: bool = False) -> None:
    """`stirs` adds noise to trained parameters whose values are all equal. A gain of 1 or a bias
    of 0 hides whatever is wrong with its use until training has moved it."""
    for name, value in _load(file).items():
        own = named[name].weight() if name in named else None
        if own is not None and own.shape == value.shape and own.is_floating_point():
            is_trained = named[name].parameters[0].requires_grad
            named[name].write(_stirred(name, value) if stirs and is_trained else value)


def _stirred(name: str, value: torch.Tensor) -> torch.Tensor:
    if not value.numel() or value.min() != value.max():
        return value
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(value.shape, generator=generator, device="cpu")
    return value + noise * max(0.02, 0.2 * abs(float(value.max())))


def described(tensor: torch.Tensor, frozen: bool = True) -> Parameter:
    return Parameter(list(tensor.shape), dtype_name(tensor.dtype), statistics(tensor), frozen)


def draft_of(file: Path) -> Path:
    """The launcher gives a draft its real name once the baseline's launch has succeeded."""
    return file.with_name(f"{file.name}.draft")


def match(own: Shapes, theirs: Shapes) -> tuple[dict[str, str], bool]:
    """Pairs parameters of equal shape by name, by the end of the name, or else by their order.

    Also returns whether the order was needed, since that is only a guess.
    """
    pairs = {name: name for name, shape in own.items() if theirs.get(name) == shape}
    free = [name for name in theirs if name not in pairs]
    for name in (name for name in own if name not in pairs):
        alike = [other for other in free if theirs[other] == own[name]]
        alike = [o for o in alike if name.endswith(f".{o}") or o.endswith(f".{name}")]
        if len(alike) == 1:
            pairs[name] = alike[0]
            free.remove(alike[0])
    left = [name for name in own if name not in pairs]
    if left and [own[name] for name in left] == [theirs[name] for name in free]:
        return pairs | dict(zip(left, free, strict=True)), True
    return pairs, False


def fusions(fused: Shapes, split: Shapes) -> Iterator[tuple[str, list[str]]]:
    """Finds each parameter in `fused` whose rows are those of neighbouring ones in `split`."""
    unused = dict(split)
    for name, shape in fused.items():
        owner = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[0]
        parts, rows = [], 0
        for other, part in unused.items():
            is_near = other.startswith(f"{owner}.") or not owner
            if is_near and shape and part and part[1:] == shape[1:] and rows + part[0] <= shape[0]:
                parts.append(other)
                rows += part[0]
        if len(parts) > 1 and rows == shape[0]:
            for other in parts:
                del unused[other]
            yield name, _queries_first(parts, owner)


def _queries_first(parts: list[str], owner: str) -> list[str]:
    """Some models define the keys' projection first, but a fused one begins with the queries'."""
    by_initial = {name.removeprefix(owner).lstrip(".")[0]: name for name in parts}
    is_attention = len(parts) == 3 and by_initial.keys() == set("qkv")
    return [by_initial[initial] for initial in "qkv"] if is_attention else parts


def _load(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(str(file), mmap=True, weights_only=True) if file.exists() else {}
