"""DeepSpeed, whose engine keeps the weights, the gradients and the clipping to itself."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from bench.observer.patching import Original, around, guarded
from bench.observer.updates import Update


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


def hides(parameters: Iterable[Any]) -> bool:
    """Whether `zero.Init` has split the parameters before the observer could see them."""
    return any(hasattr(each, "ds_id") for each in parameters)


@guarded
def watch(
    deepspeed: Any,
    members: Mapping[Any, list[list[Any]]],
    on_model: Callable[[Any], None],
    on_update: Callable[[Update, Callable[[], bool]], None],
    on_scale: Callable[..., Any],
) -> None:
    """`members` has each optimizer's parameters by group, as they were when it was made."""

    def step(original: Original, engine: Any, *arguments: Any, **named: Any) -> None:
        def apply() -> bool:
            original(engine, *arguments, **named)
            return bool(getattr(engine.optimizer, "overflow", False))

        on_update(ZeroUpdate(engine, members.get(engine.basic_optimizer, [])), apply)

    def initialize(original: Original, engine: Any, *arguments: Any, **named: Any) -> None:
        on_model(named["model"] if "model" in named else arguments[1])  # the engine copies it
        original(engine, *arguments, **named)

    around(deepspeed.DeepSpeedEngine, "_take_model_step", step)
    around(deepspeed.DeepSpeedEngine, "__init__", initialize)
    if hasattr(zero := deepspeed.runtime.base_optimizer.ZeROOptimizer, "scale_if_loss"):
        around(zero, "scale_if_loss", on_scale)
