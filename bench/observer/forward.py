"""Records a script's dropout, precision, inputs and losses, and takes the first two away."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from bench.observer.patching import Original, around, guarded
from bench.wire.observed import Observation, ObservedStep
from bench.worker.tensors import dtype_name, local

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_LOSSES = ["cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss"]
_LOSSES += ["binary_cross_entropy", "binary_cross_entropy_with_logits"]


class Forward:
    """What is noted during a forward pass only counts if a backward pass follows."""

    def __init__(self, seen: Observation, keeps_autocast: bool, on_autocast: Callable[[], None]):
        self.paused = False
        """Set during a backward pass, which may compute parts of the forward pass again."""
        self._seen, self._keeps_autocast, self._on_autocast = seen, keeps_autocast, on_autocast
        self._autocast: list[torch.dtype | None] = []
        self._dropouts: set[tuple[int, float]] = set()
        self._module = 0
        self._input: tuple[Any, torch.Tensor] | None = None
        self._in_embeddings = True
        self._terms: list[list[float]] = []
        for name in _DROPOUTS:
            around(functional, name, self._dropout)
        for name in _LOSSES:
            around(functional, name, self._loss)
        around(functional, "scaled_dot_product_attention", self._attention)
        around(torch, "compile", _compile)
        around(torch.autocast, "__enter__", self._enter_autocast)
        around(torch.autocast, "__exit__", self._leave_autocast)

    @property
    def _counts(self) -> bool:
        return torch.is_grad_enabled() and not self.paused

    def enter_module(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if not self._counts:
            return
        seen, self._module = self._seen, id(module)
        if isinstance(module, torch.nn.RNNBase) and module.dropout:
            self._without(module.dropout * module.training)
            module.dropout = 0.0
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            seen.batch_norm = "training" if module.training else seen.batch_norm or "evaluation"
        if not module._modules and (name := type(module).__name__) not in seen.layers:
            seen.layers.append(name)
        weight = next(module.parameters(recurse=False), None)
        if weight is None or not arguments or not isinstance(arguments[0], torch.Tensor):
            return
        dtype = (self._autocast[-1] if self._autocast else None) or weight.dtype
        if dtype in (torch.bfloat16, torch.float16):
            seen.compute_dtype = dtype_name(dtype)
            seen.exact &= weight.dtype != dtype and not self._keeps_autocast
        self._note_input(module, arguments[0])

    def end_pass(self, step: ObservedStep, drawn: int | None) -> None:
        """`drawn` is the size of the loader's batch, which need not lie along the first axis."""
        if self._input:
            module, inputs = self._input
            step.input_shapes.append(shape := list(torch.atleast_1d(inputs).shape))
            rows = drawn if drawn in shape[:2] else shape[0]
            self._seen.micro_batch = self._seen.micro_batch or rows
            figures = _summary(torch.atleast_2d(inputs), getattr(module, "padding_idx", None))
            step.inputs = [a + b for a, b in zip(step.inputs, figures, strict=True)]
        step.loss_terms += self._terms
        rates = Counter(f"{rate:g}" for _, rate in self._dropouts)
        self._seen.dropout = dict(sorted(rates.items()))
        self._input, self._in_embeddings, self._terms = None, True, []

    def _note_input(self, module: Any, inputs: torch.Tensor) -> None:
        """Keeps the first layer's input. Of several embeddings, the tokens' has the largest."""
        self._in_embeddings &= isinstance(module, torch.nn.Embedding)
        if not self._input or (self._in_embeddings and inputs.numel() > self._input[1].numel()):
            self._input = module, local(inputs.detach()).clone()

    def _without(self, rate: float) -> float:
        if rate and self._counts:
            self._dropouts.add((self._module, rate))
        return 0.0

    def _dropout(self, original: Original, *arguments: Any, **named: Any) -> Any:
        call = _bound(original, arguments, named)
        return original(**call | {"p": self._without(call["p"] * call["training"])})

    def _attention(self, original: Original, *arguments: Any, **named: Any) -> Any:
        if len(arguments) > 4:
            arguments = (*arguments[:4], self._without(arguments[4]), *arguments[5:])
        else:
            named["dropout_p"] = self._without(named.get("dropout_p", 0.0))
        return original(*arguments, **named)

    def _loss(self, original: Original, *arguments: Any, **named: Any) -> Any:
        loss = original(*arguments, **named)
        if self._counts and loss.requires_grad:
            self._note_loss(original, _bound(original, arguments, named))
        return loss

    @guarded
    @torch.no_grad()
    def _note_loss(self, function: Original, call: dict[str, Any]) -> None:
        self._seen.unreduced_loss |= call["reduction"] == "none"
        total = function(**call | {"reduction": "sum", "reduce": None, "size_average": None})
        outputs, targets = call["input"].float(), call["target"]
        if targets.is_floating_point():
            count, squares, product = targets.numel(), outputs.square(), outputs * targets
        else:
            counted = targets != call.get("ignore_index", -100)
            axis = int(outputs.ndim > 1)
            chosen = outputs.gather(axis, (targets * counted).long().unsqueeze(axis)).squeeze(axis)
            squares = outputs.nan_to_num(neginf=0).square().sum(axis)[counted]
            count, product = int(counted.sum()), chosen[counted]
        sums = (float(each.double().sum()) for each in (total, squares, product))
        self._terms.append([count, *sums])

    def _enter_autocast(self, original: Original, context: Any) -> Any:
        result = original(context)
        self._autocast.append(context.fast_dtype if context._enabled else None)
        if context._enabled and not self._keeps_autocast:
            self._on_autocast()
            torch.set_autocast_enabled(context.device, False)
        return result

    def _leave_autocast(self, original: Original, context: Any, *error: Any) -> Any:
        self._autocast.pop()
        return original(context, *error)


def _compile(original: Original, *arguments: Any, **named: Any) -> Any:
    """The launcher has switched compiling off, which torch takes for an error with `fullgraph`."""
    return original(*arguments, **named | {"fullgraph": False})


_signature = functools.cache(inspect.signature)


def _bound(function: Original, arguments: Any, named: Any) -> dict[str, Any]:
    call = _signature(function).bind(*arguments, **named)
    call.apply_defaults()
    return dict(call.arguments)


def _summary(inputs: torch.Tensor, padding: int | None) -> list[float]:
    """These figures add up over samples. The padding of token ids changes none of them."""
    values = inputs.flatten(1).cpu().double()
    kept = torch.ones_like(values)
    if not inputs.is_floating_point():
        kept = (values != (padding or 0)).double()
        values = (values * 12.9898).sin() * kept
    weights = (kept.cumsum(1).square() * 0.7).cos()
    return [float(each.sum()) for each in (kept, values.square(), values * weights)]
