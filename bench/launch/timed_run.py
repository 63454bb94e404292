"""A runner's timed run, which also evaluates, keeps its best model, saves, and stops early."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import units
from bench.analysis.goal import Goal
from bench.errors import BenchError
from bench.jobs.calendar import Calendar
from bench.launch import interrupts
from bench.launch.arm import ExperimentState
from bench.launch.local_ranks import RankFailed
from bench.launch.rank_group import Tick
from bench.launch.rank_run import RankRun
from bench.launch.spec import LaunchSpec
from bench.store import checkpoints
from bench.wire.events import Checkpoint, Evaluation, Quality
from bench.wire.messages import Evaluate, ExportModel, SaveCheckpoint


@dataclass(frozen=True)
class Monitor:
    """When a run is evaluated and saved, and how. None of that is on the training clock."""

    calendar: Calendar
    goal: Goal
    score: Callable[[list[Path], Path], dict[str, float]] | None
    """Takes the ranks' evaluation outputs and a folder for the predictions."""
    tokenizer_files: Sequence[Path]
    run_folder: Path
    """Holds the checkpoints and predictions. A resumed launch writes its events below it."""
    job_digest: str


class TimedRun(RankRun):
    saves_checkpoints = True

    def __init__(
        self,
        spec: LaunchSpec,
        folder: Path,
        experiment: ExperimentState,
        monitor: Monitor,
        earlier_evaluations: Sequence[Evaluation],
    ) -> None:
        lockstep = experiment.plan.mode == "lockstep"
        super().__init__(spec, folder, experiment.nvml, lockstep, experiment.hosts)
        self._monitor, self._say = monitor, experiment.display.say
        self._evaluations = list(earlier_evaluations)
        self._saved, self._saved_at = self.steps_done, time.monotonic()
        self._scored: int | None = None
        self._stop_if_due()
        self.on_end.callback(self._discard_checkpoints)

    def steps_until_due(self, most: int) -> int:
        return self._monitor.calendar.steps_until_due(self.steps_done, most)

    def is_time_to_save(self) -> bool:
        seconds = self._monitor.calendar.checkpoint_seconds
        return bool(
            seconds and self.has_steps_left and time.monotonic() - self._saved_at >= seconds
        )

    def between_turns(self, tick: Tick, time_to_save: bool) -> None:
        """A resumed run may owe an evaluation before its first turn: an interrupt saves first."""
        calendar, done = self._monitor.calendar, self.steps_done
        if not done or interrupts.pending():
            return
        keys, new_best = calendar.keys, False
        scored = any(each.step == done for each in self._evaluations)
        if done == calendar.next_evaluation(done - 1) and self.has_steps_left and not scored:
            self._evaluate(tick)
            self._stop_if_due()
            best = self._monitor.goal.best(self._evaluations)
            new_best = keys.keep_best and best is not None and best.step == done
        if calendar.checkpoint_seconds:
            due = time_to_save and self.has_steps_left
        else:  # also after the last step, so that a fault in evaluation costs no training
            last = self._monitor.score is not None and not self.has_steps_left
            due = last or done == calendar.next_checkpoint(done - 1)
        # A new best model is saved too, so that no restart goes back to before it.
        if keys.checkpoint_every and (due or new_best):
            self.save(tick)

    def save(self, tick: Tick) -> None:
        step = self.steps_done
        if self.status != "running" or step == self._saved:
            return
        with self.turn(tick):
            self.enter("checkpoint")
            draft = checkpoints.new_draft(self._monitor.run_folder)
            if not (problem := self.ask(SaveCheckpoint(str(draft), step), tick)):
                try:
                    checkpoints.seal(draft, step, self._monitor.job_digest)
                    # The event comes first, so that no checkpoint is ever without one.
                    self.events.record(Checkpoint(step, round(self.seconds, 4)))
                    self.events.sync()
                    checkpoints.publish(draft, step)
                except OSError as error:
                    problem = error.strerror
            self._saved, self._saved_at = step, time.monotonic()
            if problem:
                checkpoints.discard(draft)
                self.note(f"A checkpoint could not be written ({problem}), so training went on.")
            self.enter("training")

    def conclude(self, tick: Tick) -> None:
        """Scores the final model, and stores its predictions."""
        if self._monitor.score and self._scored != self.steps_done:
            self.last_step = self.steps_done  # it may have been cut short
            self._evaluate(tick)
        if self.status == "running" and self._monitor.score:
            with self.turn(tick):
                for file in (self.scratch / "scored").iterdir():
                    shutil.copyfile(file, self._monitor.run_folder / file.name)
                self.events.record(Quality(self._evaluations[-1].scores))

    def _discard_checkpoints(self) -> None:
        finished = self.status == "completed" and self.end_is_stored
        checkpoints.discard(
            self._monitor.run_folder / ("checkpoints" if finished else "checkpoints/draft")
        )

    def _evaluate(self, tick: Tick) -> None:
        goal, step = self._monitor.goal, self.steps_done
        if self.status != "running" or not self._monitor.score:
            return
        with self.turn(tick):
            self.enter("evaluation")
            if not self.has_steps_left:
                self.leave_loop(tick)
            self.ask(Evaluate(), tick)
            (scored := self.scratch / "scored").mkdir(exist_ok=True)
            try:
                scores = self._monitor.score(sorted(self.scratch.glob("evaluation-*.npy")), scored)
            except (ValueError, BenchError) as error:
                raise RankFailed(f"evaluation: {error}") from None
            now = Evaluation(step=step, scores=scores)
            self._evaluations = [*(each for each in self._evaluations if each.step < step), now]
            self._scored = step
            if self._monitor.calendar.keys.keep_best and goal.best(self._evaluations) is now:
                self._keep_model(tick)
            self.events.record(now)
            if self.has_steps_left:
                value = units.score(scores[goal.metric])
                self._say(f"{self.title}: {goal.metric} {value} after step {step}")
            self.enter("training")

    def _keep_model(self, tick: Tick) -> None:
        best = self._monitor.run_folder / "best-model"
        draft, old = best.with_suffix(".draft"), best.with_suffix(".old")
        self.enter("checkpoint")
        checkpoints.discard(draft)
        draft.mkdir()
        if problem := self.ask(ExportModel(str(draft)), tick):
            checkpoints.discard(draft)
            self.note(f"The model of step {self.steps_done} could not be kept ({problem}).")
            return
        for file in self._monitor.tokenizer_files:
            shutil.copyfile(file, draft / file.name)
        if best.exists():
            checkpoints.discard(old)
            best.rename(old)
        draft.rename(best)
        checkpoints.discard(old)

    def _stop_if_due(self) -> None:
        if self._monitor.goal.stop(self._evaluations):
            self.last_step = self.steps_done

    def note(self, text: str) -> None:
        self._say(f"{self.title}: {text}")
        self.events.write("note", text=text)
