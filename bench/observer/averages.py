"""Finds running averages of a model's weights, in whatever object a script keeps them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from bench.observer.patching import instances
from bench.observer.sharding import zero
from bench.observer.sharding.parameters import any_nonzero
from bench.observer.sketch import rounded, thinned
from bench.worker.tensors import is_sharded

_NEAR = 0.5
"""A copy of the weights is no further from their start than this share of their norm."""
_ALIGNED = 0.8
"""Or else it has left their start in their direction, with at least this cosine."""
_SAME = 1e-6


class Averages:
    """Follows one parameter. An average of it lies near it, but is none of its earlier values,
    as a frozen reference model or the best weights so far would be."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        plain = [p for p in parameters if p.requires_grad and p.ndim > 1 and not is_sharded(p)]
        not_zero = (each for each in reversed(plain) if any_nonzero(each))
        self._parameter = next(not_zero, None)
        self._history: list[torch.Tensor] = []
        self._updated: torch.Tensor | None = None
        self._average_ids: set[int] = set()

    def note_weights(self) -> None:
        if zero.is_partitioned(self._parameter):  # DeepSpeed has split it since it was chosen
            self._parameter = None
        if self._parameter is not None:
            self._history.append(self._sample(self._parameter))

    def note_update(self) -> None:
        if self._parameter is not None:
            self._updated = self._sample(self._parameter)

    @property
    def were_replaced(self) -> bool:
        """Whether the weights last moved further after their update than in it, as they do if an
        average is loaded into the model for an evaluation and stays there."""
        if len(self._history) < 2 or self._updated is None:
            return False
        before, now = self._history[-2:]
        return bool((now - self._updated).norm() > (self._updated - before).norm())

    def progress(self, optimizers: Collection[Any]) -> list[float]:
        """Returns how far each average has moved, as a share of how far the weights have."""
        if (parameter := self._parameter) is None or not self._history:
            return []
        states = (state for each in optimizers for state in each.state.values())
        known = {id(each) for state in states if isinstance(state, dict) for each in state.values()}
        known.add(id(parameter.grad))
        start, now = self._history[0], self._sample(parameter)
        history, way = torch.stack([*self._history, now]), float((now - start).norm())
        found: dict[int, float] = {}
        for tensor in instances(torch.Tensor):
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
            if not is_plain or tensor.shape != parameter.shape or id(tensor) in known:
                continue
            if not tensor.is_floating_point() or tensor.is_meta or tensor.is_sparse:
                continue
            values = self._sample(tensor)
            moved = float((values - start).norm())
            distances = (history.to(tensor.dtype).float() - values).norm(dim=1)
            is_a_copy = float(distances.min()) <= _SAME * way
            follows = float(torch.cosine_similarity(values - start, now - start, dim=0)) > _ALIGNED
            is_near = moved <= _NEAR * float(start.norm()) or (follows and bool(values.any()))
            if way and not is_a_copy and is_near and moved <= way:
                found[id(tensor)] = rounded(moved / way)
        self._average_ids = set(found)
        return sorted(set(found.values()))

    def forgotten_buffer(self, first_values: Mapping[str, torch.Tensor]) -> str | None:
        """Of the buffers that training has changed, names one that still has its first value in a
        model that `progress` has just found to be an average."""
        for module in instances(torch.nn.Module) if self._average_ids and first_values else ():
            is_built = "_modules" in vars(module)
            if not is_built or self._average_ids.isdisjoint(map(id, module.parameters())):
                continue
            for name, buffer in module.named_buffers():
                first = first_values.get(name)
                is_a_statistic = first is not None and buffer.is_floating_point()
                if is_a_statistic and thinned(buffer).tolist() == first_values[name].tolist():
                    return str(name)
        return None

    @staticmethod
    def _sample(tensor: torch.Tensor) -> torch.Tensor:
        return thinned(tensor)[:1024]
