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
    if only_evaluated or launch.printed_completion or reached_plan:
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
    elif entries.summary and launch.epoch and launch.epoch == launch.planned_epochs:
        run.steps = run.planned_steps
    if not entries.summary:
        run.steps = run.steps or (0 if launch.announced and not run.loss else None)
        if bar:
            _time_by_bar(run, bar)
    _convert_epochs_to_steps(launch)
    entries.complete_run()


def _convert_epochs_to_steps(launch: Launch) -> None:
    """Place entries by epoch, since they have no step and may be printed far from their bar."""
    run = launch.entries.run
    if run.steps and launch.epoch > 1e-9:
        launch.entries.rescale(run.steps / launch.epoch)
    else:
        run.loss, run.scores = Series(), {}


def _time_by_bar(run: LoggedRun, bar: Bar) -> None:
    """Time the run by its bar. After a resume, the bar jumps from 0 to the checkpoint's step."""
    run.timed_seconds = bar.seconds
    if len(bar.seconds_by_step) > 1 and not run.resumed:
        step, seconds = bar.seconds_by_step.x[0], bar.seconds_by_step.y[0]
        if step * (bar.seconds - seconds) > 10 * (seconds + 1) * (bar.done - step):
            run.resumed, run.timed_from_step = True, int(step)
            run.timed_seconds = bar.seconds - seconds
