"""`bench bisect`: find the commit that slowed a script down, or that changed its work."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.analysis.bisection import Bisection, Measurement
from bench.analysis.verdicts import parse_rules
from bench.collect.progress import Display
from bench.errors import BenchError
from bench.experiment.building import Unbuildable
from bench.experiment.checkouts import GitBisect, Repository
from bench.experiment.commit_pairs import CommitPairs
from bench.jobs.arms import Arm
from bench.launch import interrupts
from bench.planning.planner import make_plan
from bench.planning.request import Request, RunOptions
from bench.report import bisection as words
from bench.store.write import new_experiment_folder

_ONLY_COMMITTED = (
    "Each commit runs in a fresh checkout, which has only the committed files. Give data by its "
    "absolute path, and build or link anything else with --setup."
)


def bisect(
    options: RunOptions, good: str, bad: str, repo: Path, setup: str | None
) -> tuple[Bisection, Path]:
    repository, request = Repository(repo), options.request()
    good, bad = repository.commit(good, "--good"), repository.commit(bad, "--bad")
    if good == bad or repository.between([bad], good):
        raise BenchError("--good must be an ancestor of --bad. Check the two, and their order.")
    notes = _checked(request, repository)
    folder = new_experiment_folder(options.out, "bisect")
    (folder / ".gitignore").write_text("*\n")  # the results may lie in the user's checkout
    with interrupts.handled(), Display() as display, ExitStack() as checkouts:
        for line in [*notes, f"Results go to {folder}"]:
            display.say(line)
        pairs = CommitPairs(repository, (good, bad), request, setup, folder, display)

        def arm_at(commit: str) -> tuple[str, Arm]:
            try:
                return commit, checkouts.enter_context(pairs.arm_at(commit))
            except Unbuildable as error:
                raise BenchError(f"{commit} does not run. {error} {_ONLY_COMMITTED}") from None

        found = _search(pairs, arm_at, good, bad)
    named = {*found.candidates, *(each.commit for each in (found.ends, *found.steps))}
    return replace(found, subjects={commit: repository.subject(commit) for commit in named}), folder


def _search(
    pairs: CommitPairs, arm_at: Callable[[str], tuple[str, Arm]], good: str, bad: str
) -> Bisection:
    repository, say, start = pairs.repository, pairs.display.say, arm_at(good)

    def told(measurement: Measurement) -> Measurement:
        say(words.step_line(measurement))
        return measurement

    ends = told(pairs.measure(start, bad, None, None))
    if ends.state == "broken":
        raise BenchError(
            f"The script must run at --good and at --bad. {ends.error}\n{_ONLY_COMMITTED}"
        )
    if ends.state != "bad":
        return Bisection(ends, [], None, [], {})
    # A commit is bad if it has more than half of the slowdown, which is the easiest line to see.
    half = (
        (1 - speed.estimate) / 2 if ends.comparison and (speed := ends.comparison.speed) else None
    )
    steps = []
    with repository.borrowing_clone() as clone:
        bisection = GitBisect(repository, clone, good, bad)
        while commit := bisection.next_commit():
            say(f"{len(bisection.candidates)} commits are left.")
            steps.append(step := told(pairs.measure(start, commit, ends.reason, half)))
            bisection.mark(commit, {"good": False, "bad": True}.get(step.state))
        candidates = bisection.candidates
    if len(candidates) > 1:
        return Bisection(ends, steps, None, candidates, {})
    parent = repository.commit(f"{candidates[0]}^", "The parent")
    say("The suspect is now measured afresh, against its parent.")
    old = start if parent == good else arm_at(parent)
    last = told(pairs.measure(old, candidates[0], ends.reason, None, explains=True))
    if last.state != "bad":  # noise misled the search, or the slowdown came bit by bit
        candidates = repository.between([good, *_unchanged(steps, pairs.request)], bad)
    return Bisection(ends, steps, last, candidates, {})


def _unchanged(steps: list[Measurement], request: Request) -> list[str]:
    """Returns the commits that are good by the user's threshold, and not just by the search's."""
    speed = parse_rules(request.auto.thresholds if request.auto else ()).metrics["speed"]
    ratios = {each.commit: each.comparison and each.comparison.valid_speed for each in steps}
    return [commit for commit, ratio in ratios.items() if ratio and speed.judge(ratio) == "pass"]


def _checked(request: Request, repository: Repository) -> list[str]:
    """Refuses what would fail at every commit, and returns what the user must know first."""
    script = request.arms[0]
    stand_in = replace(script, settings={"run": "git"})
    plan = make_plan(replace(request, arms=[stand_in, replace(stand_in, label="")]))
    try:
        arguments = shlex.split(str(script.settings["run"]))
    except ValueError as error:
        raise BenchError(f"--script cannot be split into words: {error}.") from None
    for path in (Path(word.rpartition("=")[2]) for word in arguments):
        if path.is_absolute() and path.suffix in (".py", ".sh") and repository.tracks(path):
            raise BenchError(
                f"{path} is the file in your checkout, so every commit would run the same code. "
                "Give its path relative to --repo."
            )
    return plan.notes
