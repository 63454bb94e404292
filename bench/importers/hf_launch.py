"""Holds what a Hugging Face console log says about one launch, and turns that into a run."""

from dataclasses import dataclass, field

from bench.importers import values
from bench.importers.hf_bars import Bar, EpochBars, UnnamedBars
from bench.importers.hf_entries import STACK, TrainerEntries
from bench.importers.protocol import LoggedRun, Series


@dataclass
class Launch:
    entries: TrainerEntries = field(default_factory=lambda: TrainerEntries(LoggedRun(STACK)))
    announced: bool = False
    began: float | None = None
    rank_batch: int | None = None
    accumulation: int = 1
    planned_epochs: int | None = None
    examples: int | None = None
    seconds_by_epoch: Series = field(default_factory=Series)
    """From the time stamps of the entries, where a tool has added them."""
    bars: UnnamedBars = field(default_factory=UnnamedBars)
    epochs: EpochBars = field(default_factory=EpochBars)
    classic: bool = False
    printed_completion: bool = False
    logged_steps: int | None = None
    ended: float | None = None
    evaluation_seconds: float = 0
    epoch: float = 0
    last_entry: str = ""
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def in_progress(self) -> bool:
        moved = self.announced and self.bars.outer and self.bars.outer.done
        return bool(self.entries.run.loss or self.completed or self.epochs.per_epoch or moved)

    @property
    def completed(self) -> bool:
        return self.entries.run.status == "completed"


def to_run(launch: Launch) -> LoggedRun | None:
    run = launch.entries.run
    launch.entries.add(launch.metrics, None)
    if not (launch.announced or launch.in_progress or run.quality):
        return None
    only_evaluated = not launch.announced and not launch.in_progress
    if run.global_batch and launch.rank_batch:
        run.workers = values.count(run.global_batch / launch.rank_batch / launch.accumulation)
    if not launch.entries.summary and (launch.classic or launch.epochs.per_epoch):
        _complete_classic(launch)
    else:
        _complete_trainer(launch)
    if only_evaluated:
        run.steps = run.timed_seconds = run.planned_steps = None
    # Early Trainers, and scripts that use no Trainer, print no summary.
    reached_plan = (run.steps or 0) >= (run.planned_steps or 1e99)
    if launch.printed_completion and not launch.completed and run.steps and run.planned_steps:
        # The last steps may have no entry. A tool that is told to abort prints its completion too.
        reached_plan = run.steps + max(1, launch.entries.losses.first_gap) > run.planned_steps
        if reached_plan and run.steps < run.planned_steps:
            run.timed_to_step, run.steps = run.steps, run.planned_steps
        elif not reached_plan:
            run.warn(f"Training stopped at step {run.steps:,} of {run.planned_steps:,}.")
    elif launch.printed_completion and not launch.completed:
        reached_plan = not 0 < launch.epoch < (launch.planned_epochs or 0) - 1
    if only_evaluated or reached_plan:
        run.status = "completed"
    return run


def _complete_classic(launch: Launch) -> None:
    run, bars = launch.entries.run, launch.epochs
    run.stack = "Hugging Face" + (" + torch.distributed" if (run.workers or 1) > 1 else "")
    run.steps, run.timed_seconds = bars.steps(launch.accumulation), bars.seconds
    if run.resumed:  # the bars count only this launch's epochs
        per_epoch = bars.per_epoch // launch.accumulation or 1
        run.steps = max(
            run.timed_from_step, run.steps + run.timed_from_step // per_epoch * per_epoch
        )
    if launch.logged_steps is not None:
        run.steps = launch.logged_steps
        run.timed_seconds = values.elapsed(launch.began, launch.ended) or bars.seconds
        if run.steps - 1 in (run.planned_steps, bars.steps(launch.accumulation)):
            run.steps -= 1
            run.warn(f"The script's global_step starts at 1: it took {run.steps:,} steps.")
    _convert_epochs_to_steps(launch)
    run.timed_seconds -= launch.evaluation_seconds
    run.wall_seconds = run.wall_seconds or values.elapsed(launch.began, launch.ended)
    run.logged_rate, run.logged_rate_unit = bars.rate, "micro-batches/s of one rank"
    if not launch.announced and launch.logged_steps is None and bars.per_epoch:
        run.warn(
            "The log's first lines are missing, so steps are micro-batches here. Import all of it."
        )


def _complete_trainer(launch: Launch) -> None:
    entries, run = launch.entries, launch.entries.run
    bar = launch.bars.training(run.planned_steps, entries.summary.get("train_runtime"))
    if bar:
        run.steps, run.planned_steps, run.seconds = bar.done, bar.total, bar.seconds_by_step
    elif launch.epoch and launch.epoch == launch.planned_epochs:
        run.steps = run.planned_steps
    elif launch.epoch:
        run.steps = _steps_from_epoch(launch)
    if not bar and run.steps and not entries.summary and (stamps := launch.seconds_by_epoch):
        for epoch, seconds in zip(stamps.x, stamps.y, strict=True):
            evaluating = entries.evaluation_seconds.total_at(epoch - 1e-9)
            run.seconds.add(round(epoch / launch.epoch * run.steps), seconds - evaluating)
        if run.seconds and run.seconds.x[-1] == run.steps:
            run.timed_seconds = run.seconds.y[-1]
    if not entries.summary:
        run.steps = run.steps or (0 if launch.announced and not run.loss else None)
        if bar:
            _time_by_bar(run, bar)
    _convert_epochs_to_steps(launch)
    entries.complete_run()


def _steps_from_epoch(launch: Launch) -> int | None:
    """Work out the steps from the last epoch, if the header's plan and data size agree."""
    run, epochs = launch.entries.run, launch.planned_epochs
    if not (run.planned_steps and run.global_batch and launch.examples and epochs):
        return None
    per_epoch = run.planned_steps / epochs
    rounding = per_epoch * (0.005 if round(launch.epoch, 2) == launch.epoch else 0.00005)
    agree = abs(per_epoch - launch.examples / run.global_batch) < 1.5 and per_epoch.is_integer()
    if not agree or rounding > max(0.5, 0.01 * per_epoch * launch.epoch):
        run.warn("The log has no progress bar, and its epochs do not give the steps exactly.")
        return None
    run.warn("The log has no progress bar, so the steps are inferred from its last epoch.")
    return min(run.planned_steps, round(per_epoch * launch.epoch))


def _convert_epochs_to_steps(launch: Launch) -> None:
    """Place entries by epoch, since they have no step and may be printed far from their bar."""
    run = launch.entries.run
    if run.steps and launch.epoch > 1e-9:
        launch.entries.rescale(run.steps / launch.epoch)
    else:
        run.loss, run.scores = Series(), {}


def _time_by_bar(run: LoggedRun, bar: Bar) -> None:
    """Time the run by its bar. After a resume, the bar jumps from 0 to the checkpoint's step."""
    run.timed_seconds = bar.seconds - bar.evaluation_seconds
    if len(bar.seconds_by_step) > 1 and not run.resumed:
        step, seconds = bar.seconds_by_step.x[0], bar.seconds_by_step.y[0]
        if step * (bar.seconds - seconds) > 10 * (seconds + 1) * (bar.done - step):
            run.resumed, run.timed_from_step = True, int(step)
            run.timed_seconds -= seconds
