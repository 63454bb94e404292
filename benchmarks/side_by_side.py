"""Race bench's arms against scripts that do not use it, in lockstep, by one clock outside them all.

The scripts get the same cores, allocator settings and scheduling as the arms.
"""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from bench.analysis import intervals
from bench.collect.nvml import Nvml
from bench.jobs.arms import parse_arms
from bench.jobs.load import FULL_JOB, read_job
from bench.launch.local_ranks import LocalRanks, RankFailed
from bench.launch.rank_group import RankGroup
from bench.launch.rank_run import RankRun
from bench.launch.runner_arm import RunnerArm
from bench.launch.spec import LaunchSpec
from bench.launch.turns import balanced
from bench.planning import models
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.report.wording import with_interval
from bench.wire.messages import Proceed, Train

DATA = Path(os.environ.get("BENCH_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
TRAIN = DATA / "squad/train-v2.0-first10.json"
DEV = DATA / "squad/dev-v2.0.json"
DISTILROBERTA = "distilbert/distilroberta-base"
SCRIPTS = ("bare", "trainer", "trainer-grouped")


class Harnessed:
    """A real run, sampled and followed as on a terminal."""

    def __init__(self, launch: LaunchSpec, folder: Path) -> None:
        self.launch, self.folder = launch, folder
        nvml = Nvml.open() if launch.config.device == "cuda" else None
        self._run = RankRun(launch, folder, nvml, lockstep=True)
        self._shown_at = 0.0

    def start(self) -> None:
        self._run.start(self._tick)

    def train(self, steps: int) -> None:
        self._run.train(steps, self._tick)
        self._check()

    def finish(self) -> None:
        """Have the ranks write their peaks of memory."""
        self._run.finish(self._tick)
        self._check()

    def close(self) -> None:
        self._run.end("interrupted")

    def _check(self) -> None:
        if self._run.error:
            raise click.ClickException(self._run.error)

    def _tick(self) -> None:
        self._run.watch()
        if time.monotonic() - self._shown_at > 0.5:
            self._shown_at = time.monotonic()
            self._run.progress()


class Script:
    """One of rivals.py. Its ranks are only told when to take steps."""

    def __init__(self, name: str, launch: LaunchSpec, folder: Path) -> None:
        self.launch, self.folder = launch, folder
        job = launch.config.job
        options = {
            "steps": launch.last_step,
            "untimed": launch.untimed_steps,
            "grouped": name.endswith("grouped"),
            "model": str(models.fetch(job["model"], job["pretrained"])),
        }
        self._config = replace(launch.config, options=options)
        self._function = f"rivals:{name.split('-')[0]}"
        folder.mkdir(parents=True)
        self._ranks = LocalRanks(folder)
        self._error: str | None = None

    def start(self) -> None:
        """As in a real run, a failure here is raised by the first turn."""
        launch = self.launch
        try:
            self._ranks.start(replace(launch, config=self._config), self._function)
            RankGroup(self._ranks).wait(lambda: None, math.inf)
            self._ranks.stop()
        except RankFailed as failure:
            self._error = str(failure)

    def train(self, steps: int) -> None:
        if self._error:
            raise click.ClickException(self._error)
        try:
            self._ranks.resume()
            RankGroup(self._ranks).ask(Train(steps) if steps else Proceed(), lambda: None, math.inf)
            self._ranks.stop()
        except RankFailed as failure:
            raise click.ClickException(str(failure)) from None

    def finish(self) -> None:
        """Have the Trainer's ranks write their peaks of memory."""
        self.train(0)

    def close(self) -> None:
        self._ranks.close()


Contestant = Harnessed | Script


@contextmanager
def started(contestants: Sequence[Contestant]) -> Iterator[None]:
    """Start them all at once, since start-up is slow and is not timed. Each then stands still."""
    # Forked ranks share one parent, which serves one request at a time.
    forked = any(each.launch.config.forkable for each in contestants)
    # A rank dies with the thread that started it, so the pool lives as long as the ranks do.
    with ThreadPoolExecutor(1 if forked else len(contestants)) as pool:
        try:
            list(pool.map(lambda each: each.start(), contestants))
            yield
        finally:
            for each in contestants:
                each.close()


def take_turns(contestants: Sequence[Contestant], turns: int, steps: int) -> list[float]:
    """The seconds that each contestant needs for so many turns of so many steps."""
    seconds = dict.fromkeys(contestants, 0.0)
    for turn in range(turns):
        for each in balanced(contestants, turn):
            began = time.perf_counter()
            each.train(steps)
            seconds[each] += time.perf_counter() - began
    return list(seconds.values())


def race(
    names: Sequence[str],
    settings: Mapping[str, Any],
    repeats: int,
    untimed: int,
    steps: int,
    job: str = FULL_JOB,
) -> None:
    """Print the first contestant's speed over each other's. Each is an arm, or a script with
    an arm's keys. Each repeat has other samples, which are the same for all contestants."""
    kinds = [name.partition(":")[0] for name in names]
    arms = [replace(arm, stack="ddp") if arm.stack in SCRIPTS else arm for arm in parse_arms(names)]
    overrides = {"data.train": str(TRAIN), "max_eval_examples": 0, "epochs": 100, **settings}
    plan = make_plan(Request(arms, read_job(job), overrides, mode="lockstep"))
    click.echo(f"{plan.host.hardware}; {repeats} repeats of {untimed} + {steps} steps")
    rounds = []
    for repeat in range(repeats):
        entries = []
        for kind, arm in zip(kinds, RunnerArm.among(plan), strict=True):
            launch = replace(arm.timed_spec(plan, "", untimed + steps), title=arm.label)
            config = replace(launch.config, job=launch.config.job | {"seed": repeat})
            entries.append((kind, replace(launch, config=config, untimed_steps=untimed)))
        seconds = _one_repeat(balanced(entries, repeat))
        rounds.append([seconds[name] / steps for name in names])
        click.echo(f"{repeat + 1}: seconds a step: {', '.join(f'{s:.4f}' for s in rounds[-1])}")
    for number, name in enumerate(names[1:], 1):
        ratio = intervals.mean([math.log(each[number] / each[0]) for each in rounds]).exp()
        click.echo(f"speed of {names[0]} over {name}: {with_interval(ratio, '{:.4f}'.format)}")


def _one_repeat(entries: Sequence[tuple[str, LaunchSpec]]) -> dict[str, float]:
    steps, untimed = entries[0][1].last_step, entries[0][1].untimed_steps
    with tempfile.TemporaryDirectory() as scratch:
        contestants: list[Contestant] = [
            Script(kind, launch, Path(scratch, str(number)))
            if kind in SCRIPTS
            else Harnessed(launch, Path(scratch, str(number)))
            for number, (kind, launch) in enumerate(entries)
        ]
        with started(contestants):
            take_turns(contestants, untimed, 1)
            seconds = take_turns(contestants, steps - untimed, 1)
    return {each.launch.title: own for each, own in zip(contestants, seconds, strict=True)}
