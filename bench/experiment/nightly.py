"""`bench nightly`: a locked baseline environment against an upgraded one, in one experiment."""

import datetime
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.groups import groups
from bench.analysis.judging import judge
from bench.analysis.results import load_results
from bench.cluster.launchers import ClusterOptions
from bench.errors import BenchError, suggest
from bench.experiment import environments, narrowing
from bench.experiment.subprocess_run import preview_in_subprocess, run_in_subprocess
from bench.install.horovod import set_up_horovod
from bench.jobs.arms import Arm, parse_arm, script_arm
from bench.launch.kinds import kind_of
from bench.launch.scratch import ScratchFolder
from bench.planning.request import RunOptions
from bench.plugins import references
from bench.redaction import hide
from bench.report import decision, exports, plain, verdict_files
from bench.report.document import report_on
from bench.store.read import read_record
from bench.store.schema import EXPERIMENT_FILE, ExperimentRecord

INCONCLUSIVE_NIGHTS = 3
_TRIAL_REPEATS = 3
"""The fewest that can settle a verdict."""
_LABELS = ("baseline", "candidate")
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed", "horovodrun")


@dataclass(frozen=True)
class Judging:
    """The options of `bench compare` that the gate takes."""

    thresholds: Sequence[str] = ()
    allowed: Sequence[str] = ()
    price: float | None = None
    baseline: str = "baseline"

    def verdict_on(self, experiment: Path, out: Path) -> Comparison:
        """Writes the verdict's files to `out`, and returns the candidate's comparison."""
        found = judge(experiment, None, self.baseline, self.thresholds, self.allowed)
        decided = decision.decide(found.group, self.price) if found.group else None
        for name, text in {
            "verdict.json": plain.to_json(verdict_files.as_data(found.comparisons, decided)),
            "verdict.md": verdict_files.as_markdown(found.comparisons, decided),
            "junit.xml": verdict_files.as_junit(found.comparisons),
        }.items():
            (out / name).write_text(text, encoding="utf-8")
        return found.comparisons[0]


@dataclass(frozen=True)
class Gate:
    """How the two environments are compared."""

    running: RunOptions
    """Its only arm is run in both environments."""
    cluster: ClusterOptions
    judging: Judging
    envs: Path

    @property
    def arm(self) -> Arm:
        return parse_arm(self.running.stacks[0])

    @property
    def is_for_a_stack(self) -> bool:
        return kind_of(self.arm.stack).trains_the_job

    def python(self, label: str) -> Path:
        return self.envs / label / "bin/python"

    def refuse_if_wrong(self) -> None:
        """Tries the request out on a stand-in, since building the environments takes minutes."""
        if self.running.stacks[1:] or self.cluster.submits:
            raise BenchError(
                "The gate runs one arm and waits for it, so --run-args takes no --stack, --script "
                "or --launcher slurm. On a cluster, run `bench nightly` in a batch job"
            )
        if self.arm.python or not kind_of(self.arm.stack).is_paced:
            raise BenchError(
                "The gate chooses the Python. Give a stack or --script, with no python="
            )
        if not self.is_for_a_stack:
            _refuse_a_wrong_script(self.arm)
        elif (stack := self.arm.stack) not in (known := references("stack")):
            raise BenchError(f"There is no stack {stack!r}. {suggest(stack, known)}")
        stand_in = "ddp" if self.is_for_a_stack else script_arm(sys.executable)
        arms = [_with_keys(stand_in, f"label={label}") for label in _LABELS]
        preview_in_subprocess(self._options(stacks=arms), self.cluster)

    def build_horovod(self, label: str) -> None:
        if self.arm.stack == "horovod":
            set_up_horovod(str(self.python(label)), offline=False, force=False, cuda_archs=[])

    def run(self, results: Path, **changes: object) -> Path:
        """Returns the experiment's folder. `changes` are fields of `RunOptions`."""
        arms = [
            _with_keys(self.running.stacks[0], f'python="{self.python(label)}",label={label}')
            for label in _LABELS
        ]
        return run_in_subprocess(self._options(stacks=arms, out=results, **changes), self.cluster)

    def _options(self, **changes: object) -> RunOptions:
        """The rules of the verdict also say when the repeats may stop."""
        if self.running.repeat == "auto":
            changes["thresholds"] = [*self.judging.thresholds, *self.running.thresholds]
            changes["allowed"] = [*self.judging.allowed, *self.running.allowed]
        return self.running.model_copy(update=changes)


