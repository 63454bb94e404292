"""Race bench's arms against scripts that do not use it, in lockstep, by one clock outside them all.

The scripts get the same cores, allocator settings and scheduling as the arms.
"""

import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from bench.analysis import intervals
from bench.jobs.arms import parse_arms
from bench.jobs.load import read_job
from bench.launch import assets, launches, models
from bench.launch.crew import Crew
from bench.launch.launch import Launch
from bench.launch.live import LiveRun
from bench.launch.plan import Request
from bench.launch.planning import make_plan
from bench.launch.ranks import Ranks
from bench.launch.turns import balanced
from bench.report.wording import with_interval

DATA = Path(os.environ.get("BENCH_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
TRAIN = DATA / "squad/train-v2.0-first10.json"
DEV = DATA / "squad/dev-v2.0.json"
DISTILROBERTA = "distilbert/distilroberta-base"
SCRIPTS = ("bare", "trainer", "trainer-grouped")


class Harnessed:
    """A real run, sampled and followed as on a terminal."""

    def __init__(self, launch: Launch, folder: Path) -> None:
        self._run = LiveRun(launch, folder, None, lockstep=True)
        self._shown_at = 0.0
        self._run.start(self._tick)

    def step(self) -> None:
        self._run.train(1, self._tick)
        if self._run.error:
            raise click.ClickException(self._run.error)

    def close(self) -> None:
        self._run.end("interrupted")

    def _tick(self) -> None:
        self._run.sample([])
        if time.monotonic() - self._shown_at > 0.5:
            self._shown_at = time.monotonic()
            self._run.progress()


class Script:
    """One of rivals.py. Its ranks are only told when to take a step."""

    def __init__(self, name: str, launch: Launch, folder: Path) -> None:
        options = {"steps": launch.steps, "grouped": name.endswith("grouped")}
        order = replace(
            launch.order, options={**options, "model": str(models.fetch(launch.order.job["model"]))}
        )
        folder.mkdir()
        self._ranks = Ranks(folder)
        self._ranks.start(
            order, launch.environment, launch.controls, f"rivals:{name.split('-')[0]}"
        )
        Crew(self._ranks).wait(lambda: None, math.inf)
        self._ranks.stop()

    def step(self) -> None:
        self._ranks.resume()
        Crew(self._ranks).ask(1, lambda: None, math.inf)
        self._ranks.stop()

    def close(self) -> None:
        self._ranks.close()


def race(
    names: Sequence[str], settings: Mapping[str, Any], repeats: int, untimed: int, steps: int
) -> None:
    """Print the first contestant's speed over each other's. Each is an arm, or a script with
    an arm's keys. Each repeat has other samples, which are the same for all contestants."""
    kinds = [name.partition(":")[0] for name in names]
    arms = [replace(arm, stack="ddp") if arm.stack in SCRIPTS else arm for arm in parse_arms(names)]
    overrides = {"data.train": str(TRAIN), "max_eval_examples": 0, "epochs": 100, **settings}
    plan = make_plan(Request(arms, read_job("squad2-roberta-large"), overrides, mode="lockstep"))
    click.echo(f"{plan.host.hardware}; {repeats} repeats of {untimed} + {steps} steps")
    rounds = []
    for repeat in range(repeats):
        entries = []
        for kind, arm in zip(kinds, plan.arms, strict=True):
            launch = launches.timed_launch(
                arm.label, arm, plan, assets.prepare(arm.job), untimed + steps
            )
            order = replace(launch.order, job=launch.order.job | {"seed": repeat})
            entries.append((kind, replace(launch, order=order)))
        seconds = _one_repeat(balanced(entries, repeat), untimed)
        rounds.append([seconds[name] / steps for name in names])
        click.echo(f"{repeat + 1}: seconds a step: {', '.join(f'{s:.4f}' for s in rounds[-1])}")
    for number, name in enumerate(names[1:], 1):
        ratio = intervals.mean([math.log(each[number] / each[0]) for each in rounds]).exp()
        click.echo(f"speed of {names[0]} over {name}: {with_interval(ratio, '{:.4f}'.format)}")


def _one_repeat(entries: Sequence[tuple[str, Launch]], untimed: int) -> dict[str, float]:
    alive: dict[str, Harnessed | Script] = {}
    seconds = {launch.title: 0.0 for _, launch in entries}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for number, (kind, launch) in enumerate(entries):
                folder = Path(scratch, str(number))
                alive[launch.title] = (
                    Script(kind, launch, folder) if kind in SCRIPTS else Harnessed(launch, folder)
                )
            for step in range(entries[0][1].steps):
                for name in balanced(list(alive), step):
                    began = time.perf_counter()
                    alive[name].step()
                    seconds[name] += time.perf_counter() - began if step >= untimed else 0
        finally:
            for contestant in alive.values():
                contestant.close()
    return seconds
