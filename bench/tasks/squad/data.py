"""Reads SQuAD questions from official 1.1 or 2.0 JSON, or hub rows in JSON Lines or Parquet."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from bench.errors import BenchError
from bench.textfile import as_text, checked_text, open_bytes, parquet_rows, parse_json

_WHOLE_CHARACTERS = 2**26
"""A larger document is parsed as a stream. Parsed at once, it would need ten times its size."""
_FORMATS = (
    "Give SQuAD 1.1 or 2.0 JSON, or JSON Lines or Parquet rows with id, context, question and "
    "answers."
)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    start: int | None


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    text: str
    context: str
    answers: tuple[Answer, ...]
    """This is empty if the context does not answer the question."""


def read_questions(path: Path) -> list[Question]:
    with open_bytes(path) as file:
        parquet = file.peek(4).startswith(b"PAR1")
        rows = parquet_rows(file.read(), path) if parquet else _json_rows(as_text(file), path)
        return questions_from_rows(rows, path)


def questions_from_rows(rows: Iterable[Any], source: object) -> list[Question]:
    questions: dict[str, Question] = {}
    contexts: dict[str, str] = {}
    try:
        for row in rows:
            context = checked_text(row["context"], "context")
            question = Question(
                id=str(row["id"]) if type(row["id"]) is int else checked_text(row["id"], "id"),
                text=checked_text(row["question"], "question"),
                context=contexts.setdefault(context, context),
                answers=_answers(row["answers"]),
            )
            if question.id in questions:
                raise BenchError(
                    f"{source}: the id {question.id!r} is used twice. Make ids unique."
                )
            questions[question.id] = question
    except UnicodeDecodeError:
        raise  # the whole file is at fault, and `open_bytes` reports that
    except (KeyError, TypeError, ValueError) as error:
        cause = f"has no field {error}" if isinstance(error, KeyError) else f"is malformed: {error}"
        raise BenchError(f"{source}: question {len(questions) + 1} {cause}. {_FORMATS}") from None
    if not questions:
        raise BenchError(f"{source} holds no questions. {_FORMATS}")
    return list(questions.values())


def check_answer_offsets(questions: Iterable[Question], source: object) -> None:
    """Refuse a wrong offset. Training reads answers by position, and would learn the wrong span."""
    for question in questions:
        for answer in question.answers[:1]:
            start = answer.start
            if start is None or start < 0 or not question.context.startswith(answer.text, start):
                raise BenchError(
                    f"{source}: question {question.id!r} has answer_start {start}, but its "
                    f"context does not read {answer.text!r} there. Correct the offset."
                )


def _answers(answers: Any) -> tuple[Answer, ...]:
    if isinstance(answers, dict):
        texts = answers["text"]
        if not isinstance(texts, list):
            raise TypeError("answers.text is not a list")
        pairs = list(zip(texts, answers.get("answer_start") or [None] * len(texts), strict=True))
    elif isinstance(answers, list):
        pairs = [(answer["text"], answer.get("answer_start")) for answer in answers]
    else:
        raise TypeError(f"answers is {answers!r:.40}, not a list or a table")
    return tuple(Answer(checked_text(text, "an answer"), _offset(start)) for text, start in pairs)


def _offset(start: Any) -> int | None:
    if start is not None and not float(start).is_integer():
        raise ValueError(f"answer_start is {start!r}, not a whole number")
    return None if start is None else int(float(start))


def _json_rows(file: IO[str], path: Path) -> Iterator[Any]:
    head = file.read(_WHOLE_CHARACTERS)
    first, newline, _ = head.strip().partition("\n")
    if newline and _is_json(first):
        lines = enumerate(chain((head + file.readline()).removesuffix("\n").split("\n"), file), 1)
        yield from (parse_json(line, f"{path}, line {n},") for n, line in lines if line.strip())
        return
    if len(head) < _WHOLE_CHARACTERS:
        document = parse_json(head, path)
        items = document.get("data", [document]) if isinstance(document, dict) else document
    else:
        items = _streamed_items(head, file, path)
    for item in items:
        if "paragraphs" not in item:
            yield item
            continue
        for paragraph in item["paragraphs"]:
            yield from ({**qa, "context": paragraph["context"]} for qa in paragraph["qas"])


def _streamed_items(head: str, file: IO[str], path: Path) -> Iterator[Any]:
    import ijson

    items = ijson.sendable_list()
    prefix = "item" if head.lstrip().startswith("[") else "data.item"
    parser = ijson.items_coro(items, prefix, use_float=True)
    try:
        for text in chain([head], iter(lambda: file.read(2**20), "")):
            parser.send(text.encode())
            yield from items
            items.clear()
        parser.close()
    except ijson.JSONError as error:
        raise BenchError(
            f"{path} is not valid JSON: {str(error).splitlines()[0]}. Copy it again, whole."
        ) from None


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
