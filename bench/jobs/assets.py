"""A job's model and data, once they have been downloaded and prepared."""

from dataclasses import dataclass
from pathlib import Path

from bench.tasks.protocol import Split


@dataclass(frozen=True)
class InitialState:
    """The saved weights that every arm starts from."""

    folder: Path
    model_digest: str
    max_length: int | None
    model_class: str
    parameters: list[str]
    tokenizer_files: list[Path]


@dataclass(frozen=True)
class Assets:
    state: InitialState
    train: Split | None
    eval: Split | None
    job_steps: int
    task_digest: str | None

    @property
    def notes(self) -> list[str]:
        return [note for split in (self.train, self.eval) if split for note in split.notes]

    @property
    def contents(self) -> dict[str, str | None]:
        return {
            "model": self.state.model_digest,
            "data.train": self.train.digest if self.train else None,
            "data.eval": self.eval.digest if self.eval else None,
        } | ({"task": self.task_digest} if self.task_digest else {})
