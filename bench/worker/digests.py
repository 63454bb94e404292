"""Digests of the samples a model was given, and of its weights."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray


class SampleHasher:
    def __init__(self, max_length: int, device: torch.device) -> None:
        # These are so small that a sum over a million-token vocabulary stays within int64.
        factors = np.random.RandomState(0).randint(1, 2**26, max_length, dtype=np.int64)
        self._factors = torch.from_numpy(factors).to(device)

    def rows(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Returns each sample's hash and token count, on the device. Padding changes neither."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        hashes = ((ids + 1) * mask * self._factors[: ids.shape[1]]).sum(1)
        return torch.stack((hashes, mask.sum(1)))


def sample_digest(hashes: NDArray[np.int64]) -> int:
    """A 48-bit sum, so that ranks' digests add up and every JSON reader holds it exactly.

    Each hash is scrambled first: a plain sum would miss tokens swapped between samples.
    """
    mixed = hashes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return int((mixed >> np.uint64(16)).sum()) % 2**48


def weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
