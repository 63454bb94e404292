"""Spares the plain BERT-style encoders a check of their attention mask that stalls a GPU."""

from typing import Any

import transformers

from bench.wire.architectures import is_plain_encoder

IS_TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5


def spare_mask_check(model: Any) -> None:
    """Hand the model its attention mask ready-made.

    Given a flat one it asks whether there is any padding, and on a GPU the answer makes the host
    wait for all queued work, once in every micro-batch. transformers 4 takes no ready mask.
    """
    is_sdpa = model.config._attn_implementation == "sdpa"
    if IS_TRANSFORMERS_5 and is_sdpa and is_plain_encoder(model.config.to_dict()):
        model.register_forward_pre_hook(_ready_mask, with_kwargs=True)


def _ready_mask(_: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    flat = named["attention_mask"]
    mask = flat.bool()[:, None, None, :].expand(-1, 1, flat.shape[1], -1)
    return arguments, named | {"attention_mask": mask}
