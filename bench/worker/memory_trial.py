"""Measure the memory that training takes at several micro-batch sizes, for `micro_batch=auto`."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from bench.worker import packing, recipe
from bench.worker.faults import is_out_of_memory
from bench.worker.peak_memory import PeakMemory
from bench.worker.tensors import DTYPES


def measure(
    config: dict[str, Any],
    model_class: str,
    job: dict[str, Any],
    sizes: list[int],
    limit_bytes: int,
    device_name: str,
) -> dict[str, Any]:
    """Returns the fields of `bench.planning.micro_batch.Trial`, for as many of the rising `sizes`
    as stay within the limit.

    The model has random weights, so nothing is downloaded. Every sample has the job's full length.
    Parameters of one shape share their memory, so that even a model that must be sharded fits.
    """
    device, weights, gradients = torch.device(device_name), _OnePerShape(), _OnePerShape()
    config = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}

    def share(module: Any, name: str, parameter: torch.nn.Parameter) -> None:
        parameter.data = weights.like(parameter)

    with device, register_module_parameter_registration_hook(share):
        model = getattr(transformers, model_class).from_config(
            recipe.with_dropout(transformers.AutoConfig.for_model(**config), job),
            attn_implementation=recipe.attention(job),
        )
        recipe.apply_settings(model.train(), job | {"compile": False})
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = gradients.like(parameter)
    held_bytes = weights.bytes + gradients.bytes
    pass_bytes: list[int] = []
    try:
        for peak in _peaks(model, job, sizes, device):
            if peak > limit_bytes:
                break
            pass_bytes.append(peak - held_bytes)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return {
        "pass_bytes": pass_bytes,
        "weights_bytes": sum(4 * parameter.numel() for parameter in model.parameters()),
        "trained_bytes": sum(4 * parameter.numel() for parameter in trained),
        "layer_bytes": held_bytes,
    }


class _OnePerShape:
    def __init__(self) -> None:
        self._tensors: dict[torch.Size, torch.Tensor] = {}

    def like(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.shape not in self._tensors:
            self._tensors[parameter.shape] = torch.zeros_like(parameter, dtype=torch.float32)
        return self._tensors[parameter.shape].detach()

    @property
    def bytes(self) -> int:
        return sum(4 * each.numel() for each in self._tensors.values())


def _peaks(
    model: Any, job: dict[str, Any], sizes: list[int], device: torch.device
) -> Iterator[int]:
    memory = PeakMemory(device)
    for size in sizes:
        memory.reset()
        _forward_and_backward(model, job, size, device)
        found = memory.read()
        yield found["gpu_reserved_bytes"] or found["host_bytes"] or 0


def _forward_and_backward(model: Any, job: dict[str, Any], size: int, device: torch.device) -> None:
    pad_id = getattr(model.config, "pad_token_id", None)
    model.config.pad_token_id = pad_id or 0  # a decoder that classifies refuses a batch without one
    ids = torch.full((size, job["max_length"]), model.config.pad_token_id + 1, device=device)
    mask = torch.ones_like(ids)
    mask[0, -1] = 0  # attention takes other kernels when nothing is padded
    inputs = {"input_ids": ids, "attention_mask": mask}
    if job["padding"] == "packed":
        packed = packing.inputs(mask.sum(1).cpu().numpy(), job["max_length"])
        inputs |= {name: tensor.to(device) for name, tensor in packed.items()}
    low = job["precision"] != "fp32"
    with torch.autocast(device.type, DTYPES[job["precision"]] if low else None, low):
        outputs = model(**inputs)
    logits = [each for each in outputs.values() if getattr(each, "requires_grad", False)]
    torch.stack([each.float().log_softmax(-1).mean() for each in logits]).sum().backward()
