"""FSDP1, which joins a module's parameters into one flat tensor and gives each rank a part."""

from collections.abc import Iterator
from typing import Any

import torch

from bench.observer.sharding.parameters import Held, any_nonzero
from bench.observer.sharding.shard import Shard


class Flattened(Held):
    """One of the parameters in a flat tensor. With `use_orig_params` the optimizer is given a view
    of its own for each, and otherwise the whole flat tensor."""

    def __init__(self, handle: Any, index: int) -> None:
        self._flat, self._index = handle.flat_param, index
        self._groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
        super().__init__(self._flat._params[index] if self._flat._params else self._flat)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._flat._shapes[self._index])

    def weight(self) -> Shard:
        """During a pass the flat tensor is gathered, and the rank's own part is set aside."""
        return self._shard(self._own(getattr(self._flat, "_local_shard", self._flat)))

    def gradient(self) -> Shard | None:
        """A rank that holds none of the values has no gradient, and must answer all the same."""
        if not self.tensor.requires_grad:
            return None
        if self.tensor.grad is None:
            return self._shard(self.weight().values[:0])
        is_view = self.tensor is not self._flat
        return self._shard(self.tensor.grad if is_view else self._own(self.tensor.grad))

    def has_gradient(self) -> bool:
        return self.tensor.grad is not None and any_nonzero(self.tensor.grad)

    def _own(self, flat: torch.Tensor) -> torch.Tensor:
        place = self._flat._shard_param_infos[self._index]
        first = place.offset_in_shard or 0
        return flat.detach()[first : first + (place.numel_in_shard or 0)]

    def _shard(self, values: torch.Tensor) -> Shard:
        offset = self._flat._shard_param_infos[self._index].intra_param_start_idx
        return Shard(values.detach(), offset or 0, self._groups)


def named_parameters(root: torch.nn.Module) -> Iterator[tuple[str, Held]]:
    """Yields a model's parameters as it had them before FSDP1 wrapped it, if it did."""
    flattened: dict[torch.nn.Module, dict[str, Held]] = {}
    known: set[int] = set()
    for handle in filter(None, (vars(module).get("_handle") for module in root.modules())):
        if hasattr(handle, "flat_param"):
            known |= {id(handle.flat_param), *map(id, handle.flat_param._params or ())}
            for index, info in enumerate(handle.flat_param._param_infos):
                flattened.setdefault(info.module, {})[info.param_name] = Flattened(handle, index)
    for prefix, module in root.named_modules():
        own = flattened.get(module, {})
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in known and name not in own:
                known.add(id(parameter))
                own[name] = Held(parameter)
        yield from ((f"{prefix}.{name}".lstrip("."), held) for name, held in own.items())
