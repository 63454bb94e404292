"""Runs SQuAD inside a rank: builds the batches, computes the loss and decodes the logits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from bench.tasks.squad.decoding import best_spans
from bench.tasks.squad.windows import Integers, Windows
from bench.worker.protocol import Batch


class SquadWorkload(Windows):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(folder)
        self._settings = settings

    def weight(self, indices: Integers) -> float:
        return len(indices)

    def collate(self, indices: Integers, width: int) -> Batch:
        positions = np.arange(width)
        real = positions < self.lengths(indices)[:, None]
        inputs = {"input_ids": self.input_ids(indices, width), "attention_mask": real}
        if self.template.context_type:
            in_context = real & (positions >= self.context_starts(indices)[:, None])
            inputs["token_type_ids"] = in_context * self.template.context_type
        rows = self.rows[indices]
        return Batch.from_numpy(inputs, {"start": rows["start"], "end": rows["end"]})

    def loss(self, outputs: Any, batch: Batch) -> torch.Tensor:
        # The model's own loss counts padding in its softmax, so it would change with the width.
        padding = batch.inputs["attention_mask"] == 0
        start, end = (
            cross_entropy(logits.float().masked_fill(padding, -torch.inf), target, reduction="sum")
            for logits, target in (
                (outputs.start_logits, batch.targets["start"]),
                (outputs.end_logits, batch.targets["end"]),
            )
        )
        return (start + end) / 2

    def predict(self, outputs: Any, batch: Batch, indices: Integers) -> NDArray[Any]:
        start, end = (x.float().cpu().numpy() for x in (outputs.start_logits, outputs.end_logits))
        n_best, longest = self._settings["n_best"], self._settings["max_answer_length"]
        return best_spans(self, indices, (start, end), n_best, longest)
