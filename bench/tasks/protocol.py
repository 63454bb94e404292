"""Defines what a task does outside the ranks. bench.tasks.load finds a task by its name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bench.job_keys import Job, Keys


@dataclass(frozen=True)
class Split:
    """Points to training or evaluation data that is ready for the ranks to memory-map."""

    folder: Path
    digest: str
    """A hash of the content, which does not depend on the file's name."""
    samples: int
    notes: tuple[str, ...] = ()
    """Warnings about the data, which each run records."""


@dataclass(frozen=True)
class Head:
    """Names the transformers class that loads the model, and changes to its configuration."""

    model_class: str
    settings: dict[str, Any] = field(default_factory=dict)


class Task(ABC):
    Settings: type[Keys]
    """The task's own job keys."""
    workload: str
    """The bench.worker.protocol.Workload that runs inside each rank, as `module:Class`."""
    model_class: str
    """The name of a transformers auto class. Unlike `head`, it is known without the data."""
    scores: Mapping[str, Literal["higher", "lower"]]
    """The scores to judge, each with the direction that is better. The first is the main one."""
    reference: str | None = None
    """The TextTask that the workload runs, if it runs one."""
    code_digest: str | None = None
    """A hash of the task's source, if the task is a user's. It is part of the recipe."""

    def is_synthetic(self, job: Job) -> bool:
        return False

    def head(self, job: Job) -> Head:
        return Head(self.model_class)

    @abstractmethod
    def missing(self, job: Job) -> list[str]:
        """List what `fetch` would have to download."""

    @abstractmethod
    def check(self, job: Job) -> None:
        """Refuse unreadable local data and settings that cannot work, without downloading."""

    @abstractmethod
    def fetch(self, job: Job) -> None: ...

    def prepare(self, job: Job, model_dir: Path) -> tuple[Split | None, Split | None]:
        """Return the training and the evaluation data, or None for one that the job omits."""
        splits = {role: self.prepare_split(job, role, model_dir) for role in used_data(job)}
        return splits.get("train"), splits.get("eval")

    @abstractmethod
    def prepare_split(self, job: Job, role: str, model_dir: Path) -> Split:
        """Tokenize the `train` or `eval` data into the cache, unless it is there."""

    @abstractmethod
    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        """Join the ranks' evaluation outputs, save predictions in `run_dir` and score them."""


def used_data(job: Job) -> dict[str, tuple[str, int | None]]:
    """Map each split that the job reads to its source and its limit on examples."""
    recipe, used = job.recipe, {}
    if recipe.max_steps != 0:
        used["train"] = (recipe.train_data, recipe.max_train_examples)
    if recipe.max_eval_examples != 0:
        used["eval"] = (recipe.eval_data, recipe.max_eval_examples)
    return used
