"""Runs the checks in order, and gives the level of parity. docs/parity.md has the method."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from bench.parity.checks import (
    coverage,
    data,
    gradient,
    job,
    later,
    layer,
    model,
    randomness,
    reported,
    state,
    streams,
    update,
)
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, Parity
from bench.parity.obstacles import blind_spots

Fault = Callable[[Evidence], Cause | None]
Check = Callable[[Pair, Sequence[Finding]], Iterable[Finding]]
"""It is given what the earlier checks found, since a known cause's effects would only bury it."""

_FATAL_FAULTS: Sequence[Fault] = (gradient.not_finite, gradient.none_received)
_FAULTS: Sequence[Fault] = (
    model.left_in_eval,
    model.stale_autocast,
    data.repeated_rows,
    streams.shared_by_workers,
    streams.unseen_by_workers,
    streams.one_batch,
    gradient.replicas_apart,
    gradient.never_cleared,
    update.left_out_of_the_optimizer,
    reported.wrong_clipping,
    randomness.shared_by_workers,
    randomness.repeated,
    randomness.redrawn,
    state.blank_steps,
)
"""These need no second arm."""


def _always(pair: Pair) -> bool:
    return True


def _recipes(pair: Pair) -> bool:
    return pair.has_recipes


def _parameters(pair: Pair) -> bool:
    return pair.shows_parameters


def _as_written(pair: Pair) -> bool:
    return pair.ran_as_written


def _nothing_in_common(pair: Pair) -> bool:
    return not (pair.has_recipes or pair.shows_parameters)


_CHECKS: Sequence[tuple[Callable[[Pair], bool], Check]] = (
    (_recipes, job.recipe),
    (_always, model.precision),
    (_nothing_in_common, job.batch_and_rate),
    (_parameters, model.structure),
    (_as_written, streams.step_size),
    (_parameters, data.batch),
    (_parameters, data.sampling),
    (_parameters, update.optimizer_settings),
    (_parameters, update.learning_rate),
    (_parameters, data.length),
    (_as_written, model.later_mode),
    (_as_written, data.later_batches),
    (_as_written, randomness.shared_by_ranks_of_one),
    (_recipes, reported.steps),
    (_parameters, gradient.aligned_steps),
    (_as_written, layer.constants),
    (_as_written, model.dropout_places),
    (_as_written, update.decay_by_hand),
    (_as_written, state.counters),
    (_as_written, state.replaced_weights),
    (_as_written, state.buffers),
    (_as_written, state.averages),
    (_as_written, streams.own_data),
    (_as_written, data.variety),
    (_as_written, later.step_by_step),
    (_as_written, later.losses),
    (_parameters, data.planned_length),
    (_always, job.settings),
    (_always, coverage.gaps),
)
"""Each check with the evidence that it needs."""


def judge(a: Evidence, b: Evidence) -> Parity:
    pair = Pair(a, b) if a.recipe and b.recipe else Pair(a.as_script, b.as_script)
    if a.is_from_a_log or b.is_from_a_log:
        return Parity.of([*job.logs(pair)])
    found: list[Finding] = [*_faults_of_either(pair)]
    for has_evidence, check in _CHECKS:
        if has_evidence(pair):
            found += list(check(pair, found))
    return Parity.of(found)


def judge_alone(arm: Evidence) -> Parity:
    if arm.recipe:  # its probe is held against itself
        return judge(arm, arm)
    found: list[Finding] = [*_faults(arm).values(), *randomness.shared_by_ranks(arm)]
    return Parity.of([*found, *blind_spots(arm), *coverage.gaps_alone(arm)])


def _faults(arm: Evidence) -> dict[Fault, Cause]:
    if blind_spots(arm):
        return {}
    for check in _FATAL_FAULTS:
        if cause := check(arm):
            return {check: cause}
    return {check: cause for check in _FAULTS if (cause := check(arm))}


def _faults_of_either(pair: Pair) -> Iterator[Cause]:
    """A fault that both arms have is named, but they still do the same work."""
    first, second = _faults(pair.a), _faults(pair.b)
    for own, other in ((second, first), (first, second)):
        for check, cause in own.items():
            if cause.harmless and check in other:
                continue  # it may be meant, and is only a fault where one script alone has it
            is_excused = check in other and not (cause.is_fatal or cause.only_explains)
            yield replace(cause, harmless=is_excused and pair.shows_parameters)
