"""Words the findings, in the same way for the terminal and for every report."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import PurePath

from bench import units
from bench.analysis.arms import ArmRuns
from bench.analysis.comparison import Comparison, Outcome
from bench.analysis.groups import Group
from bench.analysis.intervals import Interval
from bench.analysis.summary import Result
from bench.jobs.load import builtin_jobs, read_job
from bench.report.sentences import distinct_sentences, sentence
from bench.wire.observed import COMMIT_COPY_VARIABLE

SCORE_NAMES = {"exact": "EM", "f1": "F1"}
_DOMINANT = 0.5
"""The share of a step from which communication gets a remark."""
_NO_SCORE = re.compile(r"total$|_thresh$|^(?:HasAns|NoAns|teacher)_")
_WIDEST_INTERVAL = 4
_ADVICE_TO_RESUME = re.compile(r"`bench resume PATH --add-repeats \d+`")
_ADVICE_TO_RUN_AGAIN = "run it again on a quiet machine, with a larger --repeat or --budget"
"""A revision's clone is gone once its experiment ends, so that cannot be resumed."""


def is_score(name: str) -> bool:
    """Tells a score from a count, a threshold, a part of a score or another model's score."""
    return not _NO_SCORE.search(name)


def score_names(runs: Iterable[Result]) -> dict[str, str]:
    """Titles the scores to show: the task's own, or EM and F1, or the logs' with losses last."""
    runs = list(runs)
    if own := {name: name for run in runs if run.scores.quality for name in run.own_scores}:
        return own
    names = dict.fromkeys(name for run in runs for name in run.scores.quality or ())
    if any(name.removeprefix("best_") == "exact" for name in names):
        return SCORE_NAMES
    return {name: name for name in sorted(filter(is_score, names), key=lambda n: "loss" in n)}


def scored_after(arm: ArmRuns) -> str | None:
    """Says how far the arm had trained when it was scored, if that was short of the whole job."""
    if not arm.scored or not (training := arm.scored[0].training).shortened:
        return None
    return f"{training.steps:,} of {training.job_steps:,} steps"


def scored_unequally(group: Group) -> list[str]:
    if len({scored_after(arm) for arm in group.arms.values() if arm.scored}) < 2:
        return []
    return [
        "The arms were scored after different numbers of steps, so do not compare their scores."
    ]


def title(group: Group) -> str:
    if group.example.record.observed:  # scripts have no job with a name
        steps = max(run.training.steps or 0 for run in group.runs)
        return f"scripts, for up to {units.count(steps, 'step')}"
    return job_title(group.example, *group.runs)


def job_title(run: Result, *others: Result) -> str:
    """Names the job of `run`, with its model and any other model that the `others` trained."""
    models = dict.fromkeys(_model_name(each) for each in (run, *others) if each.setup.model)
    return _title(run, " and ".join(models), run.training.shortened, *others)


def series_title(example: Result, run: Result) -> str:
    """Names a dashboard's series, which ends if its name changes. A built-in job's name implies its
    model, so the model of `run` is named only if it is another."""
    promised = run.setup.model == _builtin_model(run.setup.job) and run.setup.pretrained
    return _title(example, _model_name(run) if run.setup.model and not promised else "", False)


def _title(run: Result, models: str, shortened: bool, *others: Result) -> str:
    recipe = run.record.recipe
    marks = ["synthetic data"] if run.record.synthetic else []
    if shortened:
        marks.append("shortened")
    rank = recipe.get("lora_rank")
    if rank and all(each.record.recipe.get("lora_rank") == rank for each in others):
        marks.append(f"lora_rank={rank}")
    if recipe.get("max_steps") is not None:
        marks.append(f"max_steps={recipe['max_steps']}")
    name = f"{run.setup.job} with {models}" if models else run.setup.job
    return name + (f" ({', '.join(marks)})" if marks else "")


def _model_name(run: Result) -> str:
    """Names a model folder by its name and the digest of its files, since its path may change from
    night to night and many are called `final`."""
    name = str(run.setup.model)
    if PurePath(name).is_absolute():
        name = f"{PurePath(name).name}@{(run.record.contents.get('model') or '')[:8]}"
    return name if run.setup.pretrained else f"{name} from random weights"


