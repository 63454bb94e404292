"""Gives a script the baseline's samples, where bench cannot choose its rows.

Each aligned launch leaves a tape of its batches. A further launch deals each step's samples on the
baseline's tape out to the batches on the script's own, whatever their number, size and layout.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.observer.batches import Epoch
from bench.observer.samples import (
    INPUT,
    MASK,
    POSITIONS,
    TARGET,
    Batch,
    Row,
    Sample,
    is_filler,
)
from bench.wire.as_written import Place
from bench.wire.observed import IGNORED_LABEL

_MOST_BYTES = 2**30
"""A rank's tape holds this much of its draws, and as much of its passes."""


class Recorded(NamedTuple):
    number: int
    """Of the draw or of the pass, among all that its rank made."""
    batch: Batch
    rank: int = 0


class Tape:
    def __init__(self) -> None:
        self._draws: list[tuple[Epoch, Recorded]] = []
        self._steps: list[list[Recorded]] = [[]]
        self._room: dict[Place, int] = {"loader": _MOST_BYTES, "model": _MOST_BYTES}

    def add_draw(self, number: int, batch: Batch, epoch: Epoch) -> None:
        if self._takes("loader", batch):
            self._draws.append((epoch, Recorded(number, batch.copy())))

    def add_pass(self, number: int, batch: Batch) -> None:
        if self._takes("model", batch):
            self._steps[-1].append(Recorded(number, batch))

    def draws_of(self, epoch: Epoch) -> list[Batch]:
        return [each.batch for own, each in self._draws if own is epoch]

    def end_step(self) -> None:
        self._steps.append([])

    def save(self, file: Path) -> None:
        def plain(batches: list[Recorded]) -> list[Any]:
            return [(each.number, each.batch.tensors, each.batch.is_time_first) for each in batches]

        draws = [each for epoch, each in self._draws if epoch.trains]
        if self._room["model"] >= 0:
            torch.save([plain(each) for each in (draws, *self._steps)], file)

    def _takes(self, place: Place, batch: Batch) -> bool:
        self._room[place] -= sum(x.numel() * x.element_size() for x in batch.tensors.values())
        return self._room[place] >= 0


class _Saved(NamedTuple):
    draws: list[Recorded]
    steps: list[list[Recorded]]
    """The passes of each step."""


class Replay:
    """Knows which rows each of this rank's draws or passes is to get."""

    def __init__(self, baseline: Path, own: Path, place: Place, rank: int) -> None:
        self.changed_counts = False
        """Whether a batch got other numbers of samples or targets than the script had counted."""
        self._rows: dict[int, list[Row]] = {}
        theirs, ours = _steps(baseline, place), _steps(own, place)
        self.is_time_first = any(each.batch.is_time_first for step in ours for each in step)
        masks = [each.batch.fields.get(MASK) for step in ours for each in step]
        widths = {0 if mask is None else mask.shape[1] for mask in masks}
        self._width = widths.pop() if len(widths) == 1 else 0
        """Set if the script pads all of its batches to one width."""
        for source, slots in zip(theirs, ours, strict=False):
            names = _names(source[0].batch, slots[0].batch, is_exact=place == "loader")
            for slot, rows in zip(slots, _dealt(source, slots), strict=True) if names else ():
                if slot.rank == rank:
                    self._rows[slot.number] = [[_renamed(s, names) for s in row] for row in rows]

    def fill(self, number: int, batch: Batch) -> Batch | None:
        """Returns all that was replayed, in the batch's layout, with any targets of the loss."""
        if not (rows := self._rows.get(number)) or not all(rows):
            return None
        counts = _counts(batch)
        batch.fill(rows, self._width)
        self.changed_counts |= counts != _counts(batch)
        known = {*rows[0][0], MASK, POSITIONS}
        tensors = {key: each.cpu().clone() for key, each in batch.fields.items() if key in known}
        for key in (key for key in rows[0][0] if key.startswith(TARGET)):
            is_per_token = batch.is_text and rows[0][0][key].ndim == 1
            tensors[key] = torch.full_like(tensors[INPUT], IGNORED_LABEL, dtype=torch.int64)
            if not is_per_token:
                tensors[key] = rows[0][0][key].new_zeros(len(tensors[INPUT]))
        replayed = Batch(tensors)
        replayed.fill(rows, self._width)
        return replayed


