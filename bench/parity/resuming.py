"""Holds a resumed run against the unbroken one, and names what its checkpoint did not restore."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bench import units
from bench.parity import phrases
from bench.parity.findings import Cause, Finding, Measured, NotChecked, Parity, doubt
from bench.parity.sketches import relative_gap
from bench.wire.resuming import Sketch, TrainingState

_EXACT = 1e-6
"""What is loaded from a file is equal to the last bit, and a sketch has seven digits."""
_UPDATE_ROUNDING = 1e-5
_ROUNDING = 1e-4
_FEW_STEPS = 8
_GROWTH = 50
_DRIFTED = 5e-3
"""From this gap between the gradients on, a fault could no longer be told from rounding."""


class Step(NamedTuple):
    ranks: Sequence[TrainingState]
    loss: float

    @property
    def first(self) -> TrainingState:
        return self.ranks[0]

    @property
    def rows(self) -> list[int]:
        return sorted(row for rank in self.ranks for row in rank.rows)


@dataclass(frozen=True)
class Training:
    steps: Sequence[Step]
    ended_by_itself: bool = False


@dataclass(frozen=True)
class Checkpoint:
    next_step: int
    """The step that a resumed run should begin with."""
    has_optimizer: bool


class _Pair(NamedTuple):
    number: int
    unbroken: Step
    resumed: Step


def nothing_saved(unbroken: Training) -> Parity:
    steps = units.count(len(unbroken.steps), "step")
    text = (
        f"it wrote no checkpoint in the {steps} that there was time for. Make it save sooner, or "
        "raise --budget or max_steps"
    )
    if unbroken.ended_by_itself:
        text = f"it wrote no checkpoint before the last of its {steps}. Make it save sooner"
    return Parity.of([doubt("run", text)])


def judge(unbroken: Training, checkpoint: Checkpoint, resumed: Training) -> Parity:
    start = _start_of(resumed, unbroken, checkpoint)
    following = zip(unbroken.steps[start - 1 :], resumed.steps, strict=False)
    pairs = [_Pair(number, *each) for number, each in enumerate(following, start)]
    lost = [*_weights(pairs[0], unbroken), *_optimizer(pairs[0], checkpoint)]
    lost += [*_schedule(pairs), *_settings(pairs), *_loss_scale(pairs), *_random_state(pairs)]
    lost += _position(pairs, unbroken, has_other_causes=bool(lost))
    found: list[Finding] = [*lost] or [*_effects(pairs), *_length(pairs, unbroken, resumed)]
    found += [
        Measured(as_written_steps=len(pairs)),
        NotChecked("later_steps", f"the steps and checkpoints after step {pairs[-1].number}"),
        NotChecked("evaluation", "what does not reach the gradients, such as averaged weights"),
    ]
    if not any(pair.unbroken.rows for pair in pairs):
        found.append(NotChecked("samples", "the rows themselves, which could not be seen"))
    return Parity.of(found)


def has_begun_anew(unbroken: Training, checkpoint: Checkpoint, resumed: Training) -> bool:
    """Whether it has loaded nothing, perhaps because it waits for another file than this one."""
    saved = unbroken.steps[_start_of(resumed, unbroken, checkpoint) - 1].first
    loaded = resumed.steps[0].first
    return bool(_apart(saved.weights, loaded.weights)) and not loaded.moments[0]


def _start_of(resumed: Training, unbroken: Training, checkpoint: Checkpoint) -> int:
    """A file that is written in the background holds an earlier step's weights."""
    for number in range(checkpoint.next_step, 1, -1):
        if not _apart(unbroken.steps[number - 1].first.weights, resumed.steps[0].first.weights):
            return number
    return checkpoint.next_step


def _apart(a: Mapping[str, Sketch], b: Mapping[str, Sketch], limit: float = _EXACT) -> list[str]:
    return [name for name in a if name not in b or not relative_gap(a[name], b[name]) <= limit]


