"""Adds up the rows of a step table that belong to one launch."""

from collections.abc import Mapping

from bench.importers import columns, values
from bench.importers.protocol import LoggedRun, is_plausible

_DAY = 86400


class TableLaunch:
    def __init__(self, run: LoggedRun, first: Mapping[str, float | None], resumed: bool) -> None:
        self.run, self.first_step, self.last_step = run, int(first["step"] or 0), -1
        run.resumed = resumed
        # A loss at step 0 means that steps are counted from 0.
        self._shift = int(self.first_step == 0 and first.get("loss") is not None)
        self._clock = next((role for role in columns.CLOCKS if role in first), None)
        self._origin: float | None = None if resumed or self._clock == "timestamp" else 0
        self._last_time, self._epoch = -1.0, first.get("epoch")
        self._samples: float | None = None
        self._summed_samples = 0.0
        self._samples_rise = True

    def unwrap_counters(self, step: int, figures: Mapping[str, float | None]) -> None:
        """Keep counting where steps restart with an epoch, or a clock restarts at midnight."""
        epoch, elapsed = figures.get("epoch"), figures.get("elapsed_seconds")
        new_epoch = epoch is not None and self._epoch is not None and epoch > self._epoch
        time_goes_on = epoch is None and elapsed is not None and elapsed > self._last_time
        if step < self.last_step and (new_epoch or (time_goes_on and step <= self.first_step)):
            self._shift += self.last_step + (self.first_step == 0)
            self.last_step = -1
        self._epoch, stamp = epoch, figures.get("timestamp")
        past_midnight = stamp is not None and stamp + _DAY / 2 < self._last_time < _DAY
        if past_midnight and self._origin is not None:
            self._origin, self._last_time = self._origin - _DAY, -1

    def is_continued_by(self, step: int, figures: Mapping[str, float | None]) -> bool:
        time = figures.get("elapsed_seconds", figures.get("timestamp"))
        return step >= self.last_step and (time is None or not time < self._last_time)

    def add_row(
        self, step: int, figures: Mapping[str, float | None], scores: dict[str, float]
    ) -> None:
        run, is_new, self.last_step = self.run, step > self.last_step, step
        stride, run.steps = step + self._shift - (run.steps or 0), step + self._shift
        if (loss := figures.get("loss")) is not None:
            run.log_loss(run.steps, loss)
        run.score(run.steps, values.with_squad_names(scores))
        run.logged_rate = figures.get("samples_per_second") or run.logged_rate
        if is_new and (samples := figures.get("samples")) and is_plausible(samples):
            self._count_samples(samples, stride)
        time = figures.get(self._clock or "")
        if time is None or not is_plausible(time) or not is_new:
            return
        running = self._clock in ("elapsed_seconds", "timestamp")
        if self._origin is None:  # the time before this row is not known
            self._origin, run.timed_from_step, run.timed_seconds = time, run.steps, 0
        elif running:
            run.timed_seconds = time - self._origin
        else:
            spent = time * stride if self._clock == "step_seconds" else time
            run.timed_seconds = (run.timed_seconds or 0) + spent
        self._last_time = time if running else -1
        run.seconds.add(run.steps, run.timed_seconds)

    def _count_samples(self, samples: float, stride: int) -> None:
        """Read the column as a running total if it always rises, and else as samples per step."""
        first = self._samples is None
        self._samples_rise &= self._samples is None or samples > self._samples
        self._samples, self._summed_samples = samples, self._summed_samples + samples * stride
        total = samples if self._samples_rise and not first else self._summed_samples
        self.run.samples_per_step = total / self.run.steps if self.run.steps else None
