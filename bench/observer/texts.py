"""Finds a row of tokens that two scripts give their models in different forms."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from bench.observer.frameworks import transformers
from bench.wire.observed import IGNORED_LABEL, Text

_MOST_ROWS = 16
_MOST_TOKENS = 4096
_FIELDS = ("labels", "attention_mask", "position_ids")


def rows_of(
    ids: torch.Tensor | None, given: Mapping[str, torch.Tensor], targets: torch.Tensor | None
) -> list[Text]:
    """`given` are the model's arguments. Labels that bypass it are the loss function's targets."""
    if ids is None or ids.is_floating_point() or ids.ndim != 2:
        return []
    fields = {key: given[key] for key in _FIELDS if key in given}
    if targets is not None and targets.numel() == ids.numel():
        fields.setdefault("labels", targets.reshape(ids.shape))
    fields = {key: each.long() for key, each in fields.items() if each.shape == ids.shape}
    return [
        Text(
            ids[row, :_MOST_TOKENS].tolist(),
            **{key: each[row, :_MOST_TOKENS].tolist() for key, each in fields.items()},
        )
        for row in range(min(len(ids), _MOST_ROWS))
    ]


def first_that_differs(theirs: list[Text], own: list[Text]) -> list[Text]:
    """Returns one row of each script, or nothing, so that no more of the data is stored."""
    for pair in zip(theirs, own, strict=False):
        first, second = map(_essence, pair)
        if first != second:
            return [_decoded(each) for each in pair]
    return []


def _essence(text: Text) -> tuple[object, ...]:
    """Leaves out padding, and whatever only spells out a default."""
    unmasked = [at for at in range(len(text.ids)) if (text.attention_mask or text.ids)[at]]
    labels = [(at, x) for at, x in enumerate(text.labels or ()) if x != IGNORED_LABEL]
    first = unmasked[0] if unmasked else 0
    return (
        [text.ids[at] for at in unmasked],
        [(at - first, label) for at, label in labels],
        (text.position_ids, text.attention_mask is None) if text.is_packed else None,
    )


def _decoded(text: Text) -> Text:
    if tokenizer := transformers.tokenizer():
        with suppress(Exception):  # it need not be this model's, and may refuse the ids
            text.tokens = [tokenizer.decode([each], skip_special_tokens=False) for each in text.ids]
    return text
