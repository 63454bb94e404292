"""Computes exact match and F1 as SQuAD 2.0's official evaluation does, under the same keys."""

import math
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.tasks.squad.data import Question
from bench.textfile import parse_json, read_text

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def words(answer: str) -> list[str]:
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def word_f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted or not gold:
        return float(predicted == gold)
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold))


def score(
    questions: Sequence[Question],
    predictions: Mapping[str, str],
    null_odds: Mapping[str, float] | None = None,
    threshold: float = 1.0,
) -> dict[str, float]:
    """Score the predictions. A question with null odds above `threshold` counts as unanswered."""
    _require_all(questions, predictions, "prediction")
    if null_odds is not None:
        _require_all(questions, null_odds, "null odds")
    as_predicted: dict[str, dict[str, float]] = {"exact": {}, "f1": {}}
    for question in questions:
        predicted = words(predictions[question.id])
        golds = [gold for answer in question.answers if (gold := words(answer.text))] or [[]]
        as_predicted["exact"][question.id] = float(predicted in golds)
        as_predicted["f1"][question.id] = max(word_f1(predicted, gold) for gold in golds)

    def points(question: Question, metric: str) -> float:
        if null_odds is not None and null_odds[question.id] > threshold:
            return float(not question.answers)
        return as_predicted[metric][question.id]

    result: dict[str, float] = {}
    for prefix, group in {
        "": questions,
        "HasAns_": [question for question in questions if question.answers],
        "NoAns_": [question for question in questions if not question.answers],
    }.items():
        if group:
            for metric in as_predicted:
                result[prefix + metric] = 100 * sum(points(q, metric) for q in group) / len(group)
            result[prefix + "total"] = len(group)
    if null_odds is not None:
        for metric, scores in as_predicted.items():
            best, best_threshold = _best_threshold(questions, predictions, null_odds, scores)
            result[f"best_{metric}"], result[f"best_{metric}_thresh"] = best, best_threshold
    return result


def read_predictions(path: Path) -> dict[str, str]:
    return _read_table(path, (str,), "answer text (empty for no answer)")


def read_null_odds(path: Path) -> dict[str, float]:
    odds = _read_table(path, (int, float), "a number")
    for key, value in odds.items():
        if isinstance(value, float) and math.isnan(value):
            raise BenchError(f"{path}: the null odds of {key!r} are NaN. Give a number.")
    return odds


def _best_threshold(
    questions: Sequence[Question],
    predictions: Mapping[str, str],
    null_odds: Mapping[str, float],
    scores: Mapping[str, float],
) -> tuple[float, float]:
    """Find the best score and threshold: answer nothing, then add answers by confidence."""
    answerable = {question.id: bool(question.answers) for question in questions}
    best = total = float(sum(not known for known in answerable.values()))
    best_threshold = 0.0
    # Ties stay in the file's order, as in the official script.
    for key in sorted(filter(answerable.__contains__, null_odds), key=null_odds.__getitem__):
        total += scores[key] if answerable[key] else -bool(predictions[key])
        if total > best:
            best, best_threshold = total, null_odds[key]
    return 100 * best / len(questions), best_threshold


def _require_all(questions: Sequence[Question], table: Mapping[str, object], what: str) -> None:
    missing = [question.id for question in questions if question.id not in table]
    if missing:
        raise BenchError(
            f"{len(missing)} of {len(questions)} questions have no {what}, first {missing[0]!r}. "
            "Check that the files belong together, or pass --subset to score only the "
            "questions that were predicted."
        )


def _read_table(path: Path, types: tuple[type, ...], expected: str) -> dict[str, Any]:
    table = parse_json(read_text(path), path)
    fix = f"Give one JSON object that maps each question id to {expected}."
    if not isinstance(table, dict):
        raise BenchError(f"{path} is not a JSON object. {fix}")
    for key, value in table.items():
        if type(value) not in types:
            raise BenchError(f"{path}: the value of {key!r} is {value!r:.40}. {fix}")
    return table
