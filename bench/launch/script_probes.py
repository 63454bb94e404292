"""The two launches that give the evidence of a script's work."""

import math
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.analysis.probe_events import read_as_written
from bench.analysis.steps import join_ranks
from bench.collect.nvml import Nvml
from bench.launch.local_ranks import RankFailed
from bench.launch.rank_group import Tick
from bench.launch.script_run import ScriptLaunch, ScriptRun
from bench.wire.as_written import AsWritten
from bench.wire.messages import Train
from bench.wire.observed import ALIGNED_STEPS, Observation

_NEXT_EPOCH_SECONDS = 10.0
_LAST_STEP_SECONDS = 3.0
_LEFTOVER_STEPS = 8
"""A loader's workers may have prepared batches for this many more steps."""


class ProbeRun(ScriptRun):
    fault: str | None = None
    """The traceback of an error in the observer itself."""
    used_autocast = compared_layers = False
    _last_words = ""

    @property
    def is_out_of_memory(self) -> bool:
        """On a GPU, whether in the script or in the observer."""
        return self.status == "failed" and "out of memory" in f"{self.error} {self._last_words}"

    def kill(self) -> None:
        scratch = self.script.scratch
        self.script.kill()
        self.fault = None if self.cause == "disk_full" else self.script.fault
        self._last_words = self.script.last_words()
        self.used_autocast = (scratch / "autocast").exists()
        self.compared_layers = (scratch / "layers").exists()
        super().kill()


class AlignedRun(ProbeRun):
    def finish(self, tick: Tick) -> None:
        """Lets the script go on to its next epoch, whose order the observer records.

        It is thrown off its course for that, so whatever else it does is ignored.
        """
        self.save(tick)
        if self.status == "running" and not self._has_ended:
            script, deadline = self.script, time.monotonic() + _NEXT_EPOCH_SECONDS
            with suppress(RankFailed):
                script.send(Train(_LEFTOVER_STEPS))
            while time.monotonic() < deadline and not (script.scratch / "stopped-0").exists():
                if script.tree.wait(0.02) is not None:
                    break
        self.end("completed")


class AsWrittenRun(ProbeRun):
    """It ends after the step in which its time is over. Give it one step in each turn."""

    def __init__(self, launch: ScriptLaunch, nvml: Nvml | None, seconds: float) -> None:
        super().__init__(launch, Path(launch.config.folder), nvml, lockstep=False)
        self.is_out_of_time = False
        """Whether it was ended within a step, such as one that begins with a long evaluation."""
        self._seconds_allowed, self._deadline = seconds, math.inf
        self._may_interrupt = False

    def train(self, steps: int, tick: Tick) -> None:
        self._deadline = min(self._deadline, time.monotonic() + self._seconds_allowed)
        # A script that can really write must not be ended halfway through a checkpoint.
        is_harmless = not self._launch.protection.writable
        self._may_interrupt = is_harmless and self.steps_done >= ALIGNED_STEPS
        super().train(steps, tick)
        self._may_interrupt = False
        if self.steps_done >= ALIGNED_STEPS and time.monotonic() > self._deadline:
            self.last_step = 0

    def watch(self) -> None:
        super().watch()
        if self._may_interrupt and time.monotonic() > self._deadline + _LAST_STEP_SECONDS:
            self.is_out_of_time, self._may_interrupt = True, False
            raise RankFailed("its time was over")

    def finish(self, tick: Tick) -> None:
        self.save(tick)
        self.end("completed")

    def step_seconds(self) -> float:
        seconds = join_ranks(self.rank_events).seconds[1:]
        return max(1e-4, float(np.median(seconds))) if len(seconds) else math.inf

    def read(self, first_script: Path, aligned: Observation) -> AsWritten:
        """The first script's details become `first_script`. The others' are too large to keep."""
        found = read_as_written(self.folder, aligned.data_ranks, first_script)
        found.ended_by_itself = self._has_ended
        if not first_script.exists():
            (self.folder / "steps-0.jsonl").rename(first_script)
        for file in self.folder.glob("*.jsonl"):
            file.unlink()
        return found
