"""What the user asks for: the options as they were typed, and the request that they parse into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from bench import units
from bench.errors import BenchError
from bench.jobs.arms import Arm, parse_arms, require_distinct
from bench.jobs.load import JobDraft, parse_assignments, read_job
from bench.launch.kinds import kind_of
from bench.launch.protection import Protection
from bench.planning.survey import Survey
from bench.store.schema import AutoRepeat, Mode


@dataclass(frozen=True)
class Request:
    arms: Sequence[Arm]
    job: JobDraft | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    workers: int | None = None
    repeats: int | None = None
    mode: Mode | None = None
    seeds: Sequence[int] = ()
    budget_seconds: float | None = None
    offline: bool = False
    hosts: int = 1
    auto: AutoRepeat | None = None
    is_trial: bool = False
    surveys: dict[str, Survey] = field(default_factory=dict)
    """What is known of each environment. The requests made from this one share it."""
    protection: Protection = field(default_factory=Protection)


class RunOptions(BaseModel, frozen=True, extra="forbid"):
    """The options of every workflow that trains, from the command line or from `bench.run`."""

    stacks: Sequence[str]
    against: str | None = None
    """A git revision, which `experiment/against.py` makes the baseline."""
    job: str | None = None
    overrides: Sequence[str] = ()
    workers: str | int | None = None
    repeat: PositiveInt | Literal["auto"] | None = None
    thresholds: Sequence[str] = ()
    allowed: Sequence[str] = ()
    least_repeats: PositiveInt = 1
    extra: str | None = None
    """The nightly gate's fewest repeats, and its time for more."""
    seeds: str | None = None
    mode: Mode | None = None
    budget: str | None = None
    offline: bool = False
    writable: Sequence[Path] = ()
    out: Path = Path("results")
    name: str | None = None
    profile: bool | None = None
    """None profiles only the arms that differ in speed."""

    def request(self, **default_overrides: object) -> Request:
        counts = _numbers("--workers", self.workers, least=1)
        seeds = _numbers("--seeds", self.seeds, least=0)
        return Request(
            arms=swept(parse_arms(self.stacks), sorted(counts)),
            job=read_job(self.job) if self.job else None,
            overrides=default_overrides | parse_assignments(self.overrides),
            workers=counts[0] if len(counts) == 1 else None,
            repeats=None if self.repeat == "auto" else self.repeat,
            mode=self.mode,
            seeds=seeds,
            budget_seconds=units.parse_duration(self.budget) if self.budget else None,
            offline=self.offline,
            auto=self._auto(len(seeds)),
            protection=Protection(self.writable, self.out),
        )

    def _auto(self, seeds: int) -> AutoRepeat | None:
        if self.repeat != "auto":
            if self.thresholds or self.allowed:
                raise BenchError(
                    "--threshold and --allow say when --repeat auto may stop. Add --repeat auto, "
                    "or give them to `bench compare` afterwards."
                )
            return None
        least = max(self.least_repeats, seeds)  # so the intervals over seeds have a fixed size
        return AutoRepeat(
            least=least,
            most=max(least, AutoRepeat().most),
            thresholds=list(self.thresholds),
            allowed=list(self.allowed),
            extra_seconds=units.parse_duration(self.extra) if self.extra else None,
        )


class CheckOptions(RunOptions, frozen=True):
    """What only `bench check` takes."""

    resume: bool = False
    resume_with: str | None = None
    save: Path | None = None
    full: bool = False
    baseline: Path | None = None

    def require_one_mode(self) -> None:
        is_resume = self.resume or self.resume_with is not None
        modes = {"--resume": is_resume, "--save": self.save, "--baseline": self.baseline}
        given = [flag for flag, value in (modes | {"--against": self.against}).items() if value]
        if given[1:]:
            raise BenchError(f"{given[0]} and {given[1]} are different checks. Give one of them.")
        if given and [arm.stack for arm in parse_arms(self.stacks)] != ["script"]:
            raise BenchError(f"{given[0]} takes exactly one --script.")
        if self.full and not self.save:
            raise BenchError("--full says what --save stores. Add --save FILE, or drop it.")


def swept(arms: Sequence[Arm], workers: Sequence[int]) -> list[Arm]:
    """Repeats each arm for each of several worker counts, unless it has a count of its own."""
    found = []
    for arm in arms:
        if len(workers) < 2 or "workers" in arm.settings or not kind_of(arm.stack).trains_the_job:
            found.append(arm)
            continue
        for count in workers:
            label = f"{arm.label}{',' if ':' in arm.label else ':'}workers={count}"
            found.append(replace(arm, label=label, settings={**arm.settings, "workers": count}))
    return require_distinct(found)


def _numbers(flag: str, text: str | int | None, least: int) -> list[int]:
    parts = [] if text is None else [part.strip() for part in str(text).split(",")]
    numbers = [int(part) for part in parts if part.isdecimal() and len(part) < 19]
    if len(set(numbers)) != len(parts) or any(number < least for number in numbers):
        raise BenchError(f"{flag} {text}: give distinct whole numbers, such as 1,2,4.")
    return numbers
