"""Save the weights that every arm starts from, with the tokenizer beside them."""

from __future__ import annotations

import json
import pkgutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


def save(model_dir: str, workload: str, seed: int, output: str) -> None:
    model_class = getattr(transformers, pkgutil.resolve_name(workload).model_class)
    model, report = model_class.from_pretrained(model_dir, output_loading_info=True)
    # Through numpy's frozen streams, so that a seed gives the same head under any library version.
    rng = np.random.RandomState(divmod(seed, 2**32))
    deviation = getattr(model.config, "initializer_range", 0.02)
    for name, parameter in sorted(model.float().named_parameters()):
        if name in report["missing_keys"] and parameter.ndim > 1:
            parameter.data.copy_(torch.from_numpy(rng.normal(0, deviation, parameter.shape)))
    model.save_pretrained(output)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    tokenizer.backend_tokenizer.save(str(Path(output, "tokenizer.json")))
    facts = {
        "pad_id": tokenizer.pad_token_id,
        "has_token_types": getattr(model.config, "type_vocab_size", 0) > 1,
        "max_length": _max_length(model),
    }
    Path(output, "facts.json").write_text(json.dumps(facts))


def _max_length(model: Any) -> int | None:
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return None
    # RoBERTa counts positions from just after its padding index.
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