def _weights(pair: _Pair, unbroken: Training) -> Iterator[Cause]:
    saved, loaded = pair.unbroken.first.weights, pair.resumed.first.weights
    if not (names := _apart(saved, loaded)):
        return
    detail = f"{len(names)} of {len(saved)} parameters are not as they were saved, first {names[0]}"
    hint = "Check that it finds its checkpoint, or give the command that does with --resume-with."
    gap = max(relative_gap(saved[name], loaded.get(name, [0.0] * 3)) for name in names)
    if not _apart(unbroken.steps[0].first.weights, loaded):
        detail = "it starts from its initial weights again"
    elif len(names) < len(saved) / 2:
        hint = "Check what is left out of the checkpoint, or loaded with strict=False."
    elif gap < 0.02:
        hint = f"They are at most {phrases.apart(gap)}, so check the precision of the checkpoint."
    text = f"The weights are not restored: {detail}. {hint}"
    yield Cause("initial_weights", text, names[0], pair.number)


def _optimizer(pair: _Pair, checkpoint: Checkpoint) -> Iterator[Cause]:
    both = list(zip(pair.unbroken.ranks, pair.resumed.ranks, strict=False))
    if len(pair.unbroken.ranks) != len(pair.resumed.ranks):
        both = both[:1]
    saved, loaded = pair.unbroken.first, pair.resumed.first
    gap = max(relative_gap(a.moments, b.moments) for a, b in both)
    if saved.moments[0] and not loaded.moments[0]:
        detail = "its running averages start from nothing"
    elif not gap <= _EXACT:
        detail = f"its running averages are {phrases.apart(gap)}"
    elif saved.counters != loaded.counters:
        detail = f"it has counted {loaded.counters[0] or 0} steps, against {saved.counters[0]}"
    else:
        return
    hint = "Check that its state is loaded, on every rank, and that no new one is made afterwards."
    if not checkpoint.has_optimizer:
        hint = "No checkpoint that the script wrote in this time has its state_dict()."
    yield Cause("state", f"The optimizer is not restored: {detail}. {hint}", step=pair.number)


def _schedule(pairs: Sequence[_Pair]) -> Iterator[Cause]:
    for pair in pairs:
        saved, loaded = pair.unbroken.first.learning_rates, pair.resumed.first.learning_rates
        is_close = partial(math.isclose, rel_tol=_EXACT, abs_tol=1e-15)
        if len(saved) != len(loaded) or not all(map(is_close, saved, loaded)):
            rates = (" and ".join(f"{rate:.6g}" for rate in each) for each in (loaded, saved))
            text = (
                f"The schedule is not restored: in step {pair.number} the learning rate is "
                f"{' and should be '.join(rates)}. Save and load the scheduler's state too."
            )
            yield Cause("learning_rate", text, step=pair.number)
            return


def _settings(pairs: Sequence[_Pair]) -> Iterator[Cause]:
    for number, unbroken, resumed in pairs:
        for saved, loaded in zip(unbroken.first.settings, resumed.first.settings, strict=False):
            for key in (key for key in saved if key != "lr" and saved[key] != loaded.get(key)):
                text = (
                    f"The schedule of the optimizer's {key} is not restored: in step {number} it "
                    f"is {loaded.get(key)}, against {saved[key]}."
                )
                yield Cause("optimizer", text, key, number)
                return


def _loss_scale(pairs: Sequence[_Pair]) -> Iterator[Cause]:
    """Other causes move the later steps' scale too, so only the first step counts."""
    number, unbroken, resumed = pairs[0]
    if (saved := unbroken.first.loss_scale) != (loaded := resumed.first.loss_scale):
        text = f"The loss scaler is not restored: its scale is {loaded}, against {saved}."
        yield Cause("state", f"{text} Save and load its state_dict() too.", step=number)


def _position(
    pairs: Sequence[_Pair], unbroken: Training, has_other_causes: bool
) -> Iterator[Cause]:
    if not (pair := next((x for x in pairs if x.unbroken.rows != x.resumed.rows), None)):
        return
    rows = pair.resumed.rows
    same = [number for number, step in enumerate(unbroken.steps, 1) if step.rows == rows]
    detail = (
        "has other inputs than without the break. Restore the sampler's epoch, the batches "
        "already used, and the random state that shuffles or augments them"
    )
    if same:
        number = max((each for each in same if each < pair.number), default=same[0])
        detail = f"has the rows of step {number}. Restore the epoch, and skip the used batches"
    elif set(rows) & set(pair.unbroken.rows):
        if has_other_causes:
            return  # some inputs are computed, as a GAN's are, and follow from the weights
        if pair is pairs[0]:
            text = (
                f"Step {pair.number} has only a part of its rows. Save between two updates, since "
                "the gradients that have been accumulated so far are lost."
            )
            yield Cause("samples", text, step=pair.number)
            return
    text = f"The position in the data is not restored: step {pair.number} {detail}."
    yield Cause("sample_order", text, step=pair.number)


