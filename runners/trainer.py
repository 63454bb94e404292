from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step

try:
    import accelerate
except ImportError as error:
    raise ImportError(f"{error}. Run `pip install accelerate`.") from error


class Trainer(Runner):
    """The Hugging Face Trainer, in its own loop."""

    resumable = True

    @dataclass(frozen=True)
    class Options:
        find_unused_parameters: bool = False

    @classmethod
    def versions(cls) -> dict[str, str]:
        return {"accelerate": accelerate.__version__}

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        join_torch(self.place)
        self.model, self.optimizer = model, make_optimizer(model)
        self.arguments = transformers.TrainingArguments(
            str(self.place.meeting_dir / "trainer"),
            use_cpu=self.place.device.type == "cpu",
            ddp_backend=dist.get_backend(),
            ddp_broadcast_buffers=False,
            ddp_find_unused_parameters=self.options.find_unused_parameters,
            per_device_train_batch_size=self.job["micro_batch"],
            gradient_accumulation_steps=micro_batches,
            max_grad_norm=self.job["max_grad_norm"],
            max_steps=2**31,  # training stops when bench hands out no more steps
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        if (joined := self.arguments.world_size) != self.place.size:
            raise RuntimeError(f"The Trainer joined {joined} ranks, not {self.place.size}")

    def train(self, steps: Iterable[Step]) -> None:
        _make_trainer(self, steps).train()

    def conduct(self) -> dict[str, str]:
        return super().conduct() | {"reduction_dtype": "float32"}

    def close(self) -> None:
        dist.destroy_process_group()


def _make_trainer(runner: Trainer, steps: Iterable[Step]) -> Any:
    class BenchTrainer(transformers.Trainer):  # type: ignore[misc]
        """Uses bench's batches, loss and learning rate. Everything else is the Trainer's own."""

        def get_train_dataloader(self) -> Iterator[dict[str, Any]]:
            # A prepared loader would read a batch ahead, which would end a step too early. The
            # Trainer's calls to clip and to step go through bench's fp16 scaler and recorder.
            self.accelerator.clip_grad_norm_, self.optimizer.step = self.clip, self.take_step
            for step in steps:
                self.current = step
                for number, batch in enumerate(step.batches):
                    yield {**batch.inputs, "number": number}
            self.control.should_training_stop = True

        def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
            # DDP averages over ranks, and the step's gradient is their sum.
            batch = self.current.batches[inputs["number"]]
            return self.current.loss(model, batch) * runner.place.size

        def training_step(self, *arguments: Any, **named: Any) -> Any:
            loss = super().training_step(*arguments, **named)
            if self.accelerator.sync_gradients:
                self.current.record_reduction(4)
            return loss

        def clip(self, *_: Any) -> Any:
            self.norm = self.current.clip(runner.optimizer)
            return self.norm

        def take_step(self) -> None:
            self.current.apply(runner.optimizer, self.norm)

    return BenchTrainer(
        runner.model,
        runner.arguments,
        optimizers=(runner.optimizer, _NoScheduler()),
        # The Trainer takes a custom loss as already normalised. Without one, whether it divides by
        # the number of micro-batches depends on its release and on the model.
        compute_loss_func=BenchTrainer.compute_loss,
    )


class _NoScheduler:
    """Stands in for a scheduler, because bench sets the learning rate before each step."""

    def step(self) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [0.0]
