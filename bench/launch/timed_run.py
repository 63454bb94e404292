"""What a timed run does off the training clock: evaluate, keep its best model, save, and stop."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bench import units
from bench.errors import BenchError
from bench.launch import interrupts
from bench.launch.live_run import LiveRun, Tick
from bench.launch.local_ranks import RankFailed
from bench.launch.spec import Duties
from bench.planning import models
from bench.store import checkpoints
from bench.store.events import Evaluation


class TimedRun:
    def __init__(
        self,
        run: LiveRun,
        duties: Duties,
        folder: Path,
        job_digest: str,
        say: Callable[[str], None],
        evaluations: Sequence[Evaluation] = (),
    ) -> None:
        """`folder` is the run's own, and `evaluations` are those from before a restart."""
        self.run, self._duties, self._folder = run, duties, folder
        self._job_digest, self._say = job_digest, say
        self._evaluations = list(evaluations)
        self._saved, self._saved_at = run.steps_done, time.monotonic()
        self._scored: int | None = None
        self._stop_if_due()

    def steps_until_due(self, most: int) -> int:
        return self._duties.calendar.steps_until_due(self.run.steps_done, most)

    @property
    def is_time_to_save(self) -> bool:
        seconds = self._duties.calendar.checkpoint_seconds
        if seconds is None or self.run.status != "running" or not self.run.has_steps_left:
            return False
        return time.monotonic() - self._saved_at >= seconds

    def between_turns(self, tick: Tick, time_to_save: bool) -> None:
        """Also before the first: an interrupt saves at once, and leaves the evaluation due.

        `time_to_save` is the same for all arms in lockstep, which need a checkpoint in common.
        """
        calendar, done = self._duties.calendar, self.run.steps_done
        if not done or interrupts.pending():
            return
        keys, new_best = calendar.keys, False
        scored = any(each.step == done for each in self._evaluations)
        if done == calendar.next_evaluation(done - 1) and self.run.has_steps_left and not scored:
            self._evaluate(tick)
            self._stop_if_due()
            best = self._duties.goal.best(self._evaluations)
            new_best = keys.keep_best and best is not None and best.step == done
        if calendar.checkpoint_seconds:
            due = time_to_save and self.run.has_steps_left
        else:  # also after the last step, so that a fault in evaluation costs no training
            last = self._duties.score is not None and not self.run.has_steps_left
            due = last or done == calendar.next_checkpoint(done - 1)
        # And with a kept model, so that no restart goes back to before it.
        if keys.checkpoint_every and (due or new_best):
            self.save(tick)

    def save(self, tick: Tick) -> None:
        run, step = self.run, self.run.steps_done
        if run.status != "running" or step == self._saved:
            return
        with run.turn(tick):
            run.enter("checkpoint")
            draft = checkpoints.new_draft(self._folder)
            if not (problem := run.ask(["save", str(draft), step], tick)):
                try:
                    checkpoints.seal(draft, step, self._job_digest)
                    # The event first, so that no checkpoint is ever without one.
                    run.events.write("checkpoint", step=step, t=round(run.seconds, 4))
                    run.events.sync()
                    checkpoints.publish(draft, step)
                except OSError as error:
                    problem = error.strerror
            self._saved, self._saved_at = step, time.monotonic()
            if problem:
                checkpoints.discard(draft)
                self._note(f"A checkpoint could not be written ({problem}), so training went on")
            run.enter("training")

    def conclude(self, tick: Tick) -> None:
        """The final score."""
        run = self.run
        if self._duties.score and self._scored != run.steps_done:
            self._evaluate(tick)
        if run.status == "running" and self._duties.score:
            with run.turn(tick):
                for file in (run.scratch / "scored").iterdir():
                    shutil.copyfile(file, self._folder / file.name)
                run.events.write("quality", scores=self._evaluations[-1].scores)

    def tidy(self) -> None:
        finished = self.run.status == "completed" and self.run.end_is_stored
        checkpoints.discard(self._folder / ("checkpoints" if finished else "checkpoints/draft"))

    def _evaluate(self, tick: Tick) -> None:
        run, goal, step = self.run, self._duties.goal, self.run.steps_done
        if run.status != "running" or not self._duties.score:
            return
        with run.turn(tick):
            run.enter("evaluation")
            if not run.has_steps_left:
                run.leave_loop(tick)
            run.ask(["evaluate"], tick)
            (scored := run.scratch / "scored").mkdir(exist_ok=True)
            try:
                scores = self._duties.score(sorted(run.scratch.glob("evaluation-*.npy")), scored)
            except (ValueError, BenchError) as error:
                raise RankFailed(f"evaluation: {error}") from None
            now = Evaluation(step=step, scores=scores)
            self._evaluations = [*(each for each in self._evaluations if each.step < step), now]
            self._scored = step
            if self._duties.calendar.keys.keep_best and goal.best(self._evaluations) is now:
                self._keep_model(tick)
            run.events.write("evaluation", step=step, scores=scores)
            if run.has_steps_left:
                value = units.score(scores[goal.metric])
                self._say(f"{run.launch.title}: {goal.metric} {value} after step {step}")
            run.enter("training")

    def _keep_model(self, tick: Tick) -> None:
        best = self._folder / "best-model"
        draft, old = best.with_suffix(".draft"), best.with_suffix(".old")
        self.run.enter("checkpoint")
        checkpoints.discard(draft)
        draft.mkdir()
        if problem := self.run.ask(["export", str(draft)], tick):
            checkpoints.discard(draft)
            self._note(f"The model of step {self.run.steps_done} could not be kept ({problem})")
            return
        models.copy_tokenizer(self._duties.model, draft)
        if best.exists():
            checkpoints.discard(old)
            best.rename(old)
        draft.rename(best)
        checkpoints.discard(old)

    def _stop_if_due(self) -> None:
        if self._duties.goal.stop(self._evaluations):
            self.run.launch = replace(self.run.launch, steps=self.run.steps_done)

    def _note(self, problem: str) -> None:
        self._say(f"{self.run.launch.title}: {problem}.")
        self.run.events.write("note", text=f"{problem}.")
