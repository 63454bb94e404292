"""What a rank does between turns, off the training clock, when the launcher asks for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.wire.channel import Channel, Heartbeat
from bench.wire.events import EventFile, PeaksSoFar
from bench.wire.messages import Evaluate, ExportModel, SaveCheckpoint, Train
from bench.wire.rank_config import RankConfig
from bench.worker import checkpoint
from bench.worker.evaluation import evaluate
from bench.worker.peak_memory import PeakMemory
from bench.worker.protocol import Runner, Workload


@dataclass
class RequestHandler:
    config: RankConfig
    runner: Runner
    model: Any
    """The model as it was before the stack wrapped it."""
    scaler: Any
    eval_data: Workload | None
    scratch: Path
    channel: Channel
    events: EventFile
    heartbeat: Heartbeat
    memory: PeakMemory

    def until_granted(self) -> int:
        """Serves requests until one grants steps. Returns their number, or 0 on `Proceed`."""
        problem = None
        while True:
            request, problem = self.channel.wait(problem), None
            match request:
                case Train(steps):
                    return steps
                case Evaluate():
                    self._evaluate()
                case SaveCheckpoint(folder, step):
                    with self.memory.excluding():
                        problem = self._save(folder, step)
                case ExportModel(folder):
                    with self.memory.excluding():
                        state = Path(self.config.initial_state)
                        problem = checkpoint.export(Path(folder), self.runner, self.model, state)
                case _:
                    return 0

    def _evaluate(self) -> None:
        assert self.eval_data is not None
        output = self.scratch / f"evaluation-{self.runner.place.rank}.npy"
        evaluate(self.config, self.runner, self.eval_data, self.events, self.heartbeat, output)

    def _save(self, folder: str, step: int) -> str | None:
        self.events.record(PeaksSoFar(**self.memory.read()))
        self.events.sync()  # a checkpoint is of no use without the steps that led to it
        problem = None if self.runner.resumable else "the runner does not set resumable"
        if problem and not self.config.probe:  # `bench stacks --check` reads the state all the same
            return problem
        unsaved = checkpoint.save(
            Path(folder), step, self.runner, self.model, self.scaler, for_numpy=self.config.probe
        )
        return unsaved or problem
