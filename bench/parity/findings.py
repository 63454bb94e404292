"""What checks find, and the level of parity that follows from it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Literal, TypeVar, get_args

from bench.parity.drift import Drift

Level = Literal["identical", "equivalent", "unknown", "different"]
LEVELS: tuple[Level, ...] = get_args(Level)
# fmt: off
CauseKind = Literal[
    "model", "trainable_parameters", "global_batch", "repeated_samples", "samples", "sample_order",
    "gradient_sync", "stale_gradients", "precision", "initial_weights", "train_mode", "randomness",
    "layer", "loss_scale", "loss_weighting", "backward", "clipping", "learning_rate", "optimizer",
    "state", "unexplained",
]
"""An earlier kind can bring about a later one, so causes are listed in this order."""
UncheckedKind = Literal[
    "run", "gradients", "as_written", "layers", "compile", "settings", "clipping", "later_steps",
    "evaluation", "samples",
]
# fmt: on
T = TypeVar("T")


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    text: str
    """Says what differs, by how much, and where to look."""
    where: str | None = None
    """A module, a parameter, a buffer or a key of the batch."""
    step: int | None = None
    harmless: bool = False
    """Whether two runs can differ in this and still count as the same work, as with a seed."""
    is_fatal: bool = False
    """Whether it keeps an arm from training a model at all, so that sharing it is no excuse."""
    only_explains: bool = False
    """Whether the level comes from a `Difference` that was found with it."""
    changes_the_epoch: bool = False
    may_follow_from_the_epoch: bool = False
    """Another number of steps in an epoch also changes whatever is counted in epochs."""


@dataclass(frozen=True)
class Difference:
    level: Level
    key: str
    """A setting's name, a kind of cause, or `evidence` for what was measured."""
    text: str


@dataclass(frozen=True)
class NotChecked:
    kind: UncheckedKind
    text: str
    is_a_doubt: bool = False
    """Whether it differs between the arms or could hide a fault, which makes parity `unknown`.
    The text of a doubt is a clause that gives the reason. Any other text names a thing."""


@dataclass(frozen=True)
class Measured:
    """How far the evidence reaches, and how closely it agrees. Deviations are relative."""

    probed_steps: int | None = None
    """The steps that were compared from the same weights and rows."""
    probe_deviation: float | None = None
    own_precision_deviation: float | None = None
    """The same in the arms' own precisions, if either is not fp32."""
    as_written_steps: int | None = None
    """The steps that were compared with nothing overridden."""
    as_written_deviation: float | None = None
    compared_rates: int | None = None
    """The furthest step whose learning rates were compared."""
    loss_drift: float | None = None
    """The largest difference in any step's loss."""


Finding = Cause | Difference | NotChecked | Measured | Drift


@dataclass(frozen=True)
class Parity:
    differences: tuple[Difference, ...] = ()
    causes: tuple[Cause, ...] = ()
    not_checked: tuple[NotChecked, ...] = ()
    measured: Measured = Measured()
    drift: Drift | None = None
    """Where the runs diverge more than runs of the same work do."""

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> "Parity":
        causes = ranked(_of_type(Cause, findings))
        not_checked = tuple(dict.fromkeys(_of_type(NotChecked, findings)))
        differences = [
            Difference("equivalent" if each.harmless else "different", each.kind, each.text)
            for each in causes
            if not each.only_explains
        ]
        differences += _of_type(Difference, findings)
        differences += [
            Difference("unknown", "evidence", each.text) for each in not_checked if each.is_a_doubt
        ]
        drift = min(_of_type(Drift, findings), key=lambda each: each.step, default=None)
        measured = _least_favourable(_of_type(Measured, findings))
        return cls(tuple(dict.fromkeys(differences)), causes, not_checked, measured, drift)

    @property
    def level(self) -> Level:
        return self.level_without(())

    @property
    def compared_steps(self) -> int:
        return max(self.measured.probed_steps or 0, self.measured.as_written_steps or 0)

    def level_without(self, allowed: Collection[str]) -> Level:
        """Leaves out the keys that may differ, and what is unknown if `unknown` is allowed."""
        levels = (d.level for d in self.differences if not {d.key, d.level} & set(allowed))
        return max(levels, key=LEVELS.index, default="identical")


def worst_of(each: Sequence[Parity]) -> Parity:
    return Parity(
        tuple(dict.fromkeys(difference for one in each for difference in one.differences)),
        ranked(cause for one in each for cause in one.causes),
        tuple(dict.fromkeys(gap for one in each for gap in one.not_checked)),
        _least_favourable([one.measured for one in each]),
        min((one.drift for one in each if one.drift), key=lambda drift: drift.step, default=None),
    )


def ranked(causes: Iterable[Cause]) -> tuple[Cause, ...]:
    """Puts the root first. Harmless causes would only distract from a real one, and are dropped."""
    distinct = list(dict.fromkeys(causes))
    if any(cause.changes_the_epoch for cause in distinct):
        distinct = [cause for cause in distinct if not cause.may_follow_from_the_epoch]
    shown = real_causes(distinct) or distinct
    return tuple(sorted(shown, key=lambda cause: get_args(CauseKind).index(cause.kind)))


def real_causes(findings: Iterable[Finding]) -> list[Cause]:
    return [cause for cause in _of_type(Cause, findings) if not cause.harmless]


def against(level: Level, key: str, a: object, b: object) -> Difference:
    first, second = ("all" if value is None else value for value in (a, b))
    return Difference(level, key, f"{key}: {first} against {second}")


def different(text: str) -> Difference:
    return Difference("different", "evidence", text)


def doubt(kind: UncheckedKind, text: str) -> NotChecked:
    return NotChecked(kind, text, is_a_doubt=True)


def _of_type(kind: type[T], findings: Iterable[object]) -> list[T]:
    return [each for each in findings if isinstance(each, kind)]


def _least_favourable(each: Sequence[Measured]) -> Measured:
    """Takes the fewest steps and the largest deviations."""
    joined = {}
    for name in (field.name for field in fields(Measured)):
        values = [value for one in each if (value := getattr(one, name)) is not None]
        is_a_reach = name.endswith(("_steps", "_rates"))
        joined[name] = (min if is_a_reach else max)(values, default=None)
    return Measured(**joined)
