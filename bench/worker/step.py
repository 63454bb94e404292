"""The arithmetic of a step, which is the same for every stack."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from bench.wire.rank_config import RankConfig
from bench.worker.place import Place
from bench.worker.protocol import Batch, Workload
from bench.worker.recorder import Recorder
from bench.worker.tensors import DTYPES, gathered


def autocast(config: RankConfig) -> torch.autocast:
    low = config.job["precision"] != "fp32"
    return torch.autocast(config.device, DTYPES[config.job["precision"]] if low else None, low)


def make_scaler(config: RankConfig) -> Any:
    # Training skips its first steps while the usual scale settles; the probe has none to spare.
    return torch.amp.GradScaler(  # type: ignore[attr-defined, unused-ignore]
        config.device,
        2.0**7 if config.probe else 2.0**16,
        enabled=config.job["precision"] == "fp16",
    )


@dataclass
class TrainingStep:
    """Implements bench.worker.protocol.Step."""

    number: int
    batches: Sequence[Batch]
    _weight: float
    _loss_factor: float
    """This is 1 except in the step of the probe that forces clipping."""
    _config: RankConfig
    _place: Place
    _workload: Workload
    _scaler: Any
    _recorder: Recorder
    _passes: int = 0
    _updating: bool = False
    loss_weights: list[float] = field(default_factory=list)
    """In the probe: the factor with which each micro-batch's loss went into the backward pass."""

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        self._recorder.heartbeat.beat()
        self._seed_dropout()
        with autocast(self._config):
            outputs = model(**batch.inputs)
        loss = self._workload.loss(outputs, batch) / self._weight
        self._recorder.consumed(batch, loss)
        if self._config.probe and loss.requires_grad:
            loss.register_hook(lambda weight: self.loss_weights.append(float(weight)))
        if self._loss_factor != 1:
            loss = loss * self._loss_factor
        scaled: torch.Tensor = self._scaler.scale(loss)
        return scaled

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        self.apply(optimizer, self.clip(optimizer))

    def clip(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        self.begin_update()
        self._scaler.unscale_(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(parameters, self._config.job["max_grad_norm"])
        return gathered(norm)

    def apply(self, optimizer: torch.optim.Optimizer, gradient_norm: torch.Tensor) -> None:
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()
        self.record_update(gradient_norm, optimizer.param_groups[0]["lr"])

    def begin_update(self) -> None:
        self._recorder.mark("forward_backward")
        self._updating, self._recorder.part = True, "optimizer"

    def record_update(self, gradient_norm: torch.Tensor, learning_rate: float) -> None:
        if self._updating:
            self._recorder.mark("optimizer")
        self._recorder.updated(gradient_norm, learning_rate)

    def loss_scale(self) -> float:
        return float(self._scaler.get_scale())

    def update_loss_scale(self, gradient_norm: torch.Tensor) -> None:
        # A scaler learns of an overflow only from an optimizer's gradients, so the norm is one.
        parameter = torch.zeros((), device=self._place.device)
        parameter.grad = gradient_norm.to(parameter, copy=True)
        self._scaler.unscale_(SimpleNamespace(param_groups=[{"params": [parameter]}]))
        self._scaler.update()

    def record_reduction(self, value_bytes: int) -> None:
        self._recorder.reduced(value_bytes if self._place.size > 1 else 0)

    def _seed_dropout(self) -> None:
        """Makes the dropout masks independent of what a stack, or an earlier step, has drawn."""
        where = (self._config.job["seed"], self.number, self._place.rank, self._passes)
        seed = int.from_bytes(hashlib.sha256(repr(where).encode()).digest()[:7], "big")
        self._passes += 1
        if self._config.device == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
