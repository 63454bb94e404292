"""What the user asks for: the options as they were typed, and the request that they parse into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from bench import units
from bench.errors import BenchError
from bench.jobs.arms import Arm, parse_arms, require_distinct
from bench.jobs.load import JobDraft, parse_assignments, read_job
from bench.launch.kinds import kind_of
from bench.store.schema import Mode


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


class RunOptions(BaseModel, frozen=True, extra="forbid"):
    """The options of every workflow that trains, from the command line or from `bench.run`."""

    stacks: Sequence[str]
    job: str | None = None
    overrides: Sequence[str] = ()
    workers: str | int | None = None
    repeat: PositiveInt | None = None
    seeds: str | None = None
    mode: Mode | None = None
    budget: str | None = None
    offline: bool = False
    out: Path = Path("results")
    name: str | None = None
    profile: bool = False

    def request(self, **default_overrides: object) -> Request:
        counts = _numbers("--workers", self.workers, least=1)
        return Request(
            arms=swept(parse_arms(self.stacks), sorted(counts)),
            job=read_job(self.job) if self.job else None,
            overrides=default_overrides | parse_assignments(self.overrides),
            workers=counts[0] if len(counts) == 1 else None,
            repeats=self.repeat,
            mode=self.mode,
            seeds=_numbers("--seeds", self.seeds, least=0),
            budget_seconds=units.parse_duration(self.budget) if self.budget else None,
            offline=self.offline,
        )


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
