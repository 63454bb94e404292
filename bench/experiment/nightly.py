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
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench import handover, units
from bench.analysis.results import load_results
from bench.checksums import file_sha256
from bench.errors import BenchError, suggest
from bench.experiment import narrowing
from bench.jobs.arms import Arm, parse_arm, resupply_name, script_arm
from bench.launch.kinds import kind_of
from bench.launch.scratch import ScratchFolder
from bench.plugins import references
from bench.redaction import hide
from bench.report.plain import markdown, markdown_with_code
from bench.store.read import read_record
from bench.store.schema import EXPERIMENT_FILE, ExperimentRecord
from bench.textfile import read_text

BENCH = [sys.executable, "-P", "-m", "bench"]
INCONCLUSIVE_NIGHTS = 3
_LABELS = ("baseline", "candidate")
_ERROR_LINES = 12
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed", "horovodrun")
_INDEX_OPTION = r"(?m)^(?:-[if]|--(?:extra-)?index-url|--find-links|--no-index|--pre)\b.*"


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
    last_lines: deque[str] = deque(maxlen=_ERROR_LINES)
    with tempfile.TemporaryFile("w+") as printed:
        streams: Any = {"stdout": printed if capture else None, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, env=env, text=True, errors="replace", **streams) as child:
            for line in child.stderr or ():
                print(line, end="", file=sys.stderr)
                last_lines.append(line.strip())
        if child.returncode not in accept:
            starts = [n for n, line in enumerate(last_lines) if line.lower().startswith("error")]
            error = " ".join([*last_lines][starts[0] if starts else -3 :])
            raise Broken(f"`{_step_name(command)}` exited with {child.returncode}. {error}")
        printed.seek(0)
        return printed.read()


def _step_name(command: list[Any]) -> str:
    """Gives the module and its command, as in `pip install`."""
    return " ".join(map(str, command[command.index("-m") + 1 :][:2]))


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
    _build_horovod(python, stack)
    return python


def _build_horovod(python: Path, stack: str) -> None:
    if stack.partition(":")[0] == "horovod":
        call([*BENCH, "setup", "horovod", "--python", python])


@dataclass(frozen=True)
class Gate:
    """How the two environments are compared."""

    stack: str
    envs: Path
    repeat: int
    running: list[str]
    judging: list[str]
    """The user's arguments for `bench run` and for `bench compare`."""

    def python(self, label: str) -> Path:
        return self.envs / label / "bin/python"

    def refuse_if_wrong(self) -> None:
        """Tries the request out on a stand-in, since building the environments takes minutes."""
        arm = parse_arm(self.stack)
        if arm.python or not (kind := kind_of(arm.stack)).is_paced:
            raise BenchError(
                "The gate chooses the Python. Give a stack or --script, with no python="
            )
        stand_in = "ddp" if kind.trains_the_job else script_arm(sys.executable)
        if kind.trains_the_job and arm.stack not in (known := references("stack")):
            raise BenchError(f"There is no stack {arm.stack!r}. {suggest(arm.stack, known)}")
        if not kind.trains_the_job:
            _refuse_a_wrong_script(arm)
        separator = "," if ":" in stand_in else ":"
        words = [f"--stack={stand_in}{separator}label={label}" for label in _LABELS]
        words += ["--repeat=auto", *rules_among(self.judging), *self.running]
        call([*BENCH, "run", *words, "--dry-run"], capture=True)

    def run(self, results: Path, extra_seconds: float) -> Path:
        """Returns the experiment's folder."""
        separator, arms = "," if ":" in self.stack else ":", []
        for label in _LABELS:
            arms += [
                "--stack",
                f'{self.stack}{separator}python="{self.python(label)}",label={label}',
            ]
        earlier = set(results.iterdir())
        options = [
            "--repeat=auto",
            f"--least-repeats={self.repeat}",
            f"--extra={extra_seconds:.0f}s",
        ]
        options += [f"--out={results}", *rules_among(self.judging), *self.running]
        call([*BENCH, "run", *arms, *options], accept=(0, 1))
        if len(made := set(results.iterdir()) - earlier) != 1:
            raise Broken(f"`bench run` did not add one experiment to {results}")
        return made.pop()


def _refuse_a_wrong_script(arm: Arm) -> None:
    program, *words = shlex.split(str(arm.settings.get("run", ""))) or [""]
    if not program or (os.sep in program and Path(program).name.startswith(_LAUNCHERS)):
        raise BenchError(
            "Begin --script with a plain `python` or launcher, so each environment uses its own"
        )
    folder = Path(str(arm.settings.get("cwd", ".")))
    script = next((word for word in words if word.endswith(".py") and "=" not in word), None)
    if script and Path(program).name.startswith(_LAUNCHERS) and not (folder / script).exists():
        raise BenchError(f"There is no {script} in {folder.absolute()}. Check the path")


