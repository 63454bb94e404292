"""What a rank does in the parity probe, beside training. docs/parity.md gives the method."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.wire.rank_config import PROBE_CLIP_LIMIT, PROBE_STEPS, RankConfig
from bench.worker import stream
from bench.worker.faults import TaskError
from bench.worker.protocol import Runner, Workload

_TIMES_THE_LIMIT = 8
"""How far beyond the clipping limit the last step aims. Gradient norms vary from step to step."""
_SUM_TOLERANCE = 1e-3


def check_loss_is_a_sum(
    model: Any, forward: Callable[..., Any], workload: Workload, config: RankConfig
) -> None:
    """Hold the task's loss for two samples against the sum of its losses for each alone.

    A loss that is a mean would weigh samples by the size of their micro-batch, on every stack
    alike, so no comparison of two arms would show it.
    """
    indices = np.arange(2) % len(workload)
    width = int(workload.lengths(indices).max())

    def loss(part: Any) -> float:
        batch = stream.collate(workload, part, config, width=width)
        batch = stream.to_device(batch, torch.device(config.device))
        return float(workload.loss(forward(**batch.inputs), batch))

    model.eval()
    with torch.no_grad():
        together, apart = loss(indices), loss(indices[:1]) + loss(indices[1:])
    model.train()
    if abs(together - apart) > _SUM_TOLERANCE * max(abs(together), abs(apart)):
        raise TaskError(
            f"The loss of the task {config.job['task']} is not a sum over its batch: two samples "
            f"give {together:.4g} together and {apart:.4g} one at a time. bench divides by the "
            'whole step\'s weight itself, so make `loss` return the sum, as reduction="sum" does.'
        )


class Probe:
    """Measures each step's update and the gradient behind it. All ranks call it together."""

    def __init__(self, runner: Runner, model: Any, max_grad_norm: float) -> None:
        self._runner, self._limit = runner, min(max_grad_norm, PROBE_CLIP_LIMIT)
        self._norms: list[float] = []
        self._second_moments: dict[str, float] = {}
        frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
        # Only rank 0 pays for a copy, unless the stack shards: then the ranks share it out.
        keepers, weights = runner.place.size if runner.shards_state else 1, runner.weights()
        self._sizes: dict[str, int] = {}
        self._weights: dict[str, torch.Tensor] = {}
        for name in (name for name in weights if name not in frozen):
            whole = weights[name].detach()
            self._sizes[name] = whole.numel()
            if runner.place.rank < keepers:
                self._weights[name] = self._own(whole).to("cpu", torch.float32, copy=True)

    def _own(self, whole: torch.Tensor) -> torch.Tensor:
        place, flat = self._runner.place, whole.detach().flatten()
        return flat.tensor_split(place.size)[place.rank] if self._runner.shards_state else flat

    def loss_factor(self, step: int) -> float:
        """The last step enlarges its loss until the gradient must be clipped."""
        smallest = min(self._norms, default=0)
        if step < PROBE_STEPS or not smallest:
            return 1.0
        return max(1.0, _TIMES_THE_LIMIT * self._limit / smallest)

    def update_norm(self) -> float | None:
        """The length of the change since the last call, in the weights that this rank copied."""
        weights, squares = self._runner.weights(), 0.0
        for name, before in self._weights.items():
            after = self._own(weights[name]).cpu()
            squares += float(before.sub_(after).square_().sum())
            before.copy_(after)
        return squares**0.5 if self._weights else None

    def received_norms(self, gradient_norm: float) -> dict[str, float] | None:
        """The norm of the gradient that the optimizer was given for each parameter.

        It is read back from the running mean of squared gradients that Adam and Adafactor keep,
        which works however a stack shards, unscales or clips the gradient on its way there.
        """
        if not math.isfinite(gradient_norm):  # loss scaling has skipped the update
            return None
        self._norms.append(gradient_norm)
        try:
            now = self._sum_second_moments()
            settings = self._runner.optimizer.param_groups[0]
            adafactor_decay = 1 - len(self._norms) ** settings.get("decay_rate", 0)
            decay = settings["betas"][1] if "betas" in settings else adafactor_decay
        except Exception:  # a runner need not show its optimizer's state; parity then says so
            return None
        before, self._second_moments = self._second_moments, now
        squares = {name: (now[name] - decay * before.get(name, 0)) / (1 - decay) for name in now}
        return {name: float(f"{max(s, 0) ** 0.5:.5g}") for name, s in squares.items()} or None

    def _sum_second_moments(self) -> dict[str, float]:
        sums = {}
        for name, key, value in self._runner.optimizer_state():
            is_wanted = self._runner.place.rank == 0 and name in self._sizes
            if is_wanted and key in ("exp_avg_sq", "exp_avg_sq_row"):
                # Adafactor keeps only the mean of each row of a matrix.
                columns = self._sizes[name] / value.numel()
                parts = value.detach().flatten().split(2**22)
                sums[name] = columns * sum(float(part.double().sum()) for part in parts)
        return sums
