"""Measures a script at one commit against the same script at another."""

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.analysis.bisection import Measurement, Reason, State
from bench.analysis.comparison import Comparison
from bench.analysis.judging import judge
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display, Forecast
from bench.errors import BenchError
from bench.experiment import commit_copy, profiling
from bench.experiment.building import Unbuildable, built
from bench.experiment.check import probe_arms
from bench.experiment.checkouts import Repository
from bench.experiment.repeats import Experiment
from bench.experiment.scheduling import Schedule
from bench.jobs.arms import Arm
from bench.launch.arm import Plan
from bench.launch.program import Program
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.store.schema import TRIALS_FOLDER

_SHORT_HASH = 10


@dataclass
class CommitPairs:
    repository: Repository
    ends: tuple[str, str]
    """The good commit and the bad one."""
    request: Request
    """It has the script as its only arm."""
    setup: str | None
    folder: Path
    display: Display

    @contextmanager
    def arm_at(self, commit: str) -> Iterator[Arm]:
        """Checks the commit out, builds it, and yields the script as it runs there."""
        script = self.request.arms[0]
        label = commit[:_SHORT_HASH]
        with self.repository.checkout(commit) as root:
            cwd, log = root / self.repository.subfolder, self.folder / f"setup-{label}.log"
            env = {**script.env, **commit_copy.variables_for(self.repository, root, self.ends)}
            for_setup = env | {"BENCH_REPO": str(self.repository.root)}
            with built(self.setup, root, for_setup, self.request.protection, log) as installed:
                command = self._command(cwd, installed)
                settings = {**script.settings, "cwd": str(cwd), "run": command}
                arm = replace(script, label=label, env=env, settings=settings)
                try:
                    Program.of(arm, settings)
                except BenchError as error:
                    raise Unbuildable(str(error)) from None
                yield arm

    def _command(self, cwd: Path, installed: Mapping[Path, Path]) -> str:
        """An untracked program such as .venv/bin/python is taken from the user's checkout, and one
        that only --setup has installed from where it really lies."""
        program, *words = shlex.split(str(self.request.arms[0].settings["run"]))
        own = self.repository.root / self.repository.subfolder / program
        if os.sep in program:
            places = [own]
            if not (cwd / program).exists() and own.exists() and not self.repository.tracks(own):
                program = str(own)
        else:
            places = [Path(folder, program) for folder in os.get_exec_path()]
        if not shutil.which(cwd / program if os.sep in program else program):
            found = (installed.get(place.parent.resolve() / place.name) for place in places)
            program = str(next(filter(None, found), program))
        return shlex.join([program, *words])

    def measure(
        self,
        old: tuple[str, Arm],
        commit: str,
        reason: Reason | None,
        threshold: float | None,
        explains: bool = False,
    ) -> Measurement:
        """Looks for `reason`, or for either. `threshold` replaces the user's one for speed. With
        `explains`, a slower commit is also profiled."""

        def found(state: State, why: Reason | None, comparison: Comparison) -> Measurement:
            errors = (run.error for run in reversed(comparison.examples) if run and run.error)
            return Measurement(commit, old[0], state, why, comparison, next(errors, None))

        auto = self.request.auto
        assert auto
        own = [f"speed={threshold}"] if threshold else []
        # Memory decides nothing here, and must not ask for more repeats.
        auto = auto.model_copy(update={"thresholds": [*auto.thresholds, *own, "memory=0.99"]})
        try:
            with self.arm_at(commit) as new:
                plan = make_plan(replace(self.request, arms=[old[1], new], auto=auto))
                self.display.forecast = Forecast(f"Checking the work of {new.label}")
                trial = replace(plan, auto=None)
                (check,) = probe_arms(trial, self.folder / TRIALS_FOLDER, self.display)
                level = check.parity.level_without(auto.allowed)
                if any(run and run.error for run in check.examples):
                    return found("broken", None, check)
                if level == "different":
                    # Its speed would be that of other work, which tells nothing about a slowdown.
                    return found("undecided" if reason == "speed" else "bad", "work", check)
                if reason == "work":
                    return found("undecided" if level == "unknown" else "good", None, check)
                timed = self._time(plan, check, explains)
        except Unbuildable as error:
            return Measurement(commit, old[0], "broken", error=str(error))
        verdict = next(each.verdict for each in timed.outcomes if each.metric.name == "speed")
        if verdict == "regression":
            return found("bad", "speed", timed)
        broken = any(run and run.error for run in timed.examples)
        return found(
            "good" if verdict == "pass" else "broken" if broken else "undecided", None, timed
        )

    def _time(self, plan: Plan, check: Comparison, explains: bool) -> Comparison:
        assert plan.auto
        experiment = Experiment.create(
            plan, self.folder, check.candidate, self.display, Coordinator()
        )
        experiment.probes |= {run.record.label: run.record.probes for run in check.examples if run}
        experiment.fall_back_if_too_large()
        if any(arm.is_open_ended for arm in plan.arms):
            experiment.keep_launches_brief()
        Schedule(experiment).run_repeats([1])
        if explains:
            profiling.profile(experiment)
        rules = plan.auto.thresholds, [*plan.auto.allowed, "unknown"]
        return judge(experiment.folder, None, check.baseline, *rules).comparisons[0]
