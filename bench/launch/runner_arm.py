"""Turn a planned arm into what its ranks are told, and into what is stored about it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.analysis.goal import Goal
from bench.analysis.steps import join_ranks, replicas_agree
from bench.jobs.arms import redacted
from bench.jobs.calendar import Calendar
from bench.launch.controls import controls_for
from bench.launch.plan import ArmPlan, Plan
from bench.launch.spec import Duties, LaunchSpec
from bench.planning.assets import Assets
from bench.store.events import Probed
from bench.store.owner import current_owner
from bench.store.replay import read_events
from bench.store.schema import (
    ExperimentRecord,
    Probe,
    ProbeStep,
    RunRecord,
    StoredArm,
    StoredCommand,
)
from bench.store.write import now, slug
from bench.tasks.load import load_task
from bench.wire.rank_config import (
    PROBE_CLIP_LIMIT,
    PROBE_STEPS,
    SKIPPED_STEPS,
    TRACED_STEPS,
    RankConfig,
)

PROBE_SETTINGS = ("dropout", "max_grad_norm", "timed_tf32", "timed_micro_batch")
"""What `probe_launch` sets beside the execution settings."""


def timed_launch(
    title: str, arm: ArmPlan, plan: Plan, assets: Assets, cap: int | None
) -> LaunchSpec:
    steps = min(assets.job_steps, cap or assets.job_steps)
    # At least two, since DDP rebuilds its buckets in the second step.
    untimed = min(
        arm.job.measurement.untimed_steps, max(2, math.ceil(steps / 4)), max(steps - 1, 0)
    )
    # The score of a run that was cut short says nothing about the job.
    config = order_for(arm, plan, assets, evaluates=steps == assets.job_steps)
    return _launch(title, config, arm, plan, steps, untimed)


def duties(arm: ArmPlan, assets: Assets, launch: LaunchSpec) -> Duties:
    job, task = arm.job, load_task(arm.job.recipe.task)
    split = assets.eval if launch.config.eval_folder else None
    samples = assets.train.samples if assets.train else 0
    return Duties(
        Calendar(job.monitoring, samples, job.recipe.global_batch, evaluates=split is not None),
        Goal.of(job.monitoring.values(), task.scores),
        partial(task.score, job, split) if split else None,
        job.recipe.model,
    )


def probe_precisions(arm: ArmPlan) -> list[str]:
    """Low precision moves a large model's gradients too far to check a stack's arithmetic, so
    every arm is probed in fp32, and in its own precision too."""
    return list(dict.fromkeys(["fp32", str(arm.job.execution.precision)]))


def probe_launch(arm: ArmPlan, plan: Plan, assets: Assets, precision: str) -> LaunchSpec:
    changes: dict[str, object] = {"precision": precision, "dropout": 0.0, "tf32": False}
    changes["timed_tf32"] = arm.job.execution.tf32
    changes["timed_micro_batch"] = arm.job.execution.micro_batch
    changes["max_grad_norm"] = _probe_limit(arm) or math.inf
    if precision != arm.job.execution.precision:
        # fp32 activations take twice the room that the arm's micro-batch was chosen for.
        changes["micro_batch"] = math.ceil((arm.job.execution.micro_batch or 1) / 2)
    config = order_for(arm, plan, assets)
    config = replace(config, job=config.job | changes, probe=True)
    return _launch(f"{arm.label} ({precision} probe)", config, arm, plan, PROBE_STEPS, 1)


def trace_launch(arm: ArmPlan, plan: Plan, assets: Assets, folder: Path) -> LaunchSpec:
    config = replace(order_for(arm, plan, assets), trace_folder=str(folder))
    return _launch(f"{arm.label} (profile)", config, arm, plan, SKIPPED_STEPS + TRACED_STEPS, 0)


def read_probe(folder: Path, arm: ArmPlan, precision: str) -> Probe:
    events = read_events(folder, arm.workers)
    steps = join_ranks(events.ranks, untimed=1)
    peaks = [rank.peaks for rank in events.ranks if rank.peaks]
    assert events.end
    phase_starts = {phase.name: phase.t for phase in events.phases}
    # Between its steps a probe copies the weights, which a timed launch does not.
    copying = phase_starts["shutdown"] - phase_starts["training"] - steps.seconds.sum()
    step_seconds = float(np.median(steps.seconds[steps.timed]))
    probed = {each.step: each for each in events.ranks[0].probed}
    return Probe(
        precision=precision,
        seed=arm.job.recipe.seed,
        steps=[_probe_step(row, probed.get(row["step"]), precision) for row in steps.table],
        replicas_agree=replicas_agree(events.ranks),
        max_grad_norm=_probe_limit(arm),
        step_seconds=step_seconds,
        overhead_seconds=max(0, events.end.t - copying - len(steps) * step_seconds),
        host_memory_bytes=sum(peak.host_bytes or 0 for peak in peaks),
        gpu_memory_bytes=max(peak.gpu_reserved_bytes or 0 for peak in peaks) or None,
        peak_flops_per_second=sum(peak.flops_per_second or 0 for peak in peaks) or None,
    )


def _probe_limit(arm: ArmPlan) -> float | None:
    limit = arm.job.recipe.max_grad_norm
    return None if limit == "none" else min(limit, PROBE_CLIP_LIMIT)


def _probe_step(row: Any, probed: Probed | None, precision: str) -> ProbeStep:
    fields = {name: row[name].item() for name in ProbeStep.model_fields if name in row.dtype.names}
    if probed:
        fields["loss_factor"] = probed.loss_factor
    if probed and probed.received_norms:
        fields["received_norm"] = math.hypot(*probed.received_norms.values())
        fields["received_norms"] = probed.received_norms if precision == "fp32" else {}
    return ProbeStep(**fields)


def run_record(
    experiment: ExperimentRecord,
    plan: Plan,
    arm: ArmPlan,
    assets: Assets,
    launch: LaunchSpec,
    probes: Sequence[Probe],
    repeat: int,
    attempt: int,
) -> RunRecord:
    labels = experiment.labels
    name = f"{labels.index(arm.label) + 1}-{slug(arm.label)}-r{repeat}"
    return RunRecord(
        id=f"{experiment.id}/{name}" + (f"-a{attempt}" if attempt > 1 else ""),
        created=now(),
        label=arm.label,
        stack=arm.stack,
        job=arm.job.name,
        synthetic=load_task(arm.job.recipe.task).is_synthetic(arm.job),
        experiment=experiment.id,
        arms=labels,
        mode=plan.mode,
        repeat=repeat,
        attempt=attempt,
        workers=arm.workers,
        device=plan.device,
        recipe=arm.job.recipe.values() | arm.job.task_settings.values(),
        contents=assets.contents,
        execution=arm.job.execution.values(),
        course=arm.job.monitoring.values(),
        scores=dict(load_task(arm.job.recipe.task).scores),
        options=arm.options,
        env=plan.stored_env(arm),
        controls=launch.controls.recorded(),
        job_steps=assets.job_steps,
        planned_steps=launch.steps,
        untimed_steps=launch.untimed_steps,
        hosts=[experiment.host, *experiment.other_hosts][: launch.hosts],
        python=arm.environment.python,
        versions=arm.versions,
        packages=dict(sorted(arm.packages.items())),
        probes=list(probes),
        notes=experiment.notes,
        owner=current_owner(),
    )


def stored_arm(arm: ArmPlan, plan: Plan, assets: Assets) -> StoredArm:
    return StoredArm(
        label=arm.label,
        stack=arm.stack,
        python=arm.environment.python,
        env=plan.stored_env(arm),
        workers=arm.workers,
        options=arm.options,
        job=arm.job.values(),
        versions=arm.versions,
        contents=assets.contents,
    )


def stored_commands(plan: Plan) -> list[StoredCommand]:
    envs = [arm.env for arm in plan.commands.values()]
    return [
        StoredCommand(
            label=arm.label, position=n, settings=arm.settings, env=redacted(arm.env, envs)
        )
        for n, arm in plan.commands.items()
    ]


def order_for(arm: ArmPlan, plan: Plan, assets: Assets, evaluates: bool = False) -> RankConfig:
    task = load_task(arm.job.recipe.task)
    return RankConfig(
        runner=arm.runner,
        options=arm.options,
        workload=task.workload,
        job=arm.job.values_for_runners() | {"task_class": task.reference},
        workers=arm.workers,
        device=plan.device,
        initial_state=str(assets.state.folder),
        train_folder=str(assets.train.folder) if assets.train else None,
        eval_folder=str(assets.eval.folder) if assets.eval and evaluates else None,
        schedule_steps=assets.job_steps,
        probe=False,
        timeout_seconds=controls_for(arm, plan).timeout_seconds,
        model_class=assets.state.model_class,
    )


def _launch(
    title: str, config: RankConfig, arm: ArmPlan, plan: Plan, steps: int, untimed: int
) -> LaunchSpec:
    controls, hosts = controls_for(arm, plan), plan.hosts_of(arm)
    return LaunchSpec(title, arm.label, config, arm.environment, controls, steps, untimed, hosts)
