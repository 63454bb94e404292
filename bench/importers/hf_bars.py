"""Tracks the tqdm progress bars in a Hugging Face console log."""

from dataclasses import dataclass, field

from bench.importers.protocol import Series

_MAX_BARS = 100


@dataclass(eq=False)
class Bar:
    total: int
    done: int = 0
    seconds: float = 0
    evaluation_seconds: float = 0
    """The part of `seconds` that went on evaluations."""
    seconds_by_step: Series = field(default_factory=Series)

    def move(self, done: int, seconds: float) -> None:
        if done >= self.done:
            self.done, self.seconds = done, seconds
            if done:
                self.seconds_by_step.add(done, seconds)


@dataclass
class UnnamedBars:
    """Tells apart the Trainer's training and evaluation bars, which differ only in their totals."""

    by_total: dict[int, Bar] = field(default_factory=dict)
    outer: Bar | None = None
    """The unfinished bar, during which the others start and end."""
    latest: Bar | None = None
    at_loss: Bar | None = None
    """The bar that was `outer` when a loss was last printed."""

    def restarts(self, done: int, total: int) -> bool:
        outer = self.outer
        return bool(outer and outer.total == total and done == 0 < outer.done < total)

    def move(self, done: int, total: int, seconds: float) -> None:
        if total in self.by_total or len(self.by_total) < _MAX_BARS:
            bar = self.by_total.setdefault(total, Bar(total))
            bar.move(done, seconds)
            self.latest = bar
            if not self.outer or self.outer.done >= self.outer.total:
                self.outer = bar

    def training(self, planned_steps: int | None, runtime: float | None) -> Bar | None:
        bars = list(self.by_total.values())
        if planned_steps:
            return self.by_total.get(planned_steps)
        if runtime is None:
            return self.at_loss or self.outer
        # The Trainer's bar lives as long as train_runtime, and tqdm rounds down.
        fitting = [bar for bar in bars if abs(bar.seconds + 0.5 - runtime) < 2 + 0.05 * runtime]
        return max(fitting, key=lambda bar: (bar.seconds, bar.total), default=None)


@dataclass
class EpochBars:
    """Tracks the classic scripts' `Iteration` bar: one rank's micro-batches in an epoch."""

    per_epoch: int = 0
    epochs: int = 0
    finished_seconds: float = 0
    current: int = 0
    current_seconds: float = 0
    last_seconds: float = -1
    """The time of the last finished epoch, whose full bar tqdm may draw once more."""
    rate: float | None = None

    @property
    def seconds(self) -> float:
        return self.finished_seconds + self.current_seconds

    def steps(self, accumulation: int) -> int:
        """Count optimizer steps. An incomplete accumulation at the end of an epoch is not one."""
        return self.epochs * (self.per_epoch // accumulation) + self.current // accumulation

    def iteration(self, done: int, total: int, seconds: float, rate: float | None) -> None:
        if self.current == self.per_epoch > 0 and done < total / 2:
            self.epoch(self.epochs + 1, self.seconds)
        stale = done == total and self.epochs and not self.current and seconds == self.last_seconds
        if done >= self.current and not stale:
            self.per_epoch, self.current, self.current_seconds = total, done, seconds
            self.rate = rate or self.rate

    def epoch(self, done: int, seconds: float) -> None:
        if done > self.epochs:
            self.last_seconds = self.current_seconds
            self.epochs, self.finished_seconds = done, seconds
            self.current, self.current_seconds = 0, 0
