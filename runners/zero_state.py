"""Reads and writes whole tensors that ZeRO keeps as flat slices. All ranks must call together."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bench.worker.place import Place
from bench.worker.tensors import OnDemand

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroState:
    def __init__(self, model: torch.nn.Module, zero: Any, place: Place) -> None:
        from deepspeed import utils

        self._utils, self._zero, self._place = utils, zero, place
        self._all: dict[str, Any] = dict(model.named_parameters())
        self._parameters = {name: each for name, each in self._all.items() if each.requires_grad}
        self._stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")

    def weights(self) -> Mapping[str, torch.Tensor]:
        """Return the fp32 master copy of the weights. Frozen ones have no copy but their own."""
        return OnDemand(self._all, self._weight)

    def _weight(self, name: str) -> Any:
        from deepspeed.runtime.zero import GatheredParameters

        if name in self._parameters:
            return self._utils.safe_get_full_fp32_param(self._all[name]).cpu()
        with GatheredParameters(self._all[name]):
            return self._all[name].detach().to("cpu", torch.float32, copy=True)

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, whole in weights.items():
            if hasattr(parameter := self._parameters[name], "ds_id"):
                self._utils.safe_set_local_fp32_param(parameter, self._slice(whole))
            else:
                self._utils.safe_set_full_fp32_param(parameter, whole)

    def export(self) -> Iterator[tuple[str, str, Any]]:
        if not self._zero.optimizer.state:  # in fp16, every step so far may have been skipped
            self._create(torch.zeros(()))
        self._link()
        step = next(iter(self._zero.optimizer.state.values()))["step"]
        for name, parameter in self._parameters.items():
            yield name, "step", step.cpu().clone()
            for key in _MOMENTS:
                yield name, key, self._utils.safe_get_full_optimizer_state(parameter, key).cpu()

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._create(next(iter(state.values()))["step"])
        self._link()
        for name, parameter in self._parameters.items():
            saved = state[name]
            for key in _MOMENTS:
                if self._stage_3:
                    own = self._slice(saved[key])
                    self._utils.safe_set_local_optimizer_state(parameter, own, key)
                else:
                    self._utils.safe_set_full_optimizer_state(parameter, saved[key], key)

    def _create(self, step: torch.Tensor) -> None:
        """Create the state for ZeRO to access, which AdamW would do only in its first step."""
        zero = self._zero
        fused = zero.optimizer.defaults["fused"]
        for flat in (
            zero.fp32_partitioned_groups_flat
            if self._stage_3
            else zero.single_partition_of_fp32_groups
        ):
            moments = {key: torch.zeros_like(flat) for key in _MOMENTS}
            count = step.to(flat.device if fused else "cpu", copy=True)
            zero.optimizer.state[flat] = {"step": count, **moments}

    def _link(self) -> None:
        """Relink parameters to their state. Stages 1 and 2 link when only one group has any."""
        if hasattr(self._zero, "_hp_optimizer_states_linked"):
            self._zero._hp_optimizer_states_linked = False
            self._zero._lazy_init_hp_params_optimizer_state()

    def _slice(self, whole: torch.Tensor) -> torch.Tensor:
        """Cut out this rank's slice. Stage 3's own setter does not pad a tensor of uneven size."""
        padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % self._place.size))
        return padded.chunk(self._place.size)[self._place.rank]
