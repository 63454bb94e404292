"""The model types that bench can pack, and whose operations it can count."""

from collections.abc import Mapping
from typing import Any

ENCODERS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
DECODERS = ("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3")


def is_plain_encoder(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ENCODERS and not config.get("is_decoder")


def is_plain_decoder(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in DECODERS


def packing_obstacle(config: Mapping[str, Any], max_length: int) -> str | None:
    """Says why a model with this configuration would compute something else when packed."""
    if not (is_plain_encoder(config) or is_plain_decoder(config)):
        known = ", ".join(ENCODERS + DECODERS)
        return f"its type is {config.get('model_type')}, and bench can pack only {known}"
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    if window and window < max_length:
        return f"its attention has a sliding window of {window} tokens, less than max_length"
    if config.get("position_embedding_type") not in (None, "absolute"):
        return "its positions are relative"
    return None
