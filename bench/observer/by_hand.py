"""Refuses a loop that changes its weights itself: only an optimizer shows where a step ends."""

from typing import Any

import torch

from bench.observer.patching import guarded, refuse
from bench.observer.sketch import tensors_in, thinned

_CHANGES = 8
"""A script may set its weights a few times before it trains, to calibrate them."""


class UpdatesByHand:
    def __init__(self) -> None:
        self._weight: Any = None
        self._values, self._changes = torch.empty(0, device="cpu"), 0

    @guarded
    def note_backward(self, loss: Any) -> None:
        """Call this for as long as there is no optimizer."""
        if self._weight is None:
            self._weight = _a_weight_of(loss)
        if self._weight is None or not self._weight.untyped_storage().size():  # FSDP frees it
            return
        before, self._values = self._values, thinned(self._weight)
        self._changes += before.shape == self._values.shape and not before.equal(self._values)
        if self._changes >= _CHANGES:
            refuse(
                "it changes its weights between backward passes without a torch.optim.Optimizer, "
                "and only an optimizer's step() shows bench where a step ends and which gradient "
                "it used. Move the update into the step() of a subclass of torch.optim.Optimizer, "
                "or time the script as a `command` arm."
            )


def _a_weight_of(loss: Any) -> Any:
    nodes, known = [getattr(loss, "grad_fn", None)], set[Any]()
    for node in filter(None, nodes):
        leaf: Any = getattr(node, "variable", None)
        if type(leaf) in (torch.Tensor, torch.nn.Parameter):
            is_plain = any(tensors_in(leaf.detach()))
            return leaf if is_plain else None
        following = {each for each, _ in node.next_functions} - known
        known |= following
        nodes += following
    return None
