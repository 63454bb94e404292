"""The calls with which a script decides its speed. A profile notes where they are, and a remedy
changes their arguments."""

import gc
import inspect
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from bench.observer.batches import Draw, Epoch
from bench.observer.patching import Original, arguments_of, around
from bench.observer.stale_workers import later_assignment, state_of
from bench.wire.ledger import Call
from bench.worker.profiling.sites import is_called_by_user, place_of, site_of, stack_of


class Callee(NamedTuple):
    owners: list[Any]
    function: str
    noted: tuple[str, ...] = ()
    """The arguments that a profile stores."""


CALLEES = {
    "loader": Callee([DataLoader], "__init__", ("num_workers", "persistent_workers", "pin_memory")),
    "ddp": Callee(
        [DistributedDataParallel],
        "__init__",
        ("find_unused_parameters", "gradient_as_bucket_view", "bucket_cap_mb", "broadcast_buffers"),
    ),
    "optimizer": Callee(
        [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD], "__init__", ("fused", "foreach")
    ),
    "anomaly": Callee([torch.autograd.set_detect_anomaly], "__init__", ("mode",)),
    "collect": Callee([gc], "collect"),
    "empty_cache": Callee([torch.cuda], "empty_cache"),
    "threads": Callee([torch], "set_num_threads"),
    "compile": Callee([torch], "compile"),
}
_IN_THE_LOOP = ("collect", "empty_cache")
"""These count only if the user's own file calls them during training."""


class Calls:
    def __init__(self) -> None:
        self._found: dict[str, Call] = {}
        self._loaders: dict[int, Call] = {}
        """The first loader of each data set, by the data set's identity."""
        self._epoch: Epoch | None = None
        self._epochs = 0
        self._is_training = False
        self._draw_seconds = self._boundary_seconds = 0.0
        for name, callee in CALLEES.items():
            for owner in callee.owners:
                around(owner, callee.function, partial(self._note, name))

    def note_backward(self) -> None:
        if "backward" not in self._found:
            self._found["backward"] = Call(site_of(stack_of(sys._getframe())))

    def note_step(self, draws: list[Draw], passes: int, reducing_passes: int) -> None:
        for draw in (each for each in draws if each.epoch.trains):
            if self._is_training:
                self._draw_seconds += draw.seconds
                if draw.epoch is not self._epoch or draw.samples == 0:
                    self._boundary_seconds += draw.seconds
            if draw.epoch is not self._epoch:
                self._epochs += 1
                self._epoch = draw.epoch
                self._note_training_loader(draw.epoch)
        self._is_training = True
        if backward := self._found.get("backward"):
            usual = backward.arguments
            if passes >= usual.get("passes", 0):  # an epoch's last step may be shorter
                usual.update(passes=passes, reducing_passes=reducing_passes)

    def found(self) -> dict[str, Call]:
        if (loader := self._found.get("loader")) and self._draw_seconds:
            share = self._boundary_seconds / self._draw_seconds
            loader.arguments.update(share_between_epochs=round(share, 3), epochs=self._epochs)
        return self._found

    def _note(self, name: str, original: Original, *arguments: Any, **named: Any) -> Any:
        frame, noted = sys._getframe(), CALLEES[name].noted
        if name in _IN_THE_LOOP and not (self._is_training and is_called_by_user(frame)):
            return original(*arguments, **named)
        if name not in self._found:
            given = arguments_of(original, arguments, named) if noted else {}
            kept = {key: given[key] for key in noted if _is_plain(given.get(key))}
            call = Call(site_of(stack_of(frame)), kept | {"direct": is_called_by_user(frame)})
            if name == "loader":
                self._loaders.setdefault(id(given["dataset"]), call)
            else:
                self._found[name] = call
            if name == "optimizer":
                call.arguments["class"] = type(arguments[0]).__name__
        return original(*arguments, **named)

    def _note_training_loader(self, epoch: Epoch) -> None:
        """Accelerate and Lightning make a loader anew. The user's own is the first of its data."""
        if "loader" in self._found or not self._loaders:
            return
        call = self._loaders.get(id(epoch.dataset)) or [*self._loaders.values()][-1]
        self._found["loader"] = call
        kind, iterator = type(epoch.dataset), epoch.iterator()
        makers = [getattr(kind, name, None) for name in ("__getitem__", "__iter__")]
        makers.append(getattr(iterator, "_collate_fn", None))
        places = (place_of(each.__code__) for each in makers if inspect.isfunction(each))
        call.arguments.update(
            num_workers=epoch.workers,
            is_a_stream=isinstance(epoch.dataset, IterableDataset),
            may_change_at=later_assignment(state_of(epoch.dataset, makers[-1])),
            made_in=[place for place in places if place],
        )


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float)
