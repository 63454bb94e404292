"""`bench tune`: search each stack's settings, and then measure the winners afresh."""

import shutil
import time
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from bench import units
from bench.analysis import remedies
from bench.analysis.costs import ArmCosts, ledgers_of
from bench.analysis.results import load_results
from bench.cluster.coordinator import Coordinator
from bench.collect.progress import Display, Forecast
from bench.errors import BenchError, ExperimentError, suggest
from bench.experiment import profiling
from bench.experiment.check import probe_arms
from bench.experiment.locking import exclusive
from bench.experiment.repeats import Experiment, interruptible
from bench.experiment.resume import changed_since, resupplied
from bench.experiment.scheduling import Schedule
from bench.experiment.search import Proof, Search
from bench.job_keys import Monitoring
from bench.jobs.arms import Arm, parse_arms, without_secrets
from bench.launch.arm import PlannedArm
from bench.launch.kinds import kind_of
from bench.launch.protection import Protection
from bench.launch.runner_arm import RunnerArm
from bench.planning.candidates import Candidates, Template, check_variations
from bench.planning.moves import parse_variations
from bench.planning.planner import make_plan
from bench.planning.request import RunOptions
from bench.store import write
from bench.store.read import read_record
from bench.store.schema import EXPERIMENT_FILE, TRIALS_FOLDER, Probe
from bench.store.tuning import TUNING_FILE, StackSearch, Suggestion, TuningRecord

ALLOWANCES = ("precision", "compression", "unknown")
_FINAL_SHARE = 0.4
_FINAL_SHARE_OF_SCRIPTS = 0.3
_DIAGNOSIS_SHARE = 0.1
_LEAST_SEARCH_SHARE = 0.2
_FINAL_REPEATS = 3
_FINAL_STEPS = 8
"""The final experiment is sure of at least so many repeats of so many steps."""
_EXIT_SECONDS = 6.0
"""This is kept back for Python's start, and for reading and printing the results."""


def tune(options: RunOptions, vary: Sequence[str], allowed: Sequence[str]) -> Path:
    for word in set(allowed) - set(ALLOWANCES):
        raise BenchError(f"--allow {word}: tuning keeps the work. {suggest(word, ALLOWANCES)}")
    texts = [without_secrets(f"--stack={text}").removeprefix("--stack=") for text in options.stacks]
    tuning = _Tuning(options, texts, parse_arms(options.stacks), vary, allowed, spent=0)
    folder = write.new_experiment_folder(options.out, f"tune-{tuning.plan.job_name}")
    record = TuningRecord(
        created=write.now(),
        cwd=str(Path.cwd()),
        options=options.model_dump(mode="json", exclude={"stacks"}),
        vary=list(vary),
        allowed=list(allowed),
        searches=tuning.new_searches(),
    )
    return tuning.run(folder, record)


def unfinished(path: Path) -> list[Path]:
    files = [*path.glob(TUNING_FILE), *sorted(path.glob(f"*/{TUNING_FILE}"))]
    return [file.parent.absolute() for file in files if not read_record(file, TuningRecord).final]


def resume(folder: Path, writable: Sequence[Path] = ()) -> Path:
    """Goes on with what the budget has left. An unfinished final experiment starts anew."""
    record = read_record(folder / TUNING_FILE, TuningRecord)
    if not Path(record.cwd).is_dir():
        raise changed_since([f"the folder {record.cwd}"])
    texts = [search.arm for search in record.searches]
    arms = [
        resupplied(number, replace(arm, label=search.label))
        for number, (arm, search) in enumerate(
            zip(parse_arms(texts), record.searches, strict=True), 1
        )
    ]
    given = {"writable": Protection(writable).writable} if writable else {}
    with chdir(record.cwd):
        options = RunOptions.model_validate({**record.options, **given, "stacks": texts})
        tuning = _Tuning(options, texts, arms, record.vary, record.allowed, record.seconds)
        pairs = zip(tuning.new_searches(), record.searches, strict=True)
        if labels := [now.label for now, then in pairs if now.start != then.start]:
            raise changed_since([f"the job or the packages of {label}" for label in labels])
        return tuning.run(folder, record)


