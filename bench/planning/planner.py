"""Resolves a request into a plan. Whatever can be refused is refused here."""

import dataclasses
import os
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bench import plugins, redaction, units
from bench.analysis.judging import checked_rules
from bench.collect.machine import describe_host, physical_cores
from bench.errors import BenchError, require_utf8, suggest
from bench.job_keys import Execution, Job, Measurement, Monitoring
from bench.jobs.arms import JOB_PREFIX, Arm, per_host
from bench.jobs.load import FULL_JOB, SMOKE_JOB, JobDraft, read_job
from bench.launch.arm import Plan, PlannedArm
from bench.launch.environment import Environment
from bench.launch.kinds import kind_of
from bench.launch.runner_arm import RunnerArm
from bench.planning import assets, auto, cautions, micro_batch, models
from bench.planning.request import Request
from bench.planning.survey import Stack, Survey
from bench.store.schema import Host, JobFile
from bench.tasks.load import load_task
from bench.wire.architectures import packing_obstacle

_SMALLEST_FILE_LIMIT = 2**20
_CPU_WORKERS = 2
_OWN_JOB_REPEATS = 3


def make_plan(request: Request) -> Plan:
    _check_surroundings(request)
    plan = _plan(request)
    plan = dataclasses.replace(plan, is_trial=request.is_trial, protection=request.protection)
    if folders := [folder for arm in plan.arms if (folder := arm.protected_folder)]:
        request.protection.choose(folders)
    if not request.is_trial:
        stored = list(cautions.allocation_warnings(plan.host))
        notes = [*plan.notes, *stored, *cautions.neighbour_warnings()]
        plan = dataclasses.replace(plan, notes=notes, warnings=[*plan.warnings, *stored])
    if not (rule := request.auto):
        return plan
    jobs = [arm.job for arm in RunnerArm.among(plan)]
    if len(plan.arms) < 2 or any(job.recipe.max_steps == 0 for job in jobs):
        raise BenchError(
            "--repeat auto goes on until the arms' speeds are told apart, so it needs two arms "
            "that train. Add one, or give a number of repeats."
        )
    keys = {key for job in jobs for key in (*job.recipe.names(), *job.task_settings.names())}
    scores = {name for job in jobs for name in load_task(job.recipe.task).scores}
    checked_rules(rule.thresholds, rule.allowed, keys, scores, len(jobs) < len(plan.arms))
    return dataclasses.replace(plan, auto=rule, repeats=None if plan.budget_seconds else 1)


def _check_surroundings(request: Request) -> None:
    require_utf8(str(Path.cwd()))
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < _SMALLEST_FILE_LIMIT:
        raise BenchError(f"Files may have only {units.size(limit)} here. Raise `ulimit -f`.")
    for variables in (os.environ, *(arm.env for arm in request.arms)):
        redaction.remember("", variables)


def own_job_arms(request: Request) -> list[PlannedArm]:
    """Plans the scripts and commands, and refuses the options that cannot apply to them."""
    trainers = _training_the_job(request)
    others = [_plan_own_job(arm, request) for arm in request.arms if arm not in trainers]
    for other in others:
        if request.hosts > 1:
            raise BenchError(
                f"A {other.noun} starts its own processes, so bench cannot spread it over hosts. "
                f"Drop the {other.noun} arm, or add --launcher local."
            )
        if request.seeds:
            raise BenchError(f"bench cannot seed a {other.noun}. Drop --seeds, or that arm.")
        paces = request.mode == "lockstep" or request.budget_seconds
        if paces and not other.is_paced:
            raise BenchError(
                f"bench cannot pace or shorten a {other.noun}. Drop --mode lockstep and --budget, "
                "or run it with --script."
            )
    shared = {key for other in others for key in other.shared_keys}
    unused = [f"--set {key}" for key in request.overrides if key not in shared]
    unused += ["--job"] * bool(request.job) + ["--workers"] * bool(request.workers)
    if unused and not trainers:
        takes = f" --set takes only {', '.join(sorted(shared))} here." if shared else ""
        raise BenchError(
            f"A {others[0].noun} brings its own job, so {unused[0]} would change nothing. Drop it, "
            f"and make that change in the {others[0].noun} itself.{takes}"
        )
    return others


