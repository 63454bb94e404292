"""Takes a batch apart into its samples, and lays other samples out as that batch has its own.

So padded, packed and time-first batches of any size can be compared, and stand in for each other.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from bench.observer.sketch import tensors_in
from bench.wire.observed import IGNORED_LABEL

Sample = dict[str, torch.Tensor]
"""A sample's part of each field of its batch, without the padding that a mask marks."""
Row = list[Sample]
"""Only a packed row has more than one."""
INPUT, MASK, POSITIONS, TARGET = "input", "attention_mask", "position_ids", "target"
LABELS = re.compile(r"label|target")
_BORDERS = re.compile(r"cu_seq")
_ALIASES = {"input_ids": INPUT, "positions": POSITIONS}


class Batch:
    """The tensors of a loader's batch or of a model's call, by the part that each plays."""

    def __init__(self, tensors: dict[str, torch.Tensor], is_time_first: bool = False) -> None:
        self.tensors, self.is_time_first = tensors, is_time_first and tensors[INPUT].ndim > 1
        self._is_flat = tensors[INPUT].ndim == 1 and POSITIONS in tensors

    @classmethod
    def of(cls, nested: Any, is_time_first: bool = False) -> Batch | None:
        """Tensors without a name are called #1, #2 and so on, apart from the input."""
        found = [(_ALIASES.get(key, key), each) for key, each in tensors_in(nested) if each.ndim]
        found = [(key, each) for key, each in found if _is_data(each)]
        if not found:
            return None
        first = max(range(len(found)), key=lambda at: _likeness_to_input(*found[at]))
        tensors = {INPUT: found.pop(first)[1]}
        for key, each in found:
            unnamed = sum(name.startswith("#") for name in tensors)
            tensors[key if key and key not in tensors else f"#{unnamed + 1}"] = each
        return cls(tensors, is_time_first)

    def copy(self) -> Batch:
        on_host = {key: each.detach().to("cpu", copy=True) for key, each in self.tensors.items()}
        return Batch(on_host, self.is_time_first)

    @property
    def fields(self) -> dict[str, torch.Tensor]:
        """Those tensors that have a part for each row, with the rows along the first axis."""
        shape, found = self.tensors[INPUT].shape, {}
        for key, each in self.tensors.items():
            if self._is_flat:
                found[key] = each[None]
            elif self.is_time_first and each.shape[:2] == shape[:2]:
                found[key] = each.transpose(0, 1)
            elif not self.is_time_first or each.ndim == 1 or key.startswith(TARGET):
                found[key] = each
        rows = len(found[INPUT])
        return {k: each for k, each in found.items() if len(each) == rows and _has_rows(k, each)}

    @property
    def is_text(self) -> bool:
        return not self.tensors[INPUT].is_floating_point() and self.fields[INPUT].ndim == 2

    @property
    def is_whole(self) -> bool:
        """Whether `fill` reaches all that may depend on the samples. A recurrent state follows."""
        left = {key for key in self.tensors.keys() - self.fields.keys() if not _BORDERS.match(key)}
        return all(self.is_time_first and self.tensors[key].is_floating_point() for key in left)

    def rows(self) -> Iterator[Row]:
        fields = {key: each.detach().cpu() for key, each in self.fields.items()}
        mask = fields.pop(MASK, None)
        for number in range(len(fields[INPUT])):
            row = {key: each[number] for key, each in fields.items()}
            if mask is not None and mask.shape == fields[INPUT].shape[:2]:
                row = _unpadded(row | {MASK: mask[number]})
            edges = self._edges(row) if self.is_text else []
            row.pop(MASK, None)
            yield [_cut(row, *each) for each in itertools.pairwise(edges)] if edges else [row]

    def fill(self, rows: Sequence[Row], least_width: int = 0) -> None:
        """Gives the batch's own tensor objects other values, which all their users then see."""
        own = self.fields
        per_token = [key for key, each in own.items() if each.shape[:2] == own[INPUT].shape[:2]]
        columns = {key: [self._joined(key, row) for row in rows] for key in own}
        width = max(least_width, 0, *(len(x) for key in per_token for x in columns[key] if x.ndim))
        new = {k: self._stacked(k, columns[k], width if k in per_token else None) for k in own}
        for key, stacked in reversed(new.items()):  # the input wins, if it is also the labels
            if self.is_time_first and key in per_token:
                stacked = stacked.transpose(0, 1).contiguous()
            replace_values(self.tensors[key], stacked[0] if self._is_flat else stacked)
        lengths = [len(each[INPUT]) for row in rows for each in row if each[INPUT].ndim]
        for key in filter(_BORDERS.match, self.tensors):
            replace_values(self.tensors[key], torch.tensor([0, *itertools.accumulate(lengths)]))

    def _edges(self, row: Sample) -> list[int]:
        """Returns where the samples of a packed row begin and end, or nothing for a plain row."""
        length, starts = len(row[INPUT]), set[int]()
        if (positions := row.get(POSITIONS)) is not None and positions.shape == (length,):
            starts |= {*((positions.diff() < 1).nonzero().flatten() + 1).tolist()}
        if (mask := row.get(MASK)) is not None:  # it may number the samples
            starts |= {*(mask.long().diff().nonzero().flatten() + 1).tolist()}
        for key in filter(_BORDERS.match, self.tensors) if len(self.fields[INPUT]) == 1 else ():
            starts |= {at for at in self.tensors[key].long().flatten().tolist() if 0 < at < length}
        return [0, *sorted(starts), length] if starts else []

    def _joined(self, key: str, row: Row) -> torch.Tensor:
        own = self.fields[key]
        parts = [self._part(key, sample, own, number) for number, sample in enumerate(row, 1)]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts[0].ndim else parts[0]

    def _part(self, key: str, sample: Sample, own: torch.Tensor, number: int) -> torch.Tensor:
        length = len(sample[INPUT]) if sample[INPUT].ndim else 1
        if key == MASK:
            return torch.full([length], number if own.max() > 1 else 1, device="cpu")
        if key == POSITIONS and key not in sample:
            return torch.arange(length, device="cpu") + int(own.min())
        if key not in sample:  # such as labels that the baseline only gives to its loss function
            is_per_token = self.is_text and own.shape == self.fields[INPUT].shape
            return torch.full([length], self._filler(key)) if is_per_token else own[0].cpu()
        if key in self._without_first_labels:
            return sample[key].index_fill(0, torch.tensor(0, device="cpu"), IGNORED_LABEL)
        return sample[key]

    @cached_property
    def _without_first_labels(self) -> set[str]:
        """Packing must keep a sample's last token from being trained to predict the next one's."""
        later = [sample for row in self.rows() for sample in row[1:]]
        keys = {key for key in self.fields if LABELS.search(key) and not key.startswith(TARGET)}
        firsts = {key: {int(s[key].flatten()[0]) for s in later} for key in keys}
        return {key for key, found in firsts.items() if found == {IGNORED_LABEL}}

    def _stacked(self, key: str, rows: list[torch.Tensor], width: int | None) -> torch.Tensor:
        if not rows[0].ndim:
            return torch.stack(rows)
        shape = (len(rows), width or max(map(len, rows)), *rows[0].shape[1:])
        if all(len(each) == shape[1] for each in rows):
            return torch.stack(rows)
        stacked = torch.full(shape, self._filler(key), dtype=rows[0].dtype, device="cpu")
        pads_left = width and MASK in self.fields and not self.fields[MASK][:, 0].all()
        for into, row in zip(stacked, rows, strict=True):
            into[slice(shape[1] - len(row), None) if pads_left else slice(len(row))] = row
        return stacked

    def _filler(self, key: str) -> float:
        """Returns the value with which the script pads this field."""
        own, mask = self.fields[key], self.fields.get(MASK)
        if mask is not None and own.shape == mask.shape and not mask.all():
            return own[mask == 0][-1].item()
        if own.is_floating_point() or own.ndim != 2 or key in (MASK, POSITIONS):
            return 0
        if LABELS.search(key) or (own == IGNORED_LABEL).any():
            return IGNORED_LABEL
        return padding_token(own) or 0


