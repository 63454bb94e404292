"""Sums a tensor up in a few numbers, on its own device and a block at a time."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor

from bench.observer.sharding.shard import Shard

Whole = torch.Tensor | Sequence[Shard]
"""A tensor, or this rank's shards of one. Then all ranks must measure it together."""
_SAMPLED_VALUES = 16
_THINNED_VALUES = 2**16
_ROW = 2**14 + 27
"""A prime, so that no row length of a matrix lines up with it."""
_BLOCK = 64 * _ROW
"""A block takes 8 MiB in fp64."""


def sketch(tensor: Whole) -> list[float]:
    """Returns the norm and two random projections. Two tensors' projections differ by about as
    much as the tensors do, so they show a change of direction that the norms would hide."""
    figures = (shard.total(_sums(shard)).tolist() for shard in _shards(tensor))
    squares, *projections = map(sum, zip(*figures, strict=True))
    return [rounded(each) for each in (math.sqrt(squares), *projections)]


def norm(tensor: torch.Tensor) -> torch.Tensor:
    """Leaves the result on the device, and makes no copy of a large tensor in fp64."""
    blocks = tensor.detach().flatten().split(_BLOCK)
    norms = [torch.linalg.vector_norm(each, dtype=torch.float64) for each in blocks]
    whole: torch.Tensor = norms[0] if len(norms) == 1 else torch.stack(norms).norm()
    return whole


def rounded(value: float) -> float:
    return float(f"{value:.7g}")


def statistics(tensor: Whole, count: int) -> list[float]:
    """Returns the mean, the standard deviation and a few of the `count` values."""
    if not count:
        return [0.0, 0.0]
    every, first = max(1, count // _SAMPLED_VALUES), count // (2 * _SAMPLED_VALUES)
    values = _picked(tensor, range(first, count, every)[:_SAMPLED_VALUES]).tolist()
    # Measured from one of its values, a constant tensor has no spread at all.
    origin = values[0] if math.isfinite(values[0]) else 0.0
    figures = (shard.total(_moments(shard.values, origin)).tolist() for shard in _shards(tensor))
    mean, square = (sum(each) / count for each in zip(*figures, strict=True))
    spread = math.sqrt(max(0.0, square - mean * mean))
    return [rounded(each) for each in (origin + mean, spread, *values)]


def thinned(tensor: Whole, count: int | None = None) -> torch.Tensor:
    """Copies evenly spaced values, so that following a large tensor takes little memory. Shards
    need the `count` of all values."""
    count = tensor.numel() if isinstance(tensor, torch.Tensor) else count or 0
    return _picked(tensor, range(0, count, count // _THINNED_VALUES + 1))


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the plain tensors in nested arguments or results, each with its innermost key."""
    if type(value) is torch.Tensor:
        is_dense = value.layout == torch.strided and not value.is_nested
        if is_dense and value.numel() and not is_functorch_wrapped_tensor(value):
            yield name, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from tensors_in(part, str(key))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part, name)


def _shards(tensor: Whole) -> Sequence[Shard]:
    return [Shard(tensor.detach())] if isinstance(tensor, torch.Tensor) else tensor


def _sums(shard: Shard) -> torch.Tensor:
    """Returns the sum of squares and the projections. The whole tensor is cut into rows of `_ROW`
    values, which are projected alike and then added with random signs."""
    flat, directions = shard.values.flatten(), _directions(shard.values.device)
    if not shard.offset and len(flat) <= _ROW:
        values = flat.double()
        projections = directions[:, : len(values)] @ values * directions[:, 0].sign()
        return torch.cat([(values @ values)[None], projections])
    first_row, gap = divmod(shard.offset, _ROW)
    block = directions.new_empty(min(_BLOCK, math.ceil((gap + len(flat)) / _ROW) * _ROW))
    squares, projected, done = directions.new_zeros(1), [directions.new_zeros(0, 2)], 0
    while done < len(flat):
        values = flat[done : done + len(block) - gap]
        used = block[: math.ceil((gap + len(values)) / _ROW) * _ROW]
        if len(values) < len(used):
            used.zero_()
        used[gap : gap + len(values)] = values
        squares += used @ used
        projected.append(torch.stack([used.view(-1, _ROW) @ each for each in directions], 1))
        done, gap = done + len(values), 0
    rows = torch.cat(projected)
    numbers = torch.arange(first_row, first_row + len(rows), device=rows.device) % _ROW
    return torch.cat([squares, (rows * directions.T[numbers].sign()).sum(0)])


def _moments(values: torch.Tensor, origin: float) -> torch.Tensor:
    sums = torch.zeros(2, dtype=torch.float64, device=values.device)
    room = sums.new_empty(min(_BLOCK, values.numel()))
    for block in values.flatten().split(_BLOCK):
        centred = room[: len(block)].copy_(block).sub_(origin)
        sums += torch.stack([centred.sum(), centred @ centred])
    return sums


def _picked(tensor: Whole, places: range) -> torch.Tensor:
    """Returns the values at these places of the flattened tensor, in fp32 and on the host."""
    found = torch.zeros(len(places), dtype=torch.float32, device="cpu")
    for shard in _shards(tensor):
        before = len(range(places.start, shard.offset, places.step))
        first = places.start + before * places.step - shard.offset
        own = shard.values.flatten()[first :: places.step][: max(0, len(places) - before)]
        filled = torch.zeros_like(found) if shard.groups else found
        filled[before : before + len(own)] = own
        if shard.groups:
            found += shard.total(filled).cpu()
    return found


@functools.cache
def _directions(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    columns = torch.randn(_ROW, 2, generator=generator, dtype=torch.float64, device="cpu")
    return columns.T.contiguous().to(device)
