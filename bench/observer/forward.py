"""Switches dropout and autocast off, after recording how the script used them.

It also records the inputs and the losses of each forward pass.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional

from bench.observer.frameworks import attention, data_parallel
from bench.observer.given import LOSSES
from bench.observer.model import is_in_autograd_function, is_training
from bench.observer.patching import (
    AfterImport,
    Original,
    arguments_of,
    around,
    guarded,
    is_capturing,
)
from bench.observer.sketch import norm, rounded
from bench.wire.observed import Observation, ObservedStep, Settings
from bench.worker.tensors import dtype_name, is_sharded, local

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_BLOCK = 2**22
"""A loss's outputs are often the largest tensor of a step, so they are read in blocks."""


class FirstInput:
    """What a pass gave its first layer. Of several embeddings, the tokens' is given the most."""

    def __init__(self) -> None:
        self.tensor: torch.Tensor | None = None
        self.padding: int | None = None
        self._in_embeddings = True
        self._module: Any = None

    def note(self, module: Any, inputs: torch.Tensor, is_replica: bool = False) -> None:
        if inputs.layout != torch.strided or inputs.is_nested:
            return
        if is_replica and module is self._module and self.tensor is not None:
            if inputs.shape[1:] == self.tensor.shape[1:]:  # each replica has some of the rows
                self.tensor = torch.cat([self.tensor, inputs.detach().cpu()])
            return
        self._in_embeddings &= isinstance(module, torch.nn.Embedding)
        if self.tensor is None or (self._in_embeddings and inputs.numel() > self.tensor.numel()):
            self.tensor, self._module = local(inputs.detach()).to("cpu", copy=True), module
            self.padding = getattr(module, "padding_idx", None)


