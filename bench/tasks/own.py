"""What a user's own task is written against. docs/tasks.md is its manual.

This module is loaded in bench and in every rank, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

IGNORED = -100
"""The label of padding, which torch's cross-entropy passes over."""


@dataclass(frozen=True)
class Example:
    input_ids: Sequence[int]
    label: int | float | Sequence[int] = 0
    """One for the example, or one per token. A batch has them as `targets["labels"]`."""
    token_type_ids: Sequence[int] | None = None
    weight: float = 1.0
    """A step's summed loss is divided by the sum of these."""


class TextTask(ABC):
    model_class: ClassVar[str]
    """The name of a transformers auto class."""

    scores: ClassVar[Mapping[str, Literal["higher", "lower"]]]
    """Each score's name and which way is better. The first is the headline."""

    keys: ClassVar[Mapping[str, bool | int | float | str]] = {}
    """The task's own job keys, with their defaults."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.job = job

    def model_settings(self) -> dict[str, Any]:
        """Changes to the model's configuration, such as `num_labels`."""
        return {}

    @abstractmethod
    def examples(self, path: Path, tokenizer: Any) -> Iterable[Example]:
        """Read a data file. `tokenizer` is a `tokenizers.Tokenizer` that neither pads nor cuts."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Any) -> Any:
        """Summed over the batch, and independent of its padding."""

    @abstractmethod
    def predict(self, outputs: Any, batch: Any) -> Any:
        """A tensor with one row per example, of a shape that does not depend on the batch."""

    @abstractmethod
    def score(self, predictions: Any, labels: Sequence[Any]) -> Mapping[str, float]:
        """From all rows of `predict` as a numpy array, and the labels, both in the file's order."""

    def shown(self, predictions: Any) -> list[Any]:
        """What predictions.json holds."""
        return list(predictions.tolist())


def task_file(reference: str) -> Path | None:
    """Of a reference like `file.py:Class`."""
    name = reference.rpartition(":")[0]
    return Path(name) if name.endswith(".py") else None


def load_class(reference: str) -> Any:
    """From `module:Class` or `file.py:Class`."""
    if not (path := task_file(reference)):
        return pkgutil.resolve_name(reference)
    name = f"_bench_task_{abs(hash((path, path.read_bytes())))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look for it there
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return getattr(sys.modules[name], reference.rpartition(":")[2])
