"""Records each step of a script that runs as it was written. docs/parity.md has the method."""

import math
import sys
import threading
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils.data import IterableDataset

from bench.observer import draws
from bench.observer.averages import Averages
from bench.observer.batches import Epoch
from bench.observer.forward import FirstInput, weights_by_place
from bench.observer.given import Given
from bench.observer.instrument import Instrument
from bench.observer.link import rank_and_workers
from bench.observer.loader_draws import LoaderDraws, append_line, dataset_name
from bench.observer.model import Model, is_training
from bench.observer.own_samples import OwnSamples
from bench.observer.patching import AfterImport, guarded, is_recording_a_graph
from bench.observer.samples import INPUT
from bench.observer.sketch import norm, rounded, sketch, tensors_in, thinned
from bench.observer.stale_workers import StaleWorkers
from bench.observer.updates import Update
from bench.wire.as_written import BETWEEN, Draw, OwnBatch, Source, StepDetail


class Recorder(Instrument):
    def __init__(self, folder: Path, after_import: AfterImport) -> None:
        super().__init__()
        self._folder, self._step, self._number = folder, StepDetail(), 1
        self._model: Model | None = None
        self._input = FirstInput()
        self._activations: dict[str, torch.Tensor] = {}
        self._callers: list[str] = []
        self._weights: dict[str, torch.Tensor] = {}
        self._first_buffers: dict[str, torch.Tensor] = {}
        self._changed_buffers: dict[str, torch.Tensor] = {}
        """The first values of those that training has changed."""
        self._states: dict[str, str] = {}
        self._source: Source = "loop"
        self._latest_weight: torch.Tensor | None = None
        self._drawing = False
        self._draws_of_passes = 0
        LoaderDraws(folder, after_import)
        StaleWorkers(self._note_unseen_change, watches_epochs=lambda _: False)
        after_import("torch._inductor.config", _draw_as_eager_code_does)

        def enter(module: Any, arguments: Any) -> None:
            if not is_recording_a_graph():
                self._enter_module(module, arguments)

        def leave(module: Any, arguments: Any, output: Any) -> None:
            if not is_recording_a_graph():
                self._leave_module(module, output)

        modules.register_module_forward_pre_hook(enter)
        modules.register_module_forward_hook(leave)
        self._given, self._samples = Given(), OwnSamples(self._write_batch)

    @guarded
    def prepare(self, model: Any = None) -> None:
        if not self._model:
            self._given.model = self._model = Model(self.optimizers, model)
            self._averages = Averages(each.tensor for each in self._model.parameters.values())
            self._first_buffers = {k: thinned(v) for k, v in self._model.buffers().items()}

    def before_draw(self) -> None:
        self._drawing |= threading.current_thread() is threading.main_thread()

    def after_draw(self, epoch: Epoch, batch: Any) -> None:
        if torch.is_grad_enabled():
            self._samples.note_draw(epoch, batch)
        if threading.current_thread() is threading.main_thread():
            self._drawing = False
            # Any forward pass since the last backward pass was an evaluation's.
            self._source, self._states = "loop", draws.states()
            self._input, self._activations = FirstInput(), {}
            self._step.draws = self._step.draws[: self._draws_of_passes]
            if not epoch.trains:  # a loop may draw its next batch before the backward pass
                self._given.forget()

    @torch.no_grad()
    def before_backward(self, tensors: Any, epoch: Epoch | None) -> Any:
        self.prepare()
        assert self._model
        step = self._step
        self._source = "model"  # compiled code does not say where it begins
        self._note_draws(then="backward")
        batch, self._given.paused = self._given.take(), True
        self._samples.note_pass(batch, self._number, epoch)
        if self._input.tensor is not None:
            step.rows += _fingerprints(self._input.tensor)
        elif batch:  # DataParallel's replicas are not followed
            step.rows += _fingerprints(batch.fields[INPUT])
        if self._number > 1 or step.gradients:  # some optimizer has stepped
            step.stale_cast = step.stale_cast or _stale_cast(self._model, self._latest_weight)
        if not step.passes:
            norms = [each.cpu() for each in self._activations.values()]
            step.activations = dict(zip(self._activations, map(float, norms), strict=True))
            step.dataset = dataset_name(epoch.dataset) if epoch else None
            step.is_a_stream = bool(epoch) and isinstance(epoch and epoch.dataset, IterableDataset)
            step.in_eval_mode = _first_in_eval_mode(self._model)
            step.change = self._weight_change(self._model)
            self._averages.note_weights()
            step.weights_replaced = self._averages.were_replaced
            if self._number >= 4 and self._number.bit_count() == 1:  # each look takes a while
                step.averages = self._averages.progress(self.optimizers)
                step.forgotten_buffer = self._averages.forgotten_buffer(self._changed_buffers)
        step.passes += 1
        self._input, self._activations, self._callers = FirstInput(), {}, []
        return tensors

    def after_backward(self) -> None:
        self._given.paused = False
        self._note_draws(then="loop")
        self._draws_of_passes = len(self._step.draws)

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        if not self._model:
            return
        step, rates, gradients = self._step, set(self._step.learning_rates), {}
        groups = [(float(group.get("lr") or 0), members) for group, members in update.groups()]
        rate_of = {id(tensor): rate for rate, members in groups for tensor in members}
        for name, parameter in self._model.parameters.items():
            if id(parameter.tensor) in rate_of and (gradient := update.gradient(parameter)):
                gradients[name] = sketch([gradient])
                rates.add(rate_of[id(parameter.tensor)])
        step.gradients |= update.applied(gradients)
        step.learning_rates, step.counter = sorted(rates), update.counter()

    def after_update(self, update: Update) -> None:
        if self._model:
            self._averages.note_update()

    @torch.no_grad()
    def end_step(self, epoch: Epoch | None) -> None:
        step, buffers = self._step, self._model.buffers() if self._model else {}
        for name, first in self._first_buffers.items():
            now = thinned(buffers[name]) if name in buffers else first
            if now.shape == first.shape and not torch.equal(now, first):
                step.buffers[name] = sketch((now - first).nan_to_num(0, 0, 0))
                self._changed_buffers[name] = first
        dynamo = sys.modules.get("torch._dynamo.utils")
        step.compiled = bool(dynamo and dynamo.counters["stats"]["unique_graphs"])
        self._write_step(step)
        self._step, self._number = StepDetail(), self._number + 1
        self._states, self._draws_of_passes = draws.states(), 0

    @guarded
    def _enter_module(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if self._drawing:  # a transform of images is a module too
            return
        if not self._model and self.can_find_model(module):
            self.prepare()
        name = self._model.names.get(module) if self._model else None
        if name is None or not is_training(module):
            return
        if self._source == "backward":
            self._step.recomputed = self._step.recomputed or name
            return
        if self._source == "loop":
            self._note_draws(then="model")
        if (weight := module._parameters.get("weight")) is not None and weight.requires_grad:
            self._latest_weight = weight if weight.ndim == 2 else self._latest_weight
        given = next((tensor for _, tensor in tensors_in(arguments)), None)
        is_compiled = hasattr(module, "_orig_mod")
        if given is not None and (module._parameters or is_compiled):
            self._input.note(module, given)
        if self._callers and name != self._callers[-1]:
            self._note_activation(f"{self._callers[-1]}{BETWEEN}{name}", given)
        self._callers.append(name)

    @guarded
    def _leave_module(self, module: Any, output: Any) -> None:
        if self._callers and self._model and self._model.names.get(module) == self._callers[-1]:
            result = next((tensor for _, tensor in tensors_in(output)), None)
            self._note_activation(self._callers.pop(), result)

    def _note_unseen_change(self, name: str) -> None:
        self._step.unseen_change = name

    def _write_step(self, step: StepDetail) -> None:
        append_line(self._folder / f"steps-{rank_and_workers()[0]}.jsonl", step)

    def _write_batch(self, batch: OwnBatch) -> None:
        append_line(self._folder / f"batches-{rank_and_workers()[0]}.jsonl", batch)

    def _note_activation(self, place: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.is_floating_point() and not self._step.passes:
            self._activations[place] = self._activations.get(place, 0) + norm(tensor)

    def _note_draws(self, then: Source) -> None:
        """Notes what was drawn since the last call. `then` is the source of what follows."""
        before, self._states = self._states, draws.states()
        self._step.draws += [Draw(self._source, s) for s in draws.drawn_from(before, self._states)]
        self._source = then

    def _weight_change(self, model: Model) -> list[float]:
        changes = []
        for name, parameter in model.parameters.items():
            before = self._weights.pop(name, None)
            if parameter.tensor.requires_grad:
                now = thinned([parameter.weight()], math.prod(parameter.shape))
                self._weights[name] = now
                if before is not None and now.shape == before.shape:
                    changes.append(sketch(now - before))
        norms, *projections = zip(*changes or [[0.0, 0.0, 0.0]], strict=True)
        return [rounded(each) for each in (math.hypot(*norms), *map(sum, projections))]


def _draw_as_eager_code_does(inductor_config: Any) -> None:
    """Inductor's own generator gives other dropout masks, which would hide every other effect."""
    inductor_config.fallback_random = True


def _fingerprints(inputs: torch.Tensor) -> list[int]:
    values = torch.atleast_2d(inputs).flatten(1).cpu().double()
    kept = torch.ones_like(values)
    if not inputs.is_floating_point() and values.shape[1] > 2:  # either end may be padding
        kept = ((values != values[:, :1]) & (values != values[:, -1:])).double()
        values = (values * 12.9898).sin()
    sums = (values * kept * weights_by_place(kept)).sum(1).nan_to_num()
    return [hash(float(f"{each:.12g}")) for each in sums.tolist()]


def _first_in_eval_mode(model: Model) -> str | None:
    """The mode matters for dropout and batch norm, also where a module calls them as functions."""
    for name, module in model.modules.items():
        rates = (value for key, value in vars(module).items() if "drop" in key or key == "p")
        drops = any(isinstance(rate, float) and rate > 0 for rate in rates)
        if not module.training and (drops or getattr(module, "track_running_stats", False)):
            return name
    return None


def _stale_cast(model: Model, latest_weight: torch.Tensor | None) -> str | None:
    """Autocast keeps its copies of the weights until the outermost autocast region ends."""
    is_in_a_region = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    matrices = [
        (name, p)
        for name, held in model.parameters.items()
        if (p := held.tensor).requires_grad and p.ndim == 2 and type(p.data) is torch.Tensor
    ]
    if not is_in_a_region or not matrices or not torch.is_autocast_cache_enabled():
        return None
    # Of several models, only one that this pass has used can have been served an old copy.
    used = (each for each in matrices if each[1] is latest_weight)
    name, weight = next(used, matrices[-1])
    ones = torch.ones(1, len(weight), device=weight.device)
    with torch.enable_grad(), torch.autocast(weight.device.type):
        return None if torch.equal(ones @ weight, ones @ weight.detach()) else name
