"""Imports logs of GluonNLP's finetune_squad.py for MXNet 1.x."""

from dataclasses import dataclass, field

from bench.importers import values
from bench.importers.protocol import LoggedRun
from bench.importers.scanning import INT, NAMESPACE, NUM, Match, Scanner, on

# `Batch` counts micro-batches. Releases differ in whether it and `Epoch` count from 0 or 1.
_PROGRESS = (
    rf"Batch: (?P<batch>{INT})/(?P<batches>{INT}), Loss=(?P<loss>{NUM}), lr={NUM} "
    rf"(?:Time cost=(?P<seconds>{NUM}) )?Thr?oughput=(?P<rate>{NUM}) samples/s"
)


@dataclass
class _Launch:
    began: float | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    announcements: int = 0
    """Counts the lines that list the arguments. Each rank prints one."""
    batch: int | None = None
    run: LoggedRun | None = None
    training_began: float | None = None
    epoch: int = 0
    first_epoch: int = 0
    batches_per_epoch: int = 0
    batches_done: int = 0
    awaits_total: bool = False
    evaluating: bool = False

    @property
    def accumulation(self) -> int:
        return values.count(self.arguments.get("accumulate")) or 1


class GluonNlpV0(Scanner):
    format = "GluonNLP finetune_squad (MXNet 1.x)"

    def start(self) -> None:
        self._launch = _Launch()
        self._scores_until = -1

    @on(NAMESPACE)
    def _arguments(self, match: Match) -> None:
        given = values.arguments(match[1])
        if not {"batch_size", "accumulate", "log_interval"} <= given.keys():
            return
        now, launch = self.timestamp(match), self._launch
        later = (values.elapsed(launch.began, now) or 0) > values.RANK_SKEW_SECONDS
        if launch.run or launch.evaluating or later or not launch.announcements:
            self.end_launch()
            self._launch = _Launch(now, given)
        self._launch.announcements += 1

    @on(rf"Effective (?:total )?batch size = ({INT})\s")
    def _batch(self, match: Match) -> None:
        self._launch.batch = values.count(match[1])

    @on(r"Start Training")
    def _start(self, match: Match) -> None:
        if self._launch.batches_done:
            self.end_launch()
            self._launch = _Launch(self.timestamp(match))
        self._launch.training_began = self.timestamp(match)
        if self._launch.announcements:
            self._run()

    @on(rf"Epoch: (?P<epoch>{INT}), {_PROGRESS}")
    def _progress_in_epoch(self, match: Match) -> None:
        launch, epoch = self._launch, int(match["epoch"])
        if not launch.batches_done and (launch.announcements or match["batch"].endswith("0")):
            launch.first_epoch = min(epoch, 1)
        self._progress(match, epoch - launch.first_epoch)

    @on(_PROGRESS)
    def _progress_with_no_epoch(self, match: Match) -> None:
        launch = self._launch
        done_in_epoch = launch.batches_done - launch.epoch * launch.batches_per_epoch
        behind = done_in_epoch - int(match["batch"]) - 1
        self._progress(match, launch.epoch + (behind > 0.25 * launch.batches_per_epoch))

    def _progress(self, match: Match, epoch: int) -> None:
        launch, run, now = self._launch, self._run(), self.timestamp(match)
        batch, interval = int(match["batch"]), values.count(launch.arguments.get("log_interval"))
        from_zero = interval == 1 or batch % (interval or 10) > 0
        done = epoch * int(match["batches"]) + batch + from_zero
        if done <= launch.batches_done:
            return  # another rank has logged this batch too
        step = done // launch.accumulation
        if launch.announcements and now and match["seconds"] and not launch.batches_done:
            launch.training_began = launch.training_began or now - float(match["seconds"])
        if not launch.batches_done and launch.training_began is None:
            run.timed_from_step, launch.training_began, run.timed_seconds = step, now, 0
        elif elapsed := values.elapsed(launch.training_began, now):
            run.timed_seconds = elapsed
        elif match["seconds"]:
            run.timed_seconds = (run.timed_seconds or 0) + float(match["seconds"])
        launch.epoch, launch.batches_per_epoch = epoch, int(match["batches"])
        launch.batches_done, launch.awaits_total = done, True
        run.status = "interrupted"  # some releases say that they have finished after every epoch
        run.steps, run.logged_rate = step, float(match["rate"])
        run.seconds.add(step, run.timed_seconds)
        run.log_loss(step, float(match["loss"]))
        run.wall_seconds = values.elapsed(launch.began, now)

    @on(rf"Finish training step: ({INT})\s(?!\s*+within)")
    def _finished(self, match: Match) -> None:
        if run := self._launch.run:
            run.status, run.steps, self._launch.awaits_total = "completed", int(match[1]), True

    @on(rf"Time cost=({NUM}) s, Thr?oughput=({NUM}) samples/s")
    def _total(self, match: Match) -> None:
        """Read the line after an epoch. Most releases time it from the start of training."""
        launch, run = self._launch, self._launch.run
        if not run or not launch.awaits_total or launch.evaluating:
            return
        launch.awaits_total, seconds, now = False, float(match[1]), self.timestamp(match)
        if run.status != "completed":
            whole = (launch.epoch + 1) * launch.batches_per_epoch
            # An epoch that was cut short ends sooner than its remaining batches would take.
            needed = (whole / launch.batches_done - 1) * (run.timed_seconds or 0)
            since = (values.elapsed(launch.training_began, now) or 1e30) - (run.timed_seconds or 0)
            limit = values.count(launch.arguments.get("training_steps"))
            launch.batches_done = whole if limit or since + 2 > needed / 2 else launch.batches_done
            run.steps = launch.batches_done // launch.accumulation
            if limit and run.steps >= limit:
                run.status, run.steps = "completed", limit
            elif not limit and launch.epoch + 1 == values.count(launch.arguments.get("epochs")):
                run.status = "completed"
        covers_all = not run.timed_from_step and seconds > 0.95 * (run.timed_seconds or 0)
        if not launch.epoch or covers_all:
            run.timed_from_step, run.timed_seconds = 0, seconds
        else:
            run.timed_seconds = values.elapsed(launch.training_began, now) or run.timed_seconds
        run.logged_rate, run.wall_seconds = float(match[2]), values.elapsed(launch.began, now)

    @on(r"start prediction")
    def _predicting(self, match: Match) -> None:
        self._launch.evaluating = True
        if run := self._launch.run:
            run.status = "completed"

    @on(r"Get prediction results")
    def _predicted(self, match: Match) -> None:
        self._scores_until = self.offset(match) + 4000
        if run := self._launch.run:
            run.wall_seconds = values.elapsed(self._launch.began, self.timestamp(match))

    @on(r"""\{\s*+["']exact(?:_match)?["'][^{}]*+\}""")
    def _scores(self, match: Match) -> None:
        """Read the scores. Those of a launch that only predicts belong to the launch before."""
        if self.offset(match) <= self._scores_until:
            self._scores_until = -1
            run = self.runs[-1] if self.runs else self._run()
            if not run.steps:
                run.status, run.steps = "completed", None
            run.score(None, values.with_squad_names(values.numbers(match[0])))

    def _run(self) -> LoggedRun:
        self._launch.run = self._launch.run or self.add(LoggedRun("GluonNLP", steps=0))
        return self._launch.run

    def end_launch(self) -> None:
        launch, run, given = self._launch, self._launch.run, self._launch.arguments
        if not run:
            return
        if not given:
            run.warn(
                "The log's first lines are missing, so steps are micro-batches. Import all of it."
            )
            return
        run.job = values.model_name(given.get("bert_model", ""))
        own = (values.count(given["batch_size"]) or 0) * launch.accumulation
        if given.get("comm_backend") == "horovod":
            run.stack += " + Horovod"
            run.workers = values.count(launch.batch / own) if launch.batch and own else None
            if not run.workers and launch.announcements > 1:
                run.workers = launch.announcements
            if run.workers != 1:
                run.logged_rate_unit = "samples/s of one rank"
        elif "gpus" not in given:
            run.workers = 1
        run.samples_per_rank_step = own or None
        run.global_batch = launch.batch or (own * (run.workers or 0) or None)
