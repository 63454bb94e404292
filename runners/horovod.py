import os
from dataclasses import dataclass
from typing import Any, Literal

import torch

from bench.worker.horovod_build import describe_horovod
from bench.worker.place import host_horovod
from bench.worker.protocol import MakeOptimizer, Runner, Step, tunable
from bench.worker.tensors import DTYPES, dtype_name

try:
    import horovod.torch as hvd
except ImportError as error:
    raise ImportError(f"{error}. Run `bench setup horovod` to build it.") from error

_FUSION, _CYCLE = "HOROVOD_FUSION_THRESHOLD", "HOROVOD_CYCLE_TIME"


class Horovod(Runner):
    """Horovod: DistributedOptimizer around the job's optimizer."""

    resumable = True

    @dataclass(frozen=True)
    class Options:
        sync_every_micro_batch: bool = False
        compression: Literal["none", "fp16"] = tunable("none", "fp16", needs="compression")
        fusion_threshold_mb: float = tunable(128.0, 16.0, variable=_FUSION)
        cycle_time_ms: float = tunable(1.0, 5.0, 0.1, variable=_CYCLE)
        groups: int = tunable(0, 1, 4)

    optimizer: Any

    @classmethod
    def versions(cls) -> dict[str, str]:
        return describe_horovod()

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        options = self.options
        host_horovod(self.place)
        os.environ[_FUSION] = str(int(options.fusion_threshold_mb * 2**20))
        os.environ[_CYCLE] = str(options.cycle_time_ms)
        hvd.init()
        if hvd.size() != self.place.size:
            raise RuntimeError(f"Horovod joined {hvd.size()} ranks, not {self.place.size}")
        # The first all-reduce sets NCCL up. Do it here, so that it is not timed as part of step 1.
        hvd.allreduce(torch.zeros(1, device=self.place.device))
        self.model, plain = model, make_optimizer(model)
        # The ranks load one saved state, so nothing is broadcast. broadcast_optimizer_state
        # would even take a real step on a fresh optimizer.
        self.optimizer = hvd.DistributedOptimizer(
            plain,
            named_parameters=model.named_parameters(),
            backward_passes_per_step=1 if options.sync_every_micro_batch else micro_batches,
            compression=getattr(hvd.Compression, options.compression),
            groups=_groups([p for p in model.parameters() if p.requires_grad], options.groups),
        )
        # The wrapper loses the flag that lets a fused optimizer skip an overflow without a sync.
        self.optimizer._step_supports_amp_scaling = plain.defaults.get("fused")

    def step(self, step: Step) -> None:
        for count, batch in enumerate(step.batches, 1):
            # Horovod sums over passes and averages over ranks. op=Sum would spare this factor,
            # but fp16 would then overflow at another loss scale than under DDP.
            (step.loss(self.model, batch) * self.place.size).backward()
            if count == len(step.batches) or self.options.sync_every_micro_batch:
                # The all-reduce must end before the gradients are added to, unscaled or clipped.
                self.optimizer.synchronize()
                step.record_reduction(4 if self.options.compression == "none" else 2)
        with self.optimizer.skip_synchronize():
            step.update(self.optimizer)

    def conduct(self) -> dict[str, str]:
        sent = DTYPES.get(self.options.compression, torch.float32)
        return super().conduct() | {"reduction_dtype": dtype_name(sent)}

    def close(self) -> None:
        hvd.shutdown()


def _groups(parameters: list[Any], count: int) -> list[list[Any]] | None:
    """Split the parameters into groups of neighbouring layers. Horovod's own split follows the
    optimizer's groups, which would make nearly every matrix wait for the last gradient."""
    if not count:
        return None
    size = -(-len(parameters) // count)
    return [parameters[first : first + size] for first in range(0, len(parameters), size)]
