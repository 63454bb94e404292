"""The two launches of `bench check --resume`."""

import time

from bench.analysis.probe_events import read_training
from bench.launch.layer import Layer
from bench.launch.rank_group import Tick
from bench.launch.script_probes import AsWrittenRun
from bench.launch.script_run import ScriptLaunch
from bench.parity.resuming import Checkpoint, Training
from bench.wire.resuming import SAVED_FILE, SAVED_OPTIMIZER_FILE

COMPARED_STEPS = 200
COMPARED_SECONDS = 8.0


class RecordedRun(AsWrittenRun):
    def training(self) -> Training:
        return Training(read_training(self.folder, self.script.workers), self._has_ended)


class UnbrokenRun(RecordedRun):
    """Keeps the script's files as they are just after a checkpoint, which is what ending it there
    would leave, and lets it go on. So the two runs have the same past even if kernels vary."""

    def __init__(self, launch: ScriptLaunch, seconds: float, takes_the_last: bool) -> None:
        """With `takes_the_last`, it uses all of its time, and keeps the latest checkpoint."""
        super().__init__(launch, None, seconds)
        self._takes_the_last, self._next_copy = takes_the_last, 0.0
        self.checkpoint: Checkpoint | None = None
        self.files: Layer | None = None

    def discard_files(self) -> None:
        if self.files:
            self.files.discard()

    def train(self, steps: int, tick: Tick) -> None:
        super().train(steps, tick)
        step = self.steps_done
        if self.status != "running" or not (self.folder / SAVED_FILE.format(step=step)).exists():
            return
        # Weights alone may be the best model so far, with the real checkpoint still to come.
        has_optimizer = (self.folder / SAVED_OPTIMIZER_FILE.format(step=step)).exists()
        is_better = not self.checkpoint or has_optimizer > self.checkpoint.has_optimizer
        is_later = self._takes_the_last and time.monotonic() >= self._next_copy
        if self._has_ended or not (is_better or is_later):
            return
        self.discard_files()
        began = time.monotonic()
        self.checkpoint, self.files = Checkpoint(step, has_optimizer), self.script.copy_of_files()
        self._next_copy = began + 2 * (time.monotonic() - began)  # half the time is for training
        if has_optimizer and not self._takes_the_last:
            self.last_step = step + COMPARED_STEPS - 1
            self._deadline = time.monotonic() + COMPARED_SECONDS
            self._seconds_allowed = max(self._seconds_allowed, COMPARED_SECONDS)
