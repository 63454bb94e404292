"""Decides whether a script is given the first script's samples, and whether that has worked."""

import math

from bench.parity.evidence import BLIND_SPOTS, UNCHOSEN_ROWS
from bench.parity.sketches import length
from bench.wire.as_written import Place
from bench.wire.observed import Observation, ObservedStep


def places_to_replay(first: Observation, own: Observation) -> list[Place]:
    """Says where to try, if anywhere.

    Rows that are chosen by their index go through all of a script's own preparation, and so test
    more than a replay can. So do the same samples that two scripts happen to choose.
    """
    obstacles, steps = {*first.obstacles, *own.obstacles}, _steps(first, own)
    is_packed = first.has_packed_rows or own.has_packed_rows
    lengths = {seen.rows.dataset_rows if seen.rows else None for seen in (first, own)}
    is_needed = UNCHOSEN_ROWS & obstacles or (is_packed and len(lengths) > 1)
    if BLIND_SPOTS & obstacles or not is_needed:
        return []
    if have_same_samples(first, own) or all(x.inputs == y.inputs for x, y in steps):
        return []
    counted = steps if is_packed else steps[:1]
    fewer, more = sorted(sum(len(each[side].samples) for each in counted) for side in (0, 1))
    if not fewer or more > (1.5 * fewer if is_packed else fewer):  # their steps differ anyway
        return []
    return ["model"] if "no_loader" in obstacles else ["loader", "model"]


def have_same_samples(first: Observation, own: Observation, place: Place = "model") -> bool:
    """Two loaders' batches may look alike and mean other things, which the labels would show."""
    return all(
        x.samples
        and sorted(x.samples) == sorted(y.samples)
        and (place == "model" or x.labels == y.labels)
        for x, y in _steps(first, own)
    )


def have_other_inputs(first: Observation, own: Observation) -> bool:
    """Without a loader, each aligned step after the first is drawn from one seed in all scripts."""
    steps = [(x, y) for x, y in _steps(first, own) if x.labels == y.labels]
    is_telling = len({x.labels for x, _ in steps}) >= 2
    same = sum(len({*x.samples} & {*y.samples}) for x, y in steps)
    return is_telling and same < 0.7 * sum(len({*x.samples}) for x, _ in steps)


def count_factors(first: Observation, own: Observation, replayed: Observation) -> list[float]:
    """A script may count a step's targets before its model is called, and so divide the loss of
    replayed samples by the wrong number. Returns what undoes that, if its gradient shows it."""
    counts = [[_targets(step) for step in _every_step(seen)] for seen in (own, replayed)]
    factors = [x / y for x, y in zip(*counts, strict=False) if x and y]
    if not replayed.replayed or replayed.replayed.place != "model" or len(factors) < len(counts[1]):
        return []
    for (x, y), factor in zip(_steps(first, replayed), factors, strict=False):
        if factor != 1:
            ratio = length(x.gradients) / (length(y.gradients) or math.nan)
            return factors if abs(ratio - factor) < abs(ratio - 1) else []
    return []


def _steps(first: Observation, own: Observation) -> list[tuple[ObservedStep, ObservedStep]]:
    return list(zip(first.steps, own.steps, strict=False))


def _every_step(seen: Observation) -> list[ObservedStep]:
    return [*seen.steps, *(each.step for each in (seen.stirred, seen.by_layer) if each)]


def _targets(step: ObservedStep) -> float:
    return sum(terms[0] for terms in step.loss_terms)
