"""`bench resume`: finish an experiment's unfinished runs, and add more."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import units
from bench.cluster.coordinator import Coordinator, coordinating
from bench.cluster.launchers import ClusterOptions
from bench.collect.progress import Display
from bench.errors import BenchError, ExperimentError
from bench.experiment.locking import exclusive
from bench.experiment.repeats import Experiment, interruptible
from bench.experiment.run import Outcome
from bench.experiment.scheduling import Schedule, unsettled
from bench.experiment.unfinished import unfinished_work
from bench.job_keys import Recipe
from bench.jobs.arms import Arm, resupply_name
from bench.jobs.load import JobDraft, read_job
from bench.launch.arm import Plan
from bench.launch.kinds import kind_of
from bench.launch.protection import Protection
from bench.launch.runner_arm import RunnerArm
from bench.planning.planner import job_file, make_plan
from bench.planning.request import Request
from bench.redaction import REDACTED, is_hidden_form
from bench.store.profiles import PROFILES_FOLDER
from bench.store.read import NewerFormat, Run, read_experiments, read_record, read_run
from bench.store.schema import EXPERIMENT_FILE, RUN_FILE, ExperimentRecord
from bench.wire.ledger import LEDGER_FILE
from bench.wire.observed import COMMIT_COPY_VARIABLE


@dataclass(frozen=True)
class ResumeOptions:
    add_repeats: int
    retry_failed: bool
    offline: bool
    writable: Sequence[Path] = ()


def resume(
    path: Path, options: ResumeOptions, cluster: ClusterOptions, show: Callable[[Outcome], None]
) -> bool:
    """Passes each experiment to `show` as it ends. Returns whether every run has completed."""
    say = Display().say
    folders = find_experiments(path)
    node = cluster.node(folders[-1].parent)
    latest = folders[-1]
    with coordinating(node, lambda: _replan(latest, options, node.nodes), say) as hosts:
        completed, refused = list[bool](), False
        for folder in [latest] if options.add_repeats or node.nodes > 1 else folders:
            try:
                with interruptible(folder), Display() as display:
                    worked = _finish(folder, options, display, hosts, node.nodes)
                if worked:
                    show(outcome := Outcome.read(folder))
                    completed.append(outcome.all_completed)
            except BenchError as error:
                if folder == latest:
                    raise
                # An abandoned experiment must neither hold up the rest nor fail every later call.
                say(f"{folder.name} is left as it is. {error}")
                completed += [False] if isinstance(error, ExperimentError) else []
                refused = True
        if not completed:
            say(
                f"Nothing {'else ' * refused}is unfinished. --add-repeats N extends the latest "
                "experiment, and --retry-failed goes on with runs that raised an error."
            )
            show(outcome := Outcome.read(latest))
            completed.append(outcome.all_completed)
        hosts.all_completed = all(completed)
    return all(completed)


def find_experiments(path: Path) -> list[Path]:
    """Returns the experiment at `path` or around it, or else all under it, oldest first."""
    for folder in (path.absolute(), path.resolve().parent):
        if path.is_dir() and (folder / EXPERIMENT_FILE).exists():
            return [folder]
    if not (found := read_experiments(path, Display().say)):
        raise BenchError(f"There is no experiment in {path}. Give a folder that `bench run` made.")
    return [folder.absolute() for folder in found]


def _finish(
    folder: Path, options: ResumeOptions, display: Display, hosts: Coordinator, nodes: int
) -> bool:
    """Returns whether there was anything to do."""
    with exclusive(folder):
        record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
        if not record.repeats:
            raise BenchError(f"{folder} ended before its budget was planned. Start it anew.")
        runs, repeats = _readable_runs(folder, display), record.repeats + options.add_repeats
        work = unfinished_work(record, runs, repeats, options.retry_failed)
        if not work and not unsettled(record, folder):
            return False
        if any(COMMIT_COPY_VARIABLE in each.env for each in record.commands):
            raise BenchError(
                "It ran a temporary copy of a commit, which is gone. Run it again, with a "
                "larger --repeat or --budget."
            )
        plan = _replan(folder, options, nodes)
        here = [plan.host, *hosts.agree(plan)]
        machines = zip(here, [record.host, *record.other_hosts], strict=True)
        if any(now.hardware != then.hardware for now, then in machines):
            raise changed_since(["the machine"])
        display.say(f"Resuming {folder}")
        if record.writable and not options.writable:
            places = ", ".join(record.writable)
            display.say(f"As when it began, scripts really change the files below {places}.")
        experiment = Experiment(plan, folder, record, display, hosts)
        first_added = record.repeats + 1 if options.add_repeats else None
        experiment.update(repeats=repeats, first_added=record.first_added or first_added)
        experiment.unfinished = work
        labels = {label for left in work.values() for label in left}
        experiment.probe(labels or unsettled(record, folder))
        if not any(run.events.phases for run in runs):
            experiment.fall_back_if_too_large()
        schedule = Schedule(experiment, profile=None)
        schedule.run_repeats(list(work), extend=not options.add_repeats)
        if not any(folder.glob(f"{PROFILES_FOLDER}/*/{LEDGER_FILE.format(rank=0)}")):
            schedule.run_profiles()
        return True


def _readable_runs(folder: Path, display: Display) -> list[Run]:
    runs = []
    for file in sorted(folder.glob(f"*/{RUN_FILE}")):
        try:
            runs.append(read_run(file.parent))
        except NewerFormat:
            raise
        except BenchError as error:
            display.say(f"A damaged run is left as it is, and run anew. {error}")
    return runs


def _replan(folder: Path, options: ResumeOptions, nodes: int) -> Plan:
    """Plans from what was stored, and refuses if that no longer means the same work."""
    record = read_record(folder / EXPERIMENT_FILE, ExperimentRecord)
    if (hosts := 1 + len(record.other_hosts)) != nodes:
        raise BenchError(
            f"{folder} ran on {units.count(hosts, 'host')}, and this is {nodes}. Resume it "
            + ("with --launcher local." if hosts == 1 else "on as many hosts as it began with.")
        )
    _check_job_file(record)
    job = None
    if record.arms:
        job = JobDraft(record.job, "", {}).updated(record.arms[0].job, EXPERIMENT_FILE)
    arms = [
        resupplied(number, kind_of(each.stack).as_typed(each, each.env, not record.seeds))
        for number, each in enumerate(record.all_arms, 1)
    ]
    request = Request(
        arms, job, mode=record.mode, seeds=record.seeds, offline=options.offline, hosts=hosts
    )
    writable = options.writable or list(map(Path, record.writable))
    plan = make_plan(replace(request, protection=Protection(writable, folder.parent)))
    changes = []
    for arm, stored in zip(RunnerArm.among(plan), record.arms, strict=True):
        now = arm.versions | plan.assets(arm.job).contents
        then = stored.versions | stored.contents
        changes += [f"{key} of {arm.label}" for key in then if now.get(key) != then[key]]
    if changes:
        raise changed_since(changes)
    return plan


def _check_job_file(record: ExperimentRecord) -> None:
    """The stored job is what would run. Whoever has edited the file expects something else."""
    if not (then := record.job_file) or not Path(then.path).exists():
        return
    now = job_file(read_job(then.path))
    assert now
    known = Recipe.defaults() | then.recipe
    if keys := [key for key, value in now.recipe.items() if known.get(key) != value]:
        raise changed_since([f"{key} in {then.path}" for key in keys])


def changed_since(changes: list[str]) -> BenchError:
    return BenchError(
        f"Since this experiment began, these have changed: {', '.join(changes)}. Going on would "
        "measure something else, so put them back or start a new experiment."
    )


def resupplied(number: int, arm: Arm) -> Arm:
    """Returns the arm with the values that were too secret to store."""

    def given(name: str, what: str) -> str:
        if (source := resupply_name(number, name)) not in os.environ:
            raise BenchError(
                f"The {what} of {arm.label} was not stored whole, in case it is a secret. Set "
                f"{source} to it in the environment of `bench resume`."
            )
        return os.environ[source]

    hidden = (name for name, value in arm.env.items() if value.startswith(REDACTED))
    env, settings = {name: given(name, f"value of env.{name}") for name in hidden}, {}
    if REDACTED in (stored := str(arm.settings.get("run"))):
        settings["run"] = given("RUN", "command line")
        if not is_hidden_form(stored, settings["run"]):
            raise changed_since([f"the command in {resupply_name(number, 'RUN')} (was {stored})"])
    return replace(arm, env={**arm.env, **env}, settings={**arm.settings, **settings})
