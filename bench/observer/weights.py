"""Gives a script's model the baseline's weights, however the two name and store them."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.observer.sharding.parameters import Held
from bench.observer.sharding.shard import Shard
from bench.observer.sketch import statistics, thinned
from bench.observer.weight_files import Stored, WeightFiles, draft_of
from bench.wire.observed import Observation, Parameter
from bench.worker.tensors import dtype_name

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Counterpart:
    """A parameter of the baseline: one of the script's own, some rows of one, or several joined."""

    parameters: list[Held]
    rows: range | None = None

    @property
    def is_one_parameter(self) -> bool:
        return len(self.parameters) == 1 and self.rows is None

    @property
    def is_trained(self) -> bool:
        return bool(self.parameters[0].tensor.requires_grad)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_one_parameter:
            return self.parameters[0].shape
        rows = len(self.rows) if self.rows else sum(each.shape[0] for each in self.parameters)
        return (rows, *self.parameters[0].shape[1:])

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def shards(
        self, shard_of: Callable[[Held], Shard | None] = lambda p: p.weight()
    ) -> list[Shard]:
        """Returns this rank's shards of its weight or its gradient, or none if one is missing."""
        found, offset = [], 0
        for parameter in self.parameters:
            if shard := shard_of(parameter):
                found.append(shard.moved(offset))
            offset += math.prod(parameter.shape)
        if self.rows:
            width = math.prod(self.shape[1:])
            found = [each.within(self.rows.start * width, self.rows.stop * width) for each in found]
        return found if len(found) == len(self.parameters) else []

    def thinned(self, shard_of: Callable[[Held], Shard] = lambda p: p.weight()) -> torch.Tensor:
        return thinned(self.shards(shard_of), self.count)

    @contextmanager
    def writable(self) -> Iterator[list[Shard]]:
        with torch.no_grad(), ExitStack() as opened:
            yield self.shards(lambda parameter: opened.enter_context(parameter.writable()))


class Weights:
    """A script's parameters by the baseline's names. The first script is the baseline."""

    def __init__(self, own: dict[str, Held], folder: Path | None, seen: Observation) -> None:
        """Records the script's own weights. Without a `folder`, no other script will get them."""
        self.is_baseline = not (folder and folder.exists())
        self._files = folder and WeightFiles(draft_of(folder) if self.is_baseline else folder)
        theirs = self._files.index() if self._files and not self.is_baseline else {}
        self.named, seen.matched_by_order = _counterparts(own, theirs)
        for name, each in self.named.items():
            shards = each.shards()
            dtype, initial = dtype_name(shards[0].values.dtype), statistics(shards, each.count)
            seen.parameters[name] = Parameter(list(each.shape), dtype, initial, not each.is_trained)
        self._own = seen.parameters

    def share(self, is_first_rank: bool) -> None:
        """Saves the weights if they are the baseline's, and otherwise replaces them with those."""
        if not self._files or not self.is_baseline:
            return self.restore()
        if is_first_rank:
            index = {name: Stored(tuple(p.shape), p.dtype) for name, p in self._own.items()}
            self._files.write_index(index)
        for name, counterpart in self.named.items():
            for shard in counterpart.shards():
                if shard.groups or is_first_rank:
                    self._files.write(name, shard)

    def restore(self, stirs: bool = False) -> None:
        """`stirs` adds noise to trained parameters whose values are all equal. A gain of 1 or a
        bias of 0 hides whatever is wrong with its use until training has moved it."""
        for name, stored in self._files.index().items() if self._files else ():
            counterpart = self.named.get(name)
            if not (self._files and counterpart and counterpart.shape == stored.shape):
                continue
            if not getattr(torch, self._own[name].dtype).is_floating_point:
                continue
            with counterpart.writable() as shards:
                for shard in shards:
                    self._files.read(name, stored, shard)
                if stirs and counterpart.is_trained and counterpart.count:
                    _stir(name, shards, counterpart.count)


def described(buffer: torch.Tensor) -> Parameter:
    initial = statistics(buffer, buffer.numel())
    return Parameter(list(buffer.shape), dtype_name(buffer.dtype), initial, frozen=True)


def _stir(name: str, shards: list[Shard], count: int) -> None:
    some = thinned(shards, count)
    if some.min() != some.max() or statistics(shards, count)[1]:
        return
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")
    stirred = some[0] + noise * max(0.02, 0.2 * abs(float(some[0])))
    for shard in shards:
        own = stirred[shard.offset : shard.offset + shard.values.numel()]
        shard.values.copy_(own.view(shard.values.shape))


def _counterparts(
    own: dict[str, Held], stored: Mapping[str, Stored]
) -> tuple[dict[str, Counterpart], bool]:
    """Also returns whether any of them is a guess."""
    shapes = {name: each.shape for name, each in own.items()}
    theirs = {name: each.shape for name, each in stored.items()}
    pairs, is_a_guess = match(shapes, theirs)
    named = {pairs[name]: Counterpart([p]) for name, p in own.items() if name in pairs}
    left = {name: shape for name, shape in shapes.items() if name not in pairs}
    free = {name: shape for name, shape in theirs.items() if name not in named}
    for fused, parts in fusions(free, left):
        named[fused] = Counterpart([own[name] for name in parts])
    for fused, parts in fusions(left, free):
        edges = [0, *itertools.accumulate(free[name][0] for name in parts)]
        for name, (first, end) in zip(parts, itertools.pairwise(edges), strict=True):
            named[name] = Counterpart([own[fused]], range(first, end))
    is_a_guess |= len(named) > len(pairs)
    matched = {p for each in named.values() for p in each.parameters}
    for name, parameter in own.items():
        if parameter not in matched:
            named[f"{name}'" if name in named else name] = Counterpart([parameter])
    return named, is_a_guess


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
