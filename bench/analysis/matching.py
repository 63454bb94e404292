"""Decides which new runs are compared with which old ones in `bench compare OLD NEW`."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from bench.analysis.arms import ArmRuns, experiments
from bench.analysis.comparison import Comparison
from bench.analysis.notes import Note
from bench.analysis.pairing import compare_unpaired
from bench.analysis.summary import Result, work
from bench.analysis.verdicts import Rules
from bench.errors import BenchError


@dataclass(eq=False)
class _Pool:
    """One side's experiments of one arm that agree in job, machine, mode, recipe and settings."""

    example: Result
    arms: list[ArmRuns] = field(default_factory=list)

    @property
    def job(self) -> str:
        return self.example.record.job

    @property
    def place(self) -> dict[str, Any]:
        return {"machine": self.example.setup.machine, "mode": self.example.record.mode}

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {key: value for key, value in work(self.example.record).items() if key != "seed"}

    @property
    def settings(self) -> dict[str, Any]:
        record = self.example.record
        variables = {f"env.{name}": value for name, value in record.env.items()}
        own = {"stack": record.stack, "workers": record.workers}
        return own | record.execution | record.options | variables

    @cached_property
    def values(self) -> dict[str, Any]:
        return self.place | self.recipe | self.settings


@dataclass
class _Arm:
    """Everything that one side, old or new, has under one label."""

    pools: list[_Pool] = field(default_factory=list)
    """The pool with the latest experiment comes last."""
    never_ran: dict[str, ArmRuns] = field(default_factory=dict)
    """For each job, the empty arm of an experiment in which this arm has no run."""

    @property
    def jobs(self) -> list[str]:
        return list(dict.fromkeys([*(pool.job for pool in self.pools), *self.never_ran]))

    def runs_of(self, job: str) -> list[ArmRuns]:
        """Gives the runs of the job's latest pool, if there is one."""
        return next((pool.arms for pool in reversed(self.pools) if pool.job == job), [])


def compare_sets(old: Sequence[Result], new: Sequence[Result], rules: Rules) -> list[Comparison]:
    """Judges every job and arm that both sides have, and names the rest in the notes. A run that
    both sides hold counts only for the smaller side."""
    shared = {run.record.id for run in old} & {run.record.id for run in new}
    if len(shared) < len(old):
        old = [run for run in old if run.record.id not in shared]
    elif len(shared) < len(new):
        new = [run for run in new if run.record.id not in shared]
    before, after = _arms_by_label(old), _arms_by_label(new)
    jobs = {run.record.job for run in old} & {run.record.job for run in new}
    comparisons: list[Comparison] = []
    unmatched = defaultdict(list)
    for label in before | after:
        arms = before.get(label, _Arm()), after.get(label, _Arm())
        judged, notes = _compare_label(label, *arms, jobs, rules)
        unmatched[len(comparisons) if judged else 0].extend(notes)
        comparisons += judged
    return [
        replace(comparison, matching_notes=[*comparison.matching_notes, *unmatched[number]])
        for number, comparison in enumerate(comparisons)
    ]


def _arms_by_label(results: Sequence[Result]) -> dict[str, _Arm]:
    arms: dict[str, _Arm] = defaultdict(_Arm)
    pools: dict[str, _Pool] = {}
    for experiment in experiments(results):
        for label, runs in experiment.arms.items():
            arm = arms[label]
            if not runs.runs:
                arm.never_ran[experiment.runs[0].record.job] = runs
                continue
            own = _Pool(runs.runs[0])
            pool = pools.setdefault(json.dumps([label, own.job, own.values], sort_keys=True), own)
            pool.arms.append(runs)
            arm.pools = [*(other for other in arm.pools if other is not pool), pool]
    return dict(arms)


def _compare_label(
    label: str, old: _Arm, new: _Arm, shared_jobs: Collection[str], rules: Rules
) -> tuple[list[Comparison], list[Note]]:
    """Gives the comparisons of one label, and notes on the experiments that are in none."""
    pools = [*old.pools, *new.pools]
    matches = _match(old.pools, new.pools, bool(shared_jobs), rules.allowed)
    comparisons = [
        replace(_compare_pools(label, matches[pool], pool, new, rules), scope=_name(pool, pools))
        for pool in new.pools
        if pool in matches
    ]
    used = {*matches, *matches.values()}
    # A gate must not pass because an arm has vanished. A whole job may be left out, though.
    for job in old.jobs:
        expected = job in shared_jobs or not new.jobs or not (shared_jobs or matches)
        if expected and not any(pool.job == job for pool in used):
            sides = old.runs_of(job), new.runs_of(job)
            comparisons.append(replace(compare_unpaired((label, label), *sides, rules), scope=job))
            used |= {pool for pool in pools if any(pool.arms is side for side in sides)}
    if len(comparisons) == 1:
        comparisons = [replace(comparisons[0], scope=None)]
    notes = []
    for side, arm in (("OLD", old), ("NEW", new)):
        if rest := [pool for pool in arm.pools if pool not in used]:
            count, names = sum(len(pool.arms) for pool in rest), [_name(p, pools) for p in rest]
            figures = {"count": count, "label": label, "side": side, "names": names}
            notes.append(Note.of("experiments_left_out", **figures))
    return comparisons, notes


