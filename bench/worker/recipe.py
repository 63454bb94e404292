"""The job's model, optimizer and schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from bench.worker.encoders import spare_mask_check
from bench.worker.order import Order

_DROPOUT_KEYS = ("dropout", "dropout_prob", "dropout_rate", "pdrop", "layerdrop")


def load_model(model_class: str, order: Order) -> torch.nn.Module:
    config = transformers.AutoConfig.from_pretrained(order.initial_state)
    for key, value in config.to_dict().items():
        # None means "as the other layers", and 0 that the architecture has no such layer.
        if key.endswith(_DROPOUT_KEYS) and type(value) is float and value > 0:
            setattr(config, key, order.job["dropout"])
    model, report = getattr(transformers, model_class).from_pretrained(
        order.initial_state,
        config=config,
        output_loading_info=True,
        # Left to itself, transformers takes sdpa where the model has it.
        attn_implementation=None if order.job["attention"] == "default" else order.job["attention"],
    )
    if report["missing_keys"]:
        raise RuntimeError(
            f"transformers {transformers.__version__} finds no saved value for "
            f"{sorted(report['missing_keys'])[:3]}, so this arm would start from other weights"
        )
    for parameter in model.parameters():
        # Some releases leave weights mapped from the file, at whatever alignment it has.
        parameter.data = parameter.data.to(order.device, torch.float32, copy=True)
    spare_mask_check(model)
    if order.job["gradient_checkpointing"]:
        # The re-entrant kind runs a backward pass of its own, which DDP takes for a second one.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if order.job["compile"]:
        model.compile(dynamic=order.job["padding"] == "longest")
    trainable: torch.nn.Module = model.to(order.device).train()
    return trainable


def make_optimizer(model: torch.nn.Module, job: Mapping[str, Any]) -> torch.optim.Optimizer:
    # Biases and the scales of norms, which take no decay, are the one-dimensional parameters.
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": job["weight_decay"]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ],
        lr=job["learning_rate"],
        betas=(job["adam_beta1"], job["adam_beta2"]),
        eps=job["adam_epsilon"],
        fused=job["fused_optimizer"] or None,  # False would also turn off a GPU's foreach kernels
    )


def make_schedule(optimizer: torch.optim.Optimizer, order: Order) -> Any:
    if order.probe:
        # Warm-up starts at zero, and a step that changes nothing proves nothing.
        return transformers.get_constant_schedule(optimizer)
    warmup = math.ceil(round(order.job["warmup_ratio"] * order.schedule_steps, 9))
    return transformers.get_linear_schedule_with_warmup(optimizer, warmup, order.schedule_steps)