def run_night(
    read_gate: Callable[[], Gate], lock: Path, candidate: Path, state: Path, out: Path
) -> tuple[str, int]:
    """Returns the text for the CI log, and the exit code.

    `read_gate` parses the user's arguments. It is called here, so its errors reach the summary.
    """
    results, details, cause = state / "results", "", ""
    for folder in (results, out):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        (gate := read_gate()).refuse_if_wrong()
        for label, file in zip(_LABELS, (lock, candidate), strict=True):
            environments.build(gate.envs / label, file, locked=label == "baseline")
            gate.build_horovod(label)
        began = time.monotonic()
        experiment = gate.run(results)
        seconds = time.monotonic() - began
        found = gate.judging.verdict_on(experiment, out)
        verdict, details = str(found.verdict), _details(gate, experiment, out)
        _publish(results, experiment, out)
        if verdict in ("regression", "invalid") and _has_a_sound_baseline(experiment):
            deadline = time.monotonic() + _seconds_left(gate, experiment)
            trial_seconds = seconds * min(1, _TRIAL_REPEATS / max(1, found.repeats))
            cause = _blame(gate, found, (lock, candidate), deadline, trial_seconds)
    except BenchError as error:
        verdict = f"invalid: {units.printable(hide(str(error))).rstrip('.')}"

    today = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
    nights = inconclusive_nights(state / "inconclusive-nights.json", verdict, today)
    code, level, message = outcome(verdict, nights)
    message = " ".join(f"{message} {cause}".split())  # GitHub shows an annotation's first line
    summary = f"**{plain.markdown_with_code(message)}**\n\n{details}"
    (out / "summary.md").write_text(summary, encoding="utf-8")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as page:
            page.write(summary)
    return f"{details}\n::{level}::{message}", code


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


def _with_keys(arm: str, keys: str) -> str:
    return f"{arm}{',' if ':' in arm else ':'}{keys}"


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


def _details(gate: Gate, experiment: Path, out: Path) -> str:
    text = (out / "verdict.md").read_text(encoding="utf-8")
    text = text.replace("bench resume PATH", f"bench resume {shlex.quote(str(experiment))}")
    if gate.is_for_a_stack:  # its verdict already lists the changed packages
        return text
    old, new = (environments.installed(gate.python(label)) for label in _LABELS)
    if changed := narrowing.changed_between(old, new):
        text += f"- Changed packages: {plain.markdown(narrowing.changes(changed, old, new))}.\n"
    return text


def _publish(results: Path, experiment: Path, out: Path) -> None:
    try:
        report_on([results], "baseline", out / "report", None, _say)
        latest = groups(load_results([experiment], _say), "baseline")
        for name in exports.DASHBOARDS:
            (out / f"{name}.json").write_text(exports.as_text(latest, name), encoding="utf-8")
    except Exception as error:  # history only annotates, so no failure here may change the verdict
        _say(f"The report or the exports are missing: {error}")


def _has_a_sound_baseline(experiment: Path) -> bool:
    return any(
        run.completed and run.record.label == "baseline" for run in load_results([experiment])
    )


def _seconds_left(gate: Gate, experiment: Path) -> float:
    """What the added repeats have left of --extra."""
    left = read_record(experiment / EXPERIMENT_FILE, ExperimentRecord).seconds_left
    return units.parse_duration(str(gate.running.extra)) if left is None else left


def _blame(
    gate: Gate, failure: Comparison, files: Sequence[Path], deadline: float, longest: float
) -> str:
    """Puts packages of the candidate's environment back, until the failure follows one of them.

    `longest` is a first guess at a trial's seconds. None is begun that would miss the deadline.
    """
    old, new = (environments.installed(gate.python(label)) for label in _LABELS)
    if not (changed := narrowing.changed_between(old, new)):
        return "No package has another version in the candidate's environment."
    present = dict(new)

    def measure(upgraded: Sequence[str], seconds: float) -> Comparison:
        wanted = old | {name: new[name] for name in upgraded}
        missing = [line for name, line in wanted.items() if present.get(name) != line]
        environments.change_packages(gate.python("candidate"), missing, files)
        present.update(wanted)
        gate.build_horovod("candidate")
        with ScratchFolder() as folder:
            brief = {"least_repeats": 1, "extra": f"{max(1, seconds):.0f}s", "profile": False}
            return gate.judging.verdict_on(gate.run(folder / "results", **brief), folder)

    def trial(upgraded: Sequence[str]) -> narrowing.Outcome:
        nonlocal longest
        if (left := deadline - (began := time.monotonic())) <= longest:
            return "out_of_time"
        _say(f"Trying the upgrade of only {', '.join(upgraded)}.")
        try:
            found = measure(upgraded, left / 2)
        except BenchError as error:
            _say(str(error))
            return "unclear"
        finally:
            longest = max(longest, time.monotonic() - began)
        if _symptom(found) == _symptom(failure):
            return "fails"
        return "passes" if found.verdict == "pass" else "unclear"

    return narrowing.finding(narrowing.narrow(changed, trial), old, new)


def _symptom(found: Comparison) -> tuple[str, bool]:
    """Tells other work from a crash, which packages that do not fit together may also cause."""
    return found.verdict, found.parity.level == "different"


def _say(text: str) -> None:
    print(units.printable(hide(text)), file=sys.stderr)
