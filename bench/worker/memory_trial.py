"""Measure the memory that training takes at several micro-batch sizes, for `micro_batch=auto`."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from bench.worker import packing, recipe
from bench.worker.faults import is_out_of_memory
from bench.worker.peak_memory import PeakMemory
from bench.worker.tensors import DTYPES


def peak_bytes(
    config: dict[str, Any],
    model_class: str,
    job: dict[str, Any],
    sizes: list[int],
    limit_bytes: int,
    device_name: str,
) -> list[int]:
    """Returns one rank's peak at each of the rising `sizes`, until one exceeds the limit.

    The model has random weights, so nothing is downloaded. Every sample has the job's full length.
    """
    device = torch.device(device_name)
    with device:
        model = getattr(transformers, model_class).from_config(
            recipe.with_dropout(transformers.AutoConfig.for_model(**config), job),
            attn_implementation=recipe.attention(job),
        )
    recipe.apply_settings(model.float().train(), job | {"compile": False})
    weights = sum(
        4 * parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    # Adam's two moments, the stack's copy of the gradients, and an unfused update's temporary.
    unallocated = weights * (3 if job["fused_optimizer"] else 4)
    peaks: list[int] = []
    try:
        for peak in _peaks(model, job, sizes, device):
            if peak + unallocated > limit_bytes:
                break
            peaks.append(peak + unallocated)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return peaks


def _peaks(
    model: Any, job: dict[str, Any], sizes: list[int], device: torch.device
) -> Iterator[int]:
    memory = PeakMemory(device)
    _forward_and_backward(model, job, 1, device)  # accumulation keeps the gradients in memory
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
