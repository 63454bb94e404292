"""Parses an event file line by line."""

import errno
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.store.events import GPU_FIGURES, GPU_SAMPLE, OPTIONAL_STEP_FIELDS, SAMPLE, STEP

UNREADABLE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)
_MOST_LINE_BYTES = 2**24


@dataclass
class Parsed:
    """Holds a file's steps and samples as arrays, and its other events with their line numbers."""

    steps: NDArray[Any] = field(default_factory=lambda: np.empty(0, STEP))
    samples: NDArray[Any] = field(default_factory=lambda: np.empty(0, SAMPLE))
    gpus: NDArray[Any] = field(default_factory=lambda: np.empty(0, GPU_SAMPLE))
    others: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    bad_lines: list[int] = field(default_factory=list)


def parse(path: Path) -> Parsed:
    parsed = Parsed()
    steps, samples, gpus = [], [], []
    cards: dict[str, int] = {}
    for number, line in enumerate(_lines(path), 1):
        try:
            fields = json.loads(line)
            if fields["event"] == "step":
                steps.append(np.array(step_row(fields), STEP))
            elif fields["event"] == "sample":
                sample, each_gpu = _sample_rows(fields, cards)
                samples.append(sample)
                gpus += each_gpu
            else:
                parsed.others.append((number, fields))
        except UNREADABLE:
            # An unterminated last line is still being written, or was when the run was killed.
            if line.endswith(b"\n") and line.strip():
                parsed.bad_lines.append(number)
    parsed.steps = np.array(steps, STEP)
    parsed.samples, parsed.gpus = np.array(samples, SAMPLE), np.array(gpus, GPU_SAMPLE)
    return parsed


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(_MOST_LINE_BYTES):
            if len(line) == _MOST_LINE_BYTES:
                raise OSError(errno.EFBIG, "it has a line of more than 16 MiB")
            yield line


def step_row(fields: dict[str, Any]) -> tuple[Any, ...]:
    for name in OPTIONAL_STEP_FIELDS:
        if fields.get(name) is None:
            fields[name] = np.nan
    return tuple(fields[name] for name in STEP.names or ())


def _sample_rows(
    fields: dict[str, Any], cards: dict[str, int]
) -> tuple[tuple[Any, ...], list[tuple[Any, ...]]]:
    training = fields["phase"] == "training"
    largest = max((size for size in fields["rank_memory_bytes"] if size is not None), default=None)
    sample = (
        float(fields["t"]),
        training,
        _float_or_nan(largest),
        _float_or_nan(fields.get("cpu_seconds")),
    )
    return sample, [
        (
            cards.setdefault(gpu["uuid"], len(cards)),
            training,
            *(_float_or_nan(gpu.get(name)) for name in GPU_FIGURES),
        )
        for gpu in fields["gpus"]
    ]


def _float_or_nan(value: Any) -> float:
    return math.nan if value is None else float(value)
