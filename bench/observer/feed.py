"""Notes the samples of the aligned steps, and in a replay swaps them for the baseline's."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bench.observer import draws
from bench.observer.batches import Epoch
from bench.observer.given import Given
from bench.observer.replay import Replay, Tape
from bench.observer.samples import INPUT, Batch
from bench.observer.summaries import summaries
from bench.wire.as_written import KEPT_SAMPLES, Place
from bench.wire.observed import Observation, ObservedStep, ObserverConfig, Replayed

_READING_SECONDS = 3.0


class Feed:
    def __init__(self, config: ObserverConfig, seen: Observation) -> None:
        self.given = Given()
        self._config, self._seen = config, seen
        self._tape = None if config.is_alone or config.replays_at else Tape()
        self._replay: Replay | None = None
        self._counts: dict[Place, int] = {"loader": 0, "model": 0}
        self.rank = 0
        """That of the first of the ranks that need the same rows as this one."""
        if config.replays_at == "model":
            self.given.replace_call = lambda call: self._replayed("model", call)

    def note_draw(self, epoch: Epoch, nested: Any) -> None:
        if not epoch.trains:  # any call since the last backward pass was an evaluation's
            self.given.forget()
        if torch.is_grad_enabled() and (batch := Batch.of(nested)):
            if self._tape:
                self._tape.add_draw(self._counts["loader"], batch, epoch)
            elif self._config.replays_at == "loader":
                self._replayed("loader", batch)
        self._counts["loader"] += 1

    def end_pass(self, step: ObservedStep) -> None:
        if batch := self.given.take():
            found = list(islice(summaries(batch), KEPT_SAMPLES))
            step.samples += [each.inputs for each in found]
            step.labels += sum(each.labels for each in found)
            self._seen.is_packed |= len(found) > len(batch.fields[INPUT])
            self._seen.has_more_inputs = self.given.has_more
            if self._tape:
                self._tape.add_pass(self._counts["model"], batch)
        self._counts["model"] += 1

    def end_step(self, is_last: bool, own_rank: int) -> None:
        if self._tape and not is_last:
            self._tape.end_step()
        elif self._tape and own_rank == self.rank:
            self._tape.save(Path(self._config.folder, f"tape-{self.rank}.pt"))

    def read_to_the_end(self, epoch: Epoch) -> None:
        """Counts a short stream's samples after the last step. Only that shows whether it leaves
        some out, as one does that is sharded twice. A thread reads it, since it may block."""
        iterator, tape = epoch.iterator(), self._tape
        if iterator is None or tape is None:
            return
        digests = [each.inputs for batch in tape.draws_of(epoch) for each in summaries(batch)]
        deadline, ended = time.monotonic() + _READING_SECONDS, threading.Event()

        def read() -> None:
            try:
                while time.monotonic() < deadline and (batch := Batch.of(iterator._next_data())):
                    digests.extend(each.inputs for each in summaries(batch))
            except StopIteration:
                ended.set()
            except Exception:  # the script would have met this error much later
                return

        (reader := threading.Thread(target=read, daemon=True)).start()
        reader.join(_READING_SECONDS)
        if ended.is_set():
            self._seen.stream_samples = [len({*digests}), len(digests)]

    @contextmanager
    def seeded_call(self, seed: int) -> Iterator[None]:
        """Seeds what the model draws, where no loader's draw has. Afterwards the generators are put
        back, since the script may draw its rows from them."""
        on_gpu = torch.cuda.is_initialized()
        own = [torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else []
        with draws.seeded(seed, own):
            before = draws.states()
            yield
            self._seen.random |= draws.states() != before

    def _replayed(self, place: Place, batch: Batch) -> Batch | None:
        if not self._replay:
            folder = Path(self._config.baseline or "")
            self._replay = Replay(folder / "tapes", folder / "own-tapes", place, self.rank)
        if place == "model":
            self.given.is_time_first = batch.is_time_first = self._replay.is_time_first
        if found := self._replay.fill(self._counts[place], batch):
            self._seen.replayed = Replayed(place, self._replay.changed_counts)
        return found