class Forward:
    """What is noted during a forward pass only counts if a backward pass follows."""

    def __init__(
        self,
        seen: Observation,
        keeps_autocast: bool,
        on_autocast: Callable[[], None],
        after_import: AfterImport,
    ) -> None:
        self.paused = False
        """Set during a backward pass, which may compute parts of the forward pass again."""
        self._seen, self._keeps_autocast, self._on_autocast = seen, keeps_autocast, on_autocast
        self.in_own_precision = False
        """Once set, autocast stays on. `exact` only describes the steps before that."""
        self.targets: torch.Tensor | None = None
        """What the latest call of a loss function was given."""
        self._autocast: list[Any] = []
        self._dropout_inputs: list[float] = []
        self._drops_without_gradient = False
        self._dropouts: set[tuple[int, float]] = set()
        self._module = 0
        self.input = FirstInput()
        self._terms: list[list[float]] = []
        for name in _DROPOUTS:
            around(functional, name, self._dropout)
        for name in LOSSES:
            around(functional, name, self._loss)
        around(functional, "scaled_dot_product_attention", self._attention)
        attention.replace_dropout(after_import, self._in_kernel)
        data_parallel.follow_replicas()
        around(torch, "compile", _compile)
        around(torch.autocast, "__enter__", self._enter_autocast)
        around(torch.autocast, "__exit__", self._leave_autocast)

    @property
    def _counts(self) -> bool:
        return torch.is_grad_enabled() and not self.paused and not is_capturing()

    def enter_module(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if self.paused or not is_training(module):
            return
        called, module = module, data_parallel.original(module)
        seen, self._module = self._seen, id(module)
        autocast = self._autocast[-1] if self._autocast and self._autocast[-1]._enabled else None
        if autocast and self.in_own_precision:  # it may have been entered before the first step
            torch.set_autocast_enabled(autocast.device, True)
        if isinstance(module, torch.nn.RNNBase) and module.dropout:
            self._without(module.dropout if module.training else 0.0)
            called.dropout = module.dropout = 0.0
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            seen.batch_norm = "training" if module.training else seen.batch_norm or "evaluation"
        if not module._modules and (name := type(module).__name__) not in seen.layers:
            seen.layers.append(name)
        weight = next(module.parameters(recurse=False), None)
        if weight is None or not arguments or not isinstance(arguments[0], torch.Tensor):
            return
        dtype = autocast.fast_dtype if autocast else weight.dtype
        if dtype in (torch.bfloat16, torch.float16):
            seen.compute_dtype = dtype_name(dtype)
            seen.exact &= weight.dtype != dtype and not self._keeps_autocast
        self.input.note(module, arguments[0], is_replica=called is not module)

    def end_pass(self, step: ObservedStep, drawn: int | None) -> None:
        """`drawn` is the size of the loader's batch, which need not lie along the first axis."""
        if (inputs := self.input.tensor) is not None:
            step.input_shapes.append(shape := list(torch.atleast_1d(inputs).shape))
            rows = drawn if drawn in shape[:2] else shape[0]
            self._seen.micro_batch = self._seen.micro_batch or rows
            figures = _summary(torch.atleast_2d(inputs), self.input.padding)
            step.inputs = [a + b for a, b in zip(step.inputs, figures, strict=True)]
        step.loss_terms += self._terms
        step.drops_without_gradient |= self._drops_without_gradient
        self._drops_without_gradient = False
        step.dropout_inputs = step.dropout_inputs or sorted(self._dropout_inputs)
        rates = Counter(f"{rate:g}" for _, rate in self._dropouts)
        self._seen.dropout = dict(sorted(rates.items()))
        self.input, self._terms, self._dropout_inputs = FirstInput(), [], []

    def _without(self, rate: float) -> float:
        if rate and not self.paused and (torch.is_grad_enabled() or is_in_autograd_function()):
            self._dropouts.add((self._module, rate))
        elif rate and not self.paused:
            self._drops_without_gradient = True
        return 0.0

    def _dropout(self, original: Original, *arguments: Any, **named: Any) -> Any:
        call = arguments_of(original, arguments, named)
        rate = call["p"] if call["training"] else 0.0
        if rate and self._counts and type(call["input"]) is torch.Tensor:
            self._dropout_inputs.append(rounded(float(norm(call["input"]))))
        return original(**call | {"p": self._without(rate)})

    def _in_kernel(self, rate: float) -> float:
        self._seen.settings.setdefault("attention", {"dropout_p": float(rate)})
        return self._without(rate)

    def _attention(self, original: Original, *arguments: Any, **named: Any) -> Any:
        if self._counts and "attention" not in self._seen.settings:
            given = dict(zip(("attn_mask", "dropout_p", "is_causal"), arguments[3:], strict=False))
            self._seen.settings["attention"] = _attention_settings(given | named)
        if len(arguments) > 4:
            arguments = (*arguments[:4], self._without(arguments[4]), *arguments[5:])
        else:
            named["dropout_p"] = self._without(named.get("dropout_p", 0.0))
        return original(*arguments, **named)

    def _loss(self, original: Original, *arguments: Any, **named: Any) -> Any:
        loss = original(*arguments, **named)
        if self._counts and loss.requires_grad and not is_sharded(loss):
            self._note_loss(original, arguments_of(original, arguments, named))
        return loss

    @guarded
    @torch.no_grad()
    def _note_loss(self, function: Original, call: dict[str, Any]) -> None:
        self._seen.settings.setdefault("loss", _loss_settings(function, call))
        self.targets = call["target"]
        self._seen.unreduced_loss |= call["reduction"] == "none"
        outputs, targets = call["input"], call["target"]
        # Weights for single values would have to be cut as well.
        has_rows = outputs.ndim > 1 and all(
            getattr(x, "ndim", 0) < 2 for x in (call.get("weight"), call.get("pos_weight"))
        )
        blocks = [(outputs, targets)]
        if has_rows and targets.shape[:1] == outputs.shape[:1]:
            rows = max(1, _BLOCK // max(1, outputs.shape[1:].numel()))
            blocks = list(zip(outputs.split(rows), targets.split(rows), strict=True))
        terms = (_terms(function, call | {"input": x, "target": y}) for x, y in blocks)
        self._terms.append([sum(each) for each in zip(*terms, strict=True)])

    def _enter_autocast(self, original: Original, context: Any) -> Any:
        result = original(context)
        self._autocast.append(context)
        if context._enabled and not (self._keeps_autocast or self.in_own_precision):
            self._on_autocast()
            torch.set_autocast_enabled(context.device, False)
        return result

    def _leave_autocast(self, original: Original, context: Any, *error: Any) -> Any:
        self._autocast.pop()
        return original(context, *error)


def set_tf32(allowed: bool) -> bool:
    """Returns whether the script had allowed it for matrix products."""
    products = torch.backends.cuda.matmul
    # Since torch 2.9 there is a second switch, after whose use `allow_tf32` cannot be read.
    has_two_switches = hasattr(torch.backends, "fp32_precision")
    own = products.fp32_precision == "tf32" if has_two_switches else products.allow_tf32
    if has_two_switches and not allowed:  # convolutions inherit it, whatever `allow_tf32` says
        torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined, unused-ignore]
    products.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    return bool(own)


def activations_on_the_host() -> AbstractContextManager[None]:
    """Uncompiled and in fp32, the activations of a script that fills its GPU no longer fit there.

    torch's own `save_on_cpu` would copy the weights as well.
    """

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
        owner = tensor if tensor._base is None else tensor._base
        stays = owner.is_leaf or type(tensor) is not torch.Tensor
        return tensor.detach() if stays else tensor.detach().cpu(), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[0].to(kept[1]))


