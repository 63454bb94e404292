"""Adds up the rows that belong to one launch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bench.errors import BenchError
from bench.importers import columns, values
from bench.importers.hf_entries import TrainerEntries
from bench.importers.protocol import LoggedRun, Series, is_plausible

_DAY = 86400
_RUNNING_CLOCKS = ("elapsed_seconds", "elapsed_milliseconds", "timestamp")


@dataclass
class Figures:
    """Holds the numbers of one row."""

    step: int
    by_role: dict[str, float]
    scores: dict[str, float]


class TableLaunch:
    def __init__(self, run: LoggedRun, layout: columns.Layout, from_zero: bool) -> None:
        self.run, self.first_step, self.last_step = run, -1, -1
        self.deferred: list[Figures] = []
        """Evaluations with an earlier step. They may count epochs, or belong to the next launch."""
        self._layout, self._from_zero, self._shift = layout, from_zero, 0
        self._clock = next((role for role in columns.CLOCKS if role in layout.roles), "")
        self._origin: float | None = None if run.resumed or self._clock == "timestamp" else 0
        self._last_time, self._gap, self._second_losses = -1.0, 0, 0
        self._latest: dict[str, float] = {}
        self._settings: Mapping[str, str] = {}
        """The cells that have had one value in all rows."""
        self._trainer = TrainerEntries(run)
        self._samples, self._summed_samples, self._samples_rise = Series(), Series(), True

    def unwrap_counters(self, row: Figures) -> None:
        """Keep counting where steps restart with an epoch, or a clock restarts at midnight."""
        epoch, elapsed = row.by_role.get("epoch"), row.by_role.get("elapsed_seconds")
        new_epoch = epoch is not None and epoch > self._latest.get("epoch", epoch)
        time_goes_on = epoch is None and elapsed is not None and elapsed > self._last_time
        restarts = new_epoch or (time_goes_on and row.step <= self.first_step)
        if row.step < self.last_step and restarts and not self._is_evaluation(row):
            self._shift += self.last_step + (self.first_step == 0)
            self.last_step = -1
            if self._gap > 1:
                self.run.warn("Steps restart in each epoch, so any after its last row are missed.")
        stamp = row.by_role.get("timestamp", np.inf)
        if stamp + _DAY / 2 < self._last_time < _DAY and self._origin is not None:
            self._origin, self._last_time = self._origin - _DAY, -1

    def is_continued_by(self, row: Figures, line: int) -> bool:
        if "begins" in row.by_role:
            return self.last_step == self.first_step == row.step and "ends" not in self._latest
        time = row.by_role.get(self._clock, np.inf)
        if row.step < self.last_step:
            lags = self._clock == "timestamp" and time - self._last_time > -values.RANK_SKEW_SECONDS
            return self._is_evaluation(row) or (lags and time <= self._last_time)
        if row.step > self.last_step and time < self._last_time and not self.run.planned_steps:
            raise BenchError(
                f"On line {line} the time goes back while the steps go on. If a launch resumed "
                "there, split it. If that is each step's time, use --column step_seconds=NAME."
            )
        return row.step == self.last_step or not time < self._last_time

    def changed_settings(self, cells: Mapping[str, str]) -> dict[str, str]:
        figures = {*self._layout.roles.values(), *self._layout.scores}
        settings = self._settings.items() if self.last_step > self.first_step else ()
        return {k: v for k, v in settings if v and (cells.get(k) or v) != v and k not in figures}

    def add_row(self, row: Figures, cells: Mapping[str, str]) -> None:
        run, found = self.run, row.by_role
        if self.first_step < 0:  # a loss at step 0 means that steps are counted from 0
            self._shift = int(self._from_zero or (row.step == 0 and "loss" in found))
            self.first_step, self._settings = row.step, cells
            if found.get("epoch", 0) > max(1, row.step):
                run.warn("The log starts in a late epoch. Earlier epochs' steps are not counted.")
        if row.step < self.last_step:
            self.deferred += [row] * self._is_evaluation(row)
            return
        self._score_deferred()
        self._settings = {k: v for k, v in self._settings.items() if (cells.get(k) or v) == v}
        if self._shift and row.step == self.last_step + 1 and self._is_evaluation(row):
            row.step -= 1  # an evaluation gives the steps done, even where they count from 0
        if run.loss and run.loss.x[-1] == row.step + self._shift and "loss" in found:
            self._second_losses += found["loss"] != run.final_loss
        self.last_step, run.steps = row.step, row.step + self._shift
        self._latest |= found
        run.planned_steps = values.count(self._latest.get("planned_steps"))
        if entry := {k: v for k, v in found.items() if k.startswith(("loss", "eval_"))}:
            self._trainer.add(entry, run.steps)
        if "train_samples_per_second" in found:  # the Trainer's summary
            self._trainer.add({k: v for k, v in found.items() if "train_" in k}, run.steps)
        run.score(run.steps, values.with_squad_names(row.scores))
        if 0 < (rate := found.get("samples_per_second", 0)) < 1e30:
            low, high = run.logged_rate_range or (rate, rate)
            run.logged_rate, run.logged_rate_range = rate, (min(low, rate), max(high, rate))
        if 0 < found.get("samples", 0) < 1e30:
            self._count_samples(run.steps, found["samples"])
        if is_plausible(time := found.get(self._clock, np.inf)):
            self._time(run.steps, time, self._is_evaluation(row))

    def _is_evaluation(self, row: Figures) -> bool:
        return bool(row.scores and self.run.loss and "loss" not in row.by_role)

    def _score_deferred(self) -> None:
        while self.deferred:
            self.run.score(self.run.steps, values.with_squad_names(self.deferred.pop(0).scores))

    def _time(self, steps: int, time: float, is_evaluation: bool) -> None:
        """Use the first time that a step has. Later ones are other ranks', or an evaluation's."""
        run, running = self.run, self._clock in _RUNNING_CLOCKS
        if run.seconds and steps <= run.seconds.x[-1]:
            if running and is_evaluation and self._origin is not None and time > self._last_time:
                self._origin, self._last_time = self._origin + time - self._last_time, time
            return
        stride = steps - int(run.seconds.x[-1] if run.seconds else 0)
        self._gap = max(self._gap, stride) if run.seconds else 0
        scale = 0.001 if self._clock.endswith("milliseconds") else 1
        if self._origin is None:  # the time before this row is not known
            self._origin, run.timed_from_step, run.timed_seconds = time, steps, 0
        elif running:
            run.timed_seconds = scale * (time - self._origin)
        else:
            spent = scale * time * (stride if self._clock.startswith("step") else 1)
            run.timed_seconds = (run.timed_seconds or 0) + spent
        self._last_time = time if running else -1
        run.seconds.add(steps, run.timed_seconds)

    def _count_samples(self, steps: int, samples: float) -> None:
        """Keep both readings of the column: as a running total, and as the samples of a step."""
        before = self._samples.x[-1] if self._samples else 0
        if steps > before:
            self._samples_rise &= not self._samples or samples > self._samples.y[-1]
            self._samples.add(steps, samples)
            self._summed_samples.accumulate(steps, samples * (steps - before))

    def finish(self, is_last: bool) -> None:
        run, latest = self.run, self._latest
        self._score_deferred()
        self._bound_timed_steps()
        self._check_pauses()
        if self._second_losses > max(2, len(run.loss) / 2):
            if run.stack in ("Megatron-LM", "torchtitan", "nanoGPT"):  # these log one loss a step
                raise BenchError("Its steps have two losses, so two launches wrote it. Split it.")
            run.warn(
                "Steps have several rows. If those are of several runs, use --column arm=NAME."
            )
        if self._trainer.summary and not self._layout.names_a_clock:
            run.timed_from_step, run.timed_to_step, run.timed_seconds = 0, None, None
            resumed, run.resumed = run.resumed, False
            self._trainer.complete_run()
            run.resumed |= resumed
        elif "whole_seconds" in latest and self.first_step <= max(self._gap, 1):
            run.timed_from_step, run.timed_to_step = 0, None
            run.timed_seconds = latest["whole_seconds"]
        if self._clock.startswith("single") and self._gap != 1:
            run.timed_seconds = None
            run.warn("Only some steps are timed, so the speed is unknown. Log every step.")
        if self._gap == 1 and self._layout.counts_log_calls:
            run.timed_seconds = None
            run.warn("W&B's _step counts log calls. If each is a step, use --column step=_step.")
        self._set_batch()
        run.stated_speed, run.steps = latest.get("mean_samples_per_second"), run.steps or None
        run.logged_rate = run.stated_speed or run.logged_rate
        ended = "ends" in latest or bool(self._trainer.summary)
        if run.planned_steps and not ended:
            ended = (run.steps or 0) >= run.planned_steps
        elif not ended:
            ended = is_last and "begins" not in latest
            source = "A table" if run.stack in ("CSV", "simpletransformers") else "The log"
            run.warn(
                f"{source} does not say whether training finished; its last row counts as the end."
            )
        run.status = "completed" if ended else "interrupted"

    def _bound_timed_steps(self) -> None:
        """Find which steps the times cover. A log may start late, or end in rows with no time."""
        run, x, y = self.run, self.run.seconds.x, self.run.seconds.y
        if not x:
            return
        run.timed_to_step = int(x[-1]) if x[-1] < (run.steps or 0) else None
        if run.timed_from_step or x[0] <= max(1, 1.5 * self._gap):
            return
        too_quick = self._gap and y[0] / x[0] < 0.7 * (y[-1] - y[0]) / (x[-1] - x[0])
        is_alone = len(x) == 1 and self._clock not in _RUNNING_CLOCKS
        if too_quick or is_alone or "step" in self._clock:
            run.timed_from_step, run.timed_seconds = int(x[0]), y[-1] - y[0]
            for index in reversed(range(len(y))):
                y[index] -= y[0]

    def _check_pauses(self) -> None:
        """One long gap may be set-up or saving. If it is most of the time, the job was down."""
        run, start = self.run, self.run.timed_from_step
        points = [
            (start, 0),
            *(p for p in zip(run.seconds.x, run.seconds.y, strict=True) if p[0] > start),
        ]
        steps, seconds = np.diff(points, axis=0).T
        if len(steps) < 3 or not (total := run.timed_seconds):
            return
        usual = steps * np.median(seconds / steps)
        extra = (seconds - usual)[at := int(np.argmax(seconds - usual))]
        if extra > max(0.1 * total, 2 * usual[at]) > 0:
            is_down = at > 0 and extra > 0.5 * total and self._clock in _RUNNING_CLOCKS
            run.timed_seconds = None if is_down else total
            step, effect = points[at + 1][0], "It counts as training."
            effect = "The job may have been down, so its speed is unknown." if is_down else effect
            run.warn(
                f"{extra / total:.0%} of the time is a delay before step {step:,.0f}. {effect}"
            )

    def _set_batch(self) -> None:
        run, latest = self.run, self._latest
        run.workers = values.count(latest.get("workers"))
        run.samples_per_rank_step = latest.get("rank_batch")
        batch = latest.get("stated_batch", (run.samples_per_rank_step or 0) * (run.workers or 0))
        run.global_batch = values.count(batch) or run.global_batch
        total = self._samples if self._samples_rise else self._summed_samples
        ends = run.timed_from_step, run.timed_to_step or run.steps or 0
        ends = ends if ends[0] < ends[1] else (0, ends[1])
        if total and self._layout.may_count_one_rank and run.workers != 1:
            run.warn("The table's samples may be those of one rank, so they are not used.")
        # One row cannot tell a running total from the samples of a step.
        elif len(total) > 1 or (total and total.x[0] == 1):
            span = np.minimum(ends, total.x[-1])
            first, last = np.interp(span, [0, *total.x], [0, *total.y])
            run.samples_per_step = float((last - first) / np.ptp(span)) if np.ptp(span) else None
