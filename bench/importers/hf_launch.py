"""What a Hugging Face console log has said of one launch, and the run that follows from it."""

from dataclasses import dataclass, field

from bench.importers import values
from bench.importers.hf_account import STACK, Account
from bench.importers.hf_bars import Bar, EpochBars, UnnamedBars
from bench.importers.protocol import LoggedRun, Series


@dataclass
class Launch:
    account: Account = field(default_factory=lambda: Account(LoggedRun(STACK)))
    announced: bool = False
    began: float | None = None
    rank_batch: int | None = None
    accumulation: int = 1
    planned_epochs: int | None = None
    bars: UnnamedBars = field(default_factory=UnnamedBars)
    epochs: EpochBars = field(default_factory=EpochBars)
    classic: bool = False
    said_done: bool = False
    logged_steps: int | None = None
    ended: float | None = None
    evaluation_seconds: float = 0
    epoch: float = 0
    last_entry: str = ""
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def under_way(self) -> bool:
        moved = self.announced and self.bars.outer and self.bars.outer.done
        return bool(self.account.run.loss or self.over or self.epochs.per_epoch or moved)

    @property
    def over(self) -> bool:
        return self.account.run.status == "completed"


def settled(launch: Launch) -> LoggedRun | None:
    run = launch.account.run
    launch.account.take(launch.metrics, None)
    if not (launch.announced or launch.under_way or run.quality):
        return None
    only_evaluated = not launch.announced and not launch.under_way
    if run.global_batch and launch.rank_batch:
        run.workers = values.count(run.global_batch / launch.rank_batch / launch.accumulation)
    if not launch.account.summary and (launch.classic or launch.epochs.per_epoch):
        _settle_classic(launch)
    else:
        _settle_trainer(launch)
    if only_evaluated:
        run.steps = run.timed_seconds = run.planned_steps = None
    # Early Trainers, and the scripts without one, print no summary.
    if only_evaluated or launch.said_done or (run.steps or 0) >= (run.planned_steps or 1e99):
        run.status = "completed"
    return run


def _settle_classic(launch: Launch) -> None:
    run, bars = launch.account.run, launch.epochs
    run.stack = "Hugging Face" + (" + torch.distributed" if (run.workers or 1) > 1 else "")
    run.steps, run.timed_seconds = bars.steps(launch.accumulation), bars.seconds
    if run.resumed:  # the bars count only this launch's epochs
        per_epoch = bars.per_epoch // launch.accumulation or 1
        run.steps = max(
            run.timed_from_step, run.steps + run.timed_from_step // per_epoch * per_epoch
        )
    if launch.logged_steps is not None:
        run.steps = launch.logged_steps
        run.timed_seconds = values.between(launch.began, launch.ended) or bars.seconds
        if run.steps - 1 in (run.planned_steps, bars.steps(launch.accumulation)):
            run.steps -= 1
            run.warn(f"The script's global_step starts at 1: it took {run.steps:,} steps.")
    _place_entries(launch)
    run.timed_seconds -= launch.evaluation_seconds
    run.wall_seconds = run.wall_seconds or values.between(launch.began, launch.ended)
    run.logged_rate, run.logged_rate_unit = bars.rate, "micro-batches/s of one rank"
    if not launch.announced and launch.logged_steps is None and bars.per_epoch:
        run.warn(
            "The log's first lines are missing, so steps are micro-batches here. Import all of it."
        )


def _settle_trainer(launch: Launch) -> None:
    account, run = launch.account, launch.account.run
    bar = launch.bars.training(run.planned_steps, account.summary.get("train_runtime"))
    if bar:
        run.steps, run.planned_steps, run.seconds = bar.done, bar.total, bar.times
    elif account.summary and launch.epoch and launch.epoch == launch.planned_epochs:
        run.steps = run.planned_steps
    if not account.summary:
        run.steps = run.steps or (0 if launch.announced and not run.loss else None)
        if bar:
            _time_by_bar(run, bar)
    _place_entries(launch)
    account.settle()


def _place_entries(launch: Launch) -> None:
    """Entries have no step, and where output is buffered they are not even beside their bar."""
    run = launch.account.run
    if run.steps and launch.epoch > 1e-9:
        launch.account.rescale(run.steps / launch.epoch)
    else:
        run.loss, run.scores = Series(), {}


def _time_by_bar(run: LoggedRun, bar: Bar) -> None:
    """A resumed launch's bar starts at 0 and leaps to the checkpoint's step."""
    run.timed_seconds = bar.seconds
    if len(bar.times) > 1 and not run.resumed:
        step, seconds = bar.times.x[0], bar.times.y[0]
        if step * (bar.seconds - seconds) > 10 * (seconds + 1) * (bar.done - step):
            run.resumed, run.timed_from_step = True, int(step)
            run.timed_seconds = bar.seconds - seconds