@cache
def _builtin_model(job: str) -> str | None:
    return read_job(job).checked().recipe.model if job in builtin_jobs() else None


def context(group: Group) -> str:
    return f"Job: {title(group)}. {setting(group)}."


def setting(group: Group) -> str:
    if group.imported:
        machines = dict.fromkeys(run.setup.machine or "an unknown machine" for run in group.runs)
        return f"Imported from logs made on {'; '.join(machines)}"
    repeats = max(len(arm.completed) for arm in group.arms.values())
    hosts = Counter(str(group.example.setup.machine).split("; "))
    machine = "; ".join(f"{n} hosts, each {kind}" if n > 1 else kind for kind, n in hosts.items())
    record = group.example.record
    length = units.count(repeats, "completed repeat") + " (--repeat auto)" * record.auto_repeat
    if any(run.record.added for run in group.runs) and not record.auto_repeat:
        length += " (some added later)"
    return f"{machine}; {record.mode}, {length}"


def projections(group: Group) -> list[str]:
    return [
        f"{arm.label} would train the full job's {arm.completed[0].training.job_steps:,} steps in "
        f"{with_interval(if_telling(seconds), units.duration)}"
        for arm in group.arms.values()
        if (seconds := arm.projected_seconds)
    ]


def remarks(group: Group) -> list[str]:
    """Names each arm that loses most of its time to communication."""
    lines = []
    for arm in group.arms.values():
        waited = arm.figure(lambda run: run.efficiency.communication_seconds_per_step)
        sent = arm.figure(lambda run: run.efficiency.reduced_bytes_per_step)
        if not (waited and sent and arm.speed and (batch := arm.completed[0].setup.global_batch)):
            continue
        if (seconds := waited.estimate) >= _DOMINANT * (step := batch / arm.speed.estimate):
            gathered = arm.figure(lambda run: run.efficiency.gathered_bytes_per_step)
            size = sent.estimate + (gathered.estimate if gathered else 0)
            lines.append(
                f"{arm.label} loses most of its time to communication: {units.duration(seconds)} "
                f"of a {units.duration(step)} step ({seconds / step:.0%}), to "
                f"{'gather and ' * bool(gathered)}reduce {units.size(size)} per rank, which is "
                f"{units.prefixed(8 * size / seconds)}bit/s. A faster link, compression "
                "or a larger batch would help."
            )
    return lines


def with_interval(interval: Interval | None, show: Callable[[float], str] = units.number) -> str:
    if interval is None:
        return units.UNKNOWN
    if interval.low is None or interval.high is None:
        return show(interval.estimate)
    return f"{show(interval.estimate)} ({show(interval.low)} to {show(interval.high)})"


def if_telling(figure: Interval | None) -> Interval | None:
    """Drops an absolute figure's interval if it is too wide to say anything."""
    if figure and figure.low and figure.high and figure.high > _WIDEST_INTERVAL * figure.low:
        return Interval(figure.estimate)
    return figure


def outcome_cells(outcome: Outcome) -> list[str]:
    """Gives a table row: the metric, the estimate with its interval, the limit and the verdict."""
    metric = outcome.metric
    higher = metric.direction == "higher"
    change = -metric.threshold if higher else metric.threshold
    show: Callable[[float], str] = "{:.3f}".format if metric.unit == "ratio" else "{:+.2f}".format
    if metric.unit == "points" and 0 < metric.threshold < 0.1:
        show = "{:+.4f}".format
    limit = show(1 + change if metric.unit == "ratio" else change)
    unit: str = metric.unit
    if outcome.memory:
        unit += f" of {outcome.memory.name}"
    elif outcome.counted == "steps":
        unit += " of steps/s"
    aside = " (one seed; not gating)" if outcome.interval else " (not gating)"
    return [
        f"{metric.name} ({unit})",
        with_interval(outcome.interval, show),
        f"at {'least' if higher else 'most'} {limit}",
        outcome.verdict + ("" if outcome.gates else aside),
    ]


def is_numbered(run: Result) -> bool:
    """Whether its script has the file name of another, so that the label says little."""
    return any("#" in label for label in run.record.arms)


