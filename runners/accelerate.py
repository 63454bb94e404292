from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step

try:
    import accelerate
except ImportError as error:
    raise ImportError(f"{error}. Run `pip install accelerate`.") from error


class Accelerate(Runner):
    """Hugging Face Accelerate: a prepared model and optimizer in your own loop."""

    resumable = True

    @dataclass(frozen=True)
    class Options:
        sync_every_micro_batch: bool = False
        find_unused_parameters: bool = False

    optimizer: Any

    @classmethod
    def versions(cls) -> dict[str, str]:
        return {"accelerate": accelerate.__version__}

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        join_torch(self.place)
        self.accelerator = accelerate.Accelerator(
            cpu=self.place.device.type == "cpu",
            mixed_precision="no",  # step.loss autocasts and scales, as for every stack
            gradient_accumulation_plugin=accelerate.utils.GradientAccumulationPlugin(
                num_steps=micro_batches, sync_each_batch=self.options.sync_every_micro_batch
            ),
            kwargs_handlers=[
                accelerate.DistributedDataParallelKwargs(
                    broadcast_buffers=False,
                    find_unused_parameters=self.options.find_unused_parameters,
                )
            ],
        )
        if (joined := self.accelerator.num_processes) != self.place.size:
            raise RuntimeError(f"Accelerate joined {joined} ranks, not {self.place.size}")
        # The schedule is not passed to `prepare`, since Accelerate would step it once per process.
        self.model = model
        self.wrapped, self.optimizer = self.accelerator.prepare(model, make_optimizer(model))

    def step(self, step: Step) -> None:
        # Accelerate divides by the number of micro-batches, and DDP by that of the ranks.
        factor = len(step.batches) * self.place.size
        for batch in step.batches:
            with self.accelerator.accumulate(self.wrapped):
                self.accelerator.backward(step.loss(self.wrapped, batch) * factor)
            if self.accelerator.sync_gradients or self.options.sync_every_micro_batch:
                step.record_reduction(4)
        # Like Accelerate, give fp16's scaler the inner optimizer, which need not wait for the GPU.
        fp16 = self.job["precision"] == "fp16"
        step.update(self.optimizer.optimizer if fp16 else self.optimizer)

    def conduct(self) -> dict[str, str]:
        return super().conduct() | {"reduction_dtype": "float32"}

    def close(self) -> None:
        dist.destroy_process_group()
