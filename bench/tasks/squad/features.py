"""Cuts questions and contexts into sliding windows.

The tokenizer's own overflow handling is not used, because some of its releases lose windows, and a
large stride makes it panic.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bench.errors import BenchError
from bench.tasks.squad.data import Question
from bench.tasks.squad.windows import NULL_POSITION, TOKEN, WINDOW, Template
from bench.tasks.tokenizer import load_tokenizer

LAYOUT_VERSION = 1
_QUESTIONS_PER_CHUNK = 2000


@dataclasses.dataclass(frozen=True)
class Shape:
    max_length: int
    doc_stride: int
    """How far each window starts after the one before, in tokens."""
    max_question_length: int


def write_windows(
    questions: Sequence[Question], model_dir: Path, shape: Shape, folder: Path
) -> None:
    tokenizer = load_tokenizer(model_dir)
    # A context that spells out "[SEP]" or "</s>" is text, not structure.
    tokenizer.encode_special_tokens = True
    template = _template(tokenizer, model_dir)
    if shape.max_length - shape.max_question_length - template.special_tokens < 1:
        raise BenchError(
            f"max_length={shape.max_length} leaves no room for a context beside "
            f"max_question_length={shape.max_question_length}. Raise the one or lower the other."
        )
    folder.mkdir()
    (folder / "template.json").write_text(json.dumps(dataclasses.asdict(template)))
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "windows.bin").open("wb") as rows:
        for first in range(0, len(questions), _QUESTIONS_PER_CHUNK):
            chunk = questions[first : first + _QUESTIONS_PER_CHUNK]
            windows = _chunk_windows(chunk, first, tokenizer, template, shape, tokens)
            rows.write(np.array(list(windows), WINDOW).tobytes())


def window_starts(context_length: int, room: int, stride: int) -> range:
    """List the windows' offsets. The step is at most `room`, so that every token is in a window."""
    step = min(stride, room)
    return range(0, max(context_length - room, 0) + step, step)


def _chunk_windows(
    chunk: Sequence[Question],
    first_index: int,
    tokenizer: Tokenizer,
    template: Template,
    shape: Shape,
    tokens: IO[bytes],
) -> Iterator[tuple[int, ...]]:
    def store(texts: list[str], limit: int | None = None) -> list[tuple[int, NDArray[Any]]]:
        stored = []
        for encoding in tokenizer.encode_batch(texts, add_special_tokens=False):
            table = np.empty(len(encoding), TOKEN)
            table["id"] = encoding.ids
            table["first_char"], table["end_char"] = np.reshape(encoding.offsets, (-1, 2)).T
            stored.append((tokens.tell() // TOKEN.itemsize, table[:limit]))
            tokens.write(table[:limit].tobytes())
        return stored

    texts = list(dict.fromkeys(question.context for question in chunk))
    contexts = dict(zip(texts, store(texts), strict=True))
    asked = store([question.text.strip() for question in chunk], shape.max_question_length)
    for index, (question, (question_at, words)) in enumerate(zip(chunk, asked, strict=True)):
        context_at, context = contexts[question.context]
        answer = _answer_tokens(question, context)
        room = shape.max_length - len(words) - template.special_tokens
        for offset in window_starts(len(context), room, shape.doc_stride):
            length = min(room, len(context) - offset)
            label = (NULL_POSITION, NULL_POSITION)
            if answer and offset <= answer[0] and answer[1] < offset + length:
                shift = len(template.prefix) + len(words) + len(template.middle) - offset
                label = (answer[0] + shift, answer[1] + shift)
            yield first_index + index, question_at, len(words), context_at + offset, length, *label


def _answer_tokens(question: Question, context: NDArray[Any]) -> tuple[int, int] | None:
    """Find the first and last token that overlap the answer.

    Testing for overlap leaves out the zero-width tokens of extra spaces, and includes all the
    tokens that share the offset of one multi-byte character.
    """
    if not question.answers or (start := question.answers[0].start) is None:
        return None
    text = question.answers[0].text
    first, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    starts, ends = context["first_char"], context["end_char"]
    inside = np.flatnonzero(np.maximum(starts, first) < np.minimum(ends, end))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None


def _template(tokenizer: Tokenizer, model_dir: Path) -> Template:
    pair = tokenizer.encode("a", "b")
    question, context = (
        [n for n, sequence in enumerate(pair.sequence_ids) if sequence == side] for side in (0, 1)
    )
    facts = json.loads((model_dir / "facts.json").read_text())
    if not question or not context or question[0] == 0 or facts["pad_id"] is None:
        raise BenchError(
            "The model's tokenizer has no leading classification token or no padding token. "
            "The SQuAD task needs a BERT-style encoder: set another model."
        )
    return Template(
        prefix=pair.ids[: question[0]],
        middle=pair.ids[question[-1] + 1 : context[0]],
        suffix=pair.ids[context[-1] + 1 :],
        pad_id=facts["pad_id"],
        context_type=pair.type_ids[context[0]] if facts["has_token_types"] else 0,
    )
