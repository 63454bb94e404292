"""Defines and reads the stored form of sliding windows, which every rank memory-maps.

Each question and each context is stored once. A window is a row of positions that point into them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

WINDOW = np.dtype(
    [
        (name, "<i8")
        for name in (
            "question",  # index of the question
            "question_at",  # where its tokens are in tokens.bin
            "question_length",
            "context_at",  # where this window's part of the context is
            "context_length",
            "start",  # the answer's first and last position in the model's input,
            "end",  # or the null position
        )
    ]
)
TOKEN = np.dtype([("id", "<i4"), ("first_char", "<i4"), ("end_char", "<i4")])


@dataclass(frozen=True)
class Template:
    """Describes how the tokenizer joins two texts: prefix, question, middle, context, suffix."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    pad_id: int
    context_type: int
    """The token type of the context; 0 for models without segments."""

    @property
    def special_tokens(self) -> int:
        return len(self.prefix) + len(self.middle) + len(self.suffix)


NULL_POSITION = 0
"""The leading classification token stands for "no answer"."""


class Windows:
    def __init__(self, folder: Path) -> None:
        self.template = Template(**json.loads((folder / "template.json").read_text()))
        # These are plain arrays, because indexing numpy's memmap subclass is several times slower.
        self.rows = np.asarray(np.memmap(folder / "windows.bin", WINDOW, mode="r"))
        self.tokens = np.asarray(np.memmap(folder / "tokens.bin", TOKEN, mode="r"))

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self, indices: Integers) -> Integers:
        rows = self.rows[indices]
        total: Integers = rows["question_length"] + rows["context_length"]
        return total + self.template.special_tokens

    def context_starts(self, indices: Integers) -> Integers:
        lengths: Integers = self.rows[indices]["question_length"]
        return lengths + len(self.template.prefix) + len(self.template.middle)

    def input_ids(self, indices: Integers, width: int) -> Integers:
        template, ids = self.template, self.tokens["id"]
        batch = np.full((len(indices), width), template.pad_id, dtype=np.int64)
        for line, row in zip(batch, self.rows[indices].tolist(), strict=True):
            _, question_at, question_length, context_at, context_length, _, _ = row
            window = [
                *template.prefix,
                *ids[question_at : question_at + question_length].tolist(),
                *template.middle,
                *ids[context_at : context_at + context_length].tolist(),
                *template.suffix,
            ]
            line[: len(window)] = window
        return batch

    def characters(self, index: int, start: int, end: int) -> slice:
        """Return the characters of the context that a window's positions `start` to `end` cover."""
        shift = self.rows[index]["context_at"] - self.context_starts(np.array([index]))[0]
        first, last = self.tokens[shift + start], self.tokens[shift + end]
        return slice(int(first["first_char"]), int(last["end_char"]))
