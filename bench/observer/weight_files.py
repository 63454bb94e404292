"""The baseline's weights on disk: a file of raw values for each parameter, and an index.

Each rank writes and reads only its own shards, a block at a time, so no process holds a copy.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from bench.observer.patching import refuse
from bench.observer.sharding.shard import Shard

_BLOCK = 2**22
_SPARE_BYTES = 2**28


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def value_bytes(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def index(self) -> dict[str, Stored]:
        file = self.folder / "index.json"
        found = json.loads(file.read_text()) if file.exists() else {}
        return {name: Stored(tuple(shape), dtype) for name, (shape, dtype) in found.items()}

    def write_index(self, index: Mapping[str, Stored]) -> None:
        needed = sum(math.prod(each.shape) * each.value_bytes for each in index.values())
        self.folder.mkdir(exist_ok=True)
        written = sum(file.stat().st_blocks * 512 for file in self.folder.iterdir())  # other ranks'
        if (free := shutil.disk_usage(self.folder).free + written) < needed + _SPARE_BYTES:
            refuse(
                f"its weights need {needed / 2**30:.1f} GiB of disk while the scripts are "
                f"compared, and {free / 2**30:.1f} GiB are free. Free some room, or choose another "
                "disk: with --out, or for `bench check` with TMPDIR."
            )
        (self.folder / "index.json").write_text(json.dumps(index))

    def write(self, name: str, shard: Shard) -> None:
        self.folder.mkdir(exist_ok=True)
        with os.fdopen(os.open(self._file(name), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(shard.offset * shard.values.element_size())
            for block, data in _blocks(shard.values.flatten(), shard.values.element_size()):
                torch.frombuffer(data, dtype=block.dtype).copy_(block)
                file.write(data)

    def read(self, name: str, stored: Stored, into: Shard) -> None:
        flat = into.values.flatten()  # a copy, if the values are stored with their channels last
        with self._file(name).open("rb") as file:
            file.seek(into.offset * stored.value_bytes)
            for block, data in _blocks(flat, stored.value_bytes):
                file.readinto(data)
                block.copy_(torch.frombuffer(data, dtype=getattr(torch, stored.dtype)))
        if not into.values.is_contiguous():
            into.values.copy_(flat.view(into.values.shape))

    def _file(self, name: str) -> Path:
        return self.folder / hashlib.sha256(name.encode()).hexdigest()[:32]


def draft_of(file: Path) -> Path:
    """The launcher gives a draft its real name once the baseline's launch has succeeded."""
    return file.with_name(f"{file.name}.draft")


def _blocks(flat: torch.Tensor, value_bytes: int) -> Iterator[tuple[torch.Tensor, bytearray]]:
    for block in flat.split(_BLOCK) if len(flat) else ():
        yield block, bytearray(len(block) * value_bytes)
