"""The parity probe inside a script: four steps from the baseline's weights, on the same rows.

It first records whatever it overrides, since faults hide there. docs/scripts.md gives the method.
"""

from __future__ import annotations

import dataclasses
import json
import math
import platform
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bench.observer import rows, weights
from bench.observer.batches import Epoch
from bench.observer.forward import Forward
from bench.observer.link import rank_and_workers
from bench.observer.patching import guarded
from bench.observer.schedule import Schedule
from bench.observer.updates import Update
from bench.wire.observed import LOSS_FACTORS, Observation, ObservedStep, ObserverConfig
from bench.worker.tensors import dtype_name, dtype_names, local

_LOWEST_RATE = 3e-5
"""A warm-up that starts at 0 would leave the weights as they are, and so hide the optimizer."""
_LIBRARIES = ["torch", "transformers", "accelerate", "lightning", "deepspeed", "horovod", "peft"]
_REACHING_OUT = ("socket.connect", "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


class Probe:
    def __init__(self, config: ObserverConfig, scratch: Path) -> None:
        assert config.baseline
        self._config, self._scratch, self._baseline = config, scratch, Path(config.baseline)
        self._seen = Observation(python=sys.executable)
        self._step = ObservedStep()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.rows = rows.Rows(self._baseline, scratch / "random")
        self._forward = Forward(self._seen, config.keeps_autocast, (scratch / "autocast").touch)
        self._named: dict[str, Any] = {}
        self._groups: dict[tuple[int, int], int] = {}
        self._uncleared: set[str] = set()
        self._before: dict[str, torch.Tensor] = {}
        self._own_rates: list[tuple[dict[str, Any], Any]] = []
        self._random_state: Any = None
        self._rank = 0
        self._updated: set[Any] = set()
        self._prepared = self._drawing = self._had_gradient = False
        torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module)

    @property
    def _finished(self) -> bool:
        return len(self._seen.steps) >= len(LOSS_FACTORS)

    @guarded
    def prepare(self, model: Any = None, replaces_weights: bool = True) -> None:
        """Finds the model and gives it the baseline's weights, just before it is first used."""
        if self._prepared:
            return
        self._prepared = True
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        groups = (group for each in self.optimizers for group in each.param_groups)
        trained = list({id(p): p for group in groups for p in group["params"]}.values())
        models = [model] if model is not None else weights.find_models({id(p) for p in trained})
        named = weights.named_parameters(models, trained if model is None else [])
        self._models = models
        self._seen.broadcasts_weights = model is not None
        if not weights.is_data_parallel(models, named.values()):
            self._seen.obstacles.append("model_parallel")
            return
        file = self._baseline / ("weights.pt" if replaces_weights else "none.pt")
        self._named = weights.share(named, file, rank_and_workers()[0] == 0, self._seen)

    @guarded
    def _enter_module(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if self._drawing:  # a transform of images is a module too
            return
        if not self._prepared and self.optimizers and next(module.parameters(), None) is not None:
            self.prepare()
        if self._prepared and not self._finished:
            self._forward.enter_module(module, arguments)

    def before_draw(self) -> None:
        self._drawing = True

    def after_draw(self, epoch: Epoch) -> None:
        self._drawing = False
        if self.rows.dataset_of(epoch) is not None and not self._finished:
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
            self._forward.end_pass(step, epoch.latest_samples if epoch else None)
            self._forward.paused = True
            self._seen.random |= self._random_state not in (None, self._current_random_state())
            self._uncleared = {name for name in self._uncleared if _has_gradient(self._named[name])}
            step.cleared_early |= (
                bool(step.passes) and self._had_gradient and not self._any_gradient()
            )
            step.passes += 1
        factor = LOSS_FACTORS[len(steps)]
        if steps and step.passes > 3 * steps[-1].passes + 3:
            factor = 1.0  # the script refuses to step on so large a gradient
            self._add_obstacle("refused_step")
        if isinstance(tensors, torch.Tensor):
            return tensors * factor
        return [each * factor for each in tensors]

    def after_backward(self) -> None:
        self._forward.paused, self._had_gradient = False, self._any_gradient()
        if self._random_state and not self._finished:
            self._seed()

    def before_update(self, update: Update) -> None:
        """Nested optimizers call this more than once. The last call sees the final gradient."""
        if self._finished:
            return
        self.prepare(replaces_weights=False)
        with self._own_time():
            self._restore_rates()
            if not self._seen.steps:
                self._inspect_state(update)
                self._schedule = Schedule()
            self._schedule.note_update()
            self._updated.add(update.optimizer)
            names, gradients = {id(p): name for name, p in self._named.items()}, {}
            for number, (group, members) in enumerate(update.groups()):
                index = self._note_group(update, number, group)
                for parameter in members:
                    if (name := names.get(id(parameter))) is None:
                        self._add_obstacle("model_parallel")
                        continue
                    self._seen.parameters[name].group = index
                    if (gradient := update.gradient(parameter)) is not None:
                        gradients[name] = weights.sketch(gradient)
                        self._seen.device = parameter.device.type
                        self._before[name] = update.weight(parameter).to("cpu", copy=True)
            norm = math.hypot(*(each[0] for each in gradients.values()))
            scale = min(1.0, update.clipping_limit() / (norm + 1e-6))
            for name, figures in gradients.items():
                self._step.gradients[name] = [weights.rounded(scale * each) for each in figures]
                self._seen.parameters[name].has_gradient |= figures[0] != 0
                if not self._seen.steps:
                    self._seen.parameters[name].start = weights.sketch(self._before[name])

    def after_update(self, update: Update) -> None:
        if self._finished:
            return
        with self._own_time():
            self._restore_rates()
            self._step.stale += sorted(self._uncleared & self._before.keys())
            for name, before in self._before.items():
                after = update.weight(self._named[name]).cpu()
                self._step.updates[name] = weights.sketch(after.float() - before.float())[0]
                self._seen.parameters[name].dtype = dtype_name(after.dtype)
            if not update.manages_gradients:
                self._uncleared |= self._before.keys()
            self._before = {}
            self._seen.state_dtype = dtype_names(update.moments()) or self._seen.state_dtype

    def end_step(self, epoch: Epoch | None) -> None:
        if self._finished:
            return
        seen, (self._rank, workers) = self._seen, rank_and_workers()
        with self._own_time():
            seen.steps.append(self._step)
            if not self._step.passes:
                self._add_obstacle("no_backward")
            for name, parameter in self._named.items():
                seen.parameters[name].has_gradient |= _has_gradient(parameter)
            if len(seen.steps) == 1:
                seen.workers = workers
                self._describe_data(epoch, is_writer=self._rank == 0)
            if self._finished:
                done = len(seen.steps)
                seen.job_steps = self._schedule.job_steps(done)
                lengths = seen.job_steps, self._epoch_steps()
                seen.planned_rates = self._schedule.rates_by_step(done, *lengths)
                self._watch_next_epoch(epoch)
        self._step = ObservedStep()
        self._write()

    def _describe_data(self, epoch: Epoch | None, is_writer: bool) -> None:
        if epoch and self.rows.dataset_of(epoch) is not None:
            self._seen.rows = self.rows.describe(epoch, is_writer)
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
            if own < _LOWEST_RATE and not isinstance(own, torch.Tensor):
                self._own_rates.append((group, own))
                group["lr"] = _LOWEST_RATE
        return index

    def _restore_rates(self) -> None:
        """DeepSpeed steps its scheduler within the update, and the rate that it sets must stay."""
        for group, own in self._own_rates:
            if group["lr"] is _LOWEST_RATE:
                group["lr"] = own
        self._own_rates = []

    def _inspect_state(self, update: Update) -> None:
        """Horovod's `broadcast_optimizer_state` has the optimizer count a step on no gradient."""
        if any(moment.any() for moment in update.moments()):
            return self._add_obstacle("resumed")
        for state in update.optimizer.state.values():
            if isinstance(state, dict) and state.get("step"):
                self._seen.blank_steps, state["step"] = int(state["step"]), state["step"] * 0

    def _seed(self) -> None:
        """Gives any other randomness, such as mixup or noise, the same draws in every script."""
        value = 1000 * len(self._seen.steps) + self._step.passes
        rows.seed(value)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(value)
        self._random_state = self._current_random_state()

    def _current_random_state(self) -> Any:
        on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
        return rows.random_state(), on_gpu

    def _watch_next_epoch(self, epoch: Epoch | None) -> None:
        """After the last step the epoch is cut short, to see the next one's order, rate and mode.

        The script may instead run on to its end, so it is stopped before it can upload anything.
        """

        def on_event(event: str, arguments: Any) -> None:
            if event in _REACHING_OUT and not _is_local(event, arguments):
                self._stop()

        self.rows.winding_up, self._last_epoch = True, epoch
        modules = (module for model in self._models for module in model.modules())
        self._training = [each for each in modules if each.training and not each._modules]
        sys.addaudithook(on_event)

    def _note_next_epoch(self, epoch: Epoch) -> None:
        seen, steps = self._seen, self._epoch_steps()
        own = self.rows.own_indices(epoch, like=self._last_epoch)
        if not seen.rows or own is None:
            return
        seen.rows.second_epoch = own
        seen.left_in_eval = bool(self._training) and not any(m.training for m in self._training)
        is_constant = all(s.learning_rates == seen.steps[0].learning_rates for s in seen.steps)
        if is_constant and not seen.planned_rates and steps >= len(seen.steps):
            rate = max(Update(each).learning_rate for each in self._updated)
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
        time.sleep(86400)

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


def _has_gradient(parameter: Any) -> bool:
    gradient = parameter.grad
    return gradient is not None and (gradient.is_sparse or bool(local(gradient).any()))
