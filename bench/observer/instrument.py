"""The moments of a training loop at which an instrument can look at a script, or change it."""

import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bench.observer.batches import Epoch
from bench.observer.sharding import dtensor
from bench.observer.updates import Update


class Instrument:
    """This one does nothing, as a timed launch requires."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """In the order in which they were made."""
        self._has_lazy_parameters = False
        self._peers: dtensor.Peers | None = None

    @property
    def peers(self) -> dtensor.Peers:
        """The ranks that need this one's rows. They are known once there is an optimizer."""
        if self._peers is None and self.optimizers:
            groups = (group for each in self.optimizers for group in each.param_groups)
            self._peers = dtensor.peers(p for group in groups for p in group["params"])
        return self._peers or dtensor.Peers()

    def can_find_model(self, called: torch.nn.Module) -> bool:
        """A lazy layer has no shape before its first call, so it is left to the backward pass."""
        if not self.optimizers or next(called.parameters(), None) is None:
            return False
        self._has_lazy_parameters |= any(map(is_lazy, called.parameters()))
        return not self._has_lazy_parameters

    def prepare(self, model: Any = None) -> None:
        """A framework calls this with the model, if it is about to hide the weights."""

    def next_rows(self, epoch: Epoch, iterator: Any) -> Any:
        """Returns the rows of a loader's next batch, or None to leave them to its sampler."""

    def before_draw(self) -> None: ...

    def after_draw(self, epoch: Epoch, batch: Any) -> None:
        """`batch` is None at the end of an epoch."""

    def before_backward(self, tensors: Any, epoch: Epoch | None) -> Any:
        """Returns what is to be differentiated in place of `tensors`."""
        return tensors

    def after_backward(self) -> None: ...

    def before_update(self, update: Update) -> None:
        """Nested optimizers call this more than once. The last call sees the final gradient."""

    def after_update(self, update: Update) -> None: ...

    def end_step(self, epoch: Epoch | None) -> None: ...