def _plan(request: Request) -> Plan:
    trainers, others = _training_the_job(request), own_job_arms(request)
    mode = request.mode if all(other.is_paced for other in others) else "sequential"
    if trainers:
        plan = _plan_job(dataclasses.replace(request, arms=trainers, mode=mode))
        planned = {arm.label: arm for arm in (*plan.arms, *others)}
        arms = [planned[arm.label] for arm in request.arms]
        return dataclasses.replace(plan, arms=arms)
    host = describe_host(_surveyed(request, Environment(), {}).gpus)
    mode = mode or ("sequential" if host.gpus else "lockstep")
    repeats = request.repeats
    if not repeats and not request.budget_seconds and not any(o.is_open_ended for o in others):
        repeats = _OWN_JOB_REPEATS if all(other.is_paced for other in others) else 1
    budget = request.budget_seconds
    return Plan(others, others[0].noun, host, mode, repeats, assets.Prepared(), (), budget)


def _plan_own_job(arm: Arm, request: Request) -> PlannedArm:
    kind = kind_of(arm.stack)
    shared = {key: value for key, value in request.overrides.items() if key in kind.shared_keys}
    return kind.from_typed(dataclasses.replace(arm, settings=shared | dict(arm.settings)))


def _training_the_job(request: Request) -> list[Arm]:
    return [arm for arm in request.arms if kind_of(arm.stack).trains_the_job]


def _plan_job(request: Request) -> Plan:
    if request.job:  # a mistyped key is refused before the seconds that a survey takes
        request.job.updated(request.overrides, "--set").checked()
    environments = [Environment.of(arm.python, arm.env) for arm in request.arms]
    surveys = _survey(request, request.arms, environments)
    host = describe_host(_common_gpus(request.arms, surveys).gpus)
    draft = request.job or read_job(FULL_JOB if host.gpus else SMOKE_JOB)
    draft = draft.updated(request.overrides, "--set")
    measurement = draft.checked().measurement

    default_workers = request.workers or len(host.gpus) * request.hosts
    default_workers = default_workers or (request.hosts if request.hosts > 1 else _CPU_WORKERS)
    arms = [
        _plan_arm(arm, environment, survey, draft, default_workers)
        for arm, environment, survey in zip(request.arms, environments, surveys, strict=True)
    ]
    jobs = [arm.job for arm in arms]
    if request.offline:
        assets.require_cached(jobs)
    for job in jobs:
        load_task(job.recipe.task).check(job)
    jobs = auto.resolve(
        jobs, [arm.workers for arm in arms], host, len(physical_cores()), request.hosts
    )
    arms = [dataclasses.replace(arm, job=job) for arm, job in zip(arms, jobs, strict=True)]
    for arm, survey in zip(arms, surveys, strict=True):
        _check_hardware(arm, survey, request.hosts)
        _check_model(arm)
    warnings = list(cautions.stored_warnings(arms, host, request.hosts))
    arms = _with_micro_batches(arms, request, host, warnings.append)
    if not request.is_trial:  # there the rank asks, which saves seconds for each candidate
        _ask_runners(arms, surveys)

    trains = any(job.recipe.max_steps != 0 for job in jobs)
    if request.budget_seconds and any(job.recipe.max_steps == 0 for job in jobs):
        raise BenchError("--budget shortens training, and max_steps=0 has none. Drop one of them.")
    typed = {key.removeprefix(JOB_PREFIX) for arm in request.arms for key in arm.settings}
    if request.seeds and "seed" in typed:
        raise BenchError("--seeds sets the seed of every arm. Drop it, or the arms' own seed=.")
    repeats = request.repeats or len(request.seeds) or None
    if not repeats and not request.budget_seconds:
        repeats = measurement.repeat if trains else 1
    mode = request.mode or (measurement.cpu_mode if trains and not host.gpus else "sequential")
    notes = list(dict.fromkeys([*warnings, *cautions.early_warnings(arms, host)]))
    if not request.job and not host.gpus:
        notes.insert(
            0, f"There is no GPU, so the job is {SMOKE_JOB}. The full job is --job {FULL_JOB}."
        )
    return Plan(
        arms,
        draft.name,
        host,
        mode,
        repeats,
        assets.Prepared(),
        request.seeds,
        request.budget_seconds,
        request.hosts,
        job_file(request.job),
        notes,
        list(dict.fromkeys(warnings)),
    )


