"""Shows a row of tokens that two scripts give their models in different forms."""

from itertools import groupby
from typing import NamedTuple

from bench.parity.evidence import Pair
from bench.parity.findings import Cause
from bench.wire.observed import IGNORED_LABEL, Text

_SHOWN_TOKENS = 40
_BEFORE_THE_DIFFERENCE = 8


class Row(NamedTuple):
    key: str
    """The field of the batch that differs."""
    text: str


def packed_samples_meet(pair: Pair) -> Cause | None:
    """A model finds the borders of packed samples by their positions, unless it is given a mask."""
    if not (texts := _texts(pair)) or texts[0].ids != texts[1].ids:
        return None
    apart = [text.is_packed and text.attention_mask is None for text in texts]
    if apart[0] == apart[1] or texts[0].labels != texts[1].labels:
        return None
    joins, text = (pair.b, texts[1]) if apart[0] else (pair.a, texts[0])
    why = "an attention_mask that does not keep them apart"
    if not text.is_packed:
        why = "no position_ids that show where each begins, and so no mask between them"
    return Cause(
        "samples",
        f"{joins.label} packs several samples into a row, and gives its model {why}, so they "
        f"attend to each other. The row is {_shown(text, 0)}.",
        "attention_mask" if text.is_packed else "position_ids",
        step=1,
    )


def differing_row(pair: Pair) -> Row | None:
    if not (texts := _texts(pair)):
        return None
    x, y = texts
    b, first, second = pair.b.label, _unpadded(x), _unpadded(y)
    key, how, at = "input_ids", "has other tokens", _first_difference(first, second)
    if first == second:
        key, how = "labels", _other_labels(x.labels or [], y.labels or [])
        at = _first_difference(x.labels or [], y.labels or [])
    elif x.ids == y.ids:
        key, how = "attention_mask", "has another attention_mask"
    elif at >= min(len(first), len(second)) - 1:
        how = f"ends after {len(second)} tokens and not after {len(first)}"
    start = max(0, at - _BEFORE_THE_DIFFERENCE)
    rows = f"{_shown(y, start)} in {b}, and {_shown(x, start)} in {pair.a.label}"
    legend = " (brackets mark the places that have a label)" if x.labels or y.labels else ""
    return Row(key, f"One row of {b} {how}. It reads {rows}{legend}.")


def _texts(pair: Pair) -> list[Text]:
    """Each script was held against the experiment's first, which may be neither of these."""
    x, y = (seen.by_layer.texts if seen.by_layer else [] for seen in (pair.x, pair.y))
    if x and y:
        return [x[1], y[1]] if x[0] == y[0] and x[1] != y[1] else []
    return y or x[::-1]


def _other_labels(x: list[int], y: list[int]) -> str:
    def is_shift_of(early: list[int], late: list[int]) -> bool:
        both = [each for each in zip(early, late[1:], strict=False) if IGNORED_LABEL not in each]
        return len(both) > 1 and all(first == second for first, second in both)

    if all(p == q or IGNORED_LABEL in (p, q) for p, q in zip(x, y, strict=False)):
        return "has labels in other places"
    if is_shift_of(y, x) or is_shift_of(x, y):
        return "has its labels shifted by one place, as when a script and its model both shift them"
    return "has other labels"


def _unpadded(text: Text) -> list[int]:
    mask = text.attention_mask or [1] * len(text.ids)
    return [token for token, is_seen in zip(text.ids, mask, strict=True) if is_seen]


def _first_difference(x: list[int], y: list[int]) -> int:
    places = (at for at, (p, q) in enumerate(zip(x, y, strict=False)) if p != q)
    return next(places, min(len(x), len(y)))


def _shown(text: Text, start: int) -> str:
    tokens = text.tokens or [str(each) for each in text.ids]
    # Some tokenizers keep the space before a word in its token, and others drop it.
    space = "" if any(" " in each for each in tokens) else " "
    has_label = [each != IGNORED_LABEL for each in text.labels or [IGNORED_LABEL] * len(tokens)]
    shown = list(zip(tokens, has_label, strict=True))[start : start + _SHOWN_TOKENS]
    parts = ["..."] if start else []
    for is_labelled, run in groupby(shown, key=lambda each: each[1]):
        words = space.join(token for token, _ in run)
        parts.append(f"[{words}]" if is_labelled else words)
    if start + _SHOWN_TOKENS < len(tokens):
        parts.append("...")
    return repr(space.join(parts))
