"""Runs a text task outside the ranks: defines its keys, caches its examples and scores it."""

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

from bench.cache import cache_dir, ensure
from bench.checksums import content_key, file_sha256
from bench.errors import BenchError
from bench.job_keys import GROUPS, Job, Keys
from bench.tasks.own import TextTask, task_file
from bench.tasks.protocol import Head, Split, Task, used_data
from bench.tasks.text import sources
from bench.tasks.text.examples import LAYOUT_VERSION, Examples, write_examples
from bench.tasks.tokenizer import load_tokenizer, tokenizer_checksums


class TextTaskAdapter(Task):
    """Adapts a user's `TextTask` to the `Task` interface."""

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
        self.Settings = create_model("Settings", __base__=_OwnKeys, **fields)
        self.scores, self.model_class = dict(kind.scores), kind.model_class
        self._source = Path(inspect.getfile(kind))
        in_package = self._source.with_name("__init__.py").exists() and not task_file(reference)
        files = sorted(self._source.parent.glob("*.py")) if in_package else [self._source]
        self._code = content_key([file_sha256(file) for file in files])
        self.code_digest = None if reference.startswith("bench.") else self._code

    def missing(self, job: Job) -> list[str]:
        return [item for source in _sources(job) for item in sources.missing(source)]

    def check(self, job: Job) -> None:
        if not self.missing(job):
            self.head(job)

    def fetch(self, job: Job) -> None:
        for source in _sources(job):
            sources.path(source)

    def head(self, job: Job) -> Head:
        with self._explain_errors("in model_settings"):
            return Head(self.model_class, self._task(job).model_settings())

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        rows = np.concatenate([np.load(path) for path in outputs])
        predictions, task = rows["value"][np.argsort(rows["index"])], self._task(job)
        with self._explain_errors("in scoring"):
            scores = task.score(predictions, Examples(split.folder).all_labels())
            text = json.dumps(task.shown(predictions), indent=1)
            found = {name: float(scores[name]) for name in self.scores}
        (run_dir / "predictions.json").write_text(text + "\n")
        return found

    def _task(self, job: Job) -> TextTask:
        """Create the user's task. Names of built-in data in its job are replaced by paths."""
        files = {source: str(sources.path(source)) for source in _sources(job)}
        data = {"data.train": job.recipe.train_data, "data.eval": job.recipe.eval_data}
        return self._kind(
            job.recipe.values()
            | job.task_settings.values()
            | {key: files.get(name, name) for key, name in data.items()}
        )

    def prepare_split(self, job: Job, role: str, model_dir: Path) -> Split:
        source, limit = used_data(job)[role]
        path, length = sources.path(source), job.recipe.max_length
        facts = json.loads((model_dir / "facts.json").read_text())

        def write(folder: Path) -> None:
            tokenizer = load_tokenizer(model_dir)
            with self._explain_errors(f"on {source}"):
                examples = islice(self._task(job).examples(path, tokenizer), limit)
                if not facts["has_token_types"]:
                    examples = (replace(each, token_type_ids=None) for each in examples)  # type: ignore[assignment]
                write_examples(examples, length, folder)
            (folder / "pad_id").write_text(str(facts["pad_id"] or 0))

        digest = content_key(sources.checksum(path), limit)
        model = tokenizer_checksums(model_dir)
        reading = [self._code, self._kind.__name__, job.task_settings.values(), length]
        if self.code_digest:  # a user's examples may depend on any recipe key, such as the seed
            train = Path(self._task(job).job["data.train"])
            unnamed = dict.fromkeys(("task", "model", "data.train", "data.eval"))
            reading += [job.recipe.values() | unnamed, train.is_file() and sources.checksum(train)]
        key = content_key(LAYOUT_VERSION, digest, model, reading, self.head(job).settings)
        folder = ensure(cache_dir() / "features" / key, write)
        return Split(folder, digest, len(Examples(folder)))

    @contextmanager
    def _explain_errors(self, when: str) -> Iterator[None]:
        """Report an error in the task's code with its line number instead of a traceback."""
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
    """List the job's data. The model's head may need the training data even if nothing trains."""
    used = [source for source, _ in used_data(job).values()]
    named = job.recipe.train_data in sources.NAMED
    return list(dict.fromkeys([job.recipe.train_data] * named + used))
