"""Lists the intermediate arms between two arms, each changing one setting."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bench.errors import BenchError
from bench.jobs.arms import is_safe_to_store
from bench.launch.runner_arm import RunnerArm
from bench.planning.planner import check_batch
from bench.redaction import REDACTED


@dataclass(frozen=True)
class Change:
    setting: str
    old: str
    new: str
    start: RunnerArm
    end: RunnerArm


@dataclass(frozen=True)
class _Edit:
    setting: str
    old: object
    new: object
    apply: Callable[[RunnerArm], RunnerArm]


def changes_between(a: RunnerArm, b: RunnerArm) -> list[Change]:
    """Shared settings change first, under A's stack. Then A's own options return to their
    defaults, the stack changes, and B's own options leave theirs."""
    if a.job.recipe.task != b.job.recipe.task:
        raise BenchError("The arms have different tasks, so there is no way between them.")
    pending = [edit for edit in _edits(a, b) if edit.old != edit.new]
    if not pending:
        raise BenchError(
            f"{a.label} and {b.label} differ in no setting, so there is nothing to explain. "
            "`bench calibrate` measures an arm against itself."
        )
    found, here = list[Change](), a
    while pending:
        # Workers, global batch and micro-batch may divide each other in only one order.
        edit = next((each for each in pending if _can_run(each.apply(here))), None)
        if edit is None:
            raise BenchError(
                f"Changing only one of {', '.join(each.setting for each in pending)} gives a batch "
                "that does not divide. Give both arms a micro_batch that suits both."
            )
        pending.remove(edit)
        old, new = _shown(edit.old), _shown(edit.new)
        label = f"{len(found) + 1}. {edit.setting}={new}"
        there = replace(edit.apply(here), label=label) if pending else b
        found.append(Change(edit.setting, old, new, here, there))
        here = there
    return found


def _edits(a: RunnerArm, b: RunnerArm) -> Iterator[_Edit]:
    for group in ("recipe", "task_settings", "execution", "monitoring"):
        ours, theirs = getattr(a.job, group), getattr(b.job, group)
        for name, key in zip(type(ours).model_fields, ours.names(), strict=True):
            value = getattr(theirs, name)
            yield _Edit(key, getattr(ours, name), value, partial(_set_job, group, name, value))
    yield _Edit("workers", a.workers, b.workers, lambda arm: replace(arm, workers=b.workers))
    yield from _variable_edits(a, b)
    for key in sorted(a.options, key=lambda key: key not in b.options):
        value = b.options.get(key, a.default_options[key])
        yield _Edit(key, a.options[key], value, partial(_set_option, key, value))
    # A's stack may be missing from B's interpreter and B's from A's, so the two change together.
    differ = {"stack": (a.stack, b.stack), "python": (a.environment.python, b.environment.python)}
    differ = {name: pair for name, pair in differ.items() if pair[0] != pair[1]}
    old, new = (" in ".join(pair[side] for pair in differ.values()) for side in (0, 1))
    yield _Edit(" and ".join(differ), old, new, partial(_set_stack, b))
    for key in (key for key in b.options if key not in a.options):
        value = b.options[key]
        yield _Edit(key, b.default_options[key], value, partial(_set_option, key, value))


def _variable_edits(a: RunnerArm, b: RunnerArm) -> Iterator[_Edit]:
    ours, theirs = dict(a.environment.variables), dict(b.environment.variables)
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        old, new = (
            "unset"
            if value is None
            else (value if is_safe_to_store(name, value) else f"{REDACTED}{side}")
            for side, value in enumerate((ours.get(name), theirs.get(name)), 1)
        )
        yield _Edit(f"env.{name}", old, new, partial(_set_variable, name, theirs.get(name)))


def _set_job(group: str, name: str, value: object, arm: RunnerArm) -> RunnerArm:
    return replace(arm, job=arm.job.changed(group, **{name: value}))


def _set_option(key: str, value: Any, arm: RunnerArm) -> RunnerArm:
    return replace(arm, options=arm.options | {key: value})


def _set_variable(name: str, value: str | None, arm: RunnerArm) -> RunnerArm:
    variables = dict(arm.environment.variables) | {name: value}
    kept = tuple(sorted((key, text) for key, text in variables.items() if text is not None))
    return replace(arm, environment=replace(arm.environment, variables=kept))


def _set_stack(b: RunnerArm, arm: RunnerArm) -> RunnerArm:
    return replace(
        b,
        environment=replace(arm.environment, python=b.environment.python),
        workers=arm.workers,
        options={key: arm.options.get(key, value) for key, value in b.default_options.items()},
        job=arm.job,
    )


def _can_run(arm: RunnerArm) -> bool:
    try:
        check_batch(arm.label, arm.job, arm.workers)
    except BenchError:
        return False
    return True


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "all" if value is None else str(value)
