"""What a task does outside the ranks. Its in-rank half is bench.worker.protocol.Workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from bench.job_keys import Job, Keys


@dataclass(frozen=True)
class Split:
    """Training or evaluation data, ready for the ranks to memory-map."""

    folder: Path
    digest: str
    """Of the content, whatever the file's name."""
    samples: int


@dataclass(frozen=True)
class Head:
    """How the job's model is loaded for the task."""

    model_class: str
    settings: dict[str, Any] = field(default_factory=dict)


class Task(Protocol):
    @property
    def Settings(self) -> type[Keys]:
        """The task's own job keys."""

    @property
    def workload(self) -> str:
        """The in-rank half, as `module:Class`."""

    @property
    def model_class(self) -> str:
        """The name of a transformers auto class. Unlike `head`, it needs no data."""

    @property
    def reference(self) -> str | None:
        """The TextTask that the workload runs, if it runs one."""

    @property
    def code_digest(self) -> str | None:
        """Of a task that is not bench's own. It is part of the recipe."""

    @property
    def scores(self) -> Mapping[str, Literal["higher", "lower"]]:
        """Those to judge, with the way that is better. The first is the headline."""

    def is_synthetic(self, job: Job) -> bool: ...

    def missing(self, job: Job) -> list[str]:
        """What `fetch` would have to download."""

    def check(self, job: Job) -> None:
        """Refuse unreadable local data and settings that cannot work. Downloads nothing."""

    def fetch(self, job: Job) -> None: ...

    def head(self, job: Job) -> Head: ...

    def prepare(self, job: Job, model_dir: Path) -> tuple[Split | None, Split | None]:
        """The training and evaluation data; None for the one that the job does not use."""

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        """Join the ranks' evaluation outputs, save predictions in `run_dir` and score them."""


def used_data(job: Job) -> dict[str, tuple[str, int | None]]:
    """The source and the limit on examples of each split that the job reads."""
    recipe, used = job.recipe, {}
    if recipe.max_steps != 0:
        used["train"] = (recipe.train_data, recipe.max_train_examples)
    if recipe.max_eval_examples != 0:
        used["eval"] = (recipe.eval_data, recipe.max_eval_examples)
    return used
