"""The levels of parity, and the differences and causes from which a level follows."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bench.analysis.causes import Cause, ranked
from bench.analysis.drift import Drift
from bench.analysis.notes import Note

Level = Literal["identical", "equivalent", "unknown", "different"]
LEVELS: tuple[Level, ...] = ("identical", "equivalent", "unknown", "different")


@dataclass(frozen=True)
class Difference:
    level: Level
    key: str
    """A setting's name, or `evidence` for what was measured."""
    note: Note


@dataclass(frozen=True)
class Parity:
    differences: tuple[Difference, ...] = ()
    probe_deviation: float | None = None
    """The largest relative difference in the fp32 probe."""
    loss_drift: float | None = None
    """The largest difference in any step's loss."""
    own_precision_deviation: float | None = None
    """The largest relative difference in the arms' own precisions, if either is not fp32."""
    drift: Drift | None = None
    """Where the runs diverge more than runs of the same work do."""
    clipping_unchecked: tuple[str, ...] = ()
    """The arms whose probes did not show what their optimizers received."""
    causes: tuple[Cause, ...] = ()
    probed_steps: int | None = None
    """For scripts: the steps of the probe whose gradients were compared."""
    compared_rates: int | None = None
    """For scripts: the furthest step whose learning rates were compared."""

    @property
    def level(self) -> Level:
        return self.level_without(())

    def level_without(self, allowed: Collection[str]) -> Level:
        """Leaves out the keys that may differ, and what is unknown if `unknown` is allowed."""
        levels = (d.level for d in self.differences if not {d.key, d.level} & set(allowed))
        return max(levels, key=LEVELS.index, default="identical")


def worst_of(each: Sequence[Parity]) -> Parity:
    def largest(values: Iterable[float | None]) -> float | None:
        return max((value for value in values if value is not None), default=None)

    found = [difference for one in each for difference in one.differences]
    return Parity(
        tuple(difference for n, difference in enumerate(found) if difference not in found[:n]),
        largest(one.probe_deviation for one in each),
        largest(one.loss_drift for one in each),
        largest(one.own_precision_deviation for one in each),
        min((one.drift for one in each if one.drift), key=lambda drift: drift.step, default=None),
        tuple(dict.fromkeys(label for one in each for label in one.clipping_unchecked)),
        ranked(cause for one in each for cause in one.causes),
        min(filter(None, (one.probed_steps for one in each)), default=None),
        min(filter(None, (one.compared_rates for one in each)), default=None),
    )


def against(level: Level, key: str, a: object, b: object) -> Difference:
    return Difference(level, key, Note.of("values", key=key, a=a, b=b))


def different(note: Note) -> Difference:
    return Difference("different", "evidence", note)


def unknown(note: Note) -> Difference:
    return Difference("unknown", "evidence", note)
