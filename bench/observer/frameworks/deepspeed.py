"""DeepSpeed, whose engine keeps the weights, the gradients and the clipping to itself."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from bench.observer.patching import Original, around, guarded
from bench.observer.sharding import zero
from bench.observer.sharding.parameters import Held, shard_of
from bench.observer.sharding.shard import Shard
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

    def gradient(self, parameter: Held) -> Shard | None:
        if not (tensor := parameter.tensor).requires_grad:
            return None
        if zero.is_partitioned(tensor):
            return zero.shard(tensor, self._access.safe_get_local_grad(tensor))
        whole = self._access.safe_get_full_grad(tensor)
        return None if whole is None else shard_of(whole)

    def weight(self, parameter: Held) -> Shard:
        if zero.is_partitioned(tensor := parameter.tensor):
            return zero.shard(tensor, self._access.safe_get_local_fp32_param(tensor))
        master = self._access.safe_get_full_fp32_param(tensor)
        return shard_of(tensor if master is None else master)

    def loss_scale(self) -> float:
        return float(getattr(self._engine.optimizer, "loss_scale", 1.0))

    def clipping_limit(self) -> float:
        return float(self._engine.gradient_clipping()) or math.inf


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
    if hasattr(base := deepspeed.runtime.base_optimizer.ZeROOptimizer, "scale_if_loss"):
        around(base, "scale_if_loss", on_scale)
