"""One optimizer's update, seen in the same way for torch's optimizers and for DeepSpeed's."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch

from bench.worker.tensors import gathered, local

_SETTINGS = ["weight_decay", "betas", "eps", "amsgrad", "momentum", "dampening", "nesterov"]
_SETTINGS += ["maximize", "alpha", "centered", "rho"]


class Update:
    """All ranks must ask for gradients and weights together, since those may be sharded."""

    manages_gradients = False
    """Whether the stack clears the gradients itself."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def groups(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return [(group, group["params"]) for group in self.optimizer.param_groups]

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        if parameter.grad is None:
            return None
        # A fused optimizer is given the scaled gradient, and divides it by the loss scale itself.
        scale = getattr(self.optimizer, "grad_scale", None)
        return gathered(parameter.grad) * (1.0 if scale is None else 1 / float(scale))

    def weight(self, parameter: Any) -> torch.Tensor:
        return gathered(parameter.detach())

    def clipping_limit(self) -> float:
        """The limit that is still to be applied to the gradient."""
        return math.inf

    @property
    def learning_rate(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        name = type(self.optimizer).__name__
        found = {key: _plain(group[key]) for key in _SETTINGS if key in group}
        if found.get("weight_decay") and "Adam" in name:
            modes = (getattr(self.optimizer, key, False) for key in ("adam_w_mode", "adamw_mode"))
            decoupled = "AdamW" in name or group.get("decoupled_weight_decay") or any(modes)
            found["decoupled_weight_decay"] = bool(decoupled)
        return {"class": name, **found}

    def moments(self) -> Iterator[torch.Tensor]:
        """Yields this rank's part of the optimizer's running averages."""
        for state in self.optimizer.state.values():
            for key in ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg"):
                if isinstance(state, dict) and isinstance(value := state.get(key), torch.Tensor):
                    yield local(value)


class ZeroUpdate(Update):
    """DeepSpeed replaces each group's parameters with flat shards, and steps once for each."""

    manages_gradients = True

    def __init__(self, engine: Any, members: list[list[Any]]) -> None:
        super().__init__(engine.basic_optimizer)
        self._engine, self._members = engine, members
        self._access = sys.modules["deepspeed.utils"]

    def groups(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return list(zip(self.optimizer.param_groups, self._members, strict=False))

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        found = self._access.safe_get_full_grad(parameter) if parameter.requires_grad else None
        scale = float(getattr(self._engine.optimizer, "loss_scale", 1.0))
        return None if found is None else found.float() / scale

    def weight(self, parameter: Any) -> torch.Tensor:
        master = self._access.safe_get_full_fp32_param(parameter)
        whole: torch.Tensor = (parameter if master is None else master).detach()
        return whole

    def clipping_limit(self) -> float:
        return float(self._engine.gradient_clipping()) or math.inf


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, bool | str) else float(value)