def padding_token(ids: torch.Tensor) -> int | None:
    """Without a mask, padding shows only as rows that end in several equal tokens."""
    ends = ids[:, -1][ids[:, -1] == ids[:, -2]] if ids.shape[1] > 1 else ids[:0]
    return int(ends.mode().values) if len(ends) else None


def replace_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    tensor.data = values.to(tensor.device, tensor.dtype, copy=True)


def is_filler(sample: Sample, row: Row) -> bool:
    """The padding at the end of a packed row has the position 0 in every place."""
    return len(row) > 1 and len(sample[INPUT]) == 1


def _is_data(tensor: torch.Tensor) -> bool:
    is_unusual = tensor.is_meta or tensor.is_complex() or tensor.is_quantized
    return tensor.grad_fn is None and not is_unusual


def _likeness_to_input(key: str, tensor: torch.Tensor) -> tuple[bool, bool, bool]:
    is_auxiliary = bool(LABELS.search(key)) or "mask" in key or key == POSITIONS
    return key == INPUT, not is_auxiliary, tensor.ndim > 1


def _has_rows(key: str, tensor: torch.Tensor) -> bool:
    """A mask over pairs of tokens cannot be cut into samples."""
    return not _BORDERS.match(key) and not (key in (MASK, POSITIONS) and tensor.ndim != 2)


def _unpadded(row: Sample) -> Sample:
    """A decoder's labels may have the encoder's width, and then reach into its padding."""
    kept, found = row[MASK] != 0, dict(row)
    for key, each in row.items() if kept.any() and not kept.all() else ():
        if each.shape[:1] == kept.shape and (key == INPUT or len(each[~kept].unique()) == 1):
            found[key] = each[kept]
    if POSITIONS in row and row[POSITIONS].shape == kept.shape and kept.any():
        found[POSITIONS] = row[POSITIONS][kept]
    return found


def _cut(row: Sample, start: int, end: int) -> Sample:
    shape = row[INPUT].shape
    return {key: each[start:end] if each.shape == shape else each for key, each in row.items()}