def _random_state(pairs: Sequence[_Pair]) -> Iterator[Cause]:
    for pair in pairs:
        both = enumerate(zip(pair.unbroken.ranks, pair.resumed.ranks, strict=False))
        if ranks := [rank for rank, (a, b) in both if a.draws != b.draws]:
            on = f" on rank {ranks[0]}" if len(ranks) < len(pair.resumed.ranks) else ""
            text = (
                f"The random state is not restored{on}: in step {pair.number} the model draws "
                "other numbers, as for dropout. Save each rank's generators, and load them last: "
                "starting a DataLoader draws from them too."
            )
            yield Cause("randomness", text, step=pair.number)
            return
        if pair.unbroken.rows != pair.resumed.rows:
            return  # inputs of another size use the generator up at another pace


def _effects(pairs: Sequence[_Pair]) -> Iterator[Finding]:
    """Looks for the traces of any other state, for as long as rounding could not have left them."""
    worst = 0.0
    for pair in pairs:
        number, unbroken, resumed = pair
        gap = relative_gap(unbroken.first.gradient, resumed.first.gradient)
        limit = max(_ROUNDING, _GROWTH * worst)
        if cause := None if worst else _after_equal_gradients(pair):
            yield cause
            return
        if not math.isclose(unbroken.loss, resumed.loss, rel_tol=limit, abs_tol=1e-9):
            yield _other_loss(pair, pairs[:2])
            return
        if math.isfinite(unbroken.first.gradient[0]) and not gap <= limit:
            text = f"in step {number} the losses agree, but the gradients are {phrases.apart(gap)}"
            yield doubt("gradients", f"{text}, from a lost state or from kernels that vary")
            return
        if (worst := max(worst, gap)) > _DRIFTED:
            text = f"the gradients after step {number}, by when they have drifted apart"
            # So quick a drift may as well come from a small lost state.
            yield NotChecked("as_written", text, is_a_doubt=number - pairs[0].number < _FEW_STEPS)
            return


def _after_equal_gradients(pair: _Pair) -> Cause | None:
    number, unbroken, resumed = pair
    for saved, loaded in zip(unbroken.ranks, resumed.ranks, strict=False):
        if names := _apart(saved.weights, loaded.weights, _UPDATE_ROUNDING):
            text = (
                f"Something that moves the weights is not restored: {names[0]} differs by step "
                f"{number}, after equal gradients. Check what depends on the step count."
            )
            return Cause("unexplained", text, names[0], number)
        if names := _apart(saved.buffers, loaded.buffers):
            text = f"The buffers are not restored: after step {number}, {names[0]} differs."
            return Cause("state", f"{text} Save the model's whole state_dict().", names[0], number)
    return None


def _other_loss(pair: _Pair, first_two: Sequence[_Pair]) -> Cause:
    number, unbroken, resumed = pair
    losses = f"in step {number} the loss is {resumed.loss:.6g}, against {unbroken.loss:.6g}"
    before, after = (each.unbroken.first.generators for each in (first_two[0], first_two[-1]))
    for name, state in unbroken.first.generators.items():
        if before.get(name) != after.get(name) and resumed.first.generators.get(name) != state:
            text = f"The random state of {name}, which the loop uses, is not restored"
            return Cause("randomness", f"{text}: {losses}.", step=number)
    text = (
        f"Something else is not restored: {losses}, with the same optimizer, rates and inputs. "
        "Check frozen or averaged weights, your own generators, and what depends on the step count."
    )
    return Cause("unexplained", text, step=number)


def _length(pairs: Sequence[_Pair], unbroken: Training, resumed: Training) -> Iterator[Cause]:
    last, wanted = pairs[0].number - 1 + len(resumed.steps), len(unbroken.steps)
    if resumed.ended_by_itself and last < wanted:
        detail = f"it ends after step {last}, while the unbroken run goes on"
    elif unbroken.ended_by_itself and last > wanted:
        detail = f"it goes on after step {wanted}, with which the unbroken run ends"
    else:
        return
    yield Cause("samples", f"The count of steps is not restored: {detail}.", step=min(last, wanted))
