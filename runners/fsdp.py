from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step, tunable
from bench.worker.tensors import DTYPES, dtype_name

try:
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
except ImportError as error:
    raise ImportError("FSDP2 needs torch 2.6 or later. Upgrade torch.") from error


class FSDP(Runner):
    """FSDP2: weights, gradients and optimizer state sharded over the ranks, layer by layer."""

    resumable = shards_state = True
    sharded_parts: ClassVar = {
        "optimizer": {},
        "gradients": {"sync_every_micro_batch": [True]},  # otherwise they accumulate whole
        "weights": {"reshard_after_forward": [True]},
    }

    @dataclass(frozen=True)
    class Options:
        sync_every_micro_batch: bool = tunable(False, True)
        reshard_after_forward: bool = tunable(True, False)
        mixed_precision: bool = tunable(False, True, needs="precision")

    model: Any

    @classmethod
    def refusal(cls, settings: Mapping[str, Any]) -> str | None:
        if settings["optimizer"] == "adafactor":
            return "Adafactor needs whole matrices, and FSDP shards them. Set optimizer=adamw."
        return None

    @property
    def shards_weights(self) -> bool:
        return True

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        join_torch(self.place)
        self.dtype = DTYPES[self.job["precision"] if self.options.mixed_precision else "fp32"]
        sharding: dict[str, Any] = {
            "mesh": init_device_mesh(self.place.device.type, (self.place.size,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=self.dtype),
        }
        stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        inner = {child for stack in stacks for layer in stack for child in layer.modules()}
        for layer in (layer for stack in stacks if stack not in inner for layer in stack):
            fully_shard(layer, reshard_after_forward=self.options.reshard_after_forward, **sharding)
        self.model = fully_shard(model, **sharding)
        # The optimizer is made last, because sharding replaces the parameters.
        self.optimizer = make_optimizer(model)

    def step(self, step: Step) -> None:
        for count, batch in enumerate(step.batches, 1):
            sync = count == len(step.batches) or self.options.sync_every_micro_batch
            self.model.set_requires_gradient_sync(sync)
            # FSDP averages over ranks, and the step's gradient is their sum.
            (step.loss(self.model, batch) * self.place.size).backward()
        step.update(self.optimizer)

    def after_evaluation(self) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a backward pass would have done it

    def conduct(self) -> dict[str, str]:
        used = dtype_name(self.dtype)
        return super().conduct() | {"weights_dtype": used, "reduction_dtype": used}

    def close(self) -> None:
        dist.destroy_process_group()
