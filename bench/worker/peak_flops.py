"""Measures how fast this rank can multiply matrices, which a run's FLOP/s are held against."""

import time

import torch

_LARGEST = 8192
_LONG_ENOUGH_SECONDS = 0.01
_TRIES = 5


def matrix_product_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Returns operations a second. The matrices grow until one product is long enough to time."""
    size = 256
    while True:
        a, b, out = (torch.rand(size, size, device=device).to(dtype) for _ in range(3))
        seconds = min(_timed_product(a, b, out) for _ in range(_TRIES))
        if seconds >= _LONG_ENOUGH_SECONDS or size >= _LARGEST:
            return 2 * size**3 / seconds
        size *= 2


def _timed_product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
    began = time.perf_counter()
    torch.mm(a, b, out=out)[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - began
