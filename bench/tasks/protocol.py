"""What a task does outside the ranks. Its in-rank half is bench.worker.protocol.Workload."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bench import plugins
from bench.jobs.model import Job, Keys


@dataclass(frozen=True)
class Split:
    """Training or evaluation data, ready for the ranks to memory-map."""

    folder: Path
    digest: str
    """Of the content, whatever the file's name or format."""
    samples: int


class Task(Protocol):
    @property
    def Settings(self) -> type[Keys]:
        """The task's own job keys."""

    @property
    def workload(self) -> str:
        """The in-rank half, as `module:Class`."""

    def is_synthetic(self, job: Job) -> bool: ...

    def missing(self, job: Job) -> list[str]:
        """What `fetch` would have to download."""

    def check(self, job: Job) -> None:
        """Refuse unreadable local data and settings that cannot work. Downloads nothing."""

    def fetch(self, job: Job) -> None: ...

    def prepare(self, job: Job, model_dir: Path) -> tuple[Split | None, Split | None]:
        """The training and evaluation data; None for the one that the job does not use."""

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        """Join the ranks' evaluation outputs, save predictions in `run_dir` and score them."""


def load_task(name: str) -> Task:
    task: Task = pkgutil.resolve_name(plugins.reference("task", name))()
    return task
