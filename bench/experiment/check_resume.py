"""`bench check --resume`: a script that is resumed from its own checkpoint, against itself."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.analysis.comparison import Comparison
from bench.analysis.pairing import of_parity
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.repeats import Experiment
from bench.launch.arm import Plan
from bench.launch.protection import Protection
from bench.launch.resuming_runs import COMPARED_SECONDS, COMPARED_STEPS, RecordedRun, UnbrokenRun
from bench.launch.script_arm import ScriptArm
from bench.launch.script_run import ScriptLaunch
from bench.launch.turns import drive
from bench.parity import resuming
from bench.parity.findings import Parity, doubt
from bench.planning.planner import make_plan
from bench.planning.request import CheckOptions
from bench.wire.observed import ObserverConfig

_LABELS = "unbroken", "resumed"
_SECONDS_TO_SAVE = 60.0
_MOST_STEPS = 20_000


def check_resume(options: CheckOptions, folder: Path, display: Display) -> list[Comparison]:
    plan, seconds = _planned(options)
    found, has_resumed = _attempt(plan, seconds, folder, display, takes_the_last=False)
    if not has_resumed:
        display.say("It did not resume from those files. A later checkpoint may be the real one.")
        found, _ = _attempt(plan, seconds, folder, display, takes_the_last=True)
    return [found]


def _attempt(
    plan: Plan, seconds: float, folder: Path, display: Display, takes_the_last: bool
) -> tuple[Comparison, bool]:
    """Also returns False if the second launch has made no use of the checkpoint."""
    experiment = Experiment.create(plan, folder, "check", display, Coordinator())
    first = UnbrokenRun(_launch(experiment, 0), seconds, takes_the_last)
    with ExitStack() as cleanup:
        cleanup.callback(first.discard_files)
        drive([first], 1, display)
        if failed := _failure(first):
            return failed, True
        if not (first.checkpoint and first.files):
            return of_parity(_LABELS, resuming.nothing_saved(first.training())), True
        display.say(f"It saved after step {first.checkpoint.next_step - 1}, and now starts again.")
        launch = replace(_launch(experiment, 1), last_step=COMPARED_STEPS)
        with plan.protection.building(Path("/"), first.files):
            drive([second := RecordedRun(launch, None, COMPARED_SECONDS)], 1, display)
    if failed := _failure(second):
        return failed, False
    evidence = first.training(), first.checkpoint, second.training()
    return of_parity(_LABELS, resuming.judge(*evidence)), not resuming.has_begun_anew(*evidence)


def _failure(run: RecordedRun) -> Comparison | None:
    if run.status == "completed" or run.is_out_of_time:
        return None
    parity = Parity.of([doubt("run", "a launch failed")])
    return of_parity(_LABELS, parity, f"{run.title} failed: {run.error}")


def _planned(options: CheckOptions) -> tuple[Plan, float]:
    """Also returns how long the script may take to save."""
    request = options.request()
    if options.writable:
        raise BenchError(
            "--resume starts the script on a copy of what it has written, so it needs all writes "
            "to be held back. Drop --writable and --allow writes."
        )
    unbroken, resumed = (replace(request.arms[0], label=label) for label in _LABELS)
    if options.resume_with is not None:
        resumed = replace(resumed, settings={**resumed.settings, "run": options.resume_with})
    both = replace(request, arms=[unbroken, resumed], mode="sequential", repeats=1)
    plan = make_plan(replace(both, budget_seconds=None, protection=Protection()))
    return plan, request.budget_seconds or _SECONDS_TO_SAVE


def _launch(experiment: Experiment, number: int) -> ScriptLaunch:
    """bench seeds nothing here: a generator that the script forgets must differ, as it would."""
    arm = experiment.plan.arms[number]
    assert isinstance(arm, ScriptArm)
    folder, steps = experiment.folder / arm.label, arm.job_steps(experiment.plan) or _MOST_STEPS
    config = ObserverConfig(str(folder), as_written=True, checks_resuming=True)
    launch = arm.launch(experiment, "run", config, {}, steps, 1)
    return replace(launch, say=lambda _: None)  # it would advise --writable
