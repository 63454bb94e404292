"""Finds a script's model, gives it the baseline's weights, and sketches tensors."""

import functools
import gc
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from bench.wire.observed import Observation, Parameter
from bench.worker.tensors import dtype_name, gathered, is_sharded, sharded_like

_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_forward_module|_checkpoint_wrapped_module|base_model\.model)\."
)
_SAMPLED_VALUES = 16
_CHUNK = 2**14 + 27
"""A prime, so that no row length of a matrix lines up with it."""


def instances(kind: type) -> list[Any]:
    objects = gc.get_objects()
    if not any(each is torch.nn.Module for each in objects):  # the script has called gc.freeze()
        gc.unfreeze()
        gc.collect()  # or the garbage of this moment would be frozen too
        objects = gc.get_objects()
        gc.freeze()
    # isinstance would wake lazy proxy objects, which some libraries leave lying around.
    return [each for each in objects if issubclass(type(each), kind)]


def find_models(trained: Collection[int]) -> list[torch.nn.Module]:
    """Returns the outermost modules that hold any of these parameters, which are given by id."""
    held = {
        module: {id(p) for p in module.parameters()}
        for module in instances(torch.nn.Module)
        if "_parameters" in vars(module) and type(module).__hash__ is not None
    }
    # A script may keep a model inside an object of its own, so the largest holder is not unique.
    holders = [module for module, own in held.items() if not own.isdisjoint(trained)]
    models: list[torch.nn.Module] = []
    for module in sorted(holders, key=lambda m: (-len(held[m]), -len([*m.modules()]))):
        if all(held[module].isdisjoint(held[other]) for other in models):
            models.append(module)
    return sorted(models, key=lambda m: (type(m).__name__, [p.shape for p in m.parameters()]))


def named_parameters(models: list[torch.nn.Module], trained: list[Any]) -> dict[str, Any]:
    """Names each parameter as it would be named without the stack's wrappers around the model."""
    named: dict[str, Any] = {}
    for number, model in enumerate(models, 1):
        own = {_WRAPPERS.sub("", name): p for name, p in model.named_parameters()}
        while all(name.count(".") > 1 and name.startswith("model.") for name in own):
            own = {name.removeprefix("model."): p for name, p in own.items()}
        prefix = f"{type(getattr(model, 'module', model)).__name__}{number}." * (len(models) > 1)
        named |= {prefix + name: p for name, p in own.items()}
    known = {id(p) for p in named.values()}
    loose = [p for p in trained if id(p) not in known]
    return named | {f"parameter {number}": p for number, p in enumerate(loose, 1)}


def is_data_parallel(models: list[torch.nn.Module], parameters: Collection[Any]) -> bool:
    """Whether each rank trains the whole model on rows of its own, and can show its parameters."""
    classes = {c.__name__ for m in models for each in m.modules() for c in type(each).__mro__}
    if "FullyShardedDataParallel" in classes or any(hasattr(p, "ds_id") for p in parameters):
        return False
    splits = [
        [s for s in p.placements if not s.is_replicate()] for p in parameters if is_sharded(p)
    ]
    by_fsdp = "FSDPModule" in classes and all(len(each) <= 1 for each in splits)
    return by_fsdp or not splits


def share(named: dict[str, Any], file: Path, is_writer: bool, seen: Observation) -> dict[str, Any]:
    """Records the script's own weights, and replaces them with those in `file`, if it exists.

    Otherwise this script is the baseline, and its weights are saved. Returns the parameters by the
    baseline's names.
    """
    theirs = torch.load(file, mmap=True, weights_only=True) if file.exists() else {}
    shapes = ({name: tuple(p.shape) for name, p in each.items()} for each in (named, theirs))
    pairs, seen.matched_by_order = match(*shapes)
    renamed, saved = {}, {}
    for own_name, parameter in named.items():
        name = pairs.get(own_name) or own_name + "'" * (own_name in pairs.values())
        whole = gathered(parameter.detach())
        dtype, frozen = dtype_name(whole.dtype), not parameter.requires_grad
        seen.parameters[name] = Parameter(list(whole.shape), dtype, _statistics(whole), frozen)
        renamed[name] = parameter
        if own_name in pairs and whole.is_floating_point():
            with torch.no_grad():
                parameter.copy_(sharded_like(parameter, theirs[name].to(whole)))
        elif is_writer and not theirs:
            saved[name] = whole.cpu()
    if saved:
        torch.save(saved, file.with_suffix(".draft"))
    return renamed


def match(
    own: Mapping[str, tuple[int, ...]], theirs: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, str], bool]:
    """Pairs parameters of equal shape by name, by the end of the name, or else by their order.

    Also returns whether the order was needed, since that is only a guess.
    """
    pairs = {name: name for name, shape in own.items() if theirs.get(name) == shape}
    free = [name for name in theirs if name not in pairs]
    for name in (name for name in own if name not in pairs):
        alike = [other for other in free if theirs[other] == own[name]]
        alike = [o for o in alike if name.endswith(f".{o}") or o.endswith(f".{name}")]
        if len(alike) == 1:
            pairs[name] = alike[0]
            free.remove(alike[0])
    left = [name for name in own if name not in pairs]
    if left and [own[name] for name in left] == [theirs[name] for name in free]:
        return pairs | dict(zip(left, free, strict=True)), True
    return pairs, False


def sketch(tensor: torch.Tensor) -> list[float]:
    """Returns the norm and two random projections. Two tensors' projections differ by about as
    much as the tensors do, so they show a change of direction that the norms would hide."""
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().flatten()
    squares, projections = 0.0, torch.zeros(2, dtype=torch.float64, device=flat.device)
    for number, part in enumerate(flat.split(256 * _CHUNK)):
        rows = torch.nn.functional.pad(part.double(), (0, -len(part) % _CHUNK)).view(-1, _CHUNK)
        directions = _directions(flat.device)
        signs = directions.roll(-256 * number, 0)[: len(rows)].sign()
        projections += (rows @ directions * signs).sum(0)
        squares += float(rows.square().sum())
    return [rounded(value) for value in (math.sqrt(squares), *projections.tolist())]


def rounded(value: float) -> float:
    return float(f"{value:.7g}")


@functools.cache
def _directions(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_CHUNK, 2, generator=generator, dtype=torch.float64, device="cpu").to(device)


def _statistics(weights: torch.Tensor) -> list[float]:
    flat = weights.flatten().float()
    values = flat[len(flat) // (2 * _SAMPLED_VALUES) :: max(1, len(flat) // _SAMPLED_VALUES)]
    figures = [
        float(flat.mean()),
        float(flat.std(correction=0)),
        *values[:_SAMPLED_VALUES].tolist(),
    ]
    return [rounded(each) for each in figures]