def blame(gate: Gate, files: Sequence[Path], out: Path, seconds: float) -> str:
    """Puts packages of the candidate's environment back, until the failure follows one of them."""
    old, new = (narrowing.installed(gate.python(label)) for label in _LABELS)
    if not (changed := narrowing.changed_between(old, new)):
        return "No package has another version in the candidate's environment."
    failure, deadline, longest = _symptom(out), time.monotonic() + seconds, 0.0
    indexes = [line for file in files for line in re.findall(_INDEX_OPTION, read_text(file, 1))]
    indexes += [option for file in files for option in indexes_for(file)]
    brief = replace(gate, repeat=1, running=[*gate.running, "--no-profile"])
    present = dict(new)

    def trial(upgraded: Sequence[str]) -> narrowing.Outcome:
        nonlocal longest
        if (left := deadline - (began := time.monotonic())) <= longest:
            return "out_of_time"
        print(f"Trying the upgrade of only {', '.join(upgraded)}.", file=sys.stderr)
        wanted = old | {name: new[name] for name in upgraded}
        lines = [line for name, line in wanted.items() if present.get(name) != line]
        with ScratchFolder() as folder:
            (file := folder / "requirements.txt").write_text("\n".join([*indexes, *lines]))
            (results := folder / "results").mkdir()
            try:
                python = gate.python("candidate")
                call([python, "-m", "pip", "install", "--quiet", "--no-deps", "-r", file])
                present.update(wanted)
                _build_horovod(python, gate.stack)
                verdict = verdict_on(brief.run(results, max(1, left / 2)), folder, gate.judging)
                is_the_same = _symptom(folder) == failure
            except Broken:
                verdict, is_the_same = "invalid", False
        longest = max(longest, time.monotonic() - began)
        return "fails" if is_the_same else "passes" if verdict == "pass" else "unclear"

    return narrowing.finding(narrowing.narrow(changed, trial), old, new)


def _has_a_sound_baseline(experiment: Path) -> bool:
    return any(
        run.completed and run.record.label == "baseline" for run in load_results([experiment])
    )


def _symptom(out: Path) -> tuple[str, bool]:
    """Tells other work from a crash, which packages that do not fit together may also cause."""
    (found,) = json.loads((out / "verdict.json").read_text())["comparisons"]
    return found["verdict"], found["parity"] == "different"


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
    run_args: str | None,
    compare_args: str,
    state: Path,
    envs: Path,
    out: Path,
) -> tuple[str, int]:
    """Returns the text for the CI log, and the exit code."""
    results, details, cause = state / "results", "", ""
    for folder in (results, out):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        extra_seconds, arm = units.parse_duration(extra), parse_arm(stack)
        if run_args is None:
            run_args = "--job smoke" if kind_of(arm.stack).trains_the_job else ""
        gate = Gate(stack, envs, repeat, shlex.split(run_args), shlex.split(compare_args))
        gate.refuse_if_wrong()
        for name, value in arm.env.items():  # for `bench resume`
            os.environ.update({resupply_name(number, name): value for number in (1, 2)})
        for label, file in (("baseline", lock), ("candidate", candidate)):
            build(envs / label, file, stack, locked=label == "baseline")
        verdict = verdict_on(experiment := gate.run(results, extra_seconds), out, gate.judging)
        details = (out / "verdict.md").read_text()
        details = details.replace(
            "bench resume PATH", f"bench resume {shlex.quote(str(experiment))}"
        )
        old, new = (narrowing.installed(gate.python(label)) for label in _LABELS)
        changed = narrowing.changed_between(old, new)
        if changed and not kind_of(arm.stack).trains_the_job:  # a stack's verdict lists them
            details += f"- Changed packages: {markdown(narrowing.changes(changed, old, new))}.\n"
        publish(results, experiment, out)
        if verdict in ("regression", "invalid") and _has_a_sound_baseline(experiment):
            left = read_record(experiment / EXPERIMENT_FILE, ExperimentRecord).seconds_left
            cause = blame(gate, (lock, candidate), out, extra_seconds if left is None else left)
    except (Broken, BenchError, ValueError) as error:  # shlex raises the last
        verdict = f"invalid: {units.printable(hide(str(error))).rstrip('.')}"

    today = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
    nights = inconclusive_nights(state / "inconclusive-nights.json", verdict, today)
    code, level, message = outcome(verdict, nights)
    message = f"{message} {cause}".strip()
    summary = f"**{markdown_with_code(message)}**\n\n{details}"
    (out / "summary.md").write_text(summary)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a") as file_:
            file_.write(summary)
    return f"{details}\n::{level}::{message}", code
