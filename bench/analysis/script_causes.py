"""Finds the causes that show in what two scripts are set up to do, before any gradient is compared.

The probe takes most of these away, so only its records of them can show them.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from bench.analysis.causes import Cause, precision_cause, sides
from bench.analysis.notes import Note
from bench.analysis.observations import length
from bench.analysis.summary import Result
from bench.wire.observed import Observation, OwnRows, Parameter

BLIND_SPOTS = {"observer_fault", "model_parallel", "no_backward"}
"""With these obstacles, the probe saw too little to compare parameters."""
_FUNCTIONS = re.compile(r".*Loss$|Dropout|Identity$|Flatten$")
"""A script may call a function in place of each of these modules."""
_SIGMAS = 6
"""Among hundreds of parameters, another seed moves no statistic by this many standard errors."""
_RELATED = 0.95
"""The cosine from which sixteen sampled values are a changed copy, and not a new random draw."""


def own_faults(run: Result, seen: Observation) -> Iterator[Cause]:
    """Finds what is wrong with one script, whatever it is compared with."""
    label, rows = run.record.label, seen.rows
    if BLIND_SPOTS & {*seen.obstacles}:
        return
    # The last step's loss was enlarged, so an overflow there is the probe's doing.
    for number, each in enumerate(run.record.probes[-1].steps[:-1], 1):
        if not math.isfinite(each.loss + each.gradient_norm) and not each.skipped:
            yield Cause("unexplained", Note.of("not_finite", label=label, step=number))
            return
    if seen.steps and not any(length(step.gradients) for step in seen.steps):
        yield Cause("optimizer", Note.of("no_gradient", label=label))
        return
    if seen.left_in_eval and (seen.dropout or seen.batch_norm == "training"):
        yield Cause("train_mode", Note.of("left_in_eval", label=label))
    if seen.repeated_share:
        note = Note.of("ranks_share_rows", label=label, share=seen.repeated_share)
        yield Cause("repeated_samples", note)
    elif rows and _is_shuffled(rows) and rows.second_epoch == rows.indices:
        yield Cause("repeated_samples", Note.of("epochs_share_order", label=label))
    if step := seen.gradients_apart_at:
        yield Cause("gradient_sync", Note.of("replicas_apart", label=label, step=step))
    elif seen.starts_apart:
        yield Cause("initial_weights", Note.of("replicas_start_apart", label=label))
    if stale := next((step.stale for step in seen.steps if step.stale), None):
        yield Cause("stale_gradients", Note.of("stale", label=label, names=stale))
    if forgotten := [n for n, p in seen.parameters.items() if p.has_gradient and p.group is None]:
        yield Cause("trainable_parameters", Note.of("no_optimizer", label=label, names=forgotten))


class Setups:
    """The records of two scripts' probes, `x` of the arm `a` and `y` of the arm `b`."""

    def __init__(self, a: Result, b: Result, x: Observation, y: Observation) -> None:
        self.a, self.b, self.x, self.y = a, b, x, y
        self.exact = x.exact and y.exact
        self.shared = {
            name: (p, y.parameters[name])
            for name, p in x.parameters.items()
            if name in y.parameters and p.shape == y.parameters[name].shape
        }

    def unshared(self, seen: Observation, trained_only: bool = True) -> dict[str, Parameter]:
        own = {name: p for name, p in seen.parameters.items() if name not in self.shared}
        return {name: p for name, p in own.items() if p.has_gradient or not trained_only}

    def own_parts(self) -> list[list[str]]:
        """Lists the kinds of layer, or else the parameters, that only one of the models has."""
        x, y = ({name for name in s.layers if not _FUNCTIONS.match(name)} for s in (self.x, self.y))
        if x != y:
            return [sorted(x - y), sorted(y - x)]
        return [[*self.unshared(seen, trained_only=False)] for seen in (self.x, self.y)]

    def causes(self) -> Iterator[Cause]:
        if found := self._model():
            yield found
        else:
            yield from self._trainable()
            yield from self._initial_weights()
            yield from self._train_mode()
        yield from self._order()
        yield from self._precision()
        yield from self._optimizer()
        yield from self._learning_rate()

    def sides(self, first: object, second: object) -> dict[str, object]:
        return sides(self.a, self.b, first, second)

    def _model(self) -> Cause | None:
        """Equal counts of values may be one model in two layouts, such as a fused projection."""
        if not (self.x.parameters and self.y.parameters):
            return None
        odd = [self.unshared(seen) for seen in (self.x, self.y)]
        sizes = [sum(math.prod(p.shape) for p in each.values()) for each in odd]
        if sizes[0] == sizes[1]:
            return None
        name = next(iter(odd[1] or odd[0]))
        shapes = [p.shape if (p := s.parameters.get(name)) else None for s in (self.x, self.y)]
        totals = [sum(math.prod(p.shape) for p in s.parameters.values()) for s in (self.x, self.y)]
        return Cause(
            "model", Note.of("other_shapes", **self.sides(*totals), name=name, shapes=shapes)
        )

    def _trainable(self) -> Iterator[Cause]:
        for own, arms in ((0, (self.a, self.b)), (1, (self.b, self.a))):
            # One that has a gradient but no optimizer is that script's own fault.
            names = [
                name
                for name, pair in self.shared.items()
                if pair[own].has_gradient and pair[own].group is not None and pair[1 - own].frozen
            ]
            if names:
                yield Cause(
                    "trainable_parameters", Note.of("trains_more", **sides(*arms, names, None))
                )

    def _initial_weights(self) -> Iterator[Cause]:
        changed = {name: pair for name, pair in self.shared.items() if not _same_values(*pair)}
        if unlike := [name for name, pair in changed.items() if not _is_another_draw(*pair)]:
            first, second = (parameter.initial[:2] for parameter in changed[unlike[0]])
            yield Cause(
                "initial_weights",
                Note.of("other_weights", **self.sides(first, second), names=unlike),
            )
        elif changed:
            note = Note.of("other_seed", **self.sides([*changed], len(self.shared)))
            yield Cause("initial_weights", note, harmless=True)

    def _train_mode(self) -> Iterator[Cause]:
        x, y = self.x, self.y
        if x.dropout != y.dropout and x.layers and y.layers:
            yield Cause("train_mode", Note.of("other_dropout", **self.sides(x.dropout, y.dropout)))
        elif x.batch_norm and y.batch_norm and x.batch_norm != y.batch_norm:
            yield Cause(
                "train_mode", Note.of("other_norm_mode", **self.sides(x.batch_norm, y.batch_norm))
            )

    def _order(self) -> Iterator[Cause]:
        x, y = self.x.rows, self.y.rows
        if not x or not y or self.x.repeated_share or self.y.repeated_share:
            return
        stored_apart = x.stored_order_differs or y.stored_order_differs
        counts = [_rows_in_use(rows, seen) for rows, seen in ((x, self.x), (y, self.y))]
        exact = counts == [x.dataset_rows, y.dataset_rows]
        if abs(counts[0] - counts[1]) > (0 if exact else len(x.first_round) + len(y.first_round)):
            if "sharded_rows" not in (*self.x.obstacles, *self.y.obstacles):
                yield Cause("samples", Note.of("other_row_count", **self.sides(*counts)))
        elif x.with_replacement != y.with_replacement:
            label = (self.a if x.with_replacement else self.b).record.label
            yield Cause("sample_order", Note.of("with_replacement", label=label))
        elif _is_shuffled(x) != _is_shuffled(y) and not stored_apart:
            arms = (self.a, self.b) if _is_shuffled(x) else (self.b, self.a)
            yield Cause("sample_order", Note.of("no_shuffle", **sides(*arms, None, None)))
        elif stored_apart or not _one_within_other(x.first_round, y.first_round):
            note = Note.of("other_shuffle", **self.sides(None, None))
            yield Cause("sample_order", note, harmless=True)

    def _precision(self) -> Iterator[Cause]:
        trained = [pair for pair in self.shared.values() if pair[0].has_gradient]
        kinds: dict[str, Sequence[str | None]] = {
            "weights": [
                "+".join(sorted({pair[side].dtype for pair in trained})) for side in (0, 1)
            ],
            "optimizer's state": [self.x.state_dtype, self.y.state_dtype],
        }
        for what, (first, second) in kinds.items():
            if first and second and first != second:
                yield Cause(
                    "precision", Note.of("other_dtype", **self.sides(first, second), what=what)
                )
                return
        yield from precision_cause(self.a, self.b)

    def _groups(self) -> dict[tuple[int, int], list[str]]:
        """Lists the trained parameters by the pair of groups in which the two scripts have them."""
        found: dict[tuple[int, int], list[str]] = {}
        for name, (p, q) in self.shared.items():
            if p.group is not None and q.group is not None and p.has_gradient:
                found.setdefault((p.group, q.group), []).append(name)
        return found

    def _optimizer(self) -> Iterator[Cause]:
        """Another class alone is no difference, since many compute the same update."""
        groups, differing = self._groups(), dict[tuple[str, str, str], list[str]]()
        for (i, j), names in groups.items():
            first, second = self.x.groups[i], self.y.groups[j]
            for key in (k for k in first if k in second and k != "class" and first[k] != second[k]):
                differing.setdefault((key, str(first[key]), str(second[key])), []).extend(names)
        for (key, first_value, second_value), names in list(differing.items())[:1]:
            some = names if len(names) < sum(map(len, groups.values())) else None
            values = self.sides(first_value, second_value)
            yield Cause("optimizer", Note.of("other_setting", **values, key=key, names=some))

    def _learning_rate(self) -> Iterator[Cause]:
        groups = self._groups()
        found: list[tuple[int, float | None, float | None, str | None]] = [
            (number, _at(x.learning_rates, i), _at(y.learning_rates, j), names[0])
            for number, (x, y) in enumerate(zip(self.x.steps, self.y.steps, strict=False), 1)
            for (i, j), names in groups.items()
        ]
        # A loss scaler's skipped step may hold a scheduler back, and that is no fault.
        if not (self.a.training.skipped_steps or self.b.training.skipped_steps):
            timed = zip(
                self.a.evidence["learning_rate"], self.b.evidence["learning_rate"], strict=False
            )
            found += [(number, float(x), float(y), None) for number, (x, y) in enumerate(timed, 1)]
        planned = self.y.planned_rates
        later = sorted((int(step), rate) for step, rate in self.x.planned_rates.items())
        found += [(step, rate, planned.get(str(step)), None) for step, rate in later]
        for step, first, second, name in found:
            if first is not None and second is not None and not same_rate(first, second):
                alike = len({(x, y) for at, x, y, own in found if at == step and own}) <= 1
                rates = self.sides(first, second)
                yield Cause(
                    "learning_rate",
                    Note.of("other_rate", **rates, step=step, name=None if alike else name),
                )
                return


