"""What training keeps beside the parameters: buffers, averages and the optimizer's counters."""

import math
from collections.abc import Iterator, Sequence

from bench import units
from bench.parity import phrases
from bench.parity.checks import layer
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Finding, NotChecked, real_causes
from bench.parity.in_step import follow
from bench.parity.sketches import relative_gap


def blank_steps(arm: Evidence) -> Cause | None:
    if not (arm.seen.blank_steps and arm.seen.as_written):
        return None
    return Cause(
        "state",
        f"The optimizer of {arm.label} has counted {units.count(arm.seen.blank_steps, 'step')} "
        "before its first gradient, so Adam's bias correction is off and its first updates are "
        "too small. Drop the dummy step or broadcast_optimizer_state, or call "
        "optimizer.state.clear() after it.",
        step=1,
    )


def counters(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    both_count = all(any(step.counter for step in arm.as_written.steps) for arm in pair.arms)
    if real_causes(found) or not both_count or any(arm.skipped_a_step for arm in pair.arms):
        return
    for number, x, y in pair.steps:
        if (x.counter or 0) != (y.counter or 0):
            yield Cause(
                "state",
                f"Before step {number}, the optimizer of {pair.b.label} has counted "
                f"{units.count(y.counter or 0, 'step')}, and that of {pair.a.label} "
                f"{x.counter or 0}. Check whether it is made anew, or its state is cleared or "
                "loaded.",
                step=number,
            )
            return


def replaced_weights(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Finds weights that only one script changes after their update, and only now and then."""
    x, y = (
        [n for n, s in enumerate(arm.as_written.steps, 1) if s.weights_replaced]
        for arm in pair.arms
    )
    arm, steps = (pair.a, x) if x else (pair.b, y)
    if not real_causes(found) and bool(x) != bool(y) and 2 < steps[0] <= len(pair.steps):
        yield Cause(
            "state",
            f"Before step {steps[0]}, something other than the optimizer changes the weights of "
            f"{arm.label}. If averaged or saved weights are loaded there, check that the trained "
            "ones were copied first and are put back.",
            step=steps[0],
        )


def buffers(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Compares what the first aligned step added to running statistics and the like."""
    if real_causes(found):
        return
    x, y = pair.x.buffer_changes, pair.y.buffer_changes
    is_aligned = not any(isinstance(each, NotChecked) and each.is_a_doubt for each in found)
    is_aligned &= pair.has_one_layout and pair.x.steps[0].inputs == pair.y.steps[0].inputs
    for name in (name for name in x if name in y and is_aligned):
        # A mean that is zero but for rounding has no relative error.
        is_tiny = max(x[name][0], y[name][0]) < (1e-6 if pair.exact else 1e-3)
        if not is_tiny and (gap := relative_gap(x[name], y[name])) > (0.01 if pair.exact else 0.35):
            yield Cause(
                "state",
                f"What the same step adds to the buffer {name} is {phrases.apart(gap)} in "
                f"{pair.b.label} and {pair.a.label}. "
                f"{layer.settings_of(pair, name.rpartition('.')[0])}",
                name,
                step=1,
            )
            return
    for each in layer.differing_settings(pair):
        if each.key in ("momentum", "track_running_stats") and each.module != "config":
            text = f"The running statistics of {phrases.module(each.module)} differ: "
            text += f"its {each.worded(pair)}."
            yield Cause("state", text, each.module, step=1)
            return


def averages(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """An average's decay shows in how far it lags behind the weights, whatever the seed."""
    looks = [step for step in pair.steps if None not in (step.x.averages, step.y.averages)]
    if real_causes(found) or not looks:
        return
    a, b = pair.a.label, pair.b.label
    first_has, second_has = [s for s in looks if s.x.averages], [s for s in looks if s.y.averages]
    if len(first_has + second_has) > 1 and not (first_has and second_has):
        number = (first_has + second_has)[0].number
        yield Cause(
            "state",
            f"Only {a if first_has else b} keeps a moving average of its weights. If the other is "
            "meant to, check that its average is a copy, is updated, and is kept in fp32.",
            step=number,
        )
        return
    number, x, y = looks[-1]
    if x.averages and y.averages and bool(x.forgotten_buffer) != bool(y.forgotten_buffer):
        name = x.forgotten_buffer or y.forgotten_buffer
        text = f"The averaged model of {a if x.forgotten_buffer else b} keeps the first value of "
        yield Cause("state", f"{text}{name}. Copy or average the buffers too.", name, number)
        return
    in_step = follow(pair)
    for number, x, y in reversed(looks):
        if not (x.averages and y.averages):
            continue
        first, second = x.averages[0], y.averages[0]
        tolerance = 0.35 if number > in_step.steps else 0.02 if first > 0.01 else 0.1
        if not math.isclose(first, second, rel_tol=tolerance):
            yield Cause(
                "state",
                f"By step {number}, the average of the weights has come {second:.2%} of their way "
                f"in {b}, and {first:.2%} in {a}. Check its decay, and how often it is updated.",
                step=number,
            )
            return
