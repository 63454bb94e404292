"""Writes down the first samples that a script chooses for itself, at its loader and its model."""

import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

from bench.observer.batches import Epoch
from bench.observer.samples import Batch
from bench.observer.summaries import form_of, summaries
from bench.wire.as_written import KEPT_SAMPLES, OwnBatch, Place


class OwnSamples:
    def __init__(self, write: Callable[[OwnBatch], None]) -> None:
        self._write = write
        self._counts: dict[Place, int] = {"loader": 0, "model": 0}
        self._drawn: weakref.WeakKeyDictionary[Epoch, list[OwnBatch]] = weakref.WeakKeyDictionary()
        """Batches of loaders that have not been trained on, and may be for an evaluation."""
        self._last_step = 0

    def note_draw(self, epoch: Epoch, nested: Any) -> None:
        waiting = self._drawn.setdefault(epoch, [])
        count = self._counts["loader"] + sum(len(each.samples) for each in waiting)
        if count < KEPT_SAMPLES and (batch := Batch.of(nested)):
            worker = (epoch.draws - 1) % epoch.workers if epoch.workers else None
            waiting.append(_summed_up("loader", batch, worker=worker))

    def note_pass(self, batch: Batch | None, step: int, epoch: Epoch | None) -> None:
        """Steps are noted whole, so that their samples can be counted."""
        found = self._drawn.pop(epoch, []) if epoch else []
        if batch and (self._counts["model"] < KEPT_SAMPLES or step == self._last_step):
            self._last_step = step
            found.append(_summed_up("model", batch, step=step))
        for each in found:
            self._counts[each.place] += len(each.samples)
            self._write(each)


def _summed_up(place: Place, batch: Batch, step: int = 0, worker: int | None = None) -> OwnBatch:
    samples = list(islice(summaries(batch), KEPT_SAMPLES))
    return OwnBatch(place, form_of(batch), samples, step, worker)
