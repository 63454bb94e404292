"""Compares each module's input and output with the first script's, and passes the latter on.

So a module's gap is its own doing, and rounding errors cannot add up from layer to layer.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.observer import texts
from bench.observer.frameworks.data_parallel import original
from bench.observer.model import Model, is_training
from bench.observer.patching import guarded
from bench.observer.sketch import rounded, sketch, tensors_in
from bench.observer.weight_files import draft_of
from bench.wire.as_written import BETWEEN
from bench.wire.observed import ByLayer, Text

_MOST_VALUES = 2**28
"""The first script keeps whole tensors up to this many values, and as many again in first rows."""
_SAME_INPUT = 0.01
_MOST_FORCED = 0.25
"""Beyond this gap, modules of one name may mean other things, as after an inserted `Identity`."""


class _Tokens(NamedTuple):
    """The places of the tokens that both scripts have in a pass."""

    own: torch.Tensor
    theirs: torch.Tensor


class Layers:
    def __init__(
        self, model: Model, names: Mapping[str, str], file: Path, is_first: bool, found: ByLayer
    ) -> None:
        """`names` has the first script's name for each module that this one calls otherwise."""
        self.paused = False
        self.is_rounded = True
        """Between two scripts in fp32 nothing is replaced, so that the gradient shows any gap."""
        self._model, self._names, self._file, self._is_first = model, names, file, is_first
        self._found = found
        self._theirs: dict[str, Any] = {}
        if file.exists() and not is_first:
            self._theirs = torch.load(str(file), mmap=True, weights_only=True)
        found.reference = self._theirs.get("reference", [])
        found.is_whole = is_first or bool(self._theirs)
        self._room, self._share = _MOST_VALUES, _MOST_VALUES // (2 * len(model.names) + 1)
        self._pass = 0
        self._begin_pass()
        for module in model.names:
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter, with_kwargs=True)
                module.register_forward_hook(self._leave)

    def end_pass(self, ids: torch.Tensor | None, targets: torch.Tensor | None) -> None:
        found, is_compared = self._found, self._has_same_input is True
        found.is_whole &= self._is_first or is_compared
        if self._pass == 0:
            own = texts.rows_of(ids, self._given, targets)
            if self._is_first:
                self._theirs["texts"] = [dataclasses.asdict(each) for each in own]
                found.compared = sum(self._calls.values())
            else:
                theirs = [Text(**each) for each in self._theirs.get("texts", ())]
                is_repacked = self._tokens and len(self._tokens.own) != len(self._tokens.theirs)
                found.texts = [] if is_repacked else texts.first_that_differs(theirs, own)
                found.gaps, found.compared = self._gaps, self._compared
            if not (self._is_first or is_compared):
                found.gaps, found.compared = {}, 0
        self._pass += 1
        self._begin_pass()

    def end_step(self, saves: bool = True) -> None:
        self.paused = True
        if self._is_first:
            tensors = [v for k, v in self._theirs.items() if torch.is_tensor(v) and "kept" not in k]
            self._found.reference = sketch(tensors[-1]) if tensors else []
            self._theirs |= {"reference": self._found.reference, "is_rounded": self.is_rounded}
            if saves:
                torch.save(self._theirs, draft_of(self._file))

    def _begin_pass(self) -> None:
        self._callers: list[torch.nn.Module] = []
        self._calls: Counter[str] = Counter()
        self._given: dict[str, torch.Tensor] = {}
        self._gaps: dict[str, float] = {}
        self._compared = 0
        self._has_same_input: bool | None = None
        self._unpadded: torch.Tensor | None = None
        self._tokens: _Tokens | None = None
        """Set if the scripts have the same tokens in other layouts, as packed and padded."""

    def _name(self, module: torch.nn.Module) -> str | None:
        """Returns None for a wrapper, which computes nothing."""
        name = self._model.names[module := original(module)]
        return self._names.get(name, name) if self._model.modules[name] is module else None

    @guarded
    def _enter(self, module: Any, arguments: Any, named: Any) -> Any:
        if self.paused or not (self._callers or is_training(module)):
            return None
        if not self._callers:
            self._given = dict(tensors_in((arguments, named))) | self._given
            if (mask := self._given.get("attention_mask")) is not None and mask.ndim == 2:
                self._unpadded = mask != 0
        caller = next(filter(None, map(self._name, reversed(self._callers))), "")
        self._callers.append(module)
        name, given = self._name(module), next(tensors_in((arguments, named)), None)
        if name is None or given is None:
            return None
        if self._has_same_input is None and original(module)._parameters:
            self._check_input(module, given[1])
        if len(self._callers) == 1:
            return None
        forced = self._compare(f"{caller}{BETWEEN}{name}", given[1])
        return _replaced((arguments, named), given[1], forced)

    @guarded
    def _leave(self, module: Any, arguments: Any, output: Any) -> Any:
        if not self._callers or self._callers[-1] is not module:
            return None
        self._callers.pop()
        if (name := self._name(module)) is not None:
            for _, tensor in list(tensors_in(output))[:2]:
                if tensor.ndim:  # a loss is compared as a whole step's
                    output = _replaced(output, tensor, self._compare(name, tensor))
        return output

    def _check_input(self, module: Any, own: torch.Tensor) -> None:
        """Layers can only be compared in a pass that has the first script's rows."""
        key, own = f"{self._pass} input", torch.atleast_1d(own.detach())
        if (padding := getattr(module, "padding_idx", None)) is not None and self._unpadded is None:
            self._unpadded = own != padding
        has_mask = self._unpadded is not None and self._unpadded.shape == own.shape
        kept = self._unpadded if has_mask else None
        kept = (torch.ones_like(own, dtype=torch.bool) if kept is None else kept).cpu()
        if self._is_first:
            self._theirs[key], self._has_same_input = own.to("cpu", copy=True), True
            self._theirs[f"{key} kept"] = kept if not own.is_floating_point() else None
            return
        theirs = self._theirs.get(key)
        self._has_same_input = False
        if theirs is not None and theirs.shape[1:] == own.shape[1:]:
            rows = min(len(own), len(theirs))
            limit = _SAME_INPUT if own.is_floating_point() else 0
            self._has_same_input = _gap(own[:rows], theirs[:rows]) <= limit
            self._found.is_whole &= len(own) == len(theirs)
        elif theirs is not None and own.ndim == theirs.ndim == 2 and not own.is_floating_point():
            self._match_tokens(own.cpu(), kept, theirs, self._theirs[f"{key} kept"])

    def _match_tokens(
        self, own: torch.Tensor, kept: torch.Tensor, theirs: torch.Tensor, their_kept: Any
    ) -> None:
        counts = int(kept.sum()), 0 if their_kept is None else int(their_kept.sum())
        if min(counts):
            firsts = (
                x & (x.flatten().cumsum(0).view_as(x) <= min(counts)) for x in (kept, their_kept)
            )
            tokens = _Tokens(*firsts)
            if torch.equal(own[tokens.own].long(), theirs[tokens.theirs].long()):
                self._tokens, self._has_same_input = tokens, True
                self._found.is_whole &= counts[0] == counts[1]

    def _shared(self, own: torch.Tensor, theirs: torch.Tensor) -> tuple[Any, torch.Tensor] | None:
        """Returns the index of the part of `own` that the first script has too, and that part."""
        if tokens := self._tokens:
            if own.shape[:2] != tokens.own.shape or theirs.shape[1:] != (
                *tokens.theirs.shape[1:],
                *own.shape[2:],
            ):
                return None
            if len(theirs) == len(tokens.theirs):
                return tokens.own.to(own.device), theirs[tokens.theirs]
            self._found.is_whole = False  # the first script had no room for all of its rows
        elif theirs.shape[1:] == own.shape[1:]:
            rows = min(len(own), len(theirs))
            self._found.is_whole &= rows == len(own)
            return slice(rows), theirs[:rows]
        return None

    def _compare(self, place: str, own: torch.Tensor) -> torch.Tensor:
        """Returns what the script is to go on with."""
        if not own.is_floating_point() or not own.ndim or self._has_same_input is False:
            return own
        self._calls[place] += 1
        key = f"{self._pass} {place} {self._calls[place]}"
        if self._is_first:
            room = max(self._room, self._share // (self._pass + 1) ** 2)
            rows = max(1, room * len(own) // own.numel())
            self._theirs[key] = own.detach()[:rows].to("cpu", copy=True)
            self._room -= self._theirs[key].numel()
            return own
        theirs = self._theirs.get(key)
        if theirs is None or not (shared := self._shared(own, theirs)):
            return own
        part, theirs = shared
        first, second = own.detach()[part], theirs.to(own.device)
        if (
            not self._tokens
            and self._unpadded is not None
            and self._unpadded.shape == own.shape[:2]
        ):
            # Attention kernels leave anything at all in the places of padding.
            kept = self._unpadded[part].to(own.device)
            first, second = first[kept], second[kept]
        self._compared += 1
        if not (gap := _gap(first, second)):
            return own
        self._gaps[place] = max(rounded(gap), self._gaps.get(place, 0))
        is_needed = self.is_rounded or self._theirs["is_rounded"]
        if not is_needed or gap > _MOST_FORCED or not bool(own.detach().isfinite().all()):
            return own
        forced = own.detach().clone()
        forced[part] = theirs.to(own)
        return forced + (own - own.detach())  # the values of one, and the gradient of the other


def _gap(own: torch.Tensor, theirs: torch.Tensor) -> float:
    """The relative distance. A masked score may be any very negative number, and is left out."""
    first, second = own.float(), theirs.to(own.device).float()
    masked = (first < -1e4) & (second < -1e4)
    first, second = first.masked_fill(masked, 0), second.masked_fill(masked, 0)
    gap = float((first - second).norm() / max(float(first.norm()), float(second.norm()), 1e-30))
    return gap if math.isfinite(gap) else 1.0


def _replaced(value: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    """Replaces a tensor in plain tuples, lists and dictionaries. Other containers keep theirs."""
    if value is old or new is old:
        return new if value is old else value
    if type(value) in (tuple, list):
        return type(value)(_replaced(part, old, new) for part in value)
    if type(value) is dict:
        return {key: _replaced(part, old, new) for key, part in value.items()}
    return value
