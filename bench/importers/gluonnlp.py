"""Imports logs of GluonNLP's run_squad.py for MXNet 2, in which all ranks share one file."""

from dataclasses import dataclass

from bench.importers import values
from bench.importers.protocol import LoggedRun
from bench.importers.scanning import INT, NUM, TABLE, Match, Scanner, on


@dataclass
class _Launch:
    began: float | None
    backend: str | None = None
    announcements: int = 0
    """Counts the lines that name the backend. Each rank prints one."""
    model: str | None = None
    batch: int | None = None
    run: LoggedRun | None = None
    logged_samples: float = 0
    logged_seconds: float = 0
    logged_steps: int = 0
    training_began: float | None = None
    checkpoint: int | None = None


class GluonNlp(Scanner):
    format = "GluonNLP run_squad (Horovod or KVStore)"

    def start(self) -> None:
        self._launch = _Launch(None)
        self._in_progress = False

    @on(r"GPU communication supported by (\w{1,20}+)")
    def _announcement(self, match: Match) -> None:
        if self._in_progress or not self._launch.announcements:
            self._begin(match)
        self._launch.backend = match[1].lower()
        self._launch.announcements += 1

    @on(r"Loading Backbone Model from (\S{1,500})/[^/\s,]++, with total")
    def _model(self, match: Match) -> None:
        self._before_training(match)
        self._launch.model, self._in_progress = values.model_name(match[1]), True

    @on(r"Prepare training data")
    def _preparing(self, match: Match) -> None:
        if self._launch.announcements:
            self._run()

    @on(rf"Effective global batch size = ({INT})\s")
    def _batch(self, match: Match) -> None:
        self._before_training(match)
        self._launch.batch = values.count(match[1])

    @on(rf"#Total Training Steps=({INT}),")
    def _plan(self, match: Match) -> None:
        self._before_training(match)
        self._run().planned_steps = int(match[1])
        self._launch.training_began = self.timestamp(match)

    @on(
        rf"Step: ({INT})/({INT}), Loss span/answer/total={NUM}/{NUM}/({NUM}), .{{0,80}}?"
        rf"Time cost=({NUM}), Thr?oughput=({NUM}) samples/s"
    )
    def _progress(self, match: Match) -> None:
        step, run = int(match[1]), self._run()
        seconds, rate, now = float(match[4]), float(match[5]), self.timestamp(match)
        if step <= (run.steps or 0):
            return  # the first rank of another host has logged this step too
        launch, stride = self._launch, step - (run.steps or 0)
        # A line's time covers only the steps since the line before, which may be missing here.
        if not run.steps and launch.training_began is None:
            run.timed_from_step, launch.training_began, run.timed_seconds = step, now, 0
        else:
            summed = (run.timed_seconds or 0) + seconds
            run.timed_seconds = values.elapsed(launch.training_began, now) or summed
            launch.logged_samples += rate * seconds
            launch.logged_seconds += seconds
            launch.logged_steps += stride
        run.steps, run.planned_steps = step, int(match[2])
        run.seconds.add(step, run.timed_seconds)
        run.log_loss(step, float(match[3]))
        run.wall_seconds = values.elapsed(launch.began, now)

    @on(rf"Finish training step: ({INT}) within ({NUM}) hours")
    def _finished(self, match: Match) -> None:
        run = self._run()
        if run.status != "completed":
            run.status, run.steps = "completed", int(match[1])
            run.timed_from_step, run.timed_seconds = 0, 3600 * float(match[2])
            run.wall_seconds = values.elapsed(self._launch.began, self.timestamp(match))

    @on(rf"Finish training step: ({INT})\s(?!\s*+w)")
    def _finished_with_no_time(self, match: Match) -> None:
        run, now = self._launch.run, self.timestamp(match)
        # GluonNLP for MXNet 1.x prints this too, so it must be this run's last step.
        if run and run.status != "completed" and (run.planned_steps or 0) - int(match[1]) in (0, 1):
            run.status = "completed"
            if seconds := values.elapsed(self._launch.training_began, now):
                run.steps, run.timed_seconds = run.planned_steps or int(match[1]), seconds

    @on(rf"Starting evaluate the checkpoint \S{{0,500}}?(?:_({INT}))?\.params")
    def _checkpoint(self, match: Match) -> None:
        self._launch.checkpoint, self._in_progress = values.count(match[1]), True

    @on(rf"The evaluated results are ({TABLE})")
    def _scores(self, match: Match) -> None:
        step, scores = self._launch.checkpoint, values.with_squad_names(values.numbers(match[1]))
        # A launch that only evaluates belongs to the latest one that reached its checkpoint.
        reached = (run for run in reversed(self.runs[-50:]) if (run.steps or 0) >= (step or 1))
        run = self._launch.run or next(reached, None)
        if run is None:
            run = self._run()
            run.status, run.steps = "completed", None
        run.score(step, scores)

    def _before_training(self, match: Match) -> None:
        """Start a launch if the last one has trained, since some releases announce no backend."""
        if self._launch.run and self._launch.run.steps:
            self._begin(match)

    def _begin(self, match: Match) -> None:
        self.end_launch()
        self._launch, self._in_progress = _Launch(self.timestamp(match)), False

    def _run(self) -> LoggedRun:
        launch, self._in_progress = self._launch, True
        launch.run = launch.run or self.add(LoggedRun("GluonNLP", steps=0))
        return launch.run

    def end_launch(self) -> None:
        launch, run = self._launch, self._launch.run
        if not run:
            return
        horovod = launch.backend == "horovod"
        if launch.backend:
            run.stack += " + Horovod" if horovod else " + KVStore"
        run.job, run.global_batch = launch.model, launch.batch
        run.workers = launch.announcements if horovod else None
        if not launch.logged_seconds > 0 or not launch.logged_samples > 0:
            return
        run.logged_rate = launch.logged_samples / launch.logged_seconds
        # The script counts the samples of one process: a rank under Horovod, and else a host.
        own = launch.logged_samples / launch.logged_steps
        if launch.batch and (horovod or not launch.backend):
            shares = launch.batch / own
            if 0.9 < shares < 1e6 and abs(shares - round(shares)) < 0.02 * shares:
                run.workers = round(shares) if horovod or shares > 1.5 else None
        elif not launch.batch and horovod:
            run.samples_per_rank_step = own
        elif not launch.batch and launch.announcements == 1:
            run.samples_per_step = own
        if (run.workers or 1) > 1:
            run.logged_rate_unit = "samples/s of one rank"
