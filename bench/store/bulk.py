"""Parses a large, undamaged event file in one pass, ten times faster than line by line."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from bench.store.events import GPU_FIGURES, GPU_SAMPLE, OPTIONAL_STEP_FIELDS, SAMPLE, STEP
from bench.store.lines import Parsed

_STEP_FIELDS = [(name, pa.from_numpy_dtype(STEP[name])) for name in STEP.names or ()]
_FLAGS = ("throttled", "power_capped")
_GPU = pa.struct(
    [("uuid", pa.string())]
    + [(name, pa.bool_() if name in _FLAGS else pa.float64()) for name in GPU_FIGURES]
)
_SAMPLE_FIELDS = [
    ("t", pa.float64()),
    ("phase", pa.string()),
    ("rank_memory_bytes", pa.list_(pa.float64())),
    ("cpu_seconds", pa.float64()),
    ("gpus", pa.list_(_GPU)),
]


def parse(data: bytes, kind: str) -> Parsed | None:
    """Parse a file of mostly `kind` events, `step` or `sample`. Return None if it is irregular."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    if not len(ends) or ends[-1] != len(data):
        return None
    fields = _STEP_FIELDS if kind == "step" else _SAMPLE_FIELDS
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=2**18),
            pyarrow.json.ParseOptions(
                pa.schema([("event", pa.string()), *fields]), unexpected_field_behavior="ignore"
            ),
        )
        if len(table) != len(ends) or table["event"].null_count:
            return None
        wanted = pc.equal(table["event"], kind)
        parsed = _steps(table.filter(wanted)) if kind == "step" else _samples(table.filter(wanted))
        for row in np.flatnonzero(~wanted.to_numpy()).tolist():
            parsed.others.append((row + 1, json.loads(data[row and ends[row - 1] : ends[row]])))
    except (pa.ArrowException, ValueError, RecursionError):
        return None
    return parsed


def _steps(table: Any) -> Parsed:
    steps = np.empty(len(table), STEP)
    for name in STEP.names or ():
        steps[name] = _values(table[name], optional=name in OPTIONAL_STEP_FIELDS)
    return Parsed(steps=steps)


def _samples(table: Any) -> Parsed:
    if any(table[name].null_count for name in ("phase", "rank_memory_bytes", "gpus")):
        raise ValueError("a field is missing")
    samples = np.empty(len(table), SAMPLE)
    samples["t"] = _values(table["t"], optional=False)
    samples["training"] = _values(pc.equal(table["phase"], "training"))
    samples["cpu_seconds"] = _values(table["cpu_seconds"])
    memory, largest = table["rank_memory_bytes"].combine_chunks(), np.full(len(table), np.nan)
    np.fmax.at(largest, _values(memory.value_parent_indices()), _values(memory.flatten()))
    samples["largest_memory_bytes"] = largest

    lists = table["gpus"].combine_chunks()
    each = lists.flatten()
    gpus = np.empty(len(each), GPU_SAMPLE)
    gpus["card"] = _values(each.field("uuid").dictionary_encode().indices, optional=False)
    gpus["training"] = samples["training"][_values(lists.value_parent_indices())]
    for name in GPU_FIGURES:
        gpus[name] = _values(each.field(name).cast(pa.float64()))
    return Parsed(samples=samples, gpus=gpus)


def _values(column: Any, optional: bool = True) -> NDArray[Any]:
    if column.null_count and not optional:
        raise ValueError("a field is missing")
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return values
