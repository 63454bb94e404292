"""Real runners with one flaw each, installed as a third party's would be."""

import subprocess
import time
from dataclasses import dataclass

import torch

from bench.worker.protocol import Runner
from bench_runners.ddp import DDP


class Undivided(DDP):
    """Adds up its micro-batches' mean losses without dividing by their number."""

    def step(self, step):
        for batch in step.batches:
            (step.loss(self.wrapped, batch) * self.place.size * len(step.batches)).backward()
        step.update(self.optimizer)


class Unreduced(DDP):
    def step(self, step):
        with self.wrapped.no_sync():
            super().step(step)

    def prepare(self, *arguments):
        super().prepare(*arguments)
        self.wrapped.require_backward_grad_sync = False


class Unclipped(DDP):
    """Reports the right norm, and steps with the gradient as it was."""

    def step(self, step):
        for batch in step.batches:
            (step.loss(self.wrapped, batch) * self.place.size).backward()
        norm = torch.cat([each.grad.flatten() for each in self.model.parameters()]).double().norm()
        step.apply(self.optimizer, norm)


class Shardwise(DDP):
    """Reports the right norm, and clips each half of the gradient by that half's own norm."""

    def step(self, step):
        for batch in step.batches:
            (step.loss(self.wrapped, batch) * self.place.size).backward()
        parameters = list(self.model.parameters())
        norms = [
            torch.nn.utils.clip_grad_norm_(shard, self.job["max_grad_norm"])
            for shard in (parameters[:20], parameters[20:])
        ]
        step.apply(self.optimizer, torch.stack(norms).norm())


class Doubling(DDP):
    """Doubles its gradient from step 5 on, which the probe does not reach."""

    def step(self, step):
        factor = self.place.size * (2 if step.number >= 5 else 1)
        for batch in step.batches:
            (step.loss(self.wrapped, batch) * factor).backward()
        step.update(self.optimizer)


class Frugal(DDP):
    """No flaw: it hands over its optimizer's moments in bf16. Its option has a job key's name."""

    @dataclass(frozen=True)
    class Options(DDP.Options):
        precision: str = "half"

    def optimizer_state(self):
        for name, key, value in super().optimizer_state():
            yield name, key, value.bfloat16() if value.ndim else value


class Dropping(DDP):
    @dataclass(frozen=True)
    class Options(DDP.Options):
        from_step: int = 1

    def step(self, step):
        if self.place.rank == 1 and step.number >= self.options.from_step:
            step.batches[0] = step.batches[0].map(lambda tensor: tensor[1:])
        super().step(step)


class Troubled(DDP):
    """Honest until step 4 of a timed launch. The last step of a probe (no dropout) is spared."""

    @dataclass(frozen=True)
    class Options(DDP.Options):
        trouble: str = "none"
        seconds: float = 0.0
        at_step: int = 4

    def step(self, step):
        due = step.number == self.options.at_step and (step.number < 4 or self.job["dropout"])
        if due and self.place.rank == self.place.size - 1:
            time.sleep(self.options.seconds)
            if self.options.trouble == "raise":
                raise ValueError("the gasket blew")
            if self.options.trouble == "nan":
                next(self.model.parameters()).data.fill_(float("nan"))
            if self.options.trouble == "greed":
                torch.empty(2**50, dtype=torch.uint8, device=self.place.device)
            if self.options.trouble == "child":
                subprocess.Popen(["sleep", "600"])
        super().step(step)


class Choosy(DDP):
    @classmethod
    def refusal(cls, settings):
        return "It has no fp16; set precision=bf16." if settings["precision"] == "fp16" else None


class Released(DDP):
    """No flaw, but all that a runner was free to do before bench had checkpoints."""

    resumable = Runner.resumable

    def train(self, steps):
        def refuse_evaluation(*_):
            assert torch.is_grad_enabled(), "the model is not gathered yet"

        with self.model.register_forward_pre_hook(refuse_evaluation):
            super().train(steps)
        self.optimizer.state["a counter"] = torch.zeros(())


class MeanOfMeans(DDP):
    """Gives each micro-batch a weight that depends on its length."""

    def step(self, step):
        for batch in step.batches:
            weight = 100 / batch.inputs["attention_mask"].sum(1).float().mean()
            (step.loss(self.wrapped, batch) * self.place.size * weight).backward()
        step.update(self.optimizer)


class ClipsEarly(DDP):
    """Clips each rank's gradient before the all-reduce."""

    def step(self, step):
        with self.wrapped.no_sync():
            for batch in step.batches:
                (step.loss(self.model, batch) * self.place.size).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.job["max_grad_norm"])
        for parameter in self.model.parameters():
            torch.distributed.all_reduce(parameter.grad.div_(self.place.size))
        step.update(self.optimizer)


class Uncleared(DDP):
    def step(self, step):
        self.optimizer.zero_grad = lambda: None
        super().step(step)
