"""All that is decided about a launch before it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.analysis.goal import Goal
from bench.jobs.calendar import Calendar
from bench.launch.controls import Controls
from bench.launch.environment import Environment
from bench.wire.rank_config import RankConfig


@dataclass(frozen=True)
class LaunchSpec:
    title: str
    label: str
    config: RankConfig
    environment: Environment
    controls: Controls
    steps: int
    """The number of the last one."""
    untimed_steps: int
    hosts: int


@dataclass(frozen=True)
class Duties:
    """What a timed launch does beside training."""

    calendar: Calendar
    goal: Goal
    score: Callable[[list[Path], Path], dict[str, float]] | None
    """Takes the ranks' evaluation outputs and a folder for the predictions."""
    model: str
