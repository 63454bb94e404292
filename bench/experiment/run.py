"""`bench run`: train one job on each arm, here or on several hosts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bench import units
from bench.analysis.groups import Group, groups
from bench.analysis.judging import rules_for
from bench.analysis.results import load_results
from bench.cluster.coordinator import Coordinator, coordinating
from bench.cluster.launchers import ClusterOptions
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.against import request_of
from bench.experiment.repeats import Experiment, interruptible
from bench.experiment.scheduling import Schedule
from bench.launch.arm import Plan
from bench.launch.runner_arm import RunnerArm
from bench.planning import assets
from bench.planning.planner import make_plan, own_job_arms, unresolved_jobs
from bench.planning.request import RunOptions
from bench.store.read import read_record
from bench.store.schema import EXPERIMENT_FILE, ExperimentRecord
from bench.store.write import slug
from bench.tasks.load import load_task


@dataclass(frozen=True)
class Outcome:
    folder: Path
    group: Group

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        (group,) = groups(load_results([folder], Display().say))
        file = Path(group.example.path).parent / EXPERIMENT_FILE
        if auto := read_record(file, ExperimentRecord).auto:
            group = group.under(rules_for(group.runs, auto.thresholds, auto.allowed))
        return cls(folder, group)

    @property
    def all_completed(self) -> bool:
        return all(a.runs and len(a.completed) == len(a.runs) for a in self.group.arms.values())


def run(
    options: RunOptions,
    cluster: ClusterOptions,
    on_created: Callable[[Path], None] = lambda _: None,
) -> Outcome:
    """`on_created` is given the experiment's folder as soon as it exists."""
    with request_of(options) as asked:
        node = cluster.node(options.out)
        request = replace(asked, hosts=node.nodes)
        with coordinating(node, lambda: make_plan(request), Display().say) as hosts:
            outcome = Outcome.read(run_plan(make_plan(request), options, hosts, on_created))
            hosts.all_completed = outcome.all_completed
    return outcome


def run_plan(
    plan: Plan,
    options: RunOptions,
    hosts: Coordinator,
    on_created: Callable[[Path], None] = lambda _: None,
) -> Path:
    remarks = _remarks_on_profiles(plan) if options.profile else []
    with Display() as display:
        for line in [*plan.notes, *remarks, f"Preparing {headline(plan)}."]:
            display.say(line)
        experiment = Experiment.create(plan, options.out, options.name, display, hosts)
        with interruptible(experiment.folder):
            display.say(f"Results go to {experiment.folder}")
            on_created(experiment.folder)
            Schedule(experiment, options.profile).run()
    return experiment.folder


def _remarks_on_profiles(plan: Plan) -> list[str]:
    remarks = [
        f"bench cannot see inside a {arm.noun}, so --profile gives no trace of {arm.label}."
        for arm in plan.arms
        if not arm.is_paced
    ]
    if len(remarks) == len(plan.arms):
        raise BenchError(f"{remarks[0]} Drop --profile, or give it with --script.")
    return remarks


def preview(options: RunOptions, cluster: ClusterOptions) -> tuple[Plan, list[str]] | None:
    """Returns the plan and what it would download, or None on a host that need not show them."""
    with request_of(options) as request:
        node = cluster.node(options.out, dry_run=True)
        if node.rank and not cluster.nnodes:
            return None
        plan = make_plan(replace(request, hosts=node.nodes))
    return plan, assets.missing(arm.job for arm in RunnerArm.among(plan))


def submit(options: RunOptions, cluster: ClusterOptions, dry_run: bool) -> tuple[str, int]:
    """Checks what can be checked on a login node, and hands the experiment to Slurm."""
    request = replace(options.request(), hosts=cluster.nnodes or 1)
    if len(others := own_job_arms(request)) == len(request.arms):
        return cluster.submit(slug(options.name or others[0].noun), options.out, dry_run)
    if not request.job:
        raise BenchError(
            "The default job depends on the compute node's GPUs, which cannot be seen from here. "
            "Name one with --job."
        )
    jobs = unresolved_jobs(request)
    if dry_run:
        for item in assets.missing(jobs):
            Display().say(f"To download first, with `bench fetch`: {item}")
    else:
        assets.require_cached(jobs, "A batch job runs offline")
    for job in jobs:
        load_task(job.recipe.task).check(job)
    return cluster.submit(slug(options.name or request.job.name), options.out, dry_run)


def headline(plan: Plan) -> str:
    jobs = [arm.job for arm in RunnerArm.among(plan)[:1]]
    synthetic = " (synthetic data)" * any(load_task(j.recipe.task).is_synthetic(j) for j in jobs)
    length = units.count(plan.repeats, "repeat") if plan.repeats else "repeats to fit the time"
    length = "repeats until the verdict is settled" if plan.auto else length
    where = plan.device + (f" on {plan.hosts} hosts" if plan.hosts > 1 else "")
    return f"{plan.job_name}{synthetic} on {where}, {plan.mode}, {length}"
