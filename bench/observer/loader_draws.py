"""Notes the random numbers that a data loader draws, in whichever process loads its rows."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import fetch

from bench.observer import draws
from bench.observer.link import rank_and_workers
from bench.observer.patching import AfterImport, Original, around
from bench.wire.as_written import Draw


class LoaderDraws:
    def __init__(self, folder: Path, after_import: AfterImport) -> None:
        self._folder = folder
        self._generators_used = draws.GeneratorsUsed(after_import)
        around(fetch._IterableDatasetFetcher, "__init__", self._begin_stream)
        around(fetch._MapDatasetFetcher, "fetch", self._fetch)
        around(fetch._IterableDatasetFetcher, "fetch", self._fetch)

    def _begin_stream(self, original: Original, fetcher: Any, *more: Any, **named: Any) -> None:
        with self._watching_stream(fetcher):
            original(fetcher, *more, **named)
        fetcher._bench_is_new = True

    @contextmanager
    def _watching_stream(self, fetcher: Any) -> Iterator[None]:
        """A stream that shuffles has drawn from some generator by the time of its first batch."""
        before = self._generators_used.count, draws.states()
        yield
        has_drawn = before != (self._generators_used.count, draws.states())
        if has_drawn or draws.holds_generator(fetcher.dataset_iter):
            (self._folder / "stream-draws").touch()

    def _fetch(self, original: Original, fetcher: Any, indices: Any) -> Any:
        """This runs in a loader's workers too, so each process has a file of its own."""
        if "_bench_generators" not in vars(fetcher):
            fetcher._bench_generators = draws.generators_in([fetcher.dataset, fetcher.collate_fn])
        before = draws.states(fetcher._bench_generators)
        is_start = vars(fetcher).pop("_bench_is_new", False)
        with self._watching_stream(fetcher) if is_start else nullcontext():
            batch = original(fetcher, indices)
        if isinstance(indices, int):  # each row is a whole batch
            if indices < vars(fetcher).get("_bench_index", 0):
                (self._folder / "stream-draws").touch()
            fetcher._bench_index = indices
        worker = getattr(torch.utils.data.get_worker_info(), "id", None)
        for state in draws.drawn_from(before, draws.states(fetcher._bench_generators)):
            rank, dataset = rank_and_workers()[0], dataset_name(fetcher.dataset)
            draw = Draw("loader", state, rank, worker, dataset)
            append_line(self._folder / f"draws-{os.getpid()}.jsonl", draw)
        return batch


def append_line(file: Path, record: Any) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(vars(record), default=dataclasses.asdict) + "\n")


def dataset_name(dataset: Any) -> str:
    """Tells the training data from the validation data, in every process alike."""
    is_stream = isinstance(dataset, IterableDataset)
    length = len(dataset) if hasattr(dataset, "__len__") and not is_stream else None
    return f"{type(dataset).__name__} of {length}"
