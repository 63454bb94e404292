"""How often `--repeat auto`, `bench tune` and `bench bisect` decide rightly.

python benchmarks/deciding.py stopping
python benchmarks/deciding.py tune
python benchmarks/deciding.py bisect --times 5
"""

import itertools
import json
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np

import bench
from bench.analysis import intervals
from bench.analysis.verdicts import METRICS
from bench.store.schema import AutoRepeat

_POOR_JOB = str(Path(__file__).with_name("poor_job.toml"))
_GRID: dict[str, list[Any]] = {
    "micro_batch": [1, 2, 3, 4, 6, 8, 12, 24],
    "padding": ["max_length", "longest"],
    "gradient_checkpointing": [True, False],
    "attention": ["eager", "default"],
    "fused_optimizer": [False, True],
}
_RATIO = "{speed_ratio:.3f} ({low:.3f} to {high:.3f})"


@click.group(help=__doc__)
def main() -> None:
    pass


def _answer(*words: str, cwd: Path | None = None) -> tuple[dict[str, Any], float]:
    """Returns a command's JSON, and the seconds that it took."""
    began, command = time.monotonic(), [sys.executable, "-m", "bench", *words, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=cwd)
    return json.loads(done.stdout), time.monotonic() - began


@main.command()
@click.option("--experiments", default=10_000, show_default=True)
def stopping(experiments: int) -> None:
    """Simulates launches whose log ratio is normal, and stops as `--repeat auto` does."""
    rng, most = np.random.default_rng(0), AutoRepeat().most
    for spread, truth in itertools.product((0.01, 0.03, 0.06, 0.12), (1, 0.95, 0.5)):
        counts: Counter[str] = Counter()
        for logs in rng.normal(np.log(truth), spread, (experiments, most)):
            for done in range(2, most + 1):
                found = intervals.anytime(logs[:done].mean(), logs[:done].std(ddof=1), done).exp()
                if (verdict := METRICS["speed"].judge(found)) != "inconclusive":
                    break
            counts.update({verdict: 1, "repeats": done})
            counts["covered"] += (found.low or 0) <= truth <= (found.high or 0)
        shares = (
            f"{key} {counts[key] / experiments:.2%}" for key in ("regression", "pass", "covered")
        )
        repeats = counts["repeats"] / experiments
        click.echo(
            f"spread {spread:.0%}, ratio {truth}: {', '.join(shares)}, {repeats:.1f} repeats"
        )


@main.command()
@click.option("--budget", default="5m", show_default=True)
def tune(budget: str) -> None:
    """Tunes a poor job, and holds the winner against a fresh experiment and an exhaustive grid."""
    with tempfile.TemporaryDirectory() as scratch:
        words = ["--job", _POOR_JOB, "--stack=ddp", "--budget", budget, "--out", scratch]
        found, seconds = _answer("tune", *words)
    (stack,) = found["stacks"]
    click.echo(f"Tuning took {seconds:.0f} s: {stack['arm']} at {_RATIO.format(**stack)}")
    (fresh,) = _speeds("ddp", [stack["arm"]], 20, 4).values()
    click.echo(f"A fresh experiment gives {_RATIO.format(**fresh)}")

    # Each cell gets one launch, in lockstep with the winner, which cancels the machine's drift.
    cells = [dict(zip(_GRID, each, strict=True)) for each in itertools.product(*_GRID.values())]
    arms = ["ddp:" + ",".join(f"{k}={v}".lower() for k, v in cell.items()) for cell in cells]
    began, winner, ratios = time.monotonic(), f"{stack['arm']},label=tuned", dict[str, Any]()
    for first in range(0, len(arms), 16):
        ratios |= _speeds(winner, arms[first : first + 16], 12, 1)
    click.echo(f"The grid's {len(arms)} cells took {time.monotonic() - began:.0f} s.")
    leaders = sorted(ratios, key=lambda arm: -ratios[arm]["speed_ratio"])[:3]
    for arm, each in _speeds(winner, leaders, 40, 4).items():
        click.echo(f"Afresh, over the tuned arm: {_RATIO.format(**each)} for {arm}")


def _speeds(baseline: str, arms: list[str], steps: int, repeats: int) -> dict[str, dict[str, Any]]:
    settings = {"max_steps": steps, "max_eval_examples": 0}
    with tempfile.TemporaryDirectory() as scratch:
        bench.run([baseline, *arms], _POOR_JOB, settings=settings, repeat=repeats, out=scratch)
        found = bench.compare(scratch, baseline=baseline.rpartition("label=")[2])["comparisons"]
    return {each["candidate"]: each for each in found}


@main.command()
@click.option("--times", default=5, show_default=True)
@click.option("--work", is_flag=True, help="The culprit changes the work, and not the speed.")
def bisect(times: int, work: bool) -> None:
    """Hides a 10% slowdown among 16 commits. The first one that git will try does not run."""
    source = Path(__file__).with_name("timed_script.py").read_text()
    old, new = ("0.01)", "0.02)") if work else ('"--delay", type=float, default=0', "{}.1")
    for seed in range(times):
        culprit = random.Random(seed).choice([n for n in range(1, 17) if n not in (8, 9)])
        with tempfile.TemporaryDirectory() as scratch:
            git = [
                "git",
                "-C",
                scratch,
                "-c",
                "user.name=bench",
                "-c",
                "user.email=bench@localhost",
            ]
            subprocess.run([*git, "init", "-q"], check=True)
            for number in range(17):
                text = source.replace(old, new.format(old)) if number >= culprit else source
                text = "import missing_module\n" * (number == 8) + f"{text}# Version {number}\n"
                Path(scratch, "train.py").write_text(text)
                subprocess.run([*git, "add", "."], check=True)
                subprocess.run([*git, "commit", "-qm", f"Version {number}"], check=True)
            commits = subprocess.check_output(
                [*git, "rev-list", "--reverse", "HEAD"], text=True
            ).split()
            script = shlex.join([sys.executable, "train.py"])
            ends = ["--good", commits[0], "--bad", commits[-1], "--script", script]
            found, seconds = _answer("bisect", *ends, cwd=Path(scratch))
        verdict = "named" if found["first_bad"] == commits[culprit] else "MISSED"
        why = found["causes"] or (found["low"] and _RATIO.format(**found))
        skipped = [commits.index(commit) for commit in found["skipped"]]
        click.echo(f"Commit {culprit} {verdict} in {seconds:.0f} s, skipping {skipped}: {why}")


if __name__ == "__main__":
    main()
