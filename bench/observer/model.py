"""Finds a script's model, and names its parts as they would be named without a stack's wrappers."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from bench.observer.frameworks import fsdp
from bench.observer.patching import instances
from bench.observer.sharding.parameters import Held
from bench.wire.observed import Settings
from bench.worker.tensors import is_sharded, local

_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_forward_module|_(checkpoint|fsdp)_wrapped_module"
    r"|base_model\.model)\."
)
_LONGEST_SETTING = 40
_MAY_BE_NONE = re.compile(r"^eps$|clamp|clip|cap")


class Model:
    """All modules that hold a trained parameter, and any trained parameter outside of them."""

    def __init__(self, optimizers: Iterable[Any], given: torch.nn.Module | None = None) -> None:
        groups = (group for each in optimizers for group in each.param_groups)
        trained = {id(p): p for group in groups for p in group["params"]}
        if given is not None and trained.keys() <= {*map(id, given.parameters())}:
            self.roots = [given]
        else:
            trained |= {id(p): p for p in given.parameters()} if given is not None else {}
            self.roots = _outermost_holders(trained)
        self.parameters: dict[str, Held] = {}
        self.names: dict[torch.nn.Module, str] = {}
        """A wrapper has the name of what it wraps, and an only root has the empty name."""
        for number, root in enumerate(self.roots, 1):
            prefix = ""
            if len(self.roots) > 1:
                prefix = f"{type(getattr(root, 'module', root)).__name__}{number}."
            own = dict(fsdp.named_parameters(root))
            plain = _unwrapper(own)
            self.parameters |= {prefix + plain(name): held for name, held in own.items()}
            for name, module in root.named_modules():
                self.names[module] = (prefix + plain(f"{name}.")).rstrip(".")
        self.modules = {name: module for module, name in self.names.items()}
        """The innermost module of each name."""
        known = {id(each.tensor) for each in self.parameters.values()}
        loose = (Held(p) for p in trained.values() if id(p) not in known)
        self.parameters |= {f"parameter {number}": p for number, p in enumerate(loose, 1)}

    @property
    def has_unmarked_shards(self) -> bool:
        """Megatron and transformers give each rank a plain tensor with its part of a layer."""
        tensors = [each.tensor for each in self.parameters.values()]
        is_split = any((vars(module).get("_tp_size") or 1) > 1 for module in self.names)
        is_split &= not any(map(is_sharded, tensors))
        return is_split or any(getattr(each, "tensor_model_parallel", False) for each in tensors)

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{key}".lstrip("."): local(buffer.detach())
            for name, module in self.modules.items()
            for key, buffer in module.named_buffers(recurse=False)
            if buffer.numel() and buffer.layout == torch.strided and not buffer.is_complex()
        }

    def settings(self) -> dict[str, Settings]:
        found: dict[str, Settings] = {
            name: {"class": type(module).__name__, **_plain(vars(module))}
            for name, module in self.modules.items()
        }
        if hasattr(config := getattr(self.modules.get(""), "config", None), "__dict__"):
            found["config"] = _plain(vars(config))
            for nested in (each for each in vars(config).values() if isinstance(each, dict)):
                found["config"] |= _plain(nested)
        return found


def is_training(module: torch.nn.Module) -> bool:
    """Whether this call of a module belongs to a pass that a backward pass may follow."""
    return torch.is_grad_enabled() or (module.training and is_in_autograd_function())


def is_in_autograd_function() -> bool:
    """Reentrant checkpointing runs the forward pass there, and so without gradients."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _outermost_holders(trained: Collection[int]) -> list[torch.nn.Module]:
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
    places = {parameter: place for place, parameter in enumerate(trained)}

    def order(model: torch.nn.Module) -> tuple[str, list[torch.Size], int]:
        """Twin networks are told apart by their places in the optimizers."""
        first = min(places[each] for each in held[model] if each in places)
        return type(model).__name__, [p.shape for p in model.parameters()], first

    return sorted(models, key=order)


def _unwrapper(parameters: Iterable[str]) -> Callable[[str], str]:
    """A script's own wrapper usually keeps the real model in an attribute called `model`."""
    names, depth = [_WRAPPERS.sub("", name) for name in parameters], 0
    while names and all(name.count(".") > 1 and name.startswith("model.") for name in names):
        names, depth = [name.removeprefix("model.") for name in names], depth + 1
    return lambda name: re.sub(rf"^(model\.){{0,{depth}}}", "", _WRAPPERS.sub("", name))


def _plain(attributes: dict[Any, Any]) -> Settings:
    return {
        key: "None" if value is None else value
        for key, value in attributes.items()
        if isinstance(key, str) and not key.startswith("_") and key != "training"
        if type(value) in (bool, int, float)
        or (value is None and _MAY_BE_NONE.search(key))
        or (type(value) is str and value.isidentifier() and len(value) < _LONGEST_SETTING)
        if "token" not in key or not isinstance(value, str)  # it may be a credential
    }
