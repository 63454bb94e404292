"""Save the weights that every arm starts from, with the tokenizer beside them."""

import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

_POSITION_TABLES = tuple(
    f"{name}.weight"
    for name in ("wpe", "embed_positions", "positions_embed", "position_embeddings")
)


def save(
    model_dir: str,
    model_class: str,
    settings: dict[str, Any],
    seed: int,
    output: str,
    pretrained: bool = True,
) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    config = _config(model_dir, settings, tokenizer)
    torch.manual_seed(seed)  # for whatever is new and has only one dimension
    kind = getattr(transformers, model_class)
    if pretrained:
        model, report = kind.from_pretrained(
            model_dir,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=bool(settings),
        )
        resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        new = {*report["missing_keys"], *resized}
    else:
        # An Auto class has `from_config`, and one architecture's class is called directly.
        model = getattr(kind, "from_config", kind)(config)
        new = {name for name, _ in model.named_parameters()}
    # numpy's streams are frozen, so a seed gives the same matrices under any library version.
    rng = np.random.RandomState(divmod(seed, 2**32))
    deviation = getattr(model.config, "initializer_range", 0.02)
    for name, parameter in sorted(model.float().named_parameters()):
        if name in new and parameter.ndim > 1:
            parameter.data.copy_(torch.from_numpy(rng.normal(0, deviation, parameter.shape)))
    _reorder_classes(model, transformers.AutoConfig.from_pretrained(model_dir).id2label)
    # A stack that shards frees each file's pages as soon as it has taken its part of them.
    model.save_pretrained(output, max_shard_size="256MB")
    tokenizer.backend_tokenizer.save(str(Path(output, "tokenizer.json")))
    facts = {
        "pad_id": config.pad_token_id,
        "parameters": [name for name, _ in model.named_parameters()],
        "has_token_types": getattr(model.config, "type_vocab_size", 0) > 1,
        "max_length": _max_length(model),
    }
    if model_class == "AutoModelForCausalLM":
        special = tokenizer.special_tokens_map.items()
        facts |= {
            "chat_template": tokenizer.chat_template and tokenizer.get_chat_template(),
            "special_tokens": {name: token for name, token in special if isinstance(token, str)},
            "selects_logits": "logits_to_keep" in inspect.signature(model.forward).parameters,
        }
    Path(output, "facts.json").write_text(json.dumps(facts))


def _config(model_dir: str, settings: dict[str, Any], tokenizer: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(model_dir)
    if isinstance(names := settings.get("id2label"), list):  # JSON has no numbers as keys
        settings["id2label"] = dict(enumerate(names))
        settings["label2id"] = {name: number for number, name in enumerate(names)}
    # A decoder that classifies finds the end of a text by the padding that batches have.
    candidates = (
        tokenizer.pad_token_id,
        getattr(config, "pad_token_id", None),
        tokenizer.eos_token_id,
    )
    config.pad_token_id = next((each for each in candidates if each is not None), None)
    config.update(settings)
    return config


def _reorder_classes(model: Any, earlier: dict[int, str]) -> None:
    """A head that was trained on these very classes may have them in another order."""
    old, new = (
        [str(name).lower() for _, name in sorted(names.items())]
        for names in (earlier, model.config.id2label)
    )
    if old != new and sorted(old) == sorted(new):
        *_, head = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
        for parameter in head.parameters():
            parameter.data = parameter.data[[old.index(name) for name in new]]


def _max_length(model: Any) -> int | None:
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        # Relative and rotary positions have no end, whatever the configuration says.
        learned = any(name.endswith(_POSITION_TABLES) for name, _ in model.named_parameters())
        return getattr(model.config, "max_position_embeddings", None) if learned else None
    # RoBERTa counts positions from just after its padding index.
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
