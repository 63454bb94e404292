"""What the observer notes of each step for `bench check --resume`. None of it is stored."""

from dataclasses import dataclass, field
from typing import Any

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
    settings: list[dict[str, Any]] = field(default_factory=list)
    """Those of each parameter group, such as its weight decay."""
    loss_scale: float | None = None
    generators: dict[str, str] = field(default_factory=dict)
    """The state of each global generator after the step, whatever has drawn from it."""
