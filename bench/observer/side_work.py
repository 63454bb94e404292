"""Notices what a script does beside training: evaluating, saving, and resuming from a file."""

from __future__ import annotations

import builtins
import io
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from bench.observer.batches import Draw
from bench.observer.patching import AfterImport, around

_SHORTEST_EVALUATION_SECONDS = 1e-3
"""Anything shorter is only a switch to evaluation mode and back."""
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|tar|distcp)$|/(adapter_)?config\.json$")


class SideWork:
    def __init__(
        self, earlier_launches: tuple[float, float] | None, after_import: AfterImport
    ) -> None:
        self.inherited_file: str | None = None
        self._earlier_launches = earlier_launches
        self._evaluating_since: float | None = None
        self._evaluations: list[tuple[float, float]] = []
        self._saves: list[tuple[float, float]] = []
        self._step_began = time.perf_counter()
        around(torch.nn.Module, "train", self._set_mode)
        around(torch, "save", self._save)
        after_import("safetensors.torch", self._watch_safetensors)
        if earlier_launches:
            around(builtins, "open", self._open)

    def backward(self) -> None:
        """What began with `eval()` was no evaluation if it leads to a gradient."""
        self._evaluating_since = None

    def begin_step(self) -> None:
        self._step_began, self._earlier_launches = time.perf_counter(), None

    def end_step(self, draws: list[Draw]) -> tuple[float, float]:
        """Returns the step's seconds of evaluation and of saving.

        An evaluation lasts from `eval()` to `train()`, or is an epoch that was not trained on.
        """
        epochs = {each.epoch for each in draws if not each.epoch.trains}
        spans = [(each.began, each.last_used) for each in epochs if each.began > self._step_began]
        spans = [s for s in spans + self._evaluations if s[1] - s[0] > _SHORTEST_EVALUATION_SECONDS]
        saving, both = _covered(self._saves), _covered(spans + self._saves)
        self._evaluations, self._saves = [], []
        return both - saving, saving

    def _set_mode(self, original: Callable[..., Any], module: Any, mode: bool = True) -> Any:
        result = original(module, mode)
        if not mode:
            self._evaluating_since = self._evaluating_since or time.perf_counter()
        elif self._evaluating_since:
            self._evaluations.append((self._evaluating_since, time.perf_counter()))
            self._evaluating_since = None
        return result

    def _save(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        began, result = time.perf_counter(), original(*arguments, **named)
        # Pickling a tensor, to send it to another rank, also calls torch.save.
        if named.get("_use_new_zipfile_serialization", True) or not isinstance(
            arguments[-1], io.BytesIO
        ):
            self._saves.append((began, time.perf_counter()))
        return result

    def _watch_safetensors(self, module: Any) -> None:
        around(module, "save_file", self._save)
        around(module, "load_file", self._open)

    def _open(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        opened = original(*arguments, **named)
        if self._earlier_launches and arguments:
            with suppress(OSError, TypeError):
                path, (first, last) = Path(arguments[0]).absolute(), self._earlier_launches
                is_checkpoint = _CHECKPOINT.search(str(path)) and "cache" not in str(path).lower()
                if is_checkpoint and first < path.stat().st_mtime < last:
                    self.inherited_file = str(path)
        return opened


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time that at least one of the spans covers."""
    seconds = reached = 0.0
    for began, ended in sorted(spans):
        seconds += max(0.0, ended - max(began, reached))
        reached = max(reached, ended)
    return seconds
