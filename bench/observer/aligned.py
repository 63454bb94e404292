"""A few steps of a script from the baseline's weights, on the same rows.

It first records whatever it overrides, since faults hide there. docs/parity.md gives the method.
"""

from __future__ import annotations

import dataclasses
import json
import math
import platform
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from bench.observer import draws, weights
from bench.observer.batches import Epoch
from bench.observer.feed import Feed
from bench.observer.forward import Forward, activations_on_the_host, set_tf32
from bench.observer.frameworks import data_parallel
from bench.observer.instrument import Instrument
from bench.observer.layers import Layers
from bench.observer.link import rank_and_workers
from bench.observer.model import Model
from bench.observer.patching import AfterImport, guarded, is_capturing
from bench.observer.rows import Rows
from bench.observer.schedule import Schedule
from bench.observer.sketch import rounded, sketch, thinned
from bench.observer.updates import Update
from bench.wire.observed import (
    ALIGNED_STEPS,
    LOSS_FACTORS,
    LOWEST_RATE,
    ByLayer,
    FreshStep,
    Observation,
    ObservedStep,
    ObserverConfig,
)
from bench.worker.tensors import dtype_name, dtype_names

_LIBRARIES = ["torch", "transformers", "accelerate", "lightning", "deepspeed", "horovod", "peft"]
_REACHING_OUT = ("socket.connect", "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


class Aligned(Instrument):
    def __init__(self, config: ObserverConfig, scratch: Path, after_import: AfterImport) -> None:
        assert config.baseline
        super().__init__()
        self._config, self._scratch, self._baseline = config, scratch, Path(config.baseline)
        self._weights: weights.Weights | None = None
        self._seen = Observation(python=sys.executable)
        self._step, self._steps_done = ObservedStep(), 0
        self._rows = Rows(self._baseline, scratch / "random", self._data_place)
        self._forward = Forward(
            self._seen, config.keeps_autocast, (scratch / "autocast").touch, after_import
        )
        self._layers: Layers | None = None
        self._named: dict[str, weights.Counterpart] = {}
        self._groups: dict[tuple[int, int], int] = {}
        self._uncleared: set[str] = set()
        self._before: dict[str, torch.Tensor] = {}
        """Some values of each parameter that is being updated."""
        self._thinned: dict[str, torch.Tensor] = {}
        self._own_rates: list[tuple[dict[str, Any], Any]] = []
        self._random_state: Any = None
        self._rank = 0
        self._updated: set[Any] = set()
        self._prepared = self._drawing = self._had_gradient = self._starts_afresh = False
        torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module)
        self._feed = Feed(config, self._seen)
        self._feed.given.around_call = self._around_call

    @property
    def _finished(self) -> bool:
        return self._steps_done >= ALIGNED_STEPS

    @guarded
    def prepare(self, model: Any = None, replaces_weights: bool = True) -> None:
        """Finds the model and gives it the baseline's weights, just before it is first used."""
        if self._prepared:
            return
        seen, self._prepared = self._seen, True
        seen.tf32 = set_tf32(False)
        self._model = Model(self.optimizers, model)
        seen.broadcasts_weights = model is not None
        if self._model.has_unmarked_shards:
            seen.obstacles.append("model_parallel")
            return
        self._feed.given.model = self._model
        self._data_place()
        seen.settings |= self._model.settings()
        self._buffers = {name: thinned(each) for name, each in self._model.buffers().items()}
        seen.buffers = {name: weights.described(v) for name, v in self._model.buffers().items()}
        is_shared = replaces_weights and not self._config.is_alone
        folder = self._baseline / "weights" if is_shared else None
        self._weights = weights.Weights(self._model.parameters, folder, seen)
        self._weights.share(is_first_rank=rank_and_workers()[0] == 0)
        self._named = self._weights.named

    @guarded
    def _enter_module(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if self._drawing or is_capturing():  # a transform of images is a module too
            return
        if not self._prepared and self.can_find_model(module):
            self.prepare()
        if (
            self._named
            and data_parallel.original(module) not in self._model.names
            and any(module._parameters)
        ):
            self._seen.calls_other_models = True
        if self._starts_afresh and torch.is_grad_enabled():
            self._start_afresh()
        if self._prepared and not self._finished:
            self._forward.enter_module(module, arguments)

    def next_rows(self, epoch: Epoch, iterator: Any) -> Any:
        return self._rows.next_batch(epoch, iterator)

    def before_draw(self) -> None:
        self._drawing = True

    def after_draw(self, epoch: Epoch, batch: Any) -> None:
        self._drawing = False
        if not self._finished:
            self._data_place()
            self._feed.note_draw(epoch, batch)
        if self._rows.dataset_of(epoch) is not None and not self._finished:
            self._seed()

    def before_backward(self, tensors: Any, epoch: Epoch | None) -> Any:
        if self._finished:
            # A loop that draws ahead first trains on what it still has of the old epoch.
            if epoch and epoch is not self._last_epoch:
                self._note_next_epoch(epoch)
            if not self._seen.rows or epoch is not self._last_epoch:
                self._stop()
            return tensors
        self.prepare(replaces_weights=False)  # only if the script calls no module
        with self._own_time():
            step, steps = self._step, self._seen.steps
            if self._layers:
                self._layers.end_pass(self._forward.input.tensor, self._forward.targets)
                self._layers.paused = True
            elif not step.passes and self._steps_done < len(LOSS_FACTORS):
                self._note_shrinkage()
            self._forward.end_pass(step, epoch.latest_samples if epoch else None)
            self._feed.end_pass(step)
            self._forward.paused = self._feed.given.paused = True
            self._seen.random |= self._random_state not in (None, draws.states())
            self._uncleared = {name for name in self._uncleared if _has_gradient(self._named[name])}
            if step.passes and self._had_gradient and not self._any_gradient():
                step.cleared_early = True
            step.passes += 1
        factor = LOSS_FACTORS[len(steps)] if len(steps) < len(LOSS_FACTORS) else 1.0
        if self._steps_done < len(self._config.count_factors):
            factor *= self._config.count_factors[self._steps_done]
        if steps and step.passes > 3 * steps[-1].passes + 3:
            factor = 1.0  # the script refuses to step on so large a gradient
            self._add_obstacle("refused_step")
        if isinstance(tensors, torch.Tensor):
            return tensors * factor
        return [each * factor for each in tensors]

    def after_backward(self) -> None:
        self._forward.paused, self._had_gradient = False, self._any_gradient()
        self._feed.given.paused = self._finished
        if self._layers and not self._finished:
            self._layers.paused = False
        if self._random_state and not self._finished:
            self._seed()

    def before_update(self, update: Update) -> None:
        if self._finished:
            return
        self.prepare(replaces_weights=False)
        with self._own_time():
            self._restore_rates()
            if not self._steps_done:
                self._inspect_state(update)
                self._schedule = Schedule()
            self._schedule.note_update()
            self._updated.add(update.optimizer)
            gradients = {}
            for name in self._note_groups(update):
                counterpart, parameter = self._named[name], self._seen.parameters[name]
                if gradient := counterpart.shards(update.gradient):
                    gradients[name] = sketch(gradient)
                    parameter.has_gradient |= gradients[name][0] != 0
                    self._seen.device = gradient[0].values.device.type
                    self._before[name] = counterpart.thinned(update.weight)
                    if not self._steps_done:
                        parameter.start = sketch(weight := counterpart.shards(update.weight))
                        parameter.dtype = dtype_name(weight[0].values.dtype)
                        self._note_gradient_dtype(gradient[0].values)
            self._step.gradients |= update.applied(gradients)

    def after_update(self, update: Update) -> None:
        if self._finished:
            return
        with self._own_time():
            self._restore_rates()
            self._step.stale += sorted(self._uncleared & self._before.keys())
            for name, before in self._before.items():
                counterpart = self._named[name]
                change = sketch(counterpart.thinned(update.weight) - before)[0]
                thinning = counterpart.count / max(1, len(before))
                self._step.updates[name] = rounded(change * math.sqrt(thinning))
            if not update.manages_gradients:
                self._uncleared |= self._before.keys()
            self._before = {}
            self._seen.state_dtype = dtype_names(update.moments()) or self._seen.state_dtype

    def end_step(self, epoch: Epoch | None) -> None:
        if self._finished:
            return
        seen, (self._rank, workers) = self._seen, rank_and_workers()
        with self._own_time():
            self._steps_done += 1
            self._feed.end_step(self._finished, self._rank)
            self._feed.given.paused = self._finished
            if self._steps_done <= len(LOSS_FACTORS):
                seen.steps.append(self._step)
            elif not self._finished and not self._starts_afresh:
                seen.stirred = FreshStep(self._step)
            if not self._step.passes:
                self._add_obstacle("no_backward")
            for name, counterpart in self._named.items():
                seen.parameters[name].has_gradient |= _has_gradient(counterpart)
            if self._steps_done == 1:
                seen.workers = workers
                self._describe_data(epoch, is_writer=self._rank == 0)
                self._note_buffer_changes()
            if self._finished:
                self._conclude(epoch)
        if not epoch:  # two loops that draw their rows in one way now get the same ones
            draws.seed(self._steps_done + 1000 * self._seen.data_rank)
        self._step = ObservedStep()
        self._starts_afresh = len(LOSS_FACTORS) <= self._steps_done < ALIGNED_STEPS
        if self._steps_done == ALIGNED_STEPS - 1 and self._named and self._config.compares_layers:
            (self._scratch / "layers").touch()
            self._watch_layers()
        self._write()

    def _watch_layers(self) -> None:
        own = {parameter: name for name, parameter in self._model.parameters.items()}
        renamed = {
            own[each.parameters[0]].rpartition(".")[0]: name.rpartition(".")[0]
            for name, each in self._named.items()
            if each.is_one_parameter
        }
        assert self._weights
        file, is_first = (
            self._baseline / f"layers-{self._seen.data_rank}.pt",
            self._weights.is_baseline,
        )
        self._by_layer = ByLayer(self._step)
        self._layers = Layers(self._model, renamed, file, is_first, self._by_layer)
        self._layers.is_rounded = self._seen.is_rounded

    def _start_afresh(self) -> None:
        self._starts_afresh = False
        with self._own_time():
            if self._weights:
                self._weights.restore(stirs=True)
        if self._layers:
            self._forward.in_own_precision = True
            set_tf32(self._seen.tf32)

    def _conclude(self, epoch: Epoch | None) -> None:
        seen = self._seen
        if self._layers and self._forward.in_own_precision:
            self._layers.end_step(saves=self._rank == self._feed.rank)
            seen.by_layer = self._by_layer
        seen.job_steps = self._schedule.job_steps(self._steps_done)
        seen.adaptive_rate = self._schedule.is_adaptive
        lengths = seen.job_steps, self._epoch_steps()
        seen.planned_rates = self._schedule.rates_by_step(self._steps_done, *lengths)
        if epoch and isinstance(epoch.dataset, torch.utils.data.IterableDataset):
            self._feed.read_to_the_end(epoch)
        self._watch_next_epoch(epoch)

    def _note_shrinkage(self) -> None:
        """Weight decay shows here whether an optimizer applies it or the script itself does."""
        for name in (name for name in self._named if not self._seen.parameters[name].frozen):
            earlier, self._thinned[name] = self._thinned.get(name), self._named[name].thinned()
            if earlier is not None and earlier.any():
                before, now = earlier.double(), self._thinned[name].double()
                share = (before - now) @ before / (before @ before)
                self._seen.steps[-1].shrinkage[name] = float(share)

    def _note_buffer_changes(self) -> None:
        for name, buffer in self._model.buffers().items() if self._named else ():
            first, now = self._buffers.get(name), thinned(buffer)
            if first is not None and first.shape == now.shape:
                self._seen.buffer_changes[name] = sketch((now - first).nan_to_num(0, 0, 0))

    def _note_gradient_dtype(self, gradient: torch.Tensor) -> None:
        """A value that was sent in 16 bits has lost the end of its mantissa."""
        workers = rank_and_workers()[1]
        if workers == 1 or gradient.dtype != torch.float32:
            return
        sample = thinned(gradient).nan_to_num(0, 0, 0)
        for values in (sample, sample * workers) if sample.count_nonzero() >= 64 else ():
            bits = values.view(torch.int32)
            if not (bits & 0x1FFF).any():
                is_bf16 = not (bits & 0xFFFF).any() and self._seen.gradient_dtype != "float16"
                self._seen.gradient_dtype = "bfloat16" if is_bf16 else "float16"

    def _note_groups(self, update: Update) -> list[str]:
        """Returns the names of the parameters that the optimizer has."""
        indices: dict[int, int] = {}
        for number, (group, members) in enumerate(update.groups()):
            indices |= dict.fromkeys(map(id, members), self._note_group(update, number, group))
        if indices.keys() - {id(p.tensor) for c in self._named.values() for p in c.parameters}:
            self._add_obstacle("model_parallel")
        owners = {name: id(each.parameters[0].tensor) for name, each in self._named.items()}
        names = [name for name, owner in owners.items() if owner in indices]
        for name in names:
            self._seen.parameters[name].group = indices[owners[name]]
        return names

    def _describe_data(self, epoch: Epoch | None, is_writer: bool) -> None:
        if epoch and self._rows.dataset_of(epoch) is not None:
            self._seen.rows = self._rows.describe(epoch, is_writer)
            if not self._rows.are_repeatable(epoch):
                self._add_obstacle("unrepeatable")
        else:
            self._add_obstacle("iterable" if epoch else "no_loader")

    def _note_group(self, update: Update, number: int, group: dict[str, Any]) -> int:
        index = self._groups.setdefault((id(update.optimizer), number), len(self._groups))
        if index == len(self._seen.groups):
            self._seen.groups.append(update.settings(group))
        rates, own = self._step.learning_rates, group.get("lr")
        rates += [None] * (index + 1 - len(rates))
        if own is not None:
            rates[index] = float(own)
            if own < LOWEST_RATE and not isinstance(own, torch.Tensor):
                self._own_rates.append((group, own))
                group["lr"] = LOWEST_RATE
        return index

    def _restore_rates(self) -> None:
        """DeepSpeed steps its scheduler within the update, and the rate that it sets must stay."""
        for group, own in self._own_rates:
            if group["lr"] is LOWEST_RATE:
                group["lr"] = own
        self._own_rates = []

    def _inspect_state(self, update: Update) -> None:
        """Horovod's `broadcast_optimizer_state` has the optimizer count a step on no gradient."""
        if any(moment.any() for moment in update.moments()):
            return self._add_obstacle("resumed")
        for state in update.optimizer.state.values():
            if isinstance(state, dict) and state.get("step"):
                self._seen.blank_steps, state["step"] = int(state["step"]), state["step"] * 0

    def _data_place(self) -> tuple[int, int]:
        """Returns this rank's number among those that have rows of their own, and their count."""
        (rank, workers), peers = rank_and_workers(), self.peers
        self._seen.tensor_parallel, self._seen.data_rank = peers.size, peers.data_rank(rank)
        self._feed.rank = peers.first(rank)
        return self._seen.data_rank, workers // peers.size

    @contextmanager
    def _around_call(self) -> Iterator[None]:
        with ExitStack() as during:
            if not self._random_state:
                during.enter_context(self._feed.seeded_call(self._seed_value))
            if self._config.offloads_activations:
                during.enter_context(activations_on_the_host())
            yield

    @property
    def _seed_value(self) -> int:
        return 1000 * self._steps_done + self._step.passes

    def _seed(self) -> None:
        """Gives any other randomness, such as mixup or noise, the same draws in every script."""
        draws.seed(self._seed_value)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(self._seed_value)
        self._random_state = draws.states()

    def _watch_next_epoch(self, epoch: Epoch | None) -> None:
        """After the last step the epoch is cut short, to see the next one's order, rate and mode.

        The script may instead run on to its end, so it is stopped before it can upload anything.
        """

        def on_event(event: str, arguments: Any) -> None:
            if event in _REACHING_OUT and not _is_local(event, arguments):
                self._stop()

        self._rows.winding_up, self._last_epoch = True, epoch
        self.optimizers.clear()  # any that is there later was made for the next epoch
        self._training = [each for each in self._model.names if each.training and not each._modules]
        sys.addaudithook(on_event)

    def _note_next_epoch(self, epoch: Epoch) -> None:
        seen, steps = self._seen, self._epoch_steps()
        if not seen.rows or not self._rows.note_second_epoch(seen.rows, epoch, self._last_epoch):
            return
        seen.left_in_eval = bool(self._training) and not any(m.training for m in self._training)
        is_constant = all(s.learning_rates == seen.steps[0].learning_rates for s in seen.steps)
        if is_constant and not seen.planned_rates and steps >= self._steps_done:
            rate = max(Update(each).learning_rate for each in self.optimizers or self._updated)
            seen.planned_rates = self._schedule.rates_by_epoch(rate, seen.job_steps, steps)

    def _epoch_steps(self) -> int:
        """Returns the length of an epoch, or 0 if it is not known exactly."""
        rows, per_step = self._seen.rows, self._seen.steps[0].passes * (self._seen.micro_batch or 0)
        if not rows or not rows.epoch_rows or not per_step or rows.epoch_rows % per_step:
            return 0
        return rows.epoch_rows // per_step

    def _stop(self) -> None:
        self._write()
        (self._scratch / f"stopped-{self._rank}").touch()
        threading.Event().wait()  # the launcher ends this process once it has seen that file

    def _write(self) -> None:
        seen = self._seen
        seen.random |= (self._scratch / "random").exists()
        seen.versions = {"python": platform.python_version()} | {
            name: str(getattr(sys.modules[name], "__version__", "unknown"))
            for name in _LIBRARIES
            if name in sys.modules
        }
        file = Path(self._config.folder, f"observed-{self._rank}.json")
        file.with_suffix(".draft").write_text(json.dumps(dataclasses.asdict(seen)))
        file.with_suffix(".draft").replace(file)

    def _any_gradient(self) -> bool:
        return any(map(_has_gradient, self._named.values()))

    def _add_obstacle(self, name: str) -> None:
        if name not in self._seen.obstacles:
            self._seen.obstacles.append(name)

    @contextmanager
    def _own_time(self) -> Iterator[None]:
        began, step = time.perf_counter(), self._step
        with torch.no_grad():
            yield
        step.probe_seconds += time.perf_counter() - began


def _is_local(event: str, arguments: Any) -> bool:
    """A data loader's workers hand over their batches through a socket file."""
    return event == "socket.connect" and not isinstance(arguments[1], tuple)


def _has_gradient(counterpart: weights.Counterpart) -> bool:
    return any(each.has_gradient() for each in counterpart.parameters)
