"""Runs SQuAD outside the ranks: checks the data, caches the windows and computes the scores."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from bench.cache import cache_dir, ensure
from bench.checksums import content_key, text_digest
from bench.job_keys import Job, Keys, Number, Positive
from bench.tasks.protocol import Split, used_data
from bench.tasks.squad import decoding, features, scoring, sources
from bench.tasks.squad.data import Question, check_answer_offsets
from bench.tasks.squad.windows import Windows
from bench.tasks.tokenizer import tokenizer_checksums


class SquadSettings(Keys):
    doc_stride: Positive
    max_question_length: Positive
    n_best: Positive
    max_answer_length: Positive
    null_threshold: Number


class Squad(sources.ReadsSquad):
    Settings = SquadSettings
    workload = "bench.tasks.squad.training:SquadWorkload"
    model_class = "AutoModelForQuestionAnswering"
    scores = MappingProxyType({"f1": "higher", "exact": "higher"})

    def check(self, job: Job) -> None:
        for role, (source, _) in used_data(job).items():
            if not sources.is_missing(source):
                _digest(job, role)

    def prepare(self, job: Job, model_dir: Path) -> tuple[Split | None, Split | None]:
        splits = super().prepare(job, model_dir)
        _training_questions.cache_clear()  # they can take a gigabyte, which the ranks now need
        return splits

    def prepare_split(self, job: Job, role: str, model_dir: Path) -> Split:
        digest, keys = _digest(job, role), _settings(job)
        shape = features.Shape(job.recipe.max_length, keys.doc_stride, keys.max_question_length)
        tokenizer = tokenizer_checksums(model_dir)
        key = content_key(features.LAYOUT_VERSION, digest, tokenizer, dataclasses.asdict(shape))
        folder = ensure(
            cache_dir() / "features" / key,
            lambda draft: features.write_windows(_questions(job, role), model_dir, shape, draft),
        )
        return Split(folder, digest, len(Windows(folder)))

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        questions = _questions(job, "eval")
        spans = np.concatenate([np.load(path) for path in outputs])
        found = decoding.answers(Windows(split.folder), spans, [q.context for q in questions])
        # In SQuAD 1.1 every question has an answer, so abstaining is never right.
        may_abstain = any(not q.answers for q in sources.questions(job.recipe.eval_data))
        threshold = _settings(job).null_threshold if may_abstain else float("inf")
        predictions, null_odds = {}, {}
        for question, (text, odds) in zip(questions, found, strict=True):
            predictions[question.id] = "" if odds > threshold else text
            null_odds[question.id] = odds
        for name, table in (("predictions.json", predictions), ("null_odds.json", null_odds)):
            (run_dir / name).write_text(json.dumps(table, indent=1) + "\n")
        return scoring.score(questions, predictions, null_odds if may_abstain else None, threshold)


def _settings(job: Job) -> SquadSettings:
    assert isinstance(job.task_settings, SquadSettings)
    return job.task_settings


def _questions(job: Job, role: str) -> list[Question]:
    source, limit = used_data(job)[role]
    if role == "train":
        return _training_questions(source, limit)
    return sources.questions(source)[:limit]


@functools.lru_cache(maxsize=1)
def _training_questions(source: str, limit: int | None) -> list[Question]:
    questions = sources.read(source)[:limit]
    check_answer_offsets(questions, source)
    return questions


def _digest(job: Job, role: str) -> str:
    """Hash the questions that the job uses. A training file checked before is not read again."""

    def digest() -> str:
        return text_digest(
            json.dumps([q.id, q.text, q.context, [(a.text, a.start) for a in q.answers]])
            for q in _questions(job, role)
        )

    source, limit = used_data(job)[role]
    if role != "train" or source in sources.SYNTHETIC:
        return digest()
    note = cache_dir() / "checked" / content_key(sources.checksum(source), limit)
    return ensure(note, lambda partial: partial.write_text(digest())).read_text()
