"""Notices what a script does beside training: evaluating, saving, and resuming from a file."""

import builtins
import io
import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bench.observer.batches import Draw
from bench.observer.patching import AfterImport, around

_SHORTEST_EVALUATION_SECONDS = 1e-3
"""Anything shorter is only a switch to evaluation mode and back."""
_RECENT_STEPS = 10
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|tar|distcp)$|/(adapter_)?config\.json$")
Span = tuple[float, float]


class _Habit:
    """Whatever a script does in at least half of its steps is part of what a step costs."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=_RECENT_STEPS)

    def unless_usual(self, spans: list[Span]) -> list[Span]:
        """Takes each step's spans in turn."""
        self._recent.append(bool(spans))
        return [] if sum(self._recent) >= len(self._recent) / 2 else spans


class SideWork:
    """Takes time off the clock only if it is sure that training does not need it."""

    def __init__(
        self, earlier_launches: tuple[float, float] | None, after_import: AfterImport
    ) -> None:
        self.inherited_file: str | None = None
        self.is_left_in_eval = False
        """Whether the latest backward pass followed `eval()`, although an earlier one did not."""
        self._has_trained = self._in_eval_mode = False
        self._earlier_launches = earlier_launches
        self._evaluating_since: float | None = None
        self._evaluations: list[Span] = []
        self._saves: list[Span] = []
        self._backward_passes: list[float] = []
        self._passing, self._switching, self._saving = _Habit(), _Habit(), _Habit()
        self._trained: set[int] = set()
        self._loader: Any = None
        self._contents: Any = None
        self._setting_mode = False
        self._step_began = time.perf_counter()
        around(torch.nn.Module, "train", self._set_mode)
        around(torch, "save", self._save)
        after_import("safetensors.torch", self._watch_safetensors)
        if earlier_launches:
            around(builtins, "open", self._open)

    def note_trained(self, parameters: Iterable[Any]) -> None:
        self._trained.update(map(id, parameters))

    def backward(self) -> None:
        """What began with `eval()` was no evaluation if it leads to a gradient."""
        self._evaluating_since = None
        self._has_trained |= not self._in_eval_mode
        self.is_left_in_eval = self._has_trained and self._in_eval_mode
        self._backward_passes.append(time.perf_counter())

    def begin_step(self) -> None:
        self._step_began, self._earlier_launches = time.perf_counter(), None

    def end_step(self, draws: list[Draw]) -> tuple[float, float]:
        """Returns the step's seconds of evaluation and of saving."""
        evaluations = self._unless_they_fed(draws, self._evaluations_among(draws))
        saves = self._saving.unless_usual(self._saves)
        self._evaluations, self._saves, self._backward_passes = [], [], []
        return _covered(evaluations + saves) - _covered(saves), _covered(saves)

    def _unless_they_fed(self, draws: list[Draw], spans: list[Span]) -> list[Span]:
        """A rollout looks like an evaluation. So time only comes off the clock if training goes
        on with the loader that it had before, and the data in that are the same."""
        epoch = next((each.epoch for each in reversed(draws) if each.epoch.trains), None)
        if not epoch or (epoch.loader is self._loader and not spans):
            return []
        loader, contents = self._loader, self._contents
        self._loader, self._contents = epoch.loader, _fingerprint(epoch.dataset)
        return spans if loader is self._loader and contents == self._contents else []

    def _evaluations_among(self, draws: list[Draw]) -> list[Span]:
        """An evaluation is a pass over a loader that is not trained on, or else it lasts from
        `eval()` to `train()` and is over before the step has its batch. Once the step has that,
        such a stretch is a teacher's pass, a rollout or an attack, which the step needs."""
        draws = [each for each in draws if not each.in_background]
        counts = Counter(each.epoch for each in draws)
        passes = {
            each.epoch
            for each in draws
            if not each.epoch.trains
            and each.epoch.began > self._step_began
            # A single batch is from a second source of training data, as in zip(first, second).
            and (counts[each.epoch] > 1 or not each.with_gradients)
            and not any(each.epoch.began < t < each.epoch.last_used for t in self._backward_passes)
        }
        batches = [
            each.ended
            for each in draws
            if each.samples != 0
            and each.epoch not in passes
            # One iterator over the validation set may serve all evaluations.
            and (each.epoch.trains or not any(a < each.ended < b for a, b in self._evaluations))
        ]
        work_began = min(batches + self._backward_passes, default=math.inf)
        by_loader = _lasting((epoch.began, epoch.last_used) for epoch in passes)
        by_mode = _lasting(
            (max(began, self._step_began), ended)
            for began, ended in self._evaluations
            if ended < work_began
        )
        return self._passing.unless_usual(by_loader) + self._switching.unless_usual(by_mode)

    def _set_mode(self, original: Callable[..., Any], module: Any, mode: bool = True) -> Any:
        if self._setting_mode:  # a module is passing its mode on to its parts
            return original(module, mode)
        self._setting_mode = True
        try:
            result = original(module, mode)
        finally:
            self._setting_mode = False
        if self._trained.isdisjoint(map(id, module.parameters())):
            return result  # a teacher or a reference model is never what is evaluated
        self._in_eval_mode = not mode and self._trained <= {*map(id, module.parameters())}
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


def _fingerprint(data: Any, depth: int = 4) -> Any:
    """Changes when a data set is refilled. It looks at a few parts only, and loads no row."""
    if isinstance(data, torch.Tensor):
        return id(data), data.is_inference() or data._version
    if type(data).__name__ == "ndarray":
        return data.flat[:64].tobytes()
    if isinstance(data, int | float) or not depth:
        return None  # a data set may count its reads or its epochs
    if isinstance(data, list | tuple | deque):
        size, parts = len(data), list(islice(reversed(data), 4))
    else:
        named = data if isinstance(data, dict) else getattr(data, "__dict__", {})
        size, parts = len(named), list(islice(named.values(), 32))
    return id(data), size, [_fingerprint(part, depth - 1) for part in parts]


def _lasting(spans: Iterable[Span]) -> list[Span]:
    return [span for span in spans if span[1] - span[0] > _SHORTEST_EVALUATION_SECONDS]


def _covered(spans: list[Span]) -> float:
    """The time that at least one of the spans covers."""
    seconds = reached = 0.0
    for began, ended in sorted(spans):
        seconds += max(0.0, ended - max(began, reached))
        reached = max(reached, ended)
    return seconds
