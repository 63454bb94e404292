from dataclasses import dataclass

import torch
import torch.distributed as dist

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step


class OneBucket(Runner):
    """All gradients in one all-reduce, after the last backward pass."""

    resumable = True

    @dataclass(frozen=True)
    class Options:
        half: bool = False

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        join_torch(self.place)
        self.model, self.optimizer = model, make_optimizer(model)

    def step(self, step: Step) -> None:
        for batch in step.batches:
            step.loss(self.model, batch).backward()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        bucket = torch.cat([gradient.flatten() for gradient in gradients])
        bucket = bucket.half() if self.options.half else bucket
        dist.all_reduce(bucket)  # a sum, which is just what the step's gradient is
        parts = bucket.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        step.record_reduction(bucket.element_size())
        step.update(self.optimizer)

    def close(self) -> None:
        dist.destroy_process_group()
