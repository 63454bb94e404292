"""A checkpoint's content: whole tensors as safetensors, and the rest as JSON. Nothing is pickled.

The sample order, dropout and learning rate follow from the step's number, so they need no state.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from bench.wire.rank_config import CHECKPOINT_FILES
from bench.worker.digests import weights_digest
from bench.worker.protocol import Runner

WEIGHTS, OPTIMIZER, STATE = CHECKPOINT_FILES


def save(
    folder: Path, step: int, runner: Runner, model: Any, scaler: Any, for_numpy: bool = False
) -> str | None:
    """All ranks call this, and rank 0 writes. Returns the reason if it could not.

    `for_numpy` writes every tensor as fp32, since numpy has neither bf16 nor 8-bit floats.
    """
    weights, first = runner.weights(), runner.place.rank == 0
    try:
        state = {f"{name}/{key}": value for name, key, value in runner.optimizer_state() if first}
    except NotImplementedError as error:
        return str(error)
    if not first:
        return None
    if not state:
        return "the optimizer shows no state; the runner may have to define optimizer_state"
    facts = {
        "step": step,
        "scaler": scaler.state_dict(),
        "optimizer_numbers": {key: v for key, v in state.items() if not torch.is_tensor(v)},
        "optimizer_digest": _digest(state.items()),
        "weights_digest": weights_digest(weights),
    }
    try:
        moments = {key: value for key, value in state.items() if torch.is_tensor(value)}
        for name, tensors in ((WEIGHTS, model_tensors(weights, model)), (OPTIMIZER, moments)):
            typed = {key: each.float() if for_numpy else each for key, each in tensors.items()}
            write_tensors(folder / name, typed)
        (folder / STATE).write_text(json.dumps(facts, indent=1))
    except (OSError, NotImplementedError) as error:
        return reason(error)
    return None


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def load_weights(folder: Path, model: torch.nn.Module) -> None:
    """Call this before a stack wraps or shards the model."""
    model.load_state_dict(load_file(folder / WEIGHTS), strict=False)  # tied weights are saved once


def load_state(folder: Path, runner: Runner, scaler: Any) -> None:
    """Loads the state and reads it back from the stack, since a run must never go on from less."""
    facts = json.loads((folder / STATE).read_text())
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in (load_file(folder / OPTIMIZER) | facts["optimizer_numbers"]).items():
        name, _, key = path.rpartition("/")
        state[name][key] = value.clone() if torch.is_tensor(value) else value  # not left mapped
    runner.load_optimizer_state(state)
    if facts["scaler"]:
        scaler.load_state_dict(facts["scaler"])
    state.clear()
    loaded = ((f"{name}/{key}", value) for name, key, value in runner.optimizer_state())
    if (_digest(loaded), weights_digest(runner.weights())) != (
        facts["optimizer_digest"],
        facts["weights_digest"],
    ):
        raise RuntimeError(f"after loading {folder} the stack holds other values than were saved")


def model_tensors(weights: Mapping[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Returns the weights together with the buffers that Hugging Face's format keeps."""
    if odd := weights.keys() ^ {name for name, _ in model.named_parameters()}:
        raise NotImplementedError(f"the runner's weights() has other names, such as {min(odd)}")
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    return {**buffers, **weights}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    storages = [tensor.untyped_storage().data_ptr() for tensor in on_host.values()]
    if len(set(storages)) < len(storages):  # views of a stack's flat buffer
        on_host = {name: tensor.clone() for name, tensor in on_host.items()}
    try:
        save_file(on_host, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only its owner read


def _digest(state: Iterable[tuple[str, Any]]) -> str:
    each = {key: weights_digest({key: torch.as_tensor(value)}) for key, value in state}
    return hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()[:16]
