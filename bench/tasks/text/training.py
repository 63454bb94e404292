"""Runs a text task inside a rank: builds its batches and calls its loss and prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bench.tasks.own import TextTask, load_class
from bench.tasks.text.examples import Examples, Integers
from bench.worker.protocol import Batch


class TextWorkload(Examples):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(folder)
        self._pad_id = int((folder / "pad_id").read_text())
        self._task: TextTask = load_class(settings["task_class"])(settings)

    def collate(self, indices: Integers, width: int) -> Batch:
        inputs = Batch.from_numpy(self.inputs(indices, width, self._pad_id), {}).inputs
        return Batch(inputs, {"labels": torch.from_numpy(self.labels(indices, width))})

    def loss(self, outputs: Any, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self._task.loss(outputs, batch)
        return loss

    def predict(self, outputs: Any, batch: Batch, indices: Integers) -> NDArray[Any]:
        values = self._task.predict(outputs, batch).cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
        if values.shape[:1] != indices.shape:
            raise ValueError(f"the task predicted {values.shape} for {len(indices)} examples")
        rows = np.empty(len(indices), [("index", "i8"), ("value", values.dtype, values.shape[1:])])
        rows["index"], rows["value"] = indices, values
        return rows