def _with_micro_batches(
    arms: list[RunnerArm], request: Request, host: Host, warn: Callable[[str], None]
) -> list[RunnerArm]:
    demands = {
        arm.label: micro_batch.Demand(
            arm.label,
            arm.job,
            arm.environment,
            arm.workers,
            per_host(arm.workers, request.hosts),
            arm.sharded_parts,
        )
        for arm in arms
        if not arm.job.execution.micro_batch
    }
    if not demands:
        return arms
    at_once = len(arms) if request.mode == "lockstep" else 1
    sizes = micro_batch.choose(list(demands.values()), host, at_once, warn)
    chosen = dict(zip(demands, sizes, strict=True))
    return [
        dataclasses.replace(arm, job=auto.filled(arm.job, {"micro_batch": chosen.get(arm.label)}))
        for arm in arms
    ]


def job_file(draft: JobDraft | None) -> JobFile | None:
    if not draft or not draft.file:
        return None
    shared = {*Execution.names(), *Monitoring.names(), *Measurement.names()}
    recipe = {key: each.value for key, each in draft.settings.items() if key not in shared}
    return JobFile(path=str(draft.file), recipe=recipe)


def unresolved_jobs(request: Request) -> list[Job]:
    """Returns the arms' jobs, checked as far as is possible away from their machine."""
    assert request.job
    arms = _training_the_job(request)
    environments = [Environment.of(arm.python, arm.env) for arm in arms]
    draft = request.job.updated(request.overrides, "--set")
    return [
        _plan_arm(arm, environment, survey, draft, request.workers or 1).job
        for arm, environment, survey in zip(
            arms, environments, _survey(request, arms, environments), strict=True
        )
    ]


def _surveyed(request: Request, environment: Environment, runners: dict[str, str]) -> Survey:
    if (key := repr((environment, runners))) not in request.surveys:
        request.surveys[key] = Survey.of(environment, runners)
    return request.surveys[key]


def _survey(
    request: Request, arms: Sequence[Arm], environments: Sequence[Environment]
) -> list[Survey]:
    runners: dict[Environment, dict[str, str]] = {environment: {} for environment in environments}
    for arm, environment in zip(arms, environments, strict=True):
        runners[environment][arm.stack] = plugins.reference("stack", arm.stack)
    surveys = {each: _surveyed(request, each, used) for each, used in runners.items()}
    for arm, environment in zip(arms, environments, strict=True):
        if problem := surveys[environment].stacks[arm.stack].problem:
            raise BenchError(f"The stack {arm.stack} cannot run in {environment.python}: {problem}")
    return [surveys[environment] for environment in environments]


def _common_gpus(arms: Sequence[Arm], surveys: Sequence[Survey]) -> Survey:
    for arm, survey in zip(arms, surveys, strict=True):
        if set(survey.gpus) != set(surveys[0].gpus):
            raise BenchError(
                f"The arms {arms[0].label} and {arm.label} do not see the same kind of device. "
                "Install a CUDA build of torch for both, or hide the GPUs from both with "
                "CUDA_VISIBLE_DEVICES=."
            )
    return min(surveys, key=lambda survey: len(survey.gpus))


def _plan_arm(
    arm: Arm, environment: Environment, survey: Survey, draft: JobDraft, workers: int
) -> RunnerArm:
    where, stack = f"--stack {arm.label}", survey.stacks[arm.stack]
    settings = dict(arm.settings)
    workers = _typed(where, "workers", settings.pop("workers", workers), int)
    options = _take_options(where, settings, stack)
    settings = {key.removeprefix(JOB_PREFIX): value for key, value in settings.items()}
    known = [*draft.key_names(), *stack.options, "label", "python", "workers"]
    for key in settings:
        if key in Measurement.names():
            raise BenchError(f"{where}: {key} holds for all arms. Give it with --set.")
        if key not in known:
            raise BenchError(f"{where}: unknown key {key!r}. {suggest(key, known)}")
    if "OMP_NUM_THREADS" in arm.env:
        raise BenchError(f"{where}: bench sets the thread count itself. Write threads=N instead.")
    job = draft.updated(settings, where).checked()
    for key in options:  # a runner would overwrite the variable, and the arm would be mislabelled
        if (variable := stack.variables.get(key)) in arm.env:
            raise BenchError(f"{where}: the option {key} sets {variable}. Write {key}=N instead.")
    check_batch(where, job, workers)
    runner, versions = plugins.reference("stack", arm.stack), survey.versions | stack.versions
    if job.recipe.lora_rank and "peft" in survey.packages:
        versions["peft"] = survey.packages["peft"]
    return RunnerArm(
        label=arm.label,
        stack=arm.stack,
        runner=runner,
        environment=environment,
        workers=workers,
        options=options,
        job=job,
        versions=versions,
        packages=survey.packages,
        default_options=stack.options,
        tunable_options=stack.tunable,
        sharded_parts=stack.sharded_with(stack.options | options),
    )


