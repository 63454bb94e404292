"""What is known of one arm's work, whatever kind of arm it is, and of two arms side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.parity.sketches import is_rearranged
from bench.store.schema import Probe
from bench.wire.as_written import AsWritten, AsWrittenStep
from bench.wire.observed import Observation, Parameter

_COUNTS = [("digest", "i8"), ("samples", "i4"), ("tokens", "i4")]
TIMED_STEP = np.dtype([*_COUNTS, ("learning_rate", "f8"), ("loss", "f8"), ("gradient_norm", "f4")])
BLIND_SPOTS = {"observer_fault", "model_parallel", "no_backward"}
"""With these obstacles, the observer saw too little to compare parameters."""

UNCHOSEN_ROWS = {"no_loader", "iterable", "sharded_rows", "sliced_batch", "unrepeatable"}
"""With these, it could not choose a script's rows, and replays the baseline's instead."""


@dataclass(frozen=True)
class Evidence:
    """Whatever an arm does not give is empty, and the checks that need it then find nothing."""

    label: str
    probes: Sequence[Probe] = ()
    timed: NDArray[Any] = field(default_factory=lambda: np.empty(0, TIMED_STEP))
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """The job that it declares, with digests in place of the names of files."""
    recipe_as_typed: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """How it went about the work. No difference in these changes the work."""
    arguments: Sequence[str] = ()
    """The options on its command line."""
    processors: frozenset[str] = frozenset()
    workers: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    initial_weights: frozenset[str] = frozenset()
    """The ranks' digests of their initial weights."""
    replicas_agree: bool | None = None
    left_in_eval_at: int | None = None
    completed: bool = True
    resumed: bool = False
    ended_by_itself: bool = False
    stopped_early: bool = False
    """Whether a target or patience ended it."""
    shortened: bool = False
    is_from_a_log: bool = False
    summary: Mapping[str, Any] = field(default_factory=dict)
    """The public figures of its run, which are all that a log gives."""

    @cached_property
    def seen(self) -> Observation:
        return (self.probes[-1].observed if self.probes else None) or Observation()

    @property
    def as_script(self) -> "Evidence":
        """What the observer saw of a runner, in place of what the runner declares."""
        if not (watched := self.probes[-1].as_script if self.probes else None):
            return self
        settings = {k: v for k, v in self.settings.items() if not k.startswith("env.")}
        return replace(self, probes=[watched], recipe={}, settings=settings)

    @property
    def is_a_runner(self) -> bool:
        return bool(self.recipe_as_typed)

    @property
    def as_written(self) -> AsWritten:
        return self.seen.as_written or AsWritten([])

    @property
    def shows_parameters(self) -> bool:
        return bool(self.seen.steps) and not BLIND_SPOTS & {*self.seen.obstacles}

    @property
    def skipped_a_step(self) -> bool:
        return bool(self.settings.get("skipped steps")) or any(
            step.skipped for step in self.as_written.steps
        )


class Step(NamedTuple):
    number: int
    x: AsWrittenStep
    y: AsWrittenStep


@dataclass(frozen=True)
class Pair:
    """The baseline `a` and the candidate `b`. Throughout, `x` is something of a, and `y` of b."""

    a: Evidence
    b: Evidence

    @property
    def arms(self) -> tuple[Evidence, Evidence]:
        return self.a, self.b

    @property
    def x(self) -> Observation:
        return self.a.seen

    @property
    def y(self) -> Observation:
        return self.b.seen

    @property
    def has_recipes(self) -> bool:
        return bool(self.a.recipe and self.b.recipe)

    @property
    def shows_parameters(self) -> bool:
        return self.a.shows_parameters and self.b.shows_parameters

    @property
    def ran_as_written(self) -> bool:
        return self.shows_parameters and bool(self.x.as_written and self.y.as_written)

    @property
    def exact(self) -> bool:
        """Whether the aligned steps computed and sent everything in fp32."""
        return all(seen.exact and not seen.gradient_dtype for seen in (self.x, self.y))

    @property
    def has_one_layout(self) -> bool:
        """Whether both divide a step into ranks and micro-batches in the same way."""
        layouts = {(s.data_workers, s.steps[0].passes, s.micro_batch) for s in (self.x, self.y)}
        return len(layouts) == 1

    @property
    def is_replayed(self) -> bool:
        """Whether the aligned steps had the same samples because of a replay."""
        first, second = (sorted(seen.steps[0].samples) for seen in (self.x, self.y))
        return bool(self.x.replayed or self.y.replayed) and first == second

    @property
    def has_packed_rows(self) -> bool:
        return self.x.has_packed_rows or self.y.has_packed_rows

    @property
    def chose_own_samples(self) -> bool:
        """Whether bench could not give both scripts the same rows of their data sets."""
        is_free = UNCHOSEN_ROWS & {*self.x.obstacles, *self.y.obstacles}
        return bool(is_free or self.x.replayed or self.y.replayed)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that both took as they were written."""
        both = zip(self.a.as_written.steps, self.b.as_written.steps, strict=False)
        return [Step(number, x, y) for number, (x, y) in enumerate(both, 1)]

    @cached_property
    def shared(self) -> dict[str, tuple[Parameter, Parameter]]:
        theirs = self.y.parameters
        return {
            name: (parameter, theirs[name])
            for name, parameter in self.x.parameters.items()
            if name in theirs and parameter.shape == theirs[name].shape
        }

    @property
    def rearranged(self) -> list[str]:
        """The parameters whose initial values are the same, but in another order."""
        both = self.shared.items() if self.ran_as_written else ()
        return [name for name, (p, q) in both if is_rearranged(p, q)]

    def unshared(self, seen: Observation, trained_only: bool = True) -> dict[str, Parameter]:
        own = {name: p for name, p in seen.parameters.items() if name not in self.shared}
        return {name: p for name, p in own.items() if p.has_gradient or not trained_only}
