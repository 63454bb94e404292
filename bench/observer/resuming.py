"""Records what a checkpoint must hold, and when a script writes one."""

import io
import math
import threading
import time
from pathlib import Path
from typing import Any

import torch

from bench.observer import draws
from bench.observer.as_written import Recorder
from bench.observer.link import rank_and_workers
from bench.observer.loader_draws import append_line
from bench.observer.patching import AfterImport, Original, around
from bench.observer.sketch import sketch, thinned
from bench.observer.updates import Update
from bench.wire.as_written import OwnBatch, StepDetail
from bench.wire.resuming import SAVED_FILE, SAVED_OPTIMIZER_FILE, STEPS_FILE, Sketch, TrainingState
from bench.worker.tensors import local

_BACKGROUND_SECONDS = 60.0
_RENAMING_SECONDS = 1.0
"""A thread that has saved may still have to write its buffer out, or to rename the file."""


class StateRecorder(Recorder):
    def __init__(self, folder: Path, after_import: AfterImport) -> None:
        super().__init__(folder, after_import)
        self._optimizers: dict[int, tuple[Sketch, int | None]] = {}
        self._savers: set[threading.Thread] = set()
        self._busy_savers: set[threading.Thread] = set()
        self._has_read_optimizer = False
        self._settings: dict[int, list[dict[str, Any]]] = {}
        self._loss_scale: float | None = None
        around(torch.amp.GradScaler, "scale", self._scale)
        around(torch, "save", self._save)
        after_import("safetensors.torch", lambda module: around(module, "save_file", self._save))
        around(torch.optim.Optimizer, "state_dict", self._read_optimizer)

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        super().before_update(update)
        states = (each for each in update.optimizer.state.values() if isinstance(each, dict))
        values = (value for state in states for key, value in state.items() if key != "step")
        tensors = [local(each) for each in values if isinstance(each, torch.Tensor)]
        moments = _joined([sketch(thinned(each)) for each in tensors or update.moments()])
        self._optimizers[id(update.optimizer)] = moments, update.counter()
        self._settings[id(update.optimizer)] = [update.settings(x) for x, _ in update.groups()]

    def _write_step(self, step: StepDetail) -> None:
        buffers = self._model.buffers() if self._model else {}
        optimizers, self._optimizers = self._optimizers.values(), {}
        state = TrainingState(
            weights={name: sketch(values) for name, values in self._weights.items()},
            moments=_joined([moments for moments, _ in optimizers]),
            counters=[counter for _, counter in optimizers],
            learning_rates=step.learning_rates,
            rows=step.rows,
            draws=[each.state for each in step.draws if each.source in ("model", "backward")],
            gradient=_joined([*step.gradients.values()]),
            buffers={name: sketch(thinned(x).nan_to_num(0, 0, 0)) for name, x in buffers.items()},
            settings=[group for groups in self._settings.values() for group in groups],
            loss_scale=self._loss_scale,
            generators=draws.states(),
        )
        self._settings = {}
        append_line(self._folder / STEPS_FILE.format(rank=rank_and_workers()[0]), state)
        self._mark_saves()

    def _write_batch(self, batch: OwnBatch) -> None:
        pass

    def _mark_saves(self) -> None:
        """What is saved before the first update has nothing to lose."""
        if self._savers and self._number > 1:
            self._await_background_saves()
            (self._folder / SAVED_FILE.format(step=self._number)).touch()
            if self._has_read_optimizer:
                (self._folder / SAVED_OPTIMIZER_FILE.format(step=self._number)).touch()
        if self._savers or self._number == 1:
            self._savers, self._has_read_optimizer = set(), False

    def _await_background_saves(self) -> None:
        deadline = time.monotonic() + _BACKGROUND_SECONDS
        while self._busy_savers and time.monotonic() < deadline:
            time.sleep(0.01)
        for thread in self._savers - {threading.current_thread()}:
            thread.join(_RENAMING_SECONDS)

    def _save(self, original: Original, *arguments: Any, **named: Any) -> Any:
        # Pickling a tensor, to send it to another rank, also calls torch.save.
        is_legacy = not named.get("_use_new_zipfile_serialization", True)
        if is_legacy and arguments and isinstance(arguments[-1], io.BytesIO):
            return original(*arguments, **named)
        self._savers.add(thread := threading.current_thread())
        self._busy_savers.add(thread)
        try:
            return original(*arguments, **named)
        finally:
            self._busy_savers.discard(thread)

    def _scale(self, original: Original, scaler: Any, *arguments: Any, **named: Any) -> Any:
        self._loss_scale = scaler.get_scale()
        return original(scaler, *arguments, **named)

    def _read_optimizer(self, original: Original, *arguments: Any, **named: Any) -> Any:
        self._has_read_optimizer = True
        return original(*arguments, **named)


def _joined(sketches: list[Sketch]) -> Sketch:
    norms, *projections = zip([0.0, 0.0, 0.0], *sketches, strict=True)
    return [math.hypot(*norms), *map(math.fsum, projections)]
