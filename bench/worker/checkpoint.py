"""A checkpoint's content: whole tensors as safetensors, and the rest as JSON. Nothing is pickled.

The sample order, dropout and learning rate follow from the step's number, so they need no state.
A stack that shards gathers one tensor at a time, and rank 0 writes them in pieces.
"""

import hashlib
import json
import math
import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bench.wire.rank_config import CHECKPOINT_FILES
from bench.worker import lora, tensor_files
from bench.worker.digests import weights_digest
from bench.worker.protocol import Runner
from bench.worker.tensors import OnDemand

WEIGHTS, OPTIMIZER, STATE = CHECKPOINT_FILES
_PIECE_BYTES = 2**26
_EXPORTED_PIECE_BYTES = 2**31
Tensors = Iterable[tuple[str, torch.Tensor]]


def save(
    folder: Path, step: int, runner: Runner, model: Any, scaler: Any, for_numpy: bool = False
) -> str | None:
    """All ranks call this, and rank 0 writes. Returns the reason if it could not.

    `for_numpy` writes every tensor as fp32, since numpy has neither bf16 nor 8-bit floats.
    """
    weights, numbers, digests = runner.weights(), {}, {}

    def moments() -> Iterator[tuple[str, torch.Tensor]]:
        for name, key, value in runner.optimizer_state():
            if runner.place.rank == 0:
                digests[f"{name}/{key}"] = _value_digest(value)
            if torch.is_tensor(value):
                yield f"{name}/{key}", value
            else:
                numbers[f"{name}/{key}"] = value

    # What LoRA has frozen is still in the initial state.
    frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
    trained = ((name, weights[name]) for name in weights if name not in frozen)
    piece_bytes = _PIECE_BYTES if runner.shards_state and not for_numpy else math.inf
    facts, problems = dict[str, Any](step=step, weights_digest=weights_digest(weights)), []
    for file, tensors in (OPTIMIZER, moments()), (WEIGHTS, _with_buffers(trained, weights, model)):
        typed = ((name, each.float() if for_numpy else each) for name, each in tensors)
        try:
            _write(runner, folder / file, typed, piece_bytes)
        except (OSError, NotImplementedError) as error:
            problems.append(_reason(error))  # rank 0 must go on gathering, as the others do
    if runner.place.rank or problems:
        return next(iter(problems), None)
    if not digests:
        return "the optimizer shows no state; the runner may have to define optimizer_state"
    facts |= {
        "scaler": scaler.state_dict(),
        "optimizer_numbers": numbers,
        "optimizer_digest": _joined(digests),
    }
    try:
        (folder / STATE).write_text(json.dumps(facts, indent=1))
    except OSError as error:
        return _reason(error)
    return None


def export(folder: Path, runner: Runner, model: Any, initial_state: Path) -> str | None:
    """Saves a model that `from_pretrained` loads. All ranks call this together."""
    weights = runner.weights()
    tensors = _with_buffers(lora.merged(weights, model), weights, model)
    piece_bytes = _EXPORTED_PIECE_BYTES if runner.shards_state else math.inf
    try:
        if files := _write(runner, folder / WEIGHTS, tensors, piece_bytes):
            shutil.copy(initial_state / "config.json", folder)
        if len(set(files.values())) > 1:
            index = json.dumps({"metadata": {}, "weight_map": files})
            (folder / f"{WEIGHTS}.index.json").write_text(index)
    except (OSError, NotImplementedError) as error:
        return _reason(error)
    return None


def load_weights(folder: Path, model: torch.nn.Module, leave_mapped: bool = False) -> None:
    """Call this before a stack wraps or shards the model."""
    saved, parameters = tensor_files.read(folder / WEIGHTS), dict(model.named_parameters())
    for name, target in model.state_dict().items():
        if leave_mapped and name in saved and name in parameters:
            parameters[name].data = saved[name]
        elif name in saved:  # tied weights are saved once, and frozen ones not at all
            target.copy_(saved[name])


def load_state(folder: Path, runner: Runner, scaler: Any) -> None:
    """Loads the state and reads it back from the stack, since a run must never go on from less."""
    facts = json.loads((folder / STATE).read_text())
    tensors, numbers = tensor_files.read(folder / OPTIMIZER), facts["optimizer_numbers"]
    paths: dict[str, dict[str, str]] = defaultdict(dict)
    for path in chain(tensors, numbers):
        name, _, key = path.rpartition("/")
        paths[name][key] = path

    def state_of(name: str) -> dict[str, Any]:
        own = paths[name].items()
        return {key: numbers[at] if at in numbers else tensors[at].clone() for key, at in own}

    runner.load_optimizer_state(OnDemand(paths, state_of))
    if facts["scaler"]:
        scaler.load_state_dict(facts["scaler"])
    loaded = {f"{name}/{key}": _value_digest(each) for name, key, each in runner.optimizer_state()}
    found = _joined(loaded), weights_digest(runner.weights())
    if found != (facts["optimizer_digest"], facts["weights_digest"]):
        raise RuntimeError(f"after loading {folder} the stack holds other values than were saved")


def _write(runner: Runner, path: Path, tensors: Tensors, piece_bytes: float) -> dict[str, str]:
    if runner.place.rank == 0:
        return tensor_files.write(path, tensors, piece_bytes)
    deque(tensors, maxlen=0)  # takes part in each gather
    return {}


def _with_buffers(tensors: Tensors, weights: Mapping[str, Any], model: Any) -> Tensors:
    """Adds the buffers that Hugging Face's format keeps."""
    if odd := set(weights) ^ {name for name, _ in model.named_parameters()}:
        raise NotImplementedError(f"the runner's weights() has other names, such as {min(odd)}")
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), buffer
    yield from tensors


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _value_digest(value: Any) -> str:
    return weights_digest({"": torch.as_tensor(value)})


def _joined(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
