"""The script arm: a user's own training script, unedited, which bench watches from inside."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from bench.analysis.probe_events import unobserved_probe
from bench.analysis.remedies import BY_KEY, override_of
from bench.analysis.steps import waiting_share
from bench.errors import BenchError
from bench.jobs.arms import Arm
from bench.launch.arm import BASELINE_FOLDER, ExperimentState, Plan, PlannedArm
from bench.launch.program import Program
from bench.launch.script_alignment import Alignment
from bench.launch.script_probes import AlignedRun, AsWrittenRun, ProbeRun
from bench.launch.script_run import ScriptLaunch, ScriptRun
from bench.launch.spec import Controls, most_untimed
from bench.launch.turns import drive
from bench.parity.evidence import BLIND_SPOTS
from bench.store import owner, write
from bench.store.schema import Probe, StoredCommand
from bench.textfile import expanded
from bench.wire.ledger import ProfilePlan
from bench.wire.observed import ALIGNED_STEPS, ObserverConfig

UNTIMED_STEPS = 10
_FEWEST_STEPS_FOR_WAITS = 50
_SEVERAL_HOSTS = re.compile(
    r"^(\S*/)?(srun|sbatch|ssh|pdsh) |--(nnodes|num[-_]nodes|num[-_]machines)[= ](?!1( |$|:1))"
)
_SEEDED = {"BENCH_SEEDS": "1"}
"""Timed launches run side by side, and must not all draw the same port or file name."""
_PROBE_VARIABLES = _SEEDED | {"TORCH_COMPILE_DISABLE": "1"}
"""The aligned steps' hooks would break compiled graphs, and compiling them would take minutes."""


