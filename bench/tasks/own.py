"""Defines the public interface for users' own tasks. docs/tasks.md explains how to write one.

This module is loaded in bench and in every rank, so it imports only the standard library.
"""

import importlib.util
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

IGNORED = -100
"""The label of padding, which torch's cross-entropy ignores."""


@dataclass(frozen=True)
class Example:
    input_ids: Sequence[int]
    label: int | float | Sequence[int] = 0
    """One label for the example, or one per token. A batch has them as `targets["labels"]`."""
    token_type_ids: Sequence[int] | None = None
    weight: float = 1.0
    """A step's summed loss is divided by the sum of its examples' weights."""


class TextTask(ABC):
    model_class: ClassVar[str]
    """The name of a transformers auto class."""

    scores: ClassVar[Mapping[str, Literal["higher", "lower"]]]
    """Each score's name, and the direction that is better. The first is the main score."""

    keys: ClassVar[Mapping[str, bool | int | float | str]] = {}
    """The task's own job keys, with their defaults."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.job = job

    def model_settings(self) -> dict[str, Any]:
        """Return changes to the model's configuration, such as `num_labels`."""
        return {}

    @abstractmethod
    def examples(self, path: Path, tokenizer: Any) -> Iterable[Example]:
        """Read a data file. `tokenizer` is a `tokenizers.Tokenizer` that neither pads nor cuts."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Any) -> Any:
        """Return the loss summed over the batch. It must not depend on the padding."""

    @abstractmethod
    def predict(self, outputs: Any, batch: Any) -> Any:
        """Return a tensor with one row per example. A row's shape must not depend on the batch."""

    @abstractmethod
    def score(self, predictions: Any, labels: Sequence[Any]) -> Mapping[str, float]:
        """Score the rows of `predict`, as one numpy array. Rows and labels are in file order."""

    def shown(self, predictions: Any) -> list[Any]:
        """Convert the predictions to the values that are saved in predictions.json."""
        return list(predictions.tolist())


def task_file(reference: str) -> Path | None:
    """Return the file of a reference like `file.py:Class`, or None if it names no file."""
    name = reference.rpartition(":")[0]
    return Path(name) if name.endswith(".py") else None


def load_class(reference: str) -> Any:
    """Import the class that is named as `module:Class` or `file.py:Class`."""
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
