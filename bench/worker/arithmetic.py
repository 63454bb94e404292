"""Counts the operations in the matrix products of a training step."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from bench.wire.architectures import is_plain_decoder, is_plain_encoder

LINEAR_LAYERS = (torch.nn.Linear, Conv1D)
"""GPT-2's Conv1D is a linear layer with a transposed weight."""


@dataclass(frozen=True)
class Arithmetic:
    """A sample of n tokens takes `per_token * n + per_pair * n * n` operations to train on."""

    per_token: int
    per_pair: int
    per_scored_token: int = 0
    """A language model's output layer is needed only for the tokens that have a loss."""


def arithmetic(model: Any) -> Arithmetic | None:
    """A multiply-add is two operations. A layer does its product forward, again for its input's
    gradient, and a third time for its weight's gradient unless the weight is frozen."""
    config = model.config
    if not (is_plain_encoder(config.to_dict()) or is_plain_decoder(config.to_dict())):
        return None
    costs = {
        layer: (6 if layer.weight.requires_grad else 4) * layer.weight.numel()
        for layer in model.modules()
        if isinstance(layer, LINEAR_LAYERS)
    }
    output = costs.pop(model.get_output_embeddings(), 0)
    width = config.num_attention_heads * (getattr(config, "head_dim", None) or 0)
    per_pair = 12 * config.num_hidden_layers * (width or config.hidden_size)
    return Arithmetic(sum(costs.values()), per_pair, output)