def _steps(folder: Path, place: Place) -> list[list[Recorded]]:
    """Returns the batches of each step, over all ranks."""
    tapes = [_load(file) for file in sorted(folder.glob("tape-*.pt"), key=_rank_of)]
    ranks = [tape.steps for tape in tapes]
    if place == "loader":
        needed = [[_count(step) for step in own] for own in ranks]
        if not any(tape.draws for tape in tapes[1:]):  # as with Accelerate's dispatcher
            needed = [[sum(step) for step in zip(*needed, strict=False)]]
        ranks = [[*_drawn_for(*each)] for each in zip(tapes, needed, strict=False)]
    if place == "loader" and not all(len(own) == len(tapes[0].steps) for own in ranks):
        return []
    rounds = (itertools.zip_longest(*step) for step in zip(*ranks, strict=False))
    steps = ([each for batches in step for each in batches if each] for step in rounds)
    return list(itertools.takewhile(bool, steps))


def _drawn_for(tape: _Saved, needed: Sequence[int]) -> Iterator[list[Recorded]]:
    """A loop may draw ahead, so its draws are assigned to steps by their numbers of samples."""
    draws = iter(tape.draws)
    for count in needed:
        own: list[Recorded] = []
        while _count(own) < count and (draw := next(draws, None)):
            own.append(draw)
        if _count(own) != count or any(each.batch.is_time_first for each in tape.steps[0]):
            return
        yield own


def _dealt(source: list[Recorded], slots: list[Recorded]) -> Iterator[list[Row]]:
    """Each slot gets its own share of the step. Packed rows stay whole, if both scripts pack."""
    rows = [row for each in source for row in each.batch.rows()]
    own = [[*each.batch.rows()] for each in slots]
    is_packed = any(len(row) > 1 for batch in own for row in batch)
    keeps_rows = len(rows) == sum(map(len, own)) and is_packed == any(len(r) > 1 for r in rows)
    if not keeps_rows:
        rows = [[each] for row in rows for each in row if not is_filler(each, row)]
    shares = [
        len(batch) if keeps_rows else _count([s]) for batch, s in zip(own, slots, strict=True)
    ]
    for batch, dealt in zip(own, _divided(rows, shares), strict=True):
        if is_packed and not keeps_rows:
            dealt = [[row[0] for row in part] for part in _divided(dealt, [1] * len(batch))]
        yield dealt


def _divided(rows: list[Row], shares: Sequence[int]) -> Iterator[list[Row]]:
    edges = [round(len(rows) * each / sum(shares)) for each in (0, *itertools.accumulate(shares))]
    return (rows[first:end] for first, end in itertools.pairwise(edges))


def _names(theirs: Batch, own: Batch, is_exact: bool) -> dict[str, str]:
    """Gives the script's name for each of the baseline's fields, or nothing if they do not fit.

    Fields are paired by name, and then by order. `is_exact` allows none to be left over.
    """

    def forms(batch: Batch) -> dict[str, object]:
        fields = {key: each for key, each in batch.fields.items() if key not in (MASK, POSITIONS)}
        return {k: (v.is_floating_point(), v.ndim, v.shape[2:]) for k, v in fields.items()}

    first, second = forms(theirs), forms(own)
    names = {key: key for key in first if second.get(key) == first[key] or key.startswith(TARGET)}
    for key in (key for key in first if key not in names and key != INPUT):
        free = (k for k in second if k not in names.values() and not k.startswith(TARGET))
        alike = (k for k in free if second[k] == first[key] and "#" in k + key and k != INPUT)
        if name := next(alike, None):
            names[key] = name
    fits = INPUT in names and (not is_exact or len(names) == len(first) == len(second))
    return names | {POSITIONS: POSITIONS} if fits else {}


def _renamed(sample: Sample, names: dict[str, str]) -> Sample:
    return {names[key]: each for key, each in sample.items() if key in names}


def _count(batches: Sequence[Recorded]) -> int:
    return sum(not is_filler(s, row) for each in batches for row in each.batch.rows() for s in row)


def _counts(batch: Batch) -> list[tuple[torch.Size, int]]:
    integers = (each for each in batch.fields.values() if not each.is_floating_point())
    shape, mask = batch.fields[INPUT].shape, batch.fields.get(MASK)
    ignored = [int((each == IGNORED_LABEL).sum()) for each in integers]
    return [(shape, each) for each in (*ignored, 0 if mask is None else int(mask.count_nonzero()))]


def _load(file: Path) -> _Saved:
    rank = _rank_of(file)
    draws, *steps = (
        [
            Recorded(number, Batch(tensors, is_time_first), rank)
            for number, tensors, is_time_first in own
        ]
        for own in torch.load(str(file), mmap=True, weights_only=True)
    )
    return _Saved(draws, steps)


def _rank_of(file: Path) -> int:
    return int(file.stem.removeprefix("tape-"))
