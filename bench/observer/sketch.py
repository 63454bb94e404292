"""Sums a tensor up in a few numbers."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor

_SAMPLED_VALUES = 16
_THINNED_VALUES = 2**16
_CHUNK = 2**14 + 27
"""A prime, so that no row length of a matrix lines up with it."""


def sketch(tensor: torch.Tensor) -> list[float]:
    """Returns the norm and two random projections. Two tensors' projections differ by about as
    much as the tensors do, so they show a change of direction that the norms would hide."""
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().flatten()
    directions = _directions(flat.device)
    if len(flat) <= _CHUNK:
        values = flat.double()
        projections = values @ directions[: len(values)] * directions[0].sign()
        return [rounded(each) for each in (float(values.norm()), *projections.tolist())]
    squares, projections = 0.0, directions.new_zeros(2)
    for number, part in enumerate(flat.split(256 * _CHUNK)):
        rows = torch.nn.functional.pad(part.double(), (0, -len(part) % _CHUNK)).view(-1, _CHUNK)
        signs = directions.roll(-256 * number, 0)[: len(rows)].sign()
        projections += (rows @ directions * signs).sum(0)
        squares += float(rows.square().sum())
    return [rounded(value) for value in (math.sqrt(squares), *projections.tolist())]


def rounded(value: float) -> float:
    return float(f"{value:.7g}")


def statistics(weights: torch.Tensor) -> list[float]:
    """Returns the mean, the standard deviation and a few of the values."""
    flat = weights.flatten().float()
    if not len(flat):
        return [0.0, 0.0]
    values = flat[len(flat) // (2 * _SAMPLED_VALUES) :: max(1, len(flat) // _SAMPLED_VALUES)]
    figures = float(flat.mean()), float(flat.std(correction=0)), *values[:_SAMPLED_VALUES].tolist()
    return [rounded(each) for each in figures]


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Copies evenly spaced values, so that following a large tensor takes little memory."""
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // _THINNED_VALUES + 1].to(torch.float32, copy=True)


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


@functools.cache
def _directions(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_CHUNK, 2, generator=generator, dtype=torch.float64, device="cpu").to(device)
