"""The job's model, optimizer and schedule."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from bench.wire.rank_config import RankConfig
from bench.worker import lora, packing
from bench.worker.masks import spare_mask_check

_DROPOUT_KEYS = ("dropout", "dropout_prob", "dropout_rate", "pdrop", "layerdrop")


def load_model(config: RankConfig, leave_mapped: bool = False) -> torch.nn.Module:
    """`leave_mapped` leaves the weights in their files, for a stack to take its part of each."""
    model_config = transformers.AutoConfig.from_pretrained(config.initial_state)
    model, report = getattr(transformers, config.model_class).from_pretrained(
        config.initial_state,
        config=with_dropout(model_config, config.job),
        output_loading_info=True,
        attn_implementation=attention(config.job),
    )
    if report["missing_keys"]:
        raise RuntimeError(
            f"transformers {transformers.__version__} finds no saved value for "
            f"{sorted(report['missing_keys'])[:3]}, so this arm would start from other weights"
        )
    for parameter in () if leave_mapped else model.parameters():
        # A mapped weight has whatever alignment its file gives it, which can slow a product down.
        parameter.data = parameter.data.to(config.device, torch.float32, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(config.device)
    apply_settings(model, config.job)
    trainable: torch.nn.Module = model.train()
    return trainable


def with_dropout(config: Any, job: Mapping[str, Any]) -> Any:
    for key, value in config.to_dict().items():
        # None means "as the other layers", and 0 that the architecture has no such layer.
        if key.endswith(_DROPOUT_KEYS) and type(value) is float and value > 0:
            setattr(config, key, job["dropout"])
    return config


def attention(job: Mapping[str, Any]) -> str | None:
    """Given None, transformers takes sdpa where the model has it."""
    return None if job["attention"] == "default" else str(job["attention"])


def apply_settings(model: Any, job: Mapping[str, Any]) -> None:
    if job["lora_rank"]:
        lora.add_adapters(model, job)
    if job["padding"] == "packed":
        packing.enable(model, job["max_length"], job["compile"])
    spare_mask_check(model)
    if job["gradient_checkpointing"]:
        # The re-entrant kind runs a backward pass of its own, which DDP takes for a second one.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job["compile"] and job["padding"] != "packed":
        model.compile(dynamic=job["padding"] == "longest")


def make_optimizer(model: torch.nn.Module, job: Mapping[str, Any]) -> torch.optim.Optimizer:
    groups, rate = _parameter_groups(model, job), job["learning_rate"]
    if job["optimizer"] == "adafactor":
        # As the Trainer sets it up: the schedule gives the rate, not Adafactor's own rule.
        adafactor: torch.optim.Optimizer = transformers.Adafactor(
            groups, lr=rate, scale_parameter=False, relative_step=False
        )
        return adafactor
    return torch.optim.AdamW(
        groups,
        lr=rate,
        betas=(job["adam_beta1"], job["adam_beta2"]),
        eps=job["adam_epsilon"],
        fused=job["fused_optimizer"] or None,  # False would also turn off a GPU's foreach kernels
    )


def _parameter_groups(model: torch.nn.Module, job: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A parameter joins the first of the job's groups that matches its name, or else group 0."""
    rules: list[dict[str, Any]] = [{}, *job["parameter_groups"]]
    members: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            matches = (n for n in range(1, len(rules)) if re.search(rules[n]["pattern"], name))
            members[next(matches, 0), parameter.ndim <= 1].append(parameter)
    groups = []
    for (number, flat), parameters in sorted(members.items()):
        rate, decay = (rules[number].get(key) for key in ("learning_rate", "weight_decay"))
        # Biases and the scales of norms, which take no decay, are the one-dimensional parameters.
        decay = 0.0 if flat else job["weight_decay"] if decay is None else decay
        rate = job["learning_rate"] if rate is None else rate
        groups.append({"params": parameters, "lr": rate, "weight_decay": decay})
    return groups


def make_schedule(config: RankConfig) -> Callable[[int], float]:
    """Returns the factor on the learning rate as a function of the step, so it has no state."""
    job, total = config.job, config.schedule_steps
    if config.probe:
        # Warm-up starts at zero, and a step that changes nothing proves nothing.
        return lambda _: 1.0
    warmup = job["warmup_steps"]
    if warmup == "ratio":
        warmup = math.ceil(round(job["warmup_ratio"] * total, 9))
    name, more = {
        "constant": ("constant_with_warmup", {}),
        "cosine_with_restarts": ("cosine_with_restarts", {"num_cycles": job["schedule_cycles"]}),
        "polynomial": ("polynomial", {"power": job["schedule_power"], "lr_end": 0.0}),
    }.get(job["schedule"], (job["schedule"], {}))
    unused = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    share: Callable[[int], float] = transformers.get_scheduler(
        name, unused, warmup, total, scheduler_specific_kwargs=more
    ).lr_lambdas[0]
    return share