@dataclass(frozen=True)
class ScriptArm(PlannedArm):
    noun = "script"
    trains_the_job, is_paced = False, True
    description = "Your own PyTorch script, unedited and watched from inside; see --script"
    shared_keys = ("max_steps", "untimed_steps", "hang_seconds")
    keys = ("run", "cwd", "added_delay", *shared_keys)

    label: str
    program: Program
    limits: dict[str, int]
    """The values of those `shared_keys` that were given."""
    remedies: dict[str, str] = field(default_factory=dict)
    """Each `remedy.NAME` with its value."""
    python: Path | None = None
    """The interpreter of the environment that is activated for it."""
    added_delay: float = 0.0

    @classmethod
    def from_typed(cls, arm: Arm) -> "ScriptArm":
        python = _interpreter(arm) if arm.python else None
        activated = replace(arm, python=None, env={**arm.env, **_activation(python)})
        program, limits = Program.of(activated, [*cls.keys, "python", *BY_KEY]), {}
        if _SEVERAL_HOSTS.search(" ".join(program.words)):
            raise BenchError(
                f"{arm.label}: bench cannot yet watch a script on several hosts. Start bench on "
                "one host with a command for that host alone, or time it as a `command` arm."
            )
        for key in (key for key in cls.shared_keys if key in arm.settings):
            text, least = str(arm.settings[key]).removesuffix(".0"), int(key != "untimed_steps")
            if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
                raise BenchError(
                    f"{key} cannot be {text!r} for a script. Give a whole number from {least}."
                )
            limits[key] = int(text)
        remedies = {key: str(value) for key, value in arm.settings.items() if key in BY_KEY}
        remedies = {key: value for key, value in remedies.items() if override_of(key, value)}
        delay = str(arm.settings.get("added_delay", 0))
        if not re.fullmatch(r"(\d|10)(\.\d*)?(e-\d+)?", delay):
            raise BenchError(f"added_delay cannot be {delay!r}. Give a number from 0 to 10.")
        return cls(arm.label, program, limits, remedies, python, float(delay))

    @classmethod
    def as_typed(cls, stored: StoredCommand, env: Mapping[str, str], keep_seed: bool) -> Arm:
        settings = dict(stored.settings)
        return Arm(stored.label, stored.stack, settings.pop("python", None), env, settings)

    @property
    def variables(self) -> Mapping[str, str]:
        return {k: v for k, v in self.program.env.items() if k not in _activation(self.python)}

    @property
    def _options(self) -> dict[str, object]:
        own = {"python": self.python and str(self.python), "added_delay": self.added_delay}
        return self.program.settings | self.remedies | {k: v for k, v in own.items() if v}

    @property
    def is_open_ended(self) -> bool:
        return "max_steps" not in self.limits

    @property
    def protected_folder(self) -> Path:
        return self.program.folder

    def stored(self, plan: Plan) -> StoredCommand:
        return StoredCommand(
            stack=self.noun,
            label=self.label,
            position=plan.arms.index(self),
            settings=self._options | self.limits,
            env=plan.stored_env(self),
        )

    def describe(self, plan: Plan) -> str:
        return f"{self.label}: {self.program}"

    def job_steps(self, plan: Plan) -> int:
        return self.limits.get("max_steps", 0)

    def probe(self, experiment: ExperimentState) -> list[Probe] | None:
        if (saved := self._probe_folder(experiment) / "probe.json").exists():
            return [Probe.model_validate_json(saved.read_text())]
        run, probe = self.watch(experiment)
        if not probe:
            return self._without_a_probe(experiment, run)
        used = Path(probe.observed.python or "") if probe.observed else None
        if self.python and used and used.parent.resolve() != self.python.parent.resolve():
            raise BenchError(
                f"{self.label} was to run under {self.python}, but its command started {used}. "
                "Start it with a plain `python` or launcher, which that environment must have."
            )
        write.write_record(saved, probe)
        return [probe]

    def watch(self, experiment: ExperimentState) -> tuple[ProbeRun, Probe | None]:
        """Returns the evidence of its work, with the launch that failed if there is none."""
        folder, is_alone = self._probe_folder(experiment), experiment.plan.reach.is_alone
        (baseline := folder.with_name(BASELINE_FOLDER)).mkdir(parents=True, exist_ok=True)
        config = ObserverConfig(
            str(folder), baseline=str(baseline), is_alone=is_alone, compares_layers=not is_alone
        )
        alignment = Alignment(baseline, partial(self._run_aligned, experiment))
        run, probe = alignment.run(config)
        if probe and probe.observed and not BLIND_SPOTS & {*probe.observed.obstacles}:
            watched = self._run_as_written(experiment, folder / "as-written")
            if watched.status != "completed" and not watched.is_out_of_time:
                return watched, None
            # On a GPU, fp32 and uncompiled, the aligned steps may be ten times slower.
            pace = min(probe.step_seconds, watched.step_seconds())
            probe = probe.model_copy(update={"step_seconds": pace})
            assert probe.observed
            probe.observed.as_written = watched.read(baseline / "steps.jsonl", probe.observed)
        if probe:
            alignment.keep()
        return run, probe

    def _probe_folder(self, experiment: ExperimentState) -> Path:
        return experiment.folder / "probes" / write.folder_name(experiment.record, self.label)

    def _without_a_probe(self, experiment: ExperimentState, run: ProbeRun) -> list[Probe] | None:
        if not run.fault:
            self.fail_in_probe(experiment, run)
            return None
        experiment.display.say(f"{run.title} {run.status}: {run.error}")
        return [unobserved_probe(run.seconds)]

    def waiting_share(self, experiment: ExperimentState, deadline: float | None) -> float | None:
        """The launch is no shorter than a timed one, since a full queue hides waits for a while."""
        folder = experiment.folder / "waits" / write.folder_name(experiment.record, self.label)
        config = ObserverConfig(str(folder), measures_waits=True)
        cap = experiment.record.steps_of(1)
        if cap and deadline:  # a budget may give later repeats more steps than the first
            cap = max(cap, _FEWEST_STEPS_FOR_WAITS)
        steps, untimed = self._lengths(experiment, cap)
        launch = self.launch(experiment, "looking for waits", config, {}, steps, untimed)
        # With a deadline, the launch gets ten chances to stop.
        run = _run_alone(experiment, launch, max(1, steps // 10) if deadline else steps, deadline)
        if run.is_cut_short and run.steps_done < _FEWEST_STEPS_FOR_WAITS:
            return None
        return waiting_share(run.rank_events, untimed)

    def open_profile(self, experiment: ExperimentState, plan: ProfilePlan) -> ScriptRun:
        folder, is_lockstep = (
            self.new_profile_folder(experiment),
            experiment.plan.mode == "lockstep",
        )
        config = ObserverConfig(str(folder), profile=asdict(plan))
        variables = Controls.for_scripts(is_lockstep).for_a_profile().variables
        launch = self.launch(experiment, "profile", config, variables, plan.last_step, 0)
        return ScriptRun(launch, folder, experiment.nvml, is_lockstep)

    def open_run(self, experiment: ExperimentState, repeat: int) -> ScriptRun:
        probes = experiment.probes.get(self.label, [])
        seen = probes[-1].observed if probes else None
        steps, untimed = self._lengths(experiment, experiment.record.steps_of(repeat))
        lockstep, stored = experiment.plan.mode == "lockstep", self.stored(experiment.plan)
        controls = Controls.for_scripts(lockstep)
        record = write.run_record(
            experiment.record,
            self.label,
            repeat,
            stack=self.noun,
            options=self._options,
            env=stored.env,
            controls=controls.recorded(),
            hosts=[experiment.record.host],
            planned_steps=steps,
            untimed_steps=untimed,
            probes=probes,
            revision=self.program.revision(),
            notes=experiment.record.notes,
        )
        if seen:
            facts = ("workers", "device", "job_steps", "python", "versions")
            record = record.model_copy(update={name: getattr(seen, name) for name in facts})
        # Only in a folder that is let through can a launch find another one's checkpoint.
        is_shared = bool(experiment.plan.protection.writable)
        earlier = _earlier_launches(experiment.folder) if is_shared else None
        folder = write.new_attempt(experiment.folder, record)
        config = ObserverConfig(
            str(folder),
            samples_per_pass=seen.samples_per_pass if seen else None,
            counts_samples=not seen or seen.counts_samples is not False,
            earlier_launches=earlier,
            added_delay=self.added_delay,
        )
        role = f"repeat {repeat}"
        launch = self.launch(experiment, role, config, controls.variables, steps, untimed)
        run = ScriptRun(launch, folder, experiment.nvml, lockstep)
        run.on_end.enter_context(owner.hold(folder))
        return run

    def _lengths(self, experiment: ExperimentState, cap: int | None) -> tuple[int, int]:
        """Returns the steps of a timed launch, and how many of them are warm-up."""
        probes = experiment.probes.get(self.label, [])
        own = [probe.observed.job_steps for probe in probes if probe.observed]
        lengths = (self.job_steps(experiment.plan), cap, *own)
        steps = min(filter(None, lengths), default=1)
        return steps, min(self.limits.get("untimed_steps", UNTIMED_STEPS), most_untimed(steps))

    def launch(
        self,
        experiment: ExperimentState,
        role: str,
        config: ObserverConfig,
        variables: dict[str, str],
        steps: int,
        untimed: int,
    ) -> ScriptLaunch:
        title, hang_seconds = f"{self.label} ({role})", self.limits.get("hang_seconds")
        protection, say = experiment.plan.protection, experiment.display.say
        overrides = (override_of(key, value) for key, value in self.remedies.items())
        config = replace(config, overrides=[asdict(each) for each in overrides if each])
        return ScriptLaunch(
            title, self.program, config, variables, steps, untimed, hang_seconds, protection, say
        )

    def _run_aligned(self, experiment: ExperimentState, config: ObserverConfig) -> AlignedRun:
        experiment.before_launch()
        launch = self.launch(experiment, "probe", config, _PROBE_VARIABLES, ALIGNED_STEPS, 1)
        run = AlignedRun(launch, Path(config.folder), experiment.nvml, lockstep=False)
        drive([run], launch.last_step, experiment.display)
        return run

    def _run_as_written(self, experiment: ExperimentState, folder: Path) -> AsWrittenRun:
        experiment.before_launch()
        config, reach = ObserverConfig(str(folder), as_written=True), experiment.plan.reach
        steps = max(ALIGNED_STEPS, min(reach.steps, self.limits.get("max_steps", reach.steps)))
        launch = self.launch(experiment, "as written", config, _SEEDED, steps, 1)
        run = AsWrittenRun(launch, experiment.nvml, reach.seconds)
        drive([run], 1, experiment.display)
        return run


def _interpreter(arm: Arm) -> Path:
    if not (found := shutil.which(expanded(str(arm.python)))):
        raise BenchError(f"The arm {arm.label}: python={arm.python} is not a program.")
    if "PATH" in arm.env:
        raise BenchError(f"The arm {arm.label}: python= sets PATH. Drop env.PATH, or python=.")
    return Path(found).absolute()


def _activation(python: Path | None) -> dict[str, str]:
    if not python:
        return {}
    path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    return {"PATH": path, "VIRTUAL_ENV": str(python.parent.parent)}


def _earlier_launches(experiment: Path) -> tuple[float, float] | None:
    """Returns the time from the experiment's first launch until now, if there has been one."""
    created = [folder.stat().st_mtime for folder in experiment.glob("probes/*/logs")]
    return (min(created), time.time()) if created else None


def _run_alone(
    experiment: ExperimentState,
    launch: ScriptLaunch,
    turn_steps: int,
    deadline: float | None = None,
) -> ScriptRun:
    shutil.rmtree(launch.config.folder, ignore_errors=True)
    experiment.before_launch()
    run = ScriptRun(launch, Path(launch.config.folder), experiment.nvml, lockstep=False)
    drive([run], turn_steps, experiment.display, deadline)
    return run