class _Tuning:
    def __init__(
        self,
        options: RunOptions,
        texts: Sequence[str],
        arms: Sequence[Arm],
        vary: Sequence[str],
        allowed: Sequence[str],
        spent: float,
    ) -> None:
        self._began = time.monotonic() - spent - _EXIT_SECONDS * (not spent)
        variations = parse_variations(vary)
        templates = [Template(*each, variations) for each in zip(texts, arms, strict=True)]
        # Evaluations and checkpoints are off the clock, so here they would only cost time.
        quiet = Monitoring.defaults() | {"max_eval_examples": 0}
        has_job = any(kind_of(arm.stack).trains_the_job for arm in arms)
        request = options.request(**quiet if has_job else {})
        starts = [each.with_changes({}, each.arm.label) for each in templates]
        self._request = replace(request, arms=starts)
        self._proof: Proof | None = None
        self._budget = request.budget_seconds or 0
        self.plan = make_plan(self._request)
        self._candidates = [
            Candidates(template, start, self._request, self.plan, allowed)
            for template, start in zip(templates, self.plan.arms, strict=True)
        ]
        check_variations(variations, self._candidates)
        preparing = time.monotonic()
        for arm in RunnerArm.among(self.plan):
            self.plan.assets(arm.job)
        self._began += time.monotonic() - preparing  # as in `bench run`, downloads do not count

    def new_searches(self) -> list[StackSearch]:
        return [
            StackSearch(
                label=each.start.label,
                arm=each.template.text,
                start=each.start.stored(self.plan),
                start_arm=each.template.written({}),
            )
            for each in self._candidates
        ]

    def run(self, folder: Path, record: TuningRecord) -> Path:
        self._folder, self._record = folder, record
        with exclusive(folder), interruptible(folder), Display() as display:
            self._store()
            for line in [*self.plan.notes, f"Results go to {folder}"]:
                display.say(line)
            for file in folder.glob(f"*/{EXPERIMENT_FILE}"):
                file.parent.rename(folder / TRIALS_FOLDER / file.parent.name)
            probes = self._probe_starts(display)
            self._search(probes, self._final_seconds(probes), display)
            self._measure_winners(probes, display)
        return folder

    @property
    def _end(self) -> float:
        return self._began + self._budget

    def _store(self, **changes: object) -> None:
        changes["seconds"] = time.monotonic() - self._began
        self._record = self._record.model_copy(update=changes)
        write.write_record(self._folder / TUNING_FILE, self._record)

    def _probe_starts(self, display: Display) -> dict[str, list[Probe]]:
        display.forecast = Forecast("Checking the starting points", deadline=self._end)
        checks = probe_arms(self.plan, self._folder / TRIALS_FOLDER, display)
        runs = [run for check in checks for run in check.examples if run]
        for run in (run for run in runs if run.error):
            raise ExperimentError(
                f"{run.record.label} does not run as it is, so there is no starting point to tune "
                f"from. It failed {run.error}"
            )
        return {run.record.label: run.record.probes for run in runs}

    def _final_seconds(self, probes: dict[str, list[Probe]]) -> float:
        """Returns the time to keep for the final experiment: each start, and a winner for each."""
        each = [own[-1] for own in probes.values()]
        launches = sum(p.overhead_seconds + _FINAL_STEPS * p.step_seconds for p in each)
        least = (2 * _FINAL_REPEATS + 1) * launches
        short = least / (1 - _LEAST_SEARCH_SHARE) - (self._end - time.monotonic())
        if short > 0 and not any(search.trials for search in self._record.searches):
            shutil.rmtree(self._folder)
            raise BenchError(
                f"Measuring the winners afresh takes {units.duration(least)}, which leaves too "
                f"little to search in. Add at least {units.duration(1.2 * short + 1)} to --budget."
            )
        has_job = any(arm.trains_the_job for arm in self.plan.arms)
        return max(least, (_FINAL_SHARE if has_job else _FINAL_SHARE_OF_SCRIPTS) * self._budget)

    def _search(self, probes: dict[str, list[Probe]], kept: float, display: Display) -> None:
        searches, trials = list(self._record.searches), self._folder / TRIALS_FOLDER
        spent = sum(search.seconds for search in searches)
        for number, each in enumerate(self._candidates):
            if each.takes_remedies and searches[number].suggestions is None:
                found = self._diagnose(each.start, probes, display)
                searches[number] = searches[number].model_copy(update={"suggestions": found})
                self._store(searches=searches)
        share = (self._end - time.monotonic() - kept + spent) / len(searches)
        for number, each in enumerate(self._candidates):
            search = Search(each, probes[each.start.label], trials, display)
            for state in search.heats(
                searches[number], share - searches[number].seconds, self._end
            ):
                searches[number] = state
                self._store(searches=searches)
            self._proof = search.proof

    def _diagnose(
        self, arm: PlannedArm, probes: dict[str, list[Probe]], display: Display
    ) -> list[Suggestion]:
        """Times a script once and profiles it, to see which remedies are worth their launches."""
        plan = replace(self.plan, arms=[arm], budget_seconds=None, repeats=1)
        trials = self._folder / TRIALS_FOLDER
        experiment = Experiment.create(plan, trials, "diagnosis", display, Coordinator())
        experiment.probes[arm.label] = probes[arm.label]
        experiment.keep_launches_brief()
        display.forecast = Forecast(f"Timing {arm.label}", deadline=self._end)
        experiment.run_repeat(1, time.monotonic() + _DIAGNOSIS_SHARE * self._budget)
        profiling.profile(experiment, every_arm=True)
        runs = [run for run in load_results([experiment.folder]) if run.completed and run.pace]
        if not runs or not (costs := ArmCosts(runs, ledgers_of(runs[0]))).steps:
            raise ExperimentError(
                f"{arm.label} could not be profiled, so bench cannot tell which remedies to try. "
                "It must take at least three steps. Otherwise name its settings with --vary."
            )
        return remedies.suggestions(costs, self._record.allowed)

    def _measure_winners(self, probes: dict[str, list[Probe]], display: Display) -> None:
        arms, searches = list[Arm](), list(self._record.searches)
        for number, (each, search) in enumerate(zip(self._candidates, searches, strict=True)):
            arms.append(self._request.arms[number])
            if search.winner:
                text = each.template.written(changes := each.pinned(search.winner))
                taken = {x.label for x in (*arms, *self._request.arms)}
                plain = search.label == search.start_arm and text not in taken
                label = text if plain else f"{search.label}-tuned"
                arms.append(each.template.with_changes(changes, label))
                searches[number] = search.model_copy(
                    update={"winner_label": label, "winner_arm": text}
                )
        self._store(searches=searches)
        display.say("The search is over. Its results are now measured in fresh launches.")
        plan = replace(make_plan(replace(self._request, arms=arms)), assets=self.plan.assets)
        experiment = Experiment.create(plan, self._folder, "final", display, Coordinator())
        if len(arms) == 1 or all(arm.trains_the_job for arm in plan.arms):
            experiment.probes |= probes
        elif len(searches) == 1 and self._proof and self._proof.settings == searches[0].winner:
            experiment.probes |= {
                arms[0].label: self._proof.start,
                arms[1].label: self._proof.winner,
            }
        # A lone arm has nothing to be compared with, and only shows its speed.
        left = (self._end - time.monotonic()) / (1 if len(arms) > 1 else 4)
        experiment.plan = replace(plan, budget_seconds=left)
        Schedule(experiment).run(speed_only=True)
        self._store(final=experiment.folder.name)
