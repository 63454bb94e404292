"""Stores a text task's examples as flat arrays, which every rank memory-maps."""

import hashlib
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.tasks.own import IGNORED, Example

LAYOUT_VERSION = 1
Integers = NDArray[np.int64]


def write_examples(examples: Iterable[Example], max_length: int, folder: Path) -> None:
    """Write the examples into `folder`. Raise ValueError for one that cannot be trained on."""
    columns: dict[str, Any] = {name: array("i") for name in ("ids", "types", "token_labels")}
    columns |= {"starts": array("q", [0]), "weights": array("d"), "labels": []}
    forms = set()
    for number, example in enumerate(examples, 1):
        length, per_token = len(example.input_ids), np.ndim(example.label) > 0
        has_types = example.token_type_ids is not None
        forms.add((per_token, has_types))
        if not 0 < length <= max_length:
            raise ValueError(
                f"example {number} has {length} tokens, and max_length is {max_length}"
            )
        if len(forms) > 1:
            raise ValueError(
                f"example {number} has other kinds of label or token type than the first"
            )
        if not 0 < example.weight < np.inf:
            raise ValueError(f"example {number} has the weight {example.weight}, not one above 0")
        columns["ids"].extend(example.input_ids)
        columns["starts"].append(len(columns["ids"]))
        columns["weights"].append(example.weight)
        if example.token_type_ids is not None:
            columns["types"].extend(example.token_type_ids)
        if per_token:
            columns["token_labels"].extend(example.label)
        else:
            columns["labels"].append(example.label)
        for name, used in (("token_labels", per_token), ("types", has_types)):
            if used and len(columns[name]) != len(columns["ids"]):
                raise ValueError(f"example {number} has more or fewer {name} than tokens")
    if not forms:
        raise ValueError("there are no examples")
    if np.asarray(columns["labels"]).dtype.kind not in "biuf":
        raise ValueError("a label is not a number")
    folder.mkdir()
    for name, values in columns.items():
        if len(values):
            np.save(folder / f"{name}.npy", np.asarray(values))


class Examples:
    """Reads the arrays that `write_examples` wrote."""

    def __init__(self, folder: Path) -> None:
        self._arrays = {path.stem: np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}
        self._starts = self._arrays["starts"]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def digest(self) -> str:
        """Hashes the tokens and labels, which are the same however their file was saved."""
        digest = hashlib.sha256()
        for name in sorted(self._arrays):
            digest.update(self._arrays[name].data)
        return digest.hexdigest()[:16]

    def lengths(self, indices: Integers) -> Integers:
        return np.asarray(self._starts[indices + 1] - self._starts[indices])

    def weight(self, indices: Integers) -> float:
        return float(self._arrays["weights"][indices].sum())

    def inputs(self, indices: Integers, width: int, pad_id: int) -> dict[str, NDArray[Any]]:
        inputs = {
            "input_ids": self._padded("ids", indices, width, pad_id),
            "attention_mask": np.arange(width) < self.lengths(indices)[:, None],
        }
        if "types" in self._arrays:
            inputs["token_type_ids"] = self._padded("types", indices, width, 0)
        return inputs

    def labels(self, indices: Integers, width: int) -> NDArray[Any]:
        if "token_labels" in self._arrays:
            return self._padded("token_labels", indices, width, IGNORED)
        labels = np.asarray(self._arrays["labels"][indices])
        return labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)

    def all_labels(self) -> list[Any]:
        if "token_labels" in self._arrays:
            return [x.tolist() for x in np.split(self._arrays["token_labels"], self._starts[1:-1])]
        return list(self._arrays["labels"].tolist())

    def _padded(self, name: str, indices: Integers, width: int, filler: int) -> Integers:
        positions = self._starts[indices][:, None] + np.arange(width)
        real = positions < self._starts[indices + 1][:, None]
        return np.where(real, self._arrays[name][positions * real], filler).astype(np.int64)
