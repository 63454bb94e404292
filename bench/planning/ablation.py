"""The way from one arm to another, one setting at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bench.errors import BenchError
from bench.jobs.arms import REDACTED, is_safe_to_store
from bench.launch.plan import ArmPlan
from bench.planning.planner import check_batch


@dataclass(frozen=True)
class Hop:
    setting: str
    old: str
    new: str
    start: ArmPlan
    end: ArmPlan


@dataclass(frozen=True)
class _Change:
    setting: str
    old: object
    new: object
    apply: Callable[[ArmPlan], ArmPlan]


def walk(a: ArmPlan, b: ArmPlan) -> list[Hop]:
    """What both stacks share changes first, under A's stack. Then A's own options return to their
    defaults, the stack changes, and B's own options leave theirs."""
    if a.job.recipe.task != b.job.recipe.task:
        raise BenchError("The arms have different tasks, so there is no way between them.")
    pending = [change for change in _changes(a, b) if change.old != change.new]
    if not pending:
        raise BenchError(
            f"{a.label} and {b.label} differ in no setting, so there is nothing to explain. "
            "`bench calibrate` measures an arm against itself."
        )
    hops, here = list[Hop](), a
    while pending:
        # Workers, global batch and micro-batch may divide each other in only one order.
        change = next((each for each in pending if _can_run(each.apply(here))), None)
        if change is None:
            raise BenchError(
                f"Changing only one of {', '.join(each.setting for each in pending)} gives a batch "
                "that does not divide. Give both arms a micro_batch that suits both."
            )
        pending.remove(change)
        old, new = _shown(change.old), _shown(change.new)
        label = f"{len(hops) + 1}. {change.setting}={new}"
        there = replace(change.apply(here), label=label) if pending else b
        hops.append(Hop(change.setting, old, new, here, there))
        here = there
    return hops


def _changes(a: ArmPlan, b: ArmPlan) -> Iterator[_Change]:
    for group in ("recipe", "task_settings", "execution", "monitoring"):
        ours, theirs = getattr(a.job, group), getattr(b.job, group)
        for name, key in zip(type(ours).model_fields, ours.names(), strict=True):
            value = getattr(theirs, name)
            yield _Change(key, getattr(ours, name), value, partial(_set_job, group, name, value))
    yield _Change("workers", a.workers, b.workers, lambda arm: replace(arm, workers=b.workers))
    yield from _variable_changes(a, b)
    for key in sorted(a.options, key=lambda key: key not in b.options):
        value = b.options.get(key, a.default_options[key])
        yield _Change(key, a.options[key], value, partial(_set_option, key, value))
    # A's stack may be missing from B's interpreter and B's from A's, so the two change together.
    differ = {"stack": (a.stack, b.stack), "python": (a.environment.python, b.environment.python)}
    differ = {name: pair for name, pair in differ.items() if pair[0] != pair[1]}
    old, new = (" in ".join(pair[side] for pair in differ.values()) for side in (0, 1))
    yield _Change(" and ".join(differ), old, new, partial(_set_stack, b))
    for key in (key for key in b.options if key not in a.options):
        value = b.options[key]
        yield _Change(key, b.default_options[key], value, partial(_set_option, key, value))


def _variable_changes(a: ArmPlan, b: ArmPlan) -> Iterator[_Change]:
    ours, theirs = dict(a.environment.variables), dict(b.environment.variables)
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        old, new = (
            "unset"
            if value is None
            else (value if is_safe_to_store(name, value) else f"{REDACTED}{side}")
            for side, value in enumerate((ours.get(name), theirs.get(name)), 1)
        )
        yield _Change(f"env.{name}", old, new, partial(_set_variable, name, theirs.get(name)))


def _set_job(group: str, name: str, value: object, arm: ArmPlan) -> ArmPlan:
    keys = getattr(arm.job, group).model_copy(update={name: value})
    return replace(arm, job=replace(arm.job, **{group: keys}))


def _set_option(key: str, value: Any, arm: ArmPlan) -> ArmPlan:
    return replace(arm, options=arm.options | {key: value})


def _set_variable(name: str, value: str | None, arm: ArmPlan) -> ArmPlan:
    variables = dict(arm.environment.variables) | {name: value}
    kept = tuple(sorted((key, text) for key, text in variables.items() if text is not None))
    return replace(arm, environment=replace(arm.environment, variables=kept))


def _set_stack(b: ArmPlan, arm: ArmPlan) -> ArmPlan:
    return replace(
        b,
        environment=replace(arm.environment, python=b.environment.python),
        workers=arm.workers,
        options={key: arm.options.get(key, value) for key, value in b.default_options.items()},
        job=arm.job,
    )


def _can_run(arm: ArmPlan) -> bool:
    try:
        check_batch(arm.label, arm.job, arm.workers)
    except BenchError:
        return False
    return True


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "all" if value is None else str(value)
