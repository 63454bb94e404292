"""Says what was not compared, and whether that leaves the answer open."""

import re
from collections.abc import Iterator, Sequence

from bench.parity import norms, phrases
from bench.parity.checks import clipping, layer
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Finding, Measured, NotChecked, doubt, real_causes
from bench.parity.in_step import follow
from bench.parity.obstacles import blind_spots

_LIMITS = re.compile(r"clamp|clip|cap|limit|max|min|thresh")
"""A setting of this kind has no effect until a value reaches it."""
_CLAMPS = re.compile(r"clamp|clip|cap(?!acity)")
_EVALUATION = NotChecked("evaluation", "how the models are evaluated or saved")


def gaps(pair: Pair, found: Sequence[Finding]) -> Iterator[NotChecked]:
    for arm in pair.arms:
        if not arm.completed:
            yield doubt("run", f"a run of {arm.label} did not complete")
        if arm.resumed:
            yield doubt("run", f"a launch of {arm.label} resumed from a checkpoint")
    if pair.has_recipes:
        yield from _of_reported_steps(pair)
    elif pair.shows_parameters:
        yield from _of_observed_steps(pair, found)
    elif not (pair.a.probes and pair.b.probes):
        yield doubt("gradients", "there are no probes to compare")
    elif pair.a.recipe or pair.b.recipe:
        yield doubt(
            "gradients",
            "the runner was not watched as a script is, which takes one experiment on one host, so "
            "only the batch size, the learning rate and the precision were compared",
        )
    else:
        yield from (*blind_spots(pair.a), *blind_spots(pair.b))


def gaps_alone(arm: Evidence) -> Iterator[Finding]:
    yield Measured(len(arm.seen.steps), as_written_steps=len(arm.as_written.steps) or None)
    yield NotChecked("gradients", "whatever only a second script could show")
    if not arm.as_written.ended_by_itself:
        yield NotChecked("later_steps", "any later step")


def _of_reported_steps(pair: Pair) -> Iterator[NotChecked]:
    unseen = [a.label for a in pair.arms if a.probes and not norms.checks_clipping(a.probes[0])]
    if unseen:
        yield NotChecked("clipping", f"the clipping of {' and '.join(dict.fromkeys(unseen))}")
    if not (len(pair.a.timed) and len(pair.b.timed)):
        yield NotChecked("later_steps", "any later step, dropout or the scores")
    elif pair.a.shortened or pair.b.shortened:
        yield NotChecked("later_steps", "the rest of the job")


def _of_observed_steps(pair: Pair, found: Sequence[Finding]) -> Iterator[NotChecked]:
    if not pair.ran_as_written:
        yield NotChecked("as_written", "anything with autocast, dropout or torch.compile on")
        yield NotChecked("later_steps", "the gradients of any later step")
        return
    steps, has_ended = follow(pair).steps, all(arm.as_written.ended_by_itself for arm in pair.arms)
    is_whole = has_ended and steps == len(pair.steps)
    if not steps:
        yield NotChecked("as_written", "the gradients as written, which takes scripts seeded alike")
    elif steps < len(pair.steps):
        yield NotChecked("as_written", f"the gradients after step {steps:,}")
    if not has_ended:
        yield NotChecked("later_steps", f"the steps after {len(pair.steps):,}")
    if not (clipping.was_tested(pair.x) and clipping.was_tested(pair.y)):
        yield NotChecked("clipping", "the clipping limits")
    if not is_whole and not real_causes(found):
        yield from _without_effect_so_far(pair)
    yield _EVALUATION


def _without_effect_so_far(pair: Pair) -> Iterator[NotChecked]:
    for each in layer.differing_settings(pair):
        is_a_size = not isinstance(each.x, float) and not _CLAMPS.search(each.key)
        if _LIMITS.search(each.key) and not is_a_size:
            text = f"in {phrases.module(each.module)}, {each.worded(pair)}"
            yield doubt("settings", f"{text}, which has had no effect yet")
            break
    x, y = pair.a.arguments, pair.b.arguments
    own = [word for word in dict.fromkeys([*y, *x]) if (word in x) != (word in y)]
    if own and not any(arm.is_a_runner for arm in pair.arms):
        yield NotChecked(
            "settings",
            f"what the commands' other options ({phrases.listed(own)}) do later, since they have "
            "had no effect yet",
        )
