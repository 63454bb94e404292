"""Imports the Hugging Face Trainer's trainer_state.json and *_results.json files."""

import re
from pathlib import Path

from bench.importers import values
from bench.importers.hf_entries import STACK, TrainerEntries, is_summary
from bench.importers.protocol import LoggedRun
from bench.importers.scanning import INT, TABLE, Match, Scanner, on

_STATE = "trainer_state.json"
_COUNT = rf'\s*+"?({INT})(?:\.0)?"?\s*+[,}}]'
_FIRST_CHARACTERS = 200
"""A results file begins with its JSON object. One that starts later belongs to another log."""
_RESULTS = [f"{name}_results.json" for name in ("train", "eval", "test", "predict", "all")]


class TrainerFiles(Scanner):
    """Finds the entries one by one, so that a cut-off or pasted file still gives what it holds."""

    format = "Hugging Face trainer_state.json and *_results.json"

    def start(self) -> None:
        self._entries: TrainerEntries | None = None
        self._global_step: int | None = None
        self._planned_steps: int | None = None
        self._in_history = False
        self._last_step = self._ended_at = 0
        self._last_epoch = 0.0

    @classmethod
    def files_of(cls, folder: Path) -> list[Path]:
        checkpoints = {
            int(name[1]): file
            for file in folder.glob(f"checkpoint-*/{_STATE}")
            if (name := re.fullmatch(rf"checkpoint-({INT})", file.parent.name))
        }
        states = [folder / _STATE, *(checkpoints[step] for step in sorted(checkpoints)[-1:])]
        results = [folder / name for name in _RESULTS if (folder / name).is_file()]
        return [file for file in states if file.is_file()][:1] + results

    @on(rf'"global_step":{_COUNT}')
    def _steps(self, match: Match) -> None:
        if self._in_history and self._entries and self._entries.run.steps is None:
            self._entries.run.steps = int(match[1])  # the keys are in another order
        else:
            self._global_step, self._in_history = int(match[1]), False

    @on(r'"log_history":\s*+\[')
    def _history(self, match: Match) -> None:
        self._begin().run.steps = self._global_step
        self._global_step, self._in_history = None, True

    @on(rf'"max_steps":{_COUNT}')
    def _planned(self, match: Match) -> None:
        if self._in_history and self._entries:
            self._entries.run.planned_steps = int(match[1])
        else:
            self._planned_steps = int(match[1])

    @on(r'\{(?=\s*+")' + TABLE.removeprefix(r"\{"))
    def _entry(self, match: Match) -> None:
        if not self._entries and self.offset(match) > _FIRST_CHARACTERS:
            return
        entry, entries = values.numbers(match[0]), self._entries
        step = entry.get("step")
        if entries and self._in_history and step is not None and 0 <= step < 1e15:
            if entries.summary and "loss" in entry:  # training went on after an earlier end
                entries.summary, entries.run.status = {}, "interrupted"
                entries.run.resumed, entries.run.timed_from_step = True, self._ended_at
            if is_summary(entry):
                self._ended_at = int(step)
            entries.add(entry, step)
            self._last_step, self._last_epoch = int(step), entry.get("epoch", 0)
        elif step is None and any(n == "train_runtime" or n.startswith("eval_") for n in entry):
            entries = entries or self._begin()
            if not is_summary(entry) and not entries.run.steps:
                entries.run.status = "completed"
            entries.add(entry, None)

    def _begin(self) -> TrainerEntries:
        self.end_launch()
        self._entries = TrainerEntries(self.add(LoggedRun(STACK, shows_launches=False)))
        self._entries.run.planned_steps, self._planned_steps = self._planned_steps, None
        self._last_step = self._ended_at = 0
        return self._entries

    def end_launch(self) -> None:
        if not self._entries:
            return
        run = self._entries.run
        run.steps = run.steps or self._last_step or None
        ended, last = self._entries.summary.get("epoch", 0), self._last_epoch
        if run.steps and not self._ended_at and 0 < last < ended < 1e9 * last:
            # The state comes from a checkpoint. The results say how far training went after it.
            steps = max(run.steps, round(self._last_step * ended / last))
            near = run.planned_steps and steps > run.planned_steps * (1 - 0.01 / last)
            run.steps = run.planned_steps if near and run.steps < steps else steps
        if run.steps and run.planned_steps and run.steps >= run.planned_steps:
            run.status = "completed"
        if self._entries.summary:
            self._entries.complete_run()
        elif run.steps:
            run.warn(
                "This state has no train_runtime, as in a checkpoint, so there is no speed. Import "
                "the whole output folder, or the console log."
            )
