import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist

from bench.worker.place import join_torch
from bench.worker.protocol import MakeOptimizer, Runner, Step, tunable
from bench.worker.tensors import DTYPES, dtype_name

from .zero_state import ZeroState

# DeepSpeed would take a GPU that NVML lists even where torch sees none.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.device_count() else "cpu")
try:
    import deepspeed
except ImportError as error:
    raise ImportError(f"{error}. Run `pip install deepspeed`.") from error


class DeepSpeed(Runner):
    """DeepSpeed ZeRO: stage 1 shards the optimizer's state, 2 also gradients, 3 also weights."""

    resumable = shards_state = True
    sharded_parts: ClassVar = {
        "optimizer": {},
        "gradients": {"stage": [2, 3]},
        "weights": {"stage": [3]},
    }

    @dataclass(frozen=True)
    class Options:
        stage: Literal[1, 2, 3] = tunable(2, 1, 3)
        bucket_cap_mb: float = tunable(25.0, 100.0, 5.0)
        mixed_precision: bool = tunable(False, True, needs="precision")

    model: Any
    optimizer: Any

    @classmethod
    def versions(cls) -> dict[str, str]:
        return {"deepspeed": deepspeed.__version__}

    @classmethod
    def refusal(cls, settings: Mapping[str, Any]) -> str | None:
        if settings["optimizer"] == "adafactor":
            return "Adafactor needs whole matrices, and ZeRO flattens them. Set optimizer=adamw."
        if settings["precision"] == "fp16" and settings["mixed_precision"]:
            return (
                "With fp16 weights it also sums gradients in fp16, so it would overflow at other "
                "steps than its rivals. Set mixed_precision=false or precision=bf16."
            )
        if settings["stage"] == 3 and settings["compile"]:
            return "Stage 3 swaps the weights under a compiled model. Set compile=false or stage=2."
        return None

    @property
    def shards_weights(self) -> bool:
        # With bf16 weights, the exact ones are needed once more after DeepSpeed has sharded them.
        return self.options.stage == 3 and not self.options.mixed_precision

    def prepare(
        self, model: torch.nn.Module, make_optimizer: MakeOptimizer, micro_batches: int
    ) -> None:
        join_torch(self.place)
        # On a CPU, DeepSpeed would compile a shared-memory all-reduce that only inference uses. The
        # module is taken from sys.modules, since the attribute deepspeed.comm.torch is torch.
        vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
        bf16_weights = self.options.mixed_precision and self.job["precision"] == "bf16"
        rounded = (each for each in model.named_parameters() if bf16_weights)
        exact = {name: p.detach().cpu().clone() for name, p in rounded if p.requires_grad}
        # The optimizer's groups depend on the parameters' shapes, which sharding takes away.
        optimizer, config = make_optimizer(model), self._config(micro_batches, bf16_weights)
        if self.shards_weights:
            deepspeed.zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config
        )
        # For fp16 autocast, DeepSpeed makes its own loss scaler, which unscales only after ZeRO has
        # clipped, and once for each parameter group. `step` gives it bench's scale instead.
        self.optimizer.torch_autocast_gradscaler = None
        self.state = ZeroState(model, self.optimizer, self.place)
        # DeepSpeed makes its fp32 master copy from weights that it has already rounded to bf16.
        self.state.load_weights(exact)

    def _config(self, micro_batches: int, bf16_weights: bool) -> dict[str, Any]:
        precision, limit = self.job["precision"], self.job["max_grad_norm"]
        bucket_values = int(self.options.bucket_cap_mb * 2**20) // (2 if bf16_weights else 4)
        return {
            "train_micro_batch_size_per_gpu": self.job["micro_batch"],
            "gradient_accumulation_steps": micro_batches,
            "gradient_clipping": limit if math.isfinite(limit) else 0,  # 0 turns clipping off
            "zero_optimization": {
                "stage": self.options.stage,
                # The default allocates 500 million values, whatever the size of the model.
                "reduce_bucket_size": max(1, bucket_values),
            },
            "bf16": {"enabled": bf16_weights},
            # On CUDA, the forward pass turns the caller's autocast off unless this is enabled.
            "torch_autocast": {
                "enabled": precision != "fp32",
                "dtype": dtype_name(DTYPES[precision]),
                # The gradients of the modules listed here would be sent in low precision.
                "lower_precision_safe_modules": [],
            },
            "timers": {"throughput": {"enabled": False}},  # it syncs the GPU in each micro-batch
        }

    def step(self, step: Step) -> None:
        scale = step.loss_scale()
        self.optimizer.override_loss_scale(scale)
        # DeepSpeed divides by the number of micro-batches and by that of the ranks. It also
        # multiplies by the loss scale, which `step.loss` has done already.
        factor = len(step.batches) * self.place.size / scale
        for count, batch in enumerate(step.batches, 1):
            self.model.backward(step.loss(self.model, batch) * factor)
            if count == len(step.batches):
                step.begin_update()
            self.model.step()  # before the last micro-batch, this only counts
        norm = torch.as_tensor(self.model.get_global_grad_norm())  # infinite if it skipped the step
        step.update_loss_scale(norm)
        step.record_update(norm, self.optimizer.param_groups[0]["lr"])

    def weights(self) -> Mapping[str, torch.Tensor]:
        return self.state.weights()

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        return self.state.export()

    def load_optimizer_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self.state.load(state)

    def conduct(self) -> dict[str, str]:
        sent = dtype_name(self.model.communication_data_type)
        return super().conduct() | {"reduction_dtype": sent}

    def close(self) -> None:
        dist.destroy_process_group()
