"""Turns what happens in a step into one event, without waiting for the device."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from bench.wire.channel import Heartbeat
from bench.wire.events import EventFile
from bench.worker import packing
from bench.worker.arithmetic import Arithmetic, arithmetic
from bench.worker.clock import Clock, CudaClock, HostClock
from bench.worker.digests import SampleHasher, sample_digest
from bench.worker.protocol import Batch

PARTS = ("data", "forward_backward", "optimizer", "other")
_PAUSE = "pause"
_COMMUNICATION = "communication"
"""The part of forward_backward from a pass's last gradient until its reduction has ended."""


@dataclass
class _Record:
    stamps: list[tuple[str, Any]]
    """Each stamp ends the part that it names. The first is the boundary before the step."""
    rows: list[torch.Tensor] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    gradient_norm: torch.Tensor | None = None
    scored_tokens: int | None = None
    fields: dict[str, Any] = field(default_factory=lambda: {"padded_tokens": 0})


class Recorder:
    """A step lasts from one boundary to the next, so writing its event counts toward the next."""

    def __init__(
        self,
        events: EventFile,
        device: torch.device,
        max_length: int,
        scales_loss: bool,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        self._events, self._device, self._scales_loss = events, device, scales_loss
        self._clock: Clock = CudaClock() if device.type == "cuda" else HostClock()
        self._hasher = SampleHasher(max_length, device)
        self._current = _Record([(_PAUSE, self._clock.stamp())])
        self._pending: deque[tuple[_Record, torch.Tensor, torch.Tensor]] = deque()
        self._arithmetic: Arithmetic | None = None
        self._gradient_values = 0
        self._backward_ended, self._is_running = False, True
        self.part = "forward_backward"
        """The part of the step that is under way."""

    def watch(self, model: torch.nn.Module) -> None:
        """Call this before a stack wraps or shards the model."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._arithmetic = arithmetic(model)
        self._gradient_values = sum(parameter.numel() for parameter in trained)
        # The first parameter, usually the token embedding, is the last to get its gradient.
        trained[0].register_post_accumulate_grad_hook(self._last_gradient)

    def begin(self) -> None:
        """Starts the training clock. Everything before this call counts as start-up."""
        self._clock.drain()
        self._current = _Record([(_PAUSE, self._clock.stamp())])

    def _last_gradient(self, _: torch.Tensor) -> None:
        self.mark("forward_backward")
        self._backward_ended = True

    def reduced(self, value_bytes: int) -> None:
        if self._backward_ended:
            if not value_bytes:
                self.mark("forward_backward")  # a lone rank waits for no one
            self.mark(_COMMUNICATION)
            self._backward_ended = False
        self.count("reduced_bytes", value_bytes * self._gradient_values)

    def count(self, name: str, amount: int) -> None:
        if self._is_running:
            self._current.fields[name] = self._current.fields.get(name, 0) + amount

    @contextmanager
    def communicating(self) -> Iterator[None]:
        if self._is_running:
            self.mark(self.part)
        yield
        if self._is_running:
            self.mark(_COMMUNICATION)

    def mark(self, part: str) -> None:
        self.heartbeat.beat()
        self._current.stamps.append((part, self._clock.stamp()))

    def consumed(self, batch: Batch, loss: torch.Tensor) -> None:
        self.heartbeat.beat()
        self._current.rows.append(self._hasher.rows(batch.inputs))
        self._current.losses.append(loss.detach())
        computed = batch.inputs.get(packing.SOURCES, batch.inputs["input_ids"])
        self._current.fields["padded_tokens"] += computed.numel()
        if batch.scored_tokens is not None:
            self._current.scored_tokens = (self._current.scored_tokens or 0) + batch.scored_tokens

    def updated(self, gradient_norm: torch.Tensor, learning_rate: float) -> None:
        self._current.gradient_norm = gradient_norm
        self.note(learning_rate=learning_rate)

    @property
    def gradient_norm(self) -> float:
        """The current step's norm, or NaN before its update. Reading it waits for the device."""
        norm = self._current.gradient_norm
        return math.nan if norm is None else float(norm)

    def note(self, **fields: Any) -> None:
        self._current.fields.update(fields)

    def end_step(self, number: int, turn: int) -> None:
        record = self._current
        if not record.losses or record.gradient_norm is None:
            raise RuntimeError(
                f"the runner ended step {number} without calling step.loss and step.update"
            )
        self.note(step=number, turn=turn)
        self._backward_ended, self.part = False, "forward_backward"
        if self._device.type == "cuda":
            self.note(gpu_reserved_bytes=torch.cuda.memory_reserved(self._device))
        loss = torch.stack(record.losses).sum()
        numbers = torch.stack((loss, record.gradient_norm.to(loss)))
        # These copies are queued before the boundary's stamp, so they are whole once it is reached.
        rows = torch.cat(record.rows, 1).to("cpu", non_blocking=True)
        self._pending.append((record, rows, numbers.to("cpu", non_blocking=True)))
        self.mark("other")
        self._current = _Record([record.stamps[-1]])
        self._flush()

    def drain(self) -> None:
        self._clock.drain()
        self._flush()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock. The device is idle on entry, so no work hides in the pause."""
        self.drain()
        self.mark("other")
        self._is_running = False
        yield
        self._is_running = True
        self.mark(_PAUSE)

    def _flush(self) -> None:
        while self._pending and self._clock.reached(self._pending[0][0].stamps[-1][1]):
            self._write(*self._pending.popleft())

    def _write(self, record: _Record, rows: torch.Tensor, numbers: torch.Tensor) -> None:
        seconds = dict.fromkeys(PARTS, 0.0)
        for (_, earlier), (part, later) in zip(record.stamps, record.stamps[1:], strict=False):
            if part != _PAUSE:
                seconds[part] = seconds.get(part, 0.0) + self._clock.seconds(earlier, later)
        seconds["forward_backward"] += seconds.get(_COMMUNICATION, 0.0)
        hashes, lengths = rows.numpy()
        if cost := self._arithmetic:
            tokens, pairs = int(lengths.sum()), int(lengths @ lengths)
            output = cost.per_scored_token * (record.scored_tokens or tokens)
            record.fields["flops"] = cost.per_token * tokens + cost.per_pair * pairs + output
        loss, gradient_norm = numbers.tolist()
        # The loss here is unscaled, so no smaller scale would mend it.
        skipped = self._scales_loss and math.isfinite(loss) and not math.isfinite(gradient_norm)
        self._events.write(
            "step",
            **record.fields,
            **{f"{part}_seconds": round(value, 7) for part, value in seconds.items()},
            samples=len(hashes),
            tokens=int(lengths.sum()),
            digest=sample_digest(hashes),
            loss=loss,
            gradient_norm=gradient_norm,
            skipped=skipped,
        )
        if not skipped and not math.isfinite(loss + gradient_norm):
            raise FloatingPointError(
                f"at step {record.fields['step']} the loss is {loss} and the gradient norm "
                f"{gradient_norm}. Lower learning_rate or raise precision."
            )
