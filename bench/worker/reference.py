"""Training with no stack at all, which `bench stacks --check` holds runners against."""

import torch

from bench.worker.protocol import MakeOptimizer, Runner, Step


class Reference(Runner):
    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        self.model, self.optimizer = model, make_optimizer(model)

    def step(self, step: Step) -> None:
        for batch in step.batches:
            step.loss(self.model, batch).backward()
        step.update(self.optimizer)

    def close(self) -> None:
        """There is no group to leave."""
