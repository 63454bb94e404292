from __future__ import annotations

from typing import Any

import torch

from bench.worker.horovod_build import describe_horovod
from bench.worker.place import host_horovod
from bench.worker.protocol import MakeOptimizer, Runner, Step

try:
    import horovod.torch as hvd
except ImportError as error:
    raise ImportError(f"{error}. Run `bench setup horovod` to build it.") from error


class Horovod(Runner):
    """Horovod: DistributedOptimizer around the job's optimizer."""

    optimizer: Any

    @classmethod
    def versions(cls) -> dict[str, str]:
        return describe_horovod()

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        host_horovod(self.place)
        hvd.init()
        if hvd.size() != self.place.size:
            raise RuntimeError(f"Horovod joined {hvd.size()} ranks, not {self.place.size}")
        self.model = model
        # The ranks load one saved state, so nothing is broadcast. broadcast_optimizer_state
        # would even take a real step on a fresh optimizer.
        self.optimizer = hvd.DistributedOptimizer(
            make_optimizer(model),
            named_parameters=model.named_parameters(),
            backward_passes_per_step=micro_batches,
        )

    def step(self, step: Step) -> None:
        for batch in step.batches:
            # Horovod sums over passes and averages over ranks. op=Sum would spare this factor,
            # but fp16 would then overflow at another loss scale than under DDP.
            (step.loss(self.model, batch) * self.place.size).backward()
        # The all-reduce must end before the gradients are unscaled and clipped.
        self.optimizer.synchronize()
        with self.optimizer.skip_synchronize():
            step.update(self.optimizer)

    def close(self) -> None:
        hvd.shutdown()