def _match(
    old: Sequence[_Pool], new: Sequence[_Pool], by_job: bool, allowed: Collection[str]
) -> dict[_Pool, _Pool]:
    """Maps each new pool that can be judged to the old pool to judge it against. `by_job` is false
    if the sides share no job name, and then the recipe alone identifies a job."""

    def same_job(a: _Pool, b: _Pool) -> bool:
        return a.job == b.job or not by_job

    def same_work(a: _Pool, b: _Pool) -> bool:
        # As for parity, a key that one release did not store is no difference.
        changed = _differing([a.recipe, b.recipe]) & a.recipe.keys() & b.recipe.keys()
        return same_job(a, b) and changed <= set(allowed)

    def is_spare(a: _Pool, b: _Pool) -> bool:
        """Whether the old pool `a` is still unmatched, and could stand against `b`."""
        excused = {"machine"} & set(allowed)
        return a not in matches.values() and _differing([a.place, b.place]) <= excused

    matches = {b: a for b in new for a in old if a.job == b.job and a.values == b.values}
    # A setting has changed. A job's latest runs are always judged, and its earlier ones if OLD
    # has a pool to spare for them.
    for pool in reversed(new):
        options = [each for each in old if same_work(each, pool)]
        latest = pool is [each for each in new if same_work(each, pool)][-1]
        options = [each for each in options if is_spare(each, pool)] or (options if latest else [])
        if options and pool not in matches:
            matches[pool] = _nearest(options, pool)
    # The recipe has changed, so that nothing else of the job matches. Parity will say how.
    for pool in reversed(new):
        options = [each for each in old if same_job(each, pool)]
        if options and not any(same_job(each, pool) for each in matches):
            matches[pool] = _nearest(options, pool)
    return matches


def _nearest(options: Sequence[_Pool], wanted: _Pool) -> _Pool:
    """Picks the latest pool that differs least: in machine and mode first, then in recipe."""
    parts = [attrgetter(name) for name in ("place", "recipe", "settings")]
    return min(options[::-1], key=lambda p: [len(_differing([of(p), of(wanted)])) for of in parts])


def _differing(tables: Iterable[dict[str, Any]]) -> set[str]:
    first, *others = tables
    return {key for other in others for key in first | other if first.get(key) != other.get(key)}


def _name(pool: _Pool, pools: Sequence[_Pool]) -> str:
    """Names a pool by its job, and by the values in which the pools of that job differ."""
    rivals = [each for each in pools if each.job == pool.job]

    def shown(key: str) -> str:
        value, record = pool.values.get(key), pool.example.record
        if key not in record.contents or key not in record.recipe:
            return "unset" if value is None else str(value)
        # A model or a file is compared by its digest, which is shown only where names coincide.
        name = record.recipe[key]
        alike = [each for each in rivals if each.example.record.recipe.get(key) == name]
        ambiguous = any(each.values.get(key) != value for each in alike)
        return f"{name}@{str(value)[:8]}" if ambiguous else str(name)

    keys = sorted(_differing(each.values for each in rivals))
    values = ", ".join(f"{key}={shown(key)}" for key in keys)
    return pool.job + (f" ({values})" if values else "")


def _compare_pools(label: str, old: _Pool, new: _Pool, arm: _Arm, rules: Rules) -> Comparison:
    (old_machine, old_mode), (new_machine, new_mode) = old.place.values(), new.place.values()
    if old_mode != new_mode:
        raise BenchError(
            f"The old runs of {label} are {old_mode} and the new ones {new_mode}, and step times "
            f"of different modes cannot be compared. Run the new ones with --mode {old_mode}."
        )
    notes = []
    if old_machine != new_machine:
        if "machine" not in rules.allowed:
            raise BenchError(
                f"The machines differ: {old_machine}; against {new_machine}. To compare them all "
                "the same, pass --allow machine."
            )
        notes.append(Note.of("other_machine", old=old_machine, new=new_machine))
    missing = [arm.never_ran[new.job]] if new.job in arm.never_ran else []
    comparison = compare_unpaired((label, label), old.arms, [*new.arms, *missing], rules)
    return replace(comparison, matching_notes=notes)
