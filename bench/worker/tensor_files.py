"""Writes and reads named tensors as safetensors, in pieces if no process may hold them all."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from bench.worker.tensors import OnDemand


def write(
    path: Path, tensors: Iterable[tuple[str, torch.Tensor]], piece_bytes: float = math.inf
) -> dict[str, str]:
    """Returns each tensor's file name. That is `path`'s, unless there are several pieces.

    It takes all tensors even after an error, since the other ranks wait to send theirs.
    """
    files: dict[str, str] = {}
    piece: dict[str, torch.Tensor] = {}
    size, number, remaining = 0, 0, iter(tensors)

    def flush(file: Path) -> None:
        _write_file(file, piece)
        files.update(dict.fromkeys(piece, file.name))
        piece.clear()

    try:
        for name, tensor in remaining:
            if piece and size + tensor.nbytes > piece_bytes:
                size, number = 0, number + 1
                flush(path.with_stem(f"{path.stem}-{number:05}"))
            piece[name], size = tensor, size + tensor.nbytes
        flush(path.with_stem(f"{path.stem}-{number + 1:05}") if number else path)
    finally:
        for _ in remaining:
            pass
    return files


def read(path: Path) -> Mapping[str, torch.Tensor]:
    """A tensor is mapped from its file when it is asked for, and takes memory once it is read."""

    def tensor(name: str) -> torch.Tensor:
        with safe_open(files[name], "pt") as file:
            mapped: torch.Tensor = file.get_tensor(name)
            return mapped

    files: dict[str, Path] = {}
    for piece in sorted(path.parent.glob(f"{path.stem}*{path.suffix}")):
        with safe_open(piece, "pt") as file:
            files |= dict.fromkeys(file.keys(), piece)
    return OnDemand(files, tensor)


def _write_file(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    storages = [tensor.untyped_storage().data_ptr() for tensor in on_host.values()]
    if len(set(storages)) < len(storages):  # views of a stack's flat buffer
        on_host = {name: tensor.clone() for name, tensor in on_host.items()}
    try:
        save_file(on_host, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only its owner read
