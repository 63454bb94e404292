"""Imports logs of the example scripts of torchdistill and of kdkit, its earlier name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from bench import units
from bench.importers import values
from bench.importers.protocol import LoggedRun
from bench.importers.scanning import CLOCK, INT, NAMESPACE, NUM, Match, Scanner, on

_METER = re.compile(rf"(loss|img/s|sample/s|samples/s):\s++({NUM})")
_SCORE = rf"([\w/@.-]{{1,60}}+)\s=\s({NUM})(?=[\s,])"


@dataclass
class _Launch:
    began: float | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    run: LoggedRun | None = None
    processes: int | None = None
    epoch_steps: int = 0
    epoch: int = -1
    epoch_began: float | None = None
    ended_epoch: int = -1
    ended_epochs_seconds: float = 0
    testing_teacher: bool = False


class Torchdistill(Scanner):
    format = "torchdistill"

    def start(self) -> None:
        self._launch = _Launch()

    @on(NAMESPACE)
    def _arguments(self, match: Match) -> None:
        given = values.arguments(match[1])
        if {"config", "test_only"} <= given.keys():
            self._launch = _Launch(self.timestamp(match), given)

    @on(rf"Num processes: ({INT})\s")
    def _processes(self, match: Match) -> None:
        self._launch.processes = values.count(match[1])

    @on(r"Start (?:training|distillation)")
    def _start(self, match: Match) -> None:
        if self._launch.arguments:
            self._run()

    @on(
        rf"Epoch: \[({INT})\] \[\s*+({INT})/({INT})\] eta: (?s:(.{{0,600}}?))time: ({NUM}) "
        rf"data: {NUM}(?: max mem: ({INT})\s)?"
    )
    def _progress(self, match: Match) -> None:
        epoch, iteration, iterations = (int(match[n]) for n in (1, 2, 3))
        if epoch < self._launch.ended_epoch and not iteration:
            self._launch = _Launch(self.timestamp(match))
        launch, run, now = self._launch, self._run(), self.timestamp(match)
        step, step_seconds = epoch * iterations + iteration + 1, float(match[5])
        if step <= (run.steps or 0):
            return  # another rank has logged this step too
        if not run.steps:
            run.timed_from_step, run.resumed = epoch * iterations, epoch > 0
        if epoch != launch.epoch:
            launch.epoch_began = now - step_seconds if now and not iteration else None
        launch.epoch, launch.epoch_steps = epoch, iterations
        spent = values.elapsed(launch.epoch_began, now) or (iteration + 1) * step_seconds
        run.steps, run.timed_seconds = step, launch.ended_epochs_seconds + spent
        run.wall_seconds = values.elapsed(launch.began, now)
        run.seconds.add(step, run.timed_seconds)
        for name, value in _METER.findall(match[4]):
            if name == "loss":
                run.log_loss(step, float(value))
            else:
                run.logged_rate, run.logged_rate_unit = float(value), f"{name} of one rank"
                if name != "img/s":
                    run.warn(
                        "torchdistill's text scripts can count a batch's fields as its samples, so "
                        f"the logged {name} may be wrong by any factor. Do not quote it."
                    )
        if match[6]:
            memory_bytes = int(match[6]) << 20
            run.peak_gpu_allocated_bytes = max(run.peak_gpu_allocated_bytes or 0, memory_bytes)
            run.gpu_memory_bytes.add(step, memory_bytes)

    @on(rf"Epoch: \[({INT})\] Total time: ({CLOCK})")
    def _epoch_end(self, match: Match) -> None:
        launch, run, epoch = self._launch, self._launch.run, int(match[1])
        if not run or not launch.epoch_steps or epoch <= launch.ended_epoch:
            return
        if launch.ended_epoch >= 0 and epoch > launch.ended_epoch + 1:
            # Part of the log is missing, so only what follows can be timed.
            run.timed_from_step, launch.ended_epochs_seconds = epoch * launch.epoch_steps, 0
        launch.ended_epoch = epoch
        # The total is cut to whole seconds. The timestamps give the fraction, if they agree.
        total = units.seconds_in(match[2]) or 0.0
        stamped = values.elapsed(launch.epoch_began, self.timestamp(match)) or 0
        agree = launch.epoch == epoch and 0 <= stamped - total < 1
        launch.ended_epochs_seconds += stamped if agree else total
        run.steps, run.timed_seconds = (epoch + 1) * launch.epoch_steps, launch.ended_epochs_seconds
        run.wall_seconds = values.elapsed(launch.began, self.timestamp(match))

    @on(rf"Training time ({CLOCK})")
    def _trained(self, match: Match) -> None:
        if run := self._launch.run:
            run.status, run.wall_seconds = "completed", units.seconds_in(match[1])

    @on(r"\[(Teacher|Student): [^\]]{0,200}+\]")
    def _testing(self, match: Match) -> None:
        self._launch.testing_teacher = match[1] == "Teacher"
        if run := self._launch.run:
            run.status = "completed"

    @on(r"\* Acc@1 (\d{1,3}\.\d{3,4}) Acc@5 (\d{1,3}\.(?:\d{4}|\d{3}(?=\s)))")
    def _accuracy(self, match: Match) -> None:
        self._score({"acc1": float(match[1]), "acc5": float(match[2])})

    @on(rf"Validation: ((?:{_SCORE}(?:, )?)++)", rf"Test: ((?:{_SCORE}(?:, )?)++)")
    def _named_scores(self, match: Match) -> None:
        self._score({name: float(value) for name, value in re.findall(_SCORE, match[1] + " ")})

    def _score(self, scores: dict[str, float]) -> None:
        launch, run = self._launch, self._launch.run
        if not run and launch.arguments.get("test_only") == "True":
            job = _job(launch.arguments)
            same = (each for each in reversed(self.runs[-50:]) if each.job == job)
            run = next(same, None) or self._run()
            if not run.steps:
                run.status, run.steps = "completed", None
        if run and launch.testing_teacher:
            run.score(None, {f"teacher_{name}": value for name, value in scores.items()})
        elif run:
            # The final test uses the best checkpoint, whose step is unknown.
            run.score(None if run.status == "completed" else run.steps, scores)

    def _run(self) -> LoggedRun:
        launch = self._launch
        if not launch.run:
            # 1 is only the argument's default, which torchrun overrides.
            asked = values.count(launch.arguments.get("world_size"))
            workers = launch.processes or (None if asked == 1 else asked)
            run = LoggedRun("torchdistill", _job(launch.arguments), workers=workers, steps=0)
            launch.run = self.add(run)
        return launch.run


def _job(arguments: Mapping[str, str]) -> str | None:
    config = values.model_name(arguments.get("config", "").removesuffix(".yaml"))
    return "-".join(filter(None, (arguments.get("task_name"), config))) or None
