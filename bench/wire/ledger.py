"""What a rank's profile found: for each recorded step, where each moment of it was spent.

docs/slowdowns.md gives the method. Ledgers are stored with results, so a field is never renamed.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

LEDGER_FILE = "rank-{rank}.ledger.json.gz"
TRACED_STEPS = 3
"""A stretch of at most so many steps has its own shapes, and is also saved as a trace."""
STEPS_BETWEEN = 2
"""Between two stretches the profiler is off for one step, and starts in the next. torch writes to
freed memory if a range, such as the optimizer's, begins under one profiler and ends under another.
"""
GARBAGE_COLLECTION = "garbage collection"
"""The name of the stand-in operator for the time in Python's collector."""
NAN_CHECK = "check for NaN"
"""The same for what anomaly detection does after each backward operator."""

Stretch = tuple[int, int]
"""The first and the last of some consecutive steps."""
Activity = Literal[
    "drawing",  # waiting for a loader's next batch, which timed launches measure too
    "loading",  # any other work for data, such as starting a loader's workers
    "communicating",
    "compiling",
    "forward",
    "backward",
    "recomputing",
    "updating",
    "python",
    "noting_stacks",  # as anomaly detection does for each operator
    "other_thread",  # waiting for Python's lock, which another thread holds
]


@dataclass(frozen=True)
class Site:
    """What the training thread was doing, by its call stack."""

    activity: Activity
    line: str | None = None
    """The innermost line of the user's own files, as FILE:NUMBER."""
    code: str | None = None
    """That line's text, without comments and the contents of strings."""
    library: str | None = None
    """The library's function that was running on that line's behalf."""
    module: str | None = None
    """As NAME (CLASS), or only the class for the outermost one."""


@dataclass(frozen=True)
class Operator:
    name: str
    shapes: str = ""
    dtype: str = ""
    is_backward: bool = False
    """A backward operator has the name and the shapes of the one that it differentiates."""

    @property
    def communicates(self) -> bool:
        return "c10d" in self.name or "reducer::" in self.name


@dataclass(frozen=True)
class Entry:
    site: Site
    operator: Operator | None = None
    on_device: bool = False
    """Whether a GPU was working on this. For all other entries, it had nothing to do."""


@dataclass(frozen=True)
class Traffic:
    count: float = 0
    bytes: float = 0


@dataclass
class LedgerStep:
    number: int
    seconds: dict[int, float] = field(default_factory=dict)
    """By index in `Ledger.entries`. They add up to the step's time."""
    calls: dict[int, int] = field(default_factory=dict)
    """By index in `Ledger.operators`."""
    collectives: dict[str, Traffic] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """A call with which a script has set something up, and those of its arguments that matter."""

    site: Site
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    """The settings that often decide a script's speed."""

    threads: int = 1
    has_gpu: bool = False
    switches: list[str] = field(default_factory=list)
    """Those of torch's slow modes that are on, each as a phrase."""
    failed_guards: list[str] = field(default_factory=list)
    """Why torch.compile compiled again, the latest last."""
    calls: dict[str, Call] = field(default_factory=dict)
    """By their names in `observer/calls.py`. A runner has none."""


@dataclass
class Ledger:
    setup: Setup = field(default_factory=Setup)
    entries: list[Entry] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    steps: list[LedgerStep] = field(default_factory=list)
    first_late_step: int | None = None
    """From here on, steps were recorded because the timed launches were slow in them."""


@dataclass(frozen=True)
class ProfilePlan:
    stretches: list[Stretch]
    first_late_step: int | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "ProfilePlan":
        return cls(
            [(first, last) for first, last in fields["stretches"]], fields["first_late_step"]
        )

    @property
    def last_step(self) -> int:
        return self.stretches[-1][1]
