"""The runner arm: bench's own training loop on one stack."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.analysis.goal import Goal
from bench.analysis.probe_events import read_probe
from bench.errors import BenchError
from bench.job_keys import Job, Measurement
from bench.jobs.arms import JOB_PREFIX, Arm, per_host
from bench.jobs.calendar import Calendar
from bench.launch import runner_as_script
from bench.launch.arm import ExperimentState, Plan, PlannedArm
from bench.launch.environment import Environment
from bench.launch.rank_run import RankRun
from bench.launch.scratch import ScratchFolder
from bench.launch.script_arm import ScriptArm
from bench.launch.spec import Controls, LaunchSpec, most_untimed
from bench.launch.timed_run import Monitor, TimedRun
from bench.launch.turns import drive
from bench.store import checkpoints, owner, write
from bench.store.replay import read_events
from bench.store.schema import Probe, RunRecord, StoredArm
from bench.tasks.load import load_task
from bench.wire.events import Resumed
from bench.wire.ledger import ProfilePlan
from bench.wire.rank_config import PROBE_CLIP_LIMIT, PROBE_STEPS, RankConfig

PROBE_SETTINGS = ("dropout", "max_grad_norm", "timed_tf32", "timed_micro_batch")
"""The keys that `probe_spec` sets beside the execution settings."""
_UNSTORED_OPTIONS = {"deepspeed": {"mixed_precision": True}}
"""How a stack behaved before it had these options, so that an older run goes on as it began."""


@dataclass(frozen=True)
class RunnerArm(PlannedArm):
    noun = "runner"
    trains_the_job = is_paced = True

    label: str
    stack: str
    runner: str
    environment: Environment
    workers: int
    options: dict[str, Any]
    job: Job
    versions: dict[str, str]
    packages: dict[str, str]
    default_options: dict[str, Any]
    tunable_options: Mapping[str, tuple[list[Any], str | None]] = field(default_factory=dict)
    sharded_parts: frozenset[str] = frozenset()

    @classmethod
    def among(cls, plan: Plan) -> list["RunnerArm"]:
        """Returns the arms that train bench's job, for code that reads or changes that job."""
        return [arm for arm in plan.arms if isinstance(arm, cls)]

    @classmethod
    def as_typed(cls, stored: StoredArm, env: Mapping[str, str], keep_seed: bool) -> Arm:
        shared = {*Measurement.names(), *([] if keep_seed else ["seed"])}
        keys = {JOB_PREFIX + key: value for key, value in stored.job.items() if key not in shared}
        keys |= _UNSTORED_OPTIONS.get(stored.stack, {}) | stored.options
        keys["workers"] = stored.workers
        return Arm(stored.label, stored.stack, stored.python, env, keys)

    @property
    def variables(self) -> Mapping[str, str]:
        return dict(self.environment.variables)

    def with_seed(self, seed: int) -> "RunnerArm":
        return replace(self, job=self.job.changed("recipe", seed=seed))

    def stored(self, plan: Plan) -> StoredArm:
        return StoredArm(label=self.label, job=self.job.values(), **self._recorded(plan))

    def describe(self, plan: Plan) -> dict[str, Any]:
        job: dict[str, Any] = {k: "all" if v is None else v for k, v in self.job.values().items()}
        return (
            {"stack": self.stack, "workers": self.workers}
            | {"accumulation": job["global_batch"] // self.workers // job["micro_batch"]}
            | job
            | {"repeat": "auto" if plan.auto else plan.repeats or "by budget"}
            | ({"seed": ",".join(map(str, plan.seeds))} if plan.seeds else {})
            | {f"option {key}" if key in job else key: v for key, v in self.options.items()}
            | {f"env.{name}": value for name, value in plan.stored_env(self).items()}
            | {"interpreter": self.environment.python}
            | self.versions
        )

    def job_steps(self, plan: Plan) -> int:
        return plan.assets(self.job).job_steps

    def step_seconds(self, probe: Probe) -> float:
        return probe.step_seconds * (1 + self.job.execution.added_delay)  # a probe adds no delay

    def evaluations(self, plan: Plan) -> int:
        return self._calendar(plan, evaluates=True).evaluations(self.job_steps(plan))

    def evaluation_steps(self, plan: Plan) -> float:
        split = plan.assets(self.job).eval
        # A forward pass is about a third of a step.
        return split.samples / self.job.recipe.global_batch / 3 if split else 0

    def probe(self, experiment: ExperimentState) -> list[Probe] | None:
        """Low precision moves a large model's gradients too far to check a stack's arithmetic, so
        every arm is probed in fp32, and in its own precision too."""
        precisions = dict.fromkeys(["fp32", str(self.job.execution.precision)])
        name, probes = write.folder_name(experiment.record, self.label), []
        for precision in precisions if experiment.plan.assets(self.job).train else ():
            spec = self.probe_spec(experiment.plan, precision)
            folder = experiment.folder / "probes" / f"{name}-{precision}"
            end = read_events(folder, 0).end
            if not (
                (end and end.status == "completed") or self._run_probe(experiment, spec, folder)
            ):
                return None
            probes.append(read_probe(folder, spec.config))
        return self._with_observer(experiment, probes)

    def _with_observer(self, experiment: ExperimentState, probes: list[Probe]) -> list[Probe]:
        """Only the observer's evidence can be held against a script's."""
        plan = experiment.plan
        if not probes or plan.hosts > 1 or not any(isinstance(x, ScriptArm) for x in plan.arms):
            return probes
        spec = self.spec(plan, "watched", steps := self.job_steps(plan), 0)
        config = replace(spec.config, job=spec.config.job | {"shows_labels": True})
        with ScratchFolder() as folder:
            program = runner_as_script.program(replace(spec, config=config), folder)
            _, watched = ScriptArm(self.label, program, {"max_steps": steps}).watch(experiment)
        if watched and watched.observed:
            watched.observed.job_steps = steps
        return [*probes[:-1], probes[-1].model_copy(update={"as_script": watched})]

    def open_profile(self, experiment: ExperimentState, plan: ProfilePlan) -> RankRun:
        folder, is_lockstep = (
            self.new_profile_folder(experiment),
            experiment.plan.mode == "lockstep",
        )
        fields: dict[str, Any] = {"profile": asdict(plan), "profile_folder": str(folder)}
        spec = self.spec(experiment.plan, "profile", plan.last_step, 0, **fields)
        spec = replace(spec, controls=spec.controls.for_a_profile())
        return RankRun(spec, folder, experiment.nvml, is_lockstep, experiment.hosts)

    def open_run(self, experiment: ExperimentState, repeat: int) -> TimedRun:
        resumed = experiment.unfinished.get(repeat, {}).get(self.label)
        plan, step = experiment.plan, resumed.step if resumed else 0
        cap = experiment.record.steps_of(repeat)
        cap = resumed.run.record.planned_steps if resumed and step else cap
        spec = self.timed_spec(
            plan, f"repeat {repeat}", cap, repeat in experiment.record.scored_steps
        )
        record = self._run_record(experiment, repeat, spec)
        if resumed:
            home = resumed.run.path
            folder, record = write.reopen_run(home, resumed.run.record, record, step)
        else:
            home = folder = write.new_attempt(experiment.folder, record)
        if step:
            saved = str(checkpoints.folder_of(home, step))
            config = replace(spec.config, checkpoint=saved, steps_done=step)
            spec = replace(spec, config=config, title=f"{spec.title} from step {step}")
        earlier = [e for e in resumed.run.events.evaluations if e.step <= step] if resumed else []
        lock = owner.hold(home)
        run = TimedRun(spec, folder, experiment, self._monitor(plan, spec, home, record), earlier)
        run.on_end.enter_context(lock)
        if resumed:
            run.events.record(Resumed(step, resumed.alone))
            for text in resumed.passed_over:
                run.note(text)
        return run

    def spec(self, plan: Plan, role: str, last_step: int, untimed: int, **more: Any) -> LaunchSpec:
        """`more` holds fields of RankConfig that differ from those of a plain training launch."""
        job, assets, task = self.job, plan.assets(self.job), load_task(self.job.recipe.task)
        threads = job.execution.threads or 1
        controls = Controls.sequential(threads, plan.device)
        # The stack waits longer than bench does, so that bench is the one to name a hang.
        timeout = max(3600, int(2 * job.measurement.hang_seconds))
        if plan.mode == "lockstep":  # a stopped arm must outlast the others' turns
            most = max(per_host(arm.workers, plan.hosts) for arm in self.among(plan))
            controls = controls.in_lockstep(threads, per_host(self.workers, plan.hosts), most)
            timeout = 7 * 86400
        config = RankConfig(
            runner=self.runner,
            options=self.options,
            workload=task.workload,
            job=job.values_for_runners() | {"task_class": task.reference},
            workers=self.workers,
            device=plan.device,
            initial_state=str(assets.state.folder),
            train_folder=str(assets.train.folder) if assets.train else None,
            schedule_steps=assets.job_steps,
            timeout_seconds=timeout,
            model_class=assets.state.model_class,
            is_trial=plan.is_trial,
            **more,
        )
        title, hosts = f"{self.label} ({role})", self.workers // per_host(self.workers, plan.hosts)
        environment, label = self.environment, self.label
        return LaunchSpec(title, label, config, environment, controls, last_step, untimed, hosts)

    def timed_spec(
        self, plan: Plan, role: str, cap: int | None, scored: bool = False
    ) -> LaunchSpec:
        """A run that `cap` shortens only measures speed, unless it is to be `scored`."""
        assets = plan.assets(self.job)
        steps = min(assets.job_steps, cap or assets.job_steps)
        untimed = min(self.job.measurement.untimed_steps, most_untimed(steps))
        evaluates = scored or steps == assets.job_steps
        data = str(assets.eval.folder) if assets.eval and evaluates else None
        return self.spec(plan, role, steps, untimed, eval_folder=data)

    def probe_spec(self, plan: Plan, precision: str) -> LaunchSpec:
        spec = self.spec(plan, f"{precision} probe", PROBE_STEPS, 1, probe=True)
        job = spec.config.job
        changes = {"precision": precision, "dropout": 0.0, "tf32": False}
        changes |= {"timed_tf32": job["tf32"], "timed_micro_batch": job["micro_batch"]}
        if math.isfinite(job["max_grad_norm"]):
            changes["max_grad_norm"] = min(job["max_grad_norm"], PROBE_CLIP_LIMIT)
        if precision != job["precision"]:
            # fp32 activations take twice the room that the arm's micro-batch was chosen for.
            changes["micro_batch"] = math.ceil(job["micro_batch"] / 2)
        return replace(spec, config=replace(spec.config, job=job | changes))

    def _run_probe(self, experiment: ExperimentState, spec: LaunchSpec, folder: Path) -> bool:
        shutil.rmtree(folder, ignore_errors=True)
        experiment.before_launch()
        run = RankRun(spec, folder, experiment.nvml, hosts=experiment.hosts)
        try:
            # Each turn is one step. Otherwise the other ranks would begin a step, and time it,
            # while rank 0 is still copying the weights after the step before.
            drive([run], 1, experiment.display)
        finally:
            if run.status != "completed":
                self.fail_in_probe(experiment, run)
        if run.cause == "task":
            raise BenchError(run.error)
        return run.status == "completed"

    def _calendar(self, plan: Plan, evaluates: bool) -> Calendar:
        job, train = self.job, plan.assets(self.job).train
        samples = train.samples if train else 0
        return Calendar(job.monitoring, samples, job.recipe.global_batch, evaluates)

    def _monitor(self, plan: Plan, spec: LaunchSpec, home: Path, record: RunRecord) -> Monitor:
        job, assets, task = self.job, plan.assets(self.job), load_task(self.job.recipe.task)
        split = assets.eval if spec.config.eval_folder else None
        is_whole = spec.last_step == assets.job_steps  # a shortened run is scored only at its end
        return Monitor(
            self._calendar(plan, evaluates=split is not None and is_whole),
            Goal.of(job.monitoring.values(), task.scores),
            partial(task.score, job, split) if split else None,
            assets.state.tokenizer_files,
            home,
            checkpoints.job_digest(record),
        )

    def _recorded(self, plan: Plan) -> dict[str, Any]:
        """Returns the fields that the experiment's record and each run's record share."""
        found = {name: getattr(self, name) for name in ("stack", "workers", "options", "versions")}
        found |= {"python": self.environment.python, "env": plan.stored_env(self)}
        return found | {"contents": plan.assets(self.job).contents}

    def _run_record(self, experiment: ExperimentState, repeat: int, spec: LaunchSpec) -> RunRecord:
        job, task, stored = self.job, load_task(self.job.recipe.task), experiment.record
        return write.run_record(
            stored,
            self.label,
            repeat,
            **self._recorded(experiment.plan),
            synthetic=task.is_synthetic(job),
            device=spec.config.device,
            recipe=job.recipe.values() | job.task_settings.values(),
            execution=job.execution.values(),
            course=job.monitoring.values(),
            scores=dict(task.scores),
            controls=spec.controls.recorded(),
            job_steps=spec.config.schedule_steps,
            planned_steps=spec.last_step,
            untimed_steps=spec.untimed_steps,
            hosts=[stored.host, *stored.other_hosts][: spec.hosts],
            packages=dict(sorted(self.packages.items())),
            probes=experiment.probes.get(self.label, []),
            notes=[*stored.notes, *experiment.plan.assets(job).notes],
        )
