"""A text task outside the ranks: its keys, its cached examples, and its score."""

import inspect
import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import create_model
from tokenizers import Tokenizer

from bench.cache import cache_dir, ensure
from bench.checksums import content_key, file_sha256
from bench.errors import BenchError
from bench.job_keys import GROUPS, Job, Keys
from bench.tasks.own import TextTask, task_file
from bench.tasks.protocol import Head, Split, used_data
from bench.tasks.text import packed, sources


class TextTaskHost:
    """Implements bench.tasks.protocol.Task."""

    workload = "bench.tasks.text.training:TextWorkload"

    def __init__(self, kind: type[TextTask], reference: str) -> None:
        self._kind, self.reference = kind, reference
        missing = [name for name in ("model_class", "scores") if not getattr(kind, name, None)]
        if missing := [*missing, *sorted(kind.__abstractmethods__)]:
            raise BenchError(f"The task {reference} lacks {', '.join(missing)}. See docs/tasks.md.")
        if not set(kind.scores.values()) <= {"higher", "lower"}:
            raise BenchError(f"The task {reference}: each of its scores is 'higher' or 'lower'.")
        if taken := kind.keys.keys() & {name for group in GROUPS for name in group.names()}:
            raise BenchError(f"The task {reference}: bench has a key {min(taken)}. Rename yours.")
        fields: dict[str, Any] = {key: (type(value), value) for key, value in kind.keys.items()}
        self.Settings: type[Keys] = create_model("Settings", __base__=_OwnKeys, **fields)
        self.scores, self.model_class = dict(kind.scores), kind.model_class
        self._source = Path(inspect.getfile(kind))
        in_package = self._source.with_name("__init__.py").exists() and not task_file(reference)
        files = sorted(self._source.parent.glob("*.py")) if in_package else [self._source]
        self._code = content_key([file_sha256(file) for file in files])
        self.code_digest = None if reference.startswith("bench.") else self._code

    def is_synthetic(self, job: Job) -> bool:
        return False

    def missing(self, job: Job) -> list[str]:
        return [item for source in _sources(job) for item in sources.missing(source)]

    def check(self, job: Job) -> None:
        if not self.missing(job):
            self.head(job)

    def fetch(self, job: Job) -> None:
        for source in _sources(job):
            sources.path(source)

    def head(self, job: Job) -> Head:
        with self._blamed("in model_settings"):
            return Head(self.model_class, self._task(job).model_settings())

    def prepare(self, job: Job, model_dir: Path) -> tuple[Split | None, Split | None]:
        splits = {role: self._split(job, *used, model_dir) for role, used in used_data(job).items()}
        return splits.get("train"), splits.get("eval")

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        rows = np.concatenate([np.load(path) for path in outputs])
        predictions, task = rows["value"][np.argsort(rows["index"])], self._task(job)
        with self._blamed("in scoring"):
            scores = task.score(predictions, packed.Examples(split.folder).all_labels())
            text = json.dumps(task.shown(predictions), indent=1)
            found = {name: float(scores[name]) for name in self.scores}
        (run_dir / "predictions.json").write_text(text + "\n")
        return found

    def _task(self, job: Job) -> TextTask:
        """It sees paths where the job has the names of built-in data."""
        files = {source: str(sources.path(source)) for source in _sources(job)}
        data = {"data.train": job.recipe.train_data, "data.eval": job.recipe.eval_data}
        return self._kind(
            job.recipe.values()
            | job.task_settings.values()
            | {key: files.get(name, name) for key, name in data.items()}
        )

    def _split(self, job: Job, source: str, limit: int | None, model_dir: Path) -> Split:
        path, length = sources.path(source), job.recipe.max_length
        facts = json.loads((model_dir / "facts.json").read_text())

        def write(folder: Path) -> None:
            tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
            tokenizer.no_padding()
            tokenizer.no_truncation()
            with self._blamed(f"on {source}"):
                examples = islice(self._task(job).examples(path, tokenizer), limit)
                if not facts["has_token_types"]:
                    examples = (replace(each, token_type_ids=None) for each in examples)  # type: ignore[assignment]
                packed.write_examples(examples, length, folder)
            (folder / "pad_id").write_text(str(facts["pad_id"] or 0))

        digest = content_key(sources.checksum(path), limit)
        model = [file_sha256(model_dir / name) for name in ("tokenizer.json", "facts.json")]
        reading = [self._code, self._kind.__name__, job.task_settings.values(), length]
        if self.code_digest:  # a user's examples may depend on any of it, such as the seed
            train = Path(self._task(job).job["data.train"])
            unnamed = dict.fromkeys(("task", "model", "data.train", "data.eval"))
            reading += [job.recipe.values() | unnamed, train.is_file() and sources.checksum(train)]
        key = content_key(packed.LAYOUT_VERSION, digest, model, reading, self.head(job).settings)
        folder = ensure(cache_dir() / "features" / key, write)
        return Split(folder, digest, len(packed.Examples(folder)))

    @contextmanager
    def _blamed(self, when: str) -> Iterator[None]:
        """An error in the task's code, with its line in place of a traceback."""
        try:
            yield
        except BenchError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame.lineno for frame in frames if frame.filename == str(self._source)]
            where = f" (line {own[-1]} of {self._source})" if own else ""
            raise BenchError(
                f"The task {self._kind.__name__} failed {when}{where}: {type(error).__name__}: "
                f"{error}. Correct the task or the data."
            ) from error


class _OwnKeys(Keys, coerce_numbers_to_str=True):
    pass


def _sources(job: Job) -> list[str]:
    """The training data even when nothing is trained: the model's head may depend on it."""
    used = [source for source, _ in used_data(job).values()]
    named = job.recipe.train_data in sources.NAMED
    return list(dict.fromkeys([job.recipe.train_data] * named + used))
