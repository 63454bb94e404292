"""`bench nightly`: a locked baseline environment against an upgraded one, in one experiment.

Each step is a `bench` command, since users give its arguments as text. See docs/nightly.md.
"""

import datetime
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench import handover, units
from bench.checksums import file_sha256
from bench.errors import BenchError
from bench.jobs.arms import parse_arm, resupply_name
from bench.redaction import hide
from bench.textfile import read_text

BENCH = [sys.executable, "-P", "-m", "bench"]
INCONCLUSIVE_NIGHTS = 3


class Broken(Exception):
    """A step ended without a verdict."""


def verdict_on(experiment: Path, out: Path, arguments: list[str]) -> str:
    files = ["--markdown", out / "verdict.md", "--junit", out / "junit.xml"]
    command = [*BENCH, "compare", experiment, "--baseline", "baseline", "--json", *files]
    if not (text := call([*command, *arguments], accept=(0, 1, 3), capture=True)):
        raise Broken("`bench compare` gave no verdict")
    (out / "verdict.json").write_text(text)
    return str(json.loads(text)["comparisons"][0]["verdict"])


def rules_among(arguments: list[str]) -> list[str]:
    """Picks the arguments of `bench compare` that also tell `--repeat auto` when to stop."""
    pairs = [word for each in arguments for word in each.split("=", each.startswith("--"))]
    flags = ("--threshold", "--allow")
    return [f"{flag}={value}" for flag, value in itertools.pairwise(pairs) if flag in flags]


def call(command: list[Any], accept: tuple[int, ...] = (0,), capture: bool = False) -> str:
    words, env = [str(word) for word in command], dict(os.environ)
    if words[: len(BENCH)] == BENCH:
        shown, variables = handover.split(words[len(BENCH) - 1 :])
        words, env = [*BENCH[:-1], *shown], env | variables
    done = subprocess.run(words, env=env, text=True, stdout=subprocess.PIPE if capture else None)
    if done.returncode not in accept:
        raise Broken(f"`{shlex.join(words[:5])} ...` exited with {done.returncode}")
    return done.stdout


def indexes_for(requirements: Path) -> list[str]:
    """`pip freeze` writes versions such as torch==2.6.0+cpu, which only PyTorch's index has."""
    builds = re.findall(r"(?m)^torch\w*==\S+\+(cpu|cu\d+|rocm[\d.]+)", read_text(requirements, 1))
    return [
        f"--extra-index-url=https://download.pytorch.org/whl/{each}" for each in sorted({*builds})
    ]


def build(folder: Path, requirements: Path, stack: str, locked: bool) -> Path:
    """A locked environment is kept until its file changes; the other is always made anew."""
    python, stamp, digest = folder / "bin/python", folder / "built-from", file_sha256(requirements)
    digest += f" {platform.python_version()}"
    if not (locked and python.exists() and stamp.exists() and stamp.read_text() == digest):
        call([sys.executable, "-m", "venv", "--clear", folder])
        options = ["--quiet", "--requirement", requirements, *indexes_for(requirements)]
        call([python, "-m", "pip", "install", *options])
        stamp.write_text(digest)
    if stack.partition(":")[0] == "horovod":
        call([*BENCH, "setup", "horovod", "--python", python])
    return python


def inconclusive_nights(file: Path, verdict: str, today: str) -> int:
    """Returns the length of the current streak. A second run on one day is not another night."""
    nights = set(json.loads(file.read_text())) if file.exists() else set()
    nights = nights | {today} if verdict == "inconclusive" else set()
    file.write_text(json.dumps(sorted(nights)))
    return len(nights)


def outcome(verdict: str, nights: int) -> tuple[int, str, str]:
    """Returns the exit code, GitHub's annotation level, and the message."""
    if verdict == "pass":
        return 0, "notice", "The candidate passes."
    if verdict != "inconclusive":
        return 1, "error", f"The verdict is {verdict}."
    if nights < INCONCLUSIVE_NIGHTS:
        return 0, "warning", f"Inconclusive, night {nights}; night {INCONCLUSIVE_NIGHTS} will fail."
    return 1, "error", f"Inconclusive {nights} nights running. Give it more time or a quieter host."


def publish(results: Path, experiment: Path, out: Path) -> None:
    """History only annotates, so a failure here never changes the verdict."""
    commands = [["report", results, "--out", out / "report"]] + [
        ["export", experiment, "--format", name, "--out", out / f"{name}.json"]
        for name in ("github-action-benchmark", "bencher", "bencher-v1")
    ]
    for command in commands:
        call([*BENCH, *command, "--baseline", "baseline"], accept=(0, 1, 2))


def run_night(
    lock: Path,
    candidate: Path,
    stack: str,
    repeat: int,
    extra: str,
    run_args: str,
    compare_args: str,
    state: Path,
    envs: Path,
    out: Path,
) -> tuple[str, int]:
    """Returns the text for the CI log, and the exit code."""
    results, details = state / "results", ""
    for folder in (results, out):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        units.parse_duration(extra)  # a mistake is refused before the environments are built
        for name, value in parse_arm(stack).env.items():  # for `bench resume`
            os.environ.update({resupply_name(number, name): value for number in (1, 2)})
        arms = []
        for label, file in (("baseline", lock), ("candidate", candidate)):
            python = build(envs / label, file, stack, locked=label == "baseline")
            arms += [
                "--stack",
                f'{stack}{"," if ":" in stack else ":"}python="{python}",label={label}',
            ]
        earlier, judging = set(results.iterdir()), shlex.split(compare_args)
        options = ["--repeat=auto", f"--least-repeats={repeat}", f"--extra={extra}"]
        options += [f"--out={results}", *rules_among(judging), *shlex.split(run_args)]
        call([*BENCH, "run", *arms, *options], accept=(0, 1))
        if len(made := set(results.iterdir()) - earlier) != 1:
            raise Broken(f"`bench run` did not add one experiment to {results}")
        verdict = verdict_on(experiment := made.pop(), out, judging)
        details = (out / "verdict.md").read_text()
        publish(results, experiment, out)
    except (Broken, BenchError) as error:
        verdict = f"invalid: {units.printable(hide(str(error))).rstrip('.')}"

    today = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
    nights = inconclusive_nights(state / "inconclusive-nights.json", verdict, today)
    code, level, message = outcome(verdict, nights)
    summary = f"**{message}**\n\n{details}"
    (out / "summary.md").write_text(summary)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a") as file_:
            file_.write(summary)
    return f"{details}\n::{level}::{message}", code
