"""What bench knows about the plain BERT-style encoders. Other models do without it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import transformers

_PLAIN = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}


@dataclass(frozen=True)
class Arithmetic:
    """A sample of n tokens takes `per_token * n + per_pair * n * n` operations to train on."""

    per_token: int
    per_pair: int


def arithmetic(model: Any) -> Arithmetic | None:
    """Counts matrix products: two operations per multiply-add forward, and four backward."""
    if not _is_plain(model.config):
        return None
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    return Arithmetic(6 * weights, 12 * model.config.num_hidden_layers * model.config.hidden_size)


def spare_mask_check(model: Any) -> None:
    """Hand the model its attention mask ready-made.

    Given a flat one it asks whether there is any padding, and on a GPU the answer makes the host
    wait for all queued work, once in every micro-batch. transformers 4 takes no ready mask.
    """
    takes_ready_mask = int(transformers.__version__.split(".")[0]) >= 5
    if takes_ready_mask and _is_plain(model.config) and model.config._attn_implementation == "sdpa":
        model.register_forward_pre_hook(_ready_mask, with_kwargs=True)


def _is_plain(config: Any) -> bool:
    return config.model_type in _PLAIN and not getattr(config, "is_decoder", False)


def _ready_mask(_: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    flat = named["attention_mask"]
    mask = flat.bool()[:, None, None, :].expand(-1, 1, flat.shape[1], -1)
    return arguments, named | {"attention_mask": mask}