def _compile(original: Original, *arguments: Any, **named: Any) -> Any:
    """The launcher has switched compiling off, which torch takes for an error with `fullgraph`."""
    return original(*arguments, **named | {"fullgraph": False})


def _terms(function: Original, call: dict[str, Any]) -> list[float]:
    """See `ObservedStep.loss_terms`."""
    total = function(**call | {"reduction": "sum", "reduce": None, "size_average": None})
    outputs, targets = call["input"].float(), call["target"]
    if targets.is_floating_point() or targets.shape == outputs.shape:
        count, squares, product = targets.numel(), outputs.square(), outputs * targets
    else:
        counted = targets != call.get("ignore_index", -100)
        axis = int(outputs.ndim > 1)
        chosen = outputs.gather(axis, (targets * counted).long().unsqueeze(axis)).squeeze(axis)
        squares = outputs.nan_to_num(neginf=0).square().sum(axis)[counted]
        count, product = int(counted.sum()), chosen[counted]
    return [count, *(float(each.double().sum()) for each in (total, squares, product))]


def _loss_settings(function: Original, call: dict[str, Any]) -> Settings:
    found: Settings = {"function": function.__name__}
    for key in ("label_smoothing", "ignore_index", "beta", "weight", "pos_weight"):
        if isinstance(value := call.get(key), torch.Tensor):
            found[key] = f"a tensor with a mean of {float(value.float().mean()):.4g}"
        elif key in call:
            found[key] = "None" if value is None else value
    return found


def _attention_settings(call: dict[str, Any]) -> Settings:
    found: Settings = {"is_causal": bool(call.get("is_causal")), "mask": "None"}
    found["dropout_p"] = float(call.get("dropout_p", 0.0))
    found["scale"] = float(call["scale"]) if call.get("scale") else "None"
    if isinstance(mask := call.get("attn_mask"), torch.Tensor):
        allowed = mask if mask.dtype == torch.bool else mask > -1e4
        found["mask"] = f"one that allows {float(allowed.float().mean()):.0%} of the pairs"
    return found


def _summary(inputs: torch.Tensor, padding: int | None) -> list[float]:
    """These figures add up over samples. The padding of token ids changes none of them."""
    values = inputs.flatten(1).cpu().double()
    kept = torch.ones_like(values)
    if not inputs.is_floating_point():
        kept = (values != (padding or 0)).double()
        values = (values * 12.9898).sin() * kept
    projected = values * weights_by_place(kept)
    return [float(each.sum()) for each in (kept, values.square(), projected)]


def weights_by_place(kept: torch.Tensor) -> torch.Tensor:
    """Gives the nth kept value of every row a weight that looks random, so that a weighted sum
    depends on the order of those values, but not on the padding between them."""
    return (kept.cumsum(1).square() * 0.7).cos()
