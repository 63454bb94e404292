"""The task itself. It is loaded in every rank too, so it is written as a user's own would be."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from bench.errors import BenchError
from bench.tasks.classification import rows, scoring
from bench.tasks.own import Example, TextTask

_CHUNK = 2000


class Classification(TextTask):
    model_class = "AutoModelForSequenceClassification"
    scores: ClassVar[Mapping[str, Literal["higher", "lower"]]] = dict.fromkeys(
        ("matthews_correlation", "accuracy", "f1"), "higher"
    )
    keys: ClassVar[Mapping[str, str]] = dict.fromkeys(rows.COLUMN_KEYS, "auto")

    def model_settings(self) -> dict[str, Any]:
        names = self._classes()
        return {"id2label": names, "problem_type": "single_label_classification"}

    def examples(self, path: Path, tokenizer: Any) -> Iterator[Example]:
        numbers = {name: number for number, name in enumerate(self._classes())}
        tokenizer.enable_truncation(self.job["max_length"])
        tokenizer.encode_special_tokens = True  # a sentence that spells out "[SEP]" is text
        found = rows.read(path, self.job)
        for first in range(0, len(found), _CHUNK):
            chunk = found[first : first + _CHUNK]
            texts = [row.text if row.pair is None else (row.text, row.pair) for row in chunk]
            for row, tokens in zip(chunk, tokenizer.encode_batch(texts), strict=True):
                if row.label not in numbers:
                    raise BenchError(
                        f"{path} has the label {row.label!r}, and the training data only "
                        f"{', '.join(list(numbers)[:10])}. Correct it, or train on it."
                    )
                yield Example(tokens.ids, numbers[row.label], tokens.type_ids)

    def loss(self, outputs: Any, batch: Any) -> Any:
        from torch.nn.functional import cross_entropy  # only ranks import torch

        return cross_entropy(outputs.logits.float(), batch.targets["labels"], reduction="sum")

    def predict(self, outputs: Any, batch: Any) -> Any:
        return outputs.logits.argmax(-1)

    def score(self, predictions: Any, labels: Sequence[int]) -> dict[str, float]:
        return scoring.score(predictions, labels, len(self._classes()))

    def shown(self, predictions: Any) -> list[str]:
        names = self._classes()
        return [names[number] for number in predictions]

    def _classes(self) -> list[str]:
        return rows.classes(Path(self.job["data.train"]), self.job)
