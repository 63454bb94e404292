from __future__ import annotations

import os
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.worker.protocol import MakeOptimizer, Runner, Step


class DDP(Runner):
    """torch.distributed: DistributedDataParallel around the Hugging Face model."""

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        place, on_gpu = self.place, self.place.device.type == "cuda"
        # A TCPStore would listen on every interface; a file and a named interface do not.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = place.interface
        store = dist.FileStore(str(place.meeting_dir / "ddp"), place.size)  # type: ignore[attr-defined]
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(seconds=place.timeout_seconds),
        )
        self.model = model
        self.wrapped = DistributedDataParallel(
            model,
            device_ids=[place.device] if on_gpu else None,
            # An encoder's buffers are constants, and Horovod does not send them every step either.
            broadcast_buffers=False,
        )
        self.optimizer = make_optimizer(model)

    def step(self, step: Step) -> None:
        for count, batch in enumerate(step.batches, 1):
            # One all-reduce per step. no_sync must cover the forward pass too.
            with nullcontext() if count == len(step.batches) else self.wrapped.no_sync():
                # DDP averages over ranks, and the step's gradient is their sum.
                (step.loss(self.wrapped, batch) * self.place.size).backward()
        step.update(self.optimizer)

    def close(self) -> None:
        dist.destroy_process_group()