def same_rate(a: float, b: float) -> bool:
    """Long schedules part very slowly, so the tolerance is only what rounding needs."""
    in_fp32 = any(float(np.float32(rate)) == rate for rate in (a, b))
    return math.isclose(a, b, rel_tol=1e-6 if in_fp32 else 1e-9, abs_tol=1e-15)


def _at(rates: Sequence[float | None], group: int) -> float | None:
    return rates[group] if group < len(rates) else None


def _rows_in_use(rows: OwnRows, seen: Observation) -> int:
    """A sampler may cover only a part of its data set."""
    return min(rows.dataset_rows, (rows.epoch_rows or rows.dataset_rows) * seen.workers)


def _is_shuffled(rows: OwnRows) -> bool:
    """A sampler may start again from the first row, to fill its last batch."""
    return sum(later < earlier for earlier, later in pairwise(rows.indices)) > 1


def _one_within_other(a: Sequence[int], b: Sequence[int]) -> bool:
    return set(a) <= set(b) or set(b) <= set(a)


def _same_values(a: Parameter, b: Parameter) -> bool:
    """Allows for rounding to another type, and for one step of weight decay."""
    tolerance = 1e-4 if a.dtype == b.dtype == "float32" else 1e-2
    return math.dist(a.initial, b.initial) <= tolerance * math.hypot(*a.initial)


def _is_another_draw(a: Parameter, b: Parameter) -> bool:
    """Whether both look like independent draws from one distribution."""
    (mean_a, spread_a, *first), (mean_b, spread_b, *second) = a.initial, b.initial
    count = math.prod(a.shape)
    if count == 1:
        return True
    if not spread_a or not spread_b:
        return False
    error = _SIGMAS / math.sqrt(count)
    centred = [x - mean_a for x in first], [y - mean_b for y in second]
    lengths = math.hypot(*centred[0]) * math.hypot(*centred[1])
    cosine = sum(x * y for x, y in zip(*centred, strict=True)) / (lengths or 1)
    return (
        abs(math.log(spread_a / spread_b)) <= error * (1 if count >= 16 else 3)
        and (count < 16 or abs(mean_a - mean_b) <= 1.5 * error * max(spread_a, spread_b))
        and (count < 16 or cosine < _RELATED)
    )
