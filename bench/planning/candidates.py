"""Turns an arm that is to be tuned, and changes to its settings, into arms to run and to paste."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bench.analysis.remedies import BY_KEY
from bench.errors import BenchError, suggest
from bench.job_keys import Execution
from bench.jobs.arms import JOB_PREFIX, Arm, parse_arm
from bench.launch.arm import Plan, PlannedArm
from bench.launch.runner_arm import RunnerArm
from bench.planning import moves
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.store.tuning import REMEDY_OFF, Changes, Suggestion


@dataclass(frozen=True)
class Template:
    """An arm as it was typed, in which each {KEY} of --vary is still to be filled in."""

    text: str
    """It has no secrets, which only `arm` holds."""
    arm: Arm
    variations: moves.Variations

    @property
    def placeholders(self) -> Changes:
        """Each with its first value, which is the starting point."""
        typed = " ".join(map(str, [*self.arm.settings.values(), *self.arm.env.values()]))
        first = {key: value for choice in self.variations for key, value in choice[0].items()}
        return {key: value for key, value in first.items() if f"{{{key}}}" in typed}

    def written(self, changes: Changes) -> str:
        added = [f"{k}={v}" for k, v in changes.items() if k not in self.placeholders]
        text = self._filled(self.text, changes).strip().rstrip(",:")
        return text + (("," if ":" in text else ":") + ",".join(added) if added else "")

    def with_changes(self, changes: Changes, label: str) -> Arm:
        arm = parse_arm(self.written(changes))
        secrets = {name: self._filled(value, changes) for name, value in self.arm.env.items()}
        return replace(arm, label=label, env={**arm.env, **secrets})

    def _filled(self, text: str, changes: Changes) -> str:
        values = {key: changes.get(key, first) for key, first in self.placeholders.items()}
        return re.sub(r"\{([^{}]+)\}", lambda found: values.get(found[1], found[0]), text)


@dataclass
class Candidates:
    """Everything that one arm could become."""

    template: Template
    start: PlannedArm
    request: Request
    plan: Plan
    allowed: Sequence[str]
    origin: Changes = field(init=False)
    """The starting point's value of each setting."""
    named: list[moves.Choice] = field(init=False)
    """The part of --vary that applies to this arm."""

    def __post_init__(self) -> None:
        self.origin = self.template.placeholders
        if isinstance(self.start, RunnerArm):
            self.origin = moves.settings_of(self.start) | self.origin
        self.named = [
            [{key: changes[key] for key in keys} for changes in choice]
            for choice in self.template.variations
            if (keys := list(filter(self._can_vary, choice[0])))
        ]
        if self.takes_remedies:
            self.origin = dict.fromkeys(BY_KEY.keys() - self._fixed, REMEDY_OFF)

    @property
    def takes_remedies(self) -> bool:
        return self.start.is_paced and not self.start.trains_the_job and not self.named

    def _can_vary(self, key: str) -> bool:
        if key in self.template.placeholders:
            return True
        is_setting = key in self.origin or key.startswith("env.")
        return self.start.trains_the_job and is_setting and key not in self._fixed

    @property
    def _fixed(self) -> set[str]:
        arm = self.template.arm
        keys = {key.removeprefix(JOB_PREFIX) for key in arm.settings}
        return {*keys, *arm.settings, *(f"env.{name}" for name in arm.env)}

    def moves(self, suggestions: Sequence[Suggestion] = ()) -> list[moves.Move]:
        if self.takes_remedies:
            return moves.remedy_moves([each for each in suggestions if each.key in self.origin])
        if not isinstance(self.start, RunnerArm):
            return moves.script_moves(self.named)
        free = {k: v for k, v in moves.usual_settings(self.start).items() if k not in self._fixed}
        usual = self.planned(free, self.start.label)
        assert isinstance(usual, RunnerArm)
        return moves.runner_moves(usual, self.plan.host, self._fixed, self.named, self.allowed)

    def pinned(self, changes: Changes) -> Changes:
        """What `auto` chose for the starting point stays, whatever else changes."""
        draft = self.request.job or None
        given = {key: each.value for key, each in draft.settings.items()} if draft else {}
        size = {**given, **self.request.overrides}.get("micro_batch", "auto")
        free = size == "auto" and "micro_batch" in self.origin.keys() - self._fixed
        return {"micro_batch": self.origin["micro_batch"]} | changes if free else changes

    def planned(self, changes: Changes, label: str) -> PlannedArm:
        """Raises BenchError if these settings cannot run together."""
        threads = {k: self.origin[k] for k in {"threads"} & self.origin.keys() - self._fixed}
        arm = self.template.with_changes(threads | self.pinned(changes), label)
        shared = self.request if self.start.trains_the_job else self._without_the_job()
        return make_plan(replace(shared, arms=[arm], is_trial=True)).arms[0]

    def _without_the_job(self) -> Request:
        kept = {k: v for k, v in self.request.overrides.items() if k in self.start.shared_keys}
        return replace(self.request, job=None, workers=None, overrides=kept)


def check_variations(variations: moves.Variations, all_candidates: Sequence[Candidates]) -> None:
    """Refuses a --vary that no arm can use, before any time is spent."""
    for choice in variations:
        for key in choice[0]:
            if not any(key in own[0] for each in all_candidates for own in each.named):
                if not any(each.start.trains_the_job for each in all_candidates):
                    raise BenchError(
                        f"--vary {key}: the command has no {{{key}}}. Write that where the value "
                        "goes, or drop --vary to have bench try its own remedies."
                    )
                settings = (key for x in all_candidates if not x.takes_remedies for key in x.origin)
                known = set(settings) or set(Execution.names())
                fix = "Leave it off the arm." if key in known else suggest(key, known)
                raise BenchError(
                    f"--vary {key}: no arm has {{{key}}}, or a free setting of that name which "
                    f"leaves the work as it is. {fix}"
                )
        for number, changes in enumerate(choice):
            takers = [
                (each, own[number])
                for each in all_candidates
                for own in each.named
                if own[0].keys() <= changes.keys()
            ]
            refusals = []
            for each, own_changes in takers:
                try:
                    each.planned(own_changes, each.start.label)
                except BenchError as error:
                    refusals.append(error)
            if len(refusals) == len(takers):
                typed = f"{':'.join(changes)}={':'.join(changes.values())}"
                raise BenchError(f"--vary {typed} cannot run. {refusals[0]}")
    for each in (each for each in all_candidates if each.named and not each.start.trains_the_job):
        each.moves()  # this refuses too many combinations
