import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.tasks.own import Example, TextTask


class CausalLM(TextTask):
    """Predict each next token of a text file that has one document per line."""

    model_class = "AutoModelForCausalLM"
    scores = {"perplexity": "lower"}
    keys = {"min_tokens": 2}

    def model_settings(self) -> dict[str, Any]:
        return {"use_cache": False}

    def examples(self, path: Path, tokenizer: Any) -> Iterator[Example]:
        for line in path.read_text(encoding="utf-8-sig").splitlines():
            ids = tokenizer.encode(line).ids[: self.job["max_length"]]
            if len(ids) >= self.job["min_tokens"]:
                # The weight makes the step's loss a mean over tokens, however ranks share them.
                yield Example(ids, label=ids, weight=len(ids) - 1)

    def loss(self, outputs: Any, batch: Any) -> torch.Tensor:
        return self.predict(outputs, batch).sum()

    def predict(self, outputs: Any, batch: Any) -> torch.Tensor:
        """Each document's summed loss. Padding has the label -100, which counts for nothing."""
        logits, labels = outputs.logits[:, :-1].float(), batch.targets["labels"][:, 1:]
        each = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return each.sum(1)

    def score(self, predictions: Any, labels: Sequence[Any]) -> dict[str, float]:
        return {"perplexity": math.exp(predictions.sum() / sum(len(ids) - 1 for ids in labels))}
