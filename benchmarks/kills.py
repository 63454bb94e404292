"""Kill a rank or bench at random moments, resume each time, and check that nothing was lost."""

import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import psutil

import bench
from bench.analysis.results import load_results
from bench.checksums import file_sha256

BENCH = [sys.executable, "-m", "bench"]
STACKS = ("ddp", "horovod", "fsdp", "deepspeed", "accelerate", "trainer", "script")
SCRIPT = shlex.join([sys.executable, str(Path(__file__).with_name("timed_script.py"))])
MOMENTS = ("start-up", "training", "checkpoint")


class Trial:
    """One results folder, and what was finished in it."""

    def __init__(self, results: Path, rng: random.Random) -> None:
        self.results, self.rng = results, rng
        self.finished: dict[Path, dict[Path, str]] = {}

    def kill(self, command: list[str], moment: str, victim: str) -> str | None:
        """Gives the phase that the kill met, or None if the command ended first."""
        began, family = time.time(), set[psutil.Process]()
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            met = None
            if self._await(process, moment, began):
                family = set(process.children(recursive=True))
                ranks = [each for each in family if self._is_rank(each)]
                target = self.rng.choice(ranks) if victim == "rank" and ranks else process
                met = f"{'bench' if target is process else 'rank'} in {self._phase(began)}"
                with suppress(psutil.NoSuchProcess):
                    target.kill()
            if process.wait(600) == 2:
                raise click.ClickException(f"{command} was refused")
        _, left = psutil.wait_procs(family, timeout=15)
        if left := [each for each in left if each.status() != psutil.STATUS_ZOMBIE]:
            raise click.ClickException(f"processes were left: {left}")
        self.check_finished()
        return met

    def check_finished(self) -> None:
        for folder, files in self.finished.items():
            if _checksums(folder) != files:
                raise click.ClickException(f"{folder} was finished, and has changed")
        for result in load_results([self.results]):
            if result.status == "running" or result.damage:
                raise click.ClickException(f"{result.path} is running or damaged")
            if result.completed:
                folder = Path(result.path)
                self.finished.setdefault(folder, _checksums(folder))

    def unfinished(self) -> bool:
        """A script has no checkpoints, so it starts again as a further attempt."""
        latest = {(r.experiment, r.record.repeat): r for r in load_results([self.results])}
        return any(not result.completed for result in latest.values())

    def _await(self, process: psutil.Popen, moment: str, began: float) -> bool:
        wanted = "startup" if moment == "start-up" else moment
        skipped, due = self.rng.uniform(0, 2) if moment == "checkpoint" else 0, None
        delay = self.rng.uniform(0, {"start-up": 4, "training": 2, "checkpoint": 0.05}[moment])
        while process.poll() is None:
            phase, now = self._phase(began), time.monotonic()
            if skipped and phase == "training":
                time.sleep(skipped)  # so that it is not always the first checkpoint
                skipped = 0
            elif due is None and phase == wanted:
                due = now + delay
            if due is not None and now >= due:
                return True
            time.sleep(0.005)
        return False

    def _phase(self, began: float) -> str | None:
        """Of the timed launch that wrote last."""
        patterns = ("*/*-r*/events/launcher.jsonl", "*/*-r*/restart-*/events/launcher.jsonl")
        files = [file for pattern in patterns for file in self.results.glob(pattern)]
        latest = max(files, key=lambda file: file.stat().st_mtime, default=None)
        if not latest or latest.stat().st_mtime < began:
            return None
        return latest.read_text().rpartition('"name":"')[2].partition('"')[0]

    def _is_rank(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            return "bench.worker.rank" in words or words == SCRIPT
        return False


def _checksums(folder: Path) -> dict[Path, str]:
    return {path: file_sha256(path) for path in folder.rglob("*") if path.is_file()}


@click.command()
@click.option("--kills", default=20, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kills: int, seed: int) -> None:
    """Each stack's first repeat runs unbroken, as the right answer for those that are killed."""
    rng, met = random.Random(seed), Counter[str]()
    options = ["--job=smoke", "--set=max_steps=48", "--set=checkpoint_every=4", "--repeat=1"]
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(Path(scratch), rng)
        for number, stack in enumerate(STACKS, 1):
            own = ["--script", SCRIPT, "--set=max_steps=48", "--repeat=1"]
            arm = own if stack == "script" else [*options, f"--stack={stack}"]
            run, weights = [*BENCH, "run", *arm, f"--out={scratch}"], (1, 2, 2 * (arm != own))
            subprocess.run(run, check=True, capture_output=True)
            trial.check_finished()
            resume = [*BENCH, "resume", scratch]
            while met.total() < kills * number // len(STACKS):
                command = resume if trial.unfinished() else [*resume, "--add-repeats=1"]
                victim = rng.choice(("rank", "bench"))
                if found := trial.kill(command, rng.choices(MOMENTS, weights)[0], victim):
                    met[found] += 1
                    click.echo(f"{met.total()}: {stack}, {found}")
            subprocess.run(resume, check=True, capture_output=True)
            trial.check_finished()
        runs, steps = bench.load(scratch), bench.load(scratch, table="steps")
        runs = runs.drop_duplicates(["experiment", "repeat"], keep="last")
        for stack, its in runs.groupby("stack"):
            losses = {tuple(steps[steps["id"] == each]["loss"]) for each in its["id"]}
            answers = {
                x.read_text() for path in its["path"] for x in Path(path).glob("null_odds.json")
            }
            if (len(losses), len(answers) or 1, set(its["status"])) != (1, 1, {"completed"}):
                raise click.ClickException(f"the runs of {stack} differ")
    click.echo(", ".join(f"{count} of {where}" for where, count in met.most_common()))
    click.echo(
        f"{len(runs)} runs completed with {runs['restarts'].sum()} restarts and "
        f"{runs['lost_seconds'].sum():.0f} s lost. Losses and predictions equal the unbroken ones, "
        "no finished run changed, and no process was left."
    )


if __name__ == "__main__":
    main()
