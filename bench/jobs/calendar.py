"""Works out after which steps a run is evaluated or saves a checkpoint."""

from dataclasses import dataclass

from bench import units
from bench.job_keys import Monitoring


@dataclass(frozen=True)
class Calendar:
    keys: Monitoring
    epoch_samples: int
    global_batch: int
    evaluates: bool

    def next_evaluation(self, done: int) -> int | None:
        """Return the first step after `done` that is followed by an evaluation."""
        every = self.keys.eval_every
        if not self.evaluates or not every or not self.epoch_samples:
            return None
        if every != "epoch":
            return (done // every + 1) * every
        epoch = done * self.global_batch // self.epoch_samples + 1
        return -(-epoch * self.epoch_samples // self.global_batch)

    def evaluations(self, steps: int) -> int:
        """Count the evaluations in a run of `steps` steps, including the final one."""
        count, step = 1, self.next_evaluation(0)
        while step and step < steps:
            count, step = count + 1, self.next_evaluation(step)
        return count

    def next_checkpoint(self, done: int) -> int | None:
        every = self.keys.checkpoint_every
        return (done // every + 1) * every if every and isinstance(every, int) else None

    @property
    def checkpoint_seconds(self) -> float | None:
        """Return the time between checkpoints, if the job gives a duration and not a step count."""
        every = self.keys.checkpoint_every
        return units.parse_duration(every) if isinstance(every, str) else None

    def steps_until_due(self, done: int, most: int) -> int:
        due = (self.next_evaluation(done), self.next_checkpoint(done))
        return min([most, *(step - done for step in due if step)])