def _take_options(where: str, settings: dict[str, object], stack: Stack) -> dict[str, Any]:
    options = {}
    for key, default in stack.options.items():
        value = settings.pop(key, default)
        if default is not None:
            value = _typed(where, key, value, type(default))
        if value not in stack.choices.get(key, [value]):
            choices = map(str, stack.choices[key])
            raise BenchError(f"{where}: {key} cannot be {value!r}. {suggest(str(value), choices)}")
        if isinstance(value, int | float) and not 0 <= value < 2**31:
            raise BenchError(f"{where}: {key} cannot be {value!r}. Give 0 or more, up to 2e9.")
        options[key] = value
    return options


def _typed(where: str, key: str, value: object, kind: type) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "It")
        raise BenchError(f"{where}: {key} cannot be {value!r}. {reason}.") from None


def check_batch(where: str, job: Job, workers: int) -> None:
    def divisors(number: int) -> str:
        return ", ".join(str(n) for n in range(1, min(number, 1024) + 1) if number % n == 0)

    batch, micro_batch = job.recipe.global_batch, job.execution.micro_batch
    if workers < 1 or batch % workers:
        raise BenchError(
            f"{where}: global_batch {batch} does not divide among {workers} workers. "
            f"Change global_batch, or set workers to one of {divisors(batch)}."
        )
    if micro_batch and (batch // workers) % micro_batch:
        raise BenchError(
            f"{where}: micro_batch {micro_batch} does not divide each worker's {batch // workers} "
            f"samples (global_batch {batch}, {workers} workers). Set micro_batch to auto or one of "
            f"{divisors(batch // workers)}."
        )
    if job.recipe.max_steps == 0 and job.recipe.max_eval_examples == 0:
        raise BenchError(f"{where}: max_steps and max_eval_examples are both 0. Raise one.")


def _check_hardware(arm: RunnerArm, survey: Survey, hosts: int) -> None:
    where, gpus = f"--stack {arm.label}", len(survey.gpus)
    if gpus and per_host(arm.workers, hosts) > gpus:
        each = f" on each of {hosts} hosts, which take equal shares" if hosts > 1 else ""
        raise BenchError(
            f"{where}: {arm.workers} workers need a GPU each, and there are {gpus}{each}. "
            f"Set workers={gpus * hosts}; the global batch stays the same."
        )
    if arm.job.execution.precision == "bf16" and not all(gpu.bf16 for gpu in survey.gpus):
        raise BenchError(f"{where}: {survey.gpus[0].name} has no bf16. Set precision=fp16.")


def _check_model(arm: RunnerArm) -> None:
    where, recipe, execution = f"--stack {arm.label}", arm.job.recipe, arm.job.execution
    if recipe.lora_rank and "peft" not in arm.packages:
        raise BenchError(
            f"{where}: LoRA needs peft. Run `{arm.environment.python} -m pip install peft`."
        )
    if execution.padding != "packed":
        return
    obstacle = packing_obstacle(models.read_config(recipe.model), recipe.max_length)
    if arm.versions["transformers"].startswith("4."):
        obstacle = "that needs transformers 5"
    if obstacle:
        raise BenchError(
            f"{where}: {recipe.model} cannot be packed: {obstacle}. Set padding=longest."
        )
    if execution.attention != "default":
        raise BenchError(f"{where}: padding=packed has its own attention. Set attention=default.")


def _ask_runners(arms: Sequence[RunnerArm], surveys: Sequence[Survey]) -> None:
    """Gives each runner the chance to refuse its job, in one process for each environment."""
    choosy: dict[Environment, list[RunnerArm]] = {}
    for arm, survey in zip(arms, surveys, strict=True):
        if survey.stacks[arm.stack].may_refuse:
            choosy.setdefault(arm.environment, []).append(arm)
    device = {"device": "cuda" if surveys[0].gpus else "cpu"}
    for environment, own in choosy.items():
        cases = [
            (a.runner, a.job.values_for_runners() | a.options | {"workers": a.workers} | device)
            for a in own
        ]
        reasons = environment.ask("bench.worker.survey:refusals", [cases], [a.runner for a in own])
        for arm, reason in zip(own, reasons, strict=True):
            if reason:
                raise BenchError(f"--stack {arm.label}: {arm.stack} cannot run this job. {reason}")
