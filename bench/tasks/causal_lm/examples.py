"""Turns rows into tokens, with a label on each token that the model is to learn."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from bench.errors import BenchError
from bench.tasks.causal_lm.rows import CALL_KEYS, Message, Row, is_learned
from bench.tasks.own import IGNORED, Example

_CHUNK = 1000
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
Span = tuple[int, int]


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, tokens: Mapping[str, str], max_length: int
    ) -> None:
        """`tokens` are the special tokens that a chat template may use, such as `eos_token`."""
        self._tokenizer, self._template, self._tokens = tokenizer, template, tokens
        self._max_length, self._end = max_length, tokens.get("eos_token", "")
        self.rows = self.shortened = 0
        self.dropped: list[int] = []
        """The numbers of the rows that were left out, counted from 1."""

    def examples(self, rows: Iterable[Row]) -> Iterator[Example]:
        remaining = iter(rows)
        while chunk := list(islice(remaining, _CHUNK)):
            texts, spans = zip(*map(self._text_and_answers, chunk), strict=True)
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
            for row, encoding, answers in zip(chunk, encodings, spans, strict=True):
                # A template writes its own special tokens.
                templated = self._template and row.messages
                tokens = encoding if templated else self._tokenizer.post_process(encoding)
                ids, offsets = tokens.ids[: self._max_length], tokens.offsets
                labels = [
                    token
                    if any(first < end and last > start for start, end in answers)
                    else IGNORED
                    for token, (first, last) in zip(ids, offsets, strict=False)
                ]
                scored = len(labels[1:]) - labels[1:].count(IGNORED)  # nothing predicts the first
                self.rows += 1
                self.shortened += bool(scored) and len(offsets) > len(ids)
                if scored:
                    yield Example(ids, [IGNORED, *labels[1:]], weight=scored)
                else:
                    self.dropped.append(self.rows)

    def _text_and_answers(self, row: Row) -> tuple[str, list[Span]]:
        """Returns the row as one text, and the spans of its characters that count in the loss."""
        if not row.messages:
            return (text := row.text + self._end), [(0, len(text))]
        if not self._template:
            has_more = row.tools or any(map(row.messages[-1].get, CALL_KEYS + _REASONING_KEYS))
            if row.context_messages != 1 or len(row.messages) != 2 or has_more:
                raise BenchError(
                    f"{row.place} is a conversation, but there is no chat template. Use an "
                    "instruction-tuned model with chat_template=true, or give prompts and "
                    "completions as text."
                )
            prompt, completion = (each["content"] for each in row.messages)
            return (text := prompt + completion + self._end), [(len(prompt), len(text))]
        text, spans = self._render(row, row.messages), []
        self._require_all_parts(row, text)
        for number, message in enumerate(row.messages):
            if is_learned(message) and number >= row.context_messages:
                spans.append(self._answer(row, number, text))
        return text, spans

    def _require_all_parts(self, row: Row, text: str) -> None:
        """A template leaves out in silence what it does not know, which may empty an answer."""
        lost = [key for key in CALL_KEYS if self._is_dropped(key, row, text, first=0)]
        # Templates that know reasoning keep only that of the last answer.
        last = len(row.messages) - 1
        lost += [key for key in _REASONING_KEYS if self._is_dropped(key, row, text, last)]
        if row.tools and self._render(replace(row, tools=None), row.messages) == text:
            lost.append("tools")
        if lost:
            raise BenchError(
                f"{row.place}: the model's chat template drops its {lost[0]}, so it would never "
                "see that. Use a model whose template knows it, or write it into the text."
            )

    def _is_dropped(self, key: str, row: Row, text: str, first: int) -> bool:
        """Whether the messages from `first` on have this key, and it changes nothing."""
        kept, tried = row.messages[:first], row.messages[first:]
        if not any(message.get(key) for message in tried):
            return False
        without = [{k: v for k, v in message.items() if k != key} for message in tried]
        return self._render(row, kept + without) == text

    def _answer(self, row: Row, number: int, text: str) -> Span:
        """An answer is all that the template adds for it after the prompt to generate one."""
        prompt = self._render(row, row.messages[:number], add_generation_prompt=True)
        is_last = number + 1 == len(row.messages)
        through = text if is_last else self._render(row, row.messages[: number + 1])
        # Some templates write an answer differently once it is no longer the last.
        stop = text.find(self._end, len(prompt)) if self._end else -1
        if not text.startswith(prompt) or not (text.startswith(through) or stop >= 0):
            raise BenchError(
                f"{row.place}: the chat template rewrites the earlier messages when message "
                f"{number + 1} is added, so bench cannot tell where that answer is. Give the rows "
                "as prompts and completions, with chat_template=false."
            )
        return len(prompt), len(through) if text.startswith(through) else stop + len(self._end)

    def _render(self, row: Row, messages: list[Message], **more: Any) -> str:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [messages], row.tools, chat_template=self._template, **self._tokens, **more
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BenchError(
                f"{row.place}: the model's chat template refuses it: {error}. Correct that row."
            ) from None
        return str(texts[0])
