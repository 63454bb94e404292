from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step, tunable
from bench.worker.tensors import DTYPES, dtype_name


class DDP(Runner):
    """torch.distributed: DistributedDataParallel around the Hugging Face model."""

    resumable = True

    @dataclass(frozen=True)
    class Options:
        sync_every_micro_batch: bool = False
        compression: Literal["none", "fp16", "bf16"] = tunable(
            "none", "bf16", "fp16", needs="compression"
        )
        find_unused_parameters: bool = False
        bucket_cap_mb: float = tunable(25.0, 100.0, 5.0)
        gradient_as_bucket_view: bool = tunable(False, True)
        static_graph: bool = tunable(False, True)

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        place, options, on_gpu = self.place, self.options, self.place.device.type == "cuda"
        join_torch(place)
        self.model = model
        self.wrapped = DistributedDataParallel(
            model,
            device_ids=[place.device] if on_gpu else None,
            # An encoder's buffers are constants, and Horovod does not send them every step either.
            broadcast_buffers=False,
            find_unused_parameters=options.find_unused_parameters,
            # Passing torch's default size would also enlarge its first bucket, which is 1 MiB.
            bucket_cap_mb=None if options.bucket_cap_mb == 25 else options.bucket_cap_mb,
            gradient_as_bucket_view=options.gradient_as_bucket_view,
            static_graph=options.static_graph,
        )
        if options.compression != "none":
            hook = getattr(default_hooks, f"{options.compression}_compress_hook")
            # Without NCCL torch refuses the bf16 hook by name, though Gloo can run it. So wrap it.
            self.wrapped.register_comm_hook(None, lambda group, bucket: hook(group, bucket))
        self.optimizer, self.first_step = make_optimizer(model), True

    def step(self, step: Step) -> None:
        # A static graph is learnt in the first step, and fails there under no_sync.
        learning = self.options.static_graph and self.first_step
        self.first_step = False
        for count, batch in enumerate(step.batches, 1):
            sync = count == len(step.batches) or self.options.sync_every_micro_batch or learning
            # no_sync must cover the forward pass too.
            with nullcontext() if sync else self.wrapped.no_sync():
                # DDP averages over ranks, and the step's gradient is their sum.
                (step.loss(self.wrapped, batch) * self.place.size).backward()
            if sync:
                step.record_reduction(4 if self.options.compression == "none" else 2)
        step.update(self.optimizer)

    def conduct(self) -> dict[str, str]:
        sent = DTYPES.get(self.options.compression, torch.float32)
        return super().conduct() | {"reduction_dtype": dtype_name(sent)}

    def close(self) -> None:
        dist.destroy_process_group()
