"""Reads a language model's data: conversations, prompts with completions, text, or SQuAD."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.tasks.squad import sources as squad
from bench.textfile import as_text, checked_text, open_bytes, parquet_rows, parse_json

NO_ANSWER = "The passage does not say."
_FORMS = (
    "Give each row `messages`, `prompt` and `completion`, `text`, ShareGPT's `conversations`, or "
    "Alpaca's `instruction` and `output`."
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_LEARNING_KEYS = ("weight", "train", "training", "loss")
"""Under these names, trainers mark an answer that is not to be learned."""
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_PREFERENCES = "it is preference data, whose `chosen` answer bench reads only as `completion`"
CALL_KEYS = ("tool_calls", "function_call")
_ROLES = ("system", "developer", "user", "assistant", "tool")
Message = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """Has either messages or text."""

    place: str
    messages: list[Message]
    text: str = ""
    context_messages: int = 0
    """The number of leading messages that are only a prompt, even if the assistant wrote them."""
    tools: Any = None


def read(source: str) -> Iterator[Row]:
    if source in squad.OFFICIAL or source in squad.SYNTHETIC or _is_squad(Path(source)):
        for question in squad.read(source):
            answer = question.answers[0].text if question.answers else NO_ANSWER
            prompt = f"{question.context}\n\nQuestion: {question.text}"
            yield _row({"prompt": prompt, "completion": answer}, f"{source}, {question.id}")
        return
    for place, value in _values(Path(source)):
        try:
            yield _row(value, place)
        except ValueError as error:
            raise BenchError(f"{place}: {error}. Correct that row, or delete it.") from None


def _is_squad(path: Path) -> bool:
    with open_bytes(path) as file:
        start = "" if file.peek(4).startswith(b"PAR1") else as_text(file).read(2000)
    return start.lstrip().startswith("{") and '"data"' in start and '"paragraphs"' in start


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place in the file."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".csv", ".tsv"}:
        raise BenchError(f"{path} is a table. Save it as JSON Lines or Parquet. {_FORMS}")
    with open_bytes(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            rows = enumerate(parquet_rows(file.read(), path), 1)
            yield from ((f"{path}, row {number}", row) for number, row in rows)
            return
        text = as_text(file)
        lines = ((f"{path}, line {n}", line) for n, line in enumerate(text, 1) if line.strip())
        if not (first := next(lines, None)):
            return
        opening, named_json = first[1].lstrip(), suffixes & {".json", ".jsonl", ".ndjson"}
        if opening.startswith("[") and named_json:
            rows = enumerate(parse_json(opening + text.read(), path), 1)
            yield from ((f"{path}, row {number}", row) for number, row in rows)
            return
        is_json = named_json or opening.startswith('{"')
        for place, line in chain([first], lines):
            yield place, parse_json(line, f"{place},") if is_json else {"text": line.rstrip("\n")}


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"it is {value!r:.40}, not an object")
    # Parquet has every column in every row.
    given = {key: each for key, each in value.items() if each is not None}
    _refuse_other_training(given)
    if not (found := _conversation(given)):
        return _text_row(given, place)
    messages, context = found
    if "chosen" in given and messages[-1]["role"] != "assistant":
        raise ValueError(_PREFERENCES)
    system = given.get("system") or given.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages = _messages(system, "system", "system") + messages
        context += len(messages) - len(found[0])
    answers = list(filter(is_learned, messages[context:]))
    if not any(each["content"].strip() or any(map(each.get, CALL_KEYS)) for each in answers):
        raise ValueError("it has no answer from the assistant")
    if messages[0]["role"] == "assistant":
        raise ValueError("it starts with the assistant, who has nothing to answer")
    return Row(place, messages, context_messages=context, tools=given.get("tools"))


def is_learned(message: Message) -> bool:
    is_wanted = all(message.get(key, 1) for key in _LEARNING_KEYS) and not message.get("masked")
    return message["role"] == "assistant" and is_wanted


def _refuse_other_training(given: dict[str, Any]) -> None:
    """Without these columns, the rest of the row would teach something else than was meant."""
    for key in (key for key in _MEDIA if given.get(key)):
        raise ValueError(f"it has {key}, and bench trains only on text")
    for key in (key for key in ("label", "kto_tag") if given.get(key) is False):
        if "text" not in given:
            raise ValueError(f"its {key} is false, which marks an answer to avoid")


def _conversation(given: dict[str, Any]) -> tuple[list[Message], int] | None:
    """Returns the messages, and how many of them are only a prompt."""
    if "messages" in given:
        return _messages(given["messages"], "messages", ""), 0
    if "prompt" in given and "completion" in given:
        prompt = _messages(given["prompt"], "prompt", "user")
        return prompt + _messages(given["completion"], "completion", "assistant"), len(prompt)
    if "conversations" in given:
        return _messages(given["conversations"], "conversations", ""), 0
    if "instruction" in given and given.keys() & {"output", "response"}:
        return _alpaca(given), 1
    return None


def _text_row(given: dict[str, Any], place: str) -> Row:
    if "text" in given:
        if not checked_text(given["text"], "its text").strip():
            raise ValueError("its text is empty")
        return Row(place, [], given["text"])
    if "chosen" in given:
        raise ValueError(_PREFERENCES)
    if "prompt" in given:
        raise ValueError("its completion is missing or null")
    raise BenchError(f"{place}: it has only {', '.join(given)[:80] or 'empty values'}. {_FORMS}")


def _alpaca(given: dict[str, Any]) -> list[Message]:
    """Dolly has the same form, with `context` and `response`."""
    if given.get("history"):
        raise ValueError("it has a history, which bench reads only as `messages`")
    keys = ("instruction", "input", "context")
    parts = (checked_text(given.get(key, ""), f"its {key}") for key in keys)
    prompt = {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}
    answer = "output" if "output" in given else "response"
    return [prompt, *_messages(given[answer], answer, "assistant")]


def _joined(parts: list[Any], number: int) -> str:
    texts = []
    for part in parts:
        if not isinstance(part, dict) or part.get("type", "text") != "text":
            raise ValueError(f"message {number} has a part that is not text")
        texts.append(checked_text(part.get("text"), f"a part of message {number}"))
    return "".join(texts)


def _messages(value: Any, key: str, role_of_text: str) -> list[Message]:
    if role_of_text and isinstance(value, str):
        return [{"role": role_of_text, "content": checked_text(value, f"its {key}")}]
    if not isinstance(value, list) or not value:
        raise ValueError(f"its {key} is {value!r:.40}, not a list of messages")
    found = []
    for number, message in enumerate(value, 1):
        if key == "conversations" and isinstance(message, dict) and message.get("from"):
            role = _SHAREGPT_ROLES.get(str(message["from"]), message["from"])
            message = message | {"role": role, "content": message.get("value")}
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            has = isinstance(message, dict) and message.get("role")
            other = f", not {has!r:.40}" if has else ""
            raise ValueError(f"message {number} needs a role, one of {', '.join(_ROLES)}{other}")
        given = {name: each for name, each in message.items() if each is not None}
        content = given.get("content", "" if given.keys() & CALL_KEYS else None)
        if isinstance(content, list):
            content = _joined(content, number)
        for name in (name for name in _LEARNING_KEYS if given.get(name, 1) not in (0, 1)):
            raise ValueError(f"the {name} of message {number} is {given[name]!r:.20}, not 0 or 1")
        given["content"] = checked_text(content, f"its content in message {number}")
        found.append(given)
    return found
