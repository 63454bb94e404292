"""What the observer notes of each step for `bench check --resume`. None of it is stored."""

from dataclasses import dataclass

STEPS_FILE = "resuming-{rank}.jsonl"
SAVED_FILE = "saved-{step}"
"""Says that a rank has written weights since the step before this one."""
SAVED_OPTIMIZER_FILE = "saved-optimizer-{step}"
Sketch = list[float]


@dataclass
class TrainingState:
    """One step of one rank."""

    weights: dict[str, Sketch]
    """As they were before the step's update, like `moments` and `counters`."""
    moments: Sketch
    counters: list[int | None]
    """The steps that each optimizer had counted."""
    learning_rates: list[float]
    rows: list[int]
    draws: list[str]
    """The state of each generator from which the model drew."""
    gradient: Sketch
    buffers: dict[str, Sketch]
    """As they were after the step."""
