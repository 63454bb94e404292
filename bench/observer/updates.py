"""One optimizer's update, as torch's optimizers make it. A framework may have a subclass."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from bench.observer.sharding.parameters import Held
from bench.observer.sharding.shard import Shard
from bench.observer.sketch import rounded
from bench.worker.tensors import local

_SETTINGS = ["weight_decay", "betas", "eps", "amsgrad", "momentum", "dampening", "nesterov"]
_SETTINGS += ["maximize", "alpha", "centered", "rho"]
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "state1", "state2")
"""The last two are bitsandbytes' names."""


class Update:
    """All ranks must ask for gradients and weights together, since those may be sharded."""

    manages_gradients = False
    """Whether the stack clears the gradients itself."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def groups(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return [(group, group["params"]) for group in self.optimizer.param_groups]

    def gradient(self, parameter: Held) -> Shard | None:
        return parameter.gradient()

    def weight(self, parameter: Held) -> Shard:
        return parameter.weight()

    def loss_scale(self) -> float:
        """A fused optimizer is given the scaled gradient, and divides it by this itself."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def clipping_limit(self) -> float:
        """The limit that is still to be applied to the gradient."""
        return math.inf

    def applied(self, sketches: dict[str, list[float]]) -> dict[str, list[float]]:
        """Scales the sketches of a gradient as the stack is still going to scale the gradient."""
        unscale = 1 / self.loss_scale()
        norm = unscale * math.hypot(*(each[0] for each in sketches.values()))
        scale = unscale * min(1.0, self.clipping_limit() / (norm + 1e-6))
        return {name: [rounded(scale * each) for each in own] for name, own in sketches.items()}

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

    def counter(self) -> int | None:
        """The number of steps that the optimizer has counted, if it keeps count."""
        states = (each for each in self.optimizer.state.values() if isinstance(each, dict))
        return max((int(state["step"]) for state in states if "step" in state), default=None)

    def moments(self) -> Iterator[torch.Tensor]:
        """Yields this rank's part of the optimizer's running averages."""
        for state in self.optimizer.state.values():
            for key in _MOMENTS:
                if isinstance(state, dict) and isinstance(value := state.get(key), torch.Tensor):
                    yield local(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, bool | str) else float(value)
