"""Runs the task inside a rank: builds the batches and computes the loss of the scored tokens."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bench.tasks.own import IGNORED
from bench.tasks.text.examples import Examples, Integers
from bench.worker.masks import IS_TRANSFORMERS_5
from bench.worker.protocol import Batch


class CausalLmWorkload(Examples):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(folder)
        facts = json.loads((folder / "facts.json").read_text())
        self._pad_id = facts["pad_id"]
        # A model that is compiled as a whole would be compiled again for other selections.
        whole_graph = settings["compile"] and settings["padding"] != "packed"
        self._shows_labels = settings.get("shows_labels", False)
        """The observer can only follow labels that reach the loss function row by row."""
        can_select = facts["selects_logits"] and IS_TRANSFORMERS_5
        self._selects_logits = can_select and not (whole_graph or self._shows_labels)

    def collate(self, indices: Integers, width: int) -> Batch:
        """Where it can, the model computes logits only at the positions that some sample scores."""
        inputs, following = (
            self.inputs(indices, width, self._pad_id),
            self.labels(indices, width)[:, 1:],
        )
        if self._selects_logits:
            inputs["logits_to_keep"] = np.flatnonzero((following != IGNORED).any(0))
            following = following[:, inputs["logits_to_keep"]]
        samples, positions = np.nonzero(following != IGNORED)
        targets = {"sample": samples, "position": positions, "token": following[samples, positions]}
        batch = Batch.from_numpy(inputs, {"rows": following} if self._shows_labels else targets)
        return Batch(batch.inputs, batch.targets, scored_tokens=len(samples))

    def loss(self, outputs: Any, batch: Batch) -> torch.Tensor:
        if self._shows_labels:
            logits, labels = outputs.logits[:, :-1].flatten(0, 1), batch.targets["rows"].flatten()
            return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
        return _token_losses(outputs, batch).sum()

    def predict(self, outputs: Any, batch: Batch, indices: Integers) -> NDArray[Any]:
        """Keeps only each sample's summed loss, so that no logits outlive their micro-batch."""
        samples, losses = batch.targets["sample"].cpu(), _token_losses(outputs, batch).cpu()
        rows = np.empty(len(indices), [("index", "i8"), ("loss", "f8"), ("tokens", "i8")])
        rows["index"], rows["tokens"] = indices, np.bincount(samples)
        rows["loss"] = np.bincount(samples, losses)
        return rows


def _token_losses(outputs: Any, batch: Batch) -> torch.Tensor:
    logits = outputs.logits[batch.targets["sample"], batch.targets["position"]].float()
    return torch.nn.functional.cross_entropy(logits, batch.targets["token"], reduction="none")
