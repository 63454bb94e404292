"""Loads the runs that `bench compare` names, and compares them under the user's rules."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from bench.analysis.arms import latest_experiment
from bench.analysis.comparison import Comparison
from bench.analysis.groups import Group
from bench.analysis.matching import compare_sets
from bench.analysis.pairing import compare_experiment
from bench.analysis.results import load_results
from bench.analysis.summary import Result, work
from bench.analysis.verdicts import Rules, parse_rules
from bench.errors import BenchError, suggest
from bench.parity.findings import CauseKind
from bench.store.read import read_experiments


@dataclass(frozen=True)
class Judgement:
    comparisons: list[Comparison]
    group: Group | None
    """The arms to choose among. Old runs against new ones offer no such choice."""


def judge(
    path: Path,
    new: Path | None,
    baseline: str | None,
    thresholds: Sequence[str],
    allowed: Sequence[str],
    say: Callable[[str], None] = lambda _: None,
) -> Judgement:
    """An unreadable run is an error here, since a gate must not pass on what is left."""
    if (new is None) == (baseline is None):
        raise BenchError("Write `bench compare PATH --baseline LABEL` or `bench compare OLD NEW`.")
    results = load_results([path])
    rules = rules_for(results, thresholds, allowed)
    if new:
        candidates = load_results([new])
        if not (latest := latest_experiment(candidates, read_experiments(new).values())).runs:
            raise BenchError(f"{latest.id} in {new} has no runs. Resume it, or remove it.")
        return Judgement(compare_sets(results, candidates, rules), None)
    latest = latest_experiment(results, read_experiments(path).values())
    say(f"Experiment {latest.id}")
    comparisons = compare_experiment(latest, baseline or "", rules)
    return Judgement(comparisons, Group([latest], latest.arms, baseline or "", comparisons, rules))


def rules_for(
    results: Sequence[Result], thresholds: Sequence[str], allowed: Sequence[str]
) -> Rules:
    """Reads --threshold and --allow, which may only name what these runs have."""
    keys = {key for run in results for key in work(run.record)}
    scores = {name for run in results for name in run.own_scores}
    return checked_rules(thresholds, allowed, keys, scores, any(r.record.observed for r in results))


def checked_rules(
    thresholds: Sequence[str],
    allowed: Sequence[str],
    recipe_keys: Collection[str],
    scores: Collection[str],
    has_scripts: bool,
) -> Rules:
    # Scripts have causes in place of a recipe.
    known = {"unknown", "machine", *recipe_keys, *(get_args(CauseKind) if has_scripts else ())}
    for key in set(allowed) - known - {"epochs"}:
        raise BenchError(f"--allow {key}: not a recipe key. {suggest(key, known)}")
    return parse_rules(thresholds, allowed, scores)
