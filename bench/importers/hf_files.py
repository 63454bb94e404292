"""The Hugging Face Trainer's trainer_state.json, and all_results.json with its siblings."""

import re
from collections.abc import Mapping
from pathlib import Path

from bench.importers import values
from bench.importers.hf_account import STACK, Account
from bench.importers.protocol import LoggedRun
from bench.importers.scanning import INT, TABLE, Match, Scanner, on

_STATE = "trainer_state.json"
_COUNT = rf'\s*+"?({INT})(?:\.0)?"?\s*+[,}}]'
_FIRST_CHARACTERS = 200
"""A results file begins with its table. One further on is a part of some other log."""
_RESULTS = [f"{name}_results.json" for name in ("train", "eval", "test", "predict", "all")]


class TrainerFiles(Scanner):
    """Entries are found one by one, so a cut-off or pasted file gives what it holds."""

    format = "Hugging Face trainer_state.json and *_results.json"

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        self._account: Account | None = None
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
        if self._in_history and self._account and self._account.run.steps is None:
            self._account.run.steps = int(match[1])  # the keys are in another order
        else:
            self._global_step, self._in_history = int(match[1]), False

    @on(r'"log_history":\s*+\[')
    def _history(self, match: Match) -> None:
        self._begin().run.steps = self._global_step
        self._global_step, self._in_history = None, True

    @on(rf'"max_steps":{_COUNT}')
    def _planned(self, match: Match) -> None:
        if self._in_history and self._account:
            self._account.run.planned_steps = int(match[1])
        else:
            self._planned_steps = int(match[1])

    @on(r'\{(?=\s*+")' + TABLE.removeprefix(r"\{"))
    def _entry(self, match: Match) -> None:
        if not self._account and self.offset(match) > _FIRST_CHARACTERS:
            return
        entry, account = values.numbers(match[0]), self._account
        step = entry.get("step")
        if account and self._in_history and step is not None and 0 <= step < 1e15:
            if account.summary and "loss" in entry:  # training went on after an earlier end
                account.summary, account.run.status = {}, "interrupted"
                account.run.resumed, account.run.timed_from_step = True, self._ended_at
            if "train_runtime" in entry:
                self._ended_at = int(step)
            account.take(entry, step)
            self._last_step, self._last_epoch = int(step), entry.get("epoch", 0)
        elif step is None and any(n == "train_runtime" or n.startswith("eval_") for n in entry):
            account = account or self._begin()
            if "train_runtime" not in entry and not account.run.steps:
                account.run.status = "completed"
            account.take(entry, None)

    def finish(self) -> None:
        super().finish()
        self._close()

    def _begin(self) -> Account:
        self._close()
        self._account = Account(self.add(LoggedRun(STACK, shows_launches=False)))
        self._account.run.planned_steps, self._planned_steps = self._planned_steps, None
        self._last_step = self._ended_at = 0
        return self._account

    def _close(self) -> None:
        if not self._account:
            return
        run = self._account.run
        run.steps = run.steps or self._last_step or None
        ended = self._account.summary.get("epoch", 0)
        if (
            run.steps
            and not self._ended_at
            and 0 < self._last_epoch < ended < 1e9 * self._last_epoch
        ):
            # The state is a checkpoint's, and the results say how far training went after it.
            steps = max(run.steps, round(self._last_step * ended / self._last_epoch))
            near = run.planned_steps and steps > run.planned_steps * (1 - 0.01 / self._last_epoch)
            run.steps = run.planned_steps if near and run.steps < steps else steps
        if run.steps and run.planned_steps and run.steps >= run.planned_steps:
            run.status = "completed"
        if self._account.summary:
            self._account.settle()
        elif run.steps:
            run.warn(
                "This state has no train_runtime, as in a checkpoint, so there is no speed. Import "
                "the whole output folder, or the console log."
            )
