"""Collects the Hugging Face Trainer's log entries, and works out what its summary measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bench import units
from bench.importers import values
from bench.importers.protocol import LoggedRun, Series, is_plausible

STACK = "Hugging Face Trainer"
_SCORE_PREFIXES = ("eval_", "test_", "predict_")
_NOT_SCORES = (
    "_runtime",
    "_per_second",
    "_samples",
    "_preparation_time",
    "_compilation_time",
    "_delta",
    "_num_tokens",
    "eval_steps",
)


def is_summary(entry: Mapping[str, float]) -> bool:
    """If tokens are counted, every entry has a train_runtime, and not only the closing one."""
    running = not entry.keys().isdisjoint({"loss", "train_tokens_per_second"})
    closing = not entry.keys().isdisjoint({"train_loss", "train_samples_per_second"})
    return "train_runtime" in entry and (closing or not running)


@dataclass
class LossSum:
    """Sums the loss over positions. Each logged loss is the mean since the one before it."""

    totals: Series = field(default_factory=Series)
    """The running sum, counted from the first entry."""
    first_loss: float = 0
    last_loss: float = 0
    first_gap: float = 0
    _before: tuple[float, float] = (0, 0)
    _shared: int = 0

    def add(self, at: float, loss: float) -> None:
        totals = self.totals
        if totals and at < totals.x[-1]:
            return
        if not totals or at > totals.x[-1]:
            self._before = (totals.x[-1], totals.y[-1]) if totals else (at, 0)
            self.first_gap = self.first_gap or at - self._before[0]
            self._shared = 0
        # Rounded epochs give several entries one position.
        self._shared += 1
        self.last_loss += (loss - self.last_loss) / self._shared
        self.first_loss = self.first_loss if self.first_gap else self.last_loss
        totals.add(at, self._before[1] + self.last_loss * (at - self._before[0]))

    def rescale(self, factor: float) -> None:
        self.first_gap = round(self.first_gap * factor)
        for index, position in enumerate(self.totals.x):
            self.totals.x[index] = round(position * factor)
            self.totals.y[index] *= factor


@dataclass
class TrainerEntries:
    """Holds one launch's entries by step. A console gives epochs, until `rescale` converts them."""

    run: LoggedRun
    summary: dict[str, float] = field(default_factory=dict)
    evaluation_seconds: Series = field(default_factory=Series)
    """A running total, by position."""
    losses: LossSum = field(default_factory=LossSum)

    def add(self, entry: Mapping[str, float], at: float | None) -> None:
        if is_summary(entry):
            self.summary |= {name: value for name, value in entry.items() if is_plausible(value)}
            self.run.status = "completed"
        elif "loss" in entry and at is not None:
            self.run.log_loss(at, entry["loss"])
            if is_plausible(entry["loss"]):
                self.losses.add(at, entry["loss"])
        scores = {
            name: value
            for name, value in entry.items()
            if name.startswith(_SCORE_PREFIXES) and not name.endswith(_NOT_SCORES)
        }
        # An evaluation after training may use the best checkpoint, and is not in train_runtime.
        self.run.score(None if self.summary else at, values.with_squad_names(scores))
        spent = sum(v for k, v in entry.items() if k.startswith("eval_") and k.endswith("_runtime"))
        if spent > 0 and at is not None and not self.summary:
            self.evaluation_seconds.accumulate(at, spent)

    def rescale(self, steps_per_position: float) -> None:
        self.losses.rescale(steps_per_position)
        for series in (self.run.loss, self.evaluation_seconds, *self.run.scores.values()):
            for index, position in enumerate(series.x):
                series.x[index] = round(position * steps_per_position)

    def complete_run(self) -> None:
        """Fill in the batch and times, once the steps, the plan and any known resume are set."""
        run, runtime = self.run, self.summary.get("train_runtime", 0)
        if not runtime > 0:
            return
        run.wall_seconds = run.wall_seconds or runtime
        run.logged_rate = self.summary.get("train_samples_per_second")
        counted = self._counted_steps(runtime)
        if run.logged_rate and counted:
            self._set_batch(run.logged_rate * runtime / counted)
        elif run.logged_rate and _rate_fits(run.logged_rate, runtime, run.planned_steps):
            run.logged_rate_unit = "steps/s"  # releases before 4.7 called steps samples
        if not run.steps:
            run.timed_seconds = runtime
            if run.logged_rate:
                run.warn(
                    "Without the steps done, the logged rate cannot be checked for an early stop "
                    "or a resume. Import the whole output folder, with trainer_state.json."
                )
            return
        stopped_early = run.steps < (run.planned_steps or 0)
        if stopped_early:
            run.warn(
                f"Training stopped at step {run.steps:,} of {run.planned_steps:,}."
                + (" The logged rate counts them all." if counted == run.planned_steps else "")
            )
        if counted and run.planned_steps and run.steps < counted != run.planned_steps:
            run.warn(f"The logged rates imply {counted:,} steps, so the speed is unknown.")
            run.timed_seconds = None
            return
        if not run.resumed and counted and counted < run.steps:
            run.resumed, run.timed_from_step = True, run.steps - counted
        elif not run.resumed and not self._find_resume():
            return
        evaluations = self.evaluation_seconds
        evaluating = evaluations.total_at(np.inf) - evaluations.total_at(run.timed_from_step or -1)
        first = self.losses.totals.x[0] if self.losses.totals else 0
        unseen = first - run.timed_from_step - (self.losses.first_gap or first)
        if unseen > 0 and evaluating * unseen > 0.02 * runtime * (run.steps - first):
            run.warn("The log lacks its first entries, so the time of its evaluations is unknown.")
            return
        run.timed_seconds = runtime - evaluating if evaluating < runtime else runtime
        if 0 < evaluating < runtime:
            run.warn(
                f"train_runtime is {units.duration(runtime)}, of which "
                f"{units.duration(evaluating)} was evaluation. That is left out here."
            )

    def _counted_steps(self, runtime: float) -> int | None:
        """Find how many steps the rates count: the plan's, or in newer releases this launch's."""
        run, rate = self.run, self.summary.get("train_steps_per_second")
        if not rate or not is_plausible(rate * runtime):
            return None
        own = (run.steps or 0) - run.timed_from_step
        known = (steps for steps in (own, run.planned_steps) if _rate_fits(rate, runtime, steps))
        return next(known, round(rate * runtime) or None)

    def _set_batch(self, mean: float) -> None:
        """Record the mean batch size, which a small last batch puts below the global one."""
        run, stated = self.run, self.run.global_batch
        if not is_plausible(mean):
            return
        slack = mean * self.summary.get("epoch", 0) / (run.steps or np.inf)
        if stated and not 0.5 < mean / stated < 1.05:
            run.warn(f"The header has a batch of {stated:,}, but the rates imply {mean:,.4g}.")
            run.global_batch = None
        elif stated and mean / stated > 1.002:
            return  # the rates are rounded
        elif abs(mean - round(mean)) < 0.001 * mean and stated in (None, round(mean)):
            run.global_batch = round(mean)
        elif not stated and 0 < mean % 1 < slack < 1 - mean % 1:
            run.global_batch = int(mean)  # the rate counts the remainder that each epoch drops
        else:
            run.samples_per_step = mean

    def _find_resume(self) -> bool:
        """Look for a resume, and return whether the first step of train_runtime is known.

        Most releases leave one trace of a resume: they divide this launch's summed loss by all
        steps, so train_loss is lower than the logged losses allow.
        """
        run, losses, mean_loss = self.run, self.losses, self.summary.get("train_loss")
        if not mean_loss or len(losses.totals) < 2 or min(run.loss.y, default=0) < 0:
            return True
        assert run.steps
        steps, totals = np.array(losses.totals.x), np.array(losses.totals.y)
        # A console shows no entry from before a resume.
        starts = np.concatenate([[max(0, steps[0] - losses.first_gap)], steps[:-1]])
        since = totals[-1] - np.concatenate(
            [[losses.first_loss * (starts[0] - steps[0])], totals[:-1]]
        )
        total, unlogged = mean_loss * run.steps, losses.last_loss * max(0, run.steps - steps[-1])
        if total + 1e-4 * run.steps > 0.98 * (since[0] + starts[0] * losses.last_loss):
            return True
        errors = np.abs(since + unlogged - total)
        run.resumed = True
        if errors.min() > 0.02 * total + 0.5 * unlogged:
            run.warn(
                "train_loss is too low for the logged losses, so the run was resumed, at a step "
                "that the log does not give. train_runtime covers only the rest: speed is unknown."
            )
            return False
        run.timed_from_step = int(starts[errors.argmin()])
        run.warn("The resume is inferred: train_loss sums the losses of only the later steps.")
        return True


def _rate_fits(rate: float, runtime: float, steps: int | None) -> bool:
    """Allow for rounding: rates have three decimals in files, and four digits on the console."""
    return bool(steps and abs(rate * runtime - steps) <= 0.0006 * runtime + 0.0011 * steps)
