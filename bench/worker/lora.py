"""Adds peft's LoRA adapters to a model, and merges them into its weights for export."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from bench.worker.arithmetic import LINEAR_LAYERS
from bench.worker.faults import TaskError

_BASE, _DOWN, _UP = ".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight"


def targets(model: Any, wanted: str) -> list[str]:
    """Names the linear layers of the model's body that `lora_targets` selects."""
    body = set(model.base_model.modules())
    layers = [n for n, m in model.named_modules() if m in body and isinstance(m, LINEAR_LAYERS)]
    if wanted == "all-linear":
        return layers
    endings = [f".{name.strip()}" for name in wanted.split(",")]
    if unknown := [end[1:] for end in endings if not any(name.endswith(end) for name in layers)]:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise TaskError(
            f"lora_targets: there is no linear layer named {unknown[0]!r}. Choose from {known}."
        )
    return [name for name in layers if name.endswith(tuple(endings))]


def add_adapters(model: Any, job: Mapping[str, Any]) -> None:
    """Freezes all but the adapters and a task's own head, as peft does for such a task."""
    import peft

    names, output = targets(model, job["lora_targets"]), model.get_output_embeddings()
    frozen = {*model.base_model.parameters(), *(output.parameters() if output else ())}
    head = [parameter for parameter in model.parameters() if parameter not in frozen]
    config = peft.LoraConfig(
        r=job["lora_rank"],
        lora_alpha=job["lora_alpha"],
        target_modules=names,
        fan_in_fan_out=not isinstance(model.get_submodule(names[0]), torch.nn.Linear),
    )
    peft.inject_adapter_in_model(config, model)
    for parameter in head:
        parameter.requires_grad_()
    # This is peft's distribution, but numpy's streams are the same under any library version.
    rng = np.random.RandomState(divmod(job["seed"], 2**32))
    for name, parameter in sorted(model.named_parameters()):
        if name.endswith(_DOWN):
            bound = parameter.shape[1] ** -0.5
            parameter.data.copy_(torch.from_numpy(rng.uniform(-bound, bound, parameter.shape)))


def merged(weights: Mapping[str, torch.Tensor], model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the weights as a model without adapters has them. All ranks call this together."""
    for name in weights:
        if name.endswith(_BASE):
            path = name.removesuffix(_BASE)
            layer = model.get_submodule(path)
            change = weights[path + _UP] @ weights[path + _DOWN] * layer.scaling["default"]
            yield f"{path}.weight", weights[name] + (change.T if layer.fan_in_fan_out else change)
        elif not name.endswith((_DOWN, _UP)):
            yield name.replace(".base_layer.", "."), weights[name]