def what_ran(run: Result) -> str | None:
    """Gives a script's command and commit."""
    if not (command := run.record.options.get("run")):
        return None
    if not (revision := run.record.revision):
        return f"`{command}`"
    state = "with" if revision.has_uncommitted_changes else "without"
    return f"`{command}` at commit {revision.commit[:10]}, {state} uncommitted changes"


def comparison_title(comparison: Comparison) -> str | None:
    """Names the job and the models of the two arms."""
    example = comparison.example
    return job_title(example, *filter(None, comparison.examples)) if example else None


def reasons(comparison: Comparison) -> list[str]:
    """Says why the verdict is not a pass, and whatever else the reader must know."""
    own: Iterable[str] = map(sentence, comparison.reasons)
    matching = map(sentence, comparison.matching_notes)
    if any(run and COMMIT_COPY_VARIABLE in run.record.env for run in comparison.examples):
        own = (_ADVICE_TO_RESUME.sub(_ADVICE_TO_RUN_AGAIN, text) for text in own)
    return [*own, *warnings(comparison), *matching]


def warnings(comparison: Comparison) -> list[str]:
    """Words each caution once, with the name of its side unless it concerns both sides."""
    labels = comparison.baseline, comparison.candidate
    names = labels if labels[0] != labels[1] else ("OLD", "NEW")
    sides = [distinct_sentences(cautions) for cautions in comparison.cautions]
    lines = [
        text if all(text in side for side in sides) else f"{name}: {text}"
        for name, own in zip(names, sides, strict=True)
        for text in own
    ]
    return list(dict.fromkeys([*lines, *map(sentence, comparison.same_packages)]))


def package_changes(changed: Mapping[str, tuple[str | None, str | None]]) -> list[str]:
    return [f"{name} {old} to {new}" for name, (old, new) in changed.items()]


def alone(arm: ArmRuns) -> str:
    if not arm.completed:
        return f"{arm.label} has no completed run."
    facts = []
    if arm.speed or arm.unit == "steps":
        facts.append(f"trained {with_interval(arm.throughput)} {arm.unit}/s")
    elif seconds := arm.figure(lambda run: run.timing.train_seconds):
        facts.append(f"trained for {units.duration(seconds.estimate)}")
    names = list(score_names(arm.runs).items())[:2]
    if scores := {name: s for key, name in names if (s := arm.score(key))}:
        values = "/".join(units.score(score.estimate) for score in scores.values())
        facts.append(f"scored {'/'.join(scores)} {values}")
        if steps := scored_after(arm):
            facts[-1] += f" in a shortened run, after {steps}"
    if (
        not facts
        and (wall := arm.figure(lambda run: run.timing.wall_seconds))
        and arm.runs[0].record.origin
    ):
        facts.append(f"ran for {units.duration(wall.estimate)}")
    return f"{arm.label} {' and '.join(facts) or 'completed'}."


def why_no_interval(group: Group, comparison: Comparison) -> str:
    arms = group.arms[comparison.baseline], group.arms[comparison.candidate]
    if group.imported:
        return "one log of each gives no interval"
    if arms[0].experiment != arms[1].experiment:
        return "separate experiments give no interval"
    if comparison.left_out:
        return "they took turns too few times to give an interval"
    return (
        f"it takes more than {units.count(comparison.repeats, 'run')} of each to give an interval"
    )


def times(group: Group, label: str) -> str:
    """Compares the times of logged jobs, which differ in length, or of arms that have no speed."""
    arms = group.arms[label], group.arms[group.baseline]
    a, b = (arm.figure(lambda run: run.timing.train_seconds) for arm in arms)
    if group.imported and a and b:
        ratio = max(a.estimate, b.estimate) / min(a.estimate, b.estimate)
        return (
            f" (training took {units.duration(a.estimate)} against {units.duration(b.estimate)}, "
            f"a ratio of {ratio:.2f})"
        )
    a, b = (arm.figure(lambda run: run.timing.wall_seconds) for arm in arms)
    if a and b and not all(arm.speed or arm.throughput for arm in arms):
        taken = f"{units.duration(a.estimate)} against {units.duration(b.estimate)}"
        return f" (by the wall clock, with start-up, {taken})"
    return ""
